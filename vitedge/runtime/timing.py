"""Timing several models in turns, so that a slow spell of the machine falls on all alike."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Callable, Iterator, Protocol, Sequence

WARMUP_RUNS = 3
RUNS_PER_TURN = 4
# A GPU's turns are longer, as each must first let the clocks settle.
GPU_RUNS_PER_TURN = 25
# Sensors are read less often in a long run, as the readings would pass for a leak.
MOST_READINGS = 3600
Clock = Callable[[], float]


@dataclass(frozen=True)
class Stretch:
    """A time in which a model ran without pause, on `time.perf_counter`."""

    start: float
    end: float
    runs: int


class Timed(Protocol):
    def warm_up(self) -> None: ...

    def take_turn(self, count: int, clock: Clock) -> list[float]:
        """The milliseconds of `count` runs."""

    def keep_busy(self, seconds: float) -> Stretch: ...


@dataclass(frozen=True)
class Workload:
    """`start` begins one inference. `wait`, if the engine is asynchronous, blocks until it ends."""

    start: Callable[[], object]
    wait: Callable[[], object] | None = None
    warm_seconds: float = 0

    def run(self) -> None:
        self.start()
        if self.wait:
            self.wait()

    def warm_up(self) -> None:
        for _ in range(WARMUP_RUNS):
            self.run()

    def take_turn(self, count: int, clock: Clock) -> list[float]:
        # Untimed: it refills the caches that the previous model emptied.
        self._run_for(self.warm_seconds, clock)
        samples = []
        for _ in range(count):
            started = clock()
            self.run()
            samples.append((clock() - started) * 1000)
        return samples

    def keep_busy(self, seconds: float) -> Stretch:
        # Power sensors average over time, so the first part would still show what came before.
        self._run_for(seconds / 4, time.perf_counter)
        return self._run_for(seconds, time.perf_counter)

    def _run_for(self, seconds: float, clock: Clock) -> Stretch:
        """At least once."""
        start, runs = clock(), 0
        while not runs or clock() - start < seconds:
            self.run()
            runs += 1
        return Stretch(start, clock(), runs)


def round_count(runs: int, per_turn: int = RUNS_PER_TURN) -> int:
    return -(-runs // per_turn)


def time_in_turns(
    workloads: Sequence[Timed],
    runs: int,
    clock: Clock = time.perf_counter,
    per_turn: int = RUNS_PER_TURN,
) -> Iterator[list[list[float]]]:
    """Yield each round's milliseconds, a list for each workload, until each has `runs` samples."""
    for workload in workloads:
        workload.warm_up()
    for done in range(0, runs, per_turn):
        yield [workload.take_turn(min(per_turn, runs - done), clock) for workload in workloads]
