"""The text jobs as an expert would rewrite them by hand, with no padding.

The collator joins a batch's texts into one row, which is not timed. Attention is FlashAttention-2 on cumulative
lengths. One layer is compiled for any number of tokens, or runs Liger's kernels. The head sees only labelled tokens.
The token count is rounded up, and each count has a CUDA graph of the whole step, the optimizer's update included.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
import transformers as T
from torch import Tensor

ROUNDED_TO = 128
CHECKED_LENGTH = 256  # eager needs several times our memory for the whole width
MAX_ERRORS = {"outputs": 0.02, "gradients": 0.1}  # relative to eager's, which is 16-bit work too


@torch.library.custom_op("flattened::attend", mutates_args=(), tags=[torch.Tag.nondeterministic_seeded])
def _attend(
    q: Tensor, k: Tensor, v: Tensor, starts: Tensor, longest: int, dropout: float, causal: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The kernel behind `varlen_attn`, which offers no dropout."""
    forward = torch.ops.aten._flash_attention_forward
    out, lse, rng_state, *_ = forward(q, k, v, starts, starts, longest, longest, dropout, causal, False)
    return out.contiguous(), lse, rng_state


@torch.library.custom_op("flattened::attend_backward", mutates_args=())
def _attend_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, starts: Tensor, out: Tensor, lse: Tensor, rng_state: Tensor,
    longest: int, dropout: float, causal: bool,
) -> list[Tensor]:  # fmt: skip
    grads = torch.ops.aten._flash_attention_backward(
        grad, q, k, v, out, lse, starts, starts, longest, longest, dropout, causal, rng_state, lse.new_empty(0)
    )
    return [each.contiguous() for each in grads]


@_attend.register_fake
def _(q, *_):
    lse = q.new_empty((q.shape[1], q.shape[0]), dtype=torch.float32)
    return q.new_empty(q.shape), lse, q.new_empty(2, dtype=torch.uint64)


@_attend_backward.register_fake
def _(grad, q, k, v, *_):
    return [each.new_empty(each.shape) for each in (q, k, v)]


def _save(ctx, inputs, output):
    ctx.save_for_backward(*inputs[:4], *output)
    ctx.settings = inputs[4:]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


_attend.register_autograd(
    lambda ctx, grad, *_: (*_attend_backward(grad, *ctx.saved_tensors, *ctx.settings), *[None] * 4), setup_context=_save
)


def attend(q, k, v, starts, longest, dropout=0.0, causal=False):
    return _attend(q.bfloat16(), k.bfloat16(), v.bfloat16(), starts, longest, dropout, causal)[0]


def _filled(values, filler=0):
    return F.pad(values, (0, -len(values) % ROUNDED_TO), value=filler)


def flatten(batch):
    """The filler at the end is one more text, which nothing reads."""
    mask, labels = batch["attention_mask"].bool(), batch.get("labels")
    rows, positions = mask.nonzero().unbind(1)
    flat = {"ids": _filled(batch["input_ids"][mask]), "positions": _filled(positions), "rows": _filled(rows, -1)}
    flat["starts"] = F.pad(F.pad(mask.sum(1).cumsum(0), (1, 0)), (0, 1), value=len(flat["ids"])).int()
    if labels is not None and labels.ndim == 2:
        following = F.pad(labels[:, 1:], (0, 1), value=-100)[mask]
        labelled = (following != -100).nonzero()[:, 0]
        return flat | {"labelled": _filled(labelled), "labels": _filled(following[labelled], -100)}
    return flat | ({} if labels is None else {"labels": labels})


def compiled(function, *token_axes):
    """Once for all layers and token counts. `token_axes` gives each argument's, or None."""
    function = torch.compile(function, fullgraph=True)

    def call(*args):
        for argument, axis in zip(args, token_axes, strict=False):
            if axis is not None:
                torch._dynamo.maybe_mark_dynamic(argument, axis)
        return function(*args)

    return call


def _merged_qkv(layer):
    parts = layer.attention.self.query, layer.attention.self.key, layer.attention.self.value
    return torch.cat([each.weight for each in parts]), torch.cat([each.bias for each in parts])


def bert(model, is_trained):
    def embed(ids, positions):
        parts = model.embeddings
        x = parts.word_embeddings(ids) + parts.token_type_embeddings.weight[0] + parts.position_embeddings(positions)
        return parts.dropout(parts.LayerNorm(x))

    def block(x, starts, layer, qkv):
        attention = layer.attention.self
        q, k, v = F.linear(x, *qkv or _merged_qkv(layer)).unflatten(1, (3, attention.num_attention_heads, -1)).unbind(1)
        mixed = attend(q, k, v, starts, model.config.max_position_embeddings, attention.dropout.p * layer.training)
        x = layer.attention.output(mixed.flatten(1), x)
        return layer.output(layer.intermediate(x), x)

    embed, block = compiled(embed, 0, 0), compiled(block, 0)
    with torch.no_grad():
        layers = {layer: None if is_trained else _merged_qkv(layer) for layer in model.encoder.layer}

    def states(flat):
        x = embed(flat["ids"], flat["positions"])
        for layer, qkv in layers.items():
            x = block(x, flat["starts"], layer, qkv)
        return x

    return states


