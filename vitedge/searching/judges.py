"""How much accuracy a candidate will lose on new images, told from images that never score."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
from scipy.special import softmax
from torch import Tensor

from vitedge.data.folders import ImageFile
from vitedge.export.artifact import Artifact
from vitedge.models.model import Model
from vitedge.passes import Pass
from vitedge.passes.fit_head import FitHead
from vitedge.progress import track
from vitedge.searching.trials import trial_logits
from vitedge.targets.bench import Bench
from vitedge.training.features import head_inputs
from vitedge.training.judging import Judge
from vitedge.training.ridge import solve

# The margin, in standard errors. The true loss is below the bound nine times in ten.
CAUTION = 1.28
# So that a few images on which nothing changed do not pass for proof.
UNSEEN_LOSS = 0.5
# Label smoothing leaves chance on classes that are never right, which would hide part of a loss.
PLAUSIBLE_CLASSES = 20
# Few images sit on a knife's edge, so each stands for many whose logits differ by about this much.
JITTER, JITTERS = 0.5, 64


@dataclass(frozen=True)
class Estimate:
    """In top-1 points. `bound` is `drop` with the margin, and is what a budget is held against."""

    drop: float
    bound: float
    agreement: float


class Estimator(Protocol):
    """`last_steps` end the recipe of any candidate."""

    @property
    def images(self) -> Sequence[ImageFile]: ...
    @property
    def last_steps(self) -> list[Pass]: ...
    def of_trial(self, model: Model) -> Estimate: ...
    def of_bundle(self, model: Model, artifact: Artifact) -> Estimate: ...


@dataclass(frozen=True)
class ByAnswers:
    """With no labels: the original's own probabilities say what each changed answer costs."""

    original: Model
    images: Sequence[ImageFile]
    bench: Bench

    @property
    def last_steps(self) -> list[Pass]:
        return []

    def of_trial(self, model: Model) -> Estimate:
        [logits] = trial_logits([model], self.images, "Judging a candidate")
        return regret(self._logits, logits.numpy())

    def of_bundle(self, model: Model, artifact: Artifact) -> Estimate:
        self.bench.prepare("the candidate", artifact)
        rows = self.bench.logits("the candidate", artifact, self.images)
        logits = np.array(list(track(rows, "Judging the file", len(self.images))))
        return regret(self._logits, logits)

    @cached_property
    def _logits(self) -> np.ndarray:
        [logits] = trial_logits([self.original], self.images, "Reading the original's answers")
        return np.asarray(logits)


def regret(original: np.ndarray, logits: np.ndarray) -> Estimate:
    """Giving a class of chance 0.3 in place of one of chance 0.4 loses 0.1 of a right answer."""
    rows, answers = np.arange(len(logits)), logits.argmax(1)
    agreement = np.mean(original.argmax(1) == answers)
    ranks = original.copy()
    ranks[rows, answers] = np.inf
    classes = np.argsort(-ranks, axis=1)[:, :PLAUSIBLE_CLASSES]
    before, after = (np.take_along_axis(side, classes, 1) for side in (original, logits))
    jitters = JITTER * np.random.default_rng(0).standard_normal((JITTERS, *before.shape))
    chances, said = softmax(before + jitters, axis=2), (after + jitters).argmax(2, keepdims=True)
    lost = (chances.max(2) - np.take_along_axis(chances, said, 2)[..., 0]).mean(0)
    padded = np.append(lost, UNSEEN_LOSS)
    bound = padded.mean() + CAUTION * padded.std() / len(padded) ** 0.5
    return Estimate(*(100 * float(each) for each in (lost.mean(), bound, agreement)))


@dataclass(frozen=True)
class ByLabels:
    """Each candidate gets a head of its own, and answers for images that the head did not see."""

    judge: Judge

    @property
    def images(self) -> Sequence[ImageFile]:
        return self.judge.images

    @property
    def last_steps(self) -> list[Pass]:
        return [FitHead()]

    def of_trial(self, model: Model) -> Estimate:
        return self._of(solve(head_inputs(model, self.images), self.judge.examples).held_out)

    def of_bundle(self, model: Model, artifact: Artifact) -> Estimate:
        return self.of_trial(model)

    def _of(self, held_out: Tensor) -> Estimate:
        judge = self.judge
        drop = judge.reference_top1 - judge.top1(held_out)
        bound = judge.allowed + judge.excess(held_out, CAUTION)
        return Estimate(drop, bound, judge.agreement(held_out))
