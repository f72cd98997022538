"""Classifying with a bundle: frames from a camera, image files or clips."""

from __future__ import annotations

import os
import threading
from dataclasses import replace
from pathlib import Path
from typing import Any, Iterator

import numpy as np

from ..backends.base import Runner
from ..backends.cuda import Cuda
from ..backends.registry import find_backend
from ..deployable import CPU_ENGINE, Deployable, from_bundle, self_test_files
from ..errors import VitedgeError, log
from ..inputs.frames import frame_image
from ..machine import is_jetson
from ..manifest import find_bundle, read_manifest
from .clips import check_sampling, classify_clip
from .predictions import Prediction, prediction_from, rank
from .self_test import Outcome, run_self_test

SLOW_TRTEXEC = (
    "This Python cannot import tensorrt, so trtexec starts for each image, which takes seconds. "
    "On a Jetson, the system's python3 can."
)


class Predictor:
    """A bundle, loaded once. It may be shared between threads.

    `engine` is the bundle's own by default. `rebuild` makes a TensorRT engine afresh.
    """

    def __init__(
        self,
        bundle: str | os.PathLike[str],
        *,
        engine: str | None = None,
        threads: int | None = None,
        rebuild: bool = False,
    ) -> None:
        self._bundle = find_bundle(bundle) or Path(bundle)
        self._manifest: dict[str, Any] = read_manifest(self._bundle)
        self._model = from_bundle(self._bundle, self._manifest)
        self.labels: list[str] = self._manifest["labels"]
        self.engine = engine or _engine_for(self._model)
        self._runner = self._open(threads, rebuild)
        self._lock = threading.Lock()

    def predict(
        self, frame: np.ndarray, *, order: str = "rgb", bits: int | None = None
    ) -> Prediction:
        """Classify height x width (x channels) of uint8 or uint16.

        `order` is "bgr" for OpenCV. `bits` is for a 10- or 12-bit sensor that fills the low bits.
        """
        return self._decide("", self.logits(frame, order=order, bits=bits))

    __call__ = predict

    def logits(
        self, frame: np.ndarray, *, order: str = "rgb", bits: int | None = None
    ) -> np.ndarray:
        """One for each of `labels`."""
        return self._run(self._model.preprocessing.apply(frame_image(frame, order, bits)))

    def predict_file(self, path: str | os.PathLike[str]) -> Prediction:
        return self._decide(str(path), self._run(self._model.preprocessing.load(Path(path))))

    def predict_clip(
        self, path: str | os.PathLike[str], *, stride: int = 1, smooth: int = 1
    ) -> Iterator[Prediction]:
        """One for every `stride`-th frame, averaged over the last `smooth`; then the clip's."""
        check_sampling(stride, smooth)
        records = classify_clip(Path(path), self._model, self._run, stride, smooth)
        return (prediction_from(str(path), record, self.labels) for record in records)

    def self_test(self) -> Outcome:
        """Raise an error unless this device gives the outputs that the bundle stores."""
        files = self_test_files(self._bundle, self._manifest["hashes"])
        with self._lock:
            return run_self_test(replace(self._model, self_test=files), self._runner)

    def _open(self, threads: int | None, rebuild: bool) -> Runner:
        if self.engine != "tensorrt":
            return find_backend(self.engine).open(self._model, threads, 1)
        from ..backends.bundle_engine import open_bundle_engine

        runner = open_bundle_engine(self._bundle, self._model, rebuild)
        if not runner.stays_loaded:
            log.warning(SLOW_TRTEXEC)
        return runner

    def _run(self, pixels: np.ndarray) -> np.ndarray:
        with self._lock:
            return self._runner.run_one(pixels)

    def _decide(self, path: str, logits: np.ndarray) -> Prediction:
        [index], score = rank(logits, self._model.name)
        gate = self._model.gate
        passed = gate.passes(logits) if gate else None
        return Prediction(path, index, self.labels[index], score, passed)


def _engine_for(model: Deployable) -> str:
    """A laptop may try a GPU's bundle. A machine that has a GPU must use it, or fail."""
    if model.deployment.for_gpu and not is_jetson():
        try:
            Cuda()
        except VitedgeError:
            log.warning(
                "This bundle is for an NVIDIA GPU, and none is usable here. It runs on the CPU "
                "instead, with ONNX Runtime, which says nothing of its speed on a GPU."
            )
            return CPU_ENGINE
    return model.deployment.engine
