"""A model's answers, set against the labels and against the reference model's."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy.spatial import distance

from vitedge.data.folders import ImageFile
from vitedge.export.artifact import Manifest
from vitedge.measure.unknown_rate import unknown_rate
from vitedge.models.card import Card
from vitedge.outputs.choosing import MetricFunction, choose_metric
from vitedge.outputs.figures import Answers, Metrics, Outcomes
from vitedge.outputs.metrics import Metric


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
        return self.card.output.scored(self.answers, truth, self.original)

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
        found = output.figures(
            self.answers, self.outcomes, self.labels, self.card.deployed_gate, before
        )
        found.unknown = unknown_rate(self.answers)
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
    return found


def metric_for(
    card: Card, images: Sequence[ImageFile], given: str | MetricFunction | None
) -> Metric:
    """Labels that the model lacks are refused too."""
    output = card.output
    width = output.head_width(card.labels)
    return choose_metric(given, output, np.array(card.truth(images)), width)
