"""The metrics of a single label: top-1 and its drop, each class, scores, and pass or reject."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import betaincinv
from scipy.stats import norm

from vitedge.runtime.decoding import Gate
from vitedge.tasks.figures import (
    CONFIDENCE,
    REJECTED,
    ClassFigures,
    GateFigures,
    Interval,
    Rate,
    Tallies,
)

SCORE_BINS = 15
CURVE_POINTS = 200
NORMAL_QUANTILE = float(norm.ppf((1 + CONFIDENCE) / 2))


# Which part or lot each image shows. None if each shows its own.
Groups = np.ndarray | None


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
    share, count = float(happened.mean()), effective_images(groups, np.ones_like(happened))
    added = NORMAL_QUANTILE**2 / count
    centre = (share + added / 2) / (1 + added)
    margin = math.sqrt(added * share * (1 - share) + added**2 / 4) / (1 + added)
    return 100 * max(centre - margin, 0), 100 * min(centre + margin, 1)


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
