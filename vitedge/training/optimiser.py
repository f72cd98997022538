"""Learning rates: by layer, and over time."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from vitedge.models.vit import ViT
from vitedge.training.settings import Training

MOMENTUM = 0.9
BETAS = 0.9, 0.99
# SGD's steps follow the size of the gradient, and AdamW's do not.
SGD_RATE_FACTOR = 30
WEIGHT_DECAYS = {"adamw": 0.05, "sgd": 1e-4}
# Another architecture's parameters are cut, in order, into as many levels as a ViT-B has.
LEVELS = 13
ORDINARY_WEIGHT = 0.06
POSITIONS = ("prefix", "prefix_positions", "positions")


def parameter_groups(
    network: nn.Module, settings: Training, adamw_rate: float
) -> list[dict[str, Any]]:
    """Those that need gradients. `adamw_rate` serves where the settings name no rate."""
    rate = settings.learning_rate or adamw_rate * (
        SGD_RATE_FACTOR if settings.optimizer == "sgd" else 1
    )
    decay = settings.weight_decay
    decay = WEIGHT_DECAYS[settings.optimizer] if decay is None else decay
    depths, groups = _depths(network), defaultdict(list)
    for name, parameter in network.named_parameters():
        if parameter.requires_grad:
            groups[depths[name], parameter.ndim > 1 and name not in POSITIONS].append(parameter)
    return [
        {"params": some, "lr": rate * settings.layer_decay**depth, "weight_decay": decay * decays}
        for (depth, decays), some in sorted(groups.items(), key=lambda item: item[0])
    ]


def make_optimiser(groups: list[dict[str, Any]], settings: Training) -> torch.optim.Optimizer:
    if settings.optimizer == "sgd":
        return torch.optim.SGD(groups, momentum=MOMENTUM)
    return torch.optim.AdamW(groups, betas=BETAS, fused=True)


class Damping:
    """Shortens the steps of a ViT's faint rows, in proportion to their size.

    A layer scale, as in DINOv2, is folded into the weights, and leaves rows that one ordinary step
    would overwrite.
    """

    def __init__(self, network: nn.Module) -> None:
        self._held_back: list[tuple[Tensor, Tensor]] = []
        for name, layer in network.linears() if isinstance(network, ViT) else ():
            sizes = layer.weight.detach().square().mean(1).sqrt()
            share = 1 - (sizes / ORDINARY_WEIGHT).clamp(max=1)
            if name != "head" and share.any():
                self._held_back += [(layer.weight, share[:, None]), (layer.bias, share)]

    @contextmanager
    def around_step(self) -> Iterator[None]:
        before = [weight.detach().clone() for weight, _ in self._held_back]
        yield
        for (weight, share), old in zip(self._held_back, before, strict=True):
            weight.detach().lerp_(old, share)


def rate_share(step: int, steps: int, warmup: float) -> float:
    """A straight rise, and then half a cosine. Steps count from 0."""
    rising = round(warmup * steps)
    if step < rising:
        return (step + 1) / rising
    return (1 + math.cos(math.pi * (step - rising) / (steps - rising))) / 2


def _depths(network: nn.Module) -> dict[str, int]:
    """How many levels each parameter lies below the head."""
    names = [name for name, _ in network.named_parameters()]
    if not isinstance(network, ViT):
        return {name: at * LEVELS // len(names) for at, name in enumerate(reversed(names))}
    blocks = len(network.layers)

    def depth(name: str) -> int:
        part, _, rest = name.partition(".")
        if part == "layers":
            return blocks - int(rest.partition(".")[0])
        return {"head": 0, "norm": 1}.get(part, blocks + 1)

    return {name: depth(name) for name in names}
