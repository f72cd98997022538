"""Timing models against each other, with their memory and power, and how sure that is."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import compress, cycle
from typing import Self

import numpy as np
from scipy.stats import t as student_t

from vitedge.data.folders import ImageFile
from vitedge.deploy.artifact import Artifact
from vitedge.deploy.harness import Harness
from vitedge.measure.results import CascadeFigures, Latency, Sustained, Timing, Variant
from vitedge.measure.scoring import tallies_of
from vitedge.runtime.decoding import PASSED_ON
from vitedge.runtime.device.timing import Load
from vitedge.support.messages import InputError, log, track
from vitedge.tasks.figures import CONFIDENCE, Interval, Tallies

RESAMPLES, MAX_ROUNDS = 1000, 500
# Of the cores, in use by other programs.
BUSY_SHARE = 0.2
# Each end of a speed-up's interval is this many times from it, or more, in an unsteady timing.
UNSTEADY = 1.15
# Of each kind. They are held in memory, ready for both stages.
MAX_IMAGES = 50
POWER_SECONDS = 4
# What a variant takes from its timing.
TIMED_FIELDS = (
    *("latency_ms", "latency_ci", "throughput", "speedup", "speedup_ci"),
    *("peak_memory_mb", "gpu_memory_mb", "power", "cascade"),
)


@dataclass(frozen=True)
class Samples:
    """A model's milliseconds, `per_turn` from each round. It is judged by their median, or mean."""

    milliseconds: np.ndarray
    per_turn: int
    by_mean: bool = False

    @property
    def typical(self) -> float:
        return float((np.mean if self.by_mean else np.median)(self.milliseconds))

    @property
    def rounds(self) -> int:
        return min(len(self.milliseconds) // self.per_turn, MAX_ROUNDS)

    def resampled(self) -> np.ndarray:
        """The log of `typical` in each of the same draws for every model of a timing."""
        turns = self.milliseconds[: len(self.milliseconds) // self.per_turn * self.per_turn]
        turns = turns.reshape(-1, self.per_turn)
        drawn = np.random.default_rng(0).integers(len(turns), size=(RESAMPLES, self.rounds))
        samples = turns[drawn].reshape(RESAMPLES, -1)
        return np.asarray(np.log((np.mean if self.by_mean else np.median)(samples, axis=1)))


def speedup(before: Samples, after: Samples) -> tuple[float, Interval | None]:
    """The interval is a block bootstrap (Künsch, 1989) of whole rounds, as their runs are alike."""
    ratio = before.typical / after.typical
    if before is after:
        return ratio, (ratio, ratio)
    if after.rounds < 2:
        return ratio, None
    return ratio, _around(ratio, before.resampled() - after.resampled(), after.rounds)


def latency_interval(samples: Samples) -> Interval | None:
    if samples.rounds < 2:
        return None
    return _around(samples.typical, samples.resampled(), samples.rounds)


def differ(one: Interval | None, other: Interval | None) -> bool:
    """Without intervals, as in older results, the figures are taken as they are."""
    return not (one and other) or one[1] < other[0] or other[1] < one[0]


def timing_warnings(others_share: float | None, intervals: Sequence[Interval | None]) -> list[str]:
    if others_share is not None and others_share > BUSY_SHARE:
        return [
            f"The machine was busy: other programs used {others_share:.0%} of its CPU during the "
            "timing. The times are likely too long, and the speed-ups less sure. Close them, "
            "and time it again with `vitedge benchmark`."
        ]
    reach = max((math.sqrt(high / low) for low, high in filter(None, intervals)), default=1)
    if reach < UNSTEADY:
        return []
    return [
        f"The timing was unsteady, as on a busy machine: a speed-up may be {reach - 1:.0%} off. "
        "Time it again with `vitedge benchmark` and more --runs, or on a quieter machine."
    ]


def _around(value: float, logs: np.ndarray, rounds: int) -> Interval:
    margin = float(student_t.ppf((1 + CONFIDENCE) / 2, rounds - 1) * logs.std())
    return value * math.exp(-margin), value * math.exp(margin)


@dataclass(frozen=True)
class Traffic:
    """The `share` of images that is passed on, and some of each kind. Without any, noise runs."""

    share: float
    sure: Sequence[ImageFile] = ()
    unsure: Sequence[ImageFile] = ()

    @classmethod
    def of(cls, images: Sequence[ImageFile], tallies: Tallies) -> Self:
        marks = ~tallies[PASSED_ON], tallies[PASSED_ON]
        sure, unsure = (list(compress(images, each))[:MAX_IMAGES] for each in marks)
        return cls(float(tallies[PASSED_ON].mean()), sure, unsure)

    def marks(self, runs: int) -> np.ndarray:
        """Which runs are passed on: evenly spread, and as near to the share as can be."""
        return np.diff(np.floor(self.share * np.arange(runs + 1) + 0.5)) > 0

    def timed_on(self, runs: int, harness: Harness) -> list[tuple[str | None, bool]]:
        files = [cycle(harness.place_images(some) or [None]) for some in (self.sure, self.unsure)]
        return [(next(files[mark]), mark) for mark in self.marks(runs).tolist()]

    def mean_ms(self, samples: np.ndarray, worst_ms: float) -> float:
        """Each kind of run is weighted by its true share, which few runs cannot match exactly."""
        marks = self.marks(len(samples))
        unsure = samples[marks].mean() if marks.any() else worst_ms
        sure = unsure if marks.all() else samples[~marks].mean()
        return float(self.share * unsure + (1 - self.share) * sure)

    def levelled(self, samples: np.ndarray, worst_ms: float) -> np.ndarray:
        """Each run as the mean, plus its distance from the mean of its own kind: only the noise."""
        noise, marks = samples.copy(), self.marks(len(samples))
        for kind in filter(np.any, (marks, ~marks)):
            noise[kind] -= samples[kind].mean()
        noise += self.mean_ms(samples, worst_ms)
        return noise


def cascade_figures(artifact: Artifact) -> CascadeFigures | None:
    """With nothing measured yet."""
    if not (cascade := artifact.manifest.cascade):
        return None
    quick = artifact.parts[0].manifest.source
    return CascadeFigures(
        quick_source=quick.name, quick_licence=quick.licence, threshold=cascade.threshold
    )


def add_traffic(variant: Variant, artifact: Artifact, tallies: Tallies) -> None:
    """The share of images that a cascade passes on, and so its mean work."""
    if variant.cascade:
        variant.cascade.passed_on = share = float(tallies[PASSED_ON].mean())
        quick, last = (part.manifest.gmacs_exported for part in artifact.parts)
        variant.gmacs_exported = quick + share * last


def time_models(
    named: Sequence[tuple[str, Artifact]],
    harness: Harness,
    batch_size: int,
    runs: int,
    traffic: Mapping[str, Traffic],
    image: ImageFile | None = None,
) -> list[Timing]:
    """The models' runs are interleaved, so that background load slows them all alike.

    Each cascade has its `traffic` under its name, and is timed at its worst case too. The others
    run on the `image`, or else on noise.
    """
    assert not harness.accuracy_only
    log.info("Timing %s.", ", ".join(name for name, _ in named))
    placed = [(name, harness.place(name, artifact)) for name, artifact in named]
    worst = {name: model for name, model in placed if name in traffic}
    usual = [(harness.place_images([image])[0], True)] if image else None
    models = [
        model | {"timed_on": traffic[name].timed_on(runs, harness) if name in worst else usual}
        for name, model in placed
    ]
    [before] = harness.call("cpu_use")
    times = harness.time_in_turns([*models, *worst.values()], batch_size, runs)
    footprints = [
        footprint
        for model in track(models, "Reading memory and power", "models")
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
    *_, figures = track(progress, "Sustained load", "seconds", int(load.seconds) + 1)
    warnings = harness.throttling_warnings(harness.conditions_now())
    for warning in warnings:
        log.warning(warning)
    return Sustained(frame_size=frame_size, throttled=bool(warnings), **figures)


def summarise(milliseconds: Sequence[float]) -> Latency:
    p50, p90, p99 = np.percentile(milliseconds, [50, 90, 99]).tolist()
    return Latency(p50=p50, p90=p90, p99=p99, mean=float(np.mean(milliseconds)))


def throughput(latency: Latency, batch_size: int) -> float:
    return 1000 * batch_size / latency.p50


def traffic_of(name: str, cascade: Artifact, images: list[ImageFile], harness: Harness) -> Traffic:
    if images:
        return Traffic.of(images, tallies_of(name, cascade, images, harness))
    if (share := cascade.manifest.recipe["cascade"].get("passed_on")) is None:
        raise InputError(f"{name} is a cascade, whose time depends on the images. Give --data DIR.")
    log.warning(
        "%s is a cascade. It is timed as passing on %.0f%% of the images, as it did in its search. "
        "Give --data DIR to time it on your own.",
        *(name, 100 * share),
    )
    return Traffic(share)
