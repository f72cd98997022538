"""`vitedge export`."""

from typing import Unpack

import vitedge
from vitedge.api.shared.options import ExportOptions
from vitedge.cli.arguments import ModelName, Out, with_flags
from vitedge.cli.output import show_results


@with_flags
def export(model: ModelName, out: Out, **options: Unpack[ExportOptions]) -> None:
    """Write a model as a bundle, without measuring it."""
    show_results(vitedge.export_model(model, out, **options), out)
