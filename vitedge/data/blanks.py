"""What a camera gives when it sees nothing: a covered lens, a flood of light, or noise."""

from collections.abc import Iterator
from itertools import cycle

import numpy as np
from PIL import Image

from vitedge.runtime.inputs.preprocessing import Preprocessing

GREYS = (0, 4, 12, 32, 64, 96, 128, 160, 192, 224, 244, 255)
NOISE_LEVELS = (2, 8, 24, 74)
# As multiples of the model's input. Shrinking a large frame averages its noise away.
SCALES = (0.5, 1, 2, 4)
COLOURS = 24
# Where a model pads, the frame's shape shows in its input.
PADDED_SHAPES = (1, 1), (1, 3 / 4), (1, 9 / 16), (3 / 4, 1), (9 / 16, 1)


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
