"""A small synthetic task for the demo: which shape is drawn on a cluttered ground?"""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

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
