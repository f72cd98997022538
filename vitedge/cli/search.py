"""`vitedge search`."""

from typing import Unpack

import vitedge
from vitedge.api.shared.options import SearchOptions
from vitedge.cli.arguments import Data, ModelName, Out, with_flags
from vitedge.cli.output import show_results


@with_flags
def search(model: ModelName, data: Data, out: Out, **options: Unpack[SearchOptions]) -> None:
    """Find the fastest model within --max-drop, or the most accurate within --max-latency."""
    show_results(vitedge.search(model, data, out, **options), out)
