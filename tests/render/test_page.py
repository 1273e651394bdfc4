import csv
import json
from pathlib import Path

import made_traces
import msgspec
import pytest
from made_up import trace_path
from markdown_it import MarkdownIt

from ceiling_scout import api
from ceiling_scout.analysis.compare import compare
from ceiling_scout.analysis.distributed import combine_ranks, report_trace
from ceiling_scout.analysis.distributed.traces import summarize_trace
from ceiling_scout.analysis.settings import Settings
from ceiling_scout.hardware.nvml import has_gpu
from ceiling_scout.render.page.files import save_page, sections_of
from ceiling_scout.render.page.modules import module_tree
from ceiling_scout.render.page.ops_table import ops_table
from ceiling_scout.render.page.report_charts import roofline
from ceiling_scout.render.page.sections import overlap
from ceiling_scout.render.page.to_markdown import to_markdown
from ceiling_scout.schema.plan import PlanRecord
from ceiling_scout.schema.prediction import Prediction
from ceiling_scout.schema.report import Site
from ceiling_scout.utils.text import duration

SAMPLES = Path(__file__).parents[1] / "samples"


@pytest.fixture
def llama():
    return report_trace(trace_path("llama_train_3steps_stack"))


def test_the_waterfall_leads_from_the_step_to_the_floor(llama):
    bars = sections_of([llama])[0].charts[0]["bars"]
    taken_us = sum(bar["length"] for bar in bars if bar["role"] in ("gain", "rest"))
    assert bars[0]["length"] - taken_us == pytest.approx(llama.totals.step_fused_floor_us)
    saved_us = sum(bar["length"] for bar in bars if bar["role"] == "gain")
    assert saved_us == pytest.approx(llama.totals.step_saves_us, rel=0.01)


def test_the_roofline_of_memory_bound_work_shows_the_roof_of_its_own_format():
    report = report_trace(trace_path("llama_token"))
    report.ops = [op for op in report.ops if op.roof == "memory"]
    assert list(roofline(report)["roofs"]) == ["bf16"]


def test_the_table_tells_long_names_apart_and_shows_rare_calls(llama):
    llama.ops = [msgspec.structs.replace(llama.ops[0], name="k" * 60 + end, step_calls=0.04) for end in "ab"]
    text = to_markdown(sections_of([llama]))
    assert "ka " in text and "kb " in text and "| 0.04 |" in text


def test_a_plan_says_whether_it_lowered_the_precision():
    plan = msgspec.json.decode((SAMPLES / "plan_v1.json").read_bytes(), type=PlanRecord)
    assert "Same results" in to_markdown(sections_of([plan]))
    plan.tolerance = 0.1
    assert "Lower precision, within its tolerance of 0.1" in to_markdown(sections_of([plan]))


def test_a_plan_shows_its_gain_over_a_stream():
    plan = msgspec.json.decode((SAMPLES / "plan_v1.json").read_bytes(), type=PlanRecord)
    plan = msgspec.structs.replace(plan, before_us=50e3, after_us=10e3, batches=8, compile_s=20, payback_steps=500)
    (section,) = sections_of([plan])
    assert "over 8 batches" in section.answer[0] and "500 steps repay 20 s" in section.answer[0]
    assert [bar["text"] for bar in section.charts[0]["bars"]] == ["50 ms", "10 ms", "30 ms", "12 ms"]


def test_a_split_prediction_leads_with_the_step_that_includes_the_traffic():
    prediction = msgspec.json.decode((SAMPLES / "prediction_v1.json").read_bytes(), type=Prediction)
    prediction.split_over, prediction.gpus[0].step_us = 8, 29_600
    assert "29.6 ms" in sections_of([prediction])[0].answer[0]


def test_the_tree_holds_the_ops_time_and_their_headroom(llama):
    tree = module_tree(llama.ops)
    assert sum(branch.us for branch in tree) == pytest.approx(sum(op.step_gpu_us for op in llama.ops), rel=0.01)
    for op in llama.ops:
        op.floor_us = op.gpu_us / 4
    assert module_tree(llama.ops)[0].headroom == pytest.approx(0.75)


