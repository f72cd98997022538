"""Grouping copies of one picture: resized, saved again, or slightly brighter."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from PIL import Image
from scipy.cluster.hierarchy import DisjointSet

from vitedge.data.folders import ImageFile
from vitedge.runtime.inputs.files import is_clip
from vitedge.runtime.inputs.images import decode
from vitedge.runtime.inputs.prefetch import prefetch

THUMBNAIL_SIDE = 16
MIN_CORRELATION = 0.995
ROWS_AT_ONCE = 256


def identical_groups(images: Sequence[ImageFile]) -> list[list[ImageFile]]:
    groups = defaultdict(list)
    for image in images:
        groups[image.digest].append(image)
    return list(groups.values())


def lookalike_groups(images: Sequence[ImageFile]) -> list[list[ImageFile]]:
    copies = identical_groups(images)
    if is_clip(images[0].path):
        return copies
    patterns = np.stack(list(prefetch(_pattern, (group[0] for group in copies))))
    linked = DisjointSet(range(len(copies)))
    for start in range(0, len(copies), ROWS_AT_ONCE):
        alike = patterns[start : start + ROWS_AT_ONCE] @ patterns.T >= MIN_CORRELATION
        for row, column in np.argwhere(alike).tolist():
            linked.merge(start + row, column)
    return [[image for at in sorted(subset) for image in copies[at]] for subset in linked.subsets()]


def _pattern(image: ImageFile) -> np.ndarray:
    """A grey thumbnail of zero mean and unit length; all zeros for a featureless image."""
    grey = decode(image.path, at_least=8 * THUMBNAIL_SIDE).convert("L")
    thumbnail = grey.resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.BOX)
    levels = np.asarray(thumbnail, np.float32).ravel()
    levels -= levels.mean()
    return levels / max(float(np.linalg.norm(levels)), THUMBNAIL_SIDE)
