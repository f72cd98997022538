"""`vitedge compare`."""

from pathlib import Path
from typing import Annotated, Unpack

from typer import Argument, Exit, Option

import vitedge
from vitedge.api.shared.options import CompareOptions
from vitedge.cli.arguments import DATA_HELP, MODEL_HELP, Json, with_flags
from vitedge.cli.output import MISSED_BUDGET, print_json


@with_flags
def compare(
    old: Annotated[str, Argument(metavar="OLD", help=MODEL_HELP)],
    new: Annotated[str, Argument(metavar="NEW", help="The model that is to replace it.")],
    data: Annotated[Path, Option(metavar="DIR", help=f"{DATA_HELP} Or images with no labels.")],
    as_json: Json = False,
    **options: Unpack[CompareOptions],
) -> None:
    """Show what a new model changes: its drop, each class, the images, and its speed."""
    from vitedge.report.terminal import print_comparison

    found = vitedge.compare(old, new, data, **options)
    if as_json:
        print_json(found)
    else:
        print_comparison(found, options["out"], options["images"])
    if found.budget.met is False:
        raise Exit(MISSED_BUDGET)
