"""How much accuracy a candidate will lose on new images, told from images that never score."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vitedge.data.folders import ImageFile
from vitedge.export.artifact import Artifact
from vitedge.models.model import Model
from vitedge.passes import Pass
from vitedge.support.progress import track
from vitedge.targets.harness import Harness

# The margin, in standard errors. The true loss is below the bound nine times in ten.
MARGIN = 1.28
# The points that a model may yet gain, from more images or from a size that suits it better.
POSSIBLE_GAIN = 1.0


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
    return torch.tensor(list(track(rows, "Judging the file", len(images))))


def upper_bound(losses: np.ndarray, margin: float = MARGIN) -> float:
    """Their mean, plus `margin` standard errors."""
    return float(losses.mean() + margin * losses.std() / len(losses) ** 0.5)
