"""How much accuracy a candidate will lose on new images, told from images that never score."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
from torch import Tensor

from vitedge.data.folders import ImageFile
from vitedge.export.artifact import Artifact
from vitedge.measure.scoring import answers_of
from vitedge.models.model import Model
from vitedge.passes import Pass
from vitedge.passes.fit_head import FitHead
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
        return regret(self._chances, logits.argmax(1).numpy())

    def of_bundle(self, model: Model, artifact: Artifact) -> Estimate:
        self.bench.prepare("the candidate", artifact)
        answers = answers_of("the candidate", artifact, self.images, self.bench)
        return regret(self._chances, answers.best[:, 0])

    @cached_property
    def _chances(self) -> np.ndarray:
        [logits] = trial_logits([self.original], self.images, "Reading the original's answers")
        return np.asarray(logits.softmax(1))


def regret(chances: np.ndarray, answers: np.ndarray) -> Estimate:
    """Giving a class of chance 0.3 in place of one of chance 0.4 loses 0.1 of a right answer."""
    count = len(answers)
    plausible = np.sort(chances, axis=1)[:, -PLAUSIBLE_CLASSES:].sum(1)
    lost = (chances.max(1) - chances[np.arange(count), answers]) / plausible
    padded = np.append(lost, UNSEEN_LOSS)
    bound = padded.mean() + CAUTION * padded.std() / len(padded) ** 0.5
    agreement = np.mean(chances.argmax(1) == answers)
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
