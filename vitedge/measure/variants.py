"""Measuring a run's exported models side by side. The first is the reference."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from vitedge.data.folders import ImageFile
from vitedge.data.roles import Split, scoring_digest
from vitedge.export.artifact import Artifact
from vitedge.measure.accuracy import Scored, warn_of_unknown
from vitedge.measure.cascades import Traffic, cascade_figures
from vitedge.measure.latency import time_models
from vitedge.measure.results import DataUsed, Role, Variant
from vitedge.measure.scoring import answers_of
from vitedge.measure.weak_scores import warn_of_weak_score
from vitedge.outputs.class_metrics import NORMAL_QUANTILE
from vitedge.outputs.figures import Answers, Metrics
from vitedge.outputs.metrics import TOP_1, Metric
from vitedge.runtime.errors import BuildError
from vitedge.support.defaults import TIMED_RUNS
from vitedge.support.progress import log
from vitedge.targets.conditions import Conditions
from vitedge.targets.harness import Harness

# An INT8 baseline this many points below its float form gets a note.
COLLAPSE_POINTS = 3.0
TIMED_FIELDS = (
    *("latency_ms", "latency_ci", "throughput", "speedup", "speedup_ci"),
    *("peak_memory_mb", "gpu_memory_mb", "power", "cascade"),
)


@dataclass(frozen=True)
class Entry:
    """A model to measure. `float_twin` names the float form of an INT8 baseline.

    One that `is_finished` is a copy of a bundle that has had its last step.
    """

    name: str
    role: Role
    artifact: Artifact
    bundle: str | None
    scored: bool = True
    published_top1: float | None = None
    float_twin: str | None = None
    note: str | None = None
    is_finished: bool = False

    def unmeasured(self, harness: Harness | None = None) -> Variant:
        """With a `harness`, its precision is the one that it runs in there."""
        manifest = self.artifact.manifest
        return Variant(
            name=self.name,
            role=self.role,
            bundle=self.bundle,
            precision=(harness.as_run(self.name, self.artifact) if harness else manifest).precision,
            target=manifest.target,
            parameters=manifest.parameters,
            gmacs=manifest.gmacs or None,
            gmacs_exported=manifest.gmacs_exported or None,
            size_mb=self.artifact.size_mb,
            sha256=self.artifact.sha256,
            source=manifest.source.name,
            licence=manifest.source.licence,
            accuracy_source=None if self.published_top1 is None else "published",
            published_top1=self.published_top1,
            cascade=cascade_figures(self.artifact),
            note=self.note,
        )


@dataclass
class Measured:
    conditions: Conditions
    variants: list[Variant] = field(default_factory=list)
    answers: dict[str, Answers] = field(default_factory=dict)
    scored: dict[str, Scored] = field(default_factory=dict)


def measure_variants(
    entries: Sequence[Entry], images: Sequence[ImageFile], harness: Harness, metric: Metric = TOP_1
) -> Measured:
    measured = Measured(harness.conditions)
    entries = [entry for entry in entries if _prepare(measured, entry, harness)]
    _note_students(measured, entries)
    add_accuracy(measured, entries, images, harness, metric)
    warn_of_scores(measured, entries)
    _flag_collapses(measured, entries)
    add_timings(measured, entries, images, harness)
    return measured


def add_timings(
    measured: Measured, entries: Sequence[Entry], images: Sequence[ImageFile], harness: Harness
) -> None:
    """The entries have been scored on `images`."""
    if harness.accuracy_only:
        return
    named = [(entry.name, entry.artifact) for entry in entries]
    cascades = (entry.name for entry in entries if entry.artifact.quick)
    traffic = {name: Traffic.of(images, measured.answers[name]) for name in cascades}
    timings = time_models(named, harness, 1, TIMED_RUNS, traffic)
    measured.conditions = timings[0].conditions
    for warning in timings[0].warnings:
        log.warning(warning)
    for variant, timing in zip(measured.variants, timings, strict=True):
        for name in TIMED_FIELDS:
            setattr(variant, name, getattr(timing, name))


def add_metrics(variant: Variant, metrics: Metrics) -> None:
    variant.accuracy_source = "measured"
    for name in Metrics.model_fields.keys() & Variant.model_fields:
        setattr(variant, name, getattr(metrics, name))


def data_used(split: Split, score: Sequence[ImageFile], fitting_images: int) -> DataUsed:
    drawn = f" {len(score)} of the {len(split.score)} were drawn for scoring."
    return DataUsed(
        description=split.description + (drawn if len(score) < len(split.score) else ""),
        source=split.source and str(split.source),
        scoring_images=len(score),
        fitting_images=fitting_images,
        validation_images=len(split.validation),
        group_by=split.group_by,
        digest=scoring_digest(score),
    )


def _prepare(measured: Measured, entry: Entry, harness: Harness) -> bool:
    """Build its engine and add its variant. An INT8 baseline that fails to build is skipped."""
    variant = entry.unmeasured(harness)
    try:
        variant.built_engine = built = harness.prepare(entry.name, entry.artifact)
    except BuildError as error:
        if not entry.float_twin:
            raise
        log.warning("%s has no INT8 row. %s", entry.float_twin, error)
        return False
    if built and built.layers and variant.precision not in built.layers:
        log.warning(
            f"TensorRT shows no {variant.precision.upper()} layer in the engine of {entry.name}. "
            "They may be hidden in a fused layer, or it may have chosen another precision."
        )
    measured.variants.append(variant)
    return True


def _note_students(measured: Measured, entries: Sequence[Entry]) -> None:
    own = entries[0].artifact.manifest.source
    for entry, variant in zip(entries, measured.variants, strict=True):
        source = entry.artifact.manifest.source
        if entry.role == "compressed" and source.sha256 != own.sha256:
            variant.is_student = True
            variant.note = (
                f"This is a student. Its weights are those of {source.name} (licence: "
                f"{source.licence or 'unknown'}), and not those of {own.name}, which taught it."
            )


def add_accuracy(
    measured: Measured,
    entries: Sequence[Entry],
    images: Sequence[ImageFile],
    harness: Harness,
    metric: Metric,
) -> None:
    """Answers that `measured` has already are not asked for again."""
    reference: Scored | None = None
    for entry, variant in zip(entries, measured.variants, strict=True):
        variant.metric = metric.name
        if not entry.scored:
            continue
        card = entry.artifact.manifest
        answers = measured.answers.get(entry.name)
        answers = answers or answers_of(entry.name, entry.artifact, images, harness)
        # A baseline's embeddings lie in a space of their own.
        original = reference.answers if reference else answers
        scored = Scored(card, images, answers, None if entry.role == "baseline" else original)
        measured.answers[entry.name], measured.scored[entry.name] = answers, scored
        add_metrics(variant, scored.figures(metric, reference))
        variant.drop, variant.drop_ci = (
            metric.drop(reference.outcomes, scored.outcomes) if reference else (0.0, (0.0, 0.0))
        )
        variant.agreement = 100 * float(scored.agrees_with(reference or scored).mean())
        if variant.cascade and (quick := entry.artifact.quick):
            variant.cascade.passed_on = share = float(answers.passed_on.mean())
            variant.gmacs_exported = quick.manifest.gmacs_exported + share * card.gmacs_exported
        reference = reference or scored


def warn_of_scores(measured: Measured, entries: Sequence[Entry]) -> None:
    is_reference_weak = False
    for entry, variant in zip(entries, measured.variants, strict=True):
        if not (scored := measured.scored.get(entry.name)):
            continue
        # Else the cause has been given, or is that of a collapse.
        if not (is_reference_weak or entry.float_twin):
            metrics = Metrics(**{name: getattr(variant, name) for name in Metrics.model_fields})
            is_derived = entry is not entries[0]
            is_weak = warn_of_weak_score(
                entry.name, metrics, scored.card, scored.images, is_derived
            )
            is_reference_weak = is_weak and not is_derived
        warn_of_unknown(entry.name, scored.card, variant)


def timed_rows(entries: Sequence[Entry], variants: Sequence[Variant]) -> list[Variant]:
    """With their times, and no figure from the scoring images."""
    return [
        entry.unmeasured().model_copy(update={name: getattr(each, name) for name in TIMED_FIELDS})
        for entry, each in zip(entries, variants, strict=True)
    ]


def validation_rows(
    entries: Sequence[Entry],
    timed: Mapping[str, Variant],
    answers: Mapping[str, Answers],
    images: Sequence[ImageFile],
    harness: Harness,
    metric: Metric,
) -> list[Variant]:
    """The `timed` rows, with figures from the validation `images`. Some `answers` may be known."""
    rows = [timed[entry.name].model_copy(deep=True) for entry in entries]
    measured = Measured(harness.conditions, rows, dict(answers))
    for entry in (each for each in entries if each.name not in answers):
        found = answers_of(entry.name, entry.artifact, images, harness, "Validating")
        measured.answers[entry.name] = found
    add_accuracy(measured, entries, images, harness, metric)
    return rows


def estimated_rows(
    entries: Sequence[Entry],
    timed: Mapping[str, Variant],
    images: Sequence[ImageFile],
    harness: Harness,
) -> list[Variant]:
    """The same from images with no labels, by taking the first model's probabilities as true."""
    log.info("Comparing the recipes on %d images with no labels.", len(images))
    logits = [np.array(list(harness.logits(x.name, x.artifact, images))) for x in entries]
    rows = [timed[entry.name].model_copy() for entry in entries]
    for row, own in zip(rows, logits, strict=True):
        losses = 100 * entries[0].artifact.manifest.output.expected_losses(logits[0], own)
        row.drop, error = float(losses.mean()), float(losses.std()) / len(images) ** 0.5
        row.drop_ci = row.drop - NORMAL_QUANTILE * error, row.drop + NORMAL_QUANTILE * error
    return rows


def _flag_collapses(measured: Measured, entries: Sequence[Entry]) -> None:
    accuracies = {variant.name: variant.accuracy for variant in measured.variants}
    for entry, variant in zip(entries, measured.variants, strict=True):
        in_float = accuracies.get(entry.float_twin or "")
        if in_float is None or variant.accuracy is None:
            continue
        if (drop := in_float - variant.accuracy) > COLLAPSE_POINTS:
            variant.collapsed = True
            variant.note = f"INT8 cost this baseline {drop:.1f} points against its float form."
