"""How much accuracy a candidate will lose on new images, told from images that never score.

With labels, each candidate gets a head of its own, and is judged by held-out answers.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vitedge.data.folders import ImageFile, batches
from vitedge.data.labels import ok_index
from vitedge.data.roles import balanced_draw, draw
from vitedge.deploy.artifact import Artifact
from vitedge.deploy.harness import Harness
from vitedge.models.card import Card
from vitedge.models.model import Model
from vitedge.models.vit import Block, ViT
from vitedge.models.wrapped import Wrapped
from vitedge.passes.base import Pass
from vitedge.passes.teach import FitHead
from vitedge.pipeline.last_step import pick_threshold
from vitedge.runtime.decoding import log_odds
from vitedge.support.constraints import Constraints
from vitedge.support.messages import track
from vitedge.tasks.metrics import TOP_1, Metric
from vitedge.tasks.task import SOFT_ERROR_SLOPE, Task
from vitedge.training.distributed import best_device, has_fast_bf16
from vitedge.training.features import head_inputs, images_at_once, logits_of
from vitedge.training.problem import Problem
from vitedge.training.supervised import last_class_weights, solve_head, with_pseudo_labelled

# The margin, in standard errors. The true loss is below the bound nine times in ten.
MARGIN = 1.28
# The points that a model may yet gain, from more images or from a size that suits it better.
POSSIBLE_GAIN = 1.0
DRAWS_WITH_LABELS, DRAWS_WITHOUT = 4, 24
GROUPS = 10
# So that a few images on which nothing changed do not pass for proof.
UNSEEN_LOSS = 0.5
_Flow = tuple[Tensor, Tensor | None]
# With no budget, the errors may about double, within these points.
MIN_DROP, MAX_DROP = 0.5, 1.0
SCREENING_IMAGES, SCREENING_IMAGES_PER_CLASS = 400, 10


@dataclass(frozen=True)
class Estimate:
    """In the metric's points. `bound` is `drop` with the margin, which a budget must hold."""

    drop: float
    bound: float
    agreement: float


class AccuracyEstimator(ABC):
    """Answers are logits for its `images`. A candidate is `allowed` to lose so many points.

    `last_steps` end the recipe of any candidate. `key` is whatever else decides an estimate.
    """

    images: Sequence[ImageFile]
    allowed: float
    key: object = None
    last_steps: Sequence[Pass] = ()

    @abstractmethod
    def answers(self, model: Model) -> Tensor: ...

    @abstractmethod
    def file_answers(self, model: Model, artifact: Artifact) -> Tensor:
        """Those of the model as it was exported."""

    @abstractmethod
    def estimate(self, answers: Tensor) -> Estimate: ...

    @abstractmethod
    def excess(self, logits: Tensor, margins: float = 1) -> float:
        """Points past the tightest constraint, with so many times the margin added to each loss."""

    @property
    @abstractmethod
    def screening(self) -> "AccuracyEstimator":
        """The same on few images, or itself if it has few."""

    def of_trial(self, model: Model) -> Estimate:
        return self.estimate(self.answers(model))

    def spends_gain(self, cascade: Tensor, last_stage: Tensor) -> bool:
        """Whether a cascade is within the budget only as its last stage beats the original.

        That stage was chosen for how well it did on these images, so its gain may not last.
        """
        return False

    def is_hopeless(self, answers: Tensor) -> bool:
        return self.excess(answers, margins=-1) > POSSIBLE_GAIN


def file_logits(artifact: Artifact, images: Sequence[ImageFile], harness: Harness) -> Tensor:
    harness.prepare("the candidate", artifact)
    rows = harness.logits("the candidate", artifact, images)
    return torch.from_numpy(np.stack(list(track(rows, "Judging the file", len(images)))))


def upper_bound(losses: np.ndarray, margin: float = MARGIN) -> float:
    """Their mean, plus `margin` standard errors."""
    return float(losses.mean() + margin * losses.std() / len(losses) ** 0.5)


def drop_and_error(
    metric: Metric,
    output: Task,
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
        noise = output.noise(before, random)
        labels = output.draw_truth(judged + noise, random) if truth is None else truth.numpy()
        theirs, ours = (output.outcomes(each + noise, labels, before) for each in (before, after))
        drops.append([metric.points(theirs[rows]) - metric.points(ours[rows]) for rows in subsets])
        if not noise.any():
            break
    drop, *without_each = np.nan_to_num(drops).mean(0)
    error = np.sqrt((groups - 1) * np.var(without_each or [0]))
    unseen = 100 * UNSEEN_LOSS / metric.effective_images(ours) if metric.needs_labels else 0
    return float(drop), float(np.hypot(error, unseen))


def trial_logits(models: Sequence[Model], images: Sequence[ImageFile], description: str) -> Tensor:
    """(models, images, classes). Each model starts where it parts from the first of its size."""
    if not isinstance(models[0].network, ViT):
        return torch.stack([logits_of(model, images) for model in models])
    found: dict[int, Tensor] = {}
    for preprocessing in dict.fromkeys(model.card.preprocessing for model in models):
        places = [at for at, each in enumerate(models) if each.card.preprocessing == preprocessing]
        with _running([models[at] for at in places]) as networks:
            size = 2 * images_at_once(preprocessing)
            loaded = map(torch.from_numpy, batches(images, preprocessing, size, description))
            parts = [_logits(networks, pixels.to(best_device())) for pixels in loaded]
        found |= zip(places, torch.cat(parts, dim=1), strict=True)
    return torch.stack([found[at] for at in range(len(models))])


def steady_divergences(output: Task, original: Tensor, logits: Tensor) -> Tensor:
    """(models, images), on the scale of the KL divergence, but with far less noise.

    One image near a decision boundary can be most of a divergence, so each is blended with the
    squared error of the logits, which no image dominates.
    """
    exact = torch.stack([output.divergence(original, each) for each in logits]).clamp(min=0)
    blended = (exact * output.squared_errors(original, logits)).sqrt()
    ratios = exact.sum(1) / blended.sum(1)
    return blended * ratios.nanmedian().nan_to_num(1, 1)


@contextmanager
def _running(models: Sequence[Model]) -> Iterator[list[ViT]]:
    device = best_device()
    networks = [model.vit.to(device) for model in models]
    try:
        with torch.no_grad(), torch.autocast(device.type, torch.bfloat16, has_fast_bf16()):
            yield networks
    finally:
        for network in networks:
            network.cpu()


def _logits(networks: Sequence[ViT], pixels: Tensor) -> Tensor:
    start: _Flow = networks[0].embedded(pixels), None
    shared: dict[tuple[Block, ...], _Flow] = {}
    found = []
    for network in networks:
        flow, blocks = start, tuple(network.blocks)
        for depth, block in enumerate(blocks[:-1], start=1):
            flow = shared.get(blocks[:depth]) or block(*flow)
            if network is networks[0]:
                shared[blocks[:depth]] = flow
        tokens, sizes = blocks[-1](*flow, network.last_tokens)
        with torch.autocast(pixels.device.type, enabled=False):
            found.append(network.logits(network.read_out(network.features_of(tokens, sizes))))
    return torch.stack(found).cpu()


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
