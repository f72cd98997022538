"""`vitedge finetune`."""

from typing import Unpack

import vitedge
from vitedge.api.shared.options import FinetuneOptions
from vitedge.cli.arguments import Data, ModelName, Out, with_flags
from vitedge.cli.output import show_results


@with_flags
def finetune(model: ModelName, data: Data, out: Out, **options: Unpack[FinetuneOptions]) -> None:
    """Teach a model your own classes."""
    show_results(vitedge.finetune(model, data, out, **options), out)
