"""How to train, as a recipe or a `--training` file says it."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from vitedge.support.settings import Settings

Augmentation = Literal["flip", "flip_vertical", "turn", "crop", "light"]
ClassName = Annotated[str, BeforeValidator(str)]
ClassWeights = Literal["balanced", "none"] | dict[ClassName, Annotated[float, Field(gt=0)]]
Epochs = Annotated[int, Field(ge=1, le=10_000, strict=True)]
BatchSize = Annotated[int, Field(ge=1, le=65_536, strict=True)]
Share = Annotated[float, Field(ge=0, le=1, strict=True)]
NonNegative = Annotated[float, Field(ge=0, strict=True)]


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
