"""A loaded model. A cascade runs its last stage only where its quick one is unsure."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Callable

import numpy as np

from ..backends.base import Runner
from ..blank import measure
from ..deployable import Deployable
from ..errors import InputError
from ..inputs.frames import Picture
from ..inputs.preprocessing import SomePicture
from ..output_kinds import class_logits

# A model's graph gives its novelty in units of its own threshold.
MAX_KNOWN_NOVELTY = 1.0


@dataclass(frozen=True)
class Prepared:
    """The first stage's input. A cascade keeps the `region`, in case its last stage needs it."""

    pixels: np.ndarray
    region: Picture | None


@dataclass(frozen=True)
class Outputs:
    """Of one image. `passed_on` means that they are those of a cascade's last stage.

    Only a model that passes or rejects looks whether it `is_blank`.
    """

    logits: np.ndarray
    novelty: float | None = None
    passed_on: bool = False
    is_blank: bool = False

    @property
    def known(self) -> bool | None:
        return None if self.novelty is None else self.novelty <= MAX_KNOWN_NOVELTY

    @property
    def is_barred(self) -> bool:
        """From passing, whatever its logits are."""
        return self.is_blank or self.known is False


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
        return self.prepare(self.model.preprocessing.decode(path), str(path))

    def prepare(self, image: SomePicture, name: str = "A frame") -> Prepared:
        region = self.model.preprocessing.region(image, name)
        pixels = self.model.stages[0].preprocessing.normalised(region)
        return Prepared(pixels, region if self.model.cascade else None)

    def run(self, prepared: Prepared) -> Outputs:
        found, gate = self._answer(prepared), self.model.gate
        if not gate:
            return found
        measures = measure(prepared.pixels, self.model.stages[0].preprocessing)
        return replace(found, is_blank=bool(gate.blank.is_blank(measures)))

    def _answer(self, prepared: Prepared) -> Outputs:
        """An image that is unknown to the quick stage is passed on, however sure that is."""
        found, cascade = self.run_stage(0, prepared.pixels), self.model.cascade
        if not cascade or (
            confidence(found.logits) >= cascade.threshold and found.known is not False
        ):
            return found
        assert prepared.region is not None
        pixels = self.model.preprocessing.normalised(prepared.region)
        return replace(self.run_stage(-1, pixels), passed_on=True)

    def run_stage(self, index: int, pixels: np.ndarray) -> Outputs:
        logits, *novelty = self.runners[index].outputs(pixels[None])
        if self.model.rejects_unknown and not novelty:
            raise InputError(
                f"{self.model.name} rejects unknown images, and this engine runs only its "
                "checkpoint, which cannot. Use --target tensorrt or onnxruntime-cuda."
            )
        return Outputs(logits[0], novelty[0].item() if novelty else None)
