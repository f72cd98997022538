"""Keeping what scores out of what fits: copies of an image, and other photos of one part.

A copy may be resized, saved again, slightly brighter, mirrored or turned. A photo's part or lot is
read from its path.
"""

import base64
import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from PIL import Image
from scipy.cluster.hierarchy import DisjointSet

from vitedge.data.folders import ImageFile
from vitedge.data.named_files import composed
from vitedge.runtime.inputs.files import is_clip
from vitedge.runtime.inputs.images import decode
from vitedge.runtime.machine import prefetch
from vitedge.runtime.manifest import content_key
from vitedge.support.messages import InputError, log, track

THUMBNAIL_SIDE = 16
MIN_CORRELATION = 0.995
# Turning gives seven more chances of a false match, so those get this share of the leeway.
TURNED_LEEWAY = 0.2
# A covered lens leaves only the sensor's noise. A standard deviation, in levels of 255.
MIN_CONTRAST = 1.5
ROWS_AT_ONCE = 256
THUMBNAILS_KEPT = 50_000
BY_FOLDER, NONE = "folder", "none"
# Under a fixed camera all images are near each other. So a copy must also be this many times nearer
# than the image that comes `NEIGHBOURS` places after it.
NEARER, NEIGHBOURS = 3, 5
# The squared distance between two patterns that have `MIN_CORRELATION`, and float32's error in it.
MAX_SQUARE, ROUNDING = 2 - 2 * MIN_CORRELATION, 1e-6
DISTANCES_AT_ONCE = 1_000_000
FINGERPRINT_BITS = 256
# Two thumbnails that correlate as copies do differ in about 8 bits.
MAX_DIFFERING_BITS = 13


def identical_groups(images: Sequence[ImageFile]) -> list[list[ImageFile]]:
    groups = defaultdict(list)
    for image in images:
        groups[image.digest].append(image)
    return list(groups.values())


def lookalike_groups(images: Sequence[ImageFile]) -> list[list[ImageFile]]:
    copies = identical_groups(images)
    if is_clip(images[0].path):
        return copies
    patterns = patterns_of([group[0] for group in copies])
    linked = DisjointSet(range(len(copies)))
    for start in range(0, len(copies), ROWS_AT_ONCE):
        for turned, leeway in orientations(patterns[start : start + ROWS_AT_ONCE]):
            alike = turned @ patterns[start:].T >= 1 - leeway * (1 - MIN_CORRELATION)
            for row, column in np.argwhere(alike).tolist():
                linked.merge(start + row, start + column)
    return [[image for at in sorted(subset) for image in copies[at]] for subset in linked.subsets()]


def nearest_pairs(images: Sequence[ImageFile]) -> list[tuple[int, int]]:
    """The place of each with those of the few that look most like it. The most alike come first."""
    patterns, found = patterns_of(images), list[tuple[float, int, int]]()
    for start in range(0, len(images), ROWS_AT_ONCE):
        for row, alike in enumerate(patterns[start : start + ROWS_AT_ONCE] @ patterns.T, start):
            found += [(-alike[at], row, at) for at in np.argsort(-alike)[:NEIGHBOURS].tolist()]
    return [(one, other) for _, one, other in sorted(found)]


@dataclass(frozen=True)
class Thumbnail:
    """Grey, and antialiased, so that it varies little with an image's size."""

    levels: bytes
    is_blank: bool


def thumbnails_of(images: Sequence[ImageFile]) -> list[Thumbnail]:
    return list(prefetch(_thumbnail, images))


def patterns_of(images: Sequence[ImageFile]) -> np.ndarray:
    """Thumbnails of zero mean and unit length, or shorter for a featureless image."""
    levels = (each.levels for each in thumbnails_of(images))
    rows = np.frombuffer(b"".join(levels), np.uint8).reshape(len(images), -1).astype(np.float32)
    rows -= rows.mean(1, keepdims=True)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True).clip(min=THUMBNAIL_SIDE)
    return rows


def orientations(patterns: np.ndarray) -> Iterator[tuple[np.ndarray, float]]:
    """As they are, and then as augmentation mirrors and turns them. Each comes with its leeway."""
    squares = patterns.reshape(-1, THUMBNAIL_SIDE, THUMBNAIL_SIDE)
    for at in range(8):
        turned = np.rot90(squares if at < 4 else squares[:, ::-1], at, (1, 2))
        yield turned.reshape(patterns.shape), TURNED_LEEWAY if at else 1


