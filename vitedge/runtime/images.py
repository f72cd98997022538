"""The one image decoder, and the one rule for which files count as images."""

from __future__ import annotations

import os
import struct
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from .errors import InputError, first_line

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp")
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
DECODING_ERRORS = (
    OSError,
    ValueError,
    TypeError,
    SyntaxError,
    struct.error,
    Image.DecompressionBombError,
)


def is_hidden(name: str) -> bool:
    """True for what file managers, archivers and notebooks leave in a folder."""
    return name.startswith(".") or name == "__MACOSX"


def find_images(folder: Path) -> list[Path]:
    """Every image below `folder`, sorted. Links are followed, and each folder is read once."""
    found: list[Path] = []
    visited = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        real = os.path.realpath(parent)
        if real in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not is_hidden(name))
        found += [
            Path(parent, name)
            for name in files
            if name.lower().endswith(IMAGE_SUFFIXES) and not is_hidden(name)
        ]
    return sorted(found)


def expand_paths(paths: list[Path]) -> list[Path]:
    """Files as given, and folders replaced by the images in them."""
    files: list[Path] = []
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist. Give image files or folders of them.")
        images = find_images(path) if path.is_dir() else [path]
        if not images:
            raise InputError(f"{path} holds no images. Use {', '.join(IMAGE_SUFFIXES)} files.")
        files += images
    return files


def decode(path: Path, at_least: int | None = None) -> Image.Image:
    """An upright 8-bit RGB image. `at_least` lets a JPEG decode faster, at about that size."""
    try:
        with Image.open(path) as stored:
            if at_least:
                stored.draft("RGB", (at_least, at_least))
            return _to_rgb(_upright(stored))
    except DECODING_ERRORS as error:
        raise InputError(
            f"{path} cannot be read as an image ({first_line(error)}). Replace or remove it."
        ) from error


def pillow_constant(kind: str, name: str) -> Any:
    """The Pillow of JetPack 5 and 6 is older than these enumerations."""
    return getattr(getattr(Image, kind, Image), name)


def to_8_bits(levels: np.ndarray, bits: int) -> np.ndarray:
    """Pillow would clip at 255 instead of rescaling. Bands keep the working copy small."""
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


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F":
        raise ValueError("floating-point pixels have no known range")
    if image.mode.startswith("I"):
        image = Image.fromarray(to_8_bits(np.asarray(image), 16))
    elif image.mode == "P":
        image = image.convert("RGBA")
    return image if image.mode == "RGB" else image.convert("RGB")
