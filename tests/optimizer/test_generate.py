"""`generate` over a static cache. With no GPU, graphs are imitated."""

import copy
import functools
import pickle
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch
import transformers as T
from imitated_graphs import imitate_graphs
from rewriting import without_code_generation
from small_models import DEVICE, VOCABULARY, decoder, padding_mask, randomized, remedied, tokens

from ceiling_scout.optimizer import plan
from ceiling_scout.optimizer.hf import (
    decode_loop,
    decode_step,
    dependent_launches,
    early_reads,
    generate,
    live_rows,
    other_batches,
    prefill,
    static_cache,
)
from ceiling_scout.optimizer.hf.model_state import state_of
from ceiling_scout.optimizer.install import RemediedForward, plan_of, running
from ceiling_scout.optimizer.padding.packing import Packing
from ceiling_scout.optimizer.passes import _quantize_linear
from ceiling_scout.optimizer.passes import static_cache as remedy
from ceiling_scout.optimizer.pipeline import known_remedies
from ceiling_scout.optimizer.search import strategy
from ceiling_scout.optimizer.search.generation import Shortener
from ceiling_scout.optimizer.search.stream import stream_of
from ceiling_scout.optimizer.verify import reference
from ceiling_scout.optimizer.verify.checker import AccuracyChecker
from ceiling_scout.optimizer.verify.snapshot import preserved
from ceiling_scout.utils.stages import show_stages

pytestmark = pytest.mark.filterwarnings("ignore:Ceiling Scout")  # `pair` traces no prompt

KERNELS = ["no-needless-mask", "matrix-vector", "decode-attention", "static-cache"]
FULL = {"max_new_tokens": 7, "min_new_tokens": 7, "return_dict_in_generate": True, "output_logits": True}


@pytest.fixture(autouse=True)
def graphs(monkeypatch):
    imitate_graphs(monkeypatch)
    monkeypatch.setattr(static_cache, "MIN_CAPACITY", 16)
    monkeypatch.setattr("ceiling_scout.kernels.ops.sampling.op.HISTORY", 4)
    if DEVICE == "cpu":
        monkeypatch.setattr(decode_step, "CAPTURED_ON", ("cpu",))


def pair(model=None, names=("static-cache",), traces_prompts=False):
    """The remedied model and its eager twin. Only one-token steps are traced, to save time."""
    model = (model or decoder(dtype=torch.float32, use_cache=True, num_hidden_layers=1)).eval()
    eager = copy.deepcopy(model)
    forward, undo = remedied(model, names)
    if not traces_prompts:
        entry = forward.tracer._entry
        forward.tracer._entry = lambda r: entry(r) if decode_step.DECODE_STEP.get() else forward.original
        planned(model)._prefill._prompt._is_one_graph = False
        planned(model)._prefill.encode = lambda inputs: model.get_encoder()(**inputs)
    return model, eager, undo


def planned(model):
    return plan_of(model).remedies[-1].decoder


def last_step(model):
    return list(planned(model).steps.values())[-1]


@pytest.fixture
def lean_loops(monkeypatch):
    loops = []
    monkeypatch.setattr(generate, "decode", lambda *a, **k: loops.append(1) or decode_loop.decode(*a, **k))
    return loops


def assert_same_tokens(model, eager, *args, **options):
    results = []
    for each in (model, eager):
        torch.manual_seed(1)
        results.append((each.generate(*args, **copy.deepcopy(options)), torch.rand(1, device=DEVICE)))
    torch.testing.assert_close(*results)
    return results[0][0]


def assert_same(model, eager, *args, **options):
    results = []
    for each in (model, eager):
        torch.manual_seed(1)
        results.append(each.generate(*args, **FULL | copy.deepcopy(options)))
    torch.testing.assert_close(*(numbers(result) for result in results), atol=2e-4, rtol=2e-4)
    return results


def numbers(output):
    layers = [layer for layers in static_cache.layers_of(output[decode_step.CACHE]) for layer in layers]
    assert type(output[decode_step.CACHE]) in (T.DynamicCache, T.EncoderDecoderCache)
    return output.sequences, output.logits, [(layer.keys, layer.values, layer.get_seq_length()) for layer in layers]


def test_prompts_padding_sampling_and_beams_and_outputs_that_last():
    model, eager, _ = pair()
    mask, results = padding_mask(2, 8).flip(1), []
    for options in [{}, {"attention_mask": mask}, {"do_sample": True, "top_k": 20}]:
        results.append(assert_same(model, eager, tokens(2, 8), **options))
        assert last_step(model).replay
    results.append(assert_same(model, eager, tokens(1, 5), num_beams=2))
    results.append(assert_same(model, eager, inputs_embeds=torch.randn(2, 3, 64, device=DEVICE)))
    assert planned(model).steps_taken == 5 * 6
    for ours, theirs in results:
        torch.testing.assert_close(numbers(ours), numbers(theirs), atol=2e-4, rtol=2e-4)


def test_the_cache_grows_and_the_callers_own_carries_on():
    model, eager, _ = pair(names=["decode-attention", "static-cache"])
    ours, _ = assert_same(model, eager, tokens(1, 12))
    assert last_step(model).buffers.capacity == 32 and "1 places" in plan_of(model).remedies[0].summary()
    assert "index_copy_" not in last_step(model)._graph[0].__self__.code
    longer = torch.cat([ours.sequences, tokens(1, 2)], 1)
    assert_same(model, eager, longer, past_key_values=ours.past_key_values)
    assert planned(model).steps_taken == 12


def test_guards_are_passed_once_a_call_so_weights_and_hooks_are_followed(monkeypatch):
    model, eager, _ = pair()
    prompt = tokens(1, 4)
    assert_same(model, eager, prompt)
    run_graph, graphs = decode_step.DecodeStep.run_graph, []
    monkeypatch.setattr(decode_step.DecodeStep, "run_graph", lambda *args: graphs.append(1) or run_graph(*args))
    with torch.no_grad():
        for each in (model, eager):
            each.lm_head.weight.mul_(-1)
    assert_same(model, eager, prompt)
    assert len(graphs) == 1
    for each in (model, eager):
        each.lm_head.weight.data = each.lm_head.weight.data.flip(0)
    assert_same(model, eager, prompt)
    seen = {model: [], eager: []}
    for each, states in seen.items():
        each.model.norm.register_forward_hook(lambda module, args, output, states=states: states.append(output))
    with pytest.warns(UserWarning, match="a hook within the model"):
        assert_same(model, eager, prompt)
    torch.testing.assert_close(seen[model], seen[eager], atol=2e-4, rtol=2e-4)


