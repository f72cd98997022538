"""A new model against an old one, on the same images and in the same timing."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from pydantic import BaseModel, Field

from vitedge.data.folders import ImageFile, clips_as_frames
from vitedge.data.labels import class_indices, matching_outputs
from vitedge.deploy.artifact import Manifest
from vitedge.deploy.conditions import Conditions
from vitedge.deploy.harness import Harness
from vitedge.measure.recommendation import check_budget
from vitedge.measure.results import Budget, Text, Variant
from vitedge.measure.scoring import (
    Scored,
    add_unknown_rate,
    metric_for,
    tallies_of,
    warn_of_unknown,
)
from vitedge.measure.timing import add_traffic
from vitedge.measure.variants import Entry, Measured, add_scores, add_timings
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
from vitedge.support.constraints import Constraints
from vitedge.support.messages import InputError
from vitedge.tasks import MetricFunction, choose_metric
from vitedge.tasks.classes import Classes
from vitedge.tasks.figures import UNLABELLED, Interval, wilson_interval
from vitedge.tasks.metrics import MIOU, Metric
from vitedge.tasks.task import CLASSES
from vitedge.version import __version__

FORMAT_VERSION = 2
NAMES = "OLD", "NEW"
# A segmenter's answer has changed if a smaller share of the pixels stays.
SAME_SHARE = 0.9


class Change(BaseModel):
    """An image that the two models give different classes, or that only one of them passes.

    `file` opens it even where its name is not UTF-8, and is not stored.
    """

    path: Text
    truth: str | None
    old: str
    new: str
    old_score: float
    new_score: float
    old_passed: bool | None = None
    new_passed: bool | None = None
    file: Path | None = Field(None, exclude=True, repr=False)


class ClassChange(BaseModel):
    """Percentages. `lost` and `gained` count right answers, which a segmenter has none of."""

    label: str
    images: int
    old_recall: float
    new_recall: float
    drop: float
    drop_ci: Interval
    lost: int | None
    gained: int | None
    old_iou: float | None = None
    new_iou: float | None = None


class Comparison(BaseModel):
    """NEW against OLD on the same images. Without labels, `drop` is null and `classes` is empty.

    `changed` has the right answers that were lost, then those gained, and then the rest.
    """

    format_version: int = FORMAT_VERSION
    vitedge_version: str = __version__
    verdict: str
    drop: float | None
    drop_ci: Interval | None
    agreement: float
    agreement_ci: Interval
    speedup: float | None
    speedup_ci: Interval | None
    budget: Budget
    images: int
    old: Variant
    new: Variant
    classes: list[ClassChange]
    changed: list[Change]
    conditions: Conditions
    warnings: list[Text]
    command: str


class SharedClasses:
    """`labels` are the old model's, and then those that only the new one has."""

    def __init__(self, old: Manifest, new: Manifest) -> None:
        self._cards, self.labels = (old, new), list(old.labels)
        places = list(range(len(old.labels))) if old.has_classes_of(new) else self._places_of(new)
        self._places = np.arange(len(old.labels)), np.array(places)
        if min(places) >= len(old.labels):
            raise InputError(
                f"The two models have no class in common: OLD has '{old.labels[0]}' and NEW has "
                f"'{new.labels[0]}'. To name a model's classes, run `vitedge export MODEL --labels "
                "FILE`."
            )

    def knows_any(self, names: Iterable[str]) -> bool:
        names = list(names)
        return any(any(self._matches(names, side).values()) for side in (0, 1))

    def truth(self, images: Sequence[ImageFile]) -> list[int]:
        """A class that only one model has is matched too, and the other then gets it wrong."""
        names = sorted({image.class_name for image in images})
        old, new = (self._matches(names, side) for side in (0, 1))
        for image in images:
            if len(found := old[image.class_name] | new[image.class_name]) != 1:
                class_indices([image] if found else images, self.labels, None)  # says why not
                raise InputError(
                    f"'{image.class_name}' is a different class in each model: "
                    f"{' and '.join(repr(self.labels[at]) for at in sorted(found))}. Label the "
                    "images with their classes' names."
                )
        return [min(old[image.class_name] | new[image.class_name]) for image in images]

    def scored(self, side: int, own: Scored, truth: list[int] | None) -> Scored:
        """Its answers and its gate, in the shared classes."""
        places, gate = self._places[side], own.card.gate
        gate = gate and replace(gate, index=int(places[gate.index]))
        shared = {"labels": self.labels, "synsets": None, "output_kind": CLASSES, "gate": gate}
        tallies = own.tallies | {"best": places[own.tallies["best"]]}
        truth = truth or [UNLABELLED] * len(own.images)
        return Scored(own.card.model_copy(update=shared), own.images, tallies, None, truth)

    def warnings(self) -> list[str]:
        old, new = (set(places.tolist()) for places in self._places)
        return [
            f"{lacking} lacks the class '{self.labels[min(missing)]}' ({len(missing)} such), so it "
            "is wrong on every image of that."
            for lacking, missing in (("OLD", new - old), ("NEW", old - new))
            if missing
        ]

    def _places_of(self, new: Manifest) -> list[int]:
        old = self._cards[0]
        names = new.synsets if old.synsets and new.synsets else new.labels
        matches, places = matching_outputs(names, old.labels, old.synsets), []
        for name, label in zip(names, new.labels, strict=True):
            if len(matches[name]) != 1:
                self.labels.append(label)
            places.append(min(matches[name]) if len(matches[name]) == 1 else len(self.labels) - 1)
        return places

    def _matches(self, names: list[str], side: int) -> dict[str, set[int]]:
        card, places = self._cards[side], self._places[side]
        found = matching_outputs(names, card.labels, card.synsets)
        return {name: {int(places[at]) for at in outputs} for name, outputs in found.items()}


