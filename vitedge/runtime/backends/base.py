"""What every inference engine offers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, Protocol

import numpy as np

from ..deployable import Deployable

# A GPU's governor needs about this long under load to settle on a clock.
GPU_WARMUP_SECONDS = 0.25


class Runner(ABC):
    """A loaded model: float32 NCHW pixels in, logits out. A call returns once they are ready."""

    image_size: tuple[int, int]
    on_gpu = False
    gpu_bytes: int | None = None
    # False if each call has to start a program and load the model again.
    stays_loaded = True

    @abstractmethod
    def outputs(self, pixels: np.ndarray) -> list[np.ndarray]:
        """The logits, and then the novelty if the model rejects unknown images."""

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        return self.outputs(pixels)[0]

    def run_one(self, pixels: np.ndarray) -> np.ndarray:
        """The logits of one image. Neither has a batch axis."""
        logits: np.ndarray = self(pixels[None])[0]
        return logits

    def sample_input(self, batch_size: int) -> np.ndarray:
        """Seeded noise of the right shape. No graph's work depends on the pixels' values."""
        shape = (batch_size, 3, *self.image_size)
        return np.random.default_rng(0).standard_normal(shape, dtype=np.float32)


class Backend(Protocol):
    """An engine that works on this machine. Making one that does not raises an error."""

    name: str

    def describe(self) -> dict[str, Any]:
        """`engine` and, on a GPU, its `device` name, its `capability` and any `tensorrt`."""

    def build(self, model: Deployable, batch_size: int) -> dict[str, Any] | None:
        """Compile the model unless that is cached, and give what was built, if anything is."""

    def open(self, model: Deployable, threads: int | None, batch_size: int) -> Runner: ...
