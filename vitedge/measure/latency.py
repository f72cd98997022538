"""Timing models against each other, with their memory and power."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict

import numpy as np

from vitedge.export.artifact import Artifact
from vitedge.measure.cascades import Traffic, cascade_figures
from vitedge.measure.results import Latency, Sustained, Timing
from vitedge.measure.timing_noise import Samples, latency_interval, speedup, timing_warnings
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
    [before] = harness.call("cpu_use")
    times = harness.time_in_turns([*models, *worst.values()], batch_size, runs)
    footprints = [
        footprint
        for model in track(models, "Reading memory and power")
        for footprint in harness.call(
            "footprint", model=model, batch_size=batch_size, seconds=POWER_SECONDS
        )
    ]
    [after] = harness.call("cpu_use")
    samples = [Samples(each, harness.runs_per_turn) for each in times]
    worst_cases = dict(zip(worst, samples[len(models) :], strict=True))
    conditions, timings = harness.conditions_now(), []
    for at, ((name, artifact), footprint) in enumerate(zip(named, footprints, strict=True)):
        latency, bounded = summarise(times[at].tolist()), worst_cases.get(name, samples[at])
        if cascade := cascade_figures(artifact):
            cascade.passed_on, cascade.worst_ms = traffic[name].share, bounded.typical
            levelled = traffic[name].levelled(times[at], bounded.typical)
            samples[at] = Samples(levelled, harness.runs_per_turn, by_mean=True)
            latency.mean = samples[at].typical
        ratio, interval = speedup(samples[0], samples[at])
        timing = Timing(
            name=name,
            target=artifact.manifest.target,
            precision=harness.as_run(name, artifact).precision,
            latency_ms=latency,
            latency_ci=latency_interval(bounded),
            throughput=1000 / latency.mean if cascade else throughput(latency, batch_size),
            speedup=ratio,
            speedup_ci=interval,
            batch_size=batch_size,
            runs=runs,
            size_mb=artifact.size_mb,
            conditions=conditions,
            cascade=cascade,
            **footprint,
        )
        timings.append(timing)
    warnings = timing_warnings(_others_share(before, after), [each.speedup_ci for each in timings])
    warnings += harness.throttling_warnings(conditions)
    return [timing.model_copy(update={"warnings": warnings}) for timing in timings]


def _others_share(before: list[float] | None, after: list[float] | None) -> float | None:
    if not (before and after and after[1] > before[1]):
        return None
    return (after[0] - before[0]) / (after[1] - before[1])


def sustain(
    name: str, artifact: Artifact, harness: Harness, load: Load, frame_size: tuple[int, int]
) -> Sustained:
    """Feed the model frames as a camera would, for `load.seconds`."""
    log.info("Running %s for %g s.", name, load.seconds)
    model = harness.place(name, artifact)
    progress = harness.call("sustain", model=model, load=asdict(load), frame_size=frame_size)
    *_, figures = track(progress, "Sustained load", int(load.seconds) + 1)
    warnings = harness.throttling_warnings(harness.conditions_now())
    for warning in warnings:
        log.warning(warning)
    return Sustained(frame_size=frame_size, throttled=bool(warnings), **figures)


def summarise(milliseconds: Sequence[float]) -> Latency:
    p50, p90, p99 = np.percentile(milliseconds, [50, 90, 99]).tolist()
    return Latency(p50=p50, p90=p90, p99=p99, mean=float(np.mean(milliseconds)))


def throughput(latency: Latency, batch_size: int) -> float:
    return 1000 * batch_size / latency.p50
