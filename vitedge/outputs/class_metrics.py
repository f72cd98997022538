"""The metrics of a single label: top-1 and its drop, each class, scores, and pass or reject."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import betaincinv
from scipy.stats import binomtest, norm

from vitedge.outputs.figures import (
    CONFIDENCE,
    Answers,
    ClassFigures,
    GateFigures,
    Interval,
    Rate,
)
from vitedge.runtime.gate import Gate

SCORE_BINS = 15
NORMAL_QUANTILE = float(norm.ppf((1 + CONFIDENCE) / 2))


def top_k(answers: np.ndarray, truth: np.ndarray) -> dict[str, Any]:
    hits = answers == truth[:, None]
    right, count = int(hits[:, 0].sum()), len(truth)
    top5 = 100 * float(hits.any(axis=1).mean())
    return {"top1": 100 * right / count, "top1_ci": wilson_interval(right, count), "top5": top5}


def wilson_interval(count: int, total: int) -> Interval:
    low, high = binomtest(count, total).proportion_ci(CONFIDENCE, method="wilson")
    return 100 * low, 100 * high


def is_near_chance(percent: float, classes: int) -> bool:
    return percent <= min(2 * 100 / classes + 1, 100 / classes + 10)


def commonest_share(classes: Sequence[ClassFigures]) -> float:
    """The top-1 of always giving the commonest class."""
    return 100 * max(each.images for each in classes) / sum(each.images for each in classes)


def class_figures(
    predicted: np.ndarray,
    truth: np.ndarray,
    labels: Sequence[str],
    was_right: np.ndarray | None = None,
) -> list[ClassFigures]:
    """For the classes that have images."""
    figures = []
    for index in np.unique(truth).tolist():
        own = label_figures(labels[index], truth == index, predicted == index, was_right)
        own.confusion = dict(Counter(labels[each] for each in np.sort(predicted[truth == index])))
        figures.append(own)
    return figures


def label_figures(
    label: str, is_own: np.ndarray, is_said: np.ndarray, was_right: np.ndarray | None
) -> ClassFigures:
    """`was_right` is that of the reference model, if there is one to compare with."""
    right, images, times_said = (int(each.sum()) for each in (is_said[is_own], is_own, is_said))
    lost = None if was_right is None else was_right[is_own].astype(int) - is_said[is_own]
    return ClassFigures(
        label=label,
        images=images,
        recall=100 * right / images,
        recall_ci=_exact_interval(right, images),
        precision=100 * right / times_said if times_said else None,
        **({"drop": None} if lost is None else _class_drop(lost)),
        confusion={},
    )


def _class_drop(changes: np.ndarray) -> dict[str, Any]:
    lost, gained = int((changes > 0).sum()), int((changes < 0).sum())
    interval = drop_interval(lost, gained, len(changes))
    drop = 100 * float(changes.mean())
    return {"drop": drop, "drop_ci": interval, "lost": lost, "gained": gained}


def calibration_error(answers: Answers, truth: np.ndarray) -> float:
    """The expected calibration error (Guo et al., 2017), in points."""
    bins = np.minimum(answers.scores * SCORE_BINS, SCORE_BINS - 1).astype(int)
    gaps = np.bincount(bins, answers.scores - (answers.predicted == truth))
    return 100 * float(np.abs(gaps).sum()) / len(truth)


def gate_figures(answers: Answers, truth: np.ndarray, gate: Gate | None) -> GateFigures | None:
    if not gate:
        return None
    is_good = truth == gate.index
    return GateFigures(
        ok_class=gate.ok_class,
        threshold=gate.threshold,
        max_escape=gate.max_escape,
        escapes=rate_of(answers.passed[~is_good]),
        false_rejects=rate_of(~answers.passed[is_good]),
    )


def rate_of(happened: np.ndarray) -> Rate:
    count, total = int(happened.sum()), len(happened)
    rate = count / total if total else None
    return Rate(count=count, total=total, rate=rate, upper_bound=rate_bound(count, total))


def rate_bound(count: float, total: float) -> float:
    """Clopper and Pearson's, on one side."""
    return float(betaincinv(count + 1, total - count, CONFIDENCE)) if count < total else 1


def _exact_interval(count: int, total: int) -> tuple[float, float]:
    """Clopper and Pearson's, which also holds for a class of a few images."""
    tail = (1 - CONFIDENCE) / 2
    low = betaincinv(count, total - count + 1, tail) if count else 0
    high = betaincinv(count + 1, total - count, 1 - tail) if count < total else 1
    return 100 * float(low), 100 * float(high)


def paired_drop(reference_right: np.ndarray, right: np.ndarray) -> tuple[float, Interval]:
    """Points lost on the same images."""
    lost, gained = int((reference_right & ~right).sum()), int((~reference_right & right).sum())
    return 100 * (lost - gained) / len(right), drop_interval(lost, gained, len(right))


def drop_interval(lost: float, gained: float, count: float) -> Interval:
    """Bonett and Price's interval for paired proportions.

    Only images that one model gets right and the other wrong count. One of each is added, so that
    two models that happen to agree on a small set do not look certainly equal.
    """
    p_lost, p_gained = (lost + 1) / (count + 2), (gained + 1) / (count + 2)
    centre = p_lost - p_gained
    margin = NORMAL_QUANTILE * math.sqrt((p_lost + p_gained - centre**2) / (count + 2))
    return 100 * max(centre - margin, -1), 100 * min(centre + margin, 1)
