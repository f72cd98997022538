"""The strategy for a network that is no plain ViT: its input size, and whether it is in INT8.

There are so few candidates that each one which matters is built and timed.
"""

import math
from dataclasses import replace

from vitedge.passes import Pass
from vitedge.passes.quantize import Quantize
from vitedge.passes.resize import Resize
from vitedge.recipe_search.candidate_files import CandidateFiles
from vitedge.recipe_search.context import SearchContext
from vitedge.recipe_search.outcome import Forecast, Outcome, best_outcome, timed_outcome
from vitedge.recipe_search.strategies.sweep import input_sizes, sweep_sizes

# Quantizing takes minutes, so it is left out where even this gain would not be enough.
BEST_INT8_GAIN = 2.5


def search_sizes(search: SearchContext, to_beat_ms: float = math.inf) -> Outcome:
    """The fastest within `max_drop`, or the largest within `max_latency`, or else the closest."""
    start, constraints, built = search.start, search.constraints, list[Outcome]()
    sizes = input_sizes(start.model)[::-1]
    if constraints.max_drop is not None:
        sizes = list(sweep_sizes(start.model, start.estimator, constraints.max_drop))[-1:]
    files, limit = CandidateFiles(search), constraints.max_latency or to_beat_ms
    for size in sizes:
        resize = [Resize(size=size)] if size != start.model.card.preprocessing.size else []
        steps: list[Pass] = [*resize, *start.estimator.last_steps]
        built.append(in_float := timed_outcome(search, files, steps))
        is_final = in_float.file.meets_budget and constraints.max_latency is not None
        may_pay = in_float.milliseconds < BEST_INT8_GAIN * limit
        if may_pay and not is_final and "int8" in search.harness.target.precisions:
            built.append(timed_outcome(search, files, [*steps, Quantize()]))
        if any(each.file.meets_budget for each in built):
            break
    return replace(best_outcome(built, search.constraints, search.harness), front=_front(built))


def _front(built: list[Outcome]) -> list[Forecast]:
    front: list[Outcome] = []
    for each in sorted(built, key=lambda each: each.milliseconds):
        if not front or each.file.estimate.drop < front[-1].file.estimate.drop:
            front.append(each)
    return [each.forecast for each in reversed(front)]
