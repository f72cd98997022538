"""How much accuracy a candidate will lose on new images, told from images that never score."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from vitedge.data.folders import ImageFile
from vitedge.export.artifact import Artifact
from vitedge.models.model import Model
from vitedge.outputs.kind import OutputKind
from vitedge.passes import Pass
from vitedge.recipe_search.accuracy.trials import trial_logits
from vitedge.support.progress import track
from vitedge.targets.harness import Harness

# The margin, in standard errors. The true loss is below the bound nine times in ten.
MARGIN = 1.28
# So that a few images on which nothing changed do not pass for proof.
UNSEEN_LOSS = 0.5


@dataclass(frozen=True)
class Estimate:
    """In top-1 points. `bound` is `drop` with the margin, and is what a budget is held against."""

    drop: float
    bound: float
    agreement: float


class AccuracyEstimator(ABC):
    """Answers are logits for its `images`. `last_steps` end the recipe of any candidate."""

    images: Sequence[ImageFile]
    last_steps: Sequence[Pass] = ()

    @abstractmethod
    def answers(self, model: Model) -> Tensor: ...

    @abstractmethod
    def file_answers(self, model: Model, artifact: Artifact) -> Tensor:
        """Those of the model as it was exported."""

    @abstractmethod
    def estimate(self, answers: Tensor) -> Estimate: ...

    def of_trial(self, model: Model) -> Estimate:
        return self.estimate(self.answers(model))


class TeacherEstimator(AccuracyEstimator):
    """With no labels: the original's own probabilities say what each changed answer costs."""

    def __init__(self, original: Model, images: Sequence[ImageFile], harness: Harness) -> None:
        self.images, self._original, self._harness = images, original, harness

    def answers(self, model: Model) -> Tensor:
        return trial_logits([model], self.images, "Judging a candidate")[0]

    def file_answers(self, model: Model, artifact: Artifact) -> Tensor:
        return file_logits(artifact, self.images, self._harness)

    def estimate(self, answers: Tensor) -> Estimate:
        return estimate_by_teacher(self._original.card.output, self.reference, answers)

    @cached_property
    def reference(self) -> Tensor:
        return trial_logits([self._original], self.images, "Reading the original's answers")[0]


def file_logits(artifact: Artifact, images: Sequence[ImageFile], harness: Harness) -> Tensor:
    harness.prepare("the candidate", artifact)
    rows = harness.logits("the candidate", artifact, images)
    return torch.tensor(list(track(rows, "Judging the file", len(images))))


def estimate_by_teacher(output: OutputKind, teacher: Tensor, logits: Tensor) -> Estimate:
    lost = output.expected_losses(teacher.numpy(), logits.numpy())
    bound = upper_bound(np.append(lost, UNSEEN_LOSS))
    agreement = output.percent_right(logits, output.decode(teacher))
    return Estimate(100 * float(lost.mean()), 100 * bound, agreement)


def upper_bound(losses: np.ndarray, margin: float = MARGIN) -> float:
    """Their mean, plus `margin` standard errors."""
    return float(losses.mean() + margin * losses.std() / len(losses) ** 0.5)
