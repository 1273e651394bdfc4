import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ceiling_scout.cli.options import GpuOption, HtmlOption, JsonFlag, OutOption, print_json, save_html
from ceiling_scout.utils.errors import ScoutError
from ceiling_scout.utils.text import progress

if TYPE_CHECKING:
    from ceiling_scout.schema.report import Report


def register(app: typer.Typer) -> None:
    app.command(short_help="Report on a PyTorch profiler or Nsight trace. Needs no torch.")(trace)


def trace(
    paths: Annotated[
        list[Path],
        typer.Argument(metavar="PATH", help="Traces (.json, .json.gz, .sqlite, .nsys-rep, ncu's .csv) or folders."),
    ],
    gpu: GpuOption = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Read the files on this Dask cluster, not on local cores.")
    ] = None,
    shapes_from: Annotated[
        Path | None, typer.Option(metavar="OTHER", help="A trace whose ops give shapes to CUDA graphs' kernels.")
    ] = None,
    out: OutOption = None,
    html: HtmlOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Report on PyTorch profiler or Nsight traces, of one process or of all the ranks. Needs no GPU and no torch."""
    from ceiling_scout.analysis.distributed import report_trace
    from ceiling_scout.analysis.settings import load_settings
    from ceiling_scout.hardware.gpus import named_gpu
    from ceiling_scout.schema.stored import save

    named, settings = None if gpu is None else named_gpu(gpu), load_settings()
    if len(paths) == 1 and scheduler is None and not os.path.isdir(paths[0]):  # noqa: PTH112  (never raises)
        report, read = report_trace(paths[0], named, settings, shapes_from), paths
    else:
        from ceiling_scout.analysis.distributed.folders import report_traces

        report = report_traces(paths, named, settings, scheduler, progress, shapes_from)
        read = [*paths, *(Path(row.source) for row in report.ranks)]
    if out is not None:
        if os.path.realpath(out) in map(os.path.realpath, [*read, shapes_from or paths[0]]):
            raise ScoutError(f"--out would overwrite the trace {out}. Choose another path.")
        save(report, out)
    save_html(html, report)
    if as_json:
        print_json(report)
    else:
        _show(report, paths)


def _show(report: "Report", paths: list[Path]) -> None:
    from ceiling_scout.render.distributed import print_cluster
    from ceiling_scout.render.terminal import print_report
    from ceiling_scout.schema.distributed import ClusterReport

    again = f"ceiling-scout trace {shlex.join(map(str, paths))}"
    needs_gpu = report.totals.counted_share and not report.device.judged_as
    next_command = f"{again} --gpu NAME" if needs_gpu else None if report.findings else f"{again} --json"
    if not isinstance(report, ClusterReport):
        print_report(report, next_command=next_command)
    elif len(report.ranks) == 1:
        print_cluster(report, next_command=next_command)
    else:
        latest = max(report.ranks, key=lambda row: (row.step_late_us or 0, row.totals.step_us or 0))
        in_one_file = len({row.source for row in report.ranks}) == 1
        alone = f"ceiling-scout trace {shlex.quote(latest.source)}"
        print_cluster(report, next_command=f"{again} --json" if in_one_file else alone)
