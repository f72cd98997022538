"""How much a candidate will lose on new images, told from images that never score.

With labels, it is compared with the original on the same images. Without, the original's own
probabilities say what each changed answer costs. That is far too much for an unrelated model, which
is often right where it differs. So a candidate may also be measured from an `Anchor`.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import compress
from typing import Self

import numpy as np
import torch
from torch import Tensor

from vitedge.data.folders import ImageFile
from vitedge.data.labels import ok_index
from vitedge.models.card import Card
from vitedge.models.importers.weights import WeightsUnavailableError
from vitedge.models.loading import load_model
from vitedge.models.model import Model
from vitedge.pipeline.last_step import pick_threshold
from vitedge.runtime.decoding import log_odds
from vitedge.support.constraints import Constraints
from vitedge.support.messages import log
from vitedge.tasks.classes import Classes
from vitedge.tasks.metrics import AGREEMENT, TOP_1, Metric
from vitedge.tasks.task import SOFT_ERROR_SLOPE, Task
from vitedge.training.features import answers_of
from vitedge.training.problem import Problem

# In standard errors. The true loss is below the bound nine times in ten.
MARGIN = 1.28
# A new head changes many answers, so its score is as noisy as its estimate. This covers both, for
# about as many test images as judging ones.
LABELLED_MARGIN = 2**0.5 * MARGIN
DRAWS_WITH_LABELS, DRAWS_WITHOUT = 4, 24
GROUPS = 10
# So that a few images on which nothing changed do not pass for proof.
UNSEEN_LOSS = 0.5
# With no budget, the errors may about double, within these points.
MIN_DROP, MAX_DROP = 0.5, 1.0
# For ImageNet's classes, in order of preference. The first two are of no listed student's family.
JUDGES = (
    "convnext_tiny.fb_in1k",
    "swin_tiny_patch4_window7_224.ms_in1k",
    "deit_small_patch16_224.fb_in1k",
    "microsoft/resnet-50",
)
JUDGE_COUNT = 2


@dataclass(frozen=True)
class Estimate:
    """In the metric's points, from a `share` of the judging images. A budget must hold the `bound`.

    That lies `margin` standard `error`s above the loss. `doubt` is the spread of a guess.
    """

    drop: float
    bound: float
    error: float = 0
    agreement: float | None = 100
    margin: float = MARGIN
    share: float = 1
    doubt: float = 0

    def moved(self, points: float) -> Self:
        return replace(self, drop=self.drop + points, bound=self.bound + points)


@dataclass(frozen=True)
class Anchor:
    """A student's answers, and what it loses by labels or by independent `judges`."""

    answers: Tensor
    loss: Estimate
    judges: Sequence[str] = ()


