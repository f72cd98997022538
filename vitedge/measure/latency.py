"""Timing exported files against each other."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from vitedge.measure.results import Latency, Timing
from vitedge.progress import log, track
from vitedge.runtime.timing import Workload, round_count, time_in_turns
from vitedge.targets import Target


def time_files(
    files: Sequence[tuple[str, Path]], target: Target, threads: int, batch_size: int, runs: int
) -> list[Timing]:
    """All are loaded at once and take turns, so that their ratios hold on a busy machine."""
    log.info("Timing %s.", ", ".join(name for name, _ in files))
    peaks = [target.peak_memory(path, threads, batch_size) for _, path in files]
    engines = [target.load(path, threads) for _, path in files]
    workloads = [Workload(partial(engine, engine.sample_input(batch_size))) for engine in engines]
    rounds = list(track(time_in_turns(workloads, runs), "Timing", round_count(runs)))
    timings = []
    for index, ((name, path), peak) in enumerate(zip(files, peaks, strict=True)):
        latency = summarise([sample for turns in rounds for sample in turns[index]])
        timings.append(
            Timing(
                name=name,
                latency_ms=latency,
                throughput=throughput(latency, batch_size),
                batch_size=batch_size,
                runs=runs,
                size_mb=path.stat().st_size / 1e6,
                peak_memory_mb=peak and peak / 1e6,
                conditions=target.conditions(threads),
            )
        )
    return timings


def summarise(milliseconds: Sequence[float]) -> Latency:
    p50, p90, p99 = np.percentile(milliseconds, [50, 90, 99]).tolist()
    return Latency(p50=p50, p90=p90, p99=p99, mean=float(np.mean(milliseconds)))


def throughput(latency: Latency, batch_size: int) -> float:
    return 1000 * batch_size / latency.p50
