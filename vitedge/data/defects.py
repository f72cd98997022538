"""Synthetic defects, painted on good parts, to judge by where there are too few real ones.

They are spots, scratches, dents, rough patches, smudges, and misplaced pieces as in CutPaste (Li et
al., 2021).
"""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import cycle, product

import numpy as np
from PIL import Image, ImageDraw, ImageFilter
from scipy.ndimage import gaussian_filter, sobel

from vitedge.data.folders import ImageFile, image_file
from vitedge.data.roles import draw
from vitedge.data.sizes import usual_size
from vitedge.runtime.cache import keep_in_use, marked
from vitedge.runtime.inputs.preprocessing import Box, Preprocessing
from vitedge.support.cache import Cache
from vitedge.support.files import staged
from vitedge.support.messages import track

# Their widths, as shares of the side of what the model sees at once.
SIZES = 1 / 32, 1 / 16, 1 / 8, 1 / 4
MIN_PIXELS = 2
NAME, NAME_PATTERN = "synthetic, {} px", r"synthetic, (\d+) px"
# Those that a bank learns from are of any width within these, and fade from so many pixels on.
WIDTHS, FADING_FROM, MAX_FADING, AT_ONCE = (1 / 48, 2 / 3), 12, 0.6, 3
MAX_STRETCH = 2.5
# Each is a file, so large frames get fewer.
PIXELS_IN_ALL, MIN_DEFECTS = 400_000_000, 32
# The levels that a spot or a scratch moves by, as a share of the way to black or to white.
CONTRAST = 0.3, 0.7
# What to paste, and how much of it covers each pixel.
Layer = tuple[Image.Image, Image.Image]
Painter = Callable[[Image.Image, Image.Image, int, np.random.Generator], Layer]


def synthetic_size(class_name: str) -> int | None:
    """In pixels. None for any other class."""
    return int(found[1]) if (found := re.fullmatch(NAME_PATTERN, class_name)) else None


def with_defects(goods: Sequence[ImageFile], framing: Preprocessing, count: int) -> list[ImageFile]:
    """So many copies of the `goods`, each with one defect. A copy is in its original's group."""
    goods, cache = draw(goods, None), Cache("defects", framing.roi, framing.bits, framing.tile)
    keep_in_use("defects")
    area = math.prod(usual_size(goods, framing))
    side, count = framing.tile or area**0.5, min(count, max(int(PIXELS_IN_ALL / area), MIN_DEFECTS))
    sizes = [max(round(share * side), MIN_PIXELS) for share in SIZES]
    plans, found = zip(cycle(goods), cycle(product(PAINTERS, sizes))), []
    for number in track(range(count), "Painting defects", "images"):
        good, (paint, size) = next(plans)
        path = marked(cache.folder) / NAME.format(size) / f"{good.digest}-{number}.png"
        if not path.exists():
            random = np.random.default_rng([int(good.digest, 16), number])
            with staged(path) as staging:
                picture = framing.decode(good.path)
                _paint(picture, framing.region_box(picture.size, ""), paint, size, random)
                picture.save(staging, "PNG", compress_level=1)
        painted = image_file(path).labelled(NAME.format(size))
        found.append(replace(painted, group=good.group, painted_on=good.digest))
    return found


