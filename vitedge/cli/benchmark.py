"""`vitedge benchmark`."""

from typing import Annotated, Unpack

from typer import Argument

import vitedge
from vitedge.api.shared.options import BenchmarkOptions
from vitedge.cli.arguments import MODEL_HELP, Json, with_flags
from vitedge.cli.output import print_json


@with_flags
def benchmark(
    models: Annotated[list[str], Argument(metavar="MODEL...", help=MODEL_HELP)],
    as_json: Json = False,
    **options: Unpack[BenchmarkOptions],
) -> None:
    """Time models against each other, and under a sustained load."""
    from vitedge.report.terminal import print_timings

    (print_json if as_json else print_timings)(vitedge.benchmark(models, **options))
