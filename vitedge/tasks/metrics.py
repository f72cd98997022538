"""The figures that a budget can be in points of, and their intervals."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from scipy.stats import rankdata

from vitedge.tasks.figures import (
    CONFIDENCE,
    TOP1,
    Interval,
    Outcomes,
    drop_interval,
    effective_images,
    paired_drop,
    wilson_interval,
)

RESAMPLES = 400
# Past this many values in all, a bootstrap takes fewer resamples.
RESAMPLED_VALUES, MIN_RESAMPLES = 50_000_000, 100


@dataclass(frozen=True)
class Metric:
    """`share` runs up to 1, and more is better. `fingerprint` tells users' functions apart.

    If it `counts_right`, it is the share of right answers. If it `weighs_classes`, each class
    counts the same, however few images it has. An error that no image happened to show could cost
    the share `unseen` of an image.
    """

    name: str
    title: str
    share: Callable[[Outcomes], float]
    counts_right: bool = False
    weighs_classes: bool = False
    needs_labels: bool = True
    fingerprint: object = None
    unseen: float = 1

    def key(self) -> list[object]:
        return [self.name, self.fingerprint]

    def can_score(self, outcomes: Outcomes) -> bool:
        return outcomes.is_labelled if self.needs_labels else outcomes.cosines is not None

    def points(self, outcomes: Outcomes) -> float:
        return 100 * self.share(outcomes)

    def interval(self, outcomes: Outcomes) -> Interval:
        if self.counts_right:
            return wilson_interval(outcomes.right, outcomes.groups)
        drawn = [self.points(outcomes[rows]) for rows in _resamples(outcomes)]
        low, high = self.around(self.points(outcomes), drawn, self.effective_images(outcomes))
        return low, min(high, 100)

    def drop(self, reference: Outcomes, outcomes: Outcomes) -> tuple[float, Interval]:
        """Points lost on the same images. Unless it `counts_right`, by a paired bootstrap."""
        if self.counts_right:
            return paired_drop(reference.right, outcomes.right, outcomes.groups)
        drop = self.points(reference) - self.points(outcomes)
        drawn = [
            self.points(reference[at]) - self.points(outcomes[at]) for at in _resamples(outcomes)
        ]
        return drop, self.around(drop, drawn, self.effective_images(outcomes))

    def around(self, value: float, drawn: list[float] | np.ndarray, images: float) -> Interval:
        """A bootstrap sees no error that did not occur, so room for one each way is added."""
        tail = (1 - CONFIDENCE) / 2
        low, middle, high = np.nanquantile(drawn, [tail, 0.5, 1 - tail]).tolist()
        unseen = drop_interval(0, 0, 1, images)[1] * self.unseen
        return value - math.hypot(middle - low, unseen), value + math.hypot(high - middle, unseen)

    def effective_images(self, outcomes: Outcomes) -> float:
        """Kish's effective sample size, which a rare class lowers if it counts as much as any."""
        whole = effective_images(outcomes.groups, np.ones(len(outcomes), bool))
        if not self.weighs_classes:
            return whole
        truth = outcomes.truth
        ticks = truth.T if truth.ndim == 2 else [truth == each for each in np.unique(truth)]
        counts = np.array([effective_images(outcomes.groups, x) for x in ticks if x.any()])
        return min(len(counts) ** 2 / float((1 / counts).sum() or 1), whole)


def _resamples(outcomes: Outcomes) -> Iterator[np.ndarray]:
    return (np.arange(len(outcomes)).repeat(times) for times in resampled_weights(outcomes))