def shared_classes(old: Manifest, new: Manifest) -> SharedClasses | None:
    """None for outputs of other kinds, which must be alike in the two models."""
    if "other classes" in old.task.supports & new.task.supports:
        return SharedClasses(old, new)
    if old.output_kind != new.output_kind:
        raise InputError(
            f"The output of OLD is '{old.output_kind}', and that of NEW is '{new.output_kind}'. "
            "Make them alike with `vitedge export MODEL --output KIND`, or `vitedge finetune`."
        )
    if not old.has_classes_of(new):
        raise InputError(
            "The two models have different labels, or another order. Give both the same."
        )
    return None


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
    (before, after), chosen = _scored(entries, classes, inputs, images, harness, metric)
    same, groups = after.outcomes.agrees_with(before.outcomes), before.outcomes.groups
    for entry, variant, scored in zip(entries, measured.variants, (before, after), strict=True):
        measured.tallies[entry.name] = scored.tallies
        if chosen:
            figures = add_scores(variant, scored, before if scored is after else None, chosen)
            warn_of_weak_score(entry.name, figures, entry.artifact.manifest, images)
        else:
            add_unknown_rate(variant, entry.artifact.manifest, scored.tallies, groups)
        add_traffic(variant, entry.artifact, scored.tallies)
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
        changed=_changes(inputs, before, after),
        conditions=measured.conditions,
        warnings=[],
        command=command,
    )


def _held_to(old: Variant, constraints: Constraints) -> Constraints:
    """NEW may make each error as often as OLD is allowed to, or as often as it does."""
    if not (gate := old.gate):
        return constraints
    escapes = gate.max_escape and max(gate.max_escape, gate.escapes.rate or 0)
    rejects = max(gate.max_false_rejects, gate.false_rejects.rate or 0)
    return replace(
        constraints,
        max_escape=escapes if escapes and gate.escapes.total and escapes < 1 else None,
        max_false_rejects=rejects if gate.false_rejects.total else None,
    )


def _lost_safeguards(old: Manifest, new: Manifest) -> Iterator[str]:
    if old.gate and not new.gate:
        yield "NEW cannot replace OLD, as it has no pass/reject threshold."
    elif old.gate and new.gate and old.gate.ok_class.casefold() != new.gate.ok_class.casefold():
        yield f"NEW cannot replace OLD: it passes '{new.gate.ok_class}', not '{old.gate.ok_class}'."
    if old.familiar and not new.familiar:
        yield "NEW cannot replace OLD, as it has no test for unknown images."


def _scored(
    entries: Sequence[Entry],
    classes: SharedClasses | None,
    inputs: Sequence[ImageFile],
    images: Sequence[ImageFile],
    harness: Harness,
    given: str | MetricFunction | None,
) -> tuple[list[Scored], Metric | None]:
    """Both models, in the same terms, and the metric unless nothing can be scored."""
    old, new = (entry.artifact.manifest for entry in entries)
    truth = classes.truth(inputs) if classes and inputs[0].class_name else None
    metric = None if classes else metric_for(old, images, given)
    if classes and callable(given) and old.labels != new.labels:
        raise InputError("A function as the metric needs two models of the same classes. Name one.")
    if classes and truth:
        metric = choose_metric(given, Classes(), np.array(truth), len(classes.labels))
    tallies = [tallies_of(each.name, each.artifact, images, harness) for each in entries]
    both = [
        Scored(card, images, own, tallies[0]) for card, own in zip((old, new), tallies, strict=True)
    ]
    if classes:
        return [classes.scored(side, each, truth) for side, each in enumerate(both)], metric
    if metric and not metric.can_score(both[1].outcomes):
        raise InputError(
            "The two embeddings differ in length, so they have no cosine. Label the images."
        )
    return both, metric


def _class_changes(old: Variant, new: Variant) -> Iterator[ClassChange]:
    for before, after in zip(old.classes, new.classes, strict=True):
        shared = after.model_dump(include={"label", "images", "drop", "drop_ci", "lost", "gained"})
        shared |= {"old_iou": before.iou, "new_iou": after.iou}
        yield ClassChange(old_recall=before.recall, new_recall=after.recall, **shared)


def _changes(images: Sequence[ImageFile], old: Scored, new: Scored) -> list[Change]:
    """Without classes or labels, an answer cannot be put in words."""
    have_gates, is_labelled = bool(old.card.gate and new.card.gate), old.outcomes.has_answers
    was_right, is_right = old.outcomes.right, new.outcomes.right
    differs = (new.outcomes.agrees_with(old.outcomes) < SAME_SHARE) & bool(old.labels)
    differs |= have_gates & (old.tallies["passed"] != new.tallies["passed"])

    def rank(at: int) -> tuple[bool, bool, float]:
        sureness = min(old.sureness(at), new.sureness(at))
        return is_right[at] >= was_right[at], is_right[at] <= was_right[at], -sureness

    return [
        Change(
            path=str(images[at].path),
            file=images[at].path,
            truth=old.true(at) if is_labelled else None,
            old=old.said(at),
            new=new.said(at),
            old_score=old.sureness(at),
            new_score=new.sureness(at),
            old_passed=old.tallies["passed"][at] if have_gates else None,
            new_passed=new.tallies["passed"][at] if have_gates else None,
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
    pixels = "the pixels of " * (new.metric == MIOU.name)
    yield (
        f"The two agree on {new.agreement:.2f}% of {pixels}{images:,} images "
        f"({describe_interval(agreement_ci)})."
    )
    if not new.drop_ci:
        yield "With no labels, nothing says which is right where they differ."
    if new.latency_ms:
        yield describe_speed(new, "NEW", "OLD's")
