"""Packed models give eager's outputs and gradients, for any mask. A test fails if it packed nothing."""

import copy
import random

import numpy as np
import pytest
import torch
import transformers as T
from hypothesis import given
from hypothesis import strategies as st
from imitated_graphs import imitate_graphs
from kernel_checks import assert_close_as_eager
from padded_batches import Dispatched, texts
from small_models import DEVICE, VOCABULARY, decoder, randomized, remedied

from ceiling_scout.optimizer.fx.dataflow import is_random
from ceiling_scout.optimizer.padding.mask_ops import simplify
from ceiling_scout.optimizer.padding.packing import Buckets, Packing
from ceiling_scout.optimizer.padding.tokenwise import Axes

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
HALF = torch.float16 if DEVICE == "cpu" else torch.bfloat16  # Triton cannot interpret bfloat16
on_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="a GPU has no variable-length kernel in float64")


class MeanPooled(torch.nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, input_ids, attention_mask):
        states, mask = self.encoder(input_ids, attention_mask).last_hidden_state, attention_mask[..., None]
        return {"pooled": torch.nn.functional.normalize((states * mask).sum(1) / mask.sum(1))}


def encoder(family, head, dtype=torch.float64, **options):
    options |= {"problem_type": "single_label_classification"}  # else the first call sets it, and is traced apart
    config = getattr(T, f"{family}Config")(vocab_size=VOCABULARY, **SIZES | NO_DROPOUT | options)
    return randomized(getattr(T, family + head)(config), dtype)


def distilbert():
    sizes = {"dim": 32, "hidden_dim": 48, "n_layers": 1, "n_heads": 4}
    config = T.DistilBertConfig(vocab_size=VOCABULARY, dropout=0, attention_dropout=0, **sizes)
    return randomized(T.DistilBertForMaskedLM(config), torch.float64)


def modernbert():
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 0)
    options = {"local_attention": 4, "num_hidden_layers": 2, "classifier_pooling": "mean"}
    return encoder("ModernBert", "ForSequenceClassification", **options, **tokens)


def gpt2():
    rates = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    sizes = {"n_embd": 32, "n_layer": 2, "n_head": 4}
    config = T.GPT2Config(vocab_size=VOCABULARY, bos_token_id=0, eos_token_id=0, **sizes | rates)
    return randomized(T.GPT2LMHeadModel(config), torch.float64)


def small(family, dtype=torch.float64, **options):
    return decoder(family, dtype, **SIZES | {"num_key_value_heads": 2, "head_dim": 8, "num_hidden_layers": 1} | options)


def lora(dtype=torch.float64):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM", init_lora_weights=False)
    return peft.get_peft_model(small("Llama", dtype), config)


def checkpointed():
    model = small("Qwen3", num_hidden_layers=2)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model


def last_token_classifier():
    config = small("Llama").config
    return randomized(T.LlamaForSequenceClassification(config), torch.float64)


def per_row(batch):
    return {"labels": torch.arange(len(batch["input_ids"]), device=DEVICE) % 2}


