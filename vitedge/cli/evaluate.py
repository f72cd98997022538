"""`vitedge evaluate`."""

from typing import Unpack

import vitedge
from vitedge.api.shared.options import EvaluateOptions
from vitedge.cli.arguments import Data, Json, ModelName, with_flags
from vitedge.cli.output import print_json


@with_flags
def evaluate(
    model: ModelName, data: Data, as_json: Json = False, **options: Unpack[EvaluateOptions]
) -> None:
    """Measure a model's accuracy, on images or clips."""
    from vitedge.report.terminal import print_evaluation

    (print_json if as_json else print_evaluation)(vitedge.evaluate(model, data, **options))
