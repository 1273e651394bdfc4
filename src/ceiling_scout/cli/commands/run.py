import os
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ceiling_scout.cli.options import AllowOption, GpuOption, HtmlOption, JsonFlag, OutOption, VerboseFlag, save_html
from ceiling_scout.utils.errors import ScoutError, require
from ceiling_scout.utils.text import progress

if TYPE_CHECKING:
    from ceiling_scout.analysis.settings import Settings
    from ceiling_scout.schema.report import Report
    from ceiling_scout.schema.workload import Workload


def register(app: typer.Typer) -> None:
    app.command(
        short_help="Report on a script, or speed it up, with no edit.",
        context_settings={"allow_interspersed_args": False},
    )(run)


def run(
    script: Annotated[str, typer.Argument(metavar="SCRIPT")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="ARGS...", help="Passed on to the script.")] = None,
    skip: Annotated[int, typer.Option(min=0, help="Warm-up steps to leave out.")] = 2,
    steps: Annotated[int, typer.Option(min=1, help="Steps to record; as many again are timed.")] = 4,
    exit_after: Annotated[bool, typer.Option("--exit-after", help="Stop the script once it is reported on.")] = False,
    prove: Annotated[bool, typer.Option("--prove", help="Run each fix on the real shapes, to measure it.")] = False,
    is_module: Annotated[bool, typer.Option("-m", help="SCRIPT is a module, as in python -m.")] = False,
    optimize: Annotated[bool, typer.Option("--optimize", help="Speed its model up, and save plan.json.")] = False,
    plan: Annotated[Path | None, typer.Option(metavar="FILE", help="Speed its model up by a saved plan.")] = None,
    budget: Annotated[float, typer.Option(metavar="SECONDS", help="For the search of --optimize.")] = 180,
    allow: AllowOption = None,
    verbose: VerboseFlag = False,
    gpu: GpuOption = None,
    out: OutOption = None,
    html: HtmlOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Run a script in place of `python`, to report on its step or speed it up. Our options go before SCRIPT."""
    from ceiling_scout.analysis.live import report_live
    from ceiling_scout.analysis.settings import load_settings
    from ceiling_scout.cli.run_optimize import OptimizingRun
    from ceiling_scout.cli.streams import take_stdout
    from ceiling_scout.hardware.gpus import named_gpu
    from ceiling_scout.record.script.imports import after_import
    from ceiling_scout.record.script.interpreter import Script, Stopper, unwind_on_sigterm
    from ceiling_scout.record.script.step_detector import StepDetector
    from ceiling_scout.render.distributed import print_cluster
    from ceiling_scout.render.terminal import print_report
    from ceiling_scout.schema import stored
    from ceiling_scout.utils.files import check_writable
    from ceiling_scout.utils.user_code import describe_failure

    program = Script(script, arguments or [], is_module)
    program.check()
    require("torch", extra="torch")
    named, settings = None if gpu is None else named_gpu(gpu), load_settings()
    if plan and (optimize or out or html or exit_after):
        raise ScoutError("--plan only applies a plan. Leave out --optimize, --out, --html and --exit-after.")
    if (prove or gpu) and (plan or optimize):
        raise ScoutError("--prove and --gpu are for a report. Leave them out: a plan's gains are measured already.")
    if allow and not optimize:
        way_out = "Leave it out: a plan says what was allowed" if plan else "Leave it out, or search with --optimize"
        raise ScoutError(f"--allow is for the search. {way_out}.")
    out = Path("plan.json") if optimize and out is None else out
    if out is not None and out.resolve() == Path(script).resolve():
        raise ScoutError(f"--out would overwrite the script {out}. Choose another path.")
    if out is not None:
        out = out.absolute()  # the script may change directory
        check_writable(out)
    stdout = take_stdout() if as_json else sys.stdout
    if plan:
        raise typer.Exit(OptimizingRun(program, stdout, as_json).follow(plan))
    if optimize and out:
        speeding = OptimizingRun(program, stdout, as_json, verbose)
        raise typer.Exit(
            speeding.optimize(skip=skip, allow=allow or [], budget_s=budget, out=out, html=html, exit_after=exit_after)
        )
    failures: list[Exception] = []
    process, stopper = os.getpid(), Stopper()

    def deliver(workload: "Workload") -> None:
        report = _with_other_ranks(workload, report_live(workload, named, settings, prove=prove), settings)
        if report is not None:
            report.source = Path(script).name
            if out is not None:
                stored.save(report, out)
            save_html(html, report)  # before printing, which a closed pipe can stop
            if running and stdout.isatty():
                print(file=stdout)  # the script's progress bar may hold the line
            if as_json:
                stdout.write(stored.to_json(report))
            else:
                (print_cluster if hasattr(report, "ranks") else print_report)(report, file=stdout)  # type: ignore[arg-type]
            stdout.flush()
        die_on_sigterm()
        if exit_after and running:
            stopper.stop()

    def fail(error: Exception) -> None:
        failures.append(error)
        die_on_sigterm()
        progress(
            f"Ceiling Scout stopped watching: {error if isinstance(error, ScoutError) else describe_failure(error)}"
        )

    def watch() -> None:
        from ceiling_scout.record.script.torch_hooks import watch_torch

        watch_torch(detector)

    detector = StepDetector(skip, steps, deliver, fail, hurry=exit_after)
    after_import("torch", watch)
    die_on_sigterm = unwind_on_sigterm()
    running = True
    exit_code = program.run()
    running = False
    exit_code = stopper.settled(exit_code)
    if os.getpid() == process and not detector.finish() and exit_code in (0, 128 + signal.SIGINT):
        progress(
            f"Ceiling Scout saw no PyTorch step run more than {skip} times in the script's own process. "
            "Lower --skip, or call ceiling_scout.scout(step) in the script."
        )
    raise typer.Exit(exit_code or (2 if failures else 0))


def _with_other_ranks(workload: "Workload", report: "Report", settings: "Settings") -> "Report | None":
    """Under torchrun, the report on all ranks; None on those that have nothing to print."""
    import msgspec

    from ceiling_scout.analysis.distributed import combine_ranks, summarize_rank
    from ceiling_scout.record.script.ranks import gather, rank_and_world_size
    from ceiling_scout.schema.distributed import RankSummary

    workload.rank, workload.world_size = rank_and_world_size()
    if workload.world_size == 1:
        return report
    arrived = gather(msgspec.json.encode(summarize_rank(workload, report, f"rank {workload.rank}")))
    return (
        combine_ranks([msgspec.json.decode(each, type=RankSummary) for each in arrived], settings) if arrived else None
    )
