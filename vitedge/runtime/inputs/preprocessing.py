"""How a model wants its images, and the filters that they are resized with.

OpenCV's are here in NumPy too, to within one level, for scoring what a port will see.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Callable, Tuple, TypeVar

import numpy as np
from PIL import Image

from ..errors import InputError
from ..machine import prefetch
from .images import MAX_PIXELS, CameraFrame, Picture, as_stored, pillow_constant, to_rgb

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
# Tiles overlap by at least this share, so that a small defect lies whole in one of them.
TILE_OVERLAP, MAX_TILES = 0.125, 1024
Box = Tuple[int, int, int, int]
SomePicture = TypeVar("SomePicture", Image.Image, CameraFrame)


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
    name, _, first = name.partition(":")
    resample = pillow_constant("Resampling", name.upper())
    if not isinstance(picture, CameraFrame):
        halfway = {"rows": (size[0], picture.height), "columns": (picture.width, size[1])}
        image = picture.resize(halfway[first], resample) if first else picture
        return image.resize(size, resample)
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


@dataclass(frozen=True)
class Letterbox:
    """How an image is fitted between bars, which each library does a little differently.

    The bars have a grey `level`, or else the mean colour. The first takes `floor` or `round` of
    half the spare pixels, or `none`. The shorter side's new length is taken by `round` or `floor`,
    unless the `bars_first` are added at the image's own size.
    """

    level: int | None = None
    margin: str = "floor"
    side: str = "round"
    bars_first: bool = False

    def first_bar(self, spare: int) -> int:
        return {"floor": spare // 2, "round": round(spare / 2), "none": 0}[self.margin]


@dataclass(frozen=True)
class Geometry:
    """Where a model's input lies in an image of `size`, as (width, height).

    Boxes are left, top, right and bottom, in the image's pixels. The input covers the box `seen`,
    which a crop leaves smaller than the `region` of interest, and bars larger.
    """

    size: tuple[int, int]
    region: tuple[int, int, int, int]
    seen: tuple[float, float, float, float]

    def lay_back(self, values: np.ndarray, unseen: float = 0) -> np.ndarray:
        """A map that covers the input, at any resolution, as one value for each of the pixels."""
        (left, top, right, bottom), (rows, columns) = self.seen, values.shape
        across, down = columns / (right - left), rows / (bottom - top)
        x, y, *ends = self.region
        to_map = across, 0, (x - left) * across, 0, down, (y - top) * down
        plane, size = Image.fromarray(values.astype(np.float32)), (ends[0] - x, ends[1] - y)
        whole = Image.new("F", self.size, unseen)
        affine = pillow_constant("Transform", "AFFINE")
        bilinear = pillow_constant("Resampling", "BILINEAR")
        whole.paste(plane.transform(size, affine, to_map, bilinear, fillcolor=unseen), (x, y))
        return np.asarray(whole)


@dataclass(frozen=True)
class Preprocessing:
    """Cut out `roi`, resize to `resize`, crop the centre to `size`, scale to 0..1, normalise.

    Sizes are (height, width). `mode` is "squash" (both sides become `resize`), "cover" (keep the
    shape and fill `resize`) or "contain" (keep the shape, fit inside, and `letterbox`). `roi`
    is left, top, width and height: shares of the image if none is above 1, and else pixels.
    `bits` is how many of its bits a 16-bit image fills. With a `tile`, so many of the image's
    pixels become `resize`, and the centre is only one of its tiles.
    """

    size: tuple[int, int]
    resize: tuple[int, int]
    mode: str
    interpolation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    # An odd margin is split differently: timm and torchvision round, Hugging Face floors.
    floor_crop: bool = False
    roi: tuple[float, ...] | None = None
    bits: int | None = None
    letterbox: Letterbox = Letterbox()
    tile: int | None = None

    @classmethod
    def from_dict(cls, record: dict[str, Any]) -> Preprocessing:
        fields: dict[str, Any] = {
            key: tuple(value) if isinstance(value, list) else value for key, value in record.items()
        }
        fields["letterbox"] = Letterbox(**record.get("letterbox", {}))
        return cls(**fields)

    def at_size(self, height: int, width: int) -> Preprocessing:
        """The same framing at another resolution."""
        resize = self.resize[0] * height // self.size[0], self.resize[1] * width // self.size[1]
        return replace(self, size=(height, width), resize=resize)

    def on_any_pillow(self) -> list[Preprocessing]:
        """What it may come to on another machine.

        From 13 on, Pillow resizes a tall image's columns before its rows. A filter that overshoots
        is clipped between the two, so the order shows at sharp edges.
        """
        if self.interpolation not in ("bicubic", "lanczos"):
            return [self]
        orders = (f"{self.interpolation}:{first}" for first in ("rows", "columns"))
        return [self, *(replace(self, interpolation=each) for each in orders)]

    @property
    def least_width_height(self) -> tuple[int, int]:
        """The smallest image that holds the region of interest."""
        if not self.roi or max(self.roi) <= 1:
            return 1, 1
        left, top, width, height = map(int, self.roi)
        return left + width, top + height

    def decode(self, path: Path, at_least: int | None = None) -> Image.Image:
        return to_rgb(as_stored(path, at_least), self.bits, str(path))

    def load(self, path: Path) -> np.ndarray:
        return self.normalised(self.region(self.decode(path), str(path)))

    def apply(self, image: Image.Image) -> np.ndarray:
        """An RGB or grey image as float32, channels first."""
        return self.normalised(self.region(image, "A frame"))

    def region(self, image: SomePicture, name: str) -> SomePicture:
        """The region of interest, or all of the image."""
        image = image.crop(self.region_box(image.size, name)) if self.roi else image
        width, height = self.resized_width_height(image.size)
        width, height = [max(image.size)] * 2 if self.pads_first else (width, height)
        if self.tile and (tiles := len(self.tile_corners((width, height)))) > MAX_TILES:
            raise InputError(
                f"{name} would take {tiles:,} tiles of {self.tile} px, and the most is "
                f"{MAX_TILES:,}. Use a larger --tile, or a --roi."
            )
        if width * height > MAX_PIXELS:
            raise InputError(
                f"{name} is {image.width} x {image.height} px, and would be over "
                f"{MAX_PIXELS // 10**6} megapixels once resized. Cut it up, or use --resize squash."
            )
        return image

    def tile_corners(self, width_height: tuple[int, int]) -> list[tuple[int, int]]:
        """The left and top of each, evenly spread over a resized image of that size."""
        across, down = (
            np.linspace(0, have - side, 1 + math.ceil((have - side) / side / (1 - TILE_OVERLAP)))
            for have, side in zip(width_height, self.size[::-1])
        )
        return [(round(left), round(top)) for top in down.tolist() for left in across.tolist()]

    def region_box(self, width_height: tuple[int, int], name: str) -> tuple[int, int, int, int]:
        """The left, top, right and bottom of the region, in an image of that size."""
        (wide, high), least = width_height, self.least_width_height
        if wide < least[0] or high < least[1]:
            raise InputError(
                f"{name} is {wide} x {high} px, and the region of interest reaches "
                f"to {least[0]} x {least[1]}. Give whole images from the same camera."
            )
        left, top, width, height = roi = self.roi or (0, 0, 1, 1)
        across, down = width_height if max(roi) <= 1 else (1, 1)
        x, y = min(round(left * across), wide - 1), min(round(top * down), high - 1)
        right, bottom = round((left + width) * across), round((top + height) * down)
        return x, y, max(right, x + 1), max(bottom, y + 1)

    def geometry(self, width_height: tuple[int, int]) -> Geometry:
        """What `framed` does to an image of that size."""
        x, y, right, bottom = region = self.region_box(width_height, "A frame")
        if self.tile:
            return Geometry(width_height, region, region)
        size, framing = (right - x, bottom - y), self
        if self.pads_first:
            size, corner = self._with_bars(size)
            x, y, framing = x - corner[0], y - corner[1], replace(self, mode="squash")
        (wide, high), (height, width) = framing.resized_width_height(size), self.size
        across, down = size[0] / wide, size[1] / high
        left = x + framing.margin(wide, width) * across
        top = y + framing.margin(high, height) * down
        seen = left, top, left + width * across, top + height * down
        return Geometry(width_height, region, seen)

    @property
    def padding(self) -> tuple[int, ...]:
        """A crop larger than the resized image is padded with black, as torchvision's is."""
        level = self.letterbox.level if self.mode == "contain" else 0
        return tuple(round(255 * mean) if level is None else level for mean in self.mean)

    @property
    def pads_first(self) -> bool:
        return self.mode == "contain" and self.letterbox.bars_first

    def framed(self, region: Picture) -> Image.Image:
        """The region of interest, resized and cropped."""
        if self.pads_first:
            return replace(self, mode="squash").framed(self._between_bars(region))
        (wide, high), (height, width) = self.resized_width_height(region.size), self.size
        left, top = self.margin(wide, width), self.margin(high, height)
        kept = max(left, 0), max(top, 0), min(left + width, wide), min(top + height, high)
        frame = Image.new("RGB", (width, height), self.padding)
        image = resized(region, (wide, high), self.interpolation, kept)
        frame.paste(image, (max(-left, 0), max(-top, 0)))
        return frame

    def _with_bars(self, size: tuple[int, int]) -> tuple[tuple[int, int], tuple[int, int]]:
        """The input's shape around a region at its own scale, and the region's corner in it."""
        (own_width, own_height), (height, width) = size, self.resize
        wide = max(own_width, round(own_height * width / height))
        high = max(own_height, round(own_width * height / width))
        left, top = map(self.letterbox.first_bar, (wide - own_width, high - own_height))
        return (wide, high), (left, top)

    def _between_bars(self, region: Picture) -> Image.Image:
        size, corner = self._with_bars(region.size)
        frame = Image.new("RGB", size, self.padding)
        frame.paste(resized(region, region.size, "nearest", (0, 0, *region.size)), corner)
        return frame

    def normalised(self, region: Picture) -> np.ndarray:
        """The region of interest as the model's input."""
        return self.from_levels(np.asarray(self.framed(region)))

    def from_levels(self, levels: np.ndarray) -> np.ndarray:
        pixels = levels.transpose(2, 0, 1).astype(np.float32, order="C")
        pixels /= 255
        pixels -= np.array(self.mean, np.float32)[:, None, None]
        pixels /= np.array(self.std, np.float32)[:, None, None]
        return pixels

    def resized_width_height(self, width_height: tuple[int, int]) -> tuple[int, int]:
        (wide, high), (height, width) = width_height, self.resize
        if tile := self.tile:
            return round(width * max(wide / tile, 1)), round(height * max(high / tile, 1))
        if self.mode == "squash":
            return width, height
        if self.mode == "contain" and self.letterbox.side == "floor":
            fitted = min(width, wide * height // high), min(height, high * width // wide)
            return max(1, fitted[0]), max(1, fitted[1])
        # timm rounds the other side in these two cases, and floors it when covering a square.
        if self.mode == "contain" or height != width:
            ratios = high / height, wide / width
            ratio = max(ratios) if self.mode == "contain" else min(ratios)
            return max(1, round(wide / ratio)), max(1, round(high / ratio))
        if wide <= high:
            return width, width * high // wide
        return height * wide // high, height

    def margin(self, have: int, want: int) -> int:
        """How much the crop cuts off before it starts. Below zero, that is padded."""
        if have < want:
            bars = self.letterbox if self.mode == "contain" else Letterbox()
            return -bars.first_bar(want - have)
        return (have - want) // 2 if self.floor_crop else round((have - want) / 2)
