"""Where a search starts: the model to vary, the images that fit it, and what judges it."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace

from vitedge.calibrate.images import Calibration, CalibrationImages, classes_in_turn
from vitedge.data.folders import ImageFile
from vitedge.data.roles import draw, inseparable
from vitedge.errors import InputError
from vitedge.models.model import Model
from vitedge.passes import PASSES, Pass
from vitedge.passes.ladder import climb
from vitedge.passes.reduce_tokens import ReduceTokens
from vitedge.passes.shrink import Shrink
from vitedge.pipeline import apply_recipe, context_for
from vitedge.recipe import Recipe
from vitedge.searching.effort import Effort
from vitedge.searching.judges import ByAnswers, ByLabels, Estimator
from vitedge.searching.memory import remembered
from vitedge.targets.bench import Bench
from vitedge.training.task import Task

LEAST_IMAGES_PER_CLASS = 10
MOST_FITTING_IMAGES = 4000


@dataclass(frozen=True)
class Start:
    """`steps` made `model` from the original. Passes may read the first `fitting` images drawn."""

    model: Model
    steps: list[Pass]
    estimator: Estimator
    fitting: int


def can_refit(model: Model, task: Task) -> bool:
    """Whether the labelled images are enough to give each candidate a head of its own."""
    if min(len(task.labelled), Shrink().images) < LEAST_IMAGES_PER_CLASS * len(model.card.labels):
        return False
    try:
        Shrink().check_task(model, task)
    except InputError:
        return False
    return True


def without_labels(model: Model, pool: Sequence[ImageFile], effort: Effort, bench: Bench) -> Start:
    """Those that judge come last in the draw, and none is a near copy of one that may fit."""
    order = CalibrationImages(pool, Calibration()).order
    fitting = min(max(len(order) - effort.judging, -(-len(order) // 2)), MOST_FITTING_IMAGES)
    near = order[: fitting + 2 * effort.judging]
    fitted = set(near[:fitting])
    apart = {image for some in inseparable(near) if fitted.isdisjoint(some) for image in some}
    judging = [image for image in near if image in apart][: effort.judging]
    if not judging:
        raise InputError(
            f"A search needs images that only judge its candidates, and the {len(order)} that do "
            "not score leave none. Give more different images with --calibration."
        )
    return Start(model, [], ByAnswers(model, judging, bench), fitting)


def with_labels(
    model: Model, pool: Sequence[ImageFile], task: Task, effort: Effort, bench: Bench, key: object
) -> Start:
    """A new head lets far more go, so the least resolution and depth are found first."""
    count = max(2 * effort.judging, LEAST_IMAGES_PER_CLASS * len(model.card.labels))
    judging = replace(task, labelled=classes_in_turn(draw(task.labelled, None))[:count])
    judge, recipe = Shrink().judge(model, judging), Recipe("start")

    def find() -> list[dict[str, dict[str, object]]]:
        steps = climb(model, judge, context_for(model, recipe, pool, bench.target, judging))
        return [step.record() for step in steps if not isinstance(step, ReduceTokens)]

    inputs = key, count, task.demands
    records = remembered("start", inputs, list[dict[str, dict[str, object]]], find)
    passes = (PASSES[name].model_validate(each[name]) for each in records for name in each)
    recipe = replace(recipe, passes=tuple(passes))
    start, resolved = apply_recipe(copy.deepcopy(model), recipe, pool, bench.target, task)
    return Start(start, list(resolved.passes), ByLabels(judge), len(pool))
