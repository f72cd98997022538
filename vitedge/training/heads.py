"""Swapping a model's classifier for one with the user's classes."""

from torch import Tensor, nn

from vitedge.models.model import Model
from vitedge.models.network import NoLinearHeadError
from vitedge.models.vit import linear_from
from vitedge.support.errors import InputError


def give_new_head(model: Model, labels: list[str]) -> None:
    """It is not yet fitted."""
    if model.scheme:
        raise InputError(
            f"This bundle of {model.card.source.name} is already quantized. Fine-tune the "
            "original and then compress it, or start from `vitedge export BUNDLE --precision fp32`."
        )
    model.network.reset_classifier(len(labels))
    card = model.card
    card.labels, card.synsets, card.gate, card.probed_on = labels, None, None, []


def head_of(model: Model) -> tuple[str, nn.Linear]:
    if not (head := model.network.classifier()):
        raise NoLinearHeadError(model.card.source.name)
    return head


def set_head(model: Model, weight: Tensor, bias: Tensor) -> None:
    """The new head is in float, even where the old one was quantized."""
    model.network.set_submodule(head_of(model)[0], linear_from(weight, bias))


def divide_logits(model: Model, temperature: float) -> None:
    """The head takes the temperature in, so that the exported logits need no further step."""
    _, head = head_of(model)
    set_head(model, head.weight / temperature, head.bias / temperature)
