"""How a model wants its images: the record that travels with the weights."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..errors import InputError
from .images import MAX_PIXELS, decode, pillow_constant


@dataclass(frozen=True)
class Preprocessing:
    """Cut out `roi`, resize to `resize`, crop the centre to `size`, scale to 0..1, normalise.

    Sizes are (height, width). `mode` is "squash" (both sides become `resize`), "cover" (keep the
    shape and fill `resize`) or "contain" (keep the shape, fit inside, pad with the mean). `roi`
    is left, top, width and height: shares of the image if none is above 1, and else pixels.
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

    @classmethod
    def from_dict(cls, record: dict[str, Any]) -> Preprocessing:
        fields: dict[str, Any] = {
            key: tuple(value) if isinstance(value, list) else value for key, value in record.items()
        }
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

    def load(self, path: Path) -> np.ndarray:
        return self.normalised(self.region(decode(path), str(path)))

    def apply(self, image: Image.Image) -> np.ndarray:
        """An RGB or grey image as float32, channels first."""
        return self.normalised(self.region(image, "A frame"))

    def region(self, image: Image.Image, name: str) -> Image.Image:
        """The region of interest, or all of the image."""
        image = self._cut_out(image, name)
        width, height = self._resized_width_height(image)
        if width * height > MAX_PIXELS:
            raise InputError(
                f"{name} is {image.width} x {image.height} px, and would be over "
                f"{MAX_PIXELS // 10**6} megapixels once resized. Cut it up, or use --resize squash."
            )
        return image

    def _cut_out(self, image: Image.Image, name: str) -> Image.Image:
        if not self.roi:
            return image
        least = self.least_width_height
        if image.width < least[0] or image.height < least[1]:
            raise InputError(
                f"{name} is {image.width} x {image.height} px, and the region of interest reaches "
                f"to {least[0]} x {least[1]}. Give whole images from the same camera."
            )
        left, top, width, height = self.roi
        across, down = image.size if max(self.roi) <= 1 else (1, 1)
        x, y = min(round(left * across), image.width - 1), min(round(top * down), image.height - 1)
        right, bottom = round((left + width) * across), round((top + height) * down)
        return image.crop((x, y, max(right, x + 1), max(bottom, y + 1)))

    def normalised(self, image: Image.Image) -> np.ndarray:
        """The region of interest as the model's input."""
        resample = pillow_constant("Resampling", self.interpolation.upper())
        image = image.resize(self._resized_width_height(image), resample)
        height, width = self.size
        # A crop larger than the resized image is padded with black, as torchvision's is.
        padding = self.mean if self.mode == "contain" else (0, 0, 0)
        frame = Image.new("RGB", (width, height), tuple(round(255 * level) for level in padding))
        frame.paste(image, (-self._margin(image.width, width), -self._margin(image.height, height)))
        pixels = np.asarray(frame).transpose(2, 0, 1).astype(np.float32, order="C")
        pixels /= 255
        pixels -= np.array(self.mean, np.float32)[:, None, None]
        pixels /= np.array(self.std, np.float32)[:, None, None]
        return pixels

    def _resized_width_height(self, image: Image.Image) -> tuple[int, int]:
        height, width = self.resize
        if self.mode == "squash":
            return width, height
        # timm rounds the other side in these two cases, and floors it when covering a square.
        if self.mode == "contain" or height != width:
            ratios = image.height / height, image.width / width
            ratio = max(ratios) if self.mode == "contain" else min(ratios)
            return max(1, round(image.width / ratio)), max(1, round(image.height / ratio))
        if image.width <= image.height:
            return width, width * image.height // image.width
        return height * image.width // image.height, height

    def _margin(self, have: int, want: int) -> int:
        if have < want:
            return -((want - have) // 2)
        return (have - want) // 2 if self.floor_crop else round((have - want) / 2)
