"""The demo's sample images: drawn washers on a belt, as a data set for each of the three jobs."""

from itertools import count
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from vitedge.support.files import staged, write_text

SIDE = 224
GOOD, DEFECTS = "good", ("chip", "rust", "scratch")
PIXEL_CLASSES = "belt", "washer", "defect"
BELT, WASHER, DEFECT = range(3)
RUST = 150, 80, 35
# For each data set and side, the number of good parts, and that of each kind of defect.
COUNTS = {
    "parts": {"train": (40, 30), "val": (60, 40)},
    "good-parts": {"train": (100, 0), "test": (60, 10)},
    "masked-parts": {"train": (15, 15), "val": (10, 10)},
}


def write_samples(folder: Path) -> None:
    """In class folders, in MVTec's layout, and with masks. No picture is in two of them."""
    seeds = count()
    for name, sides in COUNTS.items():
        for side, (goods, defects) in sides.items():
            kinds = [GOOD] * goods + [kind for kind in DEFECTS for _ in range(defects)]
            for at, kind in enumerate(kinds):
                picture, mask = washer(kind, np.random.default_rng(next(seeds)))
                stem, own = f"{kind}-{at - kinds.index(kind)}", folder / name / side
                if name == "masked-parts":
                    _save(picture, own / "images" / f"{stem}.jpg")
                    _save(Image.fromarray(mask), own / "masks" / f"{stem}.png")
                else:
                    _save(picture, own / kind / f"{stem}.jpg")
    write_text(folder / "masked-parts/classes.txt", "\n".join(PIXEL_CLASSES) + "\n")


def washer(kind: str, random: np.random.Generator) -> tuple[Image.Image, np.ndarray]:
    """Its picture, and each pixel's place among the `PIXEL_CLASSES`."""
    outer = random.uniform(62, 88)
    centre = random.uniform(outer + 4, SIDE - outer - 4, 2)
    columns, rows = np.meshgrid(*(np.arange(SIDE, dtype=np.float32) - at for at in centre))
    radius, angle = np.hypot(columns, rows) / outer, np.arctan2(rows, columns)
    is_washer = (radius < 1) & (radius > random.uniform(0.36, 0.44))
    # Turned metal has fine rings, and shines along the line of the light.
    rings = np.interp(radius, np.linspace(0, 1, 50), random.normal(0, 4, 50))
    shine = 22 * np.cos(2 * angle + random.uniform(0, 2 * np.pi))
    metal = (random.uniform(150, 195) + rings + shine)[..., None] + random.uniform(-5, 5, 3)
    blotches = random.uniform(25, 75, (5, 5, 1)) + random.uniform(0, 20, 3)
    belt = Image.fromarray(blotches.astype(np.uint8)).resize((SIDE, SIDE), Image.Resampling.BICUBIC)
    is_defect = is_washer & _outline(kind, centre, outer, random)
    flawed = {"chip": np.asarray(belt), "rust": 0.3 * metal + 0.7 * np.array(RUST)}
    levels = np.where(is_washer[..., None], metal, np.asarray(belt))
    levels[is_defect] = flawed.get(kind, 0.35 * metal)[is_defect]
    levels += 4 * random.standard_normal((SIDE, SIDE, 1), np.float32)
    picture = Image.fromarray(levels.clip(0, 255).astype(np.uint8)).filter(ImageFilter.SMOOTH)
    mask = np.select([is_defect, is_washer], [BELT if kind == "chip" else DEFECT, WASHER], BELT)
    return picture, mask.astype(np.uint8)


def _outline(
    kind: str, centre: np.ndarray, outer: float, random: np.random.Generator
) -> np.ndarray:
    """Which pixels a defect of that kind covers, if they are the washer's."""
    cover = Image.new("1", (SIDE, SIDE))
    pen, angle = ImageDraw.Draw(cover), random.uniform(0, 2 * np.pi)

    def towards(angles: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        return np.stack([np.cos(angles) * lengths * outer, np.sin(angles) * lengths * outer], 1)

    if kind == "scratch":
        ends = towards(
            angle + np.array([0, random.uniform(0.7, 1.2)]), random.uniform(0.6, 0.95, 2)
        )
        pen.line((centre + ends).ravel().tolist(), 1, width=4)
    elif kind != GOOD:
        middle = centre + towards(np.array([angle]), np.array([1 if kind == "chip" else 0.7]))
        corners = towards(
            np.linspace(0, 2 * np.pi, 9, endpoint=False), random.uniform(0.2, 0.35, 9)
        )
        pen.polygon((middle + corners).ravel().tolist(), 1)
    return np.asarray(cover)


def _save(picture: Image.Image, path: Path) -> None:
    with staged(path) as staging:
        picture.save(staging, Image.registered_extensions()[path.suffix], quality=90)