@dataclass
class Estimator:
    """`reference` has the original's logits for all images, of which the first `judging` judge."""

    card: Card
    reference: Tensor
    truth: Tensor | None
    judging: int
    constraints: Constraints
    metric: Metric = TOP_1
    anchor: Anchor | None = None

    def __post_init__(self) -> None:
        self.errors, task = 0.0, self.card.task
        if self.truth is not None:
            logits = self.reference.numpy()
            self.errors = 100 - self.metric.points(
                task.outcomes(logits, self.truth.numpy(), logits)
            )
        usual, given = min(max(self.errors, MIN_DROP), MAX_DROP), self.constraints.max_drop
        self.allowed = usual if given is None else given

    def __call__(
        self, answers: Tensor, rows: Sequence[int], against: Tensor | None = None
    ) -> Estimate:
        """`answers` are for those `rows` of the images, as are any to compare them `against`."""
        rows, task = list(rows), self.card.task
        truth = None if self.truth is None else self.truth[rows]
        reference = self.reference[rows] if against is None else against
        margin = MARGIN if truth is None else LABELLED_MARGIN
        drop, error = loss_and_error(self.metric, task, reference, answers, truth)
        found = Estimate(drop, drop + margin * error, error, margin=margin)
        if self.anchor and against is None:
            drop, error = loss_and_error(self.metric, task, self.anchor.answers[rows], answers)
            # A gain is never spent, as it may only be that the student was trained on these images.
            own, bound = max(self.anchor.loss.drop, 0), max(self.anchor.loss.bound, 0)
            if bound + drop + MARGIN * error < found.bound:
                found = Estimate(own + drop, bound + drop + MARGIN * error, error)
        for lost, limit in [] if truth is None else self._other_losses(answers, reference, truth):
            drop, error = _mean_and_error(lost.numpy())
            if (bound := self.allowed + drop + margin * error - limit) > found.bound:
                found = replace(found, bound=bound, error=error)
        agreement = task.percent_agreeing(answers, reference)
        return replace(found, agreement=agreement, share=min(len(rows) / self.judging, 1))

    def _other_losses(
        self, ours: Tensor, theirs: Tensor, truth: Tensor
    ) -> list[tuple[Tensor, float]]:
        """Each image's loss under each further constraint, with its limit."""
        found, limits, card = list[tuple[Tensor, float]](), self.constraints, self.card
        if (most := limits.max_class_drop) is not None and truth.ndim == 1:
            lost = card.task.soft_errors(ours, truth) - card.task.soft_errors(theirs, truth)
            found += [(lost[truth == index], most) for index in truth.unique()]
        elif most is not None:
            lost = (SOFT_ERROR_SLOPE * theirs).sigmoid() - (SOFT_ERROR_SLOPE * ours).sigmoid()
            found += [(x[own], most) for x, own in zip(lost.T, truth.T, strict=True) if own.any()]
        if limits.ok_class is not None:
            ok = ok_index(limits.ok_class, card.labels, card.synsets)
            if (truth == ok).any() and (truth != ok).any():
                after, before = (self._rejects(each, truth, ok) for each in (ours, theirs))
                found.append((after - before, self.allowed))
        return found

    def _rejects(self, logits: Tensor, truth: Tensor, ok: int) -> Tensor:
        """Which good parts are rejected, at the threshold that these answers would be given."""
        odds, is_good = log_odds(logits.numpy(), ok), (truth == ok).numpy()
        may_pass = (self.card.task.decode(logits) == ok).numpy()
        passed = may_pass & (odds > pick_threshold(odds, may_pass, is_good, self.constraints))
        return torch.from_numpy((~passed[is_good]).astype(np.float32))


def loss_and_error(
    metric: Metric, task: Task, theirs: Tensor, ours: Tensor, truth: Tensor | None = None
) -> tuple[float, float]:
    """In points. Without `truth`, their probabilities stand in for it."""
    # No labels can be drawn for an embedding, so its neighbours then stand in for any metric.
    has_no_labels = truth is None and metric.needs_labels and task.labelling.is_optional
    if not (metric.counts_right or has_no_labels):
        return drop_and_error(metric, task, theirs, ours, truth)
    if metric is AGREEMENT:
        lost = 1 - task.agreement(ours, theirs).numpy()
    elif truth is None:
        lost = task.expected_losses(theirs.numpy(), ours.numpy())
    else:
        lost = (task.soft_errors(ours, truth) - task.soft_errors(theirs, truth)).numpy()
    drop, error = _mean_and_error(lost)
    return drop, float(np.hypot(error, 100 * UNSEEN_LOSS / len(lost)))


def _mean_and_error(lost: np.ndarray) -> tuple[float, float]:
    return 100 * float(lost.mean()), 100 * float(lost.std()) / len(lost) ** 0.5


