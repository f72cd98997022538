"""Labels, class weights, and the temperature that makes scores mean what they say."""

import math
from collections.abc import Sequence

import torch
from scipy.optimize import minimize_scalar
from torch import Tensor
from torch.nn import functional

from vitedge.data.folders import ImageFile
from vitedge.data.labels import class_indices
from vitedge.errors import InputError, suggestion
from vitedge.models.card import Card
from vitedge.training.settings import ClassWeights

LOG_TEMPERATURES = -7.0, 7.0


def truth_of(images: Sequence[ImageFile], card: Card) -> Tensor:
    return torch.tensor(class_indices(images, card.labels, card.synsets))


def weight_by_class(wanted: ClassWeights, truth: Tensor, labels: Sequence[str]) -> Tensor:
    """Scaled so that the images' weights average 1."""
    if wanted == "balanced":
        weights = 1 / truth.bincount(minlength=len(labels)).clamp(min=1)
    else:
        given = {} if wanted == "none" else wanted
        check_class_weights(given, labels)
        weights = torch.tensor([given.get(label, 1.0) for label in labels])
    return weights / weights[truth].mean()


def check_class_weights(wanted: ClassWeights | None, labels: Sequence[str]) -> None:
    for name in wanted if isinstance(wanted, dict) else ():
        if name not in labels:
            raise InputError(
                f"`class_weights` names '{name}', which is no class.{suggestion(name, labels)} "
                f"Use the classes' names, such as '{labels[0]}'."
            )


def fit_temperature(
    logits: Tensor, truth: Tensor, weights: Tensor | None = None, smoothing: float | None = None
) -> tuple[float, float]:
    """What to divide held-out logits by for the least cross-entropy, and that cross-entropy.

    By default one image is taken to be wrong, or a faultless set would ask for certainty.
    """
    smoothing = 1 / (len(truth) + 2) if smoothing is None else smoothing
    logits = logits.double()

    def loss(log_temperature: float) -> float:
        scaled = logits / math.exp(log_temperature)
        each = functional.cross_entropy(scaled, truth, reduction="none", label_smoothing=smoothing)
        return float(each.mean() if weights is None else (each * weights).sum() / weights.sum())

    best = minimize_scalar(loss, bounds=LOG_TEMPERATURES, options={"xatol": 1e-4})
    return math.exp(best.x), float(best.fun)
