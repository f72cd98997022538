"""The one image decoder."""

from __future__ import annotations

import struct
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..errors import InputError, first_line

# Phones take 200 megapixels, and Pillow's own guard starts at 89.
MAX_PIXELS = 256_000_000
Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
ORIENTATION_TAG = 0x0112
TURNS_TO_UPRIGHT = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
ROWS_AT_ONCE = 64
SENSOR_BITS = 10, 12, 14, 16
# An image that fills no more of its 16 bits would decode nearly black.
LOW_BITS = 12
# How Pillow and OpenCV make grey of red, green and blue.
LUMA_SHARES = 0.299, 0.587, 0.114
DECODING_ERRORS = OSError, ValueError, TypeError, SyntaxError, struct.error


def decode(path: Path, at_least: int | None = None) -> Image.Image:
    """An upright 8-bit RGB image to look at. A model's input is `Preprocessing.decode`."""
    image = as_stored(path, at_least)
    return to_rgb(image, bits_needed(image), str(path))


def as_stored(path: Path, at_least: int | None = None) -> Image.Image:
    """Upright, in its own mode. `at_least` lets a JPEG decode faster, at about that size."""
    try:
        with Image.open(path) as stored:
            if stored.width * stored.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if stored.format == "EPS":
                raise ValueError("it is PostScript, which is a program")
            if stored.mode == "F":
                raise ValueError("floating-point pixels have no known range")
            if at_least:
                stored.draft("RGB", (at_least, at_least))
            is_cut_short = not has_16_bits(stored) and ";16" in str(stored.tile)
            image = _upright(stored)
            if is_cut_short and 0 < np.asarray(image.convert("RGB")).max() < 2 ** (LOW_BITS - 8):
                raise ValueError(
                    f"it is in colour and fills at most {LOW_BITS} of its 16 bits, of which only "
                    "the high 8 can be read. Scale its levels to 8 bits, or to all 16"
                )
            return image
    except Image.DecompressionBombError as error:
        raise InputError(
            f"{path} has over {MAX_PIXELS // 10**6} megapixels. Scale it down, or cut it up."
        ) from error
    except DECODING_ERRORS as error:
        raise InputError(
            f"{path} cannot be read as an image ({first_line(error)}). Replace or remove it."
        ) from error


def pillow_constant(kind: str, name: str) -> Any:
    """The Pillow of JetPack 5 and 6 is older than these enumerations."""
    return getattr(getattr(Image, kind, Image), name)


def has_16_bits(image: Image.Image) -> bool:
    return image.mode.startswith("I")


def bits_needed(image: Image.Image) -> int | None:
    """The least of the depths that cameras have which holds its levels. None for 8 bits."""
    if not has_16_bits(image):
        return None
    most = int(np.asarray(image).max())
    return next((bits for bits in SENSOR_BITS if not most >> bits), 16)


def to_8_bits(levels: np.ndarray, bits: int | None, name: str) -> np.ndarray:
    """Pillow would clip at 255 instead of rescaling. Bands keep the working copy small."""
    most = int(levels.max())
    if bits is None and 0 < most < 2**LOW_BITS:
        raise InputError(
            f"{name} has 16 bits, and no level above {most}, so it is either very dark or from a "
            "camera of 10 or 12 bits. Say which with `vitedge export BUNDLE --bits N` or, for a "
            "frame, with `bits`."
        )
    if most >> (bits := bits or 16):
        raise InputError(
            f"{name} holds {most}, which {bits} bits cannot. If the camera fills the high bits, "
            "give 16 as `bits`, or make the bundle with --bits 16."
        )
    table = (np.arange(2**bits) * 255 / (2**bits - 1)).round().astype(np.uint8)
    scaled = np.empty(levels.shape, np.uint8)
    for row in range(0, len(levels), ROWS_AT_ONCE):
        band = slice(row, row + ROWS_AT_ONCE)
        table.take(levels[band], out=scaled[band], mode="clip")
    return scaled


def _upright(image: Image.Image) -> Image.Image:
    """Pillow's `exif_transpose` also rewrites the metadata, and fails on a camera's odd fields."""
    image.load()  # a TIFF turns itself as it loads, and then drops the tag
    turn = TURNS_TO_UPRIGHT.get(image.getexif().get(ORIENTATION_TAG, 1))
    return image if turn is None else image.transpose(pillow_constant("Transpose", turn))


def to_rgb(image: Image.Image, bits: int | None = None, name: str = "An image") -> Image.Image:
    """`bits` is how many of 16 the camera fills, if that is known."""
    if image.mode == "F":
        raise InputError(f"{name} has floating-point pixels, of no known range. Give 8 or 16 bits.")
    if has_16_bits(image):
        image = Image.fromarray(to_8_bits(np.asarray(image), bits, name))
    elif image.mode == "P":
        image = image.convert("RGBA")
    return image if image.mode == "RGB" else image.convert("RGB")
