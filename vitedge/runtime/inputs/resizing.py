"""The filters that an image or a frame is resized with."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache

import numpy as np
from PIL import Image

from .frames import CameraFrame, Picture
from .images import pillow_constant
from .opencv_filters import OPENCV_FILTERS, resized_as_opencv

PILLOW_FILTERS = "bilinear", "bicubic", "lanczos", "nearest", "box", "hamming"
FAST = "fast"
FILTERS = (*PILLOW_FILTERS, FAST, *OPENCV_FILTERS)
# The fast filter reads this many pixels, along each side, for each that it writes.
FAST_SAMPLES = 2
# A band of this many rows stays in the CPU's cache from its copy to its resize.
BAND_ROWS = 64


def resized(picture: Picture, size: tuple[int, int], name: str) -> Image.Image:
    """In RGB or grey. A frame gives the very pixels that its file would."""
    image = _in_own_order(picture, size, name)
    if isinstance(picture, CameraFrame) and picture.is_bgr:
        return Image.merge("RGB", image.split()[::-1])
    return image


def _in_own_order(picture: Picture, size: tuple[int, int], name: str) -> Image.Image:
    if name in OPENCV_FILTERS:
        levels = picture.levels if isinstance(picture, CameraFrame) else np.asarray(picture)
        return CameraFrame(resized_as_opencv(levels, size, name), False).copied()
    if name == FAST:
        width, height = (min(own, FAST_SAMPLES * side) for own, side in zip(picture.size, size))
        sampled = _in_own_order(picture, (width, height), "nearest")
        return _in_own_order(sampled, size, "bilinear")
    resample = pillow_constant("Resampling", name.upper())
    if not isinstance(picture, CameraFrame):
        return picture.resize(size, resample)
    if name == "nearest":
        return _nearest(picture, size).copied()
    # From Pillow 13 on, a tall image has its columns resized first.
    if 2 * (picture.width - size[0]) <= max(picture.height - size[1], 0):
        return picture.copied().resize(size, resample)
    return _narrowed(picture, size[0], resample).resize(size, resample)


def _narrowed(frame: CameraFrame, width: int, resample: int) -> Image.Image:
    """Pillow resizes each row first, and rounds it, so doing that by bands changes no pixel."""
    narrow = Image.new("RGB" if frame.levels.ndim == 3 else "L", (width, frame.height))
    for top in range(0, frame.height, BAND_ROWS):
        band = frame.crop((0, top, frame.width, top + BAND_ROWS)).copied()
        narrow.paste(band.resize((width, band.height), resample), (0, top))
    return narrow


def _nearest(frame: CameraFrame, size: tuple[int, int]) -> CameraFrame:
    if size == frame.size:
        return frame
    rows = frame.levels[_nearest_indices(frame.height, size[1])]
    return replace(frame, levels=rows.take(_nearest_indices(frame.width, size[0]), axis=1))


@lru_cache(maxsize=16)
def _nearest_indices(have: int, want: int) -> np.ndarray:
    """Pillow is asked, as its rounding decides the ties."""
    ramp = Image.fromarray(np.arange(have, dtype=np.int32)[None])
    picked = ramp.resize((want, 1), pillow_constant("Resampling", "NEAREST"))
    return np.asarray(picked).ravel().astype(np.intp)
