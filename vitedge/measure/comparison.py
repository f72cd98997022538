"""A new model against an old one, on the same images and in the same timing."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from vitedge.data.clip_frames import clips_as_frames
from vitedge.data.folders import ImageFile
from vitedge.data.roles import group_numbers
from vitedge.export.artifact import Manifest
from vitedge.measure.accuracy import add_unknown_rate, metric_for, warn_of_unknown, with_metrics
from vitedge.measure.budget import check_budget
from vitedge.measure.comparison_schema import Change, ClassChange, Comparison
from vitedge.measure.results import Budget, Variant
from vitedge.measure.scoring import answers_of
from vitedge.measure.shared_classes import SharedClasses
from vitedge.measure.variants import (
    Entry,
    Measured,
    add_accuracy,
    add_metrics,
    add_timings,
    warn_of_scores,
)
from vitedge.measure.verdict import (
    describe_cosine,
    describe_drop,
    describe_errors,
    describe_interval,
    describe_limits,
    describe_speed,
    describe_too_few,
)
from vitedge.measure.weak_scores import warn_of_weak_score
from vitedge.outputs.choosing import MetricFunction, choose_metric
from vitedge.outputs.class_metrics import wilson_interval
from vitedge.outputs.figures import Answers, Interval
from vitedge.outputs.metrics import TOP_1, Metric
from vitedge.outputs.single_label import SINGLE_LABEL
from vitedge.support.constraints import Constraints
from vitedge.support.errors import InputError
from vitedge.targets.harness import Harness

NAMES = "OLD", "NEW"


def compare_models(
    entries: Sequence[Entry],
    classes: SharedClasses | None,
    inputs: Sequence[ImageFile],
    harness: Harness,
    constraints: Constraints,
    command: str,
    metric: str | MetricFunction | None = None,
) -> Comparison:
    """`inputs` have labels or none at all. A clip is judged by its middle frame."""
    images, measured = clips_as_frames(inputs, 1), Measured(harness.conditions)
    for entry in entries:
        measured.variants.append(variant := entry.unmeasured(harness))
        variant.built_engine = harness.prepare(entry.name, entry.artifact)
    if classes:
        same, changed = _compare_classes(
            measured, entries, inputs, images, harness, classes, metric
        )
    else:
        same, changed = _compare_outputs(measured, entries, inputs, images, harness, metric)
    groups = group_numbers(tuple(images))
    for entry, variant in zip(entries, measured.variants, strict=True):
        add_unknown_rate(variant, entry.artifact.manifest, measured.answers[entry.name], groups)
        warn_of_unknown(entry.name, entry.artifact.manifest, variant)
    add_timings(measured, entries, images, harness)
    old, new = measured.variants
    old.agreement, new.agreement = 100, 100 * float(same.mean())
    interval, budget = wilson_interval(same, groups), check_budget(new, _held_to(old, constraints))
    if losses := list(_lost_safeguards(*(entry.artifact.manifest for entry in entries))):
        budget.met, budget.proved, budget.images_to_prove = False, False, None
    return Comparison(
        verdict=" ".join([*losses, *_verdict(old, new, budget, len(images), interval)]),
        drop=new.drop,
        drop_ci=new.drop_ci,
        agreement=new.agreement,
        agreement_ci=interval,
        speedup=new.speedup,
        speedup_ci=new.speedup_ci,
        budget=budget,
        images=len(images),
        old=old,
        new=new,
        classes=list(_class_changes(old, new)),
        changed=changed,
        conditions=measured.conditions,
        warnings=[],
        command=command,
    )


def _held_to(old: Variant, constraints: Constraints) -> Constraints:
    """NEW may make each error as often as OLD is allowed to, or as often as it does."""
    if not (gate := old.gate):
        return constraints
    escapes = max(gate.max_escape, gate.escapes.rate or 0)
    rejects = max(gate.max_false_rejects, gate.false_rejects.rate or 0)
    return replace(
        constraints,
        max_escape=escapes if gate.escapes.total and escapes < 1 else None,
        max_false_rejects=rejects if gate.false_rejects.total else None,
    )


def _lost_safeguards(old: Manifest, new: Manifest) -> Iterator[str]:
    if old.gate and not new.gate:
        yield "NEW cannot replace OLD, as it has no pass/reject threshold."
    elif old.gate and new.gate and old.gate.ok_class.casefold() != new.gate.ok_class.casefold():
        yield f"NEW cannot replace OLD: it passes '{new.gate.ok_class}', not '{old.gate.ok_class}'."
    if old.familiar and not new.familiar:
        yield "NEW cannot replace OLD, as it has no test for unknown images."


def _compare_classes(
    measured: Measured,
    entries: Sequence[Entry],
    inputs: Sequence[ImageFile],
    images: Sequence[ImageFile],
    harness: Harness,
    classes: SharedClasses,
    given: str | MetricFunction | None,
) -> tuple[np.ndarray, list[Change]]:
    """Which images get the same answer, and those that do not."""
    truth, metric = classes.truth(inputs) if inputs[0].class_name else None, TOP_1
    old, new = (entry.artifact.manifest for entry in entries)
    if callable(given) and old.labels != new.labels:
        raise InputError("A function as the metric needs two models of the same classes. Name one.")
    if truth:
        metric = choose_metric(given, SINGLE_LABEL, np.array(truth), len(classes.labels))
    for entry in entries:
        measured.answers[entry.name] = answers_of(entry.name, entry.artifact, images, harness)
    answers = [classes.translated(measured.answers[e.name], at) for at, e in enumerate(entries)]
    if truth:
        _add_accuracy(measured, entries, images, answers, np.array(truth), classes, metric)
    return answers[0].predicted == answers[1].predicted, _changes(inputs, answers, truth, classes)


def _compare_outputs(
    measured: Measured,
    entries: Sequence[Entry],
    inputs: Sequence[ImageFile],
    images: Sequence[ImageFile],
    harness: Harness,
    given: str | MetricFunction | None,
) -> tuple[np.ndarray, list[Change]]:
    """The same for several labels, or for embeddings."""
    metric = metric_for(entries[0].artifact.manifest, images, given)
    widths = {answers_of(e.name, e.artifact, images, harness).outputs.shape[1] for e in entries}
    if len(widths) > 1 and not metric.needs_labels:
        raise InputError(
            "The two embeddings differ in length, so they have no cosine. Label the images."
        )
    add_accuracy(measured, entries, images, harness, metric)
    warn_of_scores(measured, entries)
    old, new = (measured.scored[entry.name] for entry in entries)
    agrees, lost = new.agrees_with(old), old.outcomes.right.astype(int) - new.outcomes.right
    differing = np.flatnonzero(~agrees).tolist() if old.outcomes.is_labelled else []
    changed = [
        Change(
            path=str(inputs[at].path),
            file=inputs[at].path,
            truth=old.true(at),
            old=old.said(at),
            new=new.said(at),
            old_score=old.sureness(at),
            new_score=new.sureness(at),
        )
        for at in sorted(differing, key=lambda at: (lost[at] <= 0, lost[at] == 0))
    ]
    return agrees, changed


def _add_accuracy(
    measured: Measured,
    entries: Sequence[Entry],
    images: Sequence[ImageFile],
    answers: Sequence[Answers],
    truth: np.ndarray,
    classes: SharedClasses,
    metric: Metric,
) -> None:
    groups = group_numbers(tuple(images))
    outcomes = [replace(SINGLE_LABEL.scored(x, truth, None), groups=groups) for x in answers]
    measured.variants[1].drop, measured.variants[1].drop_ci = metric.drop(*outcomes)
    for side, reference in enumerate([None, outcomes[0]]):
        card, gate = entries[side].artifact.manifest, classes.gate(side)
        metrics = SINGLE_LABEL.figures(
            answers[side], outcomes[side], classes.labels, gate, reference
        )
        add_metrics(
            measured.variants[side],
            with_metrics(metrics, outcomes[side], metric, SINGLE_LABEL.metrics),
        )
        warn_of_weak_score(NAMES[side], metrics, card, images)


def _class_changes(old: Variant, new: Variant) -> Iterator[ClassChange]:
    for before, after in zip(old.classes, new.classes, strict=True):
        shared = after.model_dump(include={"label", "images", "drop", "drop_ci", "lost", "gained"})
        yield ClassChange(old_recall=before.recall, new_recall=after.recall, **shared)


def _changes(
    images: Sequence[ImageFile],
    answers: Sequence[Answers],
    truth: list[int] | None,
    classes: SharedClasses,
) -> list[Change]:
    (old, new), labels = answers, classes.labels
    have_gates = bool(classes.gate(0) and classes.gate(1))
    differs = (old.predicted != new.predicted) | (have_gates & (old.passed != new.passed))

    def rank(at: int) -> tuple[bool, bool, float]:
        was_right, is_right = (bool(truth and truth[at] == x.predicted[at]) for x in answers)
        return is_right >= was_right, is_right <= was_right, -min(old.scores[at], new.scores[at])

    return [
        Change(
            path=str(images[at].path),
            file=images[at].path,
            truth=labels[truth[at]] if truth else None,
            old=labels[old.predicted[at]],
            new=labels[new.predicted[at]],
            old_score=old.scores[at],
            new_score=new.scores[at],
            old_passed=old.passed[at] if have_gates else None,
            new_passed=new.passed[at] if have_gates else None,
        )
        for at in sorted(np.flatnonzero(differs).tolist(), key=rank)
    ]


def _verdict(
    old: Variant, new: Variant, budget: Budget, images: int, agreement_ci: Interval
) -> Iterator[str]:
    if new.drop_ci:
        low, high = new.drop_ci
        if budget.met and not budget.proved:
            yield f"{describe_too_few(new, 'NEW', budget)}."
        elif budget.met is not None:
            yield f"NEW {'keeps to' if budget.met else 'misses'} the budget."
        elif low > 0 or high < 0:
            yield f"NEW is {'less' if low > 0 else 'more'} accurate than OLD."
        else:
            yield "These images show no clear difference in accuracy."
        yield describe_drop(new, budget, "NEW")
        yield from describe_cosine(new)
        yield from describe_limits(new, budget)
        yield from [f"OLD {describe_errors(old.gate)}."] if old.gate else []
    yield (
        f"The two agree on {new.agreement:.2f}% of {images:,} images "
        f"({describe_interval(agreement_ci)})."
    )
    if not new.drop_ci:
        yield "With no labels, nothing says which is right where they differ."
    if new.latency_ms:
        yield describe_speed(new, "NEW", "OLD's")
