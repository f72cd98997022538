"""Pictures of what compressing changed: answers that flipped, and tokens that went."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from vitedge.analysis.pictures import as_seen, save_picture, thumbnail, token_picture
from vitedge.data.folders import ImageFile
from vitedge.measure.analysis_schema import Flip, TokenMap, TokenView
from vitedge.models.model import Model
from vitedge.outputs.figures import Answers
from vitedge.support.errors import printable

MAX_LOST, MAX_GAINED = 12, 6
MAPPED_IMAGES, MAPPED_CUTS = 3, 3


def flips(
    images: Sequence[ImageFile],
    truth: np.ndarray,
    before: Answers,
    after: Answers,
    labels: Sequence[str],
    run: Path,
) -> list[Flip]:
    """The losses and then the gains, each from the surest right answer down."""
    found: list[Flip] = []
    for right, wrong, most in ((before, after, MAX_LOST), (after, before, MAX_GAINED)):
        places = np.flatnonzero((right.predicted == truth) & (wrong.predicted != truth))
        for at in places[np.argsort(-right.scores[places], kind="stable")][:most]:
            flip = Flip(
                file=short_name(images[at]),
                truth=labels[truth[at]],
                before=labels[before.predicted[at]],
                after=labels[after.predicted[at]],
                picture=save_picture(thumbnail(images[at].path), run, f"flip-{len(found) + 1}"),
            )
            found.append(flip)
    return found


@torch.no_grad()
def token_maps(model: Model, images: Sequence[ImageFile], run: Path) -> list[TokenMap]:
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
    for number, image in enumerate(images[:MAPPED_IMAGES], start=1):
        seen, name = as_seen(image.path, preprocessing), f"tokens-{number}"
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