def resampled_weights(outcomes: Outcomes) -> Iterator[np.ndarray]:
    """How often each image is drawn, in a bootstrap of whole groups."""
    count = min(max(RESAMPLED_VALUES // outcomes.truth.size, MIN_RESAMPLES), RESAMPLES)
    random = np.random.default_rng(0)
    own = np.arange(len(outcomes)) if outcomes.groups is None else outcomes.groups
    names, groups = np.unique(own, return_inverse=True)
    for _ in range(count):
        times = np.bincount(random.integers(len(names), size=len(names)), minlength=len(names))
        yield times[groups]


def _counts(outcomes: Outcomes) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each class or label: how often it was rightly given, is true, and was given."""
    truth, predicted = outcomes.truth, outcomes.predicted
    if truth.ndim == 2:
        return (truth & predicted).sum(0), truth.sum(0), predicted.sum(0)
    size = max(truth.max(), predicted.max()) + 1
    sides = truth[truth == predicted], truth, predicted
    hits, true, said = (np.bincount(each, minlength=size) for each in sides)
    return hits, true, said


def _share_right(outcomes: Outcomes) -> float:
    return float(outcomes.right.mean())


def _mean_recall(outcomes: Outcomes) -> float:
    hits, true, _ = _counts(outcomes)
    return _mean(hits[true > 0] / true[true > 0])


def _mean_f1(outcomes: Outcomes) -> float:
    """Over the classes that have images, so that two models are averaged over the same ones."""
    hits, true, said = _counts(outcomes)
    return _mean(2 * hits[true > 0] / (true + said)[true > 0])


def average_precisions(truth: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """For each label that has images. Tied scores share the precision of the last of them."""
    truth, scores = truth[:, truth.any(0)], scores[:, truth.any(0)]
    order = np.argsort(-scores, axis=0)
    truth, scores = (np.take_along_axis(each, order, 0) for each in (truth, scores))
    ranks = np.arange(len(truth))[:, None]
    ends = np.where(np.diff(scores, axis=0, append=-np.inf) != 0, ranks, len(truth))
    last_tied = np.minimum.accumulate(ends[::-1], axis=0)[::-1]
    precisions = np.take_along_axis(truth.cumsum(0) / (ranks + 1), last_tied, 0)
    return np.asarray((precisions * truth).sum(0) / truth.sum(0))


def _mean_average_precision(outcomes: Outcomes) -> float:
    return _mean(average_precisions(outcomes.truth, outcomes.scores))


def _auroc(outcomes: Outcomes) -> float:
    """The chance that a defect scores above a good part, by Mann and Whitney's U."""
    is_defect = outcomes.truth > 0
    defects, goods = int(is_defect.sum()), int((~is_defect).sum())
    above = float(rankdata(outcomes.scores)[is_defect].sum()) - defects * (defects + 1) / 2
    return above / (defects * goods) if defects and goods else math.nan


def ious(outcomes: Outcomes, weights: np.ndarray) -> np.ndarray:
    """For each class, over images of these `weights`. It is NaN if no pixel has or gets it."""
    right, true, said = (weights @ x for x in (outcomes.scores, outcomes.truth, outcomes.predicted))
    union = true + said - right
    return np.asarray(np.divide(right, union, out=np.full(union.shape, np.nan), where=union > 0))


def _mean_iou(outcomes: Outcomes) -> float:
    found = ious(outcomes, np.ones(len(outcomes)))
    return _mean(found[~np.isnan(found)])


def _mean_cosine(outcomes: Outcomes) -> float:
    assert outcomes.cosines is not None
    return _mean(outcomes.cosines)


def _mean(values: np.ndarray) -> float:
    return float(values.mean(dtype=np.float64)) if len(values) else 0.0


TOP_1 = Metric(TOP1, "top-1", _share_right, counts_right=True)
BALANCED = Metric("balanced-accuracy", "balanced accuracy", _mean_recall, weighs_classes=True)
MACRO_F1 = Metric("macro-f1", "macro F1", _mean_f1, weighs_classes=True)
MAP = Metric("map", "mAP", _mean_average_precision, weighs_classes=True)
RECALL_AT_1 = Metric("recall@1", "recall@1", _share_right, counts_right=True)
COSINE = Metric("cosine", "cosine", _mean_cosine, needs_labels=False, unseen=0)
# Where the test images have no labels, the original's answers stand in for them.
AGREEMENT = Metric("agreement", "agreement with the original", _share_right, counts_right=True)
AUROC = Metric("auroc", "AUROC", _auroc, weighs_classes=True)
# Where they have no defects, painted ones stand in for those.
SYNTHETIC_AUROC = Metric(
    "synthetic-auroc", "AUROC on synthetic defects", _auroc, weighs_classes=True
)
# Two segmenters differ on some of an image's pixels, and hardly ever on all.
MIOU = Metric("miou", "mIoU", _mean_iou, unseen=0.1)
STAND_INS = AGREEMENT, SYNTHETIC_AUROC
METRICS = {
    x.name: x
    for x in (TOP_1, BALANCED, MACRO_F1, MAP, RECALL_AT_1, COSINE, AUROC, MIOU, *STAND_INS)
}
OTHER_NAMES = {"accuracy": TOP_1, "f1": MACRO_F1, "f1macro": MACRO_F1, "recallat1": RECALL_AT_1}
OTHER_NAMES |= {"iou": MIOU, "meaniou": MIOU}


def metric_named(name: str) -> Metric | None:
    """In any case, and with any marks between its words."""
    known = OTHER_NAMES | {_plain(each): metric for each, metric in METRICS.items()}
    return known.get(_plain(name))


def title_of(name: str) -> str:
    """A user's own function goes by its name."""
    return METRICS[name].title if name in METRICS else name


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())
