"""All that a search is given, and what it can afford."""

from dataclasses import dataclass
from pathlib import Path

from vitedge.calibrate.images import Calibration
from vitedge.pipeline.build import Pipeline
from vitedge.pipeline.recipe import Recipe
from vitedge.recipe_search.start import StartingPoint
from vitedge.recipe_search.time_budget import BUILD_COST, ImageCounts, SecondsPerImage, TimeBudget
from vitedge.support.constraints import Constraints
from vitedge.targets.harness import Harness

NAME = "search"
# A candidate takes about this share of the original's time.
CANDIDATE_SHARE = 0.6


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
