"""Drawn images: the demo's task, and what a camera gives when it sees nothing."""

from collections.abc import Iterator
from itertools import cycle
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from vitedge.runtime.inputs.preprocessing import Preprocessing
from vitedge.support.files import staged

SIDE = 224
# The radius of each corner of the outline, as a share of the shape's size.
OUTLINES = {
    "circle": [1.0] * 48,
    "triangle": [1.0] * 3,
    "square": [1.0] * 4,
    "hexagon": [1.0] * 6,
    "star": [1.0, 0.45] * 5,
}
IMAGES_PER_CLASS = {"train": 40, "val": 40}
GREYS = (0, 4, 12, 32, 64, 96, 128, 160, 192, 224, 244, 255)
NOISE_LEVELS = (2, 8, 24, 74)
# As multiples of the model's input. Shrinking a large frame averages its noise away.
SCALES = (0.5, 1, 2, 4)
COLOURS = 24
# Where a model pads, the frame's shape shows in its input.
PADDED_SHAPES = (1, 1), (1, 3 / 4), (1, 9 / 16), (3 / 4, 1), (9 / 16, 1)
# Wide, tall and square, as shares of the model's size, so that resizing and cropping are tested.
SHAPES = ((1.6, 1.2), (1.1, 1.5), (1.3, 1.3))
DISCS = 12


def write_shapes(folder: Path, seed: int = 0) -> None:
    random = np.random.default_rng(seed)
    for part, count in IMAGES_PER_CLASS.items():
        for name, radii in OUTLINES.items():
            for number in range(count):
                with staged(folder / part / name / f"{number}.png") as staging:
                    _picture(np.array(radii), random).save(staging, "PNG")


def _picture(radii: np.ndarray, random: np.random.Generator) -> Image.Image:
    ground = Image.fromarray(random.integers(20, 130, (6, 6, 3), dtype=np.uint8))
    picture = ground.resize((SIDE, SIDE), Image.Resampling.BICUBIC)
    pen = ImageDraw.Draw(picture)
    size = random.uniform(30, 70)
    centre = random.uniform(size, SIDE - size, 2)
    angles = random.uniform(0, 2 * np.pi) + np.linspace(0, 2 * np.pi, len(radii), endpoint=False)
    corners = centre + size * radii[:, None] * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    pen.polygon(corners.ravel().tolist(), fill=tuple(random.integers(120, 256, 3).tolist()))
    for _ in range(4):
        ends = random.uniform(0, SIDE, 4).tolist()
        pen.line(ends, fill=tuple(random.integers(0, 256, 3).tolist()), width=2)
    noisy = np.asarray(picture) + random.normal(0, 8, (SIDE, SIDE, 3))
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8))


def blank_frames(framing: Preprocessing) -> Iterator[Image.Image]:
    random = np.random.default_rng(0)
    shapes = cycle(PADDED_SHAPES if framing.mode == "contain" else [(1, 1)])

    def frame(colour: np.ndarray | int, noise: float, scale: float, channels: int) -> Image.Image:
        size = scale * np.multiply(framing.size[::-1], next(shapes))
        width, height = np.maximum(size.astype(int), framing.least_width_height)
        grain = noise * random.standard_normal((height, width, channels), np.float32)
        levels = np.broadcast_to(colour + grain, (height, width, 3))
        return Image.fromarray(levels.clip(0, 255).astype(np.uint8))

    corners = 255 * np.unpackbits(np.arange(1, 7, dtype=np.uint8)[:, None], 1)[:, -3:]
    for colour in (*GREYS, *corners, *random.integers(256, size=(COLOURS, 3))):
        yield frame(colour, 0, 1, 1)
    for noise in NOISE_LEVELS:
        for scale in SCALES:
            for channels in (1, 3):
                yield frame(128, noise, scale, channels)
                yield frame(int(random.choice(GREYS)), noise, scale, channels)


def pictures(preprocessing: Preprocessing) -> list[Image.Image]:
    """They are drawn, so that no bundle carries the user's own images."""
    random = np.random.default_rng(0)
    (height, width), least = preprocessing.size, preprocessing.least_width_height
    drawn = []
    for across, down in SHAPES:
        size = max(round(width * across), least[0]), max(round(height * down), least[1])
        blotches = Image.fromarray(random.integers(256, size=(3, 3, 3), dtype=np.uint8))
        picture = blotches.resize(size, Image.Resampling.BICUBIC)
        for x, y, radius in random.random((DISCS, 3)) * (*size, min(size) / 5):
            colour = tuple(random.integers(256, size=3).tolist())
            box = x - radius, y - radius, x + radius, y + radius
            ImageDraw.Draw(picture).ellipse(box, colour)
        drawn.append(picture)
    return drawn