def test_like_layers_are_folded_and_unlike_ones_are_not(llama):
    def ran(name, *modules):
        sites = [Site(module=module, source=None, phase="forward", calls=1, gpu_us=10) for module in modules]
        us = 10 * len(sites)
        return msgspec.structs.replace(llama.ops[0], name=name, sites=sites, gpu_us=us, step_gpu_us=us, floor_us=us / 2)

    layers, head = module_tree(
        [ran("mm", *(f"layers.{n}.mlp" for n in range(12)), "head.0", "head.2"), ran("relu", "head.1")]
    )
    (folded,) = layers.children
    assert (folded.name, folded.us, folded.headroom_us, folded.children[0].name) == ("0…11 ×12", 120, 60, "mlp")
    assert [child.name for child in head.children] == ["0…2 ×2", "1"]
    assert module_tree(llama.ops)[0].children[0].children[0].name == "LlamaDecoderLayer ×2"


def test_no_two_rows_of_ops_read_the_same(llama):
    rows = ops_table(llama).rows
    assert len({(row[0], row[6], row[7]) for row in rows}) == len(rows)
    assert "forward, LlamaMLP.Linear, modeling_llama.py:174" in [row[6] for row in rows]


def test_findings_that_overlap_are_marked(llama):
    first, second = llama.findings[:2]
    second.step_saves_us, second.step_adds_us = 3000, 1000
    assert (overlap(first), overlap(second)) == ("", "Overlaps the above: it adds 1 ms once they are fixed.")
    assert "it adds 1 ms" in to_markdown(sections_of([llama]))


def test_stages_and_families_have_their_tables_and_the_page_its_name():
    report = report_trace(trace_path("llama_generate"))
    sections = {section.title: section for section in sections_of([report])}
    assert sections["Summary"].subject == "llama_generate.json.gz"
    assert [row[0] for row in sections["Stages"].table.rows] == ["prefill", "decode"]
    families = sections["Families"].table.rows
    assert families[0][0] == "gemm" and sum(row[2].value for row in families) == pytest.approx(1)
    assert all((row[3].value or 0) <= row[1].value for row in families)


def test_a_prediction_leads_with_whether_it_fits():
    prediction = msgspec.json.decode((SAMPLES / "prediction_v1.json").read_bytes(), type=Prediction)
    assert "it fits" in sections_of([prediction])[0].answer[0]
    prediction.gpus[0].fits = False
    assert "it does not fit" in sections_of([prediction])[0].answer[0]


def diff_of(*names):
    return compare(*(report_trace(trace_path(name)) for name in names), names, 0.05)


def test_a_diff_gives_the_cause_in_words_with_its_fix():
    top, *_, changes, _ = sections_of([diff_of("bert_infer", "bert_infer_compiled")])
    assert "fell back" in top.answer[-1] and top.first_fix.code == "slow-attention-backend"
    assert changes.table.rows[0][-1] == "new: float32 gemm"


def test_a_larger_batch_is_blamed_on_no_finding(llama):
    doubled = msgspec.structs.replace(
        llama, totals=msgspec.structs.replace(llama.totals, step_us=2 * llama.totals.step_us)
    )
    doubled.findings = [msgspec.structs.replace(each, step_saves_us=2 * each.step_saves_us) for each in llama.findings]
    assert compare(llama, doubled, ("a", "b"), 0.05).worse == []


def test_a_diff_accounts_for_idle_time_and_its_bars_add_up():
    comparison = diff_of("llama_token_compiled", "llama_token")
    top = sections_of([comparison])[0]
    assert top.answer[1].startswith("Idle time accounts for +27.6 ms of +28.4 ms")
    before, *changes, after = top.charts[0]["bars"]
    moved_us = sum(bar["length"] * (1 if bar["role"] == "loss" else -1) for bar in changes)
    assert changes[0]["label"] == "Idle time" and before["length"] + moved_us == pytest.approx(
        after["length"], rel=0.005
    )


def test_headlines_agree_with_the_tables_below(shared):
    public = shared / "traces" / "public"
    qwen = report_trace(public / "h100_qwen_eager.json.gz")
    at_ceiling_us = sum(op.step_gpu_us for op in qwen.ops if op.verdict == "at-ceiling")
    assert qwen.totals.at_ceiling_share == pytest.approx(at_ceiling_us / sum(op.step_gpu_us for op in qwen.ops))
    ranks = combine_ranks([summarize_trace(public / f"nccl_pair_rank{n}.json.gz", None, Settings()) for n in (0, 1)])
    assert f"most in rank 0, with {duration(ranks.ranks[0].step_exposed_us)}" in ranks.findings[0].why


