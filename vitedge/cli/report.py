"""`vitedge report`."""

from pathlib import Path
from typing import Annotated, Unpack

from typer import Argument, Option

import vitedge
from vitedge.api.shared.options import ReportOptions
from vitedge.cli.arguments import with_flags
from vitedge.support.errors import printable


@with_flags
def report(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Run folders, or results files.")],
    out: Annotated[
        Path, Option(metavar="FILE", help="Ending in .html, .md, .csv, .json, .png or .svg.")
    ],
    **options: Unpack[ReportOptions],
) -> None:
    """Compare finished runs, or write one in another format."""
    print(f"Report: {printable(str(vitedge.write_report(runs, out, **options)))}")
