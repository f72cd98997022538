"""The interface of a task, which owns all that differs between kinds of output."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Protocol

import numpy as np
from pydantic import BeforeValidator, Field
from scipy.optimize import minimize_scalar

from vitedge.data.folders import ImageFile
from vitedge.data.layouts import Labelling
from vitedge.runtime.decoding import DEFAULT_THRESHOLD, Gate, sigmoid
from vitedge.runtime.inputs.preprocessing import Preprocessing
from vitedge.runtime.manifest import OUTPUT_NAME
from vitedge.runtime.maps import Map
from vitedge.support import defaults
from vitedge.support.messages import InputError
from vitedge.tasks.figures import UNLABELLED, Metrics, Outcomes, Tallies
from vitedge.tasks.metrics import Metric

if TYPE_CHECKING:
    from torch import Generator, Tensor

# A model is surest of images like its training set; softening lets the runners-up count too.
TEMPERATURE = 2.0
CLASSES, BINARY, MULTI_LABEL, EMBEDDING = "classes", "binary", "multi-label", "embedding"
ANOMALY, SEGMENTATION = "anomaly", "segmentation"
LOGIT_NOISE = 0.5
SOFT_ERROR_SLOPE = 2.0
# What only some tasks can do. `other classes` is being matched by name with a model that has those.
Feature = Literal[
    "gate", "confidence", "class weights", "clips", "deepstream", "other classes", "thresholds"
]
Size = tuple[float, float]
ClassName = Annotated[str, BeforeValidator(str)]
ClassWeights = Literal["balanced", "none"] | dict[ClassName, Annotated[float, Field(gt=0)]]


class Headed(Protocol):
    """What a task may ask of a network."""

    def reset_classifier(self, classes: int) -> None: ...

    def keep_patches(self) -> None: ...

    def read_pixels(self, classes: int) -> None: ...


class Task(ABC):
    """`logits` are a model's outputs, of whatever kind. They and `truth` have a row for each image.

    `metrics` are those that suit it, the default first. `output` names its graph's output, which
    `other_outputs` may follow, and `decoder` the class in `runtime/decoding.py` that reads them on
    a device. A model card calls the model by its `title`, and shows the `answer` field of a
    prediction. Unless it `learns`, a pretrained network serves with no head and no training. One
    that `is_dense` reads every patch, and gives a map. Unless others are given, it is taught with
    the settings in `training`, and compared with the `baselines`.
    """

    name: ClassVar[str]
    metrics: ClassVar[tuple[Metric, ...]]
    decoder: ClassVar[str]
    output: ClassVar[str] = OUTPUT_NAME
    other_outputs: ClassVar[tuple[str, ...]] = ()
    title: ClassVar[str] = "classifier"
    answer: ClassVar[str] = "label"
    labelling: ClassVar[Labelling] = Labelling(several=False)
    supports: ClassVar[frozenset[Feature]] = frozenset()
    learns: ClassVar[bool] = True
    is_dense: ClassVar[bool] = False
    training: ClassVar[dict[str, Any]] = {}
    baselines: ClassVar[tuple[str, ...]] = defaults.BASELINES

    def __init__(self, thresholds: Sequence[float] | None = None) -> None:
        """`thresholds` are those of a bundle, if it has any."""
        self._thresholds = np.array(thresholds or [DEFAULT_THRESHOLD])

    # Targets

    @abstractmethod
    def truth(
        self, images: Sequence[ImageFile], labels: Sequence[str], synsets: Sequence[str] | None
    ) -> list[Any]:
        """The right answer for each image. Labels that the model lacks are refused."""

    def targets(
        self, images: Sequence[ImageFile], labels: Sequence[str], synsets: Sequence[str] | None
    ) -> dict[ImageFile, Any]:
        """Those of the images whose labels say what the model should give."""
        return dict(zip(images, self.truth(images, labels, synsets), strict=True))

    def labels_for(self, images: Sequence[ImageFile], labels: list[str]) -> list[str]:
        """What `truth` counts in."""
        return labels

    def ticks(self, truth: np.ndarray, labels: int) -> np.ndarray:
        """(images, labels): which of a model's labels each image shows."""
        return np.ones((len(truth), labels), bool)

    def describe(self, answer: Any, labels: Sequence[str]) -> str:
        """A row of `truth`, or of `predicted`, in words."""
        return labels[int(answer)]

    # The input

    def input_for(self, images: Sequence[ImageFile], framing: Preprocessing) -> Size | None:
        """For a model that is new to the task, if the size that it has will not do."""
        return None

    def input_beside(self, original: Preprocessing) -> Size | None:
        """The same for a student or a baseline."""
        return None

    # The head

    def head_labels(self, names: list[str]) -> list[str]:
        """Those of a head for images that are labelled with these `names`."""
        return names

    def head_width(self, labels: Sequence[str]) -> int:
        return len(labels)

    def give_head(self, network: Headed, width: int) -> None:
        """A blank one."""
        network.reset_classifier(width)

    def check_can_become(self, other: str, model: str) -> None:
        if self.is_dense and other != self.name:
            raise InputError(
                f"This bundle of {model} has the output '{self.name}', and has lost the layers "
                "that any other needs. Start from the original."
            )

    def in_words(self, named: Sequence[str], labels: int, what: str = "classes") -> str:
        """What follows the output's name on a model card. Only the first labels are `named`."""
        return f" for {labels} {what}: {', '.join(named)}{' and more' * (labels > len(named))}"

    def reading(self, width: int, model: str) -> Task:
        """The task for outputs that a model has already, if they are to be read as this one's."""
        if not width:
            raise no_classifier(model)
        return self

    def head_without_targets(self, features: Tensor, truth: Tensor) -> tuple[str, Tensor, Tensor]:
        """Where no label says what to give: the name of a method, and its weight and bias."""
        raise InputError(f"A head for the output '{self.name}' needs labels. Give some.")

    def class_weights(self, wanted: ClassWeights, truth: Tensor, labels: Sequence[str]) -> Tensor:
        return truth.new_ones(len(labels)).float()

    def image_weights(self, truth: Tensor, by_class: Tensor) -> Tensor:
        return by_class.new_ones(len(truth))

    def can_hold_out(self, truth: Tensor, sets_of_each_label: Tensor, sets: int) -> Tensor:
        """The images that a head can be fitted without, of so many inseparable `sets`."""
        return truth.new_full((len(truth),), sets > 1).bool()

    def midpoints(self, answers: Tensor, truth: Tensor) -> Tensor:
        """Where each output of a least-squares fit turns from no to yes."""
        return answers.new_zeros(answers.shape[1])

    # Answers and losses

    def chances(self, outputs: np.ndarray, are_chances: bool = False) -> np.ndarray:
        """As a bundle gives them. A user's module may give those already."""
        return outputs if are_chances else sigmoid(outputs)

    def decode(self, logits: Tensor) -> Tensor:
        """The answers, in the form that `truth` has. This and the next three need a head."""
        raise self.no_head()

    def loss(self, logits: Tensor, truth: Tensor, smoothing: float = 0) -> Tensor:
        raise self.no_head()

    def soft_errors(self, logits: Tensor, truth: Tensor) -> Tensor:
        """From 0 to 1. A near miss counts in part, which makes a difference steadier."""
        raise self.no_head()

    def regression_targets(self, truth: Tensor, outputs: int) -> Tensor:
        """What a linear probe is fitted to by least squares."""
        raise self.no_head()

    def require_learning(self, what: str) -> None:
        if not self.learns:
            raise self.no_head(what)

    def no_head(self, what: str = "That") -> InputError:
        return InputError(
            f"{what} is for a model that learns from labels, and one whose output is "
            f"'{self.name}' only remembers good parts. Leave it out."
        )

    def fit_temperature(
        self,
        logits: Tensor,
        truth: Tensor,
        weights: Tensor | None = None,
        smoothing: float | None = None,
    ) -> tuple[float, float]:
        """Temperature scaling (Guo et al., 2017): the divisor with the least loss, and that loss.

        By default one image is taken to be wrong, or a faultless set would ask for certainty.
        """
        smoothing = 1 / (len(truth) + 2) if smoothing is None else smoothing
        logits = logits.double()

        def mean_loss(log_temperature: float) -> float:
            each = self.loss(logits / math.exp(log_temperature), truth, smoothing)
            return float(each.mean() if weights is None else (each * weights).sum() / weights.sum())

        best = minimize_scalar(mean_loss, bounds=(-7.0, 7.0), options={"xatol": 1e-4})
        return math.exp(best.x), float(best.fun)

    def is_right(self, logits: Tensor, truth: Tensor) -> Tensor:
        return (self.decode(logits) == truth).reshape(len(truth), -1).all(1)

    def percent_right(self, logits: Tensor, truth: Tensor) -> float:
        return 100 * float(self.is_right(logits, truth).float().mean())

    # Against a teacher

    @abstractmethod
    def divergence(
        self, teacher: Tensor, logits: Tensor, temperature: float = TEMPERATURE
    ) -> Tensor:
        """How far the answers are from those of the `teacher` logits."""

    def agreement(self, logits: Tensor, teacher: Tensor) -> Tensor:
        """With the teacher's answer, from 0 to 1."""
        return self.is_right(logits, self.decode(teacher)).float()

    def percent_agreeing(self, answers: Tensor, teacher: Tensor) -> float | None:
        """Of those that an exported file gives."""
        return 100 * float(self.agreement(answers, teacher).mean())

    @abstractmethod
    def fisher_direction(self, logits: Tensor, generator: Generator) -> Tensor:
        """A random vector whose covariance is the Hessian of the divergence at these logits."""

    def expected_losses(self, teacher: np.ndarray, logits: np.ndarray) -> np.ndarray:
        """The share of a right answer that is lost, if the teacher's probabilities are true."""
        raise self.no_head()

    def draw_truth(self, judge: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """Labels at random, as likely as the `judge` logits make them."""
        return np.full(len(judge), UNLABELLED)

    def noise(self, logits: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """Few images are near a boundary, so an estimate counts each many times with this."""
        return LOGIT_NOISE * random.standard_normal(logits.shape, np.float32)

    def squared_errors(self, teacher: Tensor, logits: Tensor) -> Tensor:
        """Unlike the divergence, it is no larger for an image near a decision boundary."""
        return (logits - teacher).square().mean(-1)

    # Scoring

    def check_takes_own_metric(self) -> None:
        """That is a function of the user's."""
        return

    def to_score(
        self, images: list[ImageFile], labels: Sequence[str], framing: Preprocessing
    ) -> list[ImageFile]:
        """These, and any others that it takes to measure it."""
        return images

    def tally(self, values: np.ndarray, image: ImageFile) -> dict[str, Any]:
        """All that scoring keeps of an image's output, as a few JSON values."""
        return {"values": values.tolist()}

    def tally_map(
        self, found: Map | None, image: ImageFile, labels: Sequence[str]
    ) -> dict[str, Any]:
        """The same of its map, if it gives one."""
        return {}

    def scored(self, tallies: Tallies, truth: np.ndarray, original: Tallies | None) -> Outcomes:
        theirs = original["values"].astype(np.float32) if original else None
        return self.outcomes(tallies["values"].astype(np.float32), truth, theirs)

    def sureness(self, tallies: Tallies, outcomes: Outcomes, image: int) -> float:
        return float(outcomes.scores[image].max())

    def weakness(self, name: str, measured: Metrics) -> str | None:
        """Why its score shows nothing, if it does."""
        return None

    def best_thresholds(self, tallies: Tallies, truth: np.ndarray) -> list[float] | None:
        """If it supports them."""
        return None

    @abstractmethod
    def outcomes(
        self, logits: np.ndarray, truth: np.ndarray, original: np.ndarray | None = None
    ) -> Outcomes:
        """`original` has the outputs that these are meant to match, if any."""

    @abstractmethod
    def figures(
        self,
        tallies: Tallies,
        outcomes: Outcomes,
        labels: Sequence[str],
        gate: Gate | None = None,
        reference: Outcomes | None = None,
    ) -> Metrics:
        """Those that only this kind has. Each class is compared with that of any `reference`."""


def random_signs(like: Tensor, generator: Generator) -> Tensor:
    return like.new_empty(like.shape).random_(2, generator=generator) * 2 - 1


def no_classifier(model: str) -> InputError:
    return InputError(
        f"{model} has no classifier. Give it one for your classes with "
        "`vitedge finetune MODEL --data DIR --out DIR`, then use that bundle."
    )