def test_the_timeline_has_each_kind_of_work_in_its_place(tmp_path):
    events = [
        *made_traces.launched(0, made_traces.kernel("gemm", 0, 500)),
        *made_traces.nccl(2, 400, 300),
        *made_traces.launched(4, made_traces.kernel("Memcpy DtoD", 900, 100, cat="gpu_memcpy")),
    ]
    (timeline,) = report_trace(made_traces.write(tmp_path / "t.json", events)).timelines
    assert timeline.span_us == 1000
    assert list(timeline.compute) == [100] * 500 + [0] * 500
    assert list(timeline.communication) == [0] * 400 + [100] * 300 + [0] * 300
    assert list(timeline.idle) == [0] * 700 + [100] * 200 + [0] * 100
    assert list(timeline.copies) == [0] * 900 + [100] * 100
    assert (timeline.kernels[timeline.running[10] - 1], timeline.running[800]) == ("gemm", 0)


def test_a_hundred_thousand_different_ops_stay_under_5_mb(llama, tmp_path):
    llama.ops = [msgspec.structs.replace(llama.ops[0], name=f"op_{number}") for number in range(100_000)]
    save_page(tmp_path / "r.html", llama)
    assert (tmp_path / "r.html").stat().st_size < 5e6


def test_names_stay_text_in_markdown_and_csv(llama, tmp_path):
    name = "=a|<b>*c*[d](e)`f`"
    llama.ops[0].name = llama.findings[0].title = name
    llama.findings[0].fix = "Do this:\n```\n<b>"
    for suffix in ("md", "csv"):
        api.Report(**msgspec.structs.asdict(llama)).save(tmp_path / f"r.{suffix}")
    shown = MarkdownIt().enable("table").render((tmp_path / "r.md").read_text(encoding="utf-8"))
    assert shown.count("=a|&lt;b&gt;*c*[d](e)`f`") == 2 and "<b>" not in shown
    with (tmp_path / "r.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert rows[0]["name"] == "'" + name
    assert [float(row["gpu_us"]) for row in rows] == [op.gpu_us for op in llama.ops]


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (["demo"], "leave alone"),
        (["trace", trace_path("bert_infer"), trace_path("vit_fp32")], "In 2 traces"),
        (["diff", trace_path("bert_infer"), trace_path("vit_fp32")], "Before and after"),
    ],
    ids=["demo", "trace", "diff"],
)
def test_view_makes_the_same_page_from_the_json(cli, tmp_path, command, words):
    if command == ["demo"] and has_gpu():
        pytest.skip("the live demo takes minutes")
    (tmp_path / "r.json").write_text(cli(*command, "--json", "--html", "first.html", cwd=tmp_path).stdout)
    assert cli("view", "r.json", "-o", "again.HTML", cwd=tmp_path).returncode == 0
    page = (tmp_path / "first.html").read_bytes()
    assert words.encode() in page and page == (tmp_path / "again.HTML").read_bytes()


@pytest.mark.parametrize(("sample", "heading"), [("report", "Findings"), ("plan", "Plan"), ("prediction", "Cards")])
def test_view_reads_the_first_formats(cli, tmp_path, sample, heading):
    assert "Next: ceiling-scout view" in cli("view", SAMPLES / f"{sample}_v1.json").stdout
    assert cli("view", SAMPLES / f"{sample}_v1.json", "-o", tmp_path / "r.md").returncode == 0
    assert f"## {heading}" in (tmp_path / "r.md").read_text(encoding="utf-8")


def test_view_shows_the_plan_inside_a_demos_report(cli, tmp_path):
    report, plan = (json.loads((SAMPLES / f"{name}_v1.json").read_bytes()) for name in ("report", "plan"))
    (tmp_path / "r.json").write_text(json.dumps(report | {"plan": plan}))
    cli("view", "r.json", "-o", "r.md", cwd=tmp_path)
    assert {"## Summary", "## Plan"} <= set((tmp_path / "r.md").read_text(encoding="utf-8").splitlines())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["view", SAMPLES / "weights_v1.json"], "is not a report, plan or diff"),
        (["view", trace_path("bert_infer")], "is not a Ceiling Scout report"),
        (["view", trace_path("bert_infer")], "ceiling-scout trace"),
        (["view", SAMPLES / "plan_v1.json", "-o", "r.pdf"], "End it in .html, .md or .csv"),
        (["trace", "--html", "a.json", trace_path("bert_infer")], "ends in .html"),
    ],
)
def test_bad_input_gets_one_message_and_writes_nothing(cli, tmp_path, arguments, message):
    result = cli(*arguments, cwd=tmp_path)
    assert (result.returncode, list(tmp_path.iterdir())) == (2, [])
    assert message in result.stderr
