"""Measuring a run's exported models side by side. The first is the reference."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from vitedge.data.folders import ImageFile
from vitedge.data.roles import Split, overlap_warning, scoring_digest
from vitedge.export.artifact import Artifact
from vitedge.measure.accuracy import Scored
from vitedge.measure.cascades import Traffic, cascade_figures
from vitedge.measure.latency import time_models
from vitedge.measure.results import DataUsed, Role, Variant
from vitedge.measure.scoring import answers_of
from vitedge.measure.unknown_rate import unknown_rate_warning
from vitedge.measure.weak_scores import weak_score_warning
from vitedge.outputs.figures import Answers, Metrics
from vitedge.outputs.metrics import TOP_1, Metric
from vitedge.runtime.errors import BuildError
from vitedge.support.defaults import TIMED_RUNS
from vitedge.targets.conditions import Conditions
from vitedge.targets.harness import Harness

# An INT8 baseline this many points below its float form is left out of the verdict.
COLLAPSE_POINTS = 3.0
TIMED_FIELDS = (
    *("latency_ms", "latency_ci", "throughput", "speedup", "speedup_ci"),
    *("peak_memory_mb", "gpu_memory_mb", "power", "cascade"),
)


@dataclass(frozen=True)
class Entry:
    """A model to measure. `float_twin` names the float form of an INT8 baseline."""

    name: str
    role: Role
    artifact: Artifact
    bundle: str | None
    scored: bool = True
    published_top1: float | None = None
    float_twin: str | None = None
    note: str | None = None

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
    warnings: list[str] = field(default_factory=list)
    answers: dict[str, Answers] = field(default_factory=dict)
    scored: dict[str, Scored] = field(default_factory=dict)


def measure_variants(
    entries: Sequence[Entry], images: Sequence[ImageFile], harness: Harness, metric: Metric = TOP_1
) -> Measured:
    measured = Measured(harness.conditions)
    entries = [entry for entry in entries if _prepare(measured, entry, harness)]
    _note_students(measured, entries)
    add_accuracy(measured, entries, images, harness, metric)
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
    measured.warnings += timings[0].warnings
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
        scoring_images=len(score),
        fitting_images=fitting_images,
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
        measured.warnings.append(f"{entry.float_twin} has no INT8 row. {error}")
        return False
    if built and built.layers and variant.precision not in built.layers:
        measured.warnings.append(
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
    reference: Scored | None = None
    for entry, variant in zip(entries, measured.variants, strict=True):
        variant.metric = metric.name
        if not entry.scored:
            continue
        card = entry.artifact.manifest
        answers = answers_of(entry.name, entry.artifact, images, harness)
        # A baseline's embeddings lie in a space of their own.
        original = reference.answers if reference else answers
        scored = Scored(card, images, answers, None if entry.role == "baseline" else original)
        measured.answers[entry.name], measured.scored[entry.name] = answers, scored
        add_metrics(variant, metrics := scored.figures(metric, reference))
        variant.drop, variant.drop_ci = (
            metric.drop(reference.outcomes, scored.outcomes) if reference else (0.0, (0.0, 0.0))
        )
        variant.agreement = 100 * float(scored.agrees_with(reference or scored).mean())
        if variant.cascade and (quick := entry.artifact.quick):
            variant.cascade.passed_on = share = float(answers.passed_on.mean())
            variant.gmacs_exported = quick.manifest.gmacs_exported + share * card.gmacs_exported
        weak = weak_score_warning(entry.name, metrics, card, images, is_derived=bool(reference))
        if not reference:
            reference, is_reference_weak = scored, bool(weak)
        elif is_reference_weak or entry.float_twin:
            weak = None  # the cause has been given, or is that of a collapse
        warnings = [overlap_warning(images, card.fitted_on), weak]
        warnings.append(unknown_rate_warning(entry.name, card, variant.unknown))
        measured.warnings += [new for new in warnings if new and new not in measured.warnings]


def _flag_collapses(measured: Measured, entries: Sequence[Entry]) -> None:
    accuracies = {variant.name: variant.accuracy for variant in measured.variants}
    for entry, variant in zip(entries, measured.variants, strict=True):
        in_float = accuracies.get(entry.float_twin or "")
        if in_float is None or variant.accuracy is None:
            continue
        if (drop := in_float - variant.accuracy) > COLLAPSE_POINTS:
            variant.collapsed = True
            variant.note = (
                f"INT8 cost this baseline {drop:.1f} points, so only its float form is compared."
            )
