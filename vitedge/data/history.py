"""The images that a model was made with, and telling them again under another name or format."""

import base64
import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from vitedge.data.copies import NEARER, near_pairs
from vitedge.data.duplicates import THUMBNAIL_SIDE, orientations, patterns_of, thumbnails_of
from vitedge.data.folders import ImageFile
from vitedge.runtime.hashing import content_key
from vitedge.runtime.inputs.files import is_clip

FINGERPRINT_BITS = 256
# Two thumbnails that correlate as copies do differ in about 8 bits.
MAX_DIFFERING_BITS = 13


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
