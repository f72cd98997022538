"""Telling a blank frame or noise by its pixels, as a small model's features may not.

In a picture of something, pixels that are far apart differ more than close ones. In noise they
differ as much, and in a blank frame not at all. That is the ratio of two points of a variogram.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from vitedge.runtime.inputs.preprocessing import Preprocessing

PAIRS = 1024
CLOSE_PIXELS = 2
# Noise has a ratio of 1. The limit is lower than this if familiar images come near it.
USUAL_LIMIT, MARGIN = 1.25, 0.9
# From the values at each point, its close one and its far one, to the two differences.
DIFFERENCES = np.array([[1, -1, 0], [1, 0, -1]], np.float32)


@dataclass(frozen=True)
class Variogram:
    """`points` are (3, PAIRS) places in the flattened input. `level` is one level of 255 there.

    If the input `is_padded`, which is with zeros, pairs that touch the padding count for nothing.
    """

    points: np.ndarray
    level: float
    is_padded: bool
    limit: float = USUAL_LIMIT

    @classmethod
    def of(cls, framing: Preprocessing) -> Self:
        random, shape = np.random.default_rng(0), (3, *framing.size)
        channel, row, column = (random.integers(side, size=PAIRS) for side in shape)
        close = row + CLOSE_PIXELS, column + CLOSE_PIXELS
        far = [random.integers(side, size=PAIRS) for side in framing.size]
        places = (row, column), close, far
        points = [np.ravel_multi_index((channel, *each), shape, mode="clip") for each in places]
        return cls(
            np.stack(points), 1 / 255 / float(np.min(framing.std)), framing.mode == "contain"
        )

    def ratio(self, pixels: np.ndarray) -> float:
        values = pixels.ravel()[self.points]
        counts = np.abs(values).min(0) > self.level if self.is_padded else 1
        close, far = (np.abs(DIFFERENCES @ values) * counts).mean(1)
        return float(far / (close + self.level))

    def sparing(self, ratios: np.ndarray, share: float) -> Self:
        """With a limit that at most that `share` of these ratios is below."""
        least = MARGIN * float(np.quantile(ratios, share, method="lower"))
        return replace(self, limit=min(self.limit, least))
