"""A camera's array, which stays where it is until it is resized."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Union

import numpy as np
from PIL import Image

from ..errors import InputError
from .images import as_frame, to_8_bits


@dataclass(frozen=True)
class CameraFrame:
    """It is measured and cropped as a Pillow image is. Of four channels, the last is ignored."""

    levels: np.ndarray
    is_bgr: bool

    @property
    def width(self) -> int:
        return int(self.levels.shape[1])

    @property
    def height(self) -> int:
        return int(self.levels.shape[0])

    @property
    def size(self) -> tuple[int, int]:
        return self.width, self.height

    def crop(self, box: tuple[int, int, int, int]) -> CameraFrame:
        left, top, right, bottom = box
        return replace(self, levels=self.levels[top:bottom, left:right])

    def copied(self) -> Image.Image:
        """With the channels in the frame's own order. Grey stays grey, which resizes faster."""
        levels = np.ascontiguousarray(self.levels)
        if levels.ndim == 2:
            return Image.fromarray(levels)
        return Image.frombytes("RGB", self.size, levels, "raw", "RGBX"[: levels.shape[2]])


Picture = Union[Image.Image, CameraFrame]
# As a user gives one.
Frame = Union[np.ndarray, Image.Image]


def camera_frame(
    frame: Frame, order: str, bits: int | None, usual_bits: int | None = None
) -> CameraFrame:
    """`usual_bits` are those of a 16-bit frame that comes with no `bits`."""
    frame = as_frame(frame) if isinstance(frame, Image.Image) else np.asarray(frame)
    order = order.lower()
    if frame.ndim == 3 and frame.shape[2] == 1:
        frame = frame[:, :, 0]
    if order not in ("rgb", "bgr"):
        raise InputError(f"The channel order is '{order}'. Give 'rgb' or 'bgr'.")
    if not frame.size or (frame.ndim != 2 and frame.shape[2:] not in ((3,), (4,))):
        raise InputError(
            f"A frame has the shape {frame.shape}. Give one image as height x width, with 1, 3 "
            "or 4 channels last."
        )
    levels, is_bgr = _eight_bit(frame, bits, usual_bits), order == "bgr" and frame.ndim == 3
    # `frame[:, :, ::-1]` is a view, which NumPy would copy byte by byte.
    if levels.shape[2:] == (3,) and levels.strides[2] < 0:
        return CameraFrame(levels[:, :, ::-1], not is_bgr)
    return CameraFrame(levels, is_bgr)


def _eight_bit(frame: np.ndarray, bits: int | None, usual_bits: int | None) -> np.ndarray:
    stored = 8 * frame.dtype.itemsize
    if frame.dtype.kind != "u" or stored > 16:
        raise InputError(
            f"A frame holds {frame.dtype}, whose range is unknown. Give uint8 or uint16."
        )
    if bits is not None and not 8 <= bits <= stored:
        raise InputError(f"`bits` is {bits} for a {frame.dtype} frame. Give 8 to {stored}.")
    return frame if stored == 8 else to_8_bits(frame, bits or usual_bits, "A frame")