def test_stopping_early_and_by_the_callers_criterion():
    model, eager, _ = pair()
    prompt, calls = tokens(1, 4), []
    end = eager.generate(prompt, max_new_tokens=6)[0, -1].item()
    expected = eager.generate(prompt, max_new_tokens=11, eos_token_id=end)
    assert torch.equal(model.generate(prompt, max_new_tokens=11, eos_token_id=end), expected)
    assert planned(model).steps_taken == expected.shape[1] - 4  # one more than was needed

    def after_five(ids, scores):
        calls.append(ids.shape[1])
        return torch.full((1,), len(calls) >= 5, device=DEVICE)

    model.generate(prompt, max_new_tokens=11, min_new_tokens=11, stopping_criteria=[after_five])
    assert calls == [5, 6, 7, 8, 9]


def test_the_lean_loop_gives_transformers_tokens_and_random_state(lean_loops):
    model, eager, _ = pair()
    prompt, mask = tokens(3, 5), padding_mask(3, 5).flip(1)
    free = eager.generate(prompt, attention_mask=mask, max_new_tokens=6)
    ends = [free[row, 5 + place].item() for row, place in enumerate((0, 2, 4))]
    lean = [
        {},
        {"min_new_tokens": 3},
        {"min_length": 7, "repetition_penalty": 1.5},
        {"do_sample": True, "top_p": 0.2},
        {"do_sample": True, "top_p": 0.9, "top_k": 0, "temperature": 0.7, "min_new_tokens": 4},
        {"do_sample": True, "top_p": 0.9, "min_p": 0.1, "num_return_sequences": 2},
        {"min_new_tokens": 8, "stopping_criteria": [T.EosTokenCriteria(free[:, 6].clone())]},
        {"min_new_tokens": 9, "forced_eos_token_id": ends[0], "no_repeat_ngram_size": 2},
        {"min_new_tokens": 8, "exponential_decay_length_penalty": (1, 2.0)},
        {"stopping_criteria": [T.MaxLengthCriteria(11), T.MaxLengthCriteria(8)]},
        {"suppress_tokens": ends[1:], "begin_suppress_tokens": ends[:1], "prefill_chunk_size": 2},
        {"generation_config": T.GenerationConfig(do_sample=True, top_k=0, min_new_tokens=2)},
        {"max_time": 1e6},
        *({"logits_processor": [T.RepetitionPenaltyLogitsProcessor(9.0, start)]} for start in (4, 7)),
        {"do_sample": True, "top_k": 9, "top_p": 0.8, "min_p": 0.3, "temperature": 1.3, "repetition_penalty": 2.0},
    ]
    for options in [*lean, {"generation_config": T.GenerationConfig(num_beams=3)}]:
        assert_same_tokens(model, eager, prompt, attention_mask=mask, max_new_tokens=9, eos_token_id=ends, **options)
    assert len(lean_loops) == len(lean)


def test_what_falls_back():
    model, eager, _ = pair()
    prompt = tokens(1, 4).repeat(1, 2)
    expected = eager.generate(prompt, max_new_tokens=5)
    for options in [
        {"use_cache": False},
        {"past_key_values": T.StaticCache(model.config, 16), "disable_compile": True},
    ]:
        assert torch.equal(model.generate(prompt, max_new_tokens=5, **options), expected)
    assert planned(model).steps_taken == 0
    assert_same(model, eager, prompt, guidance_scale=1.5)
    assert torch.equal(model.generate(prompt, max_new_tokens=5, prompt_lookup_num_tokens=2), expected)
    with ThreadPoolExecutor(1) as pool:

        def meanwhile(ids, scores):
            assert torch.equal(pool.submit(model.generate, prompt, max_new_tokens=5).result(), expected)
            return scores

        other = tokens(1, 8)
        found = model.generate(other, max_new_tokens=3, logits_processor=[meanwhile])
    assert torch.equal(found, eager.generate(other, max_new_tokens=3))


def test_copies_and_undo_have_the_plain_generate(monkeypatch):
    monkeypatch.setattr(generate, "_decoders", {})  # those of other tests may await the collector
    model, _, undo = pair()
    prompt, decoding = tokens(1, 4), planned(model)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), copy.copy(model)):
        assert twin.generate.__self__ is twin
        twin._modules = dict(twin._modules, lm_head=torch.nn.Linear(64, VOCABULARY, device=DEVICE))
        expected = twin.generate(prompt, max_new_tokens=3, use_cache=False)
        assert torch.equal(twin.generate(prompt, max_new_tokens=3), expected)
    model.generate = wrapper = functools.partial(model.generate, max_new_tokens=2)
    undo()
    model.generate(prompt)
    assert model.generate is wrapper and not decoding.steps_taken
    assert not hasattr(T.GenerationMixin._sample, "__wrapped__")


def gpt2():
    config = T.GPT2Config(vocab_size=VOCABULARY, n_embd=64, n_layer=1, n_head=2, bos_token_id=1, eos_token_id=1)
    return randomized(T.GPT2LMHeadModel(config), torch.float32)


def gemma3():
    layers = ["sliding_attention", "full_attention"]
    return decoder("Gemma3Text", torch.float32, use_cache=True, sliding_window=5, layer_types=layers)


@pytest.mark.parametrize("build", [gpt2, gemma3])
def test_other_decoders_with_our_kernels(build):
    model, eager, _ = pair(build(), KERNELS)
    assert_same(model, eager, tokens(2, 7), attention_mask=padding_mask(2, 7).flip(1), pad_token_id=0)
    masks, *others = plan_of(model).remedies
    assert last_step(model).replay and all(remedy.summary() for remedy in others)
    code = last_step(model)._graph[0].__self__.code
    assert "arange" not in code and ".cos()" not in code
    assert not masks.summary()  # only decode steps are traced here, and they keep their mask


