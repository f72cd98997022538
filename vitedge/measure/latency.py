"""Timing models against each other, with their memory and power."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict

import numpy as np

from vitedge.export.artifact import Artifact
from vitedge.measure.cascades import Traffic, cascade_figures
from vitedge.measure.results import Latency, Sustained, Timing
from vitedge.runtime.device.sustained import Load
from vitedge.support.progress import log, track
from vitedge.targets.harness import Harness

POWER_SECONDS = 4


def time_models(
    named: Sequence[tuple[str, Artifact]],
    harness: Harness,
    batch_size: int,
    runs: int,
    traffic: Mapping[str, Traffic],
) -> list[Timing]:
    """The models' runs are interleaved, so that background load slows them all alike.

    Each cascade has its `traffic` under its name, and is timed at its worst case too.
    """
    assert not harness.accuracy_only
    log.info("Timing %s.", ", ".join(name for name, _ in named))
    placed = [(name, harness.place(name, artifact)) for name, artifact in named]
    worst = {name: model for name, model in placed if name in traffic}
    models = [
        model | {"timed_on": traffic[name].timed_on(runs, harness)} if name in worst else model
        for name, model in placed
    ]
    samples = harness.time_in_turns([*models, *worst.values()], batch_size, runs)
    worst_ms = dict(zip(worst, np.median(samples[len(models) :], axis=1).tolist(), strict=True))
    footprints = [
        footprint
        for model in track(models, "Reading memory and power")
        for footprint in harness.call(
            "footprint", model=model, batch_size=batch_size, seconds=POWER_SECONDS
        )
    ]
    conditions, timings = harness.conditions_now(), []
    for (name, artifact), times, footprint in zip(named, samples, footprints, strict=False):
        latency = summarise(times.tolist())
        if cascade := cascade_figures(artifact):
            cascade.passed_on, cascade.worst_ms = traffic[name].share, worst_ms[name]
            latency.mean = traffic[name].mean_ms(times, worst_ms[name])
        timing = Timing(
            name=name,
            latency_ms=latency,
            throughput=1000 / latency.mean if cascade else throughput(latency, batch_size),
            batch_size=batch_size,
            runs=runs,
            size_mb=artifact.size_mb,
            conditions=conditions,
            cascade=cascade,
            **footprint,
        )
        timings.append(timing)
    return timings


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
