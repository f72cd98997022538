"""Measuring a run's exported models side by side. The first is the reference."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from vitedge.data.folders import ImageFile
from vitedge.data.roles import Split, overlap_warning, scoring_digest
from vitedge.export.artifact import Artifact
from vitedge.measure.cascades import Traffic, cascade_figures
from vitedge.measure.latency import time_models
from vitedge.measure.results import DataUsed, Role, Variant
from vitedge.measure.scoring import answers_of
from vitedge.outputs.class_metrics import chance_warning, paired_drop
from vitedge.outputs.figures import Answers, Metrics
from vitedge.runtime.errors import BuildError
from vitedge.support.defaults import TIMED_RUNS
from vitedge.targets.conditions import Conditions
from vitedge.targets.harness import Harness

# An INT8 baseline this many top-1 points below its float form is left out of the verdict.
COLLAPSE_POINTS = 3.0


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

    def unmeasured(self) -> Variant:
        manifest = self.artifact.manifest
        return Variant(
            name=self.name,
            role=self.role,
            bundle=self.bundle,
            precision=manifest.precision,
            parameters=manifest.parameters,
            gmacs=manifest.gmacs,
            gmacs_exported=manifest.gmacs_exported,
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
class Comparison:
    conditions: Conditions
    variants: list[Variant] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    answers: dict[str, Answers] = field(default_factory=dict)


def compare(entries: Sequence[Entry], images: Sequence[ImageFile], harness: Harness) -> Comparison:
    comparison = Comparison(harness.conditions)
    entries = [entry for entry in entries if _prepare(comparison, entry, harness)]
    _note_students(comparison, entries)
    _add_accuracy(comparison, entries, images, harness)
    _flag_collapses(comparison, entries)
    if harness.accuracy_only:
        return comparison
    named = [(entry.name, entry.artifact) for entry in entries]
    cascades = (entry.name for entry in entries if entry.artifact.quick)
    traffic = {name: Traffic.of(images, comparison.answers[name]) for name in cascades}
    timings = time_models(named, harness, 1, TIMED_RUNS, traffic)
    comparison.conditions = timings[0].conditions
    for variant, timing in zip(comparison.variants, timings, strict=True):
        variant.latency_ms, variant.throughput = timing.latency_ms, timing.throughput
        variant.peak_memory_mb, variant.gpu_memory_mb = timing.peak_memory_mb, timing.gpu_memory_mb
        variant.power, variant.cascade = timing.power, timing.cascade
        variant.speedup = timing.throughput / timings[0].throughput
    return comparison


def data_used(split: Split, score: Sequence[ImageFile], fitting_images: int) -> DataUsed:
    drawn = f" {len(score)} of the {len(split.score)} were drawn for scoring."
    return DataUsed(
        description=split.description + (drawn if len(score) < len(split.score) else ""),
        scoring_images=len(score),
        fitting_images=fitting_images,
        digest=scoring_digest(score),
    )


def _prepare(comparison: Comparison, entry: Entry, harness: Harness) -> bool:
    """Build its engine and add its variant. An INT8 baseline that fails to build is skipped."""
    variant = entry.unmeasured()
    try:
        variant.built_engine = built = harness.prepare(entry.name, entry.artifact)
    except BuildError as error:
        if not entry.float_twin:
            raise
        comparison.warnings.append(f"{entry.float_twin} has no INT8 row. {error}")
        return False
    if built and built.layers and variant.precision not in built.layers:
        comparison.warnings.append(
            f"TensorRT shows no {variant.precision.upper()} layer in the engine of {entry.name}. "
            "They may be hidden in a fused layer, or it may have chosen another precision."
        )
    comparison.variants.append(variant)
    return True


def _note_students(comparison: Comparison, entries: Sequence[Entry]) -> None:
    own = entries[0].artifact.manifest.source
    for entry, variant in zip(entries, comparison.variants, strict=True):
        source = entry.artifact.manifest.source
        if entry.role == "compressed" and source.sha256 != own.sha256:
            variant.is_student = True
            variant.note = (
                f"This is a student. Its weights are those of {source.name} (licence: "
                f"{source.licence or 'unknown'}), and not those of {own.name}, which taught it."
            )


def _add_accuracy(
    comparison: Comparison, entries: Sequence[Entry], images: Sequence[ImageFile], harness: Harness
) -> None:
    for entry, variant in zip(entries, comparison.variants, strict=True):
        if not entry.scored:
            continue
        card = entry.artifact.manifest
        truth = card.truth(images)
        answers = answers_of(entry.name, entry.artifact, images, harness)
        comparison.answers[entry.name] = answers
        right = answers.predicted == truth
        # Compared by name, as a baseline may hold the same classes in another order.
        predicted = np.array(card.synsets or card.labels)[answers.predicted]
        if entry is entries[0]:
            reference_right, reference_predicted = right, predicted
            variant.drop, variant.drop_ci, lost = 0.0, (0.0, 0.0), None
        else:
            variant.drop, variant.drop_ci = paired_drop(reference_right, right)
            lost = reference_right.astype(int) - right
        measured = card.output.metrics(answers, truth, card.labels, card.deployed_gate, lost)
        if variant.cascade and (quick := entry.artifact.quick):
            variant.cascade.passed_on = share = float(answers.passed_on.mean())
            variant.gmacs_exported = quick.manifest.gmacs_exported + share * card.gmacs_exported
        variant.accuracy_source = "measured"
        for name in Metrics.model_fields.keys() & Variant.model_fields:
            setattr(variant, name, getattr(measured, name))
        agrees = (predicted == reference_predicted) | (right & reference_right)
        variant.agreement = 100 * float(agrees.mean())
        warnings = [
            overlap_warning(images, card.fitted_on),
            None if entry.float_twin else chance_warning(entry.name, measured, len(card.labels)),
        ]
        comparison.warnings += [new for new in warnings if new and new not in comparison.warnings]


def _flag_collapses(comparison: Comparison, entries: Sequence[Entry]) -> None:
    top1 = {variant.name: variant.top1 for variant in comparison.variants}
    for entry, variant in zip(entries, comparison.variants, strict=True):
        float_top1 = top1.get(entry.float_twin or "")
        if float_top1 is None or variant.top1 is None:
            continue
        if (drop := float_top1 - variant.top1) > COLLAPSE_POINTS:
            variant.collapsed = True
            variant.note = (
                f"INT8 cost this baseline {drop:.1f} points, so only its float form is compared."
            )
