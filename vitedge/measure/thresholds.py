"""Choosing the pass/reject threshold, from a model's answers on images that it did not learn."""

import math

import numpy as np

from vitedge.outputs.class_metrics import Groups, effective_images, rate_bound
from vitedge.outputs.figures import CONFIDENCE
from vitedge.support.constraints import Constraints


def pick_threshold(
    odds: np.ndarray,
    may_pass: np.ndarray,
    is_good: np.ndarray,
    limits: Constraints,
    groups: Groups = None,
) -> float:
    """The one that keeps both errors furthest within their limits. Escapes come first.

    It is no stricter than holds them with 95% confidence, and no laxer than is expected to hold
    them, by conformal prediction. It lies halfway between a good part and the next defect below.
    """
    assert limits.max_escape and limits.max_false_rejects
    defects, goods = odds[~is_good], np.sort(odds[is_good & may_pass])
    bars = np.sort(np.where(may_pass, odds, -np.inf)[~is_good])[::-1]
    worth = [effective_images(groups, side) for side in (~is_good, is_good)]
    expected = (limits.max_escape * (worth[0] + 1) - 1) / worth[0] * len(defects)
    escapes = np.arange(max(math.floor(expected + 1e-9), 0) + 1)
    rejects = 1 - (len(goods) - np.searchsorted(goods, bars[escapes], "right")) / is_good.sum()
    of_escapes, of_rejects = (
        np.array([rate_bound(rate * count, count) for rate in rates]) / limit
        for rates, count, limit in (
            (escapes / len(defects), worth[0], limits.max_escape),
            (rejects, worth[1], limits.max_false_rejects),
        )
    )
    strictest = max(int((of_escapes <= 1).sum()) - 1, 0)
    bar = bars[strictest + np.maximum(of_escapes, of_rejects)[strictest:].argmin()]
    if not len(passing := goods[goods > bar]):
        return float(odds.max()) + 1
    below = defects[defects < passing[0]]
    return float(passing[0] + (below.max() if len(below) else passing[0] - 2)) / 2


def forcing_defects(
    odds: np.ndarray, may_pass: np.ndarray, is_good: np.ndarray, limits: Constraints
) -> np.ndarray:
    """Those that any threshold within `max_false_rejects` would pass, the best-looking first."""
    assert limits.max_false_rejects
    goods = np.sort(np.where(may_pass, odds, -np.inf)[is_good])
    lowest_to_pass = goods[min(math.floor(limits.max_false_rejects * len(goods)), len(goods) - 1)]
    found = np.flatnonzero(~is_good & may_pass & (odds >= lowest_to_pass))
    return found[np.argsort(-odds[found])]


def defects_needed(max_escape: float) -> int:
    return math.ceil(math.log(1 - CONFIDENCE) / math.log1p(-max_escape))
