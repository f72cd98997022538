"""Grouping copies of one picture: resized, saved again, slightly brighter, mirrored or turned."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from PIL import Image
from scipy.cluster.hierarchy import DisjointSet

from vitedge.data.folders import ImageFile
from vitedge.runtime.inputs.files import is_clip
from vitedge.runtime.inputs.images import decode
from vitedge.runtime.inputs.prefetch import prefetch

THUMBNAIL_SIDE = 16
MIN_CORRELATION = 0.995
# Turning gives seven more chances of a false match, so those get this share of the leeway.
TURNED_LEEWAY = 0.2
# A covered lens leaves only the sensor's noise. A standard deviation, in levels of 255.
MIN_CONTRAST = 1.5
ROWS_AT_ONCE = 256
THUMBNAILS_KEPT = 50_000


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
