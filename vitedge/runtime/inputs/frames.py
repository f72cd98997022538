"""A camera's array as an image."""

from __future__ import annotations

import numpy as np
from PIL import Image

from ..errors import InputError
from .images import to_8_bits

# Pillow's names for the layouts, by order and number of channels. A fourth channel is ignored.
LAYOUTS = {("rgb", 3): "RGB", ("bgr", 3): "BGR", ("rgb", 4): "RGBX", ("bgr", 4): "BGRX"}


def frame_image(frame: np.ndarray, order: str, bits: int | None) -> Image.Image:
    """Grey stays grey: it resizes to the same values in a third of the time."""
    frame, order = np.asarray(frame), order.lower()
    if frame.ndim == 3 and frame.shape[2] == 1:
        frame = frame[:, :, 0]
    if order not in ("rgb", "bgr"):
        raise InputError(f"The channel order is '{order}'. Give 'rgb' or 'bgr'.")
    if not frame.size or (frame.ndim != 2 and frame.shape[2:] not in ((3,), (4,))):
        raise InputError(
            f"A frame has the shape {frame.shape}. Give one image as height x width, with 1, 3 "
            "or 4 channels last."
        )
    levels = np.ascontiguousarray(_eight_bit(frame, bits))
    if levels.ndim == 2:
        return Image.fromarray(levels)
    height, width, channels = levels.shape
    return Image.frombytes("RGB", (width, height), levels, "raw", LAYOUTS[order, channels])


def _eight_bit(frame: np.ndarray, bits: int | None) -> np.ndarray:
    stored = 8 * frame.dtype.itemsize
    if frame.dtype.kind != "u" or stored > 16:
        raise InputError(
            f"A frame holds {frame.dtype}, whose range is unknown. Give uint8 or uint16."
        )
    bits = stored if bits is None else bits
    if not 8 <= bits <= stored:
        raise InputError(f"`bits` is {bits} for a {frame.dtype} frame. Give 8 to {stored}.")
    if bits < stored and int(frame.max()) >> bits:
        raise InputError(
            f"A frame holds {frame.max()}, which {bits} bits cannot. If the camera fills the high "
            "bits, leave `bits` out."
        )
    return frame if stored == 8 else to_8_bits(frame, bits)
