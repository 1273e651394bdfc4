"""Rewrite each table of GPU figures in the docs from its file in results/. Needs no GPU.

A table stands between the lines `<!-- results: NAME -->` and `<!-- end -->`.
"""

import json
import math
import re
import statistics
from pathlib import Path

from ceiling_scout.render.quantities import quantity
from ceiling_scout.utils.files import write_atomically
from ceiling_scout.utils.text import duration, size

ROOT = Path(__file__).parents[1]
HEADLINE_JOBS = (
    *("embed", "classifier_finetune", "vit_finetune", "lora_sft", "full_sft", "moe_train"),
    *("chat_one", "chat_batch", "transcribe", "denoise_unet", "denoise_dit"),
)
NOT_MEASURED = "Not yet measured on a GPU.\n"
PLACE = re.compile(r"(?s)(<!-- results: (\w+) -->\n).*?(<!-- end -->)")


def grid(rows):
    if not rows:
        return ""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, ["---"] * len(columns), *([str(row.get(column, "")) for column in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def ratio(row, peer_us):
    return f"{peer_us / row['ours_us']:.2f}x"


def unless_behind_eager(row, rival, text):
    """A ratio over a rival that is slower than eager would only flatter us."""
    return "slower than eager" if row["peers_us"][rival] > row["peers_us"].get("eager", math.inf) else text


def peak_memory(peaks):
    return "; ".join(f"{name} {size(count)}" for name, count in peaks.items())


def kernel_table(results):
    rows = [
        {
            "Case": row["case"],
            "Ours": duration(row["ours_us"]),
            "Of the roof": f"{row['floor_us'] / row['ours_us']:.0%}",
            "Fastest peer": row["peer"],
            "Speed-up over it": ratio(row, row["peer_us"]),
        }
        | {f"Over {name}": ratio(row, us) for name, us in row["peers_us"].items()}
        | ({"Peak memory": peak_memory(row["peak_bytes"])} if "peak_bytes" in row else {})
        for row in results["rows"]
    ]
    mean = statistics.geometric_mean(row["peer_us"] / row["ours_us"] for row in results["rows"])
    return f"{grid(rows)}\n\nGeometric mean over the fastest peer: {mean:.2f}x. Copy: {results['copy_gb_per_s']} GB/s."


def gain_over(row, rival):
    """Against our time in the turns that we took with that rival."""
    return (row["peers_us"] | row["variants_us"])[rival] / row["ours_beside_us"][rival]


def models_table(results):
    rows = results["rows"]
    speeds = [
        {"Workload": f"`{row['case']}`", "Card": row["gpu"].split()[1]}
        | {"Ours": duration(row["ours_us"]), "Floor": duration(row["floor_us"])}
        | {f"Over {name}": unless_behind_eager(row, name, f"{gain_over(row, name):.2f}x") for name in row["peers_us"]}
        for row in rows
    ]
    plans = [
        {
            "Workload": f"`{row['case']}`",
            "Peak memory against eager's": f"{row['peak_bytes']['ours'] / row['peak_bytes']['eager'] - 1:+.1%}",
            "Error (eager's)": f"{row['error']:.2g} ({row['eager_error']:.2g})",
            "Search (budget)": f"{row['search_s']} s ({row['budget_s']:g} s)",
            "Kept, with its gain": ", ".join(f"{n} {g:.2f}x" if g else n for n, g in row["remedies"].items()),
        }
        for row in rows
    ]
    parts = [
        {"Workload": f"`{row['case']}`"}
        | {f"Step time {name}": f"{gain_over(row, name) - 1:+z.0%}" for name in row["variants_us"]}
        for row in rows
        if row["variants_us"]
    ]
    over_peer = statistics.geometric_mean(row["peer_us"] / row["ours_us"] for row in rows)
    means = f"Geometric mean of these {len(rows)}: {over_peer:.2f}x the best of eager and `torch.compile`, and "
    means += f"{over_all(rows)} the best of all"
    if 0 < len(others := [row for row in rows if "generate" not in row["case"]]) < len(rows):
        means += f" ({over_all(others)} without generation)"
    return f"{grid(speeds)}\n\n{means}.\n\n{grid(plans)}" + (f"\n\n{grid(parts)}" if parts else "")


def over_all(rows):
    gains = (min(gain_over(row, name) for name in row["peers_us"]) for row in rows)
    return f"{statistics.geometric_mean(gains):.2f}x"


def applying_table(results):
    return grid(
        [
            {"Workload": f"`{row['case']}`", "`apply`": duration(row["apply_us"])}
            | {"First step": duration(row["steps_us"][0]), "With three more steps, in all": duration(row["ours_us"])}
            for row in results["rows"]
        ]
    )


def scouting_table(results):
    return grid(
        [
            {
                "Workload": f"`{row['case']}`",
                "Kernel time counted": f"{row['counted_share']:.1%}",
                "Kernel time against the profiler's": f"{row['ours_us'] / row['peer_us'] - 1:+.1%}",
                "Scouting took": f"{row['scout_s']} s",
                "Step before": duration(row["step_before_us"]),
                "Step after": duration(row["step_after_us"]),
            }
            for row in results["rows"]
        ]
    )


def roofs_table(results):
    roofs = results["roofs"]
    rows = [
        {"GEMM": name, "Burst, TFLOP/s": rate, "Sustained": roofs["sustained_tflops"][name]}
        for name, rate in roofs["burst_tflops"].items()
    ]
    return f"{grid(rows)}\n\nCopy: {roofs['memory_gb_per_s']} GB/s. Measuring took {roofs['seconds']} s."


def ceilings_table(results):
    rows = [
        {"Command": f"`{row['case']}`", "Verdict": f"`{row['verdict']}`", "As written": duration(row["ours_us"])}
        | {"Fastest library": f"{row['peer']}: {duration(row['peer_us'])}", "Floor": duration(row["floor_us"])}
        for row in results["rows"]
    ]
    repeats = [
        {"Repeated": f"`{row['case']}`"}
        | {"Verdicts": ", ".join(f"{row['verdicts'].count(each)} `{each}`" for each in sorted(set(row["verdicts"])))}
        | {"Furthest that a ratio between libraries strayed from its median": f"{row['furthest_from_median']:.1%}"}
        for row in results["repeats"]
    ]
    return f"{grid(rows)}\n\n{grid(repeats)}"


def proofs_table(results):
    return grid(
        [
            {"Workload": f"`{row['case']}`", "Fix": each["title"], "Estimated": duration(each["estimated_us"])}
            | {"Measured": duration(each["saves_us"]) if each["basis"] == "measured" else "-"}
            for row in results["rows"]
            for each in row["findings"]
        ]
    )


def derivations_table(results):
    return grid(
        [
            {"Topic": f"`{topic}`", "Case": row["case"]}
            | {side.capitalize(): quantity(row[side], row["unit"]) for side in ("derived", "measured")}
            for topic, measurement in results["topics"].items()
            for row in measurement["rows"]
        ]
    )


def loss_curve_table(results):
    rows = [
        {"Steps": row["case"], "Eager's loss": f"{row['eager']:.4f}"}
        | {"With the plan": f"{row['ours'] - row['eager']:+.6f}", "Spread of three seeds": f"{row['seed_spread']:.4f}"}
        for row in results["rows"]
    ]
    model = f"The model: {results['model']}. " if "model" in results else ""
    return f"{grid(rows)}\n\n{model}The plan: {', '.join(f'`{name}`' for name in results['remedies'])}."


def fused_gemm_table(results):
    rows = [
        {"Case": row["case"], "Route": row["route"]}
        | {f"Time against {name}": f"{share - 1:+.1%}" for name, share in row["time_against"].items()}
        for row in results["rows"]
    ]
    return f"{kernel_table(results)}\n\n{grid(rows)}"


def cutlass_table(results):
    def behind(row):
        return row["first_three_us"] / min(row["pool_us"].values()) - 1

    def rows(aligned):
        return [row for row in results["rows"] if row["aligned"] == aligned]

    def line(row):
        return (
            {"MxNxK": row["case"], "First three, behind the pool's best": f"{behind(row):.0%}"}
            | {"`--tune` chose": row["tuned"].rpartition(",")[0], "Its time": duration(row["ours_us"])}
            | {f"Over {name}": ratio(row, us) for name, us in row["peers_us"].items()}
        )

    gains = [row["peer_us"] / row["ours_us"] for row in rows(True)]
    summary = (
        f"Against a pool of {results['pool']} kernels, the best of the first three suggestions is within 10% of the "
        f"pool's best on {sum(behind(row) <= 0.1 for row in rows(True))} of {len(gains)} aligned shapes. `--tune` "
        f"gives {statistics.geometric_mean(gains):.2f}x cuBLAS in geometric mean, and 1.05x or more on "
        f"{sum(gain >= 1.05 for gain in gains)}."
    )
    tables = [grid([line(row) for row in rows(aligned)]) for aligned in (True, False)]
    return f"{summary}\n\n{tables[0]}\n\nUnaligned shapes, with the padding timed:\n\n{tables[1]}"


def fp8_table(results):
    rows = [
        {"Case": row["case"], "Error": f"{row['error']:.4f}", "Error of the sums": f"{row['error_of_sums']:.5f}"}
        for row in results["rows"]
    ]
    return f"{kernel_table(results)}\n\n{grid(rows)}"


def low_precision_table(results):
    return grid(
        [
            {"Workload": f"`{row['case']}`", "Remedy": f"`{row['precision']}`", "16 bits": duration(row["peer_us"])}
            | {"With it": duration(row["ours_us"]), "Speed-up": ratio(row, row["peer_us"])}
            | {"Error of the logits": row["error"], "Change": row["change"] or "None"}
            for row in results["rows"]
        ]
    )


def sanitizer_table(results):
    return grid(
        [
            {"Group": row["case"], "Card": row["gpu"].split()[1], "Kernels launched": len(row["kernels"])}
            | {"Errors": row["errors"], "Finished": "yes" if row["finished"] else "no"}
            for row in results["rows"]
        ]
    )


def findings_table(results):
    return grid(
        [
            {"Finding, workload": row["case"], "Estimated": duration(row["estimated_us"])}
            | {"Measured": f"{duration(row['measured_us'])} ({row['clock']})", "Error": f"{row['error']:+.0%}"}
            for row in results["rows"]
            if "error" in row
        ]
    )


def timed(results):
    return [row for row in results["rows"] if "ours_us" in row]


def job_name(row):
    return {"Job": f"`{row['case']}`", "Card": row["gpu"].split()[1]}


def jobs_table(results):
    return grid(
        [
            job_name(row)
            | {"Ours": duration(row["ours_us"])}
            | ({"Floor": duration(row["floor_us"])} if row["floor_us"] else {})
            | {"Over the best rival": _over_best_rival(row)}
            | {
                f"Over {name}": unless_behind_eager(row, name, ratio(row, us))
                for name, us in sorted(row.get("peers_us", {}).items(), key=lambda each: each[0].lower())
            }
            for row in timed(results)
            if row.get("peers_us")  # the others are judged by their floor, in `decoding`
        ]
    )


def mean_over_the_best(rows, total, what):
    """Only of the jobs whose expert was timed: without it, a weaker rival would flatter us."""
    gains = {row["case"]: row["peer_us"] / row["ours_us"] for row in rows if "expert" in row.get("peers_us", ())}
    if not gains:
        return ""
    least, some = min(gains, key=gains.get), "" if len(gains) == total else f"{len(gains)} of "
    mean = f"**{statistics.geometric_mean(gains.values()):.2f}x**"
    return (
        f"On {some}{what}, the geometric mean is {mean} the best rival. The least is `{least}`, at {gains[least]:.2f}x."
    )


def jobs_mean(results):
    rows = [row for row in timed(results) if row["case"] in HEADLINE_JOBS]
    return mean_over_the_best(rows, len(HEADLINE_JOBS), "the eleven main jobs")


def unseen_jobs_mean(results):
    return mean_over_the_best(timed(results), 10, "ten other architectures")


def with_mean(mean):
    return lambda results: (text := jobs_table(results)) and f"{text}\n\n{mean(results)}".strip()


def rewritten_jobs_table(results):
    return grid(
        [
            job_name(row)
            | {"Ours": duration(row["ours_us"])}
            | {f"Over {name}": f"{ratio(row, each['us'])} ({duration(each['us'])})" for name, each in rivals.items()}
            for row in timed(results)
            if (rivals := row.get("rewritten"))
        ]
    )


def decoding_table(results):
    return grid(
        [
            job_name(row)
            | {"Ours": duration(row["ours_us"]), "Times its floor": f"{row['ours_us'] / row['floor_us']:.2f}"}
            | {
                f"With `{name}`": f"{ratio(each, row['ours_us'])} as fast" if name in each["remedies"] else "not kept"
                for name, each in row.get("allowed", {}).items()
            }
            for row in timed(results)
            if row["case"].startswith(("chat", "transcribe"))
        ]
    )


def scripts_table(results):
    def line(row):
        eager, searched = row["eager"], row["optimize"]
        saved_s = (eager["step_us"] - searched["step_us"]) / 1e6
        cost_s = searched["whole_s"] - eager["whole_s"] + saved_s * row["steps"]
        whole = {"As written": eager, "With `--optimize`": searched} | (
            {"With `--plan`": row["plan"]} if "plan" in row else {}
        )
        return (
            {"Script": row["case"], "Steps": row["steps"]}
            | {name: f"{each['whole_s']:.0f} s" for name, each in whole.items()}
            | {"A late step": f"{duration(eager['step_us'])} to {duration(searched['step_us'])}"}
            | {
                "Its gain": f"**{ratio(row, row['peer_us'])}**",
                "The plan claimed": f"{searched['claimed_speedup']:.2f}x",
            }
            | {"Steps that repay the search": f"{cost_s / saved_s:,.0f}" if saved_s > 0 else "none"}
        )

    return grid([line(row) for row in timed(results) if "eager" in row])


def _over_best_rival(row):
    return (
        f"**{ratio(row, row['peer_us'])}**" if "expert" in row.get("peers_us", ()) else "unknown: no expert was timed"
    )


def job_costs_table(results):
    return grid(
        [
            {"Job": f"`{row['case']}`", "Search": f"{row['search_s']} s", "Worst stall": f"{row['worst_stall_s']} s"}
            | {"Peak memory against eager's": f"{row['peak_bytes'] / row['eager_peak_bytes'] - 1:+.0%}"}
            | {"Error (eager's)": f"{row['error']:.2g} ({row['eager_error']:.2g})", "Kept": ", ".join(row["remedies"])}
            for row in results["rows"]
            if "ours_us" in row and "eager_peak_bytes" in row
        ]
    )


def host_cost_table(results):
    return grid(
        [
            {"Function": f"`{row['case']}`", "Ours": duration(row["ours_us"]), "Eager ops": duration(row["peer_us"])}
            | {"Our kernel, forced": duration(row["kernel_us"]) if "kernel_us" in row else ""}
            for row in results["rows"]
        ]
    )


TABLES = {
    "host_cost": ("host_cost", host_cost_table),
    "findings": ("findings", findings_table),
    "jobs_with_mean": ("jobs", with_mean(jobs_mean)),
    "job_costs": ("jobs", job_costs_table),
    "rewritten_jobs": ("jobs", rewritten_jobs_table),
    "decoding": ("jobs", decoding_table),
    "unseen_jobs": ("unseen_jobs", with_mean(unseen_jobs_mean)),
    "unseen_jobs_mean": ("unseen_jobs", unseen_jobs_mean),
    "unseen_job_costs": ("unseen_jobs", job_costs_table),
    "scripts": ("scripts", scripts_table),
    "sanitizer": ("sanitizer", sanitizer_table),
    "fp8_linear": ("fp8_linear", fp8_table),
    "low_precision": ("low_precision", low_precision_table),
    "cutlass": ("cutlass", cutlass_table),
    "linear_act": ("linear_act", fused_gemm_table),
    "gated_linear": ("gated_linear", fused_gemm_table),
    "ceilings": ("ceilings", ceilings_table),
    "proofs": ("proofs", proofs_table),
    "loss_curve": ("loss_curve", loss_curve_table),
    "derivations": ("derivations", derivations_table),
    "models": ("models", models_table),
    "unseen_models": ("unseen_models", models_table),
    "applying": ("applying", applying_table),
    "scouting": ("scouting", scouting_table),
    "roofs": ("scouting", roofs_table),
}


def table(name):
    file, write = TABLES.get(name, (name, kernel_table))
    path = ROOT / "benchmarks" / "results" / f"{file}.json"
    if not path.exists():
        return NOT_MEASURED
    results = json.loads(path.read_text())
    if not (text := write(results)):
        return NOT_MEASURED
    libraries = ", ".join(f"{key} {value}" for key, value in results["versions"].items() if key in ("torch", "triton"))
    cards = " or ".join(dict.fromkeys(row.get("gpu", results["gpu"]) for row in results.get("rows") or [{}]))
    return f"{text}\n\nMeasured on an {cards} with {libraries}, by `{results['command']}`.\n"


def up_to_date(page):
    return PLACE.sub(lambda place: place[1] + table(place[2]) + place[3], page)


def pages():
    return [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


if __name__ == "__main__":
    for path in pages():
        if (text := up_to_date(path.read_text())) != path.read_text():
            write_atomically(path, text)
