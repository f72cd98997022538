"""A model's answers on the scoring images, and the schema of the figures made from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from pydantic import BaseModel

CONFIDENCE = 0.95
Interval = tuple[float, float]


@dataclass(frozen=True)
class Answers:
    """For each image: its five likeliest classes, best first, and the first one's probability.

    `passed` is all false if the model has no pass/reject threshold. `passed_on` marks the images
    that a cascade's last stage answered.
    """

    best: np.ndarray
    scores: np.ndarray
    passed: np.ndarray
    passed_on: np.ndarray

    @classmethod
    def from_rows(cls, rows: Sequence[Sequence[Any]]) -> Self:
        best, scores, passed, passed_on = zip(*rows, strict=True)
        return cls(np.array(best), np.array(scores), np.array(passed, bool), np.array(passed_on))

    @property
    def predicted(self) -> np.ndarray:
        return self.best[:, 0]


class Accuracy(BaseModel):
    """Percentages. Intervals hold 95%."""

    top1: float
    top1_ci: Interval
    top5: float
    images: int


class ClassFigures(BaseModel):
    """Percentages. `confusion` is the class's row of the confusion matrix, without its zeros.

    `lost` and `gained` count its right answers against the reference's.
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


class Rate(BaseModel):
    """Shares of 1. The true rate is below `upper_bound` with 95% confidence."""

    count: int
    total: int
    rate: float | None
    upper_bound: float


class GateFigures(BaseModel):
    """`escapes` are defects that passed, and `false_rejects` good parts that did not."""

    ok_class: str
    threshold: float
    max_escape: float
    escapes: Rate
    false_rejects: Rate


class Metrics(Accuracy):
    calibration_error: float | None = None
    gate: GateFigures | None = None
    classes: list[ClassFigures] = []
