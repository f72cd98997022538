"""A linear probe: a head solved for a frozen model's features."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from vitedge.data.folders import ImageFile
from vitedge.data.roles import inseparable
from vitedge.models.card import Card
from vitedge.models.model import Model
from vitedge.support.errors import InputError
from vitedge.support.progress import log
from vitedge.training.class_weights import weight_by_class
from vitedge.training.features import head_inputs
from vitedge.training.ridge import Examples, Solution, solve
from vitedge.training.settings import ClassWeights

MIN_SHRINKAGE = 1.0


def fit_head(
    model: Model,
    images: Sequence[ImageFile],
    class_weights: ClassWeights,
    penalty: float | None = None,
) -> Solution:
    card, fitting = model.card, with_pseudo_labelled(images, model.card)
    if card.is_embedding:
        _check_enough_to_project(len(fitting), model.width)
    solution = solve_head(head_inputs(model, fitting), images, card, class_weights, penalty)
    model.set_head(solution.weight, solution.bias)
    card.probed_on = sorted({image.digest for image in images})
    card.fitted_on = sorted({*card.fitted_on, *(image.digest for image in fitting)})
    return solution


def with_pseudo_labelled(images: Sequence[ImageFile], card: Card) -> list[ImageFile]:
    """All that a head is solved for, given the labelled `images`."""
    labelled = set(images)
    return [*images, *(image for image in card.pseudo_labels if image not in labelled)]


def _check_enough_to_project(images: int, width: int) -> None:
    if images < 2:
        raise InputError("A head for an embedding needs images to fit on. Give --calibration DIR.")
    if images < width:
        log.info("A head fitted on %d images spans only part of %d values.", images, width)


def whiten_within_classes(model: Model, images: Sequence[ImageFile]) -> None:
    """An embedding that shrinks whatever varies within a class: WCCN (Hatch et al., 2006)."""
    features, truth = head_inputs(model, images).double(), torch.tensor(model.card.truth(images))
    sums = features.new_zeros(int(truth.max()) + 1, features.shape[1]).index_add(0, truth, features)
    apart = features - (sums / truth.bincount()[:, None])[truth]
    levels, axes = torch.linalg.eigh(apart.T @ apart / len(apart))
    # The fewer images there are for each feature, the nearer it stays to no change.
    floor = levels.mean() * max(features.shape[1] / len(images), MIN_SHRINKAGE) + 1e-12
    weight = axes * (floor / (levels.clamp(min=0) + floor)).sqrt() @ axes.T
    model.set_head(weight.float(), (-weight @ features.mean(0)).float())
    model.card.probed_on = sorted({image.digest for image in images})
    model.card.fitted_on = sorted({*model.card.fitted_on, *model.card.probed_on})


def solve_head(
    features: Tensor,
    images: Sequence[ImageFile],
    card: Card,
    class_weights: ClassWeights,
    penalty: float | None = None,
) -> Solution:
    """`features` are those of `with_pseudo_labelled`. Only `images` get held-out answers."""
    solution = solve(features, _examples(images, card, class_weights), penalty)
    return replace(solution, held_out=solution.held_out[: len(images)])


def last_class_weights(card: Card) -> ClassWeights:
    """Those that the head was last fitted with."""
    used: list[ClassWeights | None] = [
        settings.get("class_weights") for step in card.steps for settings in step.values()
    ]
    return next(filter(None, reversed(used)), "balanced")


def require_labels(images: Sequence[ImageFile], card: Card, what: str) -> None:
    """Refuse images from which a head for this model's classes cannot be fitted and validated."""
    if not images:
        raise InputError(
            f"{what} needs labelled images that do not score. Give --data a train/ folder, or "
            "drop --calibration, so that --data is split."
        )
    if few := _small_classes(images, card):
        raise InputError(
            f"{what} needs two different training images or parts of each of the model's classes, "
            f"and '{few[0]}' has too few ({len(few)} such classes). Add images, or give the model "
            "just your classes with `vitedge finetune`."
        )


def warn_of_small_classes(images: Sequence[ImageFile], card: Card) -> None:
    for label in _small_classes(images, card)[:1]:
        log.warning(
            "The class '%s' has too few different training images or parts to hold any out, so "
            "nothing checked how well it is learned. Add more.",
            label,
        )


def _small_classes(images: Sequence[ImageFile], card: Card) -> list[str]:
    if card.is_embedding:
        return []
    examples = _examples(images, card, "none")
    if not card.output.gives_one_class:
        counts = examples.sets_of_each_class.tolist()
        return [label for label, count in zip(card.labels, counts, strict=True) if count < 2]
    can_hold_out = set(examples.truth[examples.can_hold_out].tolist())
    return [label for index, label in enumerate(card.labels) if index not in can_hold_out]


def _examples(images: Sequence[ImageFile], card: Card, class_weights: ClassWeights) -> Examples:
    known = {} if card.is_embedding else dict(zip(images, card.truth(images), strict=True))
    wanted, fitting = card.pseudo_labels | known, with_pseudo_labelled(images, card)
    truth = torch.from_numpy(np.array([wanted[image] for image in fitting]))
    weights = weight_by_class(class_weights, truth, card.labels)
    return Examples(truth, weights, _sets(tuple(fitting)), card.output, len(images))


@lru_cache(maxsize=4)  # a search fits many heads on the same images
def _sets(images: tuple[ImageFile, ...]) -> list[list[int]]:
    rows = {image: row for row, image in enumerate(images)}
    return [[rows[image] for image in some] for some in inseparable(images)]
