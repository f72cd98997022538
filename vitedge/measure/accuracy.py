"""A model's answers, set against the labels and against the reference model's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.spatial import distance

from vitedge.data.folders import ImageFile
from vitedge.data.roles import group_numbers
from vitedge.export.artifact import Manifest
from vitedge.measure.results import Variant
from vitedge.models.card import Card
from vitedge.outputs.choosing import MetricFunction, choose_metric
from vitedge.outputs.class_metrics import Groups, effective_images, rate_of
from vitedge.outputs.figures import Answers, Metrics, Outcomes
from vitedge.outputs.metrics import Metric
from vitedge.support.progress import log


@dataclass(frozen=True)
class Scored:
    """An embedding is meant to match the `original` answers, if there are any."""

    card: Manifest
    images: Sequence[ImageFile]
    answers: Answers
    original: Answers | None = None

    @cached_property
    def outcomes(self) -> Outcomes:
        truth = np.array(self.card.truth(self.images))
        found = self.card.output.scored(self.answers, truth, self.original)
        return replace(found, groups=group_numbers(tuple(self.images)))

    @cached_property
    def labels(self) -> list[str]:
        return self.card.labels_for(self.images)

    def first(self, count: int) -> Self:
        original = self.original and self.original.first(count)
        return type(self)(self.card, self.images[:count], self.answers.first(count), original)

    def said(self, image: int) -> str:
        return self.card.output.describe(self.outcomes.predicted[image], self.labels)

    def true(self, image: int) -> str:
        return self.card.output.describe(self.outcomes.truth[image], self.labels)

    def sureness(self, image: int) -> float:
        """The chance of its likeliest label, or the cosine of an embedding to its neighbour."""
        if (neighbours := self.outcomes.neighbours) is None:
            return float(self.answers.scores[image])
        return 1 - float(distance.cosine(*self.answers.outputs[[image, neighbours[image]]]))

    def figures(self, metric: Metric, reference: Self | None = None) -> Metrics:
        output, before = self.card.output, reference.outcomes if reference else None
        found = output.figures(self.answers, self.outcomes, self.labels, self.card.gate, before)
        add_unknown_rate(found, self.card, self.answers, self.outcomes.groups)
        return with_metrics(found, self.outcomes, metric, output.metrics)

    def agrees_with(self, reference: Self) -> np.ndarray:
        if not self.card.output.gives_one_class:
            return self.outcomes.agrees_with(reference.outcomes)
        # Compared by name, as a baseline may hold the same classes in another order.
        ours, theirs = (
            np.array(each.card.synsets or each.labels)[each.outcomes.predicted]
            for each in (self, reference)
        )
        return np.asarray((ours == theirs) | (self.outcomes.right & reference.outcomes.right))


def with_metrics(
    found: Metrics, outcomes: Outcomes, metric: Metric, others: Sequence[Metric]
) -> Metrics:
    usable = (each for each in (*others, metric) if each.can_score(outcomes))
    found.metric, found.metrics = metric.name, {each.name: each.points(outcomes) for each in usable}
    found.metric_ci = metric.interval(outcomes)
    found.effective_images = effective_images(outcomes.groups, np.ones(len(outcomes), bool))
    return found


def add_unknown_rate(
    found: Metrics | Variant, card: Manifest, answers: Answers, groups: Groups
) -> None:
    if card.familiar and answers.is_unknown is not None:
        found.unknown = unknown = rate_of(answers.is_unknown, groups)
        count = round(unknown.effective_images or 0)
        found.too_many_unknown = card.familiar.is_exceeded(unknown.rate or 0, count)


def warn_of_unknown(name: str, card: Manifest, found: Metrics | Variant) -> None:
    if found.too_many_unknown and found.unknown and card.familiar:
        log.warning(
            "%s rejects %d of the %d scoring images as unknown, against a rate of %g. They differ "
            "from those that it was made with. Its accuracy does not show that.",
            *(name, found.unknown.count, found.unknown.total, card.familiar.rate),
        )


def metric_for(
    card: Card, images: Sequence[ImageFile], given: str | MetricFunction | None
) -> Metric:
    """Labels that the model lacks are refused too."""
    output = card.output
    width = output.head_width(card.labels)
    return choose_metric(given, output, np.array(card.truth(images)), width)
