"""What a model's outputs say: of an image, a frame or a whole clip.

This is the half of each task that a device needs. A manifest names its `decoder`.
"""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Dict

import numpy as np

from .blank import BlankTest
from .errors import VitedgeError, printable
from .inputs.preprocessing import Geometry, Preprocessing
from .inputs.tiles import Tiles
from .manifest import MAP_NAME, NOVELTY_NAME
from .maps import AnomalyMap, ClassMap, Map, MapFolder

# Of one image: each of the graph's outputs by its name, and then what was noted as it ran.
Outputs = Dict[str, Any]
# Noted of a frame that must not pass whatever its outputs are, and of one that took the long way.
BARRED, PASSED_ON = "barred", "passed_on"
# Noted of every image: its width and height.
IMAGE_SIZE = "image_size"
# A model's graph gives its novelty in units of its own threshold.
MAX_KNOWN_NOVELTY = 1.0
DEFAULT_THRESHOLD = 0.5
MAX_FALSE_REJECTS = 0.05
# A prediction has these only for some models.
OPTIONAL_FIELDS = (
    *("labels", "scores", "embedding", "known", "novelty"),
    *("anomaly", "regions", "areas"),
)


@dataclass(frozen=True)
class Prediction:
    """The likeliest class of one image, and in `score` its probability.

    `path` is empty for a camera's frame. `passed` is None unless the bundle has a pass/reject
    threshold. A multi-label model also gives the `labels` that reach their thresholds, likeliest
    first, and their `scores`. An embedding model gives only its `embedding`, with an `index` of -1.

    Under `--reject-unknown`, an image whose `novelty` is above 1 is not `known`, and never passes.

    An anomaly model gives its `anomaly` in place of a class, and a `map`. If it rejects the part,
    each of the `regions` has a `box` and a `score`, worst first.

    A segmenter's `map` has each pixel's class. `areas` are the shares of the image that its classes
    cover, largest first.
    """

    path: str
    index: int
    label: str
    score: float
    passed: bool | None = None
    labels: list[str] | None = field(default=None, hash=False)
    scores: list[float] | None = field(default=None, hash=False)
    embedding: list[float] | None = field(default=None, hash=False, repr=False)
    known: bool | None = None
    novelty: float | None = None
    anomaly: float | None = None
    regions: list[dict[str, Any]] | None = field(default=None, hash=False)
    areas: dict[str, float] | None = field(default=None, hash=False)
    _map: Map | str | None = field(default=None, compare=False, repr=False)

    @cached_property
    def map(self) -> np.ndarray | str | None:
        """A byte for each pixel or, once it is saved, the path of its file."""
        return self._map if self._map is None or isinstance(self._map, str) else self._map.levels()

    def with_map_saved(self, folder: MapFolder | None) -> Prediction:
        if not folder or self._map is None or isinstance(self._map, str):
            return self
        return replace(self, _map=folder.save(self._map.picture(), self._stem()))

    def as_line(self, as_json: bool) -> str:
        absent = [name for name in OPTIONAL_FIELDS if getattr(self, name) is None]
        absent += ["_map", *(["index", "label", "score"] if self.index < 0 else [])]
        absent += [] if self.embedding is None and self.areas is None else ["passed"]
        record = {x: getattr(self, x) for x in self.__dataclass_fields__ if x not in absent}
        record.update({"map": self._map} if isinstance(self._map, str) else {})
        return json.dumps(record) if as_json else "\t".join(self._cells())

    def _stem(self) -> str:
        return Path(self.path).stem

    def _cells(self) -> list[str]:
        unknown = ["unknown"] if self.known is False else []
        if self.embedding is not None:
            values = " ".join(f"{value:.6g}" for value in self.embedding)
            return [printable(self.path), values, *unknown]
        given = [(self.label, self.score)]
        given = given if self.labels is None else list(zip(self.labels, self.scores or []))
        given = given if self.anomaly is None else [("anomaly", self.anomaly)]
        given = given if self.areas is None else list(self.areas.items())
        cells = [cell for label, score in given for cell in (printable(label), f"{score:.4f}")]
        decision = {None: [], True: ["pass"], False: ["reject"]}[self.passed]
        saved = [printable(self._map)] if isinstance(self._map, str) else []
        return [printable(self.path), *cells, *decision, *unknown, *saved]


@dataclass(frozen=True)
class FramePrediction(Prediction):
    """Of a clip's `frame`, counted from 0, and `seconds` after the first."""

    frame: int = 0
    seconds: float | None = None

    def _stem(self) -> str:
        return f"{super()._stem()}.{self.frame}"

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


@dataclass(frozen=True)
class Gate:
    """The pass/reject decision on a production line, where `ok_class`, output `index`, is good.

    A part passes if its decoder's `goodness` is above `threshold`, and its frame is not `blank`.
    The threshold was set to pass at most the share `max_escape` of the defects, if that is given,
    and to reject at most `max_false_rejects` of the good parts.
    """

    ok_class: str
    index: int
    max_escape: float | None
    threshold: float
    max_false_rejects: float = MAX_FALSE_REJECTS
    blank: BlankTest = field(default_factory=BlankTest)

    @classmethod
    def from_dict(cls, record: dict[str, Any]) -> Gate:
        return cls(**{**record, "blank": BlankTest(**record.get("blank", {}))})


