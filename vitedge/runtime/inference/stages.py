"""A loaded model. A cascade runs its last stage only where its quick one is unsure."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Callable

import numpy as np
from PIL import Image

from ..backends.base import Runner
from ..deployable import Deployable
from ..inputs.images import decode
from ..output_kinds import class_logits


@dataclass(frozen=True)
class Prepared:
    """The first stage's input. A cascade keeps the `region`, in case its last stage needs it."""

    pixels: np.ndarray
    region: Image.Image | None


def confidence(logits: np.ndarray) -> np.ndarray:
    """The gap between the two highest probabilities, from 0 to 1."""
    logits = class_logits(logits)
    exponents = np.exp(logits - logits.max(-1, keepdims=True))
    second = np.partition(exponents, -2, axis=-1)[..., -2]
    gap: np.ndarray = (1 - second) / exponents.sum(-1)
    return gap


class Stages:
    def __init__(self, model: Deployable, open_runner: Callable[[Deployable], Runner]) -> None:
        self.model, self.runners = model, [open_runner(stage) for stage in model.stages]

    @property
    def stays_loaded(self) -> bool:
        return self.runners[0].stays_loaded

    def load(self, path: Path) -> Prepared:
        return self.prepare(decode(path), str(path))

    def prepare(self, image: Image.Image, name: str = "A frame") -> Prepared:
        region = self.model.preprocessing.region(image, name)
        pixels = self.model.stages[0].preprocessing.normalised(region)
        return Prepared(pixels, region if self.model.cascade else None)

    def run(self, prepared: Prepared) -> tuple[np.ndarray, bool]:
        """The logits, and whether the image was passed on to get them."""
        logits, cascade = self.runners[0].run_one(prepared.pixels), self.model.cascade
        if not cascade or confidence(logits) >= cascade.threshold:
            return logits, False
        assert prepared.region is not None
        return self.runners[-1].run_one(self.model.preprocessing.normalised(prepared.region)), True

    def logits(self, prepared: Prepared) -> np.ndarray:
        return self.run(prepared)[0]