def test_alibi_is_as_long_as_the_buffers_though_generate_drops_the_mask():
    config = T.FalconConfig(
        vocab_size=VOCABULARY, hidden_size=64, num_hidden_layers=1, num_attention_heads=2, alibi=True
    )
    model, eager, _ = pair(randomized(T.FalconForCausalLM(config), torch.float32))
    for length in (7, 3):
        assert_same(model, eager, tokens(2, length), pad_token_id=0)
    assert last_step(model).replay or DEVICE == "cuda"  # where copying the slopes over is a sync


def test_a_llama_layer_takes_few_kernels():
    model, _, _ = pair(decoder(dtype=torch.float16, use_cache=True, num_hidden_layers=1), [*KERNELS, "rotary"])
    model.generate(tokens(1, 4), max_new_tokens=2, min_new_tokens=2)
    with torch.no_grad(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run, args = last_step(model)._graph
        run(*args)
    calls = [event for event in profile.events() if event.name.startswith("ceiling_scout")]
    ours = [call.name.split("::")[1] for call in calls if not any(child in calls for child in call.cpu_children)]
    ours = [name for name in ours if name not in ("decode_mask", "rotary_tables")]
    assert ours[:6] == ["matrix_vector", "rotate_store_attend", *["matrix_vector"] * 4]
    assert not {"aten::linear", "aten::index_copy_", "aten::silu", "aten::rsqrt"} & {e.name for e in profile.events()}


ON_A_GPU = [*KERNELS, "fused-norm", "merged-projections", "gated-act", "rotary", "cuda-graph"]


@pytest.mark.parametrize(
    "names",
    [
        ["no-needless-mask", "cuda-graph", "static-cache"],
        pytest.param(ON_A_GPU, marks=pytest.mark.gpu),
        pytest.param([*ON_A_GPU, "torch-compile"], marks=pytest.mark.gpu),
    ],
    ids=lambda names: str(len(names)),
)
def test_the_check_of_results_sees_every_replayed_token(names):
    model, prompt = decoder(use_cache=True, num_hidden_layers=1).eval(), tokens(1, 6)
    with preserved(model, None) as snapshot:
        checker = AccuracyChecker(model, lambda: model.generate(prompt, max_new_tokens=8, min_new_tokens=8), snapshot)
        forward = RemediedForward(model, names, strict=True)
        assert checker.check(forward, calls=4) <= 2 * checker.eager_error
    assert list(forward.remedies[-1].decoder.steps.values())[-1].replay
    assert sum("logits" in name for name in checker._reference) == 8


def test_a_close_call_between_beams_does_not_fail_the_check():
    model, prompt = decoder(dtype=torch.bfloat16, use_cache=True).eval(), tokens(4, 6)
    with torch.no_grad():
        model.lm_head.weight.mul_(0.02)  # all tokens are nearly as likely, so rounding decides among beams
    with preserved(model, None) as snapshot:
        checker = AccuracyChecker(model, lambda: model.generate(prompt, max_new_tokens=12, num_beams=4), snapshot)
    assert checker.eager_error < 0.02


def test_the_callers_own_cache_holds_no_token_too_many():
    model, eager, _ = pair()
    prompt, caches = tokens(1, 4), [T.DynamicCache(), T.DynamicCache()]
    end = eager.generate(prompt, max_new_tokens=3)[0, -1].item()
    for each, cache in zip((model, eager), caches, strict=True):
        each.generate(prompt, max_new_tokens=9, eos_token_id=end, **{decode_step.CACHE: cache})
    model.generate(tokens(1, 4), max_new_tokens=3)
    torch.testing.assert_close(*(cache.layers[0].keys for cache in caches), atol=2e-4, rtol=2e-4)


def test_new_lengths_and_batch_sizes_need_no_new_trace_and_old_ones_no_new_capture():
    model, eager, _ = pair(names=["decode-attention", "static-cache"])
    for shape in [(5, 40), (3, 4), (2, 20), (5, 40), (3, 6)]:
        assert_same_tokens(model, eager, tokens(*shape), max_new_tokens=5, min_new_tokens=5)
        assert last_step(model).replay
    assert len(plan_of(model).tracer.graphs) == 1 and len(planned(model).steps) == 3
    assert "1 places" in plan_of(model).remedies[0].summary()


def test_buffers_grow_within_a_call_and_are_given_back(monkeypatch):
    monkeypatch.setattr("ceiling_scout.optimizer.hf.decoder.MAX_TOKENS_AHEAD", 1)
    monkeypatch.setattr(static_cache, "MAX_IDLE_CALLS", 2)
    model, eager, _ = pair()
    assert_same(model, eager, tokens(8, 70))
    assert_same(model, eager, tokens(2, 13))  # from one part of the memory to another
    assert [capacity for _, capacity in planned(model).steps] == [80, 16, 32]
    assert_same(model, eager, tokens(2, 3))
    assert not planned(model).steps


def replace_the_head(model, seen):
    torch.manual_seed(2)
    model.lm_head = torch.nn.Linear(64, VOCABULARY, bias=False, device=DEVICE)


CHANGES = {
    "root hook": lambda model, seen: model.register_forward_hook(lambda _, __, output: seen.append(output.logits)),
    "inner hook": lambda model, seen: model.model.embed_tokens.register_forward_pre_hook(
        lambda _, args: seen.append(args[0])
    ),
    "global hook": lambda model, seen: torch.nn.modules.module.register_module_forward_hook(
        lambda module, _, output: seen.append(output) if module is model.model.norm else None
    ),
    "new module": replace_the_head,
    "new attribute": lambda model, seen: setattr(model.model.norm, "variance_epsilon", 1e12),
    "new data": lambda model, seen: setattr(model.lm_head.weight, "data", model.lm_head.weight.data.flip(0)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_in_the_middle_of_a_call(change):
    model, eager, _ = pair()
    prompt, found = tokens(1, 4), []
    for each in (model, eager):
        seen, handles = [], []

        def processor(ids, scores, each=each, seen=seen, handles=handles):
            handles += [CHANGES[change](each, seen)] if ids.shape[1] == 9 else []
            return scores + torch.where(torch.arange(VOCABULARY, device=DEVICE) == 2, 1e4 * (ids.shape[1] - 11.5), 0)

        found.append((each.generate(prompt, max_new_tokens=12, eos_token_id=2, logits_processor=[processor]), seen))
        for handle in filter(None, handles):
            handle.remove()
    torch.testing.assert_close(*found, atol=2e-4, rtol=2e-4)
    assert planned(model).steps_taken >= 5 and len(found[0][1]) == (3 if "hook" in change else 0)


@pytest.mark.parametrize("change", ["new data", "global hook"])
def test_a_streamers_change_holds_from_the_next_token(change, lean_loops):
    model, eager, _ = pair()
    prompt, found = tokens(1, 4), []
    for each in (model, eager):
        seen, streamed = [], []

        def put(_, each=each, seen=seen, streamed=streamed):
            streamed.append(CHANGES[change](each, seen) if len(streamed) == 6 else None)

        streamer = types.SimpleNamespace(put=put, end=lambda: None)
        found.append((each.generate(prompt, max_new_tokens=9, min_new_tokens=9, streamer=streamer), seen))
        for handle in filter(None, streamed):
            handle.remove()
    torch.testing.assert_close(*found, atol=2e-4, rtol=2e-4)
    assert lean_loops


def test_a_criterion_costs_no_guards_until_it_changes_the_model(monkeypatch):
    model, eager, _ = pair()
    prompt, found, graphs = tokens(1, 4), [], []
    model.generate(prompt, max_new_tokens=10, min_new_tokens=10)
    run_graph = decode_step.DecodeStep.run_graph
    monkeypatch.setattr(decode_step.DecodeStep, "run_graph", lambda *args: graphs.append(1) or run_graph(*args))
    for each in (model, eager):

        def criterion(ids, scores, each=each):
            if ids.shape[1] == 12:
                replace_the_head(each, None)
            return False

        found.append(each.generate(prompt, max_new_tokens=10, min_new_tokens=10, stopping_criteria=[criterion]))
    assert torch.equal(*found) and len(graphs) == 1 + 2


class Steered(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.control = inner, types.SimpleNamespace(factor=1)

    def forward(self, x):
        return self.inner(x) * self.control.factor


def test_a_criterion_steers_a_module_of_the_users_own():
    model = decoder(dtype=torch.float32, use_cache=True, num_hidden_layers=1)
    model.model.norm, prompt, found = Steered(model.model.norm), tokens(1, 4), []
    for each in pair(model)[:2]:

        def criterion(ids, scores, control=each.model.norm.control):
            control.factor = 1 if ids.shape[1] < 11 else -1
            return False

        found.append(each.generate(prompt, max_new_tokens=10, min_new_tokens=10, stopping_criteria=[criterion]))
    assert torch.equal(*found)


@torch.inference_mode()
def test_a_criterion_with_a_model_that_was_made_in_inference_mode():
    model, eager, _ = pair()
    assert_same_tokens(model, eager, tokens(1, 4), max_new_tokens=7, stopping_criteria=[lambda ids, scores: False])


def test_threads_each_get_their_own_text():
    model, eager, _ = pair()
    prompts, start = [tokens(1, 5) for _ in range(3)], threading.Barrier(3)
    expected = [eager.generate(prompt, max_new_tokens=8) for prompt in prompts]
    model.generate(prompts[0], max_new_tokens=8, min_new_tokens=8)

    def work(index):
        start.wait()
        return all(torch.equal(model.generate(prompts[index], max_new_tokens=8), expected[index]) for _ in range(8))

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(work, range(3)))
    assert last_step(model).replay and planned(model).steps_taken > 7


TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 2}
BOTH_HALVES = {
    "d_model": 32, "encoder_layers": 2, "decoder_layers": 1, "encoder_attention_heads": 2, "decoder_attention_heads": 2,
    "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "bos_token_id": 3, "init_std": 0.3,
}  # fmt: skip


def t5():
    config = T.T5Config(d_model=32, d_kv=16, d_ff=32, num_layers=2, num_decoder_layers=1, num_heads=2, **TOKENS)
    return randomized(T.T5ForConditionalGeneration(config), torch.float32)


def bart():
    return randomized(T.BartForConditionalGeneration(T.BartConfig(**BOTH_HALVES, **TOKENS)), torch.float32)


@pytest.mark.parametrize("build", [t5, bart])
def test_encoder_decoders_share_one_graph_among_sources_of_any_length(build, lean_loops):
    model, eager, _ = pair(build(), ["decode-attention", "static-cache"])
    options = {"max_new_tokens": 7, "min_new_tokens": 7}
    assert_same_tokens(model, eager, tokens(2, 9), attention_mask=padding_mask(2, 9), **options)
    assert_same_tokens(model, eager, tokens(2, 5), do_sample=True, **options)
    assert len(planned(model).steps) == 1 and last_step(model).replay and len(lean_loops) == 2
    results = [assert_same(model, eager, tokens(3, 20)), assert_same(model, eager, tokens(1, 6), num_beams=2)]
    for ours, theirs in results:
        torch.testing.assert_close(numbers(ours), numbers(theirs), atol=2e-4, rtol=2e-4)
    assert planned(model).steps_taken == 4 * 6 and len(plan_of(model).tracer.graphs) == 1


def test_a_source_is_not_padded_for_a_model_that_ignores_its_mask():
    model = bart()
    model.model.decoder.forward = functools.partial(without_source_mask, model.model.decoder)
    model, eager, _ = pair(model)
    assert_same(model, eager, tokens(2, 9))
    assert last_step(model).replay and not last_step(model).is_padded


def without_source_mask(decoder, **inputs):
    return type(decoder).forward(decoder, **inputs | {"encoder_attention_mask": None})


def whisper():
    sizes = {"num_mel_bins": 8, "max_source_positions": 10, "begin_suppress_tokens": [1, 5], "suppress_tokens": [6]}
    config = T.WhisperConfig(**sizes, **BOTH_HALVES, **TOKENS)
    return randomized(T.WhisperForConditionalGeneration(config), torch.float32)


def test_an_encoder_after_a_convolution_is_made_contiguous_once_and_traced_once_in_a_search():
    model, features = whisper().eval(), torch.randn(2, 8, 20, device=DEVICE)
    options = {"max_new_tokens": 7, "min_new_tokens": 7}
    options |= {"decoder_input_ids": torch.tensor([[0, 2, 7], [2, 8, 9]], device=DEVICE)}
    options |= {"decoder_attention_mask": options["decoder_input_ids"].sign()}

    def generated():
        return T.GenerationMixin.generate(model, features, **options)

    expected, states, tracer, graphs = generated(), model.get_encoder()(features)[0], None, []
    for _ in range(2):
        forward = RemediedForward(model, ["fused-norm", "static-cache"], strict=True, tracer=tracer)
        tracer, forward.remedies[-1].rewrite = forward.tracer, graphs.append
        with running(model, forward), torch.no_grad():
            assert torch.equal(generated(), expected)
            torch.testing.assert_close(forward.remedies[-1].decoder.encode(input_features=features)[0], states)
    assert len(tracer.graphs) == 4  # the encoder with each of two sets of arguments, the prompt and the step
    assert graphs[0].code.count(".contiguous()") == 1 + 2 * 2 and " + " not in graphs[0].code.split("contiguous", 1)[1]
    assert list(forward.remedies[-1].decoder.steps.values())[-1]._sampling[1]


def test_whisper_decodes_in_the_lean_loop_with_our_attention(lean_loops):
    model, eager, _ = pair(whisper(), ["decode-attention", "static-cache"])
    for batch in (3, 2):
        features = torch.randn(batch, 8, 20, device=DEVICE)
        found = assert_same_tokens(model, eager, input_features=features, max_new_tokens=7, min_new_tokens=7)
        assert last_step(model).replay and len(found.unique()) > 1
    assert len(lean_loops) == 2 and planned(model).steps_taken == 12 and len(plan_of(model).tracer.graphs) == 1
    assert "2 places" in plan_of(model).remedies[0].summary()


def test_a_compiled_step_is_captured(monkeypatch):
    without_code_generation(monkeypatch)
    model, eager, _ = pair(names=["torch-compile", "static-cache"])
    assert_same(model, eager, tokens(1, 4))
    assert last_step(model).replay and plan_of(model).remedies[0].summary()
    monkeypatch.setattr("ceiling_scout.optimizer.passes.torch_compile.refuse_while_capturing", None)  # no compile
    assert_same(model, eager, tokens(3, 4))


ANY_PROMPT = ["unpad", "no-needless-mask", "cuda-graph", "static-cache"]


@pytest.mark.parametrize("build", [functools.partial(decoder, "Qwen3", torch.float32, use_cache=True), gemma3])
def test_one_trace_of_the_prompt_and_one_of_the_step_serve_every_batch(build):
    model, eager, _ = pair(build(), ANY_PROMPT, traces_prompts=True)
    for batch, length in [(1, 9), (3, 12), (1, 10), (5, 7), (2, 1), (1, 9)]:
        mask = padding_mask(batch, length).flip(1) if batch > 2 else None
        assert_same_tokens(model, eager, tokens(batch, length), attention_mask=mask, max_new_tokens=6, min_new_tokens=6)
    assert len(plan_of(model).tracer.graphs) == 2
    packs = DEVICE == "cpu" or build is not gemma3  # no GPU kernel takes windows in float32
    assert [bool(remedy.summary()) for remedy in plan_of(model).remedies] == [packs, not packs, packs, True]


def test_a_search_checks_a_few_tokens_and_keeps_what_new_prompts_need(monkeypatch):
    names = ["unpad", "merged-projections", "cuda-graph", "static-cache"]
    monkeypatch.setattr(strategy, "known_remedies", lambda: {name: known_remedies()[name] for name in names})
    for name in ("cuda_graph", "static_cache"):
        monkeypatch.setattr(f"ceiling_scout.optimizer.passes.{name}.why_not_capturable", lambda device: None)
    monkeypatch.setattr(strategy, "EAGER_PASS_S", 0)
    monkeypatch.setattr(strategy, "FREE_GROWTH", float("inf"))  # a GPU's smallest pool outweighs this model
    model, lengths = decoder(dtype=torch.float32, use_cache=True, num_hidden_layers=1).eval(), set()

    def step(ids):
        text = model.generate(ids, max_new_tokens=11, min_new_tokens=11)
        lengths.add(text.shape[1] - ids.shape[1])
        return text

    with show_stages(5, quiet=True) as stages, ExitStack() as held:
        trials, _ = plan._trials(model, stream_of(step, [tokens(1, 5), tokens(2, 9)]), None, held)
        assert lengths == {8}
        search = strategy.Search(trials, None, (), time.monotonic(), 900, stages)
        search.run()
        search.forget()
    assert search.recipe >= {"unpad", "cuda-graph", "static-cache"} and "merged-projections" in search.reasons
    assert lengths == {8, 11} and len(search.eager_trials.stream.steps) == 1


def test_a_step_that_needs_its_whole_text_is_not_cut_short():
    model, prompt = decoder(use_cache=True, num_hidden_layers=1).eval(), tokens(1, 4)
    shortened = Shortener(model)
    step = shortened(lambda: model.generate(prompt, max_new_tokens=12, min_new_tokens=12).view(4, 4))
    assert step().numel() == step().numel() == 16 and not shortened.has_cut


def test_streamers_and_criteria_see_what_they_do_in_eager(lean_loops):
    class Streamer(list):
        def put(self, value):
            self.append(value.tolist())

        def end(self):
            self.append("end")

    def first_row_then_all(ids, scores):
        return (torch.arange(3, device=DEVICE) == 0) | (ids.shape[1] >= 10)

    model, eager, _ = pair()
    prompt = tokens(3, 4)
    for options in [{"eos_token_id": 2}, {"eos_token_id": None}]:
        for criteria in ([], [first_row_then_all]):
            seen = [Streamer(), Streamer()]
            found = [
                each.generate(prompt, max_new_tokens=9, streamer=streamer, stopping_criteria=criteria, **options)
                for each, streamer in zip((model, eager), seen, strict=True)
            ]
            assert torch.equal(*found) and seen[0] == seen[1]
    assert len(lean_loops) == 4


def test_tokens_follow_one_another_with_no_call_of_the_model_as_the_cache_grows(monkeypatch):
    monkeypatch.setattr("ceiling_scout.optimizer.hf.decoder.MAX_TOKENS_AHEAD", 1)
    model, eager, _ = pair()
    call, calls = decode_step.DecodeStep.__call__, []
    monkeypatch.setattr(decode_step.DecodeStep, "__call__", lambda *args: calls.append(1) or call(*args))
    prompt, options = tokens(3, 6), {"attention_mask": padding_mask(3, 6).flip(1), "max_new_tokens": 18}
    end = eager.generate(prompt, **options)[1, 9].item()
    for more in ({}, {}, {"do_sample": True, "top_p": 0.8, "repetition_penalty": 1.2}):
        assert assert_same_tokens(model, eager, prompt, eos_token_id=end, **options, **more).shape[1] == 24
    # Three to capture each capacity's graph, and then one for each call's guards.
    assert last_step(model).buffers.capacity == 32 and len(calls) == 3 + 3 + 2


def test_calls_in_and_out_of_inference_mode_share_the_buffers():
    model, eager, _ = pair()
    for is_on in (True, False, True):
        with torch.inference_mode(is_on):
            assert_same_tokens(model, eager, tokens(1, 4), max_new_tokens=7, do_sample=True, repetition_penalty=1.3)
    assert len(planned(model).steps) == 1 and last_step(model).replay


def llava():
    vision = T.CLIPVisionConfig(
        hidden_size=16, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2, image_size=8, patch_size=4
    )
    text = decoder(use_cache=True, num_hidden_layers=1).config
    model = T.LlavaForConditionalGeneration(T.LlavaConfig(vision_config=vision, text_config=text, image_token_index=0))
    return model, 4, {"pixel_values": torch.randn(3, 3, 8, 8, device=DEVICE)}


def qwen2_vl():
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 64}
    text = {"vocab_size": VOCABULARY, "num_hidden_layers": 1, "rope_parameters": rope, **sizes}
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 64, "num_heads": 2, "patch_size": 2}
    config = T.Qwen2VLConfig(text_config=text, vision_config=vision, image_token_id=0)
    images = {"pixel_values": torch.randn(48, 24), "image_grid_thw": torch.tensor([[1, 4, 4]] * 3)}
    images["mm_token_type_ids"] = torch.tensor([[0, 1, 1, 1, 1, 0, 0]] * 3)
    return T.Qwen2VLForConditionalGeneration(config), 4, {name: each.to(DEVICE) for name, each in images.items()}


