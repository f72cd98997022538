"""Calibration images that hold less than their number says: blank ones, and repeats."""

from collections.abc import Sequence

from vitedge.data.duplicates import thumbnails_of
from vitedge.data.folders import ImageFile
from vitedge.data.roles import draw
from vitedge.support.errors import InputError

SAMPLE = 256


def check_calibration(images: Sequence[ImageFile], real: Sequence[ImageFile]) -> None:
    """Some parts are plain, so they may be as blank as the `real` images are."""
    if images and (fault := _lack_of_variety(images)) and not (real and _lack_of_variety(real)):
        raise InputError(
            f"Of the images that calibrate, {fault}. What is fitted to them would not suit real "
            "ones. Give varied images, like those that the model will see."
        )


def _lack_of_variety(images: Sequence[ImageFile]) -> str | None:
    sample = draw(images, SAMPLE)
    thumbnails = thumbnails_of(sample)
    blank = [at for at, each in enumerate(thumbnails) if each.is_blank]
    different = len({each.levels for each in thumbnails if not each.is_blank})
    if different >= max(len(sample) / 2, 2):
        return None
    if 2 * len(blank) >= len(sample) - different:
        return f"{len(blank)} of {len(sample)} are blank, such as {sample[blank[0]].path}"
    return f"only {different} of {len(sample)} differ from each other"
