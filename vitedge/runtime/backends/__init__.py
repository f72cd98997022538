"""What every backend offers. Each is imported only if asked for, as a device has just one."""

from __future__ import annotations

import importlib
from abc import ABC, abstractmethod
from typing import Any, Iterator

import numpy as np

from ..deployable import Deployable
from ..engines import Engine
from ..errors import VitedgeError, first_line

# A GPU's governor needs about this long under load to settle on a clock.
GPU_WARMUP_SECONDS = 0.25


class Runner(ABC):
    """A loaded model: float32 NCHW pixels in, outputs out. A call returns once they are ready."""

    image_size: tuple[int, int]
    # None if it takes batches of any size.
    fixed_batch: int | None = None
    on_gpu = False
    gpu_bytes: int | None = None
    # False if each call has to start a program and load the model again.
    stays_loaded = True

    @abstractmethod
    def outputs(self, pixels: np.ndarray) -> dict[str, np.ndarray]:
        """By name, in the order of the graph."""

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        return next(iter(self.outputs(pixels).values()))

    def run_one(self, pixels: np.ndarray) -> np.ndarray:
        """The logits of one image. Neither has a batch axis."""
        logits: np.ndarray = self(pixels[None])[0]
        return logits

    def sample_input(self, batch_size: int) -> np.ndarray:
        """Seeded noise of the right shape. No graph's work depends on the pixels' values."""
        shape = (batch_size, 3, *self.image_size)
        return np.random.default_rng(0).standard_normal(shape, dtype=np.float32)


class Backend(ABC):
    """An engine that works on this machine. Making one that does not raises an error."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """`engine` and, on a GPU, its `device` name, its `capability` and any `tensorrt`."""

    def build(self, model: Deployable, batch_size: int) -> dict[str, Any] | None:
        """Compile the model unless that is cached, and give what was built, if anything is."""
        return None

    @abstractmethod
    def open(self, model: Deployable, threads: int | None, batch_size: int) -> Runner: ...

    def open_in_bundle(self, model: Deployable, threads: int | None, rebuild: bool) -> Runner:
        """For one image at a time. What is compiled may be kept beside the model."""
        return self.open(model, threads, 1)

    def profile(
        self, model: Deployable, threads: int | None, pixels: np.ndarray, runs: int
    ) -> Iterator[tuple[str, str, float]]:
        """Each node's name, operator and milliseconds, if the engine can tell."""
        return iter(())


def load_backend(engine: Engine) -> Backend:
    module, _, name = engine.backend.rpartition(".")
    try:
        kind: type[Backend] = getattr(importlib.import_module(module, __name__), name)
    except ImportError as error:
        raise VitedgeError(
            f"{engine.name} cannot be loaded ({first_line(error)}). Run `pip install "
            f"{engine.package}`."
        ) from error
    return kind(engine)
