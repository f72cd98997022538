"""`inspection.html`: a look inside one model."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from PIL import Image

from vitedge.measure.results import Inspection, Rollout
from vitedge.report.cells import Cell, Table, shaded_grid, share
from vitedge.report.html import KL_DIVERGENCE, data_address, render, terms_in
from vitedge.report.summary import block_table, describe_model

MAX_OUTLIERS = 12
FILTERS_A_ROW = 7
# It rises evenly in lightness, so it reads in grey and without colour vision.
COLOURS = "cividis"
GAP = 128
DARKEST = 0.12


def render_inspection(
    found: Inspection, filters: np.ndarray | None, seen: Sequence[Image.Image]
) -> str:
    """`seen` are the images of the rollouts, as the model sees them."""
    blocks = found.blocks and block_table(found)
    return render(
        "inspection.html",
        found=found,
        facts=describe_model(found),
        blocks=blocks,
        terms=terms_in([blocks], KL_DIVERGENCE),
        distance=found.attention_distance_px and _distance(found),
        importance=found.head_importance and _importance(found),
        outliers=found.outliers and _outliers(found),
        positions=found.position_similarity and _positions(found),
        filters=filters is not None and _filters(filters),
        rollouts=[
            (rollout.file, data_address(image), data_address(_highlighted(image, rollout)))
            for rollout, image in zip(found.rollouts, seen, strict=True)
        ],
    )


def _head_table(rows: list[list[str | Cell]], caption: str) -> Table:
    return Table(["block", *map(str, range(len(rows[0]) - 1))], rows, caption)


def _distance(found: Inspection) -> Table:
    caption = (
        f"The mean distance in pixels from a patch to those that it attends to, on {found.images} "
        "images. Columns are heads. Low ones look nearby."
    )
    return _head_table(shaded_grid(found.attention_distance_px, "{:.0f}"), caption)


def _importance(found: Inspection) -> Table:
    caption = (
        "An estimate of the KL divergence, in thousandths, from silencing each head alone. The "
        "heads with the lowest figures are those to prune first."
    )
    return _head_table(shaded_grid(found.head_importance, "{:.1f}", 1000, power=0.5), caption)


def _outliers(found: Inspection) -> Table:
    # A block's key and value read what its query reads.
    distinct = {(each.peak, each.ratio): each for each in reversed(found.outliers)}
    worst = sorted(distinct.values(), key=lambda each: -each.ratio)[:MAX_OUTLIERS]
    rows: list[list[str | Cell]] = [
        [
            each.layer,
            Cell(f"{each.ratio:.0f}", bar=share(each.ratio, worst[0].ratio)),
            *(f"{each.peak:.1f}", str(each.channel), str(each.channels)),
        ]
        for each in worst
    ]
    caption = (
        "The layers whose input peaks highest over its root mean square. Past about 100, a typical "
        "value is left one or two of INT8's steps. A channel is outlying at six times the median "
        "channel's peak."
    )
    headings = "input of", "peak / RMS", "peak", "its channel", "outlying channels"
    return Table(headings, rows, caption)


def _positions(found: Inspection) -> str:
    cosines = np.array([each.cosines for each in found.position_similarity])
    across = len({each.column for each in found.position_similarity})
    return _mosaic(colormaps[COLOURS]((cosines + 1) / 2, bytes=True)[..., :3], across)


def _filters(filters: np.ndarray) -> str:
    reach = abs(filters).max(axis=(1, 2, 3), keepdims=True)
    levels = 127.5 * (1 + filters / reach)
    return _mosaic(levels.transpose(0, 2, 3, 1).astype(np.uint8), FILTERS_A_ROW)


def _mosaic(tiles: np.ndarray, across: int) -> str:
    count, height, width, _ = tiles.shape
    size = across * (width + 1) - 1, math.ceil(count / across) * (height + 1) - 1
    sheet = Image.new("RGB", size, (GAP,) * 3)
    for index, tile in enumerate(tiles):
        row, column = divmod(index, across)
        sheet.paste(Image.fromarray(tile), (column * (width + 1), row * (height + 1)))
    return data_address(sheet, "png")


def _highlighted(image: Image.Image, rollout: Rollout) -> Image.Image:
    """A few patches draw far more than the rest, so the scale ends just below them."""
    shares = np.array(rollout.shares, np.float32)
    light = (shares / max(float(np.percentile(shares, 97)), 1e-12)).clip(DARKEST, 1)
    spread = np.asarray(Image.fromarray(light).resize(image.size, Image.Resampling.BILINEAR))
    return Image.fromarray((np.asarray(image) * spread[..., None]).astype(np.uint8))
