"""The tables of whole jobs, from rows as the benchmarks save them."""

import runpy
from pathlib import Path
from types import SimpleNamespace

tables = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "benchmarks" / "tables.py")))


def job(case, gain, rival="expert", **more):
    times = {"ours_us": 1000, "floor_us": 500, "peer_us": 1000 * gain, "peers_us": {rival: 1000 * gain}}
    return {"case": case, "gpu": "NVIDIA H100"} | times | more


def test_the_mean_is_of_the_main_jobs_whose_expert_was_timed():
    rows = [job("embed", 8), job("transcribe", 0.5), job("full_sft", 9, "eager"), job("chat_moe", 9)]
    text = tables.jobs_mean({"rows": rows})
    assert "2 of the eleven" in text and "**2.00x**" in text and "`transcribe`, at 0.50x" in text


def test_other_rivals_and_precisions_have_tables_of_their_own():
    allowed = {"int4": {"ours_us": 500, "remedies": {"int4": 2}}, "fp8": {"ours_us": 990, "remedies": {}}}
    rows = [job("embed", 3, rewritten={"flattened": {"us": 800}}), job("chat_8b_1", 2, allowed=allowed)]
    assert "0.80x" in tables.rewritten_jobs_table({"rows": rows}) and "0.80x" not in tables.jobs_table({"rows": rows})
    assert "| 2.00x as fast | not kept |" in tables.decoding_table({"rows": rows})


def test_a_script_repays_its_search_with_what_each_step_saves():
    eager, searched = {"whole_s": 30, "step_us": 100_000}, {"whole_s": 85, "step_us": 50_000, "claimed_speedup": 2.2}
    row = {"case": "TRL", "steps": 100, "ours_us": 50_000, "peer_us": 100_000, "eager": eager, "optimize": searched}
    assert tables.scripts_table({"rows": [row]}).endswith("| **2.00x** | 2.20x | 1,200 |")