class Decoder(ABC):
    """It reads the first of the outputs that a manifest lists. `name` is the model's.

    The frames of a clip are pooled by a `mean` of their `term`s, which `add` sums.
    """

    add: np.ufunc = np.add
    gives_map = False
    # If so, `pixels_of` is timed with the network.
    has_work = False

    def __init__(self, name: str, manifest: dict[str, Any]) -> None:
        self.name, self.output, self.labels = name, manifest["outputs"][0], manifest["labels"]
        self.gate = Gate.from_dict(manifest["gate"]) if manifest.get("gate") else None
        self.thresholds = np.array(manifest.get("thresholds") or DEFAULT_THRESHOLD)

    @abstractmethod
    def read(self, values: np.ndarray) -> dict[str, Any]:
        """The fields of a `Prediction` that follow from them."""

    def goodness(self, values: np.ndarray, gate: Gate) -> tuple[float, bool]:
        """The score that a gate thresholds, and whether any threshold could pass the part."""
        raise VitedgeError(f"{self.name} has a threshold that its outputs cannot be held to.")

    def map_of(self, outputs: Outputs) -> Map | None:
        """A whole clip has none."""
        return None

    def of_map(self, found: Map, passed: bool | None) -> dict[str, Any]:
        """The fields that follow from that."""
        return {}

    def stitched(self, tiles: Tiles, found: dict[str, np.ndarray]) -> Outputs:
        """Those of a frame, from those of its tiles."""
        raise VitedgeError(f"{self.name} gives no map, so it cannot run on tiles.")

    def pixels_of(self, outputs: Outputs) -> np.ndarray:
        """Its map of one image, at that image's size."""
        found = self.map_of(outputs)
        assert found
        return found.levels()

    def novelty(self, outputs: Outputs) -> float:
        """What `drift` watches. Above 1, the image is unknown."""
        return float(outputs[NOVELTY_NAME])

    def term(self, values: np.ndarray) -> np.ndarray:
        return values

    def mean(self, summed: np.ndarray, count: int) -> np.ndarray:
        return np.asarray(summed / count)

    def values(self, outputs: Outputs) -> np.ndarray:
        values: np.ndarray = outputs[self.output]
        if not np.isfinite(values).all():
            raise VitedgeError(
                f"{self.name} gives logits that are not finite. Check its weights, or try "
                "--precision fp32."
            )
        return values

    def judge(self, outputs: Outputs) -> tuple[bool | None, float, bool]:
        """Whether the part passes, its goodness, and whether only the threshold could stop it."""
        if not self.gate:
            return None, 0.0, False
        goodness, may_pass = self.goodness(outputs[self.output], self.gate)
        may_pass = may_pass and is_known(outputs) and not outputs.get(BARRED)
        return may_pass and goodness > self.gate.threshold, goodness, may_pass

    def predict(self, path: str, outputs: Outputs) -> Prediction:
        fields = self.read(self.values(outputs))
        if NOVELTY_NAME in outputs:
            fields.update(known=is_known(outputs), novelty=outputs[NOVELTY_NAME])
        passed = self.judge(outputs)[0]
        if found := self.map_of(outputs):
            fields.update(self.of_map(found, passed), _map=found)
        kind = FramePrediction if "frame" in outputs else Prediction
        kind = ClipPrediction if "frames" in outputs else kind
        fields.update(
            {x: outputs[x] for x in ("frame", "seconds", "frames", "fps") if x in outputs}
        )
        return kind(path, passed=passed, **fields)


class OneClass(Decoder):
    """By a softmax. Sums of probabilities are kept as logarithms, which then serve as logits."""

    add = np.logaddexp

    def read(self, values: np.ndarray) -> dict[str, Any]:
        [index], score = rank(values)
        return {"index": index, "label": self.labels[index], "score": score}

    def goodness(self, values: np.ndarray, gate: Gate) -> tuple[float, bool]:
        is_likeliest = bool(class_logits(values).argmax() == gate.index)
        return float(log_odds(values, gate.index)), is_likeliest

    def term(self, values: np.ndarray) -> np.ndarray:
        logits = class_logits(values)
        return np.asarray(logits - np.logaddexp.reduce(logits))

    def mean(self, summed: np.ndarray, count: int) -> np.ndarray:
        return summed


class Labels(Decoder):
    """Each by a sigmoid, and a threshold of its own."""

    def read(self, values: np.ndarray) -> dict[str, Any]:
        chances, order = sigmoid(values), np.argsort(-values, kind="stable")
        index, given = int(order[0]), order[(chances >= self.thresholds)[order]]
        likeliest = {"index": index, "label": self.labels[index], "score": float(chances[index])}
        labels = [self.labels[each] for each in given]
        return {**likeliest, "labels": labels, "scores": chances[given].tolist()}


