"""How a model wants its images: the record that travels with the weights."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from PIL import Image

from ..errors import InputError
from .images import MAX_PIXELS, CameraFrame, Picture, as_stored, to_rgb
from .resizing import resized

# Pillow 7 has no enums.
AFFINE, BILINEAR = vars(Image)["AFFINE"], vars(Image)["BILINEAR"]
SomePicture = TypeVar("SomePicture", Image.Image, CameraFrame)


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
        whole.paste(plane.transform(size, AFFINE, to_map, BILINEAR, fillcolor=unseen), (x, y))
        return np.asarray(whole)


@dataclass(frozen=True)
class Preprocessing:
    """Cut out `roi`, resize to `resize`, crop the centre to `size`, scale to 0..1, normalise.

    Sizes are (height, width). `mode` is "squash" (both sides become `resize`), "cover" (keep the
    shape and fill `resize`) or "contain" (keep the shape, fit inside, and `letterbox`). `roi`
    is left, top, width and height: shares of the image if none is above 1, and else pixels.
    `bits` is how many of its bits a 16-bit image fills.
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
        if width * height > MAX_PIXELS:
            raise InputError(
                f"{name} is {image.width} x {image.height} px, and would be over "
                f"{MAX_PIXELS // 10**6} megapixels once resized. Cut it up, or use --resize squash."
            )
        return image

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

    def geometry(self, width_height: tuple[int, int], name: str = "A frame") -> Geometry:
        """What `framed` does to an image of that size."""
        x, y, right, bottom = region = self.region_box(width_height, name)
        size, framing = (right - x, bottom - y), self
        if self.pads_first:
            size, corner = self._with_bars(size)
            x, y, framing = x - corner[0], y - corner[1], replace(self, mode="squash")
        (wide, high), (height, width) = framing.resized_width_height(size), self.size
        across, down = size[0] / wide, size[1] / high
        left = x + framing.margin(wide, width) * across
        top = y + framing.margin(high, height) * down
        return Geometry(
            width_height, region, (left, top, left + width * across, top + height * down)
        )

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
        pixels = np.asarray(self.framed(region)).transpose(2, 0, 1).astype(np.float32, order="C")
        pixels /= 255
        pixels -= np.array(self.mean, np.float32)[:, None, None]
        pixels /= np.array(self.std, np.float32)[:, None, None]
        return pixels

    def resized_width_height(self, width_height: tuple[int, int]) -> tuple[int, int]:
        (wide, high), (height, width) = width_height, self.resize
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
            return -(self.letterbox if self.mode == "contain" else Letterbox()).first_bar(
                want - have
            )
        return (have - want) // 2 if self.floor_crop else round((have - want) / 2)
