"""Pictures of what a model passed and rejected, under its heat maps if it gives any."""

from itertools import count
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter

from vitedge.data.folders import ImageFile
from vitedge.data.masks import read_mask
from vitedge.deploy.artifact import Artifact
from vitedge.deploy.harness import Harness
from vitedge.measure.results import Pictured, Variant
from vitedge.measure.scoring import Scored
from vitedge.pipeline.analysis import save_picture, short_name, thumbnail

MAX_ESCAPES, MAX_FALSE_REJECTS, MAX_CAUGHT = 24, 12, 12
# At these levels of a map, whose threshold is 128: red, green, blue, and how much they cover.
HEAT = {88: (255, 230, 0, 0), 120: (255, 200, 0, 90), 136: (255, 40, 0, 110), 255: (255, 0, 0, 170)}
OUTLINE = 0, 230, 255


def add_gallery(
    variant: Variant, artifact: Artifact, scored: Scored, harness: Harness, run: Path, number: int
) -> None:
    """The mistakes that are furthest from the threshold come first."""
    if not (gate := scored.card.gate):
        return
    passed, is_good = scored.tallies["passed"], scored.outcomes.truth == gate.index
    is_defect = ~is_good & [not image.painted_on for image in scored.images]
    order = np.argsort(-abs(scored.tallies["goodness"] - gate.threshold), kind="stable")
    missed, rejected, caught = (
        order[each[order]] for each in (passed & is_defect, ~passed & is_good, ~passed & is_defect)
    )
    numbers = count(1)

    def pictured(places: np.ndarray) -> list[Pictured]:
        images = [scored.images[at] for at in places]
        pictures = [thumbnail(image.path) for image in images]
        if variant.anomaly and images:
            decoder = artifact.deployable(variant.name).decoder
            answers = harness.answer(variant.name, artifact, images)
            for outputs, picture, image in zip(answers, pictures, images, strict=True):
                found = decoder.map_of(outputs)
                assert found
                _draw_heat(picture, found.levels(), image)
        return [
            Pictured(
                file=short_name(image),
                truth=image.class_name if variant.anomaly else scored.true(at),
                label=scored.said(at),
                passed=passed[at],
                picture=save_picture(picture, run, f"mistake-{number}-{next(numbers)}"),
            )
            for at, image, picture in zip(places, images, pictures, strict=True)
        ]

    variant.mistakes = pictured(missed[:MAX_ESCAPES]) + pictured(rejected[:MAX_FALSE_REJECTS])
    if variant.anomaly:
        variant.caught = pictured(caught[:: max(-(-len(caught) // MAX_CAUGHT), 1)])


def _draw_heat(picture: Image.Image, levels: np.ndarray, image: ImageFile) -> None:
    shown = _largest_within(levels, picture.size)
    colours = [np.interp(shown, [*HEAT], channel) for channel in zip(*HEAT.values(), strict=True)]
    heat = Image.fromarray(np.dstack(colours).astype(np.uint8))
    picture.paste(heat, mask=heat)
    if image.mask:
        within = Image.fromarray(_largest_within(255 * read_mask(image.mask.path), picture.size))
        around = np.asarray(within.filter(ImageFilter.MaxFilter(3))) > np.asarray(within)
        picture.paste(OUTLINE, mask=Image.fromarray(around))


def _largest_within(levels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """At that size. A mean would hide a small defect in a large frame."""
    for axis, side in enumerate(size[::-1]):
        levels = np.maximum.reduceat(levels, np.arange(side) * levels.shape[axis] // side, axis)
    return levels.astype(np.uint8)
