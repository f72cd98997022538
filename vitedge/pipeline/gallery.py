"""Pictures of what a model passed and rejected, under any heat maps, or of what it segmented."""

from collections.abc import Sequence
from itertools import count
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter, ImageOps

from vitedge.data.defect_masks import read_mask
from vitedge.data.folders import ImageFile, first_picture
from vitedge.deploy.harness import Harness
from vitedge.measure.results import Pictured, Segmented
from vitedge.pipeline.analysis import ScoredModel, save_picture, short_name, thumbnail
from vitedge.runtime.maps import with_palette
from vitedge.tasks.segmentation import classes_of

MAX_ESCAPES, MAX_FALSE_REJECTS, MAX_CAUGHT = 24, 12, 12
# At these levels of a map, whose threshold is 128: red, green, blue, and how much they cover.
HEAT = {88: (255, 230, 0, 0), 120: (255, 200, 0, 90), 136: (255, 40, 0, 110), 255: (255, 0, 0, 170)}
MAX_SEGMENTED, SEGMENTED_SIZE, GAP, COVER = 6, (360, 300), 4, 0.6
OUTLINE = 0, 230, 255


def add_gallery(
    model: ScoredModel, original: ScoredModel, harness: Harness, run: Path, number: int
) -> None:
    """`number` tells its pictures from another model's."""
    if model.scored.card.gate:
        _add_mistakes(model, harness, run, number)
    elif model.scored.card.task.is_dense:
        _add_segments(model, original, harness, run, number)


def _add_segments(
    model: ScoredModel, original: ScoredModel, harness: Harness, run: Path, number: int
) -> None:
    """Of the images that changed most or, for the original, that it gets most wrong."""
    scored = model.scored
    shown = [original] if model.variant is original.variant else [original, model]
    right = [[each.scored.sureness(at) for at in range(len(scored.images))] for each in shown]
    ranks = scored.agrees_with(original.scored) if shown[1:] else right[0]
    places = np.argsort(ranks, kind="stable")[:MAX_SEGMENTED].tolist()
    images = [scored.images[at] for at in places]
    rows = [[classes_of(image, scored.card.labels)] for image in images]
    for each in shown:
        decoder = each.artifact.deployable(name := each.variant.name).decoder
        for outputs, row in zip(harness.answer(name, each.artifact, images), rows, strict=True):
            row.append(decoder.pixels_of(outputs))
    for rank, (at, image, row) in enumerate(zip(places, images, rows, strict=True), start=1):
        picture = _side_by_side(ImageOps.contain(first_picture(image), SEGMENTED_SIZE), row)
        segmented = Segmented(
            file=short_name(image),
            pixels_right=[100 * each[at] for each in right],
            picture=save_picture(picture, run, f"mistake-{number}-{rank}"),
        )
        model.variant.segmented.append(segmented)


def _side_by_side(photo: Image.Image, maps: Sequence[np.ndarray]) -> Image.Image:
    photo, step = photo.convert("RGB"), photo.width + GAP
    whole = Image.new("RGB", (step * len(maps) - GAP, photo.height), "white")
    for at, classes in enumerate(maps):
        colours = with_palette(classes).resize(photo.size, Image.Resampling.NEAREST).convert("RGB")
        whole.paste(Image.blend(photo, colours, COVER), (at * step, 0))
    return whole


def _add_mistakes(model: ScoredModel, harness: Harness, run: Path, number: int) -> None:
    """The mistakes that are furthest from the threshold come first."""
    variant, artifact, scored = model.variant, model.artifact, model.scored
    gate = scored.card.gate
    assert gate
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
                _draw_heat(picture, decoder.pixels_of(outputs), image)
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