def per_token(batch):
    return {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def answers(batch):
    """As when a prompt is left out of the loss: no padding has to predict a row's first token."""
    mask = batch["attention_mask"] != 0
    return {"labels": batch["input_ids"].masked_fill(~mask | (mask.cumsum(1) == 1), -100)}


def unlabelled(batch):
    return {}


MODELS = {
    "bert-classifier": (lambda: encoder("Bert", "ForSequenceClassification"), per_row),
    "bert-pooled": (lambda: MeanPooled(encoder("Bert", "Model", num_hidden_layers=1)), unlabelled),
    "roberta": (lambda: encoder("Roberta", "ForSequenceClassification", num_hidden_layers=1), per_row),
    "modernbert-window": (modernbert, per_row),
    "distilbert": (distilbert, per_token),
    "gpt2": (gpt2, answers),
    "mistral-window": (lambda: small("Mistral", sliding_window=3), answers),
    "llama-last-token": (last_token_classifier, per_row),
    "llama-lora": (lora, answers),
    "qwen3-checkpointed": (checkpointed, answers),
}


def is_packed(forward):
    return bool(forward.ran and forward.last_calls("varlen_attention"))


def results(run, model, batch):
    """The first output and its gradients. No padded tensor is read."""
    first = next(iter(run(**batch).values()))
    trained = [each for each in model.parameters() if each.requires_grad]
    return first, *torch.autograd.grad(first.sin().sum(), trained, allow_unused=True)


def assert_as_eager(forward, model, batch):
    """Returns whether the call was packed. Even in float64, transformers takes norms and losses in float32."""
    forward.ran.clear()
    torch.testing.assert_close(
        *(results(each, model, batch) for each in (forward, model)), atol=1e-5, rtol=1e-5, equal_nan=True
    )
    return is_packed(forward)


def odd_batch(draw):
    lengths = [draw.randint(2, 12) for _ in range(draw.randint(2, 5))]
    batch = texts(lengths, draw.choice(["left", "right"]), max(lengths) + draw.randint(0, 2))
    mask, row = batch["attention_mask"], draw.randrange(len(lengths))
    for change in draw.sample(["hole", "empty", "two", "none", "none"], 2):
        if change != "none":
            mask[row, slice(None) if change == "empty" else draw.randrange(mask.shape[1])] = 2 * (change == "two")
    return batch


@on_cpu
@pytest.mark.parametrize("name", MODELS)
def test_any_mask_gives_eagers_results(name):
    build, labels = MODELS[name]
    model, draw = build().train(), random.Random(0)
    forward = Dispatched(model, "unpad")
    for lengths, side in [([7, 3, 5], "right"), ([2, 11, 6, 9, 4], "left"), ([6, 6, 6], "right")]:
        batch = texts(lengths, side)
        reads_padding = side == "left" and name in ("bert-classifier", "roberta")  # as its first token
        assert assert_as_eager(forward, model, batch | labels(batch)) != reads_padding
    for _ in range(12):
        batch = odd_batch(draw)
        assert_as_eager(
            forward, model, batch | draw.choice([labels, per_token if labels is answers else labels])(batch)
        )
    assert len(forward.built) <= 2 * forward.traces


@on_cpu
@pytest.mark.parametrize("lengths", [[4, 2, 3, 4], [5]], ids=["square", "one-row"])
def test_fixed_sizes_that_equal_others(lengths):
    model = small("Llama", head_dim=4, hidden_size=16).train()
    batch = texts(lengths, width=4 if len(lengths) > 1 else 16)
    assert assert_as_eager(Dispatched(model, "unpad", static=True), model, batch | answers(batch))


@on_cpu
def test_rows_packed_by_their_positions():
    model = small("Mistral", sliding_window=3).train()
    forward = Dispatched(model, "unpad")
    for rows in ([[3, 5], [8]], [[1, 1, 4], [2, 4], [5, 1]]):
        positions = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in rows])
        ids = torch.randint(3, VOCABULARY, positions.shape)
        assert assert_as_eager(forward, model, {"input_ids": ids, "position_ids": positions, "labels": ids})
    assert len(forward.built) == 1


@on_cpu
@pytest.mark.parametrize("rate", [0.0, 0.5])
def test_a_checkpoint_repeats_its_dropout_and_is_random_only_with_some(rate):
    model, batch, found = small("Llama", attention_dropout=rate).train(), texts([7, 3, 5]), []
    for _ in range(2):
        forward = Dispatched(model, "unpad")
        torch.manual_seed(1)
        found.append(results(forward, model, batch | answers(batch)))
        model.gradient_checkpointing_enable({"use_reentrant": False})
    torch.testing.assert_close(*found)
    assert is_packed(forward) and forward.last_calls("tag_activation_checkpoint")
    assert any(map(is_random, forward.built[-1].graph.nodes)) == bool(rate)  # which rules out a CUDA graph


@on_cpu
@pytest.mark.parametrize("is_checkpointed", [False, True], ids=["cached", "checkpointed"])
def test_latent_attention_and_a_grouped_router(is_checkpointed):
    """Its keys are copied into an empty tensor, and its values are narrower than they."""
    latent = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1}
    layers = {"first_k_dense_replace": 0, "moe_intermediate_size": 16, "num_key_value_heads": 4}
    model = small("DeepseekV3", torch.float32, use_cache=not is_checkpointed, **latent | experts | layers).train()
    if is_checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    eager, (forward, _) = copy.deepcopy(model), remedied(model, ["unpad", "experts"])
    batch, found = texts([7, 3, 5], "left"), []
    for each in model, eager:
        output = each(**batch | answers(batch))
        found.append((output.loss, output.logits + 0, torch.autograd.grad(output.loss, list(each.parameters()))))
    torch.testing.assert_close(*found, atol=1e-5, rtol=1e-4)
    assert all(remedy.summary() and not remedy.obstacle() for remedy in forward.remedies)


def test_latent_attention_at_deepseeks_head_sizes():
    latent = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
    model = small("DeepseekV3", HALF, head_dim=64, num_key_value_heads=4, use_cache=False, **latent).train()
    eager, exact, batch = copy.deepcopy(model), copy.deepcopy(model).double(), texts([17, 5, 9])
    forward, _ = remedied(model, ["unpad"])

    def gradients(each):
        grads = torch.autograd.grad(each(**batch | answers(batch)).loss, list(each.parameters()))
        return torch.cat([grad.flatten() for grad in grads])

    assert_close_as_eager(*map(gradients, (model, eager, exact)))
    assert forward.remedies[0].summary()


@torch.no_grad()
def test_the_core_sees_few_shapes():
    model, draw = MeanPooled(encoder("Bert", "Model", torch.float32, num_hidden_layers=1)).eval(), random.Random(0)
    forward = Dispatched(model, "unpad")
    for _ in range(40):
        forward(**texts([draw.randint(20, 60) for _ in range(draw.randint(13, 16))]))
        assert is_packed(forward)
    shapes = {tuple(arg.shape for arg in args) for _, args in forward.ran}
    assert len(forward.ran) == 40 and len(shapes) <= 8


