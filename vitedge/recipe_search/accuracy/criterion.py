"""What a candidate loses, told from labels. It gets a head of its own, and held-out answers."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from vitedge.calibrate.images import balanced_draw
from vitedge.data.folders import ImageFile
from vitedge.data.labels import ok_index
from vitedge.data.roles import draw
from vitedge.export.artifact import Artifact
from vitedge.models.card import Card
from vitedge.models.model import Model
from vitedge.passes.base import Pass
from vitedge.passes.fit_head import FitHead
from vitedge.recipe_search.accuracy.estimator import (
    MARGIN,
    AccuracyEstimator,
    Estimate,
    file_logits,
    upper_bound,
)
from vitedge.runtime.gate import log_odds
from vitedge.support.constraints import Constraints
from vitedge.targets.harness import Harness
from vitedge.training.features import head_inputs
from vitedge.training.linear_probe import last_class_weights, solve_head, with_pseudo_labelled
from vitedge.training.task import Task
from vitedge.training.threshold import pick_threshold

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
    ) -> None:
        card, self._margin = model.card, margin
        self.images, self.last_steps = images, list[Pass]([FitHead()])
        self._truth, self._class_weights = (
            torch.tensor(card.truth(images)),
            last_class_weights(card),
        )
        self._constraints, self._output, self._harness = constraints, card.output, harness
        self._ok = None
        self._screening = self
        if constraints.ok_class is not None:
            self._ok = ok_index(constraints.ok_class, card.labels, card.synsets)
        self._reference = self.answers(model)
        self.reference_top1 = self.top1(self._reference)
        by_default = min(max(100 - self.reference_top1, MIN_DROP), MAX_DROP)
        self.allowed = by_default if constraints.max_drop is None else constraints.max_drop
        if 2 * len(few := screening_images(images)) <= len(images):
            self._screening = AccuracyCriterion(
                model, few, Constraints(max_drop=self.allowed), harness
            )

    @property
    def screening(self) -> "AccuracyCriterion":
        """It has a part of the task, which is easier than the whole. Give it no pseudo-labels."""
        return self._screening

    def file_answers(self, model: Model, artifact: Artifact) -> Tensor:
        """A graph is rounded only in its file, so what that changes is added to the answers."""
        logits = self.answers(model)
        if model.network.is_traced and model.scheme:
            in_float = model.head[1](head_inputs(model, self.images))
            logits = logits + file_logits(artifact, self.images, self._harness) - in_float
        return logits

    def answers(self, model: Model) -> Tensor:
        """The held-out logits of a new head."""
        fitting = with_pseudo_labelled(self.images, model.card)
        return self.held_out(head_inputs(model, fitting), model.card)

    def held_out(self, features: Tensor, card: Card) -> Tensor:
        return solve_head(features, self.images, card, self._class_weights).held_out

    def top1(self, logits: Tensor) -> float:
        return self._output.percent_right(logits, self._truth)

    def excess(self, logits: Tensor, margins: float = 1) -> float:
        lost = self._lost(logits, self._reference)
        limits = [(lost, self.allowed)]
        if (most := self._constraints.max_class_drop) is not None:
            limits += [(lost[self._truth == index], most) for index in self._truth.unique()]
        if self._ok is not None:
            limits.append((self._rejects(logits) - self._rejects(self._reference), self.allowed))
        margin = margins * self._margin
        return max(100 * upper_bound(each.numpy(), margin) - limit for each, limit in limits)

    def estimate(self, answers: Tensor) -> Estimate:
        agreement = self._output.percent_right(answers, self._output.decode(self._reference))
        drop = self.reference_top1 - self.top1(answers)
        return Estimate(drop, self.allowed + self.excess(answers), agreement)

    def spends_gain(self, cascade: Tensor, last_stage: Tensor) -> bool:
        lost = self._lost(cascade, last_stage)
        return 100 * upper_bound(lost.numpy(), self._margin) > self.allowed

    def _lost(self, logits: Tensor, reference: Tensor) -> Tensor:
        ours, theirs = (self._output.soft_errors(x, self._truth) for x in (logits, reference))
        return ours - theirs

    def _rejects(self, logits: Tensor) -> Tensor:
        """Which good parts are rejected, at the threshold that these answers would be given."""
        assert self._ok is not None and self._constraints.max_escape is not None
        odds, is_good = log_odds(logits.numpy(), self._ok), (self._truth == self._ok).numpy()
        threshold = pick_threshold(odds, is_good, self._constraints.max_escape)
        return torch.from_numpy((odds[is_good] <= threshold).astype(np.float32))


def screening_images(labelled: Sequence[ImageFile]) -> list[ImageFile]:
    """Of many classes only some, as too few images of each would understate a small model."""
    names = list(dict.fromkeys(image.class_name for image in draw(labelled, None)))
    kept = set(names[: SCREENING_IMAGES // SCREENING_IMAGES_PER_CLASS])
    return balanced_draw(
        [image for image in labelled if image.class_name in kept], SCREENING_IMAGES
    )


def criterion_for(
    model: Model, task: Task, images: int, harness: Harness, margin: float = MARGIN
) -> AccuracyCriterion:
    """On at most so many of the labelled `images`."""
    drawn = balanced_draw(task.labelled, images)
    return AccuracyCriterion(model, drawn, task.constraints, harness, margin)
