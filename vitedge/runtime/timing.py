"""Timing several models in turns, so that a slow spell of the machine falls on all alike."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Callable, Iterator, Sequence

WARMUP_RUNS = 3
RUNS_PER_TURN = 4


@dataclass(frozen=True)
class Workload:
    """`start` begins one inference. `wait`, if the engine is asynchronous, blocks until it ends."""

    start: Callable[[], object]
    wait: Callable[[], object] | None = None

    def run(self) -> None:
        self.start()
        if self.wait:
            self.wait()


def round_count(runs: int) -> int:
    return -(-runs // RUNS_PER_TURN)


def time_in_turns(
    workloads: Sequence[Workload], runs: int, clock: Callable[[], float] = time.perf_counter
) -> Iterator[list[list[float]]]:
    """Yield each round's milliseconds, a list for each workload, until each has `runs` samples."""
    for workload in workloads:
        for _ in range(WARMUP_RUNS):
            workload.run()
    for done in range(0, runs, RUNS_PER_TURN):
        count = min(RUNS_PER_TURN, runs - done)
        yield [_take_turn(workload, count, clock) for workload in workloads]


def _take_turn(workload: Workload, count: int, clock: Callable[[], float]) -> list[float]:
    workload.run()  # untimed: it refills the caches that the previous model emptied
    samples = []
    for _ in range(count):
        started = clock()
        workload.run()
        samples.append((clock() - started) * 1000)
    return samples
