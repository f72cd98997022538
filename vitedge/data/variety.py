"""Sets of images that hold less than their number says: blank ones, and repeats."""

from collections import defaultdict
from collections.abc import Sequence

from vitedge.data.duplicates import thumbnails_of
from vitedge.data.folders import ImageFile
from vitedge.data.roles import draw

SAMPLE = 256
MAX_REPEATED_SHARE = 0.05


def calibration_warnings(images: Sequence[ImageFile]) -> list[str]:
    if not images:
        return []
    sample = draw(images, SAMPLE)
    thumbnails = thumbnails_of(sample)
    blank = [at for at, each in enumerate(thumbnails) if each.is_blank]
    different = len({each.levels for each in thumbnails if not each.is_blank})
    if different >= max(len(sample) / 2, 2):
        return []
    fault = f"only {different} of {len(sample)} differ from each other"
    if 2 * len(blank) >= len(sample) - different:
        fault = f"{len(blank)} of {len(sample)} are blank, such as {sample[blank[0]].path}"
    return [
        f"Of the images that calibrate, {fault}. What is fitted to them will not suit real ones. "
        "Give varied images, like those that the model will see."
    ]


def scoring_warnings(images: Sequence[ImageFile]) -> list[str]:
    copies = defaultdict[str, list[ImageFile]](list)
    for image in images:
        copies[image.digest].append(image)
    repeated = [group for group in copies.values() if len(group) > 1]
    if (count := len(images) - len(copies)) <= MAX_REPEATED_SHARE * len(images):
        return []
    first, second, *_ = repeated[0]
    return [
        f"{count} of the {len(images)} scoring images repeat another, as {second.path} does "
        f"{first.path}. That makes the intervals too narrow. Remove the repeats."
    ]