def embedding(model):
    states = bert(model.encoder, is_trained=False)

    def forward(flat):
        rows = flat["rows"]
        members = rows == torch.arange(len(flat["starts"]) - 2, device=rows.device)[:, None]
        return F.normalize(members.bfloat16() @ states(flat))  # a sum points where the mean does

    return forward


def classifying(model):
    states = bert(model.bert, is_trained=True)

    def forward(flat):
        pooled = model.bert.pooler(states(flat).index_select(0, flat["starts"][:-2])[:, None])
        return F.cross_entropy(model.classifier(model.dropout(pooled)), flat["labels"])

    return forward


def language_modelling(model, with_liger=False, longest=768):
    model = model.get_base_model() if hasattr(model, "peft_config") else model

    def attention(module, q, k, v, mask, starts, **_):
        return attend(*(x.squeeze(0).transpose(0, 1) for x in (q, k, v)), starts, longest, causal=True)[None], None

    def block(x, cos, sin, starts, layer):
        return layer(x, position_embeddings=(cos, sin), starts=starts)

    def loss(x, labels):
        return F.cross_entropy(model.lm_head(x).float(), labels)

    T.AttentionInterface.register("flattened", attention)
    model.config._attn_implementation = "flattened"
    if with_liger:
        from liger_kernel import transformers as liger

        # Its fused loss reads a count on the host, which no CUDA graph can hold.
        getattr(liger, f"apply_liger_kernel_to_{model.config.model_type}")(
            model=model, fused_linear_cross_entropy=False
        )
    block, loss = block if with_liger else compiled(block, 1, 1, 1), compiled(loss, 0, 0)

    def forward(flat):
        x = model.model.embed_tokens(flat["ids"][None])
        cos, sin = model.model.rotary_emb(x, flat["positions"][None])
        x.requires_grad_()  # so that the first layer is compiled as the others are
        for layer in model.model.layers:
            x = block(x, cos, sin, flat["starts"], layer)
        return loss(model.model.norm(x.squeeze(0).index_select(0, flat["labelled"])), flat["labels"])

    return forward


FORWARDS = {"embed": embedding, "embed_sorted": embedding, "classifier_finetune": classifying}
FORWARDS |= {"lora_sft": language_modelling, "full_sft": language_modelling}


def has_rewrite(case, with_liger):
    return case in FORWARDS and (not with_liger or FORWARDS[case] is language_modelling)


def captured(step):
    """A shape's first step runs as it is, and is then recorded. All graphs share one pool."""
    graphs, pool, stream = {}, torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def run(flat):
        shapes = tuple(each.shape for each in flat.values())
        if shapes in graphs:
            graph, inputs, result = graphs[shapes]
            for name, each in flat.items():
                inputs[name].copy_(each)
            graph.replay()
            return result
        graph, inputs = torch.cuda.CUDAGraph(), {name: each.clone() for name, each in flat.items()}
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            result = step(inputs)
        with torch.cuda.graph(graph, pool, stream):
            graphs[shapes] = graph, inputs, step(inputs)
        return result

    return run


def _results(job, forward):
    """What is compared with eager's, with no update."""

    def step(batch):
        with torch.set_grad_enabled(bool(job.optimizer)), _autocast(job):
            output = forward(batch)
        if not job.optimizer:
            return {"outputs": output}
        grads = torch.autograd.grad(output, job.optimizer.param_groups[0]["params"])
        return {"outputs": output.detach(), "gradients": torch.cat([each.flatten() for each in grads])}

    return step


def _autocast(job):
    return torch.autocast(next(job.model.parameters()).device.type, torch.bfloat16, enabled=bool(job.optimizer))


def _checked_forward(job, make_forward):
    """Checked with dropout off, through a replay, on a batch that was not the one recorded."""
    has_dropout = any(isinstance(each, torch.nn.Dropout) and each.p for each in job.model.modules())
    was_training = job.model.training
    job.model.train(was_training and not has_dropout)
    batch = {name: each[..., :CHECKED_LENGTH] for name, each in job.draw().items()}
    expected = _results(job, lambda batch: job.model(**batch).loss if job.optimizer else job.model(**batch))(batch)
    forward = make_forward()
    step = captured(_results(job, forward))
    step(flatten({name: each.flip(0) for name, each in batch.items()}))
    found = step(flatten(batch))
    errors = {name: ((found[name] - each).norm() / each.norm()).item() for name, each in expected.items()}
    if not all(error <= MAX_ERRORS[name] for name, error in errors.items()):
        raise ArithmeticError(f"The flattened job is not eager's: {errors}")
    job.model.train(was_training)
    return forward, errors


def rewritten(case, job, with_liger):
    """The job, to be run on batches that went through `flatten`, and how far its results are from eager's."""
    options = {"with_liger": True} if with_liger else {}
    forward, errors = _checked_forward(job, lambda: FORWARDS[case](job.model, **options))
    if not job.optimizer:
        return replace(job, run=captured(torch.no_grad()(forward))), errors
    (group,) = job.optimizer.param_groups
    group["capturable"] = True

    def step(flat):
        with _autocast(job):
            loss = forward(flat)
        loss.backward()
        norm = torch.nn.utils.get_total_norm([each.grad for each in group["params"]])
        job.optimizer.grad_scale = norm.clamp(min=1)  # fused AdamW divides by it, which clips in the same pass
        job.optimizer.step()
        job.optimizer.zero_grad()
        return loss.detach()

    return replace(job, run=captured(step)), errors