@given(st.lists(st.lists(st.integers(1, 700), min_size=1, max_size=70), min_size=1, max_size=3))
def test_every_token_is_in_a_sequence_within_the_bounds(stream):
    """The kernels leave any other token's result unwritten."""
    buckets = Buckets(torch.device("cuda"))
    for lengths in stream:
        kept = np.arange(700) < np.array(lengths)[:, None]
        packing = Packing(kept.shape, np.flatnonzero(kept), np.cumsum([0, *lengths]), buckets, torch.device("cpu"))
        tokens, found = packing.pack(torch.from_numpy(kept), Axes(0, 1)).numel(), packing.cu_seqlens.diff().tolist()
        assert found[: len(lengths)] == lengths and sum(found) == tokens and tokens % 128 == 0
        assert min(found) >= 0 and max(found) <= len(packing.longest)
        assert tokens < sum(lengths) + max(128, sum(lengths) / 8)


JOBS = {
    "embed": (lambda: MeanPooled(encoder("Bert", "Model", HALF)).eval(), unlabelled),
    "classifier_finetune": (lambda: encoder("Bert", "ForSequenceClassification", torch.float32), per_row),
    "lora_sft": (lambda: lora(HALF), answers),
    "full_sft": (lambda: small("Qwen3", torch.float32, tie_word_embeddings=True), answers),
}
KERNELS = ["unpad", "no-needless-mask", "fused-norm", "merged-projections", "gated-act", "rotary", "fused-loss"]


@pytest.mark.parametrize(
    "more", [[], pytest.param(["torch-compile", "cuda-graph"], marks=pytest.mark.gpu)], ids=["kernels", "compiled"]
)
@pytest.mark.parametrize("name", JOBS)
def test_the_jobs_with_the_other_remedies(name, more):
    build, labels = JOBS[name]
    model, trains = build(), name != "embed"
    eager, exact = copy.deepcopy(model), copy.deepcopy(model).double()
    forward, _ = remedied(model, KERNELS + more)

    def flat(each, batch):
        with torch.autocast(DEVICE, HALF, trains and each is not exact), torch.set_grad_enabled(trains):
            first = next(iter(each(**batch).values()))
        weights = [weight for weight in each.parameters() if weight.requires_grad]
        return torch.cat([grad.flatten() for grad in torch.autograd.grad(first, weights)]) if trains else first

    for lengths in [[17, 5, 9, 12], [6, 19, 8, 11], [18, 6, 9, 10], [16, 8, 9, 11]][: 4 if more else 1]:
        batch = texts(lengths)
        assert_close_as_eager(*(flat(each, batch | labels(batch)) for each in (model, eager, exact)))
    found = {remedy.name for remedy in forward.remedies if remedy.summary()}
    assert found >= {"unpad", "fused-norm", *more, *["gated-act", "rotary", "fused-loss"] * name.endswith("sft")}


@on_cpu
@pytest.mark.filterwarnings("error:Ceiling Scout")
def test_a_pooler_and_its_loss_are_one_cuda_graph_for_each_batch_size(monkeypatch):
    imitate_graphs(monkeypatch)
    model = encoder("Bert", "ForSequenceClassification", num_hidden_layers=1).train()
    model.classifier = torch.nn.Sequential(*(randomized(torch.nn.Linear(32, n), torch.float64) for n in (32, 32, 2)))
    eager, (forward, _) = copy.deepcopy(model), remedied(model, ["unpad", "cuda-graph"])
    for lengths in [[7, 3, 5], [4, 9, 2], [11, 6, 6], [3, 8, 2], [5, 2], [9, 4], [3, 7], [6, 12, 5]]:
        batch = texts(lengths)
        for each in (model, eager):
            each(**batch | per_row(batch)).loss.backward()  # and so the gradients add up
        torch.testing.assert_close(*([weight.grad for weight in each.parameters()] for each in (model, eager)))
    assert len(forward.remedies[1]._runners[1].replays) == 2


@pytest.mark.parametrize(
    ("gather", "is_view"),
    [
        (lambda x, rows, keys: x[rows[:, None, None, None], (keys + 0)[None, None, None, :]], True),
        (lambda x, rows, keys: x[rows.view(-1, 1), keys], True),
        (lambda x, rows, keys: x[rows[None], keys[:, None]], False),
        (lambda x, rows, keys: x[rows, rows], False),
        (lambda x, rows, keys: x[rows[:, None], keys + 1], False),
    ],
)
def test_a_mask_that_is_gathered_in_order_is_read_where_it_lies(gather, is_view):
    def backend(graph, _):
        simplify(graph.graph)
        graph.recompile()
        return graph

    def read(x, like):
        return gather(x, torch.arange(like.shape[0]), torch.arange(like.shape[1]))

    x, like = torch.rand(4, 9) > 0.5, torch.empty(3, 7)
    found = torch.compile(read, backend=backend, dynamic=True)(x, like)
    assert torch.equal(found, read(x, like)) and (found.data_ptr() == x.data_ptr()) == is_view
