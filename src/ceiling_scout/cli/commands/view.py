import re
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ceiling_scout.cli.options import HtmlOption, JsonFlag, print_json
from ceiling_scout.utils.errors import ScoutError
from ceiling_scout.utils.text import progress

if TYPE_CHECKING:
    from ceiling_scout.render.page.files import Record


def register(app: typer.Typer) -> None:
    app.command(short_help="Show a saved result, or make a web page of it.")(view)


def view(
    path: Annotated[Path, typer.Argument(metavar="FILE.json", help="A saved report, plan or diff.")],
    out: Annotated[
        Path | None, typer.Option("--out", "-o", metavar="FILE", help="Write it as .html, .md or .csv.")
    ] = None,
    html: HtmlOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Show a saved report, plan or diff again, or write it as a web page, Markdown or CSV."""
    from ceiling_scout.render.page.files import save_page

    _refuse_a_trace(path)
    records = _load(path)
    for target in filter(None, (out, html)):
        if target.exists() and target.samefile(path):
            raise ScoutError(f"That would overwrite {path}. Choose another path.")
        save_page(target, *records)
        progress(f"Wrote {target}")
    if as_json:
        print_json(records[0])
    elif not (out or html):
        for record in records:
            _show(record, shlex.join(["ceiling-scout", "view", str(path), "--out", str(path.with_suffix(".html"))]))


def _refuse_a_trace(path: Path) -> None:
    from ceiling_scout.utils.files import first_bytes

    if re.search(rb'\A(\x1f\x8b|SQLite)|"(schemaVersion|traceEvents)"\s*:', first_bytes(path, 4096)):
        command = shlex.join(["ceiling-scout", "trace", str(path), "--html", "report.html"])
        raise ScoutError(f"{path} is not a Ceiling Scout report. For a page of a trace: {command}")


def _load(path: Path) -> "list[Record]":
    """The record in the file, then the plan that a live demo saves inside its report."""
    import msgspec

    from ceiling_scout.schema.comparison import COMPARISON_SCHEMA, Comparison
    from ceiling_scout.schema.distributed import ClusterReport
    from ceiling_scout.schema.plan import PLAN_SCHEMA, PlanRecord
    from ceiling_scout.schema.prediction import Prediction
    from ceiling_scout.schema.report import REPORT_SCHEMA, Report
    from ceiling_scout.schema.stored import load

    class WithPlan(msgspec.Struct):
        plan: PlanRecord

    by_telling_field: dict[str, tuple[Any, int, str]] = {
        "ranks": (ClusterReport, REPORT_SCHEMA, "report"),
        "gpus": (Prediction, REPORT_SCHEMA, "report"),
        "totals": (Report, REPORT_SCHEMA, "report"),
        "remedies": (PlanRecord, PLAN_SCHEMA, "plan"),
        "measures": (Comparison, COMPARISON_SCHEMA, "diff"),
    }
    newest = max(REPORT_SCHEMA, PLAN_SCHEMA, COMPARISON_SCHEMA)
    fields = load(path, dict[str, msgspec.Raw], schema=newest, noun="report, plan or diff")
    for field, (kind, schema, noun) in by_telling_field.items():
        if field in fields:
            plans = [load(path, WithPlan, schema=schema, noun=noun).plan] if "plan" in fields else []
            return [load(path, kind, schema=schema, noun=noun), *plans]
    raise ScoutError(f"{path} is not a report, plan or diff. Save one with --out, or with diff --json.")


def _show(record: "Record", next_command: str) -> None:
    from ceiling_scout.render.comparison import print_diff
    from ceiling_scout.render.distributed import print_cluster
    from ceiling_scout.render.plan import print_plan
    from ceiling_scout.render.prediction import print_prediction
    from ceiling_scout.render.terminal import print_report
    from ceiling_scout.schema.comparison import Comparison
    from ceiling_scout.schema.distributed import ClusterReport
    from ceiling_scout.schema.plan import PlanRecord
    from ceiling_scout.schema.prediction import Prediction

    match record:
        case ClusterReport():
            print_cluster(record, next_command=next_command)
        case Prediction():
            print_prediction(record, next_command)
        case PlanRecord():
            print_plan(record, next_command=next_command, verbose=True)
        case Comparison():
            print_diff(record, next_command=next_command)
        case _:
            print_report(record, next_command=next_command)
