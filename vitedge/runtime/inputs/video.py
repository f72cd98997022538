"""Reading a clip's frames, through PyAV."""

from __future__ import annotations

from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterator

import numpy as np
from PIL import Image

from ..errors import InputError, VitedgeError, first_line

# FFmpeg also knows playlists, which would have it open other files and hosts.
CONTAINERS = "mov,matroska,avi,mpeg,mpegts,mpegvideo,m4v,h264,hevc,asf,flv"


@dataclass(frozen=True)
class Frame:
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


def frames(path: Path, stride: int = 1) -> Iterator[Frame]:
    """Every `stride`-th frame, from the first."""
    with _opened(path) as stream:
        stream.thread_type = "AUTO"
        pixel_width, start, number = float(stream.sample_aspect_ratio or 1), None, -1
        for number, decoded in enumerate(stream.container.decode(stream)):
            start = decoded.time if start is None else start
            if number % stride == 0:
                seconds = None if decoded.time is None else round(decoded.time - start, 6)
                yield Frame(number, seconds, decoded, pixel_width)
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
