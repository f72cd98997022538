"""OpenCV's resize in NumPy, to within one level, for scoring what a port will see."""

from __future__ import annotations

import math
from typing import Callable

import numpy as np

# `opencv` is INTER_AREA where no side grows, and else INTER_LINEAR.
OPENCV, LINEAR, AREA = "opencv", "opencv-linear", "opencv-area"
# nvinfer's bilinear filter is taken to be the same as OpenCV's, which does not antialias.
DEEPSTREAM = "deepstream"
OPENCV_FILTERS = OPENCV, LINEAR, AREA, DEEPSTREAM


def resized_as_opencv(levels: np.ndarray, size: tuple[int, int], name: str) -> np.ndarray:
    width, height = size
    taps = taps_of(name, shrinks=levels.shape[0] >= height and levels.shape[1] >= width)
    for want in (height, width):
        indices, weights = taps(len(levels), want)
        weights = weights.astype(np.float32).reshape(*weights.shape, *[1] * (levels.ndim - 1))
        parts = (levels[at.clip(0, len(levels) - 1)] * each for at, each in zip(indices, weights))
        levels = np.asarray(sum(parts)).swapaxes(0, 1)
    return np.asarray(levels + 0.5, np.uint8)


def taps_of(name: str, shrinks: bool) -> Callable[[int, int], tuple[np.ndarray, np.ndarray]]:
    """An image `shrinks` if neither of its sides grows."""
    if name in (OPENCV, AREA) and shrinks:
        return _area_taps
    return _growing_area_taps if name == AREA else _linear_taps


def _linear_taps(have: int, want: int) -> tuple[np.ndarray, np.ndarray]:
    """The pixels that each new one reads, and their weights. Both are (taps, want)."""
    centres = (np.arange(want) + 0.5) * (have / want) - 0.5
    first = np.floor(centres).astype(int)
    return _two_taps(first, centres - first)


def _growing_area_taps(have: int, want: int) -> tuple[np.ndarray, np.ndarray]:
    places, growth = np.arange(want), want / have
    first = np.floor(places * (1 / growth)).astype(int)
    overlap = (places + 1 - (first + 1) * growth).astype(np.float32)
    return _two_taps(first, overlap.clip(0) % 1)


def _two_taps(first: np.ndarray, share_of_next: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.stack([first, first + 1]), np.stack([1 - share_of_next, share_of_next])


def _area_taps(have: int, want: int) -> tuple[np.ndarray, np.ndarray]:
    span = have / want
    starts = np.arange(want) * span
    indices = starts.astype(int) + np.arange(math.ceil(span) + 1)[:, None]
    covered = np.minimum(indices + 1, starts + span) - np.maximum(indices, starts)
    return indices, covered.clip(0) / span
