"""Masks that show where defects are, as MVTec AD keeps them: `ground_truth/KIND/STEM_mask.png`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from vitedge.data.class_masks import require_size_of
from vitedge.data.folders import ImageFile, Mask, image_file
from vitedge.runtime.inputs.files import inputs_below
from vitedge.runtime.inputs.images import as_stored
from vitedge.runtime.machine import prefetch
from vitedge.support.messages import InputError

MASKS_FOLDER, MASK_ENDING = "ground_truth", "_mask"
# Soft edges are cut here. A mask with no such level holds numbers, and all but 0 are defects.
HALF_COVERED = 128


def with_masks(images: Sequence[ImageFile], data: Path) -> list[ImageFile]:
    """Each gets its own, if it has one. Masks that were taken for a class are left out."""
    folder = data / MASKS_FOLDER
    masks = {_place(path, MASK_ENDING): path for path in inputs_below(folder)}
    known = {_place(path) for path in inputs_below(data) if not path.is_relative_to(folder)}
    if stray := [path for place, path in masks.items() if place not in known]:
        raise InputError(
            f"The mask {stray[0]} has no image ({len(stray)} such). Name it after one in a class "
            f"folder '{stray[0].parent.name}', or remove it."
        )

    def masked(image: ImageFile) -> ImageFile:
        if not (path := masks.get(_place(image.path))):
            return image
        require_size_of(image, path, read_mask(path).shape[::-1])
        return replace(image, mask=Mask(path, image_file(path).digest))

    return list(prefetch(masked, (x for x in images if not x.path.is_relative_to(folder))))


def read_mask(path: Path) -> np.ndarray:
    """Which pixels show a defect."""
    stored = as_stored(path)
    levels = stored if isinstance(stored, np.ndarray) else np.asarray(stored.convert("RGB"))
    levels = np.atleast_3d(levels).max(2)
    return np.asarray(levels >= (HALF_COVERED if levels.max() >= HALF_COVERED else 1))


def _place(path: Path, ending: str = "") -> tuple[str, str]:
    return path.parent.name, path.stem.removesuffix(ending)
