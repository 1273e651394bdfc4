"""A prediction on one screen: the model and whether it fits, then the report, the cards or the layouts."""

from typing import TextIO

from ceiling_scout.render.layouts import show_layouts
from ceiling_scout.render.screen import Screen, styled
from ceiling_scout.render.terminal import print_report
from ceiling_scout.schema.prediction import OnGpu, Prediction
from ceiling_scout.utils.text import duration, size

_NARROWEST_FIRST = ("fp4", "fp8", "bf16", "fp16", "fp32")


def print_prediction(prediction: Prediction, next_command: str, file: TextIO | None = None) -> None:
    screen = Screen(file)
    if prediction.layouts:
        show_layouts(screen, prediction.layouts)
        screen.paragraph(_anatomy(prediction))
    elif len(prediction.gpus) > 1:
        _side_by_side(screen, prediction)
    else:
        screen.paragraph(f"{step_described(prediction)}: ", styled(fit_verdict(prediction, prediction.gpus[0]), "bold"))
        if warning := prefill_warning(prediction.gpus[0]):
            screen.paragraph(styled(warning, "bold"))
        if speed := generation_speed(prediction, prediction.gpus[0]):
            screen.paragraph(speed)
        screen.paragraph(_anatomy(prediction), _traffic(prediction.gpus[0]))
        print_report(prediction, next_command=next_command, file=file)
        return
    screen.next_command(next_command)


def step_described(prediction: Prediction) -> str:
    if prediction.mode is None:
        return f"{prediction.model} in eager PyTorch"
    batch, length, mode = f"{prediction.batch:,}", f"{prediction.length or 0:,}", str(prediction.mode)
    mode = mode.replace("train", "training step")
    if prediction.resolution:
        work, mode = f"{batch} × {prediction.resolution:,}² pixels", mode.replace("prefill", "denoising step")
    elif prediction.length is None:
        work = f"a batch of {batch}"
    else:
        work = f"{batch} × 1 token after {length}" if mode == "decode" else f"{batch} × {length} tokens"
    options = {
        f"{prediction.quantization} weights": prediction.quantization,
        f"LoRA of rank {prediction.lora}": prediction.lora,
        "float32 master weights": prediction.master_weights,
        "checkpointing": prediction.checkpointing,
    }
    chosen = " and ".join(text for text, is_on in options.items() if is_on)
    engine = "a serving engine" if prediction.engine == "serving" else prediction.engine or "transformers"
    step = f"{prediction.model}, {mode} of {work} in {prediction.dtype}{' with ' * bool(chosen)}{chosen}, on {engine}"
    if prediction.split_over == 1:
        return step
    ways = f"TP {prediction.split_over // prediction.pipeline_stages} × PP {prediction.pipeline_stages}"
    return f"{step}, split over {prediction.split_over} GPUs ({ways})"


def fit_verdict(prediction: Prediction, card: OnGpu) -> str:
    which = "each" if prediction.split_over > 1 else "the"
    peak_bytes = prediction.totals.peak_memory_bytes or 0
    needs = f"{size(peak_bytes)} of {which} {card.name}'s {size(card.memory_bytes)}"
    if not card.fits:
        room = f", of which a step can use {size(card.room_bytes or 0)}" * (peak_bytes <= card.memory_bytes)
        smaller = f" A batch of {card.largest_batch:,} would." if card.largest_batch else ""
        return f"it does not fit, needing {needs}{room}.{smaller} The times below are as if it did."
    rate = f" at an estimated {_rate(card.tokens_per_s)} tokens/s" if card.tokens_per_s else ""
    largest = f" The largest batch is {card.largest_batch:,}." if card.largest_batch else ""
    return f"it fits, in {needs},{rate}".rstrip(",") + f".{largest}"


def generation_speed(prediction: Prediction, card: OnGpu) -> str:
    if card.first_token_us and card.decode_tokens_per_s:
        batch = prediction.batch or 1
        prompts = "a prompt" if prediction.engine == "serving" or batch == 1 else f"all {batch:,} prompts"
        each = f", {_rate(card.decode_tokens_per_s / batch)} for each sequence" * (batch > 1)
        return (
            f"Time to first token is {duration(card.first_token_us)} for {prompts}. "
            f"Decoding then makes {_rate(card.decode_tokens_per_s)} tokens/s{each}."
        )
    return ""


def prefill_warning(card: OnGpu) -> str:
    if card.fits and (card.prefill_memory_bytes or 0) > (card.room_bytes or card.memory_bytes):
        needs = size(card.prefill_memory_bytes or 0)
        return f"But on the {card.name} the prompts must be prefilled in parts: all at once they need {needs}."
    return ""


def _traffic(card: OnGpu) -> str:
    if not card.traffic_us:
        return ""
    return f" With {duration(card.traffic_us)} of traffic it takes {duration(card.step_us or 0)}. On one of the GPUs:"


def _anatomy(prediction: Prediction) -> str:
    parts = [f"{prediction.parameters:,} parameters"]
    if prediction.active_parameters != prediction.parameters:
        parts.append(f"{prediction.active_parameters:,} of them active")
    if prediction.lora:
        parts.append(f"{prediction.trainable_parameters:,} more in adapters")
    if prediction.kv_bytes_per_token and prediction.mode != "train":
        parts.append(f"{prediction.kv_bytes_per_token:,} bytes of KV cache a token")
    if prediction.state_bytes_per_sequence and prediction.mode != "train":
        parts.append(f"{size(prediction.state_bytes_per_sequence)} of state a sequence")
    return f"It has {', '.join(parts)}."


def _side_by_side(screen: Screen, prediction: Prediction) -> None:
    able = [card for card in prediction.gpus if card.fits and card.step_us]
    fastest = min(able, key=lambda card: card.step_us or 0, default=None)
    verdict = (
        f"{fastest.name} is fastest, at an estimated {duration(fastest.step_us or 0)}." if fastest else "it fits none."
    )
    screen.paragraph(f"{step_described(prediction)}: ", styled(verdict, "bold"))
    for warning in filter(None, map(prefill_warning, prediction.gpus)):
        screen.paragraph(styled(warning, "bold"))
    screen.paragraph(_anatomy(prediction))
    screen.line()
    header = ("GPU", "step", "tokens/s", "TTFT", "bound", "fits", "max batch", "needs", "memory", "GB/s", "down to")
    screen.table(header, [_cells(prediction, card) for card in prediction.gpus], align="<>>><<>>>><", elastic=10)
    screen.line()
    screen.notes(prediction.notes)


def _cells(prediction: Prediction, card: OnGpu) -> list[str]:
    return [
        card.name,
        duration(card.step_us) if card.step_us else f"no {card.lacks[0]}",
        _rate(card.tokens_per_s),
        duration(card.first_token_us) if card.first_token_us else "-",
        card.bound or "-",
        "yes" if card.fits else "no",
        "-" if card.largest_batch is None else f"{card.largest_batch:,}",
        size(card.peak_memory_bytes or prediction.totals.peak_memory_bytes or 0),
        size(card.memory_bytes),
        f"{card.memory_gb_per_s:,.0f}",
        next(name for name in _NARROWEST_FIRST if name in card.formats),
    ]


def _rate(tokens_per_s: float | None) -> str:
    """To three digits, which is already more than an estimate has."""
    return f"{float(f'{tokens_per_s:.3g}'):,.10g}" if tokens_per_s else "-"