@pytest.mark.parametrize("build", [llava, qwen2_vl])
def test_vision_language_models_decode_in_a_graph(build):
    model, image_tokens, images = build()
    model, eager, _ = pair(randomized(model, torch.float32), traces_prompts=True)
    prompt = tokens(3, 7)
    prompt[:, 1 : 1 + image_tokens] = 0
    options = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": 7, "min_new_tokens": 7, "pad_token_id": 1}
    assert_same_tokens(model, eager, prompt, **images, **options)
    assert last_step(model).replay and len(plan_of(model).tracer.graphs) == 1


def test_the_encoder_follows_the_plan_with_one_trace_for_all_sources():
    model, eager, _ = pair(bart(), ["no-needless-mask", "static-cache"], traces_prompts=True)
    for batch, length in [(1, 9), (3, 5)]:
        mask = padding_mask(batch, length)
        assert_same_tokens(model, eager, tokens(batch, length), attention_mask=mask, max_new_tokens=5, min_new_tokens=5)
    graphs = plan_of(model).tracer.graphs
    assert len(graphs) == 3 and "layers_modules_1" in graphs[0].code  # the decoder has one layer


def test_a_graph_that_holds_for_one_batch_size_alone_is_not_run_on_another():
    model = decoder(dtype=torch.float32, use_cache=True, num_hidden_layers=1)
    norm = model.model.norm
    norm.forward = lambda x, norm=norm: torch.stack([type(norm).forward(norm, x[row]) for row in range(len(x))])
    model, eager, _ = pair(model, traces_prompts=True)
    assert_same_tokens(model, eager, tokens(1, 5), max_new_tokens=5, min_new_tokens=5)
    assert last_step(model).replay


