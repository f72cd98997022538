"""How to train, as a recipe or a `--training` file says it: augmentation, and learning rates.

A view of an image depends on its content and its number alone. So any process draws the same view
at any time, which lets a run resume and a teacher be cached.
"""

import math
import random
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

import torch
from PIL import Image, ImageEnhance
from pydantic import Field
from torch import Tensor

from vitedge.data.folders import ImageFile
from vitedge.models.network import Network
from vitedge.runtime.inputs.preprocessing import Preprocessing
from vitedge.support.settings import Settings
from vitedge.tasks.task import ClassWeights

Augmentation = Literal["flip", "flip_vertical", "turn", "crop", "zoom", "light"]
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
MIN_AREA, MIN_ZOOMED_AREA = 0.35, 0.5
MAX_STRETCH = 4 / 3
MAX_LIGHT_CHANGE = 0.2
TURNS = (Image.Transpose.ROTATE_90, Image.Transpose.ROTATE_180, Image.Transpose.ROTATE_270)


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

    def by_default(self, usual: Mapping[str, Any]) -> Self:
        """With those in place of its own defaults."""
        return self.model_copy(update={x: usual[x] for x in usual.keys() - self.model_fields_set})


class Effort(Training):
    """The last `blocks` train: all of them by default, and with 0 only a head is solved for.

    Each image is seen in as many `views`, in turn, or else in a new one each epoch. `features` is
    the weight of matching a teacher's, if there is one. A head that is solved for gets the
    `temperature` that suits its leave-one-out answers, unless one is given.
    """

    blocks: int | None = Field(None, ge=0, strict=True)
    views: int | None = Field(None, ge=1, strict=True)
    features: NonNegative = 1.0
    temperature: float | None = Field(None, gt=0, strict=True)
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
            if share.any() and layer.weight.requires_grad:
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


@dataclass(frozen=True)
class View:
    """View 0 is the image as it is."""

    image: ImageFile
    number: int = 0

    @property
    def name(self) -> str:
        return f"{self.image.digest}-{self.number}"

    def picture(self, preprocessing: Preprocessing, settings: Training) -> Image.Image:
        """The region of interest, augmented."""
        region = preprocessing.region(preprocessing.decode(self.image.path), str(self.image.path))
        draw = self._draw(settings)
        picture = self._moved(region, preprocessing, settings, draw)
        is_lit = self.number and "light" in settings.augment
        for change in (ImageEnhance.Brightness, ImageEnhance.Contrast) if is_lit else ():
            picture = change(picture).enhance(1 + draw.uniform(-1, 1) * MAX_LIGHT_CHANGE)
        return picture

    def moved(self, mask: Image.Image, framing: Preprocessing, settings: Training) -> Image.Image:
        """That of the region of interest, flipped, cropped and turned just as the picture is."""
        return self._moved(mask, framing, settings, self._draw(settings))

    def _draw(self, settings: Training) -> random.Random:
        return random.Random(f"{settings.seed}-{self.name}")

    def _moved(
        self, picture: Image.Image, framing: Preprocessing, settings: Training, draw: random.Random
    ) -> Image.Image:
        """Of a frame that is tiled, it is one tile: the middle one in view 0."""
        if tile := framing.tile:
            size = min(tile, picture.width), min(tile, picture.height)
            picture = _part_of(picture, size, draw if self.number else None)
        if not self.number:
            return picture
        # Alternating flips (Jordan, 2024), so that two views are never the same way round.
        parity = random.Random(f"{settings.seed}-{self.image.digest}").getrandbits(1)
        if "flip" in settings.augment and self.number % 2 == parity:
            picture = picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        return _augmented(picture, settings.augment, draw)


def _augmented(
    picture: Image.Image, kinds: Collection[Augmentation], draw: random.Random
) -> Image.Image:
    shares: tuple[float, float] | None = None
    if "crop" in kinds:
        area, stretch = draw.uniform(MIN_AREA, 1), MAX_STRETCH ** draw.uniform(-1, 1)
        shares = min(1, math.sqrt(area * stretch)), min(1, math.sqrt(area / stretch))
    elif "zoom" in kinds and draw.random() < 0.5:
        shares = (side := math.sqrt(draw.uniform(MIN_ZOOMED_AREA, 1))), side
    if shares:
        size = math.ceil(picture.width * shares[0]), math.ceil(picture.height * shares[1])
        picture = _part_of(picture, size, draw)
    if "flip_vertical" in kinds and draw.random() < 0.5:
        picture = picture.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
    if "turn" in kinds and draw.random() < 0.75:
        picture = picture.transpose(draw.choice(TURNS))
    return picture


def _part_of(
    picture: Image.Image, size: tuple[int, int], draw: random.Random | None
) -> Image.Image:
    """From anywhere, or else from the middle."""
    spare = picture.width - size[0], picture.height - size[1]
    left, top = (draw.randint(0, each) if draw else each // 2 for each in spare)
    return picture.crop((left, top, left + size[0], top + size[1]))
