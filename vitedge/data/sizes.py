"""How large a user's images usually are."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod

from vitedge.data.folders import ImageFile, first_picture
from vitedge.data.roles import draw
from vitedge.runtime.inputs.preprocessing import Preprocessing

SIZED_IMAGES = 9


def usual_size(images: Sequence[ImageFile], framing: Preprocessing) -> tuple[int, int]:
    """The width and height of the median region of interest."""
    boxes = (framing.region_box(_size(x), str(x.path)) for x in draw(images, SIZED_IMAGES))
    sizes = sorted(((right - left, bottom - top) for left, top, right, bottom in boxes), key=prod)
    return sizes[len(sizes) // 2]


def usual_tiles(images: Sequence[ImageFile], framing: Preprocessing) -> int:
    """How many inputs one of them takes."""
    if not (framing.tile and images):
        return 1
    return len(framing.tile_corners(framing.resized_width_height(usual_size(images, framing))))


@lru_cache(maxsize=4 * SIZED_IMAGES)
def _size(image: ImageFile) -> tuple[int, int]:
    return first_picture(image).size
