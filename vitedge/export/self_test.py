"""The inputs and outputs that a bundle stores, to check a device or a port against."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from vitedge.runtime.backends.base import Runner
from vitedge.runtime.inference.self_test import IMAGE, LOGITS, NOVELTIES, PIXELS, STORED_TYPE
from vitedge.runtime.inputs.preprocessing import Preprocessing

# Wide, tall and square, as shares of the model's size, so that resizing and cropping are tested.
SHAPES = ((1.6, 1.2), (1.1, 1.5), (1.3, 1.3))
DISCS = 12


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


def write_self_test(folder: Path, preprocessing: Preprocessing, engine: Runner) -> None:
    folder.mkdir()
    for number, picture in enumerate(pictures(preprocessing)):
        pixels = preprocessing.apply(picture)
        picture.save(folder / IMAGE.format(number))
        pixels.astype(STORED_TYPE).tofile(folder / PIXELS.format(number))
        engine(pixels[None]).astype(STORED_TYPE).tofile(folder / LOGITS.format(number))


def write_novelties(folder: Path, preprocessing: Preprocessing, engine: Runner) -> None:
    inputs = (preprocessing.apply(picture)[None] for picture in pictures(preprocessing))
    novelties = [engine.outputs(pixels)[1].item() for pixels in inputs]
    np.array(novelties, STORED_TYPE).tofile(folder / NOVELTIES)
