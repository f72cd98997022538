"""The figures made from a model's tallies: their schema, and those of each class and of a gate."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from pydantic import BaseModel, Field
from scipy.special import betaincinv
from scipy.stats import norm

from vitedge.runtime.decoding import MAX_FALSE_REJECTS, MAX_KNOWN_NOVELTY, Gate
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
SCORE_BINS = 15
CURVE_POINTS = 200
FOUND_IOU = 5.0
NORMAL_QUANTILE = float(norm.ppf((1 + CONFIDENCE) / 2))


# Which part or lot each image shows. None if each shows its own.
Groups = np.ndarray | None


def unknown_among(tallies: Tallies) -> np.ndarray | None:
    return ~(tallies[NOVELTY_NAME] <= MAX_KNOWN_NOVELTY) if NOVELTY_NAME in tallies else None


@dataclass(frozen=True)
class Outcomes:
    """What metrics are computed from, with a row for each image.

    `truth` and `predicted` are classes or, with several labels, a tick for each. An embedding
    predicts the class of the image that is its nearest neighbour. `scores` are probabilities, or
    the embeddings themselves. `cosines` are to the original's embeddings. Images that show one part
    or lot have the same number in `groups`. `class_names` are those that they are filed under.

    A segmenter's three are areas by class, and it has the classes of a few pixels as `samples`.
    """

    truth: np.ndarray
    predicted: np.ndarray
    scores: np.ndarray
    neighbours: np.ndarray | None = None
    cosines: np.ndarray | None = None
    groups: np.ndarray | None = None
    class_names: np.ndarray | None = None
    samples: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.truth)

    def __getitem__(self, rows: np.ndarray) -> Self:
        columns: Any = (None if each is None else each[rows] for each in vars(self).values())
        return type(self)(*columns)

    @property
    def is_labelled(self) -> bool:
        return bool((self.truth != UNLABELLED).all())

    @property
    def has_answers(self) -> bool:
        """Whether a whole image can be called right or wrong."""
        return self.is_labelled and self.samples is None

    @property
    def right(self) -> np.ndarray:
        """With several labels, every one of them has to be."""
        return np.asarray(_all_of_a_row(self.predicted == self.truth) & self.has_answers)

    def agrees_with(self, other: "Outcomes") -> np.ndarray:
        """For each image, whether it does or, for a segmenter, on what share of the pixels."""
        if self.samples is not None:
            return np.asarray((self.samples == other.samples).mean(1))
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

    A segmenter's class has an `iou`, which its `drop` is of. So many `images` show it.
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
    iou: float | None = None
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
    max_escape: float | None
    escapes: Rate
    false_rejects: Rate
    max_false_rejects: float = MAX_FALSE_REJECTS
    curve: list[tuple[int, int]] = Field(default_factory=list, repr=False)


class AnomalyFigures(BaseModel):
    """So many `good` parts and `defects` score between each two of the `edges`.

    `pixel_ap` is a percentage, as is the `synthetic_recall` of painted defects of each size in
    pixels. Those were painted on the validation images.
    """

    edges: list[float] = Field(repr=False)
    good: list[int] = Field(repr=False)
    defects: list[int] = Field(repr=False)
    pixel_ap: float | None = None
    synthetic_recall: dict[int, float] = {}

    @property
    def smallest_found(self) -> int | None:
        """The size from which on most are found."""
        missed = max((x for x, recall in self.synthetic_recall.items() if recall < 50), default=0)
        return min((size for size in self.synthetic_recall if size > missed), default=None)


class Metrics(Scores):
    """`unknown` counts the images that were rejected as unknown. Their answers still count.

    `too_many_unknown` means significantly more than the test was set for.
    """

    images: int
    unknown: Rate | None = None
    too_many_unknown: bool = False
    calibration_error: float | None = None
    gate: GateFigures | None = None
    anomaly: AnomalyFigures | None = None
    classes: list[ClassFigures] = Field(default_factory=list, repr=False)


def effective_images(groups: Groups, among: np.ndarray) -> float:
    """How many independent images those that are ticked in `among` count as (Kish, 1965).

    The images of a group are taken to be right or wrong together, so even groups count once each.
    """
    if groups is None or not among.any():
        return float(among.sum())
    sizes = np.bincount(groups[among])
    return float(sizes.sum() ** 2 / np.square(sizes).sum())


def top_k(answers: np.ndarray, truth: np.ndarray, groups: Groups = None) -> dict[str, Any]:
    hits = answers == truth[:, None]
    top1, top5 = (100 * int(x.sum()) / len(truth) for x in (hits[:, 0], hits.any(axis=1)))
    return {"top1": top1, "top1_ci": wilson_interval(hits[:, 0], groups), "top5": top5}


def wilson_interval(happened: np.ndarray, groups: Groups = None) -> Interval:
    share, count = float(happened.mean()), effective_images(groups, np.ones(len(happened), bool))
    added = NORMAL_QUANTILE**2 / count
    centre = (share + added / 2) / (1 + added)
    margin = math.sqrt(added * share * (1 - share) + added**2 / 4) / (1 + added)
    return 100 * max(centre - margin, 0), 100 * min(centre + margin, 1)


def is_near_chance(percent: float, classes: int) -> bool:
    return percent <= min(2 * 100 / classes + 1, 100 / classes + 10)


def finds_one_class(classes: Sequence[ClassFigures]) -> bool:
    """Of a segmenter, where the masks show several."""
    ious = [each.iou for each in classes if each.iou is not None]
    return len(ious) > 1 and sum(iou >= FOUND_IOU for iou in ious) <= 1


def commonest_share(classes: Sequence[ClassFigures]) -> float:
    """The top-1 of always giving the commonest class."""
    return 100 * max(each.images for each in classes) / sum(each.images for each in classes)


def class_figures(
    predicted: np.ndarray,
    truth: np.ndarray,
    labels: Sequence[str],
    was_right: np.ndarray | None = None,
    groups: Groups = None,
) -> list[ClassFigures]:
    """For the classes that have images."""
    figures = []
    for index in np.unique(truth).tolist():
        own = label_figures(labels[index], truth == index, predicted == index, was_right, groups)
        own.confusion = dict(Counter(labels[each] for each in np.sort(predicted[truth == index])))
        figures.append(own)
    return figures


def label_figures(
    label: str,
    is_own: np.ndarray,
    is_said: np.ndarray,
    was_right: np.ndarray | None,
    groups: Groups,
) -> ClassFigures:
    """`was_right` is that of the reference model, if there is one to compare with."""
    right, images, times_said = (int(each.sum()) for each in (is_said[is_own], is_own, is_said))
    lost = None if was_right is None else was_right[is_own].astype(int) - is_said[is_own]
    effective = effective_images(groups, is_own)
    return ClassFigures(
        label=label,
        images=images,
        recall=100 * right / images,
        recall_ci=exact_interval(right * effective / images, effective),
        effective_images=effective,
        precision=100 * right / times_said if times_said else None,
        **({"drop": None} if lost is None else _class_drop(lost, effective)),
        confusion={},
    )


def _class_drop(changes: np.ndarray, effective: float) -> dict[str, Any]:
    lost, gained = int((changes > 0).sum()), int((changes < 0).sum())
    interval = drop_interval(lost, gained, len(changes), effective)
    drop = 100 * float(changes.mean())
    return {"drop": drop, "drop_ci": interval, "lost": lost, "gained": gained}


def calibration_error(tallies: Tallies, truth: np.ndarray) -> float:
    """The expected calibration error (Guo et al., 2017), in points."""
    bins = np.minimum(tallies["score"] * SCORE_BINS, SCORE_BINS - 1).astype(int)
    gaps = np.bincount(bins, tallies["score"] - (tallies["best"][:, 0] == truth))
    return 100 * float(np.abs(gaps).sum()) / len(truth)


def gate_figures(tallies: Tallies, truth: np.ndarray, gate: Gate, groups: Groups) -> GateFigures:
    is_good = truth == gate.index
    return GateFigures(
        ok_class=gate.ok_class,
        threshold=gate.threshold,
        max_escape=gate.max_escape,
        max_false_rejects=gate.max_false_rejects,
        escapes=rate_of(tallies["passed"], groups, ~is_good),
        false_rejects=rate_of(~tallies["passed"], groups, is_good),
        curve=_error_curve(tallies, is_good),
    )


def _error_curve(tallies: Tallies, is_good: np.ndarray) -> list[tuple[int, int]]:
    """For each number of escapes, the fewest false rejects."""
    goods, defects = (
        np.sort(tallies["goodness"][tallies["may_pass"] & x]) for x in (is_good, ~is_good)
    )
    bars = np.concatenate([[-np.inf], defects])
    escapes, passing = (len(x) - np.searchsorted(x, bars, "right") for x in (defects, goods))
    points = list(
        dict.fromkeys(zip(escapes.tolist(), (is_good.sum() - passing).tolist(), strict=True))
    )
    kept = np.linspace(0, len(points) - 1, min(len(points), CURVE_POINTS)).round().astype(int)
    return [points[at] for at in kept]


def follow_threshold(
    figures: ClassFigures, passed: np.ndarray, gate: Gate, labels: Sequence[str]
) -> None:
    """`passed` is that of the class's own images."""
    figures.passed, good = int(passed.sum()), labels[gate.index]
    counts = {good: figures.passed, REJECTED: figures.confusion.get(good, 0) - figures.passed}
    figures.confusion = {name: x for name, x in (figures.confusion | counts).items() if x > 0}


