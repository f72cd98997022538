"""Choosing thresholds, to pass or reject or for each label, on images that were not learned."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.stats import binom
from torch import Tensor

from vitedge.data.folders import ImageFile
from vitedge.data.labels import ok_index
from vitedge.data.roles import draw
from vitedge.models.card import Card
from vitedge.models.model import Model
from vitedge.outputs.multi_label import best_thresholds
from vitedge.runtime.gate import Gate, log_odds
from vitedge.runtime.inference.stages import confidence
from vitedge.support.constraints import Constraints
from vitedge.support.errors import InputError
from vitedge.support.progress import log
from vitedge.training.features import head_inputs, logits_of
from vitedge.training.linear_probe import last_class_weights, solve_head, with_pseudo_labelled

CONFIDENCE = 0.95
MAX_THRESHOLD_IMAGES = 2000


def set_gate(model: Model, labelled: Sequence[ImageFile], constraints: Constraints) -> None:
    assert constraints.ok_class is not None and constraints.max_escape is not None
    card = model.card
    index = ok_index(constraints.ok_class, card.labels, card.synsets)
    images, logits = _unbiased_logits(model, labelled)
    is_good = _good_parts(images, card, index)
    odds = log_odds(logits.numpy(), index)
    threshold = pick_threshold(odds, is_good, constraints.max_escape)
    card.gate = Gate(card.labels[index], index, constraints.max_escape, threshold)
    card.fitted_on = sorted({*card.fitted_on, *(image.digest for image in images)})
    if (defects := int((~is_good).sum())) < (needed := defects_needed(constraints.max_escape)):
        log.warning(
            "The threshold rests on %d defects, and it takes %d to promise an escape rate of %g. "
            "It rejects every one of them, but more may pass on the line.",
            *(defects, needed, constraints.max_escape),
        )


def set_label_thresholds(model: Model, labelled: Sequence[ImageFile]) -> None:
    card = model.card
    if not head_has_learned(card, labelled):
        labelled = draw(
            _unlearned(labelled, card.trained_on + card.probed_on), MAX_THRESHOLD_IMAGES
        )
    if _unlearned(labelled, card.trained_on):
        images, logits = _unbiased_logits(model, labelled)
        card.thresholds = best_thresholds(logits.numpy(), np.array(card.truth(images)))
        card.fitted_on = sorted({*card.fitted_on, *(image.digest for image in images)})


def cascade_gate(
    quick: Model, last: Model, threshold: float, labelled: Sequence[ImageFile]
) -> Gate:
    """One threshold for the log-odds of whichever stage answers. Both have a gate of their own."""
    assert last.card.gate
    gate = last.card.gate
    first, second = (
        dict(zip(*_unbiased_logits(each, labelled), strict=True)) for each in (quick, last)
    )
    images = [image for image in first if image in second]
    is_good = _good_parts(images, last.card, gate.index)
    early, late = (np.stack([side[image].numpy() for image in images]) for side in (first, second))
    logits = np.where((confidence(early) >= threshold)[:, None], early, late)
    return replace(
        gate, threshold=pick_threshold(log_odds(logits, gate.index), is_good, gate.max_escape)
    )


def check_new_gate(card: Card, constraints: Constraints, what: str) -> None:
    """`what` cannot keep the model's threshold, so refuse it if no new one can be set."""
    if card.gate and constraints.ok_class is None:
        raise InputError(
            f"{what} needs a pass/reject threshold of its own, and so labelled images that do not "
            "score. Give --data a train/ folder."
        )


def check_gate(card: Card, labelled: Sequence[ImageFile], constraints: Constraints) -> None:
    if constraints.ok_class is not None:
        card.require_one_class("--ok-class")
        index = ok_index(constraints.ok_class, card.labels, card.synsets)
        _good_parts(_unlearned(labelled, card.trained_on), card, index)


def pick_threshold(odds: np.ndarray, is_good: np.ndarray, max_escape: float) -> float:
    """One that holds new defects to `max_escape`, with 95% confidence if there are enough.

    It is then raised for as long as that rejects no more of the good parts.
    """
    defects = np.sort(odds[~is_good])[::-1]
    probabilities = binom.cdf(np.arange(len(defects)), len(defects), max_escape)
    escapes = max(int((probabilities <= 1 - CONFIDENCE).sum()) - 1, 0)
    passing = odds[is_good & (odds > defects[escapes])]
    if not len(passing):
        return float(defects[0]) + 1
    return float(passing.min() + defects[defects < passing.min()][0]) / 2


def defects_needed(max_escape: float) -> int:
    return math.ceil(math.log(1 - CONFIDENCE) / math.log1p(-max_escape))


def head_has_learned(card: Card, labelled: Sequence[ImageFile]) -> bool:
    """Whether most of these images are those that the head was solved for."""
    return len(_unlearned(labelled, card.probed_on)) < len(labelled) / 2


def _unbiased_logits(model: Model, labelled: Sequence[ImageFile]) -> tuple[list[ImageFile], Tensor]:
    card = model.card
    images = _unlearned(labelled, card.trained_on)
    if not head_has_learned(card, labelled):
        images = _unlearned(images, card.probed_on)
        return images, logits_of(model, images)
    rows = {image: row for row, image in enumerate(labelled)}
    features = head_inputs(model, with_pseudo_labelled(labelled, card))
    held_out = solve_head(features, labelled, card, last_class_weights(card)).held_out
    return images, held_out[[rows[image] for image in images]]


def _unlearned(images: Sequence[ImageFile], learned: list[str]) -> list[ImageFile]:
    digests = set(learned)
    return [image for image in images if image.digest not in digests]


def _good_parts(images: Sequence[ImageFile], card: Card, index: int) -> np.ndarray:
    is_good: np.ndarray = np.equal(card.truth(images), index)
    if is_good.all() or not is_good.any():
        raise InputError(
            f"--ok-class needs labelled images of '{card.labels[index]}' and of defects, which "
            "neither score nor trained the model. Add some to train/, or drop --calibration, so "
            "that --data is split."
        )
    return is_good