@lru_cache(maxsize=THUMBNAILS_KEPT)
def _thumbnail(image: ImageFile) -> Thumbnail:
    grey = decode(image.path, at_least=8 * THUMBNAIL_SIDE).convert("L")
    small = grey.resize((THUMBNAIL_SIDE,) * 2, Image.Resampling.LANCZOS)
    larger = grey.resize((4 * THUMBNAIL_SIDE,) * 2, Image.Resampling.BOX)
    return Thumbnail(small.tobytes(), bool(np.asarray(larger).std() < MIN_CONTRAST))


@dataclass(frozen=True)
class Grouping:
    """`pattern` is `folder`, or one to find in the path below the class folder.

    One that `is_remembered` came with a bundle, and newer images need not be named by it.
    """

    pattern: str | None = None
    is_remembered: bool = False

    @classmethod
    def of(cls, given: str | None, remembered: str | None) -> Self:
        if given is None:
            return cls(remembered, True)
        return cls(None if given == NONE else given)

    def compiled(self) -> re.Pattern[str] | None:
        if self.pattern is None:
            return None
        try:
            return re.compile("^([^/]+)/" if self.pattern == BY_FOLDER else self.pattern)
        except re.error as error:
            raise InputError(
                f"--group-by '{self.pattern}' is no regular expression ({error}). Give `folder`, "
                "or a pattern such as 'lot[0-9]+'."
            ) from error


def with_groups(images: Sequence[ImageFile], root: Path, grouping: Grouping) -> list[ImageFile]:
    if (pattern := grouping.compiled()) is None:
        return list(images)
    if not all(image.path.is_relative_to(root) for image in images):  # a table kept apart
        images = [replace(image, path=image.path.absolute()) for image in images]
        root = Path(os.path.commonpath([image.path.parent for image in images]))
    grouped = []
    for image in images:
        parts = image.path.relative_to(root).parts
        below = "/".join(parts[composed(parts[0]) == image.class_name :])
        found = pattern.search(below)
        group = found and found[min(1, pattern.groups)]
        if not group and image.class_name and not grouping.is_remembered:
            raise InputError(
                f"--group-by '{grouping.pattern}' finds no part or lot in {image.path}. Give a "
                "pattern that every file's name has, or `folder` if each has a subfolder in its "
                "class."
            )
        grouped.append(replace(image, group=group or ""))
    return grouped


def apart_from(score: Sequence[ImageFile], pool: Sequence[ImageFile]) -> list[ImageFile]:
    """`pool` without what also scores. What was left out is named."""
    scored = {image.digest: image for image in score}
    same = {image: scored[image.digest] for image in pool if image.digest in scored}
    alike = {}
    for image, other in _lookalikes([*scored.values()], [i for i in pool if i not in same]):
        if _has_same_pixels(image, other):
            same[image] = other
        elif image.class_name in ("", other.class_name) and not thumbnails_of([image])[0].is_blank:
            alike[image] = other
    _warn(same, "%s is the same image as %s (%d such). They serve only as test images.")
    _warn(alike, "%s looks like a copy of %s, a test image (%d such). It is left out.")
    parts = {image.group for image in score if image.group}
    if shared := sorted(parts.intersection(image.group for image in pool)):
        log.warning(
            "The part '%s' has photos on both sides (%d such). Its training images were left out.",
            *(shared[0], len(shared)),
        )
    copies = same | alike
    return [image for image in pool if image not in copies and image.group not in parts]


def _lookalikes(
    score: Sequence[ImageFile], pool: Sequence[ImageFile]
) -> Iterator[tuple[ImageFile, ImageFile]]:
    """Images of the pool, each with one that scores, by their thumbnails."""
    if not pool or is_clip(pool[0].path) or is_clip(score[0].path):
        return
    images = [*pool, *score]
    starts = track(
        range(0, len(images), ROWS_AT_ONCE),
        "Looking for copies",
        "images",
        len(images),
        ROWS_AT_ONCE,
    )
    patterns = np.concatenate([patterns_of(images[at : at + ROWS_AT_ONCE]) for at in starts])
    for turned, leeway in orientations(patterns[len(pool) :]):
        pairs = near_pairs(patterns[: len(pool)], turned, leeway * MAX_SQUARE, NEARER**2, ROUNDING)
        yield from ((pool[one], score[other]) for one, other in pairs)