def with_any_defects(levels: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """A model's input with a few. They may reach over its edge, and wide ones may be faint."""
    height, width, _ = levels.shape
    for kind in random.integers(len(PAINTERS), size=AT_ONCE):
        share = math.exp(random.uniform(*np.log(WIDTHS)))
        size = max(round(share * (height * width) ** 0.5), MIN_PIXELS)
        picture = Image.fromarray(np.pad(levels, [(size, size), (size, size), (0, 0)], "symmetric"))
        _paint(picture, (0, 0, *picture.size), PAINTERS[kind], size, random)
        strength = min((FADING_FROM / size) ** random.uniform(0, MAX_FADING), 1)
        painted = picture.crop((size, size, size + width, size + height))
        levels = np.asarray(Image.blend(Image.fromarray(levels), painted, strength))
    return levels


def _paint(
    picture: Image.Image, region: Box, paint: Painter, size: int, random: np.random.Generator
) -> None:
    left, top, right, bottom = region
    width, height = min(2 * size, right - left), min(2 * size, bottom - top)

    def anywhere() -> Box:
        x, y = random.integers((left, top), (right - width + 1, bottom - height + 1)).tolist()
        return x, y, x + width, y + height

    box = anywhere()
    filling, cover = paint(picture.crop(box), picture.crop(anywhere()), size, random)
    picture.paste(filling, box, cover)


def _spot(own: Image.Image, _: Image.Image, size: int, random: np.random.Generator) -> Layer:
    return _shaded(own, random.uniform(*CONTRAST), random), _blob(own.size, size, 0.06, random)


def _scratch(own: Image.Image, _: Image.Image, size: int, random: np.random.Generator) -> Layer:
    angles = random.uniform(0, math.tau) + random.normal(0, 0.35, 8).cumsum()
    points = (np.stack([np.cos(angles), np.sin(angles)], 1) * size / 4).cumsum(0)
    points += np.divide(own.size, 2) - points.mean(0)
    cover = Image.new("L", own.size)
    ImageDraw.Draw(cover).line(points.ravel().tolist(), 255, 1 + size // 24)
    return _shaded(own, random.uniform(*CONTRAST), random), cover


def _dent(own: Image.Image, _: Image.Image, size: int, random: np.random.Generator) -> Layer:
    """A hollow that is lit from one side."""
    depth = np.asarray(_blob(own.size, size, 0.08, random)) / 255
    slope = np.tensordot(random.normal(size=2), [sobel(depth, axis) for axis in (0, 1)], 1)
    gain = 1 + random.uniform(*CONTRAST) * (slope / (np.abs(slope).max() + 1e-9) - depth / 2)
    return _lit(own, gain), Image.new("L", own.size, 255)


def _roughness(own: Image.Image, _: Image.Image, size: int, random: np.random.Generator) -> Layer:
    grain = gaussian_filter(random.normal(size=own.size[::-1]), random.uniform(0.5, 1 + size / 24))
    gain = 1 + random.uniform(*CONTRAST) / 3 * grain / (grain.std() + 1e-9)
    return _lit(own.filter(ImageFilter.GaussianBlur(2)), gain), _blob(own.size, size, 0.1, random)


def _smudge(own: Image.Image, _: Image.Image, size: int, random: np.random.Generator) -> Layer:
    blurred = own.filter(ImageFilter.GaussianBlur(1 + size / 32))
    filling = _shaded(blurred, random.uniform(*CONTRAST) / 2, random)
    return filling, _blob(own.size, size, 0.15, random)


def _piece(own: Image.Image, other: Image.Image, size: int, random: np.random.Generator) -> Layer:
    """It is turned and enlarged, so that it shows on an even texture too."""
    turned = other.transpose(Image.Transpose.ROTATE_90)
    middle = turned.width / 4, turned.height / 4, 0.75 * turned.width, 0.75 * turned.height
    filling = _shaded(turned.resize(own.size, box=middle), CONTRAST[0] / 2, random)
    return filling, _blob(own.size, size, 0.02, random)


def _shaded(picture: Image.Image, share: float, random: np.random.Generator) -> Image.Image:
    """Darker more often than lighter, unless it is dark already."""
    is_darker = random.random() < min(np.asarray(picture).mean() / 128, 0.75)
    other = Image.new(picture.mode, picture.size, "black" if is_darker else "white")
    return Image.blend(picture, other, share if is_darker else share / 2)


def _lit(picture: Image.Image, gain: np.ndarray) -> Image.Image:
    return Image.fromarray((np.asarray(picture) * gain[..., None]).clip(0, 255).astype(np.uint8))


def _blob(
    within: tuple[int, int], size: int, softness: float, random: np.random.Generator
) -> Image.Image:
    angles = np.linspace(0, math.tau, 9, endpoint=False)
    radii = size / 2 * random.uniform(0.6, 1.3, len(angles))
    stretch, turn = MAX_STRETCH ** random.random(), np.exp(1j * random.uniform(0, math.tau))
    points = turn * radii * (stretch**0.3 * np.cos(angles) + 1j * np.sin(angles) / stretch**0.7)
    corners = np.stack([points.real, points.imag], 1) + np.divide(within, 2)
    cover = Image.new("L", within)
    ImageDraw.Draw(cover).polygon(corners.ravel().tolist(), 255)
    return cover.filter(ImageFilter.GaussianBlur(softness * size))


PAINTERS: tuple[Painter, ...] = _spot, _scratch, _dent, _roughness, _smudge, _piece
