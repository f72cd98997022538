"""All that a search is given, and what it can afford."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from vitedge.calibrate.images import Calibration
from vitedge.data.folders import ImageFile
from vitedge.recipe import Recipe
from vitedge.searching.clock import Clock
from vitedge.searching.effort import BUILD_COST, Effort, Pace
from vitedge.searching.start import Start
from vitedge.targets.bench import Bench
from vitedge.training.task import Task

NAME = "search"
# A candidate takes about this share of the original's time.
CANDIDATE_SHARE = 0.6


@dataclass(frozen=True)
class Setting:
    """`key` stands for the original and for the images that do not score."""

    start: Start
    pool: Sequence[ImageFile]
    task: Task
    bench: Bench
    effort: Effort
    pace: Pace
    clock: Clock
    scratch: Path
    key: object

    def recipe(self, pruning_images: int) -> Recipe:
        """With no passes yet. Those that it gets cannot reach the images that judge."""
        images, most = self.effort.calibration, self.start.fitting
        drawn = Calibration(images=min(images, most), pruning_images=min(pruning_images, most))
        return Recipe(NAME, (), drawn)

    @property
    def seconds_to_judge(self) -> float:
        return CANDIDATE_SHARE * len(self.start.estimator.images) * self.pace.in_trial

    @property
    def seconds_to_build(self) -> float:
        return BUILD_COST * self.effort.calibration * self.pace.in_float + self.seconds_to_judge

    def has_time(self) -> bool:
        """To judge one more plan, and still build one."""
        return self.clock.left > self.seconds_to_judge + self.seconds_to_build
