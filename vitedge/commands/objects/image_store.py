"""Files for the images of a data set, so that none has to stay in memory."""

import hashlib
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageChops, ImageStat

from vitedge.commands.objects.transforms import MAX_LEVELS_APART, swapped
from vitedge.models.framing import USUAL_LEVELS, Framing, usual_preprocessing
from vitedge.runtime.inputs.files import IMAGE_SUFFIXES, INPUT_SUFFIXES, is_clip
from vitedge.runtime.inputs.images import decode
from vitedge.support.cache import stored_image
from vitedge.support.messages import InputError, log

# How deep in a data set's attributes its paths are sought, and how many for each of its items.
MAX_DEPTH, MAX_PATHS_PER_ITEM = 3, 20
_opened = ContextVar[list[Path]]("opened")


class ImageStore:
    """An image's own file serves, if the `dataset` opens or lists it. Any other is cached."""

    def __init__(self, dataset: Any, items: int) -> None:
        self._dataset, self._items, self._has_warned = dataset, items, False

    def file_of(self, picture: Image.Image, opened: Path | None) -> Path:
        def find(wanted: Image.Image) -> Path | None:
            if original:
                return opened if _is_same(original, wanted) else None
            return self._own_files.get(_pixel_digest(wanted))

        original = opened and decode(opened)
        if own := find(picture):
            return own
        if own := find(swapped(picture)):
            raise InputError(
                f"The {type(self._dataset).__name__} reads {own} as BGR, and a bundle reads RGB. "
                "Have it give RGB, and flip the channels inside your module, as with "
                "`pixels.flip(1)`."
            )
        # Where its files are known, they are checked against what it gives.
        if not (opened or self._has_warned) and self._own_files:
            self._has_warned = True
            log.warning(
                "The %s changes its images before its `transform` sees them. The bundle will not, "
                "so give it images that are changed in the same way.",
                type(self._dataset).__name__,
            )
        return stored_image(picture)

    @cached_property
    def _own_files(self) -> dict[bytes, Path]:
        paths, found = dict.fromkeys(_paths_in(self._dataset, MAX_DEPTH)), {}
        for path in paths if len(paths) <= MAX_PATHS_PER_ITEM * self._items else ():
            with suppress(InputError):
                found[_pixel_digest(decode(path))] = path
        return found


@contextmanager
def files_opened() -> Iterator[list[Path]]:
    """The image files that this thread opens within the block, through Python or OpenCV."""
    _listen()
    token = _opened.set(found := list[Path]())
    opencv: Any = sys.modules.get("cv2")
    if imread := getattr(opencv, "imread", None):

        def noting(filename: Any, *arguments: Any, **options: Any) -> Any:
            _note("open", (filename,))
            return imread(filename, *arguments, **options)

        opencv.imread = noting
    try:
        yield found
    finally:
        _opened.reset(token)
        if imread:
            opencv.imread = imread


@cache
def _listen() -> None:
    sys.addaudithook(_note)


def _note(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or (found := _opened.get(None)) is None:
        return
    if isinstance(arguments[0], str | os.PathLike):
        path = Path(arguments[0])
        if path.suffix.lower() in IMAGE_SUFFIXES and path not in found:
            found.append(path)


def _is_same(one: Image.Image, other: Image.Image) -> bool:
    """Two decoders of JPEG round a little differently."""
    if one.size != other.size:
        return False
    return max(ImageStat.Stat(ImageChops.difference(one, other)).mean) <= MAX_LEVELS_APART


def _pixel_digest(picture: Image.Image) -> bytes:
    return hashlib.sha256(repr(picture.size).encode() + picture.tobytes()).digest()[:16]


def _paths_in(holder: Any, depth: int) -> Iterator[Path]:
    for value in getattr(holder, "__dict__", {}).values():
        if isinstance(value, list | tuple):
            firsts = (
                each[0] if isinstance(each, tuple | list) and each else each for each in value
            )
            paths = (Path(each) for each in firsts if isinstance(each, str | os.PathLike))
            yield from (
                x for x in paths if x.name.lower().endswith(INPUT_SUFFIXES) and not is_clip(x)
            )
        elif depth > 1 and hasattr(value, "__getitem__"):
            yield from _paths_in(value, depth - 1)


def levels_of(samples: Sequence[np.ndarray]) -> Framing:
    """The mean and deviation under which prepared images are made of whole levels of 255."""
    for mean, std in USUAL_LEVELS:
        levels = [_levels(pixels, Framing(mean=mean, std=std)) for pixels in samples]
        is_whole = all(abs(each - each.round()).max() < 0.02 for each in levels)
        if is_whole and all(map(_is_in_range, levels)):
            return Framing(mean=mean, std=std)
    if all(pixels.min() >= 0 and pixels.max() <= 1 for pixels in samples):
        return Framing(mean=[0], std=[1])
    raise InputError(
        "The data set gives tensors that are already normalised, and has no `transform` that says "
        "how. Give that transform, or its `mean` and `std`."
    )


def unprepared(pixels: np.ndarray, framing: Framing) -> Image.Image:
    """An image of which the `framing` makes these pixels again. What it cropped is filled in."""
    if not _is_in_range(levels := _levels(pixels, framing)):
        raise InputError(
            "With that `mean` and `std`, the data set's tensors are no images: their levels run "
            f"from {levels.min():.0f} to {levels.max():.0f}. Give those that they were made with."
        )
    ours = framing.applied_to(usual_preprocessing((pixels.shape[1], pixels.shape[2])))
    spare = [max(whole - kept, 0) for whole, kept in zip(ours.resize, ours.size, strict=True)]
    starts = [each // 2 if ours.floor_crop else round(each / 2) for each in spare]
    margins = [(start, each - start) for start, each in zip(starts, spare, strict=True)]
    whole = np.pad(levels.round().clip(0, 255).astype(np.uint8), [(0, 0), *margins], "edge")
    return Image.fromarray(whole.transpose(1, 2, 0))


def _levels(pixels: np.ndarray, framing: Framing) -> np.ndarray:
    mean, std = (
        np.resize(np.array(each, float), 3)[:, None, None] for each in (framing.mean, framing.std)
    )
    return np.asarray(255 * (pixels * std + mean))


def _is_in_range(levels: np.ndarray) -> bool:
    """A bicubic resize of a tensor overshoots a little."""
    return bool(np.mean((levels > -1) & (levels < 256)) > 0.97)
