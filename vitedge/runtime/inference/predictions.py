"""What a model says of an image, a frame or a whole clip."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from typing import Any, Sequence

import numpy as np

from ..deployable import Deployable
from ..errors import VitedgeError, printable
from ..output_kinds import DEFAULT_THRESHOLD, EMBEDDING, MULTI_LABEL, class_logits, sigmoid
from .stages import Outputs

ANSWERS_KEPT = 5
# Of a model with more classes, scoring keeps only the likeliest, and not every logit.
MAX_CLASSES_KEPT = 100
# A prediction has these only for some models.
OPTIONAL_FIELDS = "labels", "scores", "embedding", "known", "novelty"


@dataclass(frozen=True)
class Prediction:
    """The likeliest class of one image, and in `score` its probability.

    `path` is empty for a camera's frame. `passed` is None unless the bundle has a pass/reject
    threshold. A multi-label model also gives the `labels` that reach their thresholds, likeliest
    first, and their `scores`. An embedding model gives only its `embedding`, with an `index` of -1.

    Under `--reject-unknown`, an image whose `novelty` is above 1 is not `known`, and never passes.
    """

    path: str
    index: int
    label: str
    score: float
    passed: bool | None = None
    # No arguments, so that those of the classes below keep their places.
    labels: list[str] | None = field(default=None, init=False, hash=False)
    scores: list[float] | None = field(default=None, init=False, hash=False)
    embedding: list[float] | None = field(default=None, init=False, hash=False, repr=False)
    known: bool | None = field(default=None, init=False)
    novelty: float | None = field(default=None, init=False)

    def as_line(self, as_json: bool) -> str:
        absent = [name for name in OPTIONAL_FIELDS if getattr(self, name) is None]
        absent += [] if self.embedding is None else ["index", "label", "score", "passed"]
        record = {name: value for name, value in asdict(self).items() if name not in absent}
        return json.dumps(record) if as_json else "\t".join(self._cells())

    def _cells(self) -> list[str]:
        unknown = ["unknown"] if self.known is False else []
        if self.embedding is not None:
            values = " ".join(f"{value:.6g}" for value in self.embedding)
            return [printable(self.path), values, *unknown]
        given = [(self.label, self.score)]
        given = given if self.labels is None else list(zip(self.labels, self.scores or []))
        cells = [cell for label, score in given for cell in (printable(label), f"{score:.4f}")]
        decision = {None: [], True: ["pass"], False: ["reject"]}[self.passed]
        return [printable(self.path), *cells, *decision, *unknown]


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
    _require_finite(logits, name)
    logits = class_logits(logits)
    best: list[int] = np.argsort(-logits, kind="stable")[:count].tolist()
    return best, 1 / float(np.exp(logits - logits[best[0]]).sum())


def decode(model: Deployable, outputs: Outputs) -> dict[str, Any]:
    """What one image's outputs say, as a record of JSON values."""
    record = _decode_logits(model, outputs.logits)
    record["passed"] = record["passed"] and not outputs.is_barred
    return with_novelty(record, outputs)


def with_novelty(record: dict[str, Any], outputs: Outputs) -> dict[str, Any]:
    if outputs.novelty is None:
        return record
    return {**record, "known": outputs.known, "novelty": outputs.novelty}


def _decode_logits(model: Deployable, outputs: np.ndarray) -> dict[str, Any]:
    _require_finite(outputs, model.name)
    if model.output_kind == EMBEDDING:
        return {"best": [-1], "score": 0.0, "passed": None, "embedding": outputs.tolist()}
    if model.output_kind != MULTI_LABEL:
        best, score = rank(outputs, model.name, ANSWERS_KEPT)
        return {"best": best, "score": score, "passed": model.gate and model.gate.passes(outputs)}
    chances, order = sigmoid(outputs), np.argsort(-outputs, kind="stable")
    given = order[(chances >= np.array(model.thresholds or DEFAULT_THRESHOLD))[order]]
    found = {"best": order[:ANSWERS_KEPT].tolist(), "score": float(chances[order[0]])}
    return {**found, "passed": None, "labels": given.tolist(), "scores": chances[given].tolist()}


def _require_finite(outputs: np.ndarray, name: str) -> None:
    if not np.isfinite(outputs).all():
        raise VitedgeError(
            f"{name} gives logits that are not finite. Check its weights, or try --precision fp32."
        )


def prediction_from(path: str, record: dict[str, Any], labels: Sequence[str]) -> Prediction:
    """From a record of `decode`, or of `classify_clip`."""
    rest = dict(record)
    index = rest.pop("best")[0]
    others = {name: rest.pop(name) for name in OPTIONAL_FIELDS if name in rest}
    if "labels" in others:
        others["labels"] = [labels[each] for each in others["labels"]]
    kind = (
        FramePrediction if "frame" in rest else ClipPrediction if "frames" in rest else Prediction
    )
    prediction: Prediction = kind(path, index, labels[index] if labels else "", **rest)
    vars(prediction).update(others)
    return prediction
