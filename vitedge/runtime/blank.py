"""Telling a blank frame or noise by its pixels, as a model may call either a good part.

In a picture of something, pixels that are far apart differ more than close ones. In noise they
differ as much, and in a blank frame not at all. Those are two points of its variogram.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from .inputs.preprocessing import Preprocessing

PAIRS = 340
CLOSE_PIXELS = 2
# From the values at each point, its close one and its far one, to the two differences.
DIFFERENCES = np.array([[1, -1, 0], [1, 0, -1]], np.float32)
# Contrasts are mean differences between far pixels, in levels of 255. Noise has a ratio of 1.
FLAT_CONTRAST, BLANK_CONTRAST, LOW_CONTRAST, NOISE_RATIO = 1.0, 6.0, 16.0, 1.25
COLOUR_MARGIN, RATIO_MARGIN = 20.0, 0.9


@dataclass(frozen=True)
class BlankTest:
    """A frame is blank if its contrast, or the ratio of its far differences to its close ones, is
    below the least. So is a plain one whose mean colour is not between `darkest` and `brightest`.

    The defaults are for where nothing is known of the parts.
    """

    least_contrast: float = FLAT_CONTRAST
    least_ratio: float = 0
    darkest: tuple[float, ...] = (-1, -1, -1)
    brightest: tuple[float, ...] = (256, 256, 256)

    @classmethod
    def sparing(cls, measures: np.ndarray, share: float) -> BlankTest:
        """Well clear of the `measures` of real images, but for a `share` that may be strays."""
        close, far, *colour = measures.T
        ranked = np.sort([far, far / (close + 1), *colour], axis=1)
        skipped = min(int(np.ceil(share * len(far))), (len(far) - 1) // 2)
        low, high = ranked[:, skipped], ranked[:, -1 - skipped]
        margin = COLOUR_MARGIN + (high - low)[2:] / 2
        return cls(
            min(BLANK_CONTRAST, float(low[0]) / 2),
            min(NOISE_RATIO, RATIO_MARGIN * float(low[1])),
            tuple((low[2:] - margin).tolist()),
            tuple((high[2:] + margin).tolist()),
        )

    def is_blank(self, measures: np.ndarray) -> np.ndarray:
        is_void, is_plain, is_off_colour = (
            (measures @ weights.T < limits).any(-1) for weights, limits in self.inequalities()
        )
        return np.asarray(is_void | (is_plain & is_off_colour))

    def inequalities(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """The three sets that `is_blank` reads, in a form that a graph can take too."""

        def texture(contrast: float, ratio: float) -> tuple[np.ndarray, np.ndarray]:
            return np.array([[0, 1, 0, 0, 0], [-ratio, 1, 0, 0, 0]]), np.array([contrast, ratio])

        colours, bounds = np.eye(5)[2:], [np.array(self.darkest), -np.array(self.brightest)]
        return [
            texture(self.least_contrast, self.least_ratio),
            texture(LOW_CONTRAST, NOISE_RATIO),
            (np.concatenate([colours, -colours]), np.concatenate(bounds)),
        ]


def measure(pixels: np.ndarray, framing: Preprocessing) -> np.ndarray:
    """Of a model's input, in levels: its close and far differences, and its red, green and blue."""
    values = pixels.ravel()[sample_points(framing.size)]
    steps = 255 * np.repeat(framing.std, PAIRS)
    # The edge of a letterbox would count as contrast.
    has_bars = framing.mode == "contain"
    counts = np.abs(values * steps - bar_levels(framing)).min(0) > 1 if has_bars else 1
    differences = (np.abs(DIFFERENCES @ values) * steps * counts).mean(1)
    colour = (values[0] * steps).reshape(3, PAIRS).mean(1) + 255 * np.array(framing.mean)
    return np.concatenate([differences, colour])


def bar_levels(framing: Preprocessing) -> np.ndarray:
    """Those of a letterbox at each sample, less the mean."""
    level, mean = framing.letterbox.level, 255 * np.repeat(framing.mean, PAIRS)
    return np.asarray(0 * mean if level is None else level - mean, np.float32)


@lru_cache(maxsize=8)
def sample_points(size: tuple[int, int]) -> np.ndarray:
    """Places in the flattened input: points, their close ones and their far ones, by channel."""
    random = np.random.RandomState(0)  # whose stream no version of NumPy changes
    row, column, *far = (random.randint(side, size=3 * PAIRS) for side in size * 2)
    places = (row, column), (row + CLOSE_PIXELS, column + CLOSE_PIXELS), far
    channel, shape = np.repeat(range(3), PAIRS), (3, *size)
    return np.stack([np.ravel_multi_index((channel, *x), shape, mode="clip") for x in places])
