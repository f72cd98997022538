"""Running a model over images or clips as it is shipped, and scoring its answers."""

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from vitedge.data.folders import ImageFile
from vitedge.data.roles import group_numbers
from vitedge.deploy.artifact import Artifact, Manifest
from vitedge.deploy.harness import Harness
from vitedge.measure.results import Variant, VideoFigures
from vitedge.models.card import Card
from vitedge.runtime.decoding import PASSED_ON, Decoder, Outputs
from vitedge.runtime.manifest import NOVELTY_NAME
from vitedge.support.cache import Cache
from vitedge.support.messages import log, track
from vitedge.tasks import MetricFunction, choose_metric
from vitedge.tasks.figures import (
    Groups,
    Metrics,
    Outcomes,
    Tallies,
    effective_images,
    rate_of,
    unknown_among,
)
from vitedge.tasks.metrics import STAND_INS, SYNTHETIC_AUROC, Metric
from vitedge.tasks.task import Task

SECONDS_BETWEEN_SAVES = 20


def tallies_of(
    name: str,
    artifact: Artifact,
    images: Sequence[ImageFile],
    harness: Harness,
    doing: str = "Scoring",
) -> Tallies:
    """Progress is cached, so an interrupted scoring resumes."""
    model, task = harness.as_run(name, artifact), artifact.manifest.task
    parts = [part.manifest | {"hashes": part.sha256} for part in model.parts]
    digests = [image.digest + (image.mask.digest if image.mask else "") for image in images]
    cache = Cache("scores", parts, digests, harness.conditions.key())
    rows = json.loads(cache.get("tallies") or "[]")
    if not (remaining := images[len(rows) :]):
        log.info("Scores of %s are cached.", name)
        return _as_columns(rows)
    log.info("%s %s on %d images.", doing, name, len(remaining))
    saved = time.monotonic()
    try:
        answers = track(
            harness.answer(name, artifact, remaining), f"{doing} {name}", "images", len(remaining)
        )
        for outputs, image in zip(answers, remaining, strict=True):
            rows.append(_tally(task, model.decoder, outputs, image))
            if time.monotonic() - saved > SECONDS_BETWEEN_SAVES:
                cache.put("tallies", json.dumps(rows).encode())
                saved = time.monotonic()
    finally:
        cache.put("tallies", json.dumps(rows).encode())
    return _as_columns(rows)


def _tally(task: Task, decoder: Decoder, outputs: Outputs, image: ImageFile) -> dict[str, Any]:
    row = task.tally(decoder.values(outputs), image)
    row |= task.tally_map(decoder.map_of(outputs), image, decoder.labels)
    passed, goodness, may_pass = decoder.judge(outputs)
    row |= {"passed": bool(passed), "goodness": goodness, "may_pass": may_pass}
    row |= {NOVELTY_NAME: outputs[NOVELTY_NAME]} if NOVELTY_NAME in outputs else {}
    return row | {PASSED_ON: outputs.get(PASSED_ON, False)}


def _as_columns(rows: Sequence[dict[str, Any]]) -> Tallies:
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


def score_clips(
    name: str, artifact: Artifact, clips: Sequence[ImageFile], harness: Harness, stride: int
) -> tuple[Tallies, VideoFigures]:
    """Frames of one clip are alike, so each clip counts once."""
    card, decoder = artifact.manifest, artifact.deployable(name).decoder
    answers = harness.answer_clips(name, artifact, clips, stride, 1)
    rows, right, frames, seconds = [], 0, 0, 0.0
    for clip, truth in zip(
        track(clips, f"Scoring {name}", "clips"), card.truth(clips), strict=True
    ):
        while "frame" in (outputs := next(answers)):
            right += decoder.predict("", outputs).index == truth
        rows.append(_tally(card.task, decoder, outputs, clip))
        frames, seconds = frames + outputs["frames"], seconds + outputs["frames"] / outputs["fps"]
    next(answers, None)  # reads to the end, so that a remote job can finish
    fps = None if harness.accuracy_only else frames / seconds
    video = VideoFigures(stride=stride, frames=frames, frame_top1=100 * right / frames, fps=fps)
    return _as_columns(rows), video


