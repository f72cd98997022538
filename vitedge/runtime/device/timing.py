"""Timing models in turns, so that background load affects them all alike, and in a camera loop."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass
from functools import lru_cache
from itertools import cycle
from pathlib import Path
from typing import Any, Callable, Iterator, Sequence

import numpy as np

from ..backends import GPU_WARMUP_SECONDS
from ..backends.tensorrt_build import TrtexecRunner
from ..composition import Composition
from ..errors import VitedgeError
from .sensors import MAX_SENSOR_READINGS, BusyPeriod, resident_bytes
from .system_info import hottest_celsius

WARMUP_RUNS = 3
RUNS_PER_TURN = 4
# A GPU's turns are longer, as each must first let the clocks settle.
GPU_RUNS_PER_TURN = 25
Clock = Callable[[], float]
MAX_FRAMES = 5_000_000
# The slowdown compares this fraction at the end of the run with the same at its start.
END_FRACTION = 0.1


@dataclass(frozen=True)
class Workload:
    """`run` does one inference, and returns once the result is ready.

    If each `run` takes the next of a list of inputs, `warm_run` is one that uses none of them up.
    """

    run: Callable[[], object]
    warmup_seconds: float = 0
    warm_run: Callable[[], object] | None = None

    def warm_up(self) -> None:
        for _ in range(WARMUP_RUNS):
            (self.warm_run or self.run)()

    def time_runs(self, count: int, clock: Clock) -> list[float]:
        """The milliseconds of each of `count` runs."""
        # Untimed: it refills the caches that the previous model emptied.
        _run_for(self.warm_run or self.run, self.warmup_seconds, clock)
        samples = []
        for _ in range(count):
            started = clock()
            self.run()
            samples.append((clock() - started) * 1000)
        return samples

    def keep_busy(self, seconds: float) -> BusyPeriod:
        # Power sensors average over time, so the first part would still show what came before.
        _run_for(self.run, seconds / 4, time.perf_counter)
        return _run_for(self.run, seconds, time.perf_counter)


def _run_for(run: Callable[[], object], seconds: float, clock: Clock) -> BusyPeriod:
    """Run repeatedly for `seconds`, and at least once."""
    start, runs = clock(), 0
    while not runs or clock() - start < seconds:
        run()
        runs += 1
    return BusyPeriod(start, clock(), runs)


@dataclass(frozen=True)
class TrtexecWorkload:
    """trtexec times itself, as each call starts a process and loads the engine.

    It runs the network alone, which a frame takes once for each of its `tiles`.
    """

    runner: TrtexecRunner
    tiles: int = 1

    def warm_up(self) -> None:
        """Nothing to do: each turn starts trtexec again, which does its own warm-up."""

    def time_runs(self, count: int, clock: object = None) -> list[float]:
        latencies, _ = self.runner.time("--duration=0", f"--iterations={count}")
        return [self.tiles * each for each in latencies[:count]]

    def keep_busy(self, seconds: float) -> BusyPeriod:
        whole_seconds = max(1, round(seconds))
        latencies, began = self.runner.time(f"--duration={whole_seconds}", "--iterations=1")
        start = began + GPU_WARMUP_SECONDS
        return BusyPeriod(start, start + whole_seconds, len(latencies) // self.tiles)


def workload_of(
    loaded: Composition, batch_size: int, timed_on: Sequence[tuple[str | None, bool]] | None = None
) -> Workload | TrtexecWorkload:
    """Each run takes the next image, or noise for None, and does its worst if that is marked so."""
    if isinstance(runner := loaded.parts[0].runner, TrtexecRunner):
        if loaded.parts[1:]:
            raise VitedgeError(
                "Timing several networks as one needs TensorRT's Python module, and only trtexec "
                "was found. On a Jetson, use the system's python3."
            )
        return TrtexecWorkload(runner, loaded.model.manifest.get("tiles", 1))

    @lru_cache(maxsize=None)
    def run_of(file: str | None, at_worst: bool) -> Callable[[], object]:
        return loaded.timed_run(Path(file) if file else None, at_worst, batch_size)

    timed_on = timed_on or [(None, True)]
    turns = cycle([run_of(*turn) for turn in timed_on])
    warmup = GPU_WARMUP_SECONDS if loaded.on_gpu else 0
    return Workload(lambda: next(turns)(), warmup, run_of(timed_on[0][0], True))


def round_count(runs: int, per_turn: int = RUNS_PER_TURN) -> int:
    return math.ceil(runs / per_turn)


def time_in_turns(
    workloads: Sequence[Workload | TrtexecWorkload],
    runs: int,
    clock: Clock = time.perf_counter,
    per_turn: int = RUNS_PER_TURN,
) -> Iterator[list[list[float]]]:
    """Yield each round's milliseconds, a list for each workload, until each has `runs` samples."""
    for workload in workloads:
        workload.warm_up()
    for done in range(0, runs, per_turn):
        yield [workload.time_runs(min(per_turn, runs - done), clock) for workload in workloads]


