"""Swapping a model's classifier for one with the user's classes."""

import torch
from torch import Tensor, nn

from vitedge.errors import InputError
from vitedge.models.model import Model
from vitedge.models.vit import ViT, linear_from
from vitedge.models.wrapped import Wrapped, build_module


def give_new_head(model: Model, labels: list[str]) -> None:
    """It is not yet fitted."""
    if model.scheme:
        raise InputError(
            f"This bundle of {model.card.source.name} is already quantized. Fine-tune the "
            "original and then compress it, or start from `vitedge export BUNDLE --precision fp32`."
        )
    network, card = model.network, model.card
    if isinstance(network, ViT):
        set_head(
            model, torch.zeros(len(labels), network.structure.features), torch.zeros(len(labels))
        )
    else:
        model.network = _rebuilt(network, len(labels))
    card.labels, card.synsets, card.gate, card.probed_on = labels, None, None, []


def head_of(model: Model) -> tuple[str, nn.Linear]:
    """The last linear layer, and its name."""
    layers = model.network.named_modules()
    linears = [(name, layer) for name, layer in layers if isinstance(layer, nn.Linear)]
    if not linears or linears[-1][1].out_features != len(model.card.labels):
        raise _no_linear_head(model.card.source.name)
    return linears[-1]


def set_head(model: Model, weight: Tensor, bias: Tensor) -> None:
    """The new head is in float, even where the old one was quantized."""
    if isinstance(model.network, ViT):
        model.network.head = linear_from(weight, bias)
    else:
        model.network.set_submodule(head_of(model)[0], linear_from(weight, bias))


def divide_logits(model: Model, temperature: float) -> None:
    """The head takes the temperature in, so that the exported logits need no further step."""
    _, head = head_of(model)
    set_head(model, head.weight / temperature, head.bias / temperature)


def _rebuilt(network: Wrapped, classes: int) -> Wrapped:
    structure = network.structure.model_copy(update={"classes": classes})
    module = build_module(structure)
    old, new = network.module.state_dict(), module.state_dict()
    linears = [(name, each) for name, each in module.named_modules() if isinstance(each, nn.Linear)]
    for name, head in linears[-1:]:
        body = {key: old.get(key) for key in new if not key.startswith(f"{name}.")}
        fits = all(kept is not None and kept.shape == new[key].shape for key, kept in body.items())
        if fits and head.out_features == classes and head.bias is not None:
            module.load_state_dict(body, strict=False)
            nn.init.zeros_(head.weight)
            nn.init.zeros_(head.bias)
            return Wrapped(structure, module)
    raise _no_linear_head(structure.architecture)


def _no_linear_head(name: str) -> InputError:
    return InputError(
        f"{name} does not end in a single linear layer, so it cannot take a new head. Choose "
        "another model."
    )
