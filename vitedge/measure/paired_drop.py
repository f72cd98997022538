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
    p_lost, p_gained = (lost + 1) / (count + 2), (gained + 1) / (count + 2)
    centre = p_lost - p_gained
    standard_error = math.sqrt((p_lost + p_gained - centre**2) / (count + 2))
    margin = float(norm.ppf((1 + CONFIDENCE) / 2)) * standard_error
    interval = 100 * max(centre - margin, -1), 100 * min(centre + margin, 1)
    return 100 * (lost - gained) / count, interval
