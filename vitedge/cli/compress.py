"""`vitedge compress`."""

from typing import Unpack

import vitedge
from vitedge.api.shared.options import CompressOptions
from vitedge.cli.arguments import Data, ModelName, Out, with_flags
from vitedge.cli.output import show_results


@with_flags
def compress(model: ModelName, data: Data, out: Out, **options: Unpack[CompressOptions]) -> None:
    """Compress a model, and measure it beside CNN baselines."""
    show_results(vitedge.compress(model, data, out, **options), out)
