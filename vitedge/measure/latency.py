"""Timing models against each other, with their memory and power."""

from collections.abc import Sequence
from dataclasses import asdict

import numpy as np

from vitedge.export.artifact import Artifact
from vitedge.measure.results import Latency, Sustained, Timing
from vitedge.runtime.device.sustained import Load
from vitedge.support.progress import log, track
from vitedge.targets.harness import Harness

POWER_SECONDS = 4


def time_models(
    named: Sequence[tuple[str, Artifact]], harness: Harness, batch_size: int, runs: int
) -> list[Timing]:
    """The models' runs are interleaved, so that background load slows them all alike."""
    assert not harness.accuracy_only
    log.info("Timing %s.", ", ".join(name for name, _ in named))
    models = [harness.place(name, artifact) for name, artifact in named]
    samples = harness.time_in_turns(models, batch_size, runs)
    footprints = [
        footprint
        for model in track(models, "Reading memory and power")
        for footprint in harness.call(
            "footprint", model=model, batch_size=batch_size, seconds=POWER_SECONDS
        )
    ]
    conditions = harness.conditions_now()
    latencies = map(summarise, samples.tolist())
    return [
        Timing(
            name=name,
            latency_ms=latency,
            throughput=throughput(latency, batch_size),
            batch_size=batch_size,
            runs=runs,
            size_mb=artifact.size_mb,
            conditions=conditions,
            **footprint,
        )
        for (name, artifact), latency, footprint in zip(named, latencies, footprints, strict=True)
    ]


def sustain(
    name: str, artifact: Artifact, harness: Harness, load: Load, frame_size: tuple[int, int]
) -> Sustained:
    """Feed the model frames as a camera would, for `load.seconds`."""
    log.info("Running %s for %g s.", name, load.seconds)
    model = harness.place(name, artifact)
    progress = harness.call("sustain", model=model, load=asdict(load), frame_size=frame_size)
    *_, figures = track(progress, "Sustained load", int(load.seconds) + 1)
    harness.conditions_now()
    return Sustained(frame_size=frame_size, **figures)


def summarise(milliseconds: Sequence[float]) -> Latency:
    p50, p90, p99 = np.percentile(milliseconds, [50, 90, 99]).tolist()
    return Latency(p50=p50, p90=p90, p99=p99, mean=float(np.mean(milliseconds)))


def throughput(latency: Latency, batch_size: int) -> float:
    return 1000 * batch_size / latency.p50