class Vector(Decoder):
    def read(self, values: np.ndarray) -> dict[str, Any]:
        return {"index": -1, "label": "", "score": 0.0, "embedding": values.tolist()}


class Dense(Decoder):
    gives_map = True

    def __init__(self, name: str, manifest: dict[str, Any]) -> None:
        super().__init__(name, manifest)
        self._framing = Preprocessing.from_dict(manifest["preprocessing"])

    def map_of(self, outputs: Outputs) -> Map | None:
        if IMAGE_SIZE not in outputs:
            return None
        width, height = outputs[IMAGE_SIZE]
        return self._laid_on(self._framing.geometry((width, height)), outputs)

    @abstractmethod
    def _laid_on(self, geometry: Geometry, outputs: Outputs) -> Map: ...


class Segments(Dense):
    """Logits for each cell of a grid. Enlarging them, and their argmax, count as its work."""

    has_work = True

    def read(self, values: np.ndarray) -> dict[str, Any]:
        return {"index": -1, "label": "", "score": 0.0, "areas": self._areas(values.argmax(0))}

    def of_map(self, found: Map, passed: bool | None) -> dict[str, Any]:
        return {"areas": self._areas(found.levels())}

    def stitched(self, tiles: Tiles, found: dict[str, np.ndarray]) -> Outputs:
        return {self.output: tiles.blended([*found[self.output]])}

    def _laid_on(self, geometry: Geometry, outputs: Outputs) -> ClassMap:
        return ClassMap(outputs[self.output], geometry)

    def _areas(self, classes: np.ndarray) -> dict[str, float]:
        shares = np.bincount(classes.ravel())[: len(self.labels)] / classes.size
        order = np.argsort(-shares, kind="stable").tolist()
        return {self.labels[at]: float(shares[at]) for at in order if shares[at]}


class Anomaly(Dense):
    """A score and a map. A part's goodness is minus its score."""

    def __init__(self, name: str, manifest: dict[str, Any]) -> None:
        super().__init__(name, manifest)
        self._threshold = -self.gate.threshold if self.gate else 1.0

    def read(self, values: np.ndarray) -> dict[str, Any]:
        return {"index": -1, "label": "", "score": 0.0, "anomaly": float(values[0])}

    def goodness(self, values: np.ndarray, gate: Gate) -> tuple[float, bool]:
        return -float(values[0]), True

    def of_map(self, found: Map, passed: bool | None) -> dict[str, Any]:
        assert isinstance(found, AnomalyMap)
        return {"regions": [] if passed else found.regions()}

    def stitched(self, tiles: Tiles, found: dict[str, np.ndarray]) -> Outputs:
        """A frame scores as its worst tile does."""
        whole = tiles.stitched([*found[MAP_NAME]])
        return {self.output: found[self.output].max(0), MAP_NAME: whole}

    def _laid_on(self, geometry: Geometry, outputs: Outputs) -> AnomalyMap:
        return AnomalyMap(outputs[MAP_NAME][0], geometry, self._threshold)

    def novelty(self, outputs: Outputs) -> float:
        return float(self.values(outputs)[0]) / self._threshold


DECODERS: dict[str, type[Decoder]] = {
    "one class": OneClass,
    "labels": Labels,
    "vector": Vector,
    "anomaly": Anomaly,
    "segments": Segments,
}


def is_known(outputs: Outputs) -> bool:
    return bool(outputs.get(NOVELTY_NAME, 0) <= MAX_KNOWN_NOVELTY)


def rank(logits: np.ndarray, count: int = 1) -> tuple[list[int], float]:
    """The likeliest classes, best first, and the probability of the best."""
    logits = class_logits(logits)
    best: list[int] = np.argsort(-logits, kind="stable")[:count].tolist()
    return best, 1 / float(np.exp(logits - logits[best[0]]).sum())


def confidence(logits: np.ndarray) -> np.ndarray:
    """The gap between the two highest probabilities, from 0 to 1."""
    logits = class_logits(logits)
    exponents = np.exp(logits - logits.max(-1, keepdims=True))
    second = np.partition(exponents, -2, axis=-1)[..., -2]
    gap: np.ndarray = (1 - second) / exponents.sum(-1)
    return gap


def log_odds(logits: np.ndarray, index: int) -> np.ndarray:
    """The log-odds of one class against the rest. Unlike a probability, they do not saturate."""
    logits = class_logits(logits)
    others = np.logaddexp.reduce(np.delete(logits, index, axis=-1), axis=-1)
    odds: np.ndarray = logits[..., index] - others
    return odds


def class_logits(logits: np.ndarray) -> np.ndarray:
    """One for each class. A lone logit becomes two, whose softmax is its sigmoid."""
    return np.concatenate([-logits / 2, logits / 2], -1) if logits.shape[-1] == 1 else logits


def sigmoid(logits: np.ndarray) -> np.ndarray:
    chances: np.ndarray = np.exp(-np.logaddexp(0, -logits))
    return chances
