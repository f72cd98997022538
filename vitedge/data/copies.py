"""Keeping what scores out of what fits: copies of an image, and other photos of one part."""

from collections.abc import Iterator, Sequence

import numpy as np

from vitedge.data.duplicates import MIN_CORRELATION, ROWS_AT_ONCE, patterns_of, thumbnails_of
from vitedge.data.folders import ImageFile
from vitedge.runtime.inputs.files import is_clip
from vitedge.runtime.inputs.images import decode
from vitedge.support.progress import log, track

# Under a fixed camera all images are near each other. So a copy must also be this many times nearer
# than the image that comes `NEIGHBOURS` places after it.
NEARER, NEIGHBOURS = 3, 5
# The squared distance between two patterns that have `MIN_CORRELATION`, and float32's error in it.
MAX_SQUARE, ROUNDING = 2 - 2 * MIN_CORRELATION, 1e-6
DISTANCES_AT_ONCE = 4_000_000


def apart_from(score: Sequence[ImageFile], pool: Sequence[ImageFile]) -> list[ImageFile]:
    """`pool` without what also scores. An image that only looks like a copy is named, and stays."""
    scored = {image.digest: image for image in score}
    same = {image: scored[image.digest] for image in pool if image.digest in scored}
    alike = {}
    for image, other in _lookalikes([*scored.values()], [i for i in pool if i not in same]):
        if _has_same_pixels(image, other):
            same[image] = other
        elif image.class_name in ("", other.class_name) and not thumbnails_of([image])[0].is_blank:
            alike[image] = other
    _warn(same, "%s is the same image as %s (%d such). They only score.")
    _warn(
        alike,
        "%s looks like a copy of %s, which scores (%d such). If it is one, the score is too good: "
        "remove it.",
    )
    parts = {image.group for image in score if image.group}
    if shared := sorted(parts.intersection(image.group for image in pool)):
        log.warning(
            "The part '%s' has photos on both sides (%d such). Those that do not score were left "
            "out.",
            *(shared[0], len(shared)),
        )
    return [image for image in pool if image not in same and image.group not in parts]


def _lookalikes(
    score: Sequence[ImageFile], pool: Sequence[ImageFile]
) -> Iterator[tuple[ImageFile, ImageFile]]:
    """Images of the pool, each with one that scores, by Lowe's ratio test on their thumbnails."""
    if not pool or is_clip(pool[0].path) or is_clip(score[0].path):
        return
    images = [*pool, *score]
    starts = track(range(0, len(images), ROWS_AT_ONCE), "Looking for copies")
    patterns = np.concatenate(
        [patterns_of(images[at : at + ROWS_AT_ONCE], antialiased=True) for at in starts]
    )
    lengths = np.square(patterns).sum(1)
    step, rank = max(DISTANCES_AT_ONCE // len(images), 1), min(NEIGHBOURS + 1, len(images) - 1)
    for start in range(len(pool), len(images), step):
        rows = slice(start, start + step)
        squares = lengths[rows, None] + lengths - 2 * patterns[rows] @ patterns.T
        for row in np.flatnonzero(squares[:, : len(pool)].min(1) < MAX_SQUARE).tolist():
            further = np.partition(squares[row], rank)[rank] / NEARER**2
            limit = min(MAX_SQUARE, further if len(images) > 2 else MAX_SQUARE)
            for column in np.flatnonzero(squares[row, : len(pool)] < limit - ROUNDING).tolist():
                yield pool[column], images[start + row]


def _has_same_pixels(one: ImageFile, other: ImageFile) -> bool:
    return np.array_equal(np.asarray(decode(one.path)), np.asarray(decode(other.path)))


def _warn(pairs: dict[ImageFile, ImageFile], message: str) -> None:
    if pairs:
        image, other = next(iter(pairs.items()))
        log.warning(message, image.path, other.path, len(pairs))