def near_pairs(
    known: np.ndarray, new: np.ndarray, max_square: float, ratio: float, slack: float
) -> Iterator[tuple[int, int]]:
    """The places of a `known` row and of a `new` one, by Lowe's ratio test on their squares."""
    rows = np.concatenate([known, new], dtype=np.float32)
    lengths, first = np.einsum("ij,ij->i", rows, rows), len(known)
    step, rank = max(DISTANCES_AT_ONCE // len(rows), 1), min(NEIGHBOURS + 1, len(rows) - 1)
    for start in range(first, len(rows), step):
        some = slice(start, start + step)
        squares = -2 * rows[some] @ rows.T
        squares += lengths
        squares += lengths[some, None]
        for row in np.flatnonzero(squares[:, :first].min(1) < max_square).tolist():
            further = np.partition(squares[row], rank)[rank] / ratio
            limit = min(max_square, further if len(rows) > 2 else max_square)
            for column in np.flatnonzero(squares[row, :first] < limit - slack).tolist():
                yield column, start + row - first


def _has_same_pixels(one: ImageFile, other: ImageFile) -> bool:
    return np.array_equal(np.asarray(decode(one.path)), np.asarray(decode(other.path)))


def _warn(pairs: dict[ImageFile, ImageFile], message: str) -> None:
    if pairs:
        image, other = next(iter(pairs.items()))
        log.warning(message, image.path, other.path, len(pairs))


class Mark(NamedTuple):
    """Hashes of an image's looks, class and group. What it lacks is empty."""

    fingerprint: str
    label: str
    group: str


@dataclass(frozen=True)
class History:
    """`fitted` are the digests of all images that shaped a model, or set its thresholds.

    `learned` are those whose labels trained it. Unless it `is_whole`, the model was also trained
    before vitedge had it, perhaps on the same images.
    """

    fitted: Collection[str]
    learned: Collection[str]
    marks: Mapping[str, Mark]
    is_whole: bool

    def fitted_among(self, images: Sequence[ImageFile]) -> set[ImageFile]:
        return self._related(images, set(self.fitted))

    def learned_among(self, images: Sequence[ImageFile]) -> set[ImageFile]:
        return self._related(images, set(self.learned))

    def _related(self, images: Sequence[ImageFile], digests: set[str]) -> set[ImageFile]:
        """Those very images, their near copies, and other photos of the same parts."""
        found = {image for image in images if image.digest in digests or image.clip in digests}
        marks = [self.marks[digest] for digest in digests if digest in self.marks]
        found |= _near_copies([image for image in images if image not in found], marks)
        groups = {mark.group for mark in marks} | {_key(image.group) for image in found}
        return found | {image for image in images if image.group and _key(image.group) in groups}


def marks_of(images: Sequence[ImageFile]) -> dict[str, Mark]:
    prints = {}
    if some := _with_looks(images):
        rows = np.packbits(_bits(patterns_of(some)), axis=1)
        prints = {x: base64.b64encode(row).decode() for x, row in zip(some, rows, strict=True)}
    return {x.digest: Mark(prints.get(x, ""), _key(x.class_name), _key(x.group)) for x in images}


def _near_copies(images: Sequence[ImageFile], marks: Sequence[Mark]) -> set[ImageFile]:
    """A defect may look just like a good part, so one of another class is no copy."""
    marks = [mark for mark in marks if mark.fingerprint]
    if not (marks and (images := _with_looks(images))):
        return set()
    packed = np.frombuffer(b"".join(base64.b64decode(mark.fingerprint) for mark in marks), np.uint8)
    known = np.unpackbits(packed).reshape(len(marks), -1)
    pairs: list[tuple[int, int]] = []
    for turned, leeway in orientations(patterns_of(images)):
        most = round(MAX_DIFFERING_BITS * leeway**0.5)
        pairs += near_pairs(known, _bits(turned), most + 1, NEARER, 1)
    found = ((marks[one].label, images[other]) for one, other in pairs)
    return {x for label, x in found if not (label and x.class_name) or label == _key(x.class_name)}


def _with_looks(images: Sequence[ImageFile]) -> list[ImageFile]:
    """A clip has no fingerprint, and neither has a blank frame."""
    images = [image for image in images if not is_clip(image.path)]
    return [x for x, small in zip(images, thumbnails_of(images), strict=True) if not small.is_blank]


def _bits(patterns: np.ndarray) -> np.ndarray:
    """SimHash (Charikar, 2002): the side of each of some fixed planes that a thumbnail lies on."""
    return np.asarray(patterns @ _planes() > 0)


@cache
def _planes() -> np.ndarray:
    """Stored fingerprints depend on them, so they come from no library's random numbers."""
    stream = hashlib.shake_256(b"vitedge").digest(THUMBNAIL_SIDE**2 * FINGERPRINT_BITS)
    return np.frombuffer(stream, np.uint8).reshape(-1, FINGERPRINT_BITS) - np.float32(127.5)


def _key(name: str) -> str:
    return name and content_key(name)[:12]
