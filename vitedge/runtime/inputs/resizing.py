"""The filters that an image or a frame is resized with.

OpenCV's are here in NumPy too, to within one level, for scoring what a port will see.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Callable, Tuple

import numpy as np
from PIL import Image

from ..machine import prefetch
from .images import CameraFrame, Picture, pillow_constant

# `opencv` is INTER_AREA where no side grows, and else INTER_LINEAR.
OPENCV, LINEAR, AREA = "opencv", "opencv-linear", "opencv-area"
# nvinfer's bilinear filter is taken to be the same as OpenCV's, which does not antialias.
DEEPSTREAM = "deepstream"
OPENCV_FILTERS = OPENCV, LINEAR, AREA, DEEPSTREAM
PILLOW_FILTERS = "bilinear", "bicubic", "lanczos", "nearest", "box", "hamming"
FAST = "fast"
FILTERS = (*PILLOW_FILTERS, FAST, *OPENCV_FILTERS)
# The fast filter averages this many pixels, along each side, for each that it writes.
FAST_SAMPLES = 2
# A band of this many rows stays in the CPU's cache from its copy to its resize.
BAND_ROWS = 135
# Below this many pixels, starting threads costs more than they save.
MANY_PIXELS = 250_000
Box = Tuple[int, int, int, int]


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


def resized(picture: Picture, size: tuple[int, int], name: str, box: Box) -> Image.Image:
    """The `box` of the resized picture, in RGB or grey. A frame gives the pixels of its file."""
    fine = FAST_SAMPLES * size[0], FAST_SAMPLES * size[1]
    if name == FAST and picture.width > fine[0] and picture.height > fine[1]:
        left, top, right, bottom = (FAST_SAMPLES * each for each in box)
        image = _nearest(picture, fine, (left, top, right, bottom)).reduce(FAST_SAMPLES)
    elif name == "nearest":
        image = _nearest(picture, size, box)
    else:
        image = _filtered(picture, size, "bilinear" if name == FAST else name).crop(box)
    if isinstance(picture, CameraFrame) and picture.is_bgr:
        return Image.merge("RGB", image.split()[::-1])
    return image


def resize_weights(have: tuple[int, int], want: tuple[int, int], name: str) -> list[np.ndarray]:
    """The same resize as two matrices of (old, new) pixels: across, and then down."""
    sides = list(zip(have, want))
    if name in OPENCV_FILTERS:
        taps = taps_of(name, shrinks=all(old >= new for old, new in sides))
        return [_of_taps(old, *taps(old, new)) for old, new in sides]
    if name == FAST and all(old > FAST_SAMPLES * new for old, new in sides):
        fine = (_of_pillow(old, FAST_SAMPLES * new, "nearest") for old, new in sides)
        return [each.reshape(len(each), -1, FAST_SAMPLES).mean(2) for each in fine]
    return [_of_pillow(old, new, "bilinear" if name == FAST else name) for old, new in sides]


def _of_pillow(old: int, new: int, name: str) -> np.ndarray:
    each_alone = Image.fromarray(np.eye(old, dtype=np.float32))
    return np.asarray(each_alone.resize((new, old), pillow_constant("Resampling", name.upper())))


def _of_taps(old: int, indices: np.ndarray, weights: np.ndarray) -> np.ndarray:
    matrix = np.zeros((old, indices.shape[1]), np.float32)
    np.add.at(matrix, (indices.clip(0, old - 1), np.arange(indices.shape[1])), weights)
    return matrix


def _filtered(picture: Picture, size: tuple[int, int], name: str) -> Image.Image:
    if name in OPENCV_FILTERS:
        levels = picture.levels if isinstance(picture, CameraFrame) else np.asarray(picture)
        return CameraFrame(resized_as_opencv(levels, size, name), False).copied()
    resample = pillow_constant("Resampling", name.upper())
    if not isinstance(picture, CameraFrame):
        return picture.resize(size, resample)
    # From Pillow 13 on, a tall image has its columns resized first.
    is_tall = 2 * (picture.width - size[0]) <= max(picture.height - size[1], 0)
    if is_tall or picture.width * picture.height < MANY_PIXELS:
        return picture.copied().resize(size, resample)
    return _narrowed(picture, size[0], resample).resize(size, resample)


def _narrowed(frame: CameraFrame, width: int, resample: int) -> Image.Image:
    """Pillow resizes each row first, and rounds it, so doing that by bands changes no pixel."""

    def narrow_band(top: int) -> Image.Image:
        band = frame.crop((0, top, frame.width, top + BAND_ROWS)).copied()
        return band.resize((width, band.height), resample)

    tops = range(0, frame.height, BAND_ROWS)
    narrow = Image.new("RGB" if frame.levels.ndim == 3 else "L", (width, frame.height))
    for band, top in zip(prefetch(narrow_band, tops), tops):
        narrow.paste(band, (0, top))
    return narrow


def _nearest(picture: Picture, size: tuple[int, int], box: Box) -> Image.Image:
    if not isinstance(picture, CameraFrame):
        return picture.resize(size, pillow_constant("Resampling", "NEAREST")).crop(box)
    left, top, right, bottom = box
    rows = picture.levels[_nearest_indices(picture.height, size[1])[top:bottom]]
    columns, channels = _nearest_indices(picture.width, size[0])[left:right], rows[0, 0].size
    # NumPy takes single bytes faster than whole pixels.
    places = (channels * columns[:, None] + np.arange(channels)).ravel()
    levels = rows.reshape(len(rows), -1).take(places, axis=1)
    return CameraFrame(levels.reshape(len(rows), len(columns), *rows.shape[2:]), False).copied()


@lru_cache(maxsize=16)
def _nearest_indices(have: int, want: int) -> np.ndarray:
    """Pillow is asked, as its rounding decides the ties."""
    ramp = Image.fromarray(np.arange(have, dtype=np.int32)[None])
    picked = ramp.resize((want, 1), pillow_constant("Resampling", "NEAREST"))
    return np.asarray(picked).ravel().astype(np.intp)