@dataclass(frozen=True)
class Scored:
    """An embedding is meant to match any `original`. The `truth` is by default the card's."""

    card: Manifest
    images: Sequence[ImageFile]
    tallies: Tallies
    original: Tallies | None = None
    truth: Sequence[Any] | None = None

    @cached_property
    def outcomes(self) -> Outcomes:
        truth = np.array(self.truth or self.card.truth(self.images))
        found = self.card.task.scored(self.tallies, truth, self.original)
        names = np.array([image.class_name for image in self.images])
        return replace(found, groups=group_numbers(tuple(self.images)), class_names=names)

    @cached_property
    def labels(self) -> list[str]:
        return self.card.labels_for(self.images)

    def first(self, count: int) -> Self:
        def cut(tallies: Tallies) -> Tallies:
            return {name: column[:count] for name, column in tallies.items()}

        original = self.original and cut(self.original)
        return type(self)(self.card, self.images[:count], cut(self.tallies), original)

    def said(self, image: int) -> str:
        return self.card.task.describe(self.outcomes.predicted[image], self.labels)

    def true(self, image: int) -> str:
        return self.card.task.describe(self.outcomes.truth[image], self.labels)

    def sureness(self, image: int) -> float:
        return self.card.task.sureness(self.tallies, self.outcomes, image)

    def figures(self, metric: Metric, reference: Self | None = None) -> Metrics:
        task, outcomes = self.card.task, self.outcomes
        before = reference.outcomes if reference else None
        found = task.figures(self.tallies, outcomes, self.labels, self.card.gate, before)
        add_unknown_rate(found, self.card, self.tallies, outcomes.groups)
        if found.anomaly:
            found.anomaly.synthetic_recall = self.card.synthetic_recall
        wanted = [*task.metrics, metric]
        if metric in STAND_INS:  # any other figure would pass for accuracy
            wanted = [metric]
            found.top1 = found.top1_ci = found.top5 = found.calibration_error = None
        found.metrics = {x.name: x.points(outcomes) for x in wanted if x.can_score(outcomes)}
        found.metric, found.metric_ci = metric.name, metric.interval(outcomes)
        found.effective_images = effective_images(outcomes.groups, np.ones(len(outcomes), bool))
        return found

    def agrees_with(self, reference: Self) -> np.ndarray:
        if "other classes" not in self.card.task.supports:
            return self.outcomes.agrees_with(reference.outcomes)
        # Compared by name, as a baseline may hold the same classes in another order.
        ours, theirs = (
            np.array(each.card.synsets or each.labels)[each.outcomes.predicted]
            for each in (self, reference)
        )
        return np.asarray((ours == theirs) | (self.outcomes.right & reference.outcomes.right))


def add_unknown_rate(
    found: Metrics | Variant, card: Manifest, tallies: Tallies, groups: Groups
) -> None:
    if card.familiar and (is_unknown := unknown_among(tallies)) is not None:
        found.unknown = unknown = rate_of(is_unknown, groups)
        count = round(unknown.effective_images or 0)
        found.too_many_unknown = card.familiar.is_exceeded(unknown.rate or 0, count)


def warn_of_unknown(name: str, card: Manifest, found: Metrics | Variant) -> None:
    if found.too_many_unknown and found.unknown and card.familiar:
        log.warning(
            "%s rejects %d of the %d test images as unknown, against a rate of %g. They differ "
            "from those that it was made with. Its accuracy does not show that.",
            *(name, found.unknown.count, found.unknown.total, card.familiar.rate),
        )


def metric_for(
    card: Card, images: Sequence[ImageFile], given: str | MetricFunction | None
) -> Metric:
    """Labels that the model lacks are refused too."""
    width = card.task.head_width(card.labels)
    metric = choose_metric(given, card.task, np.array(card.truth(images)), width)
    return SYNTHETIC_AUROC if any(image.painted_on for image in images) else metric
