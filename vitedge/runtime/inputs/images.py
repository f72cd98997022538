"""The one decoder: of image files, of a camera's arrays and, through PyAV, of clips."""

from __future__ import annotations

import re
import struct
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Iterator, Union

import numpy as np
from PIL import Image

from ..errors import InputError, VitedgeError, first_line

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
DEEP_COLOUR = re.compile(r"(RGB[AX]?;16[BLN]|LA;16B)$")
# The modes that Pillow cannot turn straight into RGB, or warns of.
BY_WAY_OF = {"P": "RGBA", "La": "LA", "RGBa": "RGBA"}
# An image of 8 bits, or the levels of one of 16.
Stored = Union[Image.Image, np.ndarray]
DECODING_ERRORS = OSError, ValueError, TypeError, SyntaxError, struct.error
# FFmpeg also knows playlists, which would have it open other files and hosts.
CONTAINERS = "mov,matroska,avi,mpeg,mpegts,mpegvideo,m4v,h264,hevc,asf,flv"


def decode(path: Path, at_least: int | None = None) -> Image.Image:
    """An upright 8-bit RGB image to look at. A model's input is `Preprocessing.decode`."""
    image = as_stored(path, at_least)
    return to_rgb(image, bits_needed(image), str(path))


def as_stored(path: Path, at_least: int | None = None) -> Stored:
    """Upright, at its own depth. `at_least` lets a JPEG decode faster, at about that size."""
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
            return _upright_levels(stored)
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


def has_16_bits(opened: Image.Image) -> bool:
    """Whether a file that is yet to be loaded leaves it open how many of them count."""
    return not _is_scaled_by_header(opened) and (opened.mode.startswith("I") or _is_cut(opened))


def bits_needed(image: Stored) -> int | None:
    """The least of the depths that cameras have which holds its levels. None for 8 bits."""
    if not isinstance(image, np.ndarray):
        return None
    most = int(image.max())
    return next((bits for bits in SENSOR_BITS if not most >> bits), 16)


def as_frame(image: Image.Image) -> np.ndarray:
    """A user's Pillow image in any mode, as its file would be read: grey or RGB, and upright."""
    try:
        found = _upright_levels(image)
        if isinstance(found, np.ndarray):
            return found
        return np.asarray(found if found.mode in ("L", "RGB") else to_rgb(found))
    except DECODING_ERRORS as error:
        raise InputError(
            f"A frame of the mode {image.mode} cannot be read ({first_line(error)}). Give RGB."
        ) from error


def _upright_levels(image: Image.Image) -> Stored:
    is_scaled, low = _is_scaled_by_header(image), _low_bytes(image) if _is_cut(image) else None
    upright = _upright(image)
    if low is not None:
        high = np.asarray(upright, np.uint16)
        return np.asarray(high[:, :, :3] << 8 | low[:, :, :3])
    if not upright.mode.startswith("I"):
        return upright
    levels = np.asarray(upright)
    if levels.min() < 0 or levels.max() >> 16:
        raise ValueError("its levels are signed, or have over 16 bits")
    levels = levels.astype(np.uint16)
    return Image.fromarray(to_8_bits(levels, 16, "")) if is_scaled else levels


def _tiles(opened: Image.Image) -> list[Any]:
    """What Pillow is yet to decode, each as a decoder, a box, an offset and its arguments."""
    return list(getattr(opened, "tile", None) or ())


def _is_scaled_by_header(opened: Image.Image) -> bool:
    """A PGM or PPM file may name its highest level, and Pillow then stretches that to white."""
    tiles = (tile for tile in _tiles(opened) if tile[0] in ("ppm", "ppm_plain"))
    return any(tile[3][-1] != 65535 for tile in tiles)


def _is_cut(opened: Image.Image) -> bool:
    """Of 16 bits in colour, Pillow keeps only the high 8."""
    layouts = [_raw_layout(tile) for tile in _tiles(opened)]
    is_in_a_file = bool(layouts and getattr(opened, "filename", ""))
    return is_in_a_file and all(map(DEEP_COLOUR.match, layouts))


