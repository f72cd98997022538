"""Everything that is measured, as it runs on the machine being measured, local or remote.

Each job takes plain JSON values, and yields those or arrays.
"""

from __future__ import annotations

import contextlib
import platform
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any, Iterator

import numpy as np

from ..backends import Backend
from ..composition import Composition, answer_clip, compose
from ..decoding import Outputs
from ..deployable import Deployable
from ..errors import VitedgeError, log
from ..inputs.images import camera_frame
from ..machine import describe_cpu, physical_cores, prefetch
from ..predictor import SLOW_TRTEXEC
from ..self_test import run_self_test
from .sensors import cpu_seconds, find_power_meter, model_peak_bytes
from .system_info import describe_board, hottest_celsius
from .timing import WARMUP_RUNS, CameraLoop, Load, time_in_turns, workload_of

PROFILED_RUNS = 9
# The many small nodes of token reduction are reported as one operator.
CHOOSING_TOKENS, TOKEN_SCOPE = "choosing tokens", ".tokens/"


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
        """Build each part, and check it against its stored outputs. Yield the last engine."""
        for part in Deployable.from_record(model).parts:
            built = self._backend.build(part, batch_size)
            if part.self_test:
                run_self_test(part, self._backend.open(part, self._threads, batch_size), batch_size)
        yield built

    def answer(self, model: dict[str, Any], files: list[str]) -> Iterator[Outputs]:
        loaded = self._open(model, 1)
        if not loaded.stays_loaded:
            log.warning(SLOW_TRTEXEC)
        yield from map(loaded.run, prefetch(loaded.load, map(Path, files)))

    def answer_clips(
        self, model: dict[str, Any], files: list[str], stride: int, smooth: int
    ) -> Iterator[Outputs]:
        loaded = self._open(model, 1)
        for file in files:
            yield from answer_clip(Path(file), loaded, loaded.run, stride, smooth)

    def time(
        self, models: list[dict[str, Any]], batch_size: int, runs: int, per_turn: int
    ) -> Iterator[list[list[float]]]:
        workloads = [
            workload_of(self._open(x, batch_size), batch_size, x.get("timed_on")) for x in models
        ]
        yield from time_in_turns(workloads, runs, per_turn=per_turn)

    def cpu_use(self) -> Iterator[list[float] | None]:
        yield cpu_seconds()

    def operators(self, model: dict[str, Any]) -> Iterator[dict[str, float]]:
        """Milliseconds by operator, largest first: each node's median, summed."""
        deployable, samples = Deployable.from_record(model), defaultdict(list)
        pixels = np.random.default_rng(0).standard_normal(deployable.input_shape(1), np.float32)
        profile = self._backend.profile(deployable, self._threads, pixels, PROFILED_RUNS)
        for node, operator, milliseconds in profile:
            samples[node, CHOOSING_TOKENS if TOKEN_SCOPE in node else operator].append(milliseconds)
        totals: dict[str, float] = defaultdict(float)
        for (_, operator), times in samples.items():
            totals[operator] += statistics.median(times)
        yield {name: totals[name] for name in sorted(totals, key=lambda name: -totals[name])}

    def footprint(
        self, model: dict[str, Any], batch_size: int, seconds: float
    ) -> Iterator[dict[str, Any]]:
        """Memory, and power at full load, with no other model loaded."""
        engine = self._backend.engine
        # The PyTorch engines need all of vitedge, and the new process has only the runtime.
        is_alone = not engine.runs_checkpoint
        peak = is_alone and model_peak_bytes(engine.name, model, self._threads, batch_size)
        figures: dict[str, Any] = {"peak_memory_mb": peak / 1e6 if peak else None}
        meter = find_power_meter(engine.on_gpu, seconds)
        if engine.on_gpu or meter:
            loaded = self._open(model, batch_size)
            workload = workload_of(loaded, batch_size, model.get("timed_on"))
            with meter or contextlib.nullcontext():
                period = workload.keep_busy(seconds if meter else 0)
            figures["power"] = meter and meter.summarise(period, batch_size)
            gpu_bytes = sum(part.runner.gpu_bytes or 0 for part in loaded.parts)
            figures["gpu_memory_mb"] = gpu_bytes / 1e6 or None
            if meter and not figures["power"]:
                log.warning("Power is absent: the meter here showed this user no known rail.")
        yield figures

    def sustain(
        self, model: dict[str, Any], load: dict[str, Any], frame_size: list[int]
    ) -> Iterator[dict[str, Any] | None]:
        """Run a camera loop. Yield None each second, for progress, and then its figures.

        A camera loop must keep up with the worst case, so that is what runs.
        """
        loaded = self._open(model, 1).worst_case()
        if not loaded.stays_loaded:
            raise VitedgeError(
                "A camera loop needs TensorRT's Python module, and only trtexec was found. On a "
                "Jetson, use the system's python3."
            )
        width, height = frame_size
        frame = np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)

        def predict() -> None:
            prepared = loaded.prepare(camera_frame(frame, "bgr", None))
            loaded.model.decoder.predict("", loaded.run(prepared))

        for _ in range(WARMUP_RUNS):
            predict()
        loop = CameraLoop(predict, Load(**load))
        meter = find_power_meter(loaded.on_gpu, load["seconds"])
        with meter or contextlib.nullcontext():
            yield from (None for _ in loop.run())
        yield {**loop.summarise(), "power": meter and meter.summarise(loop.period, 1)}

    def _open(self, model: dict[str, Any], batch_size: int) -> Composition:
        deployable, backend = Deployable.from_record(model), self._backend
        return compose(deployable, lambda part: backend.open(part, self._threads, batch_size))
