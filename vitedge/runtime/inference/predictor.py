"""Classifying with a bundle: frames from a camera, image files or clips."""

from __future__ import annotations

import os
import threading
from dataclasses import replace
from pathlib import Path
from typing import Iterable, Iterator
from weakref import WeakSet

import numpy as np

from ..backends.base import Runner
from ..backends.cuda import Cuda
from ..backends.registry import find_backend
from ..deployable import CPU_ENGINE, Deployable, from_bundle, self_test_files
from ..errors import InputError, VitedgeError, log
from ..inputs.frames import Frame, camera_frame
from ..machine import is_jetson
from ..manifest import find_bundle, read_manifest
from .clips import check_sampling, classify_clip
from .drift import Drift, Familiar, appearance, detect_drift, pixels_of
from .predictions import Prediction, decode, prediction_from
from .self_test import Outcome, run_self_test
from .stages import Outputs, Prepared, Stages

SLOW_TRTEXEC = (
    "This Python cannot import tensorrt, so trtexec starts for each image, which takes seconds. "
    "On a Jetson, the system's python3 can."
)


class Predictor:
    """A bundle, loaded once. It may be shared between threads, and with forked processes.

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
        folder = find_bundle(bundle) or Path(bundle)
        manifest = read_manifest(folder)
        self._model = from_bundle(folder, manifest)
        self._familiar = manifest.get("familiar")
        self.labels: list[str] = manifest["labels"]
        self.engine = engine or _engine_for(self._model)
        self._threads = threads
        self._stages_by_process = {os.getpid(): self._open_all(rebuild)}
        if not self._stages.stays_loaded:
            log.warning(SLOW_TRTEXEC)
        self._lock = threading.Lock()
        _predictors.add(self)

    def predict(self, frame: Frame, *, order: str = "rgb", bits: int | None = None) -> Prediction:
        """Classify height x width (x channels) of uint8 or uint16, or a Pillow image.

        `order` is "bgr" for OpenCV. `bits` is for a 10- or 12-bit sensor that fills the low bits,
        and is by default that of the files which the bundle was made with.
        """
        return self._decide("", self._run(self._prepare(frame, order, bits)))

    __call__ = predict

    def logits(self, frame: Frame, *, order: str = "rgb", bits: int | None = None) -> np.ndarray:
        """The outputs: a logit for each of `labels`, a binary model's one, or an embedding."""
        return self._run(self._prepare(frame, order, bits)).logits

    def predict_file(self, path: str | os.PathLike[str]) -> Prediction:
        return self._decide(str(path), self._run(self._stages.load(Path(path))))

    def predict_clip(
        self, path: str | os.PathLike[str], *, stride: int = 1, smooth: int = 1
    ) -> Iterator[Prediction]:
        """One for every `stride`-th frame, averaged over the last `smooth`; then the clip's."""
        check_sampling(stride, smooth)
        records = classify_clip(Path(path), self._stages, self._run, stride, smooth)
        return (prediction_from(str(path), record, self.labels) for record in records)

    def drift(
        self,
        images: Iterable[Frame | str | os.PathLike[str]],
        *,
        order: str = "rgb",
        bits: int | None = None,
    ) -> Drift:
        """Whether frames, files or folders differ from the images that the bundle was made with."""
        if not self._familiar:
            raise InputError(
                f"{self._model.name} keeps nothing of the images that it was made with. Make it "
                "again with --reject-unknown RATE, such as 0.02."
            )
        preprocessing, rows = self._model.preprocessing, []
        for pixels in pixels_of(images, preprocessing, order, bits):
            with self._lock:
                novelty = self._stages.run_stage(-1, pixels).novelty
            rows.append((novelty, *appearance(pixels, preprocessing)))
        return detect_drift(np.array(rows), Familiar(**self._familiar))

    def self_test(self) -> Outcome:
        """Raise an error unless this device gives the outputs that the bundle stores.

        Both stages of a cascade are tested, and the outcome is that of the one nearer its limit.
        """
        outcomes = []
        for stage, runner in zip(self._model.stages, self._stages.runners):
            bundle = stage.file.parent
            files = self_test_files(bundle, read_manifest(bundle)["hashes"])
            with self._lock:
                outcomes.append(run_self_test(replace(stage, self_test=files), runner))
        return max(outcomes, key=lambda each: each.logit_distance / each.tolerance)

    @property
    def _stages(self) -> Stages:
        """An engine's threads do not survive a fork, so each process loads the model itself.

        That of the parent is kept, as closing it would wait for those threads.
        """
        if os.getpid() not in self._stages_by_process:
            self._stages_by_process.setdefault(os.getpid(), self._open_all(False))
        return self._stages_by_process[os.getpid()]

    def _open_all(self, rebuild: bool) -> Stages:
        return Stages(self._model, lambda stage: self._open(stage, rebuild))

    def _open(self, stage: Deployable, rebuild: bool) -> Runner:
        if self.engine != "tensorrt":
            return find_backend(self.engine).open(stage, self._threads, 1)
        from ..backends.bundle_engine import open_bundle_engine

        return open_bundle_engine(stage.file.parent, stage, rebuild)

    def _prepare(self, frame: Frame, order: str, bits: int | None) -> Prepared:
        usual_bits = self._model.preprocessing.bits
        return self._stages.prepare(camera_frame(frame, order, bits, usual_bits))

    def _run(self, prepared: Prepared) -> Outputs:
        with self._lock:
            return self._stages.run(prepared)

    def _decide(self, path: str, outputs: Outputs) -> Prediction:
        return prediction_from(path, decode(self._model, outputs), self.labels)


_predictors: WeakSet[Predictor] = WeakSet()
_paused = threading.local()


def _pause_all() -> None:
    """A fork in the middle of a run would leave the child with locks that nothing releases."""
    _paused.locks = sorted((each._lock for each in list(_predictors)), key=id)
    for lock in _paused.locks:
        lock.acquire()


def _resume_all() -> None:
    for lock in _paused.locks:
        lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_pause_all, after_in_parent=_resume_all, after_in_child=_resume_all)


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
