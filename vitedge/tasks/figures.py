"""A model's tallies on the scoring images, and the schema of the figures made from them."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from pydantic import BaseModel, Field

from vitedge.runtime.decoding import MAX_FALSE_REJECTS, MAX_KNOWN_NOVELTY
from vitedge.runtime.manifest import NOVELTY_NAME

CONFIDENCE = 0.95
TOP1 = "top1"
UNLABELLED = -1
REJECTED = "(rejected)"
Interval = tuple[float, float]


# A column for each thing that a task's `tally` gives, with a row for each image. Scoring adds
# whether the image `passed` a gate, its `goodness`, whether it `may_pass` at some threshold,
# whether it was `passed_on` to a later stage, and any `novelty`.
Tallies = dict[str, np.ndarray]


def unknown_among(tallies: Tallies) -> np.ndarray | None:
    return ~(tallies[NOVELTY_NAME] <= MAX_KNOWN_NOVELTY) if NOVELTY_NAME in tallies else None


@dataclass(frozen=True)
class Outcomes:
    """What metrics are computed from, with a row for each image.

    `truth` and `predicted` are classes or, with several labels, a tick for each. An embedding
    predicts the class of the image that is its nearest neighbour. `scores` are probabilities, or
    the embeddings themselves. `cosines` are to the original's embeddings. Images that show one part
    or lot have the same number in `groups`.
    """

    truth: np.ndarray
    predicted: np.ndarray
    scores: np.ndarray
    neighbours: np.ndarray | None = None
    cosines: np.ndarray | None = None
    groups: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.truth)

    def __getitem__(self, rows: np.ndarray) -> Self:
        columns: Any = (None if each is None else each[rows] for each in vars(self).values())
        return type(self)(*columns)

    @property
    def is_labelled(self) -> bool:
        return bool((self.truth != UNLABELLED).all())

    @property
    def right(self) -> np.ndarray:
        """With several labels, every one of them has to be."""
        return np.asarray(_all_of_a_row(self.predicted == self.truth) & self.is_labelled)

    def agrees_with(self, other: "Outcomes") -> np.ndarray:
        if self.neighbours is not None and not self.is_labelled:
            return _all_of_a_row(self.neighbours == other.neighbours)
        return _all_of_a_row(self.predicted == other.predicted)


def _all_of_a_row(ticks: np.ndarray) -> np.ndarray:
    return np.asarray(ticks.reshape(len(ticks), -1).all(1))


class Scores(BaseModel):
    """Percentages. Intervals hold 95%.

    `metric` names the one of `metrics` that a budget is in points of, and `metric_ci` is that one's
    interval. Only a model that gives each image one class has a `top1`. Intervals are those of
    `effective_images` independent ones, here and below.
    """

    top1: float | None = None
    top1_ci: Interval | None = None
    top5: float | None = None
    metric: str = TOP1
    metrics: dict[str, float] = {}
    metric_ci: Interval | None = None
    effective_images: float | None = None

    @property
    def accuracy(self) -> float | None:
        """By its `metric`."""
        return self.top1 if self.metric == TOP1 else self.metrics.get(self.metric)

    @property
    def accuracy_ci(self) -> Interval | None:
        return self.top1_ci if self.metric == TOP1 else self.metric_ci


class ClassFigures(BaseModel):
    """Percentages. `confusion` is the class's row of the confusion matrix, without its zeros.

    `lost` and `gained` count its right answers against the reference's. One of several labels has
    no `confusion`, but an `average_precision`, and an `f1` at its `threshold`, a share of 1.

    Where parts pass or fail, the good class's column has only the images that `passed`, and the
    others that were labelled good are under `REJECTED`. `unknown` counts images too.
    """

    label: str
    images: int
    recall: float
    recall_ci: Interval
    precision: float | None
    drop: float | None
    confusion: dict[str, int]
    drop_ci: Interval | None = None
    lost: int | None = None
    gained: int | None = None
    average_precision: float | None = None
    f1: float | None = None
    threshold: float | None = None
    passed: int | None = None
    unknown: int | None = None
    effective_images: float | None = None


class Rate(BaseModel):
    """Shares of 1. The true rate is below `upper_bound` with 95% confidence."""

    count: int
    total: int
    rate: float | None
    upper_bound: float
    effective_images: float | None = None


class GateFigures(BaseModel):
    """`escapes` are defects that passed, and `false_rejects` good parts that did not.

    `curve` has the counts of both at other thresholds, from the one that passes most.
    """

    ok_class: str
    threshold: float
    max_escape: float
    escapes: Rate
    false_rejects: Rate
    max_false_rejects: float = MAX_FALSE_REJECTS
    curve: list[tuple[int, int]] = Field(default_factory=list, repr=False)


class Metrics(Scores):
    """`unknown` counts the images that were rejected as unknown. Their answers still count.

    `too_many_unknown` means significantly more than the test was set for.
    """

    images: int
    unknown: Rate | None = None
    too_many_unknown: bool = False
    calibration_error: float | None = None
    gate: GateFigures | None = None
    classes: list[ClassFigures] = Field(default_factory=list, repr=False)
