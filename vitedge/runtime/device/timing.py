"""Timing several models in turns, so that background load affects them all equally."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Callable, Iterator, Sequence

from ..backends.base import GPU_WARMUP_SECONDS, Runner
from ..backends.trtexec import TrtexecRunner
from ..errors import VitedgeError
from ..inference.stages import Stages, confidence

WARMUP_RUNS = 3
RUNS_PER_TURN = 4
# A GPU's turns are longer, as each must first let the clocks settle.
GPU_RUNS_PER_TURN = 25
# Sensors are read less often in a long run, as the stored readings would look like a memory leak.
MAX_SENSOR_READINGS = 3600
Clock = Callable[[], float]


@dataclass(frozen=True)
class BusyPeriod:
    """A time in which a model ran without pause, on `time.perf_counter`."""

    start: float
    end: float
    runs: int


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
    """trtexec times itself, as each call starts a process and loads the engine."""

    runner: TrtexecRunner

    def warm_up(self) -> None:
        """Nothing to do: each turn starts trtexec again, which does its own warm-up."""

    def time_runs(self, count: int, clock: object = None) -> list[float]:
        return self.runner.time("--duration=0", f"--iterations={count}")[0][:count]

    def keep_busy(self, seconds: float) -> BusyPeriod:
        whole_seconds = max(1, round(seconds))
        latencies, began = self.runner.time(f"--duration={whole_seconds}", "--iterations=1")
        start = began + GPU_WARMUP_SECONDS
        return BusyPeriod(start, start + whole_seconds, len(latencies))


def workload_of(runner: Runner, batch_size: int) -> Workload | TrtexecWorkload:
    if isinstance(runner, TrtexecRunner):
        return TrtexecWorkload(runner)
    run = partial(runner, runner.sample_input(batch_size))
    return Workload(run, warmup_seconds=GPU_WARMUP_SECONDS if runner.on_gpu else 0)


def cascade_workload(stages: Stages, timed_on: Sequence[tuple[str | None, bool]]) -> Workload:
    """Each run takes the next image, or noise for None, and passes it on if it is marked so."""
    if not stages.stays_loaded:
        raise VitedgeError(
            "Timing a cascade needs TensorRT's Python module, and only trtexec was found. On a "
            "Jetson, use the system's python3."
        )
    quick, last = stages.runners
    inputs = {
        file: [
            stage.preprocessing.load(Path(file))[None] if file else runner.sample_input(1)
            for stage, runner in zip(stages.model.stages, stages.runners)
        ]
        for file in dict(timed_on)
    }

    def run(file: str | None, is_passed_on: bool) -> None:
        confidence(quick(inputs[file][0]))
        if is_passed_on:
            last(inputs[file][1])

    turns, warmup = cycle(timed_on), GPU_WARMUP_SECONDS if quick.on_gpu else 0
    return Workload(lambda: run(*next(turns)), warmup, partial(run, timed_on[0][0], True))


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