def rate_of(happened: np.ndarray, groups: Groups = None, among: np.ndarray | None = None) -> Rate:
    among = np.ones_like(happened) if among is None else among
    count, total = int(happened[among].sum()), int(among.sum())
    rate, effective = count / total if total else None, effective_images(groups, among)
    bound = rate_bound((rate or 0) * effective, effective)
    return Rate(count=count, total=total, rate=rate, upper_bound=bound, effective_images=effective)


def rate_bound(count: float, total: float) -> float:
    """Clopper and Pearson's, on one side."""
    return float(betaincinv(count + 1, total - count, CONFIDENCE)) if count < total else 1


def exact_interval(count: float, total: float) -> tuple[float, float]:
    """Clopper and Pearson's, which also holds for a class of a few images."""
    tail = (1 - CONFIDENCE) / 2
    low = betaincinv(count, total - count + 1, tail) if count else 0
    high = betaincinv(count + 1, total - count, 1 - tail) if count < total else 1
    return 100 * float(low), 100 * float(high)


def paired_drop(
    reference_right: np.ndarray, right: np.ndarray, groups: Groups = None
) -> tuple[float, Interval]:
    """Points lost on the same images."""
    lost, gained = int((reference_right & ~right).sum()), int((~reference_right & right).sum())
    effective = effective_images(groups, np.ones_like(right))
    return 100 * (lost - gained) / len(right), drop_interval(lost, gained, len(right), effective)


def drop_interval(lost: int, gained: int, images: int, effective: float) -> Interval:
    """Bonett and Price's interval for paired proportions.

    Only images that one model gets right and the other wrong count. One of each is added, so that
    two models that happen to agree on a small set do not look certainly equal.
    """
    p_lost, p_gained = ((x * effective / images + 1) / (effective + 2) for x in (lost, gained))
    centre = p_lost - p_gained
    margin = NORMAL_QUANTILE * math.sqrt((p_lost + p_gained - centre**2) / (effective + 2))
    return 100 * max(centre - margin, -1), 100 * min(centre + margin, 1)
