"""How large a user's images usually are."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod

from vitedge.data.folders import ImageFile
from vitedge.data.roles import draw
from vitedge.runtime.inputs.preprocessing import Preprocessing

SIZED_IMAGES = 9


def usual_image(images: Sequence[ImageFile]) -> ImageFile:
    """The median one by area."""
    some = sorted(draw(images, SIZED_IMAGES), key=lambda image: prod(_size(image)))
    return some[len(some) // 2]


def usual_size(
    images: Sequence[ImageFile], framing: Preprocessing | None = None
) -> tuple[int, int]:
    """The width and height of that one or, with a `framing`, of its region of interest."""
    size = _size(median := usual_image(images))
    left, top, right, bottom = (
        framing.region_box(size, str(median.path)) if framing else (0, 0, *size)
    )
    return right - left, bottom - top


def usual_tiles(images: Sequence[ImageFile], framing: Preprocessing) -> int:
    """How many inputs one of them takes."""
    if not (framing.tile and images):
        return 1
    return len(framing.tile_corners(framing.resized_width_height(usual_size(images, framing))))


@lru_cache(maxsize=4 * SIZED_IMAGES)
def _size(image: ImageFile) -> tuple[int, int]:
    return image.size