def test_the_first_step_compiles_for_other_batch_sizes_and_leaves_its_own_cache_alone(monkeypatch):
    monkeypatch.setattr(other_batches, "WARMED_ON", (DEVICE,))
    monkeypatch.setattr(other_batches, "BATCHES", (1, 3))
    model, eager, _ = pair(names=["decode-attention", "static-cache"])
    resize, batches = other_batches.with_others, []

    def noting(*given):
        args = resize(*given)
        batches.append({len(arg) for arg in args if type(arg) is torch.Tensor and arg.ndim > 1})
        return args

    monkeypatch.setattr(other_batches, "with_others", noting)
    monkeypatch.setattr(other_batches._LOG, "info", lambda *failure: batches.append(failure))
    assert_same(model, eager, tokens(2, 5))
    assert batches in ([{1}, {3}], [{3}, {1}])


@pytest.mark.parametrize("part", ["prefill.Prefill.__call__", "static_cache.Arena.grow"])
def test_a_call_that_runs_out_of_memory_goes_on_as_in_eager_mode(part, monkeypatch):
    def no_memory(*_):
        raise torch.OutOfMemoryError

    model, eager, _ = pair()
    monkeypatch.setattr(f"ceiling_scout.optimizer.hf.{part}", no_memory)
    with pytest.warns(UserWarning, match="does not fit in memory"):
        assert_same_tokens(model, eager, tokens(3, 5), max_new_tokens=5)
    assert not planned(model).steps and not plan_of(model).tracer.graphs


