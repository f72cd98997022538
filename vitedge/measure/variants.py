"""Measuring a run's exported models side by side. The first is the reference."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from vitedge.data.folders import ImageFile
from vitedge.data.roles import Split, scoring_digest
from vitedge.data.sizes import usual_image
from vitedge.deploy.artifact import Artifact
from vitedge.deploy.conditions import Conditions
from vitedge.deploy.harness import Harness
from vitedge.measure.results import DataUsed, Role, Variant
from vitedge.measure.scoring import Scored, tallies_of, warn_of_unknown
from vitedge.measure.timing import (
    TIMED_FIELDS,
    Traffic,
    add_traffic,
    cascade_figures,
    time_models,
)
from vitedge.measure.weak_scores import warn_of_weak_score
from vitedge.runtime.errors import BuildError
from vitedge.support.defaults import TIMED_RUNS
from vitedge.support.messages import log
from vitedge.tasks.figures import NORMAL_QUANTILE, Metrics, Tallies
from vitedge.tasks.metrics import TOP_1, Metric

# An INT8 baseline this many points below its float form gets a note.
COLLAPSE_POINTS = 3.0
MIN_TIMED_RUNS = 12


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
            cascade=cascade_figures(self.artifact),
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
            note=self.note,
        )


@dataclass
class Measured:
    conditions: Conditions
    variants: list[Variant] = field(default_factory=list)
    tallies: dict[str, Tallies] = field(default_factory=dict)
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
    staged = (entry.name for entry in entries if entry.artifact.inner)
    traffic = {name: Traffic.of(images, measured.tallies[name]) for name in staged}
    # The work of laying out a map follows the image's size and its edges.
    image = usual_image(images) if entries[0].artifact.deployable("").decoder.has_work else None
    timings = time_models(named, harness, 1, timed_runs(entries), traffic, image)
    measured.conditions = timings[0].conditions
    for warning in timings[0].warnings:
        log.warning(warning)
    for variant, timing in zip(measured.variants, timings, strict=True):
        for name in TIMED_FIELDS:
            setattr(variant, name, getattr(timing, name))


def timed_runs(entries: Sequence[Entry]) -> int:
    """A run over many tiles is long, and is steady by itself."""
    return max(TIMED_RUNS // entries[0].artifact.manifest.tiles, min(MIN_TIMED_RUNS, TIMED_RUNS))


def data_used(split: Split, score: Sequence[ImageFile], fitting_images: int) -> DataUsed:
    real = sum(not image.painted_on for image in score)
    drawn = f" {real} of the {len(split.score)} test images were drawn." * (real < len(split.score))
    painted = f" {len(score) - real} copies of test images have a synthetic defect."
    return DataUsed(
        description=split.description + drawn + painted * (real < len(score)),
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
    doing: str = "Scoring",
) -> None:
    """Tallies that `measured` has already are not asked for again."""
    reference: Scored | None = None
    for entry, variant in zip(entries, measured.variants, strict=True):
        variant.metric = metric.name
        if not entry.scored:
            continue
        tallies = measured.tallies.get(entry.name)
        tallies = tallies or tallies_of(entry.name, entry.artifact, images, harness, doing)
        # A baseline's embeddings lie in a space of their own.
        original = reference.tallies if reference else tallies
        card = entry.artifact.manifest
        scored = Scored(card, images, tallies, None if entry.role == "baseline" else original)
        measured.tallies[entry.name], measured.scored[entry.name] = tallies, scored
        add_scores(variant, scored, reference, metric)
        add_traffic(variant, entry.artifact, tallies)
        reference = reference or scored


def add_scores(
    variant: Variant, scored: Scored, reference: Scored | None, metric: Metric
) -> Metrics:
    metrics, variant.accuracy_source = scored.figures(metric, reference), "measured"
    for name in Metrics.model_fields.keys() & Variant.model_fields:
        setattr(variant, name, getattr(metrics, name))
    variant.drop, variant.drop_ci = (
        metric.drop(reference.outcomes, scored.outcomes) if reference else (0.0, (0.0, 0.0))
    )
    variant.agreement = 100 * float(scored.agrees_with(reference or scored).mean())
    return metrics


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
    """With their times, and no figure from the test images."""
    return [
        entry.unmeasured().model_copy(update={name: getattr(each, name) for name in TIMED_FIELDS})
        for entry, each in zip(entries, variants, strict=True)
    ]


def validation_rows(
    entries: Sequence[Entry],
    timed: Mapping[str, Variant],
    tallies: Mapping[str, Tallies],
    images: Sequence[ImageFile],
    harness: Harness,
    metric: Metric,
) -> list[Variant]:
    """The `timed` rows, with figures from the validation `images`. Some `tallies` may be known."""
    rows = [timed[entry.name].model_copy(deep=True) for entry in entries]
    measured = Measured(harness.conditions, rows, dict(tallies))
    add_accuracy(measured, entries, images, harness, metric, "Validating")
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
        losses = 100 * entries[0].artifact.manifest.task.expected_losses(logits[0], own)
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
