"""Accuracy, and how sure it is, from each image's five likeliest classes."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.stats import binomtest, norm

from vitedge.measure.results import Accuracy, Interval

CONFIDENCE = 0.95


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


def paired_drop(reference_right: np.ndarray, right: np.ndarray) -> tuple[float, Interval]:
    """Points lost on the same images, with Bonett and Price's interval for paired proportions.

    Only images that one model gets right and the other wrong count. One of each is added, so that
    two models that happen to agree on a small set do not look certainly equal.
    """
    count = len(right)
    lost, gained = int((reference_right & ~right).sum()), int((~reference_right & right).sum())
    lost_share, gained_share = (lost + 1) / (count + 2), (gained + 1) / (count + 2)
    centre = lost_share - gained_share
    spread = math.sqrt((lost_share + gained_share - centre**2) / (count + 2))
    margin = float(norm.ppf((1 + CONFIDENCE) / 2)) * spread
    interval = 100 * max(centre - margin, -1), 100 * min(centre + margin, 1)
    return 100 * (lost - gained) / count, interval


def chance_warning(name: str, measured: Accuracy, classes: int) -> str | None:
    if measured.top1 > min(2 * 100 / classes + 1, 100 / classes + 10):
        return None
    return (
        f"{name} scores {measured.top1:.1f}%, about what guessing among {classes} classes gives. "
        "Check that the folders are named after this model's classes."
    )
