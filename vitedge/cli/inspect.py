"""`vitedge inspect`."""

from pathlib import Path
from typing import Unpack

import vitedge
from vitedge.api.shared.options import InspectOptions
from vitedge.cli.arguments import Json, ModelName, with_flags
from vitedge.cli.output import print_json


@with_flags
def inspect(model: ModelName, as_json: Json = False, **options: Unpack[InspectOptions]) -> None:
    """Show a model's size and blocks, and look inside it."""
    from vitedge.report.terminal import print_inspection

    found = vitedge.inspect_model(model, **options)
    if as_json:
        print_json(found)
    else:
        print_inspection(found, Path(options["out"]) if options["out"] else None)
