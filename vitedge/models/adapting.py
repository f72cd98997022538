"""Fitting a model to the user's camera and class names, without touching what it has learned."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

from vitedge.errors import InputError
from vitedge.files import read_text
from vitedge.models.model import Model
from vitedge.models.vit import ViT, resize_positions
from vitedge.models.wrapped import Wrapped
from vitedge.runtime.preprocessing import Preprocessing

RESIZE_MODES = {"squash": "squash", "crop": "cover", "pad": "contain"}
MAX_SIDE = 2048
MAX_LABELS_BYTES = 10_000_000
MAX_REGION_END = 16_384


@dataclass(frozen=True)
class Framing:
    """What the user says of their images. Whatever is None stays as the model has it."""

    roi: Sequence[float] | None = None
    resize: str | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None

    def __post_init__(self) -> None:
        if self.resize not in (None, *RESIZE_MODES):
            raise InputError(f"--resize is '{self.resize}'. Give {', '.join(RESIZE_MODES)}.")
        for name, levels in (("mean", self.mean), ("std", self.std)):
            if levels is None:
                continue
            if len(levels) not in (1, 3) or not all(0 <= level <= 1 for level in levels):
                raise InputError(
                    f"--{name} is {_listed(levels)}. Give one value or three (R,G,B) from 0 to 1; "
                    "divide levels of 255 by 255."
                )
        if self.std is not None and min(self.std) == 0:
            raise InputError("--std holds a 0, which nothing can be divided by. Give above 0.")
        if self.roi is not None and not _is_region(self.roi):
            raise InputError(
                f"--roi is {_listed(self.roi)}. Give LEFT,TOP,WIDTH,HEIGHT inside the image: in "
                f"whole pixels up to {MAX_REGION_END}, or as shares such as 0.25,0,0.5,1."
            )

    def __bool__(self) -> bool:
        return any(part is not None for part in (self.roi, self.resize, self.mean, self.std))

    def applied_to(self, own: Preprocessing) -> Preprocessing:
        if self.resize:
            own = replace(own, mode=RESIZE_MODES[self.resize], resize=own.size)
        return replace(
            own,
            roi=own.roi if self.roi is None else tuple(map(float, self.roi)),
            mean=_by_channel(self.mean) or own.mean,
            std=_by_channel(self.std) or own.std,
        )


def set_size(model: Model, size: tuple[int, int]) -> None:
    """Another resolution. A ViT's position embeddings are interpolated."""
    network = model.network
    if isinstance(network, ViT):
        old = network.structure
        check_size(old.patch_size, size)
        network.image_size = size
        positions = resize_positions(network.positions.data, old.grid, network.structure.grid)
        network.positions = nn.Parameter(positions, requires_grad=False)
    else:
        require_size(network, size)
        network.note(image_size=size)
    model.card.preprocessing = model.card.preprocessing.at_size(*size)


def check_size(patch: int, size: tuple[int, int]) -> None:
    for side in size:
        if side % patch:
            raise InputError(
                f"{side} px is not a multiple of the model's {patch} px patch. "
                f"Use {max(1, round(side / patch)) * patch}."
            )


def require_size(network: Wrapped, size: tuple[int, int]) -> None:
    if not takes_size(network, size):
        raise InputError(
            f"{network.structure.architecture} cannot run at {size[0]} x {size[1]} px. Keep its "
            "own size."
        )


def takes_size(network: Wrapped, size: tuple[int, int]) -> bool:
    try:
        network(torch.zeros(1, 3, *size))
    except (AssertionError, RuntimeError, ValueError):
        return False
    return True


def read_labels(path: Path) -> list[str]:
    """A name on each line, in the order of the model's outputs."""
    try:
        lines = read_text(path, MAX_LABELS_BYTES).rstrip().splitlines()
    except OSError as error:
        raise InputError(f"--labels {path} cannot be read ({error.strerror}). Check it.") from error
    names: dict[str, int] = {}
    for number, name in enumerate(map(str.strip, lines), start=1):
        if not name or "\0" in name or name in names:
            fault = f"repeats line {names[name]}" if name in names else "is empty or not text"
            raise InputError(f"{path}, line {number} {fault}. Give each class a line of its own.")
        names[name] = number
    return list(names)


def name_outputs(model: Model, path: Path) -> None:
    names, card = read_labels(path), model.card
    if len(names) != len(card.labels):
        raise InputError(
            f"{path} names {len(names)} classes, and {card.source.name} has {len(card.labels)}. "
            "Give a name on each line, in the order of the model's outputs, with no heading."
        )
    card.labels, card.synsets = names, None
    card.gate = card.gate and replace(card.gate, ok_class=names[card.gate.index])


def _is_region(roi: Sequence[float]) -> bool:
    if len(roi) != 4 or not all(map(math.isfinite, roi)) or min(roi) < 0 or min(roi[2:]) == 0:
        return False
    end = max(roi[0] + roi[2], roi[1] + roi[3])
    if max(roi) <= 1:
        return end <= 1 + 1e-9
    return end <= MAX_REGION_END and all(value == int(value) for value in roi)


def _by_channel(levels: Sequence[float] | None) -> tuple[float, ...]:
    return tuple(map(float, levels)) * (3 // len(levels)) if levels else ()


def _listed(values: Sequence[float]) -> str:
    return ",".join(f"{value:g}" for value in values)
