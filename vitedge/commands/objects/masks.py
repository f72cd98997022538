"""A data set's masks, as files of their images' size."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from vitedge.models.framing import Framing, usual_preprocessing
from vitedge.runtime.maps import NO_CLASS
from vitedge.support.cache import stored_image

# Four columns would be a list of boxes.
MIN_SIDE = 6


def as_mask(target: Any) -> Image.Image | None:
    """From a picture, indices, a plane for each class, or levels that `ToTensor` has scaled."""
    if isinstance(target, Image.Image):
        return target
    if not isinstance(target, torch.Tensor | np.ndarray):
        return None
    values = np.asarray(target.detach().cpu() if torch.is_tensor(target) else target).squeeze()
    if (
        values.ndim not in (2, 3)
        or min(values.shape[-2:]) < MIN_SIDE
        or values.dtype.kind not in "biuf"
    ):
        return None
    if values.ndim == 3:
        is_one_hot = (values.sum(0) == 1).all()
        return Image.fromarray(values.argmax(0).astype(np.uint8)) if is_one_hot else None
    values = values.astype(float)
    values = values if (values == values.round()).all() else (255 * values).round()
    # PyTorch's losses ignore -100.
    return Image.fromarray(np.where(values < 0, NO_CLASS, values).astype(np.uint16))


def mask_file(mask: Image.Image, picture: Image.Image, framing: Framing) -> Path:
    """One of another size was prepared with its image, and is laid back on that."""
    if mask.size != picture.size:
        geometry = framing.applied_to(usual_preprocessing(mask.size[::-1])).geometry(picture.size)
        left, top, right, bottom = geometry.seen
        across, down = mask.width / (right - left), mask.height / (bottom - top)
        to_mask = across, 0, -left * across, 0, down, -top * down
        mask = mask.convert("I") if mask.mode == "I;16" else mask
        mask = mask.transform(picture.size, Image.Transform.AFFINE, to_mask, fillcolor=NO_CLASS)
    return stored_image(mask.convert("I;16") if mask.mode == "I" else mask)
