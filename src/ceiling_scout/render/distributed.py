"""Many ranks on one screen: the answer, the fixes, then the ranks and collectives behind them."""

from typing import TextIO

from rich.text import Text

from ceiling_scout.render.screen import Screen, styled
from ceiling_scout.render.terminal import by_family, by_stage, print_report, show_ops, whole_step_floor_us
from ceiling_scout.schema.distributed import ClusterReport, CollectiveRow, RankRow
from ceiling_scout.schema.report import Finding
from ceiling_scout.utils.text import duration, size

FINDINGS_SHOWN = 3
RANKS_SHOWN = 8
COLLECTIVES_SHOWN = 4
NOTES_SHOWN = 3


def print_cluster(report: ClusterReport, *, next_command: str | None = None, file: TextIO | None = None) -> None:
    if len(report.ranks) == 1 and not report.collectives:
        print_report(report, next_command=next_command, file=file)
        return
    screen = Screen(file)
    screen.paragraph(*cluster_answer(report))
    _findings(screen, report.findings)
    if report.ops and not report.findings:
        screen.line()
        show_ops(screen, report)
    screen.line()
    _ranks(screen, report)
    if report.collectives:
        screen.line()
        _collectives(screen, report.collectives)
    if report.notes:
        screen.line()
    screen.notes(report.notes[:NOTES_SHOWN])
    if (more := len(report.notes) - NOTES_SHOWN) > 0:
        screen.line(styled(f"      and {more} more in the JSON report", "dim"))
    screen.next_command(next_command or "ceiling-scout rule " + (report.findings[0].code if report.findings else ""))


def cluster_answer(report: ClusterReport) -> list[Text | str]:
    totals, cluster, count = report.totals, report.cluster, len(report.ranks)
    # A schedule that repeats leaves several recordings of one job.
    alike = len({row.world_size for row in report.ranks}) == 1 and all(row.rank is not None for row in report.ranks)
    if (cluster.jobs > 1 and not alike) or totals.step_us is None:
        return [
            f"In {count} traces, {totals.kernel_count:,} kernels run for ",
            styled(duration(totals.kernel_us), "bold"),
            ".",
        ]
    ranks = len({row.rank for row in report.ranks})
    recordings = f", over {cluster.jobs} recordings," if cluster.jobs > 1 else ""
    parts: list[Text | str] = [
        f"On {ranks} rank{'s' if ranks > 1 else ''}{recordings} the step takes ",
        styled(duration(totals.step_us), "bold"),
        f"; its floor is {duration(floor)}. " if (floor := whole_step_floor_us(totals)) else ". ",
    ]
    if cluster.communication_us:
        exposed_us = sum(row.step_exposed_us for row in report.ranks) / count
        hidden = f"{cluster.overlapped_us / cluster.communication_us:.0%}"
        parts += ["Exposed communication costs ", styled(duration(exposed_us), "bold")]
        parts.append(f" a step; compute hides {hidden} of all communication. ")
    return [
        *parts,
        "MFU is ",
        styled("unknown" if cluster.mfu is None else f"{cluster.mfu:.1%}", "bold"),
        ".",
        *_breakdown(report),
    ]


def _breakdown(report: ClusterReport) -> list[str]:
    families = "" if whole_step_floor_us(report.totals) else by_family(report)
    return [families, f" {by_stage(report)}".rstrip()]


def _findings(screen: Screen, findings: list[Finding]) -> None:
    if findings:
        screen.line()
    for place, finding in enumerate(findings[:FINDINGS_SHOWN], start=1):
        title = styled(f"{duration(finding.step_saves_us or finding.saves_us)}  {finding.title}", "bold")
        screen.paragraph(title, f"  {finding.code}", lead=f"{place}. ")
        if place == 1:
            advice, _, code = finding.fix.partition("\n")
            screen.paragraph(f"{finding.why} {advice}", lead="   ")
            screen.code(code, indent=5)


def _ranks(screen: Screen, report: ClusterReport) -> None:
    latest_first = sorted(report.ranks, key=lambda row: -(row.step_late_us or 0))
    shown = report.ranks if len(report.ranks) <= RANKS_SHOWN else latest_first[:RANKS_SHOWN]
    count = f"{len(shown)} of {len(report.ranks)} ranks, per step"
    header = (count, "step", "compute", "exposed", "hidden", "late", "MFU")
    screen.table(header, [_rank_cells(row) for row in shown], align="<>>>>>>", elastic=0)


def _rank_cells(row: RankRow) -> list[Text | str]:
    late = duration(row.step_late_us) if row.step_late_us and row.step_late_us > 0 else "-"
    return [
        f"{row.name}, {row.device.name}" if row.device.name else row.name,
        duration(row.totals.step_us) if row.totals.step_us else "-",
        *(duration(us) if us else "-" for us in (row.step_compute_us, row.step_exposed_us, row.step_overlapped_us)),
        styled(late, "bold red" if row.straggler else ""),
        "-" if row.mfu is None else f"{row.mfu:.1%}",
    ]


def _collectives(screen: Screen, rows: list[CollectiveRow]) -> None:
    shown = rows[:COLLECTIVES_SHOWN]
    header = (f"{len(shown)} of {len(rows)} collectives", "size", "ranks", "calls", "each", "bus bandwidth")
    screen.table(header, [_collective_cells(row) for row in shown], align="<>>>>>", elastic=0)


def _collective_cells(row: CollectiveRow) -> list[Text | str]:
    return [
        row.kind,
        size(row.bytes) if row.bytes else "-",
        f"{row.group_size}{'?' if row.group_size_assumed else ''}" if row.group_size else "-",
        f"{row.calls:,}",
        duration(row.call_us),
        "-" if row.bus_gb_per_s is None else f"{size(row.bus_gb_per_s * 1e9)}/s",
    ]
