"""The accuracy that a model loses against another on the same images, with its interval."""

import math

import numpy as np
from scipy.stats import norm

from vitedge.outputs.figures import CONFIDENCE, Interval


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
