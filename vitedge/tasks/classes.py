"""One class for each image: by a softmax or, of two classes, by one logit's sigmoid."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import softmax

from vitedge.data.folders import ImageFile
from vitedge.data.labels import class_indices, matching_outputs
from vitedge.runtime.decoding import Gate, class_logits, rank
from vitedge.runtime.manifest import binary_labels
from vitedge.support.messages import InputError, suggestion
from vitedge.tasks.figures import (
    Metrics,
    Outcomes,
    Tallies,
    calibration_error,
    class_figures,
    follow_threshold,
    gate_figures,
    top_k,
    unknown_among,
)
from vitedge.tasks.metrics import BALANCED, MACRO_F1, TOP_1
from vitedge.tasks.task import (
    BINARY,
    CLASSES,
    LOGIT_NOISE,
    SOFT_ERROR_SLOPE,
    TEMPERATURE,
    ClassWeights,
    Task,
    random_signs,
)

if TYPE_CHECKING:
    from torch import Generator, Tensor

# Label smoothing leaves probability on classes that are never right, which would hide some loss.
PLAUSIBLE_CLASSES = 20
NOISE_DRAWS = 64
ANSWERS_KEPT = 5
# Of a model with more classes, scoring keeps only the likeliest, and not every logit.
MAX_CLASSES_KEPT = 100


class Classes(Task):
    name, decoder = CLASSES, "one class"
    metrics = TOP_1, BALANCED, MACRO_F1
    supports = frozenset(
        ("gate", "confidence", "class weights", "clips", "deepstream", "other classes")
    )

    def truth(
        self, images: Sequence[ImageFile], labels: Sequence[str], synsets: Sequence[str] | None
    ) -> list[int]:
        return class_indices(images, labels, synsets)

    def ticks(self, truth: np.ndarray, labels: int) -> np.ndarray:
        return np.asarray(truth[:, None] == np.arange(labels))

    def reading(self, width: int, model: str) -> Task:
        return Binary() if width == 1 else super().reading(width, model)

    def class_weights(self, wanted: ClassWeights, truth: Tensor, labels: Sequence[str]) -> Tensor:
        """Scaled so that the images' weights average 1."""
        if wanted == "balanced":
            weights = 1 / truth.bincount(minlength=len(labels)).clamp(min=1)
        else:
            given = {} if wanted == "none" else wanted
            check_class_weights(given, labels)
            weights = truth.float().new_tensor([given.get(label, 1.0) for label in labels])
        return weights / weights[truth].mean()

    def image_weights(self, truth: Tensor, by_class: Tensor) -> Tensor:
        return by_class[truth]

    def can_hold_out(self, truth: Tensor, sets_of_each_label: Tensor, sets: int) -> Tensor:
        return sets_of_each_label[truth] > 1

    def chances(self, outputs: np.ndarray, are_chances: bool = False) -> np.ndarray:
        shares = outputs / outputs.sum(1, keepdims=True) if are_chances else softmax(outputs, 1)
        return np.asarray(shares)

    def decode(self, logits: Tensor) -> Tensor:
        return logits.argmax(1)

    def loss(self, logits: Tensor, truth: Tensor, smoothing: float = 0) -> Tensor:
        from torch.nn.functional import cross_entropy

        return cross_entropy(logits, truth, reduction="none", label_smoothing=smoothing)

    def soft_errors(self, logits: Tensor, truth: Tensor) -> Tensor:
        best_wrong = logits.scatter(1, truth[:, None], -np.inf).amax(1)
        return (SOFT_ERROR_SLOPE * (best_wrong - logits.gather(1, truth[:, None])[:, 0])).sigmoid()

    def regression_targets(self, truth: Tensor, outputs: int) -> Tensor:
        """One-hot, and centred so that half precision wastes no bits on a shared offset."""
        return truth.new_zeros(len(truth), outputs).scatter(1, truth[:, None], 1) - 1 / outputs

    def divergence(
        self, teacher: Tensor, logits: Tensor, temperature: float = TEMPERATURE
    ) -> Tensor:
        """The KL divergence between the softened probabilities."""
        expected, found = ((side / temperature).log_softmax(1) for side in (teacher, logits))
        return (expected.exp() * (expected - found)).sum(1)

    def fisher_direction(self, logits: Tensor, generator: Generator) -> Tensor:
        """Its covariance is diag(p) - p p^T."""
        probs = logits.softmax(1)
        signed = probs.sqrt() * random_signs(logits, generator)
        return signed - probs * signed.sum(1, keepdim=True)

    def expected_losses(self, teacher: np.ndarray, logits: np.ndarray) -> np.ndarray:
        """Giving a class of probability 0.3 in place of one of 0.4 loses 0.1."""
        ranks = teacher.copy()
        ranks[np.arange(len(logits)), logits.argmax(1)] = np.inf
        classes = np.argsort(-ranks, axis=1)[:, :PLAUSIBLE_CLASSES]
        before, after = (np.take_along_axis(side, classes, 1) for side in (teacher, logits))
        noise = LOGIT_NOISE * np.random.default_rng(0).standard_normal((NOISE_DRAWS, *before.shape))
        probs, given = softmax(before + noise, axis=2), (after + noise).argmax(2, keepdims=True)
        return np.asarray((probs.max(2) - np.take_along_axis(probs, given, 2)[..., 0]).mean(0))

    def chance_right(self, judge: Tensor, logits: Tensor) -> Tensor:
        """Of each answer, if the probabilities of the `judge` logits are true."""
        plausible = judge.topk(min(PLAUSIBLE_CLASSES, judge.shape[1]))
        is_given = plausible.indices == self.decode(logits)[:, None]
        return (plausible.values.softmax(1) * is_given).sum(1)

    def draw_truth(self, judge: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """By the Gumbel-max trick."""
        judge = class_logits(judge)
        count = min(PLAUSIBLE_CLASSES, judge.shape[1])
        classes = np.argpartition(-judge, count - 1, axis=1)[:, :count]
        drawn = np.take_along_axis(judge, classes, 1) + random.gumbel(size=classes.shape)
        return np.asarray(classes[np.arange(len(judge)), drawn.argmax(1)])

    def squared_errors(self, teacher: Tensor, logits: Tensor) -> Tensor:
        """A shift of all logits changes nothing."""
        return (logits - teacher).var(-1, correction=0)

    def outcomes(
        self, logits: np.ndarray, truth: np.ndarray, original: np.ndarray | None = None
    ) -> Outcomes:
        return Outcomes(truth, class_logits(logits).argmax(1), _probabilities(logits))

    def tally(self, values: np.ndarray, image: ImageFile) -> dict[str, Any]:
        best, score = rank(values, ANSWERS_KEPT)
        kept = values.tolist() if len(values) <= MAX_CLASSES_KEPT else []
        return {"best": best, "score": score, "values": kept}

    def sureness(self, tallies: Tallies, outcomes: Outcomes, image: int) -> float:
        return float(tallies["score"][image])

    def scored(self, tallies: Tallies, truth: np.ndarray, original: Tallies | None) -> Outcomes:
        return Outcomes(
            truth, tallies["best"][:, 0], _probabilities(tallies["values"].astype(np.float32))
        )

    def figures(
        self,
        tallies: Tallies,
        outcomes: Outcomes,
        labels: Sequence[str],
        gate: Gate | None = None,
        reference: Outcomes | None = None,
    ) -> Metrics:
        was_right = reference.right if reference else None
        truth, groups = outcomes.truth, outcomes.groups
        found = Metrics(
            **top_k(tallies["best"], truth, groups),
            images=len(outcomes),
            calibration_error=calibration_error(tallies, truth),
            classes=class_figures(outcomes.predicted, truth, labels, was_right, groups),
        )
        for own, index in zip(found.classes, np.unique(truth), strict=True):
            if gate:
                follow_threshold(own, tallies["passed"][truth == index], gate, labels)
            if (is_unknown := unknown_among(tallies)) is not None:
                own.unknown = int(is_unknown[truth == index].sum())
        found.gate = gate_figures(tallies, truth, gate, groups) if gate else None
        return found


def _probabilities(logits: np.ndarray) -> np.ndarray:
    """Of two classes only the second's, as scikit-learn takes them."""
    if not 0 < logits.shape[1] <= MAX_CLASSES_KEPT:
        return logits[:, :0]
    chances: np.ndarray = softmax(class_logits(logits).astype(np.float64), axis=1)
    return chances[:, 1] if chances.shape[1] == 2 else chances


class Binary(Classes):
    """The logit is the log-odds of the second of its two labels."""

    name = BINARY

    def truth(
        self, images: Sequence[ImageFile], labels: Sequence[str], synsets: Sequence[str] | None
    ) -> list[int]:
        """If the model names only what it detects, the images' one other class is the rest."""
        matches = matching_outputs({image.class_name for image in images}, labels, None)
        has_one_other = sorted(map(list, matches.values())) == [[], [1]]
        if list(labels) == binary_labels(labels[1]) and has_one_other:
            return [len(matches[image.class_name]) for image in images]
        return super().truth(images, labels, synsets)

    def head_labels(self, names: list[str]) -> list[str]:
        """It takes both of its classes, or only the one that it detects."""
        return binary_labels(names[0]) if len(names) == 1 else names

    def reading(self, width: int, model: str) -> Task:
        if width > 1:
            raise InputError(
                f"--output binary is for one logit, and {model} gives {width}. Leave it out."
            )
        return super().reading(width, model)

    def chances(self, outputs: np.ndarray, are_chances: bool = False) -> np.ndarray:
        return Task.chances(self, outputs, are_chances)

    def head_width(self, labels: Sequence[str]) -> int:
        if len(labels) != 2:
            raise InputError(
                f"A binary output tells two classes apart, and there are {len(labels)}. Give "
                "--output classes."
            )
        return 1

    def in_words(self, named: Sequence[str], labels: int, what: str = "") -> str:
        return f", one for each image, whose sigmoid is the chance of {named[1]} against {named[0]}"

    def decode(self, logits: Tensor) -> Tensor:
        return (logits[:, 0] > 0).long()

    def loss(self, logits: Tensor, truth: Tensor, smoothing: float = 0) -> Tensor:
        return super().loss(_both(logits), truth, smoothing)

    def soft_errors(self, logits: Tensor, truth: Tensor) -> Tensor:
        return super().soft_errors(_both(logits), truth)

    def regression_targets(self, truth: Tensor, outputs: int) -> Tensor:
        return 2.0 * truth[:, None] - 1

    def divergence(
        self, teacher: Tensor, logits: Tensor, temperature: float = TEMPERATURE
    ) -> Tensor:
        return super().divergence(_both(teacher), _both(logits), temperature)

    def fisher_direction(self, logits: Tensor, generator: Generator) -> Tensor:
        return (logits.sigmoid() * (-logits).sigmoid()).sqrt() * random_signs(logits, generator)

    def expected_losses(self, teacher: np.ndarray, logits: np.ndarray) -> np.ndarray:
        return super().expected_losses(class_logits(teacher), class_logits(logits))

    def squared_errors(self, teacher: Tensor, logits: Tensor) -> Tensor:
        return super().squared_errors(_both(teacher), _both(logits))


def _both(logit: Tensor) -> Tensor:
    return logit * logit.new_tensor([-0.5, 0.5])


def check_class_weights(wanted: ClassWeights | None, labels: Sequence[str]) -> None:
    for name in wanted if isinstance(wanted, dict) else ():
        if name not in labels:
            raise InputError(
                f"`class_weights` names '{name}', which is no class.{suggestion(name, labels)} "
                f"Use the classes' names, such as '{labels[0]}'."
            )
