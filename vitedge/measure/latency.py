"""Timing models against each other, with their memory and power."""

from collections.abc import Sequence
from dataclasses import asdict

import numpy as np

from vitedge.export.artifact import Artifact
from vitedge.measure.results import Latency, Sustained, Timing
from vitedge.progress import log, track
from vitedge.runtime.sustained import Load
from vitedge.targets.bench import Bench

POWER_SECONDS = 4


def time_models(
    named: Sequence[tuple[str, Artifact]], bench: Bench, batch_size: int, runs: int
) -> list[Timing]:
    """All are loaded at once and take turns, so that their ratios hold on a busy machine."""
    assert not bench.stands_in
    log.info("Timing %s.", ", ".join(name for name, _ in named))
    models = [bench.place(name, artifact) for name, artifact in named]
    rounds = list(bench.time_in_turns(models, batch_size, runs))
    footprints = [
        footprint
        for model in track(models, "Reading memory and power")
        for footprint in bench.call(
            "footprint", model=model, batch_size=batch_size, seconds=POWER_SECONDS
        )
    ]
    conditions, timings = bench.conditions_now(), []
    for index, (name, artifact) in enumerate(named):
        latency = summarise([sample for turns in rounds for sample in turns[index]])
        timings.append(
            Timing(
                name=name,
                latency_ms=latency,
                throughput=throughput(latency, batch_size),
                batch_size=batch_size,
                runs=runs,
                size_mb=artifact.size_mb,
                conditions=conditions,
                **footprints[index],
            )
        )
    return timings


def sustain(
    name: str, artifact: Artifact, bench: Bench, load: Load, frame_size: tuple[int, int]
) -> Sustained:
    log.info("Running %s for %g s.", name, load.seconds)
    model = bench.place(name, artifact)
    seconds = bench.call("sustain", model=model, load=asdict(load), frame_size=frame_size)
    *_, figures = track(seconds, "Sustained load", int(load.seconds) + 1)
    bench.conditions_now()
    return Sustained(frame_size=frame_size, **figures)


def summarise(milliseconds: Sequence[float]) -> Latency:
    p50, p90, p99 = np.percentile(milliseconds, [50, 90, 99]).tolist()
    return Latency(p50=p50, p90=p90, p99=p99, mean=float(np.mean(milliseconds)))


def throughput(latency: Latency, batch_size: int) -> float:
    return 1000 * batch_size / latency.p50
