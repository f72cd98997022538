"""Small pictures of an image as a model sees it."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from vitedge.runtime.inputs.images import decode
from vitedge.runtime.inputs.own_outputs import PICTURES_FOLDER
from vitedge.runtime.inputs.preprocessing import Preprocessing
from vitedge.support.files import staged

SIDE = 196
QUALITY = 82
OUTLINE = 255
HATCH, HATCH_SPACING = (30, 110), 5


def as_seen(path: Path, preprocessing: Preprocessing) -> Image.Image:
    """Framed as the model's input is, at the pictures' own resolution."""
    scale = SIDE / max(preprocessing.size)
    framing = preprocessing.at_size(*(max(round(scale * side), 1) for side in preprocessing.size))
    levels = framing.load(path).transpose(1, 2, 0) * framing.std + framing.mean
    return Image.fromarray((255 * levels).round().clip(0, 255).astype(np.uint8))


def thumbnail(path: Path) -> Image.Image:
    return ImageOps.contain(decode(path).convert("RGB"), (SIDE, SIDE))


def token_picture(image: Image.Image, members: np.ndarray, grid: tuple[int, int]) -> Image.Image:
    """`members` is (tokens, patches). Merged ones get their mean colour, and lost ones hatching."""
    owners = np.where(members.any(0), members.argmax(0), -1).reshape(grid)
    rows, columns = np.indices((image.height, image.width))
    owner = owners[rows * grid[0] // image.height, columns * grid[1] // image.width]
    levels = np.array(image)
    for token in np.flatnonzero(members.sum(1) > 1):
        if (region := owner == token).any():
            levels[region] = levels[region].mean(0)
    stripes = np.array(HATCH)[((rows + columns) % HATCH_SPACING == 0).astype(int)]
    levels[owner < 0] = stripes[owner < 0, None]
    is_changed = np.append(members.sum(1) > 1, True)[owner]
    for axis in (0, 1):
        is_border = np.diff(owner, axis=axis, prepend=owner.take([0], axis)) != 0
        levels[is_border & (is_changed | np.roll(is_changed, 1, axis))] = OUTLINE
    return Image.fromarray(levels)


def save_picture(image: Image.Image, run: Path, name: str) -> str:
    """Give its path within the run folder."""
    relative = f"{PICTURES_FOLDER}/{name}.jpg"
    with staged(run / relative) as staging:
        image.save(staging, "JPEG", quality=QUALITY)
    return relative
