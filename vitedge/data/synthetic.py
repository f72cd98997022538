"""Drawn images: what a camera gives when it sees nothing, and the pictures of a self-test."""

from collections.abc import Iterator
from itertools import cycle

import numpy as np
from PIL import Image, ImageDraw

from vitedge.runtime.inputs.preprocessing import Preprocessing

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
