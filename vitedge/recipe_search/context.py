"""What a search starts from: the model to vary, the images that fit and judge it, and its time."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vitedge.calibrate.images import Calibration, CalibrationImages, balanced_draw
from vitedge.data.folders import ImageFile
from vitedge.data.roles import inseparable
from vitedge.models.model import Model
from vitedge.passes import Pass
from vitedge.passes.reduce_tokens import ReduceTokens
from vitedge.passes.shrink import JUDGING_IMAGES
from vitedge.pipeline.build import Pipeline
from vitedge.pipeline.recipe import Recipe, from_record
from vitedge.recipe_search.accuracy.criterion import criterion_for
from vitedge.recipe_search.accuracy.estimator import AccuracyEstimator, TeacherEstimator
from vitedge.recipe_search.strategies.sweep import fit_latency_model, sweep_resolution_and_depth
from vitedge.recipe_search.time_budget import BUILD_COST, ImageCounts, SecondsPerImage, TimeBudget
from vitedge.support.cache import cached
from vitedge.support.constraints import Constraints
from vitedge.support.errors import InputError
from vitedge.targets.harness import Harness
from vitedge.training.linear_probe import require_labels
from vitedge.training.task import Task

MIN_IMAGES_PER_CLASS = 10
MAX_FITTING_IMAGES = 4000
NAME = "search"
# A candidate takes about this share of the original's time.
CANDIDATE_SHARE = 0.6


@dataclass(frozen=True)
class StartingPoint:
    """`steps` made `model` from the original. Passes may read the first `fitting` images drawn.

    `tokens` is a schedule that is known to be within the budget, if any is.
    """

    model: Model
    steps: list[Pass]
    estimator: AccuracyEstimator
    fitting: int
    tokens: Sequence[int] = ()


def can_refit(model: Model, task: Task) -> bool:
    """Whether the labelled images are enough to give each candidate a head of its own."""
    if min(len(task.labelled), JUDGING_IMAGES) < MIN_IMAGES_PER_CLASS * len(model.card.labels):
        return False
    try:
        require_labels(balanced_draw(task.labelled, JUDGING_IMAGES), model.card, "A search")
    except InputError:
        return False
    return True


def without_labels(
    model: Model, pool: Sequence[ImageFile], counts: ImageCounts, harness: Harness
) -> StartingPoint:
    """Those that judge come last in the draw, and none is a near copy of one that may fit."""
    order = CalibrationImages(pool, Calibration()).order
    fitting = min(max(len(order) - counts.judging, -(-len(order) // 2)), MAX_FITTING_IMAGES)
    near = order[: fitting + 2 * counts.judging]
    fitted = set(near[:fitting])
    apart = {image for some in inseparable(near) if fitted.isdisjoint(some) for image in some}
    judging = [image for image in near if image in apart][: counts.judging]
    if not judging:
        raise InputError(
            f"A search needs images that only judge its candidates, and the {len(order)} that do "
            "not score leave none. Give more different images with --calibration."
        )
    return StartingPoint(model, [], TeacherEstimator(model, judging, harness), fitting)


def with_labels(
    model: Model, pipeline: Pipeline, counts: ImageCounts, harness: Harness, key: object
) -> StartingPoint:
    """A new head lets far more go, so the least resolution and depth are found first."""
    count = max(2 * counts.judging, MIN_IMAGES_PER_CLASS * len(model.card.labels))
    criterion = criterion_for(model, pipeline.task, min(count, JUDGING_IMAGES))

    def sweep() -> dict[str, Any]:
        context = pipeline.context(model, Recipe("start"))
        latency = fit_latency_model(model, harness)
        steps, *_ = sweep_resolution_and_depth(model, criterion, context, latency)
        return Recipe("start", tuple(steps)).record()

    inputs = key, count, pipeline.task.constraints, harness.conditions.key(), harness.target.key()
    swept = from_record(cached("start", inputs, dict[str, Any], sweep))
    # The search chooses the tokens again, together with the heads and units.
    schedules = [step for step in swept.passes if isinstance(step, ReduceTokens)]
    recipe = replace(swept, passes=tuple(step for step in swept.passes if step not in schedules))
    resolved = pipeline.apply(start := copy.deepcopy(model), recipe)
    tokens = schedules[0].counts(start.vit.structure) if schedules else []
    return StartingPoint(start, list(resolved.passes), criterion, len(pipeline.images), tokens)


@dataclass(frozen=True)
class SearchContext:
    """`key` stands for the original and for the images that do not score."""

    start: StartingPoint
    pipeline: Pipeline
    harness: Harness
    counts: ImageCounts
    speed: SecondsPerImage
    time_budget: TimeBudget
    scratch: Path
    key: object

    @property
    def constraints(self) -> Constraints:
        return self.pipeline.task.constraints

    def recipe(self, pruning_images: int) -> Recipe:
        """With no passes yet. Those that it gets cannot reach the images that judge."""
        images, most = self.counts.calibration, self.start.fitting
        drawn = Calibration(images=min(images, most), pruning_images=min(pruning_images, most))
        return Recipe(NAME, (), drawn)

    @property
    def seconds_to_judge(self) -> float:
        return CANDIDATE_SHARE * len(self.start.estimator.images) * self.speed.in_trial

    @property
    def seconds_to_build(self) -> float:
        return BUILD_COST * self.counts.calibration * self.speed.in_float + self.seconds_to_judge

    def has_time(self) -> bool:
        """To judge one more subnet, and still build one."""
        return self.time_budget.left > self.seconds_to_judge + self.seconds_to_build