def test_a_model_with_quantized_copies_is_never_taken_for_unchanged(monkeypatch):
    """A criterion may write through `.data`, which only the checksum of a full call sees."""
    monkeypatch.setattr(_quantize_linear, "MIN_WEIGHTS", 1)
    model, other = (torch.nn.Sequential(torch.nn.Linear(128, 128)).to(DEVICE, torch.float16) for _ in range(2))
    forward, _ = remedied(model, ["int4"])
    assert state_of(model)
    with torch.no_grad():
        model(torch.randn(1, 128).to(model[0].weight))
    assert forward.remedies[0].summary() and state_of(model) is None and state_of(other)


@pytest.mark.parametrize("change", [None, "written", "computed"])
def test_only_what_was_there_before_the_fence_is_read_early(change, monkeypatch):
    model, steps = decoder(dtype=torch.float16, use_cache=True, num_hidden_layers=1), []
    layer, allow = model.model.layers[0], early_reads.allow_early_reads
    mlp, attention = layer.mlp.forward, layer.self_attn.forward
    if change == "written":
        layer.mlp.forward = lambda x: (layer.mlp.down_proj.weight.mul_(1), mlp(x))[1]
    elif change == "computed":
        query = layer.self_attn.q_proj

        def late_tables(hidden_states, position_embeddings, **rest):
            factor = query(hidden_states * 2)[..., :1].sign()
            return attention(hidden_states, tuple(each * factor for each in position_embeddings), **rest)

        layer.self_attn.forward = late_tables
    monkeypatch.setattr(remedy, "allow_early_reads", lambda graph: allow(graph) or steps.append(graph))
    pair(model, KERNELS)[0].generate(tokens(1, 4), max_new_tokens=2, min_new_tokens=2)
    nodes = [node for node in steps[0].graph.nodes if node.target in (*early_reads._EARLY, early_reads.pdl_fence)]
    waiting = [node.name for node in nodes[1:] if not node.kwargs.get("is_settled")]
    assert nodes[0].target is early_reads.pdl_fence and len(nodes) >= 7 and len(waiting) == bool(change)
    assert not change or waiting[0].startswith("few_rows" if change == "written" else "rotate_store")


