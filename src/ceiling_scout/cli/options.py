"""Flags and output that commands share."""

import math
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ceiling_scout.utils.errors import ScoutError

if TYPE_CHECKING:
    from ceiling_scout.render.page.files import Record


def _checked_page(path: Path | None) -> Path | None:
    """The suffix keeps a slip from overwriting a trace or a script."""
    if path is None:
        return None
    from ceiling_scout.utils.files import check_writable

    if path.suffix.casefold() not in (".html", ".htm"):
        raise ScoutError(f"--html needs a file name that ends in .html, not {path}.")
    check_writable(path)
    return path.absolute()  # the user's code may change directory


def gpu_option(help: str) -> typer.models.OptionInfo:
    return typer.Option("--gpu", metavar="NAME", autocompletion=_gpu_names, help=help)


def _gpu_names() -> list[str]:
    from ceiling_scout.hardware.gpus import GPUS

    return [gpu.name for gpu in GPUS]


JsonFlag = Annotated[bool, typer.Option("--json", help="Print only JSON on stdout.")]
GpuOption = Annotated[str | None, gpu_option("Judge against this GPU's datasheet.")]
OutOption = Annotated[Path | None, typer.Option("--out", "-o", metavar="FILE", help="Also save the result as JSON.")]
AllowOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="WHAT",
        help="Accept lower precision (tf32, bf16, fp8, int4), zeros at padded positions (padding), "
        "or no gradient checkpointing (memory). Repeatable.",
    ),
]
VerboseFlag = Annotated[bool, typer.Option("--verbose", help="List every remedy that the search dropped.")]
HtmlOption = Annotated[
    Path | None, typer.Option("--html", metavar="FILE", callback=_checked_page, help="Also save it as a web page.")
]


def read_share(flag: str, typed: str) -> float:
    """From 5% or 0.05. A bare 5 could be 5% or five times, so it is refused."""
    figure = typed.strip().removesuffix("%")
    percent = figure != typed.strip()
    try:
        number = float(figure.replace(",", "."))
    except ValueError:
        number = math.nan
    if not 0 <= number < (math.inf if percent else 1):
        raise ScoutError(f"{flag} {typed!r} is not a share. Write it as 5% or as 0.05.")
    return number / 100 if percent else number


def save_html(path: Path | None, *records: "Record") -> None:
    if path is not None:
        from ceiling_scout.render.page.files import save_page

        save_page(path, *records)


def print_json(record: object) -> None:
    from ceiling_scout.schema.stored import to_json

    sys.stdout.flush()
    sys.stdout.buffer.write(to_json(record).encode())  # UTF-8, whatever the locale
