"""Whole jobs on new batches: ours and each rival, on the same batches. Each adds to a file in results/.

python benchmarks/run_jobs.py embed ours                           # alone in its process, so that it starts cold
python benchmarks/run_jobs.py chat_8b_1 ours --allow int4
python benchmarks/run_jobs.py chat_8b_1 chat_8b_8 chat_8b_64 ours  # the first one's plan serves them all
python benchmarks/run_jobs.py embed embed_sorted eager expert      # rivals are timed warm, so they may share one
"""

import argparse
import gc
import statistics
import sys
import time
import traceback
from contextlib import nullcontext

import flattened
import jobs
import sharing
import torch
import unseen_jobs
from filelock import FileLock
from harness import now, save, saved_rows
from torch._inductor.cudagraph_trees import reset_cudagraph_trees

import ceiling_scout as cs
from ceiling_scout.hardware.memory import held_bytes, peak_bytes
from ceiling_scout.hardware.timer import synchronize
from ceiling_scout.utils.files import cache_dir
from ceiling_scout.utils.runtime import gc_disabled

JOBS = {build.__name__: build for build in (*jobs.TRAINING, *jobs.INFERENCE, *unseen_jobs.JOBS)}
# For the real tokens, at 750 TFLOP/s and 3 TB/s. Each decoding step reads the weights that it uses and the cache once.
# Checkpointing adds a forward pass through the layers.
FLOORS_MS = {"embed": 2.3, "classifier_finetune": 4.5, "vit_finetune": 10, "lora_sft": 15, "full_sft": 17}
FLOORS_MS |= {"moe_train": 18, "chat_one": 27, "chat_batch": 79, "transcribe": 37, "denoise_unet": 8.6}
FLOORS_MS |= {"denoise_dit": 10.5, "hybrid_prefill": 0.9, "embed_sorted": 2.3, "lora_sft_checkpointed": 21}
FLOORS_MS |= {"chat_8b_1": 322, "chat_8b_8": 357, "chat_8b_64": 650, "chat_moe": 18, "chat_hybrid": 93}
GENERATING = [build.__name__ for build in jobs.GENERATING]
REWRITTEN = ("flattened", "flattened + Liger")  # by hand, and so recorded apart from the standard rivals
# Liger's are last, since it patches transformers for good.
RIVALS = ("eager", "torch.compile", "expert", *REWRITTEN, "Liger")
TIMED_BATCHES = 20
MORE_BATCHES = {"embed_sorted": 200}  # its sizes spread so widely that 20 are no fair sample
UNCAPTURED_CALLS = 3  # of `generate` with no CUDA graph: the host takes seconds for each, whatever the prompt
ROUNDED_TO = 64  # the expert's lengths
searched = {}  # the job that `ours` has searched on in this process, with its model and plan


def drawn(job, seed, count, multiple=1):
    """The texts have the same lengths, whatever they are padded to."""
    torch.manual_seed(seed)
    batches = []
    for _ in range(count):
        if multiple > 1:
            with torch.random.fork_rng():
                batches.append(job.draw(multiple))
            job.draw()
        else:
            batches.append(job.draw())
    return batches


def timed_count(case, options):
    return options.batches or MORE_BATCHES.get(case, TIMED_BATCHES)


def mean_us(job, batches):
    """As a loop runs them, with no sync between steps."""
    gc.collect()  # else one variant pays, in twenty steps, for what its compiler left
    with sharing.alone():
        synchronize()
        started_s = time.perf_counter()
        for batch in batches:
            job.run(batch)
        synchronize()
        return (time.perf_counter() - started_s) * 1e6 / len(batches)


def peak_of(job, batches):
    return held_bytes() + peak_bytes(lambda: [job.run(batch) is None for batch in batches])


def ours(case, options):
    job = JOBS[case](searched["model"]) if searched else JOBS[case]()
    if not searched:
        plan = cs.optimize(job.model, job.run, job.optimizer, options.allow, batches=drawn(job, 1, 6))
        searched.update(case=case, model=job.model, plan=plan)
    plan = searched["plan"]
    steps_s = []
    first_batches = options.first_steps or (20 if case in GENERATING else 200)
    torch.manual_seed(2)
    with sharing.alone():
        for _ in range(first_batches):
            batch = job.draw()
            synchronize()
            started_s = time.perf_counter()
            job.run(batch)
            synchronize()
            steps_s.append(time.perf_counter() - started_s)
    batches = drawn(job, 0, timed_count(case, options))
    return {
        "ours_us": round(mean_us(job, batches), 1),  # once, so that it has seen none of them
        "measured": now(),
        "peak_bytes": peak_of(job, batches),
        "search_s": round(plan.search_s),
        "searched_on": searched["case"],
        "worst_stall_s": round(max(steps_s) - statistics.median(steps_s), 2),
        "first_steps_s": round(sum(steps_s), 2),
        "first_steps": len(steps_s),
        "claimed_speedup": round(plan.speedup, 2),
        "remedies": {remedy.name: remedy.gain and round(remedy.gain, 3) for remedy in plan.remedies},
        "error": plan.error,
        "eager_error": plan.eager_error,
    }


def eager(job, batches):
    """With cuDNN's attention, which is PyTorch's choice on Hopper, or without it: whichever is faster."""
    job.run(batches[0])
    peak = peak_of(job, batches)
    with_cudnn_us = mean_us(job, batches)
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        job.run(batches[0])
        return min(with_cudnn_us, mean_us(job, batches)), {"eager_peak_bytes": peak}
    finally:
        torch.backends.cuda.enable_cudnn_sdp(True)