def test_sums_and_norms_beside_experts_are_dependent_launches():
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1, "moe_intermediate_size": 16}
    config = T.Qwen3MoeConfig(num_hidden_layers=1, vocab_size=VOCABULARY, num_experts=4, num_experts_per_tok=2, **sizes)
    model, eager, _ = pair(
        randomized(T.Qwen3MoeForCausalLM(config), torch.float32), [*KERNELS, "experts", "fused-norm"]
    )
    assert_same(model, eager, tokens(1, 4), max_new_tokens=5, min_new_tokens=5)
    with torch.no_grad(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run, args = last_step(model)._graph
        run(*args)
    assert {"ceiling_scout::add_or_gate", "ceiling_scout::decode_norm"} <= {event.name for event in profile.events()}
    gate, up = torch.randn(2, 3, 301, device=DEVICE)
    torch.testing.assert_close(dependent_launches.dependent_gate(gate, up, "silu"), gate * gate.sigmoid() * up)


def hybrid():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    delta = {
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 1,
        "layer_types": ["linear_attention", "full_attention"],
    }
    config = T.Qwen3_5TextConfig(num_hidden_layers=2, vocab_size=VOCABULARY, head_dim=32, **sizes, **delta)
    return randomized(T.Qwen3_5ForCausalLM(config), torch.float32)


@pytest.mark.parametrize("build", [None, t5, hybrid], ids=["decoder", "t5", "hybrid"])
def test_rows_that_have_ended_leave_the_batch(build, monkeypatch):
    monkeypatch.setattr(live_rows, "MIN_ROWS", 2)
    monkeypatch.setattr(live_rows, "PATIENCE", 1)
    model, eager, _ = pair(build and build())
    prompt, mask = tokens(7, 5), padding_mask(7, 5).flip(1)
    for options in ({}, {"do_sample": True, "top_k": 0, "temperature": 3.0, "repetition_penalty": 1.3}) * 2:
        options = options | {"attention_mask": mask, "max_new_tokens": 20, "pad_token_id": 0}
        stops = T.StoppingCriteriaList([Stop(torch.tensor([9, 99, 9, 9, 12, 9, 99], device=DEVICE))])
        assert_same_tokens(model, eager, prompt, eos_token_id=1, min_new_tokens=20, stopping_criteria=stops, **options)
        assert [step.buffers.rows for step in planned(model).steps.values() if step.replay][-1] == 2


class Stop(T.StoppingCriteria):
    """At a length for each row. It passes for one of transformers' own."""

    __module__ = "transformers.generation"

    def __init__(self, lengths):
        self.lengths = lengths

    def __call__(self, ids, scores):
        return ids.shape[1] >= self.lengths


def test_int4_leaves_the_prompt_exact(monkeypatch):
    monkeypatch.setattr(_quantize_linear, "MIN_WEIGHTS", 1)
    built = decoder(dtype=torch.float16, use_cache=True, num_hidden_layers=1)
    model, eager, _ = pair(built, ["int4", "static-cache"], traces_prompts=True)
    prompt, options = tokens(1, 4), FULL | {"max_new_tokens": 2, "min_new_tokens": 2}
    ours, theirs = (each.generate(prompt, **options).logits for each in (model, eager))
    errors = [(found - right).norm() / right.norm() for found, right in zip(ours, theirs, strict=True)]
    assert errors[0] < 0.005 < errors[1] < 0.5


def test_an_encoder_that_runs_out_of_memory_runs_again_as_in_eager_mode():
    model, eager, _ = pair(t5())

    def encode(inputs):
        raise torch.OutOfMemoryError

    planned(model)._prefill.encode = encode
    assert_same_tokens(model, eager, tokens(2, 5), max_new_tokens=1)
    assert any("does not fit" in reason for reason in plan_of(model).notices.reasons)


def test_a_prompt_that_keeps_the_gpu_busy_is_not_captured(monkeypatch):
    model, eager, _ = pair(names=["cuda-graph", "static-cache"], traces_prompts=True)
    monkeypatch.setattr(prefill, "MIN_UNCAPTURED_WORK", 10 * planned(model)._prefill._weights_for_each_layer)
    for length in (6, 4):
        for _ in range(4):
            assert_same_tokens(model, eager, tokens(2, length), max_new_tokens=1)
        assert sum(len(runner.replays) for runner in plan_of(model).remedies[0]._runners) == (length == 4)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_long_prompts_keys_go_from_packed_tokens_straight_into_the_static_cache(mode, monkeypatch):
    model, eager, _ = pair(names=ANY_PROMPT, traces_prompts=True)
    monkeypatch.setattr(prefill, "MIN_UNCAPTURED_WORK", 0)
    options = {"attention_mask": padding_mask(3, 9).flip(1), "max_new_tokens": 6, "min_new_tokens": 6}
    padded, unpack = [], Packing.unpack
    monkeypatch.setattr(Packing, "unpack", lambda self, x, *args: padded.append(x.ndim) or unpack(self, x, *args))
    with mode():
        for _ in range(2):
            assert_same_tokens(model, eager, tokens(3, 9), **options)
        assert set(padded) == {3}  # the hidden states alone
        assert_same_tokens(model, eager, tokens(3, 9), num_beams=2, **options)  # which reorder the cache
        assert 4 in padded


@pytest.mark.parametrize("build", [lambda: decoder(use_cache=True), hybrid, t5], ids=["decoder", "hybrid", "t5"])
def test_the_reference_is_the_same_with_weights_widened_one_at_a_time(build, monkeypatch):
    model, prompt, found = build().bfloat16().eval(), tokens(2, 5), []
    monkeypatch.setattr(reference, "MIN_LARGE_VALUES", 256)
    largest, dtypes = max(model.parameters(), key=torch.Tensor.numel), set()

    def step():
        dtypes.add(largest.dtype)
        return model.generate(prompt, max_new_tokens=2, min_new_tokens=2)

    for least in (0, 2**31):
        monkeypatch.setattr(reference, "MIN_STREAMED_BYTES", least)
        with preserved(model, None) as snapshot:
            found.append(AccuracyChecker(model, step, snapshot)._reference)
        assert (torch.float32 in dtypes) == bool(least)
    torch.testing.assert_close(*found)


def test_whisper_keeps_the_whole_mask_as_its_recordings_end():
    model = whisper()
    model.generation_config.update(no_timestamps_token_id=100, allow_custom_entries=True)
    model, eager, _ = pair(model)
    features, mask = torch.randn(3, 8, 70, device=DEVICE), padding_mask(3, 70)
    options = {"return_timestamps": True, "max_new_tokens": 6, "suppress_tokens": list(range(102, VOCABULARY))}
    assert_same_tokens(model, eager, features, attention_mask=mask, **options)
    assert last_step(model).replay and last_step(model).buffers.rows == 1


def test_an_adapter_for_each_row():
    peft = pytest.importorskip("peft")
    base = decoder(dtype=torch.float32, use_cache=True, num_hidden_layers=1)
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(base, config).eval()
    eager, names = copy.deepcopy(model), ["default", "__base__", "default"]
    pair(base)
    assert_same_tokens(model, eager, tokens(3, 4), adapter_names=names, max_new_tokens=5)


@pytest.mark.parametrize("end", [-1, VOCABULARY])
def test_filler_rows_are_not_fed_a_pad_token_that_the_model_lacks(end):
    model, eager, _ = pair()
    assert_same_tokens(model, eager, tokens(3, 4), max_new_tokens=7, eos_token_id=end, pad_token_id=end)


def test_an_embedded_prompt_takes_no_step_past_the_last_position():
    config = T.GPT2Config(vocab_size=VOCABULARY, n_embd=64, n_layer=1, n_head=2, n_positions=12)
    model, eager, _ = pair(randomized(T.GPT2LMHeadModel(config), torch.float32))
    options = {"max_new_tokens": 9, "stopping_criteria": [Stop(torch.tensor([3], device=DEVICE))]}
    assert_same_tokens(model, eager, inputs_embeds=torch.randn(1, 10, 64, device=DEVICE), **options)


@pytest.mark.parametrize("samples", [False, True])
def test_a_processor_pools_the_scores_of_all_prompts(samples, lean_loops):
    model, eager, _ = pair()
    options = {"logits_processor": [lambda ids, scores: scores.mean(0, keepdim=True)], "do_sample": samples}
    assert_same_tokens(model, eager, tokens(3, 4), max_new_tokens=6, **options)
    assert lean_loops


@pytest.mark.parametrize("penalty", [1.0, 5.0])
def test_a_criterion_edits_the_text(penalty, lean_loops):
    def edit(ids, scores):
        if ids.shape[1] == 9:
            ids[:, -1] = 9
        return torch.zeros(len(ids), dtype=torch.bool, device=DEVICE)

    model, eager, _ = pair()
    options = {"stopping_criteria": [edit], "repetition_penalty": penalty, "min_new_tokens": 10}
    assert_same_tokens(model, eager, tokens(2, 4), max_new_tokens=10, **options)
    assert lean_loops


@pytest.mark.parametrize("limit", [7, 12, 40])
def test_a_processor_moves_the_length_limit(limit, lean_loops):
    def generated(model, prompt):
        criterion = T.MaxLengthCriteria(16)

        def move(ids, scores):
            criterion.max_length = limit if ids.shape[1] >= 10 else 16
            return scores

        options = {"stopping_criteria": [criterion], "logits_processor": [move]}
        return model.generate(prompt, max_new_tokens=40, min_new_tokens=40, **options)

    (model, eager, _), prompt = pair(), tokens(2, 4)
    assert torch.equal(generated(model, prompt), generated(eager, prompt)) and lean_loops


def test_a_processor_cuts_the_vocabulary_short():
    model, eager, _ = pair()
    processors = [lambda ids, scores: scores[:, :100]]
    assert_same_tokens(model, eager, tokens(2, 4), max_new_tokens=5, do_sample=True, logits_processor=processors)


@pytest.mark.parametrize(
    ("kind", "name", "first", "later"),
    [
        (T.TemperatureLogitsWarper, "temperature", 5.0, 0.01),
        (T.TemperatureLogitsWarper, "temperature", 1.0, 0.01),
        (T.RepetitionPenaltyLogitsProcessor, "penalty", 1.1, 1e-4),
        (T.SuppressTokensLogitsProcessor, "suppress_tokens", torch.tensor([3]), torch.arange(VOCABULARY - 2)),
    ],
)
def test_a_processor_changes_the_setting_of_another(kind, name, first, later):
    model, eager, _ = pair()
    first, later = (each.to(DEVICE) if torch.is_tensor(each) else each for each in (first, later))
    prompt, warper = tokens(2, 4), kind(first)

    def cool(ids, scores):
        setattr(warper, name, first if ids.shape[1] < 6 else later)
        return scores

    found = []
    for each in (model, eager):
        torch.manual_seed(1)
        found.append(each.generate(prompt, max_new_tokens=6, do_sample=True, top_k=0, logits_processor=[cool, warper]))
    assert torch.equal(*found)
