"""Which images calibrate, as a file in `calibration/` describes it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from vitedge.data.batches import batches
from vitedge.data.folders import ImageFile
from vitedge.data.roles import draw
from vitedge.quant.ranges import RangeMethod, RangeObserver
from vitedge.quant.scheme import Scheme
from vitedge.runtime.inputs.preprocessing import Preprocessing
from vitedge.support.errors import InputError
from vitedge.support.settings import Settings

BATCH_SIZE = 4


class Calibration(Settings):
    """`images` set the ranges. Pruning fits far more numbers, so it has a count of its own."""

    images: int = Field(96, ge=1, strict=True)
    pruning_images: int = Field(192, ge=1, strict=True)
    draw: Literal["by_class", "random"] = "by_class"
    seed: int = Field(0, ge=0, lt=2**32, strict=True)
    range: RangeMethod = "mse"
    percentile: float = Field(99.999, gt=50, le=100)

    def observer(self, scheme: Scheme) -> RangeObserver:
        return RangeObserver(self.range, self.percentile, scheme)


class CalibrationImages:
    """Non-scoring images in their drawn order. It remembers which of them a pass has read."""

    def __init__(self, pool: Sequence[ImageFile], calibration: Calibration) -> None:
        self.order = draw(pool, None, calibration.seed)
        if calibration.draw == "by_class":
            self.order = classes_in_turn(self.order)
        self.used: set[str] = set()

    def __len__(self) -> int:
        return len(self.order)

    def batches(
        self,
        count: int,
        preprocessing: Preprocessing,
        description: str,
        size: int = BATCH_SIZE,
        start: int = 0,
    ) -> Iterator[Tensor]:
        if not self.order:
            raise InputError("This needs images to calibrate on. Give --calibration DIR.")
        chosen = self.order[start : start + count]
        self.used.update(image.digest for image in chosen)
        return map(torch.from_numpy, batches(chosen, preprocessing, size, description))


def classes_in_turn(images: list[ImageFile]) -> list[ImageFile]:
    """One of each class, then a second of each, so that a small draw still meets rare classes."""
    seen = Counter[str]()

    def turn(image: ImageFile) -> int:
        seen[image.class_name] += 1
        return seen[image.class_name]

    return sorted(images, key=turn)


def balanced_draw(images: Sequence[ImageFile], count: int) -> list[ImageFile]:
    return classes_in_turn(draw(images, None))[:count]
