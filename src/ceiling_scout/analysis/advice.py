"""Fit a fix to the program at hand, which may have a setting for it, or leave no place to paste it."""

from dataclasses import replace

from ceiling_scout import catalog
from ceiling_scout.analysis.rule import Claim
from ceiling_scout.schema.workload import ENGINES, Program

# An engine reads each token back and schedules its own batches, and its models' code is not the user's.
_FOR_AN_ENGINE = ("launch-bound", "fusible-chain", "exposed-collective", "recompile", "fp32-matmul")
_COMPILE = "compile"  # in place of a code: a chain whose fix is to compile the model

_SMALLER_GROUP = (
    "Tensor parallelism needs each result at once. If the model fits, use fewer GPUs for it, and replicas:\n"
)

# The first program that has a fix for the finding decides.
_FIXES: dict[Program, dict[str, str]] = {
    "vLLM": {
        "launch-bound": "Let vLLM replay whole steps as CUDA graphs:\n"
        'llm = LLM(model, enforce_eager=False,\n          compilation_config={"cudagraph_mode": "FULL_AND_PIECEWISE"})',
        "fusible-chain": "vLLM compiles these unless it is told not to:\nllm = LLM(model, enforce_eager=False)",
        "exposed-collective": f"{_SMALLER_GROUP}llm = LLM(model, tensor_parallel_size=smaller)",
    },
    "SGLang": {
        "launch-bound": "Let SGLang replay decoding as CUDA graphs, up to your largest batch:\n"
        "llm = sgl.Engine(model_path=model, disable_cuda_graph=False,\n                 cuda_graph_max_bs=256)",
        "fusible-chain": "SGLang can compile them:\nllm = sgl.Engine(model_path=model, enable_torch_compile=True)",
        "exposed-collective": f"{_SMALLER_GROUP}llm = sgl.Engine(model_path=model, tp_size=smaller, dp_size=replicas)",
    },
    "FSDP": {
        "launch-bound": "A CUDA graph cannot hold FSDP's gathers. Give each launch more work, with a larger batch and "
        "less accumulation, and compile each layer:\nfor layer in model.layers: layer.compile()",
        _COMPILE: "Compile each layer before it is sharded:\nfor layer in model.layers: layer.compile()",
        "exposed-collective": "Shard layer by layer, and keep the weights after the forward pass if memory allows:\n"
        "for layer in model.layers: fully_shard(layer, reshard_after_forward=False)",
    },
    "DDP": {
        "exposed-collective": "Start collectives of your own early, with async_op=True. DDP overlaps its all-reduce "
        "but for the last bucket. If you accumulate gradients, skip it meanwhile:\n"
        "with model.no_sync(): loss.backward()  # all but the last micro-batch",
    },
    "generate": {
        "launch-bound": "A static KV cache lets generate compile its decoding into a CUDA graph:\n"
        'model.generate(**inputs, cache_implementation="static")',
    },
    "compiled": {
        _COMPILE: "The model is compiled already, and these ops fell outside its graphs. Find the graph breaks:\n"
        "torch._logging.set_logs(graph_breaks=True)",
    },
    "Trainer": {
        _COMPILE: "In the Trainer:\nargs = TrainingArguments(..., torch_compile=True)",
        "launch-bound": "With the Trainer, run the script under a plan:\nceiling-scout run --optimize SCRIPT",
        "fp32-matmul": "This lowers precision, so check your accuracy:\nargs = TrainingArguments(..., tf32=True)",
        "unfused-optimizer": 'In the Trainer:\nargs = TrainingArguments(..., optim="adamw_torch_fused")',
        "input-bound": "Add workers until the wait is gone:\nargs = TrainingArguments(..., dataloader_num_workers=8)",
        "host-sync": "The Trainer reads each loss back to filter its log. If you can do without that:\n"
        "args = TrainingArguments(..., logging_nan_inf_filter=False)",
        "padding": "Batch texts of like length, which changes the order of training:\n"
        'args = TrainingArguments(..., train_sampling_strategy="group_by_length")',
    },
}


def fitted(code: str, claim: Claim, programs: frozenset[Program]) -> Claim | None:
    """None where the user of this program could do nothing about it."""
    if programs & ENGINES:
        if code not in _FOR_AN_ENGINE or (
            code == "fusible-chain" and ("compiled" in programs or claim.verdict != "use-library")
        ):
            return None
        claim, programs = replace(claim, pattern=None, kernel=None), programs & ENGINES
    key = _COMPILE if claim.pattern is catalog.CHAIN and claim.kernel is None else code
    fits = (fixes[key] for program, fixes in _FIXES.items() if program in programs and key in fixes)
    if "Trainer" in programs and not _is_the_trainers(code, claim):
        fits = (fix for fix in fits if fix is not _FIXES["Trainer"].get(key))
    if "FSDP" in programs:  # `optimize` takes no sharded model
        claim = replace(claim, pattern=None)
    elif "generate" in programs and claim.pattern is catalog.LAUNCH_BOUND:
        claim = replace(claim, pattern=catalog.DECODE_LOOP)
    return replace(claim, fix=next(fits, claim.fix))


def _is_the_trainers(code: str, claim: Claim) -> bool:
    """Whether its setting reaches this fault."""
    return {
        "unfused-optimizer": "AdamW" in claim.title,
        "host-sync": "trainer.py" in (claim.source or ""),
        "fp32-matmul": claim.pattern is not None,  # the card has TF32
        "input-bound": bool(claim.idle_us),
    }.get(code, True)