def rival(case, name, options):
    """On shapes that it has seen, so that it pays for no cuDNN plan and records no graph."""
    if name == "Liger":
        from liger_kernel import transformers as liger

        for family in ("llama", "qwen3", "qwen3_moe"):
            getattr(liger, f"apply_liger_kernel_to_{family}")()
    job, is_expert, is_generating = JOBS[case](), name == "expert", case in GENERATING
    count = timed_count(case, options)
    count = min(count, UNCAPTURED_CALLS) if is_generating and not is_expert else count
    batches = drawn(job, 0, count, ROUNDED_TO if is_expert else 1)
    if name == "eager":
        return eager(job, batches)
    torch._dynamo.config.recompile_limit = 64
    if is_generating and is_expert:
        job.model.generation_config.cache_implementation = "static"
    elif name in ("torch.compile", "expert"):
        job.model.forward = torch.compile(job.model.forward, mode="reduce-overhead" if is_expert else "default")
    if options.go_on_while_compiling:
        sharing.go_on_while_compiling()
    is_uneven = "attention_mask" in batches[0] and not is_generating
    # The longest first, so that the CUDA graphs of the others fit into its memory.
    warmups = sorted(batches, key=lambda batch: -batch["attention_mask"].numel()) if is_uneven else batches
    # Said at once, or the whole model is compiled for the first length, and then again for any.
    for tensor in warmups[0].values() if is_uneven else ():
        if tensor.ndim == 2:
            torch._dynamo.maybe_mark_dynamic(tensor, 1)
    run = job.run
    job.run = lambda batch: (torch.compiler.cudagraph_mark_step_begin(), run(batch))[1]
    # A shape's graph is recorded at its second step, and one call of `generate` has many.
    for index, batch in enumerate(warmups * (3 if is_expert and not is_generating else 1)):
        with nullcontext() if index else gc_disabled():  # it would take a twelfth of the compiler's time
            job.run(batch)
    return min(mean_us(job, batches) for _ in range(1 if is_generating else 2)), {}


def rewritten(case, name, options):
    job = JOBS[case]()
    batches = [flattened.flatten(batch) for batch in drawn(job, 0, timed_count(case, options))]
    job, errors = flattened.rewritten(case, job, with_liger="Liger" in name)
    for batch in batches * 2:
        job.run(batch)
    return {"us": round(min(mean_us(job, batches) for _ in range(2)), 1), "errors": errors}


def measure(case, variant, options):
    torch.manual_seed(0)
    if variant in REWRITTEN:
        return {"rewritten": {variant: rewritten(case, variant, options)}}
    if variant != "ours":
        us, more = rival(case, variant, options)
        return {"peers_us": {variant: round(us, 1)}} | more
    found = ours(case, options)
    return {"allowed": {" ".join(options.allow): found}} if options.allow else found


def keep(case, found):
    gpu, file = torch.cuda.get_device_name(), "unseen_jobs" if JOBS[case] in unseen_jobs.JOBS else "jobs"
    floor_us = FLOORS_MS[case] * 1e3 if file == "jobs" else None
    with FileLock(cache_dir() / "jobs.lock"):
        rows = {row["case"]: row for row in saved_rows(file)}
        row = rows[case] if case in rows and rows[case]["gpu"] == gpu else {}  # a row's times are from one card
        merged = {key: row.get(key, {}) | found[key] for key in ("peers_us", "rewritten", "allowed") if key in found}
        rows[case] = row = row | {"case": case, "floor_us": floor_us, "gpu": gpu} | found | merged
        if row.get("peers_us"):
            row["peer"], row["peer_us"] = min(row["peers_us"].items(), key=lambda item: item[1])
        save(file, [rows[name] for name in JOBS if name in rows], "python benchmarks/run_jobs.py JOB VARIANT")


def free():
    torch._dynamo.reset()
    reset_cudagraph_trees()
    gc.collect()
    torch.cuda.empty_cache()


def main():
    parser = argparse.ArgumentParser(description="Time variants of jobs.")
    parser.add_argument("names", nargs="+", choices=[*JOBS, "ours", *RIVALS], metavar="JOB... VARIANT...")
    parser.add_argument("--allow", action="append", default=[], choices=["int4", "fp8"], help="for ours")
    parser.add_argument("--first-steps", type=int, help="after the search, watched for stalls (200, or 20 calls)")
    parser.add_argument("--batches", type=int, help="to time; with fewer than usual, nothing is saved")
    parser.add_argument(
        "--go-on-while-compiling", action="store_true", help="for a rival that takes minutes to compile"
    )
    options = parser.parse_args()
    runs = [
        (case, name) for name in ("ours", *RIVALS) if name in options.names for case in options.names if case in JOBS
    ]
    share_a_plan = all(name == "ours" and JOBS[case] in jobs.ON_ONE_MODEL for case, name in runs)
    if not runs or ("ours" in options.names and len(runs) > 1 and not share_a_plan):
        parser.error("name ours and the jobs of one model, or any jobs and any rivals")
    if any(name in REWRITTEN and not flattened.has_rewrite(case, "Liger" in name) for case, name in runs):
        parser.error(f"only {', '.join(flattened.FORWARDS)} are flattened, and only the last two with Liger")
    failed = False
    for case, variant in runs:
        started_s = sharing.clock_s()
        try:
            found = measure(case, variant, options)
            print(case, variant, found, f"after {sharing.clock_s() - started_s:.0f} s", flush=True)
            if timed_count(case, options) >= MORE_BATCHES.get(case, TIMED_BATCHES):
                keep(case, found)
        except Exception:  # a failure loses no other
            traceback.print_exc()
            failed = True
        if not searched:
            free()
    sys.exit(failed)


if __name__ == "__main__":
    main()
