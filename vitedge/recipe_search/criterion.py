"""What a candidate loses, told from labels. It gets a head of its own, and held-out answers."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from vitedge.data.folders import ImageFile
from vitedge.data.labels import ok_index
from vitedge.data.roles import balanced_draw, draw
from vitedge.deploy.artifact import Artifact
from vitedge.deploy.harness import Harness
from vitedge.models.card import Card
from vitedge.models.model import Model
from vitedge.models.wrapped import Wrapped
from vitedge.passes.base import Pass
from vitedge.passes.teach import FitHead
from vitedge.pipeline.last_step import pick_threshold
from vitedge.recipe_search.estimator import (
    MARGIN,
    AccuracyEstimator,
    Estimate,
    drop_and_error,
    file_logits,
    upper_bound,
)
from vitedge.runtime.decoding import log_odds
from vitedge.support.constraints import Constraints
from vitedge.tasks.metrics import TOP_1, Metric
from vitedge.tasks.task import SOFT_ERROR_SLOPE
from vitedge.training.features import head_inputs
from vitedge.training.linear_probe import last_class_weights, solve_head, with_pseudo_labelled
from vitedge.training.problem import Problem

# With no budget, the errors may about double, within these points.
MIN_DROP, MAX_DROP = 0.5, 1.0
SCREENING_IMAGES, SCREENING_IMAGES_PER_CLASS = 400, 10


class AccuracyCriterion(AccuracyEstimator):
    """For labelled images. It compares with `model`, on the same images.

    `margin` is in standard errors.
    """

    def __init__(
        self,
        model: Model,
        images: Sequence[ImageFile],
        constraints: Constraints,
        harness: Harness,
        margin: float = MARGIN,
        metric: Metric = TOP_1,
    ) -> None:
        card, self._margin, self._metric = model.card, margin, metric
        self.images, self.last_steps = images, list[Pass]([FitHead()])
        self._truth = torch.tensor(card.truth(images))
        self._class_weights = last_class_weights(card)
        self._constraints, self._output, self._harness = constraints, card.task, harness
        self._ok = None
        self._screening = self
        if constraints.ok_class is not None:
            self._ok = ok_index(constraints.ok_class, card.labels, card.synsets)
        self._reference = self.answers(model)
        self.reference_accuracy = self.accuracy(self._reference)
        by_default = min(max(100 - self.reference_accuracy, MIN_DROP), MAX_DROP)
        self.allowed = by_default if constraints.max_drop is None else constraints.max_drop
        if 2 * len(few := screening_images(images)) <= len(images):
            self._screening = AccuracyCriterion(
                model, few, Constraints(max_drop=self.allowed), harness, metric=metric
            )

    @property
    def screening(self) -> "AccuracyCriterion":
        """It has a part of the task, which is easier than the whole. Give it no pseudo-labels."""
        return self._screening

    def file_answers(self, model: Model, artifact: Artifact) -> Tensor:
        """A graph is rounded only in its file, so what that changes is added to the answers."""
        logits = self.answers(model)
        if isinstance(model.network, Wrapped) and model.scheme:
            in_float = model.head[1](head_inputs(model, self.images))
            logits = logits + file_logits(artifact, self.images, self._harness) - in_float
        return logits

    def answers(self, model: Model) -> Tensor:
        """The held-out logits of a new head."""
        fitting = with_pseudo_labelled(self.images, model.card)
        return self.held_out(head_inputs(model, fitting), model.card)

    def held_out(self, features: Tensor, card: Card) -> Tensor:
        return solve_head(features, self.images, card, self._class_weights).held_out

    def accuracy(self, logits: Tensor) -> float:
        truth, original = self._truth.numpy(), self._reference.numpy()
        return self._metric.points(self._output.outcomes(logits.numpy(), truth, original))

    def excess(self, logits: Tensor, margins: float = 1) -> float:
        limits, margin = list[tuple[Tensor, float]](), margins * self._margin
        if (most := self._constraints.max_class_drop) is not None:
            limits += [(lost, most) for lost in self._lost_by_class(logits)]
        if self._ok is not None:
            limits.append((self._rejects(logits) - self._rejects(self._reference), self.allowed))
        others = (100 * upper_bound(each.numpy(), margin) - limit for each, limit in limits)
        return max([self._bound(logits, self._reference, margin) - self.allowed, *others])

    def estimate(self, answers: Tensor) -> Estimate:
        agreement = 100 * float(self._output.agreement(answers, self._reference).mean())
        drop = self.reference_accuracy - self.accuracy(answers)
        return Estimate(drop, self.allowed + self.excess(answers), agreement)

    def spends_gain(self, cascade: Tensor, last_stage: Tensor) -> bool:
        return self._bound(cascade, last_stage, self._margin) > self.allowed

    def _bound(self, logits: Tensor, reference: Tensor, margin: float) -> float:
        if self._metric.counts_right:
            return 100 * upper_bound(self._lost(logits, reference).numpy(), margin)
        drop, error = drop_and_error(self._metric, self._output, reference, logits, self._truth)
        return drop + margin * error

    def _lost_by_class(self, logits: Tensor) -> list[Tensor]:
        truth = self._truth
        if truth.ndim == 1:
            lost = self._lost(logits, self._reference)
            return [lost[truth == index] for index in truth.unique()]
        before, after = ((SOFT_ERROR_SLOPE * x).sigmoid() for x in (self._reference, logits))
        lost = before - after
        return [each[is_own] for each, is_own in zip(lost.T, truth.T, strict=True) if is_own.any()]

    def _lost(self, logits: Tensor, reference: Tensor) -> Tensor:
        ours, theirs = (self._output.soft_errors(x, self._truth) for x in (logits, reference))
        return ours - theirs

    def _rejects(self, logits: Tensor) -> Tensor:
        """Which good parts are rejected, at the threshold that these answers would be given."""
        assert self._ok is not None
        odds, is_good = log_odds(logits.numpy(), self._ok), (self._truth == self._ok).numpy()
        may_pass = (self._output.decode(logits) == self._ok).numpy()
        passed = may_pass & (odds > pick_threshold(odds, may_pass, is_good, self._constraints))
        return torch.from_numpy((~passed[is_good]).astype(np.float32))


def screening_images(labelled: Sequence[ImageFile]) -> list[ImageFile]:
    """Of many classes only some, as too few images of each would understate a small model."""
    names = list(dict.fromkeys(image.class_name for image in draw(labelled, None)))
    kept = set(names[: SCREENING_IMAGES // SCREENING_IMAGES_PER_CLASS])
    return balanced_draw(
        [image for image in labelled if image.class_name in kept], SCREENING_IMAGES
    )


def criterion_for(
    model: Model, problem: Problem, images: int, harness: Harness, margin: float = MARGIN
) -> AccuracyCriterion:
    """On at most so many of the labelled `images`."""
    drawn = balanced_draw(problem.labelled, images)
    return AccuracyCriterion(model, drawn, problem.constraints, harness, margin, problem.metric)
