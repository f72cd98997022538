"""Everything that is measured, as it runs on the machine being measured, local or remote.

Each job takes and yields plain JSON values.
"""

from __future__ import annotations

import contextlib
import math
import platform
from pathlib import Path
from typing import Any, Iterator

import numpy as np

from ..backends.base import Backend
from ..backends.registry import ENGINES
from ..deployable import Deployable
from ..errors import VitedgeError, log
from ..gate import log_odds
from ..inference.clips import classify_clip
from ..inference.predictions import MAX_CLASSES_KEPT, decode
from ..inference.predictor import SLOW_TRTEXEC
from ..inference.self_test import run_self_test
from ..inference.stages import Stages
from ..inputs.frames import camera_frame
from ..inputs.prefetch import prefetch
from ..machine import describe_cpu, physical_cores
from ..output_kinds import CLASSES
from .cpu_use import cpu_seconds
from .memory import model_peak_bytes
from .operators import time_by_operator
from .power import find_power_meter
from .sustained import CameraLoop, Load
from .system_info import describe_board, hottest_celsius
from .timing import (
    WARMUP_RUNS,
    TrtexecWorkload,
    Workload,
    cascade_workload,
    time_in_turns,
    workload_of,
)


class Jobs:
    def __init__(self, backend: Backend, threads: int | None) -> None:
        self._backend, self._threads = backend, threads or physical_cores()

    def describe(self) -> Iterator[dict[str, Any]]:
        cpu, features = describe_cpu()
        engine = self._backend.describe()
        yield {
            "device": cpu,
            "features": [] if "capability" in engine else features,
            "system": f"{platform.system()} {platform.machine()}",
            "threads": self._threads,
            "board": describe_board(),
            "temperature_c": hottest_celsius(),
            **engine,
        }

    def prepare(self, model: dict[str, Any], batch_size: int) -> Iterator[dict[str, Any] | None]:
        """Build each stage, and check it against its stored outputs. Yield the last engine."""
        for stage in Deployable.from_dict(model).stages:
            built = self._backend.build(stage, batch_size)
            if stage.self_test:
                runner = self._backend.open(stage, self._threads, batch_size)
                run_self_test(stage, runner, batch_size)
        yield built

    def classify(self, model: dict[str, Any], files: list[str]) -> Iterator[list[Any]]:
        """For each image, a row of `Answers`."""
        stages = self._open(model, 1)
        if not stages.stays_loaded:
            log.warning(SLOW_TRTEXEC)
        for prepared in prefetch(stages.load, map(Path, files)):
            found = stages.run(prepared)
            said, outputs = decode(stages.model, found), found.logits
            is_kept = stages.model.output_kind != CLASSES or len(outputs) <= MAX_CLASSES_KEPT
            kept = outputs.tolist() if is_kept else []
            answer = said["best"], said["score"], said["passed"]
            gate = stages.model.gate
            may_pass = bool(gate and gate.is_labelled_good(outputs) and not found.is_barred)
            odds = float(log_odds(outputs, gate.index)) if gate else 0.0
            yield [*answer, found.passed_on, kept, found.novelty, odds, may_pass]

    def logits(self, model: dict[str, Any], files: list[str]) -> Iterator[list[float]]:
        stages = self._open(model, 1)
        for prepared in prefetch(stages.load, map(Path, files)):
            yield stages.run(prepared).logits.tolist()

    def classify_clips(
        self, model: dict[str, Any], files: list[str], stride: int, smooth: int
    ) -> Iterator[dict[str, Any]]:
        stages = self._open(model, 1)
        for file in files:
            yield from classify_clip(Path(file), stages, stages.run, stride, smooth)

    def time(
        self, models: list[dict[str, Any]], batch_size: int, runs: int, per_turn: int
    ) -> Iterator[list[list[float]]]:
        workloads = [_workload(self._open(each, batch_size), each, batch_size) for each in models]
        yield from time_in_turns(workloads, runs, per_turn=per_turn)

    def cpu_use(self) -> Iterator[list[float] | None]:
        yield cpu_seconds()

    def operators(self, model: dict[str, Any]) -> Iterator[dict[str, float]]:
        yield time_by_operator(self._backend.name, Deployable.from_dict(model), self._threads)

    def footprint(
        self, model: dict[str, Any], batch_size: int, seconds: float
    ) -> Iterator[dict[str, Any]]:
        """Memory, and power at full load, with no other model loaded."""
        name, deployable = self._backend.name, Deployable.from_dict(model)
        # The PyTorch engines need all of vitedge, and the new process has only the runtime.
        peak = name in ENGINES and model_peak_bytes(name, deployable, self._threads, batch_size)
        figures: dict[str, Any] = {"peak_memory_mb": peak / 1e6 if peak else None}
        on_gpu = "capability" in self._backend.describe()
        meter = find_power_meter(on_gpu, seconds)
        if on_gpu or meter:
            stages = self._open(model, batch_size)
            workload = _workload(stages, model, batch_size)
            with meter or contextlib.nullcontext():
                period = workload.keep_busy(seconds if meter else 0)
            figures["power"] = meter and meter.summarise(period, batch_size)
            figures["gpu_memory_mb"] = (
                sum(each.gpu_bytes or 0 for each in stages.runners) / 1e6 or None
            )
            if meter and not figures["power"]:
                log.warning("Power is absent: the meter here showed this user no known rail.")
        yield figures

    def sustain(
        self, model: dict[str, Any], load: dict[str, Any], frame_size: list[int]
    ) -> Iterator[dict[str, Any] | None]:
        """Run a camera loop. Yield None each second, for progress, and then its figures.

        A cascade passes every frame on, as a camera loop must keep up with its worst case.
        """
        if model["cascade"]:
            model = {**model, "cascade": {**model["cascade"], "threshold": math.inf}}
        stages = self._open(model, 1)
        if not stages.stays_loaded:
            raise VitedgeError(
                "A camera loop needs TensorRT's Python module, and only trtexec was found. On a "
                "Jetson, use the system's python3."
            )
        width, height = frame_size
        frame = np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)

        def predict() -> None:
            prepared = stages.prepare(camera_frame(frame, "bgr", None))
            decode(stages.model, stages.run(prepared))

        for _ in range(WARMUP_RUNS):
            predict()
        loop = CameraLoop(predict, Load(**load))
        meter = find_power_meter(stages.runners[0].on_gpu, load["seconds"])
        with meter or contextlib.nullcontext():
            yield from (None for _ in loop.run())
        yield {**loop.summarise(), "power": meter and meter.summarise(loop.period, 1)}

    def _open(self, model: dict[str, Any], batch_size: int) -> Stages:
        deployable, backend = Deployable.from_dict(model), self._backend
        return Stages(deployable, lambda stage: backend.open(stage, self._threads, batch_size))


def _workload(stages: Stages, model: dict[str, Any], batch_size: int) -> Workload | TrtexecWorkload:
    if stages.model.cascade:
        return cascade_workload(stages, model["timed_on"])
    return workload_of(stages.runners[0], batch_size)
