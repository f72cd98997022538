"""Sharing a time budget among the stages of a search, as the number of images that each gets."""

import time
from dataclasses import dataclass, field

from vitedge.passes.student import MAX_UNLABELLED

# Costs are in passes of the whole model over one image, in float32 or as a trial runs it.
RANKING_COST = 4.6
TRIAL_COST = 0.45
JUDGING_COST = 3.5
BUILD_COST = 5.0
# The shares of the time.
RANKING, SENSITIVITY, JUDGING, BUILD, PSEUDO_LABELS = 0.08, 0.10, 0.40, 0.10, 0.15


@dataclass
class TimeBudget:
    """Set aside for what follows the search: `kept` seconds, and `each` for each of `scoring`."""

    seconds: float
    kept: float = 0
    scoring: int = 0
    each: float = 0
    started: float = field(default_factory=time.monotonic)

    @property
    def spent(self) -> float:
        return time.monotonic() - self.started

    @property
    def left(self) -> float:
        return self.seconds - self.kept - self.scoring * self.each - self.spent


def affordable(seconds: float, each: float, least: int, most: int) -> int:
    return min(max(int(seconds / each), least), most)


@dataclass(frozen=True)
class SecondsPerImage:
    """Through the whole model."""

    in_float: float
    in_trial: float


@dataclass(frozen=True)
class ImageCounts:
    ranking: int
    sensitivity: int
    judging: int
    calibration: int
    unlabelled: int


def image_counts(seconds: float, speed: SecondsPerImage, changes: int) -> ImageCounts:
    """Each of so many `changes` to the model is tried alone."""
    trials = max(changes, 1) * TRIAL_COST * speed.in_trial
    return ImageCounts(
        ranking=affordable(RANKING * seconds, RANKING_COST * speed.in_float, 16, 192),
        sensitivity=affordable(SENSITIVITY * seconds, trials, 4, 96),
        judging=affordable(JUDGING * seconds, JUDGING_COST * speed.in_trial, 48, 3000),
        calibration=affordable(BUILD * seconds, BUILD_COST * speed.in_float, 32, 96),
        unlabelled=affordable(PSEUDO_LABELS * seconds, speed.in_float, 0, MAX_UNLABELLED),
    )
