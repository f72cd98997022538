"""Swapping a model's classifier for one with the user's classes."""

from dataclasses import replace

import torch
from torch import nn

from vitedge.data.roles import Split
from vitedge.errors import InputError
from vitedge.models.model import Model
from vitedge.models.vit import ViT, linear_from
from vitedge.models.wrapped import Wrapped, build_module


def class_names(split: Split) -> list[str]:
    names = sorted({image.class_name for image in split.fit})
    if unseen := sorted({image.class_name for image in split.score}.difference(names)):
        raise InputError(
            f"The class '{unseen[0]}' has images to score but none to train on. Add training "
            "images under the same folder name, or remove the class."
        )
    if len(names) < 2:
        raise InputError(
            f"There is only one class, '{names[0]}'. Give a folder for each of two or more."
        )
    return names


def give_new_head(model: Model, labels: list[str]) -> nn.Linear:
    """Change `model` in place, and give its new, unfitted head."""
    if model.scheme:
        raise InputError(
            f"This bundle of {model.card.source.name} is already quantized. Fine-tune the "
            "original and then compress it, or start from `vitedge export BUNDLE --precision fp32`."
        )
    network, card = model.network, model.card
    if isinstance(network, ViT):
        features = network.structure.readout_tokens * network.structure.width
        head = linear_from(torch.zeros(len(labels), features), torch.zeros(len(labels)))
        network.head = head
    else:
        model.network, head = _rebuilt(network, len(labels))
    card.labels, card.synsets = labels, None
    # Nothing is cropped: what tells the user's classes apart may sit at an edge.
    card.preprocessing = replace(card.preprocessing, mode="squash", resize=card.preprocessing.size)
    return head


def _rebuilt(network: Wrapped, classes: int) -> tuple[Wrapped, nn.Linear]:
    structure = network.structure.model_copy(update={"classes": classes})
    module = build_module(structure)
    old, new = network.module.state_dict(), module.state_dict()
    linears = [(name, each) for name, each in module.named_modules() if isinstance(each, nn.Linear)]
    for name, head in linears[-1:]:
        body = {key: old.get(key) for key in new if not key.startswith(f"{name}.")}
        fits = all(kept is not None and kept.shape == new[key].shape for key, kept in body.items())
        if fits and head.out_features == classes and head.bias is not None:
            module.load_state_dict(body, strict=False)
            return Wrapped(structure, module), head
    raise InputError(
        f"{structure.architecture} does not end in a single linear layer, so it cannot take a new "
        "head. Choose another model."
    )