def _raw_layout(tile: Any) -> str:
    decoder, _, _, arguments = tile
    if decoder == "ppm" and arguments == ("RGB", 65535):
        return "RGB;16B"
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)


def _low_bytes(opened: Any) -> np.ndarray:
    """They are the high ones of the same file, read with the other byte order."""

    def reading(tile: Any, layout: str) -> Any:
        decoder, box, offset, arguments = tile
        rest = arguments[1:] if isinstance(arguments, tuple) and decoder != "ppm" else ()
        fields = "raw" if decoder == "ppm" else decoder, box, offset, (layout, *rest)
        return tile._make(fields) if hasattr(tile, "_make") else fields

    tiles, layout = _tiles(opened), _raw_layout(opened.tile[0])
    opened.tile = [reading(tile, layout) for tile in tiles]
    other = "RGBA" if layout == "LA;16B" else layout[:-1] + ("L" if layout[-1] == "B" else "B")
    again: Any
    with Image.open(opened.filename) as again:
        again.tile = [reading(tile, other) for tile in tiles]
        levels = np.asarray(_upright(again))
    # No layout gives the low byte of grey with alpha, but all four bytes can be read as colours.
    return levels[:, :, [1, 1, 1]] if layout == "LA;16B" else levels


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


def to_rgb(image: Stored, bits: int | None = None, name: str = "An image") -> Image.Image:
    """`bits` is how many of 16 the camera fills, if that is known."""
    if isinstance(image, np.ndarray) or image.mode.startswith("I"):
        image = Image.fromarray(to_8_bits(np.asarray(image), bits, name))
    if image.mode == "F":
        raise InputError(f"{name} has floating-point pixels, of no known range. Give 8 or 16 bits.")
    if image.mode in BY_WAY_OF:
        image = image.convert(BY_WAY_OF[image.mode])
    return image if image.mode == "RGB" else image.convert("RGB")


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
            "or 4 channels last. For a file's path, use `predict_file`."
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


@dataclass(frozen=True)
class ClipFrame:
    """`number` counts from 0. `seconds` are from the first frame, if the clip has times."""

    number: int
    seconds: float | None
    _decoded: Any
    _pixel_width: float

    def image(self) -> Image.Image:
        """As a player shows it: with square pixels, and upright."""
        width = round(self._decoded.width * self._pixel_width)
        levels = self._decoded.to_ndarray(format="rgb24", width=width)
        turns = round(getattr(self._decoded, "rotation", 0) / 90)  # PyAV tells it from 14.1 on
        return Image.fromarray(np.ascontiguousarray(np.rot90(levels, turns)))


def frames(path: Path, stride: int = 1) -> Iterator[ClipFrame]:
    """Every `stride`-th frame, from the first."""
    with _opened(path) as stream:
        stream.thread_type = "AUTO"
        pixel_width, start, number = float(stream.sample_aspect_ratio or 1), None, -1
        for number, decoded in enumerate(stream.container.decode(stream)):
            start = decoded.time if start is None else start
            if number % stride == 0:
                seconds = None if decoded.time is None else round(decoded.time - start, 6)
                yield ClipFrame(number, seconds, decoded, pixel_width)
        if number < 0:
            raise ValueError("it has no frames")


def count_frames(path: Path) -> int:
    """Without decoding, so a clip that was trimmed may show a few less."""
    with _opened(path) as stream:
        return sum(packet.size > 0 for packet in stream.container.demux(stream))


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        import av
    except ImportError as error:
        raise VitedgeError(f"{path} is a clip, which needs PyAV. Run `pip install av`.") from error
    options = {"format_whitelist": CONTAINERS}
    try:
        with open(path, "rb") as file, av.open(file, "r", container_options=options) as container:
            if not container.streams.video:
                raise ValueError("it has no video")
            yield container.streams.video[0]
    except (av.FFmpegError, OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise InputError(
            f"{path} cannot be read as a clip ({cause}). Replace or remove it."
        ) from error
