"""Pictures of what compressing changed: answers that flipped, and tokens that went."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from vitedge.analysis.pictures import as_seen, save_picture, thumbnail, token_picture
from vitedge.data.folders import ImageFile
from vitedge.measure.accuracy import Scored
from vitedge.measure.analysis_schema import Flip, Mistake, TokenMap, TokenView
from vitedge.models.model import Model
from vitedge.support.errors import printable

MAX_LOST, MAX_GAINED = 12, 6
MAX_ESCAPES, MAX_FALSE_REJECTS = 24, 12
MAPPED_IMAGES, MAPPED_CUTS = 3, 3


def flips(before: Scored, after: Scored, run: Path, number: int) -> list[Flip]:
    """The losses and then the gains, each from the surest right answer down."""
    images, was_right, is_right = before.images, before.outcomes.right, after.outcomes.right
    found: list[Flip] = []
    for flipped, right, most in (
        (was_right & ~is_right, before, MAX_LOST),
        (is_right & ~was_right, after, MAX_GAINED),
    ):
        places = np.flatnonzero(flipped)
        for at in places[np.argsort(-right.answers.scores[places], kind="stable")][:most]:
            name = f"flip-{number}-{len(found) + 1}"
            flip = Flip(
                file=short_name(images[at]),
                truth=before.true(at),
                before=before.said(at),
                after=after.said(at),
                picture=save_picture(thumbnail(images[at].path), run, name),
            )
            found.append(flip)
    return found


def mistakes(scored: Scored, run: Path, number: int) -> list[Mistake]:
    """Of a model that passes or rejects: the missed defects, and then the rejected good parts.

    Those that are furthest from the threshold come first.
    """
    if not (gate := scored.card.gate):
        return []
    answers, is_good, found = scored.answers, scored.outcomes.truth == gate.index, list[Mistake]()
    order = np.argsort(-abs(answers.odds - gate.threshold), kind="stable")
    for is_wrong, most in (
        (answers.passed & ~is_good, MAX_ESCAPES),
        (is_good & ~answers.passed, MAX_FALSE_REJECTS),
    ):
        for at in order[is_wrong[order]][:most]:
            image, name = scored.images[at], f"mistake-{number}-{len(found) + 1}"
            mistake = Mistake(
                file=short_name(image),
                truth=scored.true(at),
                label=scored.said(at),
                passed=answers.passed[at],
                picture=save_picture(thumbnail(image.path), run, name),
            )
            found.append(mistake)
    return found


@torch.no_grad()
def token_maps(model: Model, images: Sequence[ImageFile], run: Path, number: int) -> list[TokenMap]:
    """Each of a few images as it enters, and after some of the cuts, the last among them."""
    network, preprocessing = model.network, model.card.preprocessing
    if not network.has_tokens:
        return []
    structure, prefix = network.structure, network.structure.prefix_tokens
    # A last block that computes only the class token never makes its cut.
    cutting = structure.blocks[: -1 if structure.last_tokens else None]
    if not (cuts := [index for index, block in enumerate(cutting) if block.reduction]):
        return []
    shown = {cuts[(len(cuts) * part - 1) // MAPPED_CUTS] for part in range(1, MAPPED_CUTS + 1)}
    maps = []
    for count, image in enumerate(images[:MAPPED_IMAGES], start=1):
        seen, name = as_seen(image.path, preprocessing), f"tokens-{number}-{count}"
        whole = save_picture(seen, run, name)
        views = [TokenView(block=None, tokens=structure.patches, picture=whole)]
        pixels = torch.from_numpy(preprocessing.load(image.path))[None]
        for index, stage in enumerate(network.block_outputs(pixels)):
            if index in shown and stage.members is not None:
                members = stage.members[0, prefix:, prefix:].numpy()
                drawn = token_picture(seen, members, structure.grid)
                picture = save_picture(drawn, run, f"{name}-{index}")
                views.append(TokenView(block=index, tokens=len(members), picture=picture))
        maps.append(TokenMap(file=short_name(image), views=views))
    return maps


def short_name(image: ImageFile) -> str:
    return printable(f"{image.path.parent.name}/{image.path.name}")
