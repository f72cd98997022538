"""How much each class counts in a loss."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vitedge.support.errors import InputError, suggestion
from vitedge.training.settings import ClassWeights


def weight_by_class(wanted: ClassWeights, truth: Tensor, labels: Sequence[str]) -> Tensor:
    """Scaled so that the images' weights average 1. An image of several labels has no one class."""
    if truth.ndim > 1:
        return torch.ones(len(labels))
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