def drop_and_error(
    metric: Metric,
    task: Task,
    reference: Tensor,
    logits: Tensor,
    truth: Tensor | None = None,
    judge: Tensor | None = None,
) -> tuple[float, float]:
    """In points. The standard error is that of a delete-a-group jackknife (Kott, 2001).

    Without `truth`, labels are drawn from the probabilities of the `judge`, or else the
    `reference`.
    """
    random, count = np.random.default_rng(0), len(logits)
    before, after, judged = (
        x.numpy() for x in (reference, logits, reference if judge is None else judge)
    )
    places, groups = np.arange(count), min(GROUPS, count)
    own = random.permutation(count) % groups
    subsets = [places, *(places[own != at] for at in range(groups) if groups > 1)]
    drops = []
    for _ in range(DRAWS_WITHOUT if truth is None else DRAWS_WITH_LABELS):
        noise = task.noise(before, random)
        labels = task.draw_truth(judged + noise, random) if truth is None else truth.numpy()
        theirs, ours = (task.outcomes(each + noise, labels, before) for each in (before, after))
        drops.append([metric.points(theirs[rows]) - metric.points(ours[rows]) for rows in subsets])
        if not noise.any():
            break
    drop, *without_each = np.nan_to_num(drops).mean(0)
    error = np.sqrt((groups - 1) * np.var(without_each or [0]))
    unseen = 100 * UNSEEN_LOSS * metric.unseen / metric.effective_images(ours)
    return float(drop), float(np.hypot(error, unseen))


def anchor_at(
    original: Model,
    student: Model,
    problem: Problem,
    unlearned: Sequence[ImageFile],
    images: Sequence[ImageFile],
) -> Anchor | None:
    """Its loss is told from images that it has not learned, and its answers are for `images`."""
    metric, task, name = problem.metric, original.card.task, student.card.source.name
    if student.card.history.fitted_among(images):
        return None
    has_labels = set(images) <= set(problem.labelled)
    panel = [] if has_labels else load_judges(original, student)
    if not (has_labels or panel):
        log.warning(
            f"There are neither labels nor independent models to check the student {name}, so "
            "every answer that it changes counts against it. Give --data a train/ folder."
        )
        return None
    ours, theirs = (answers_of(each, unlearned).logits for each in (student, original))
    if has_labels:
        truth = torch.tensor(original.card.truth(unlearned))
        drop, error = loss_and_error(metric, task, theirs, ours, truth)
    else:
        # Where the two give one answer, no judge could change a count of right ones.
        is_asked = (task.agreement(ours, theirs) < 1) | (not metric.counts_right)
        verdicts = [theirs.clone() for _ in panel]
        for judge, verdict in zip(panel, verdicts, strict=True) if is_asked.any() else ():
            verdict[is_asked] = answers_of(judge, [*compress(unlearned, is_asked)]).logits
        drop, error = loss_by_judges(metric, task, verdicts, theirs, ours)
    loss, judges = Estimate(drop, drop + MARGIN * error), [x.card.source.name for x in panel]
    by = " and ".join(judges) or "the labels"
    log.info("By %s, %s loses %.2f points (at most %.2f).", by, name, loss.drop, loss.bound)
    return Anchor(answers_of(student, images).logits, loss, judges)


def load_judges(original: Model, student: Model) -> list[Model]:
    """None, unless enough can be had that know the classes."""
    parties, judges = {original.card.source.sha256, student.card.source.sha256}, []
    for name in JUDGES if original.card.synsets else ():
        with suppress(WeightsUnavailableError):
            card = (judge := load_model(name)).card
            if not card.has_classes_of(original.card):
                break
            card.take_region(original.card)
            judges += [] if card.source.sha256 in parties else [judge]
        if len(judges) == JUDGE_COUNT:
            return judges
    return []


def loss_by_judges(
    metric: Metric, task: Task, judges: Sequence[Tensor], original: Tensor, student: Tensor
) -> tuple[float, float]:
    """All are logits. The mean of the judges' probabilities stands in for the labels.

    A judge must know the classes from labels of its own, or it would vouch for the same mistakes.
    """
    if metric.counts_right:
        chance = Classes().chance_right
        lost = torch.stack([chance(each, original) - chance(each, student) for each in judges])
        return _mean_and_error(lost.mean(0).numpy())
    mean = torch.stack([judge.log_softmax(1) for judge in judges]).logsumexp(0)
    return drop_and_error(metric, task, original, student, judge=mean)