@dataclass(frozen=True)
class Load:
    """`rate` is in frames a second. Without it, a frame arrives as soon as the last is done."""

    seconds: float
    rate: float | None
    deadline_ms: float | None


class CameraLoop:
    """The camera holds one frame. One that is overwritten before it is taken is dropped.

    A frame's time starts when it arrives, so waiting behind a slow frame counts.
    """

    def __init__(
        self,
        predict: Callable[[], object],
        load: Load,
        clock: Clock = time.perf_counter,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        self._predict, self._load, self._clock, self._sleep = predict, load, clock, sleep
        frames = load.seconds * load.rate if load.rate else MAX_FRAMES
        self._max_frames = math.ceil(round(frames, 6))
        # Filled now, so that recording samples does not look like the model's memory growing.
        self._samples = np.full((2, self._max_frames), np.nan, np.float32)
        self._processed = 0
        self._celsius: list[float | None] = []
        self._resident: list[int | None] = []
        self.period = BusyPeriod(0, 0, 0)

    def run(self) -> Iterator[int]:
        """Yield as each second passes."""
        rate = self._load.rate
        start, frame, seconds = self._clock(), 0, 0
        self._read_sensors()
        while frame < self._max_frames and (rate or self._clock() - start < self._load.seconds):
            frame, arrived = self._next_frame(start, frame)
            taken = self._clock()
            self._predict()
            now = self._clock()
            self._samples[:, self._processed] = (now - arrived) * 1000, (now - taken) * 1000
            self._processed, frame = self._processed + 1, frame + 1
            while now - start >= seconds + 1:
                seconds += 1
                if seconds % math.ceil(self._load.seconds / MAX_SENSOR_READINGS) == 0:
                    self._read_sensors()
                yield seconds
        if rate:
            self._sleep(max(0, start + self._load.seconds - self._clock()))
        self._read_sensors()
        self.period = BusyPeriod(start, self._clock(), self._processed)

    def summarise(self) -> dict[str, Any]:
        latencies, compute_times = self._samples[:, : self._processed]
        frames = self._max_frames if self._load.rate else self._processed
        deadline, dropped = self._load.deadline_ms, frames - self._processed
        window = max(1, int(len(compute_times) * END_FRACTION))
        slowdown = np.median(compute_times[-window:]) / np.median(compute_times[:window])
        p50, p90, p99, slowest = np.percentile(latencies, [50, 90, 99, 100]).tolist()
        settled = self._resident[math.ceil((len(self._resident) - 2) * END_FRACTION)]
        last = self._resident[-1]
        return {
            "seconds": self.period.end - self.period.start,
            "rate": self._load.rate,
            "deadline_ms": deadline,
            "frames": frames,
            "dropped": dropped,
            "missed": dropped + int((latencies > deadline).sum()) if deadline else None,
            "frame_to_decision_ms": {"p50": p50, "p90": p90, "p99": p99, "max": slowest},
            "slowdown": float(slowdown),
            "memory_growth_mb": (last - settled) / 1e6 if last and settled else None,
            "start_temperature_c": self._celsius[0],
            "peak_temperature_c": max(filter(None, self._celsius), default=None),
        }

    def _next_frame(self, start: float, frame: int) -> tuple[int, float]:
        """Wait for a frame. Return the newest one's number, and when it arrived."""
        rate = self._load.rate
        if not rate:
            return frame, self._clock()
        frame = min(max(frame, int((self._clock() - start) * rate)), self._max_frames - 1)
        self._sleep(max(0, start + frame / rate - self._clock()))
        return frame, start + frame / rate

    def _read_sensors(self) -> None:
        self._celsius.append(hottest_celsius())
        self._resident.append(resident_bytes())
