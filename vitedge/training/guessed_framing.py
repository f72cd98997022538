"""Finding how a user's weights want their images, where nothing records it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vitedge.calibrate.images import balanced_draw
from vitedge.data.folders import ImageFile
from vitedge.models.framing import USUAL_LEVELS, Framing, flag_values
from vitedge.models.model import Model
from vitedge.runtime.inputs.preprocessing import Preprocessing
from vitedge.support.progress import log
from vitedge.training.features import logits_of

IMAGES = 128
USUAL_RESIZES = "squash", "crop", "crop:0.875"
# Another framing must lower the loss by so many standard errors.
CLEARLY = 2.0


def is_open(model: Model, given: Framing) -> bool:
    """Whether its normalisation is a guess, which labelled images could settle."""
    card, is_given = model.card, given.mean is not None or given.std is not None
    return card.framing_is_assumed and not (is_given or card.is_embedding)


def settle_framing(model: Model, given: Framing, labelled: Sequence[ImageFile]) -> None:
    """Try the usual normalisations, and then the usual resizes, on images that do not score."""
    card, images = model.card, balanced_draw(labelled, IMAGES)
    truth, guess = torch.tensor(card.truth(images)), card.preprocessing

    def losses(preprocessing: Preprocessing) -> Tensor:
        card.preprocessing = preprocessing
        return card.output.loss(logits_of(model, images), truth)

    best, least = guess, losses(guess)
    levels = [Framing(mean=mean, std=std) for mean, std in USUAL_LEVELS]
    for change in (*levels, *(Framing(resize=each) for each in USUAL_RESIZES if not given.resize)):
        if (other := change.applied_to(best)) != best:
            saved = least - (found := losses(other))
            if saved.mean() > CLEARLY * saved.std() / len(saved) ** 0.5:
                best, least = other, found
    card.preprocessing = best
    if best != guess:
        before, after = flag_values(guess), flag_values(best)
        changed = " ".join(f"--{x} {after[x]}" for x in after if after[x] != before[x])
        log.info(
            "On %d labelled images, the weights do clearly better with %s.", len(images), changed
        )
