"""What a model says of an image, a frame or a whole clip."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from typing import Any, Sequence

import numpy as np

from ..errors import VitedgeError, printable

ANSWERS_KEPT = 5


@dataclass(frozen=True)
class Prediction:
    """The likeliest class of one image. `score` is its softmax probability.

    `path` is empty for a camera's frame. `passed` is None unless the bundle has a pass/reject
    threshold.
    """

    path: str
    index: int
    label: str
    score: float
    passed: bool | None = None

    def as_line(self, as_json: bool) -> str:
        return json.dumps(asdict(self)) if as_json else "\t".join(self._cells())

    def _cells(self) -> list[str]:
        decision = {None: [], True: ["pass"], False: ["reject"]}[self.passed]
        return [printable(self.path), printable(self.label), f"{self.score:.4f}", *decision]


@dataclass(frozen=True)
class FramePrediction(Prediction):
    """Of a clip's `frame`, counted from 0, and `seconds` after the first."""

    frame: int = 0
    seconds: float | None = None

    def _cells(self) -> list[str]:
        path, *rest = super()._cells()
        return [f"{path}#{self.frame}", *rest]


@dataclass(frozen=True)
class ClipPrediction(Prediction):
    """From the mean probabilities of so many `frames`. `fps` has their decoding in it."""

    frames: int = 0
    fps: float = 0

    def _cells(self) -> list[str]:
        return [*super()._cells(), f"{self.frames} frames, {self.fps:.1f} a second"]


def rank(logits: np.ndarray, name: str, count: int = 1) -> tuple[list[int], float]:
    """The likeliest classes, best first, and the probability of the best."""
    if not np.isfinite(logits).all():
        raise VitedgeError(
            f"{name} gives logits that are not finite. Check its weights, or try --precision fp32."
        )
    best: list[int] = np.argsort(-logits, kind="stable")[:count].tolist()
    return best, 1 / float(np.exp(logits - logits[best[0]]).sum())


def prediction_from(path: str, record: dict[str, Any], labels: Sequence[str]) -> Prediction:
    """From one of the records of `classify_clip`."""
    index, rest = record["best"][0], {key: record[key] for key in record if key != "best"}
    kind = FramePrediction if "frame" in record else ClipPrediction
    return kind(path, index, labels[index], **rest)
