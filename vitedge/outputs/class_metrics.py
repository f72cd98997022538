"""The metrics of a single label: top-1 and its drop, each class, scores, and pass or reject."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
from scipy.special import betaincinv
from scipy.stats import binomtest, norm

from vitedge.outputs.figures import (
    CONFIDENCE,
    Accuracy,
    Answers,
    ClassFigures,
    GateFigures,
    Interval,
    Rate,
)
from vitedge.runtime.gate import Gate

SCORE_BINS = 15


def accuracy(answers: np.ndarray, truth: Sequence[int]) -> Accuracy:
    hits = answers == np.asarray(truth)[:, None]
    right, count = int(hits[:, 0].sum()), len(truth)
    low, high = binomtest(right, count).proportion_ci(CONFIDENCE, method="wilson")
    return Accuracy(
        top1=100 * right / count,
        top1_ci=(100 * low, 100 * high),
        top5=100 * float(hits.any(axis=1).mean()),
        images=count,
    )


def chance_warning(name: str, measured: Accuracy, classes: int) -> str | None:
    if measured.top1 > min(2 * 100 / classes + 1, 100 / classes + 10):
        return None
    return (
        f"{name} scores {measured.top1:.1f}%, about what guessing among {classes} classes gives. "
        "Check that the folders are named after this model's classes."
    )


def class_figures(
    answers: Answers, truth: Sequence[int], labels: Sequence[str], lost: np.ndarray | None = None
) -> list[ClassFigures]:
    """For the classes that have images."""
    predicted, true = answers.predicted, np.asarray(truth)
    figures = []
    for index in np.unique(true).tolist():
        is_own, times_said = true == index, int((predicted == index).sum())
        right, images = int((predicted[is_own] == index).sum()), int(is_own.sum())
        figures.append(
            ClassFigures(
                label=labels[index],
                images=images,
                recall=100 * right / images,
                recall_ci=_exact_interval(right, images),
                precision=100 * right / times_said if times_said else None,
                drop=None if lost is None else 100 * float(lost[is_own].mean()),
                confusion=dict(Counter(labels[each] for each in np.sort(predicted[is_own]))),
            )
        )
    return figures


def calibration_error(answers: Answers, truth: Sequence[int]) -> float:
    """The expected calibration error (Guo et al., 2017), in points."""
    bins = np.minimum(answers.scores * SCORE_BINS, SCORE_BINS - 1).astype(int)
    gaps = np.bincount(bins, answers.scores - (answers.predicted == truth))
    return 100 * float(np.abs(gaps).sum()) / len(truth)


def gate_figures(answers: Answers, truth: Sequence[int], gate: Gate | None) -> GateFigures | None:
    if not gate:
        return None
    is_good = np.asarray(truth) == gate.index
    return GateFigures(
        ok_class=gate.ok_class,
        threshold=gate.threshold,
        max_escape=gate.max_escape,
        escapes=_rate(answers.passed[~is_good]),
        false_rejects=_rate(~answers.passed[is_good]),
    )


def _rate(happened: np.ndarray) -> Rate:
    count, total = int(happened.sum()), len(happened)
    if not total:
        return Rate(count=0, total=0, rate=None, upper_bound=1)
    bound = binomtest(count, total, alternative="less").proportion_ci(CONFIDENCE).high
    return Rate(count=count, total=total, rate=count / total, upper_bound=bound)


def _exact_interval(count: int, total: int) -> tuple[float, float]:
    """Clopper and Pearson's, which also holds for a class of a few images."""
    tail = (1 - CONFIDENCE) / 2
    low = betaincinv(count, total - count + 1, tail) if count else 0
    high = betaincinv(count + 1, total - count, 1 - tail) if count < total else 1
    return 100 * float(low), 100 * float(high)


def paired_drop(reference_right: np.ndarray, right: np.ndarray) -> tuple[float, Interval]:
    """Points lost on the same images, with Bonett and Price's interval for paired proportions.

    Only images that one model gets right and the other wrong count. One of each is added, so that
    two models that happen to agree on a small set do not look certainly equal.
    """
    count = len(right)
    lost, gained = int((reference_right & ~right).sum()), int((~reference_right & right).sum())
    p_lost, p_gained = (lost + 1) / (count + 2), (gained + 1) / (count + 2)
    centre = p_lost - p_gained
    standard_error = math.sqrt((p_lost + p_gained - centre**2) / (count + 2))
    margin = float(norm.ppf((1 + CONFIDENCE) / 2)) * standard_error
    interval = 100 * max(centre - margin, -1), 100 * min(centre + margin, 1)
    return 100 * (lost - gained) / count, interval
