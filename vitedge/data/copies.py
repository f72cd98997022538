"""Keeping what scores out of what fits: copies of an image, and other photos of one part."""

from collections.abc import Iterator, Sequence

import numpy as np

from vitedge.data.duplicates import (
    MIN_CORRELATION,
    ROWS_AT_ONCE,
    orientations,
    patterns_of,
    thumbnails_of,
)
from vitedge.data.folders import ImageFile
from vitedge.runtime.inputs.files import is_clip
from vitedge.runtime.inputs.images import decode
from vitedge.support.progress import log, track

# Under a fixed camera all images are near each other. So a copy must also be this many times nearer
# than the image that comes `NEIGHBOURS` places after it.
NEARER, NEIGHBOURS = 3, 5
# The squared distance between two patterns that have `MIN_CORRELATION`, and float32's error in it.
MAX_SQUARE, ROUNDING = 2 - 2 * MIN_CORRELATION, 1e-6
DISTANCES_AT_ONCE = 1_000_000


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
    _warn(same, "%s is the same image as %s (%d such). They only score.")
    _warn(alike, "%s looks like a copy of %s, which scores (%d such). It is left out.")
    parts = {image.group for image in score if image.group}
    if shared := sorted(parts.intersection(image.group for image in pool)):
        log.warning(
            "The part '%s' has photos on both sides (%d such). Those that do not score were left "
            "out.",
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
    starts = track(range(0, len(images), ROWS_AT_ONCE), "Looking for copies")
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
