"""One item of a data set: its image, and its target as a label."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from vitedge.objects.transforms import IMAGE_KEYS, channels_first
from vitedge.runtime.inputs.images import to_rgb
from vitedge.support.errors import InputError

TARGET_KEYS = "label", "labels", "target", "targets", "y"
# A class by its number or name, a tick for each label, the names of several, or nothing.
Target = int | str | tuple[bool, ...] | frozenset[str] | None


def image_and_target(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        image, target = (
            next((item[k] for k in keys if k in item), None) for keys in (IMAGE_KEYS, TARGET_KEYS)
        )
        return image, target
    if isinstance(item, tuple | list) and item:
        return item[0], item[1] if len(item) > 1 else None
    return item, None


def with_image(item: Any, image: Any) -> Any:
    if isinstance(item, Mapping):
        return {**item, next(key for key in IMAGE_KEYS if key in item): image}
    return (image, *item[1:]) if isinstance(item, tuple | list) else image


def as_picture(image: Any) -> Image.Image | None:
    """One that is yet to be prepared: a Pillow image, or levels of 8 bits."""
    if isinstance(image, Image.Image):
        return image if image.mode == "RGB" else to_rgb(image)
    if isinstance(image, torch.Tensor) and image.dtype == torch.uint8:
        image = image.cpu().numpy()
    is_levels = isinstance(image, np.ndarray) and image.dtype == np.uint8
    if not is_levels or (levels := channels_first(image)) is None:
        return None
    rows = levels[0] if len(levels) == 1 else levels.transpose(1, 2, 0)
    return Image.fromarray(rows).convert("RGB")


def read_target(target: Any) -> Target:
    if target is None or isinstance(target, str):
        return target
    if isinstance(target, Sequence | set) and all(isinstance(each, str) for each in target):
        return frozenset(target)
    values = np.zeros((2, 2))
    if not isinstance(target, Mapping | Image.Image):
        values = np.asarray(
            target.detach().cpu() if isinstance(target, torch.Tensor) else target
        ).squeeze()
    if values.ndim > 1 or values.dtype.kind not in "biuf":
        raise InputError(
            "The data set's targets are boxes, masks or the like, and vitedge does not support "
            "detection or segmentation. Give a class, or a tick for each label."
        )
    if (values != values.astype(float).round()).any():
        raise InputError(
            "The data set's targets are not whole numbers, so they are for regression, which "
            "vitedge does not support. Give a class, or a tick of 0 or 1 for each label."
        )
    if values.ndim and not np.isin(values, (0, 1)).all():
        raise InputError(
            "A target of the data set is a list of numbers. Give a tick of 0 or 1 for each label."
        )
    if values.ndim:
        return tuple(values.astype(bool).tolist())
    return int(values) if values >= 0 else None


def label_of(target: Target, names: Sequence[str], is_one_hot: bool) -> str | tuple[str, ...]:
    """Numbers stand in for the `names` that are lacking."""

    def name(index: int) -> str:
        return names[index] if index < len(names) else str(index)

    if isinstance(target, tuple):
        ticked = tuple(sorted(name(at) for at, tick in enumerate(target) if tick))
        return ticked[0] if is_one_hot else ticked
    if isinstance(target, frozenset):
        return tuple(sorted(target))
    return name(target) if isinstance(target, int) else target or ""
