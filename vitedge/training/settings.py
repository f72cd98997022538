"""How to train, as a recipe or a `--training` file says it, and the learning rates that follow."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor

from vitedge.models.network import Network
from vitedge.support.settings import Settings
from vitedge.tasks.task import ClassWeights

Augmentation = Literal["flip", "flip_vertical", "turn", "crop", "light"]
Epochs = Annotated[int, Field(ge=1, le=10_000, strict=True)]
BatchSize = Annotated[int, Field(ge=1, le=65_536, strict=True)]
Share = Annotated[float, Field(ge=0, le=1, strict=True)]
NonNegative = Annotated[float, Field(ge=0, strict=True)]
MOMENTUM = 0.9
BETAS = 0.9, 0.99
# SGD's steps follow the size of the gradient, and AdamW's do not.
SGD_RATE_FACTOR = 30
WEIGHT_DECAYS = {"adamw": 0.05, "sgd": 1e-4}
ORDINARY_WEIGHT = 0.06
POSITIONS = ("prefix", "prefix_positions", "positions")


class Training(Settings):
    """`batch_size` is the images in one update, over all processes and accumulated parts.

    0 turns `clip` and `patience` off.
    """

    epochs: Epochs = 10
    batch_size: BatchSize = 32
    accumulation: BatchSize | None = None
    optimizer: Literal["adamw", "sgd"] = "adamw"
    learning_rate: float | None = Field(None, gt=0, strict=True)
    weight_decay: NonNegative | None = None
    warmup: Share = 0.1
    clip: NonNegative = 1.0
    layer_decay: float = Field(1.0, gt=0, le=1, strict=True)
    augment: tuple[Augmentation, ...] = ("flip", "light")
    patience: int = Field(3, ge=0, strict=True)
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    seed: int = Field(0, ge=0, lt=2**32, strict=True)


class Finetuning(Training):
    layer_decay: float = Field(0.8, gt=0, le=1, strict=True)
    label_smoothing: float = Field(0.1, ge=0, lt=1, strict=True)
    class_weights: ClassWeights = "balanced"


def parameter_groups(
    network: Network, settings: Training, adamw_rate: float
) -> list[dict[str, Any]]:
    depths = network.parameter_depths()
    found = [
        (parameter, depths[name], parameter.ndim > 1 and name not in POSITIONS)
        for name, parameter in network.named_parameters()
    ]
    return groups_by_depth(found, settings, adamw_rate)


def groups_by_depth(
    parameters: Iterable[tuple[Tensor, int, bool]], settings: Training, adamw_rate: float
) -> list[dict[str, Any]]:
    """Of those that need gradients. Each comes with its depth, and with whether it decays.

    `adamw_rate` serves where the settings name no rate.
    """
    by_default = adamw_rate * (SGD_RATE_FACTOR if settings.optimizer == "sgd" else 1)
    rate = settings.learning_rate or by_default
    decay = settings.weight_decay
    decay = WEIGHT_DECAYS[settings.optimizer] if decay is None else decay
    groups = defaultdict(list)
    for parameter, depth, decays in parameters:
        if parameter.requires_grad:
            groups[depth, decays].append(parameter)
    return [
        {"params": some, "lr": rate * settings.layer_decay**depth, "weight_decay": decay * decays}
        for (depth, decays), some in sorted(groups.items(), key=lambda item: item[0])
    ]


def make_optimiser(groups: list[dict[str, Any]], settings: Training) -> torch.optim.Optimizer:
    if settings.optimizer == "sgd":
        return torch.optim.SGD(groups, momentum=MOMENTUM)
    return torch.optim.AdamW(groups, betas=BETAS, fused=True)


class SmallRowDamping:
    """Scales the learning rate down for weight rows of very small norm, in proportion to it.

    A LayerScale, as in DINOv2, is folded into the weights, and leaves rows that one ordinary step
    would overwrite.
    """

    def __init__(self, network: Network) -> None:
        self._held_back: list[tuple[Tensor, Tensor]] = []
        for layer in network.folded_layers():
            sizes = layer.weight.detach().square().mean(1).sqrt()
            share = 1 - (sizes / ORDINARY_WEIGHT).clamp(max=1)
            if share.any():
                self._held_back += [(layer.weight, share[:, None]), (layer.bias, share)]

    @contextmanager
    def around_step(self) -> Iterator[None]:
        before = [weight.detach().clone() for weight, _ in self._held_back]
        yield
        for (weight, share), old in zip(self._held_back, before, strict=True):
            weight.detach().lerp_(old, share)


def schedule_factor(step: int, steps: int, warmup: float) -> float:
    """Linear warm-up, and then cosine decay. Steps count from 0."""
    rising = round(warmup * steps)
    if step < rising:
        return (step + 1) / rising
    return (1 + math.cos(math.pi * (step - rising) / (steps - rising))) / 2
