"""A linear head for a model's features, in closed form.

A head is solved by ridge regression, with exact leave-one-out answers from one fit (Rifkin and
Lippert, 2007). So every training image can also validate a model, with no share held back. Ours
leaves out the near-duplicates and the other photos of a part together.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from vitedge.data.folders import ImageFile
from vitedge.data.roles import inseparable
from vitedge.models.card import Card
from vitedge.models.model import Answers, Model
from vitedge.support.messages import InputError, log
from vitedge.tasks.classes import Classes
from vitedge.tasks.task import ClassWeights, Task
from vitedge.training.features import head_inputs

PENALTIES = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
# For images that cannot be held out, as each class is one part or picture.
PLAIN_PENALTY, PLAIN_TEMPERATURE = 0.3, 0.15
# Quiet features are stretched only so far, as that also amplifies the noise that INT8 adds.
MIN_SPREAD = 0.2
# So large beside the features that the bias goes all but unpenalised.
BIAS_FEATURE = 3.0


@dataclass(frozen=True)
class Solution:
    """`weight`, `bias` and the `held_out` logits are already divided by `temperature`."""

    weight: Tensor
    bias: Tensor
    held_out: Tensor
    penalty: float
    temperature: float


@dataclass(frozen=True)
class Examples:
    """`sets` are the rows that are left out together. `weights` has one for each class.

    If `labelled` is given, only so many rows at the start have true labels to validate by.
    `images` are those of the rows.
    """

    truth: Tensor
    weights: Tensor
    sets: Sequence[Sequence[int]]
    task: Task = field(default_factory=Classes)
    labelled: int | None = None
    images: Sequence[ImageFile] = ()

    @cached_property
    def sets_of_each_class(self) -> Tensor:
        ticks = self.task.ticks(self.truth.numpy(), len(self.weights))
        counts = np.zeros(len(self.weights), int)
        for rows in self.sets:
            counts += ticks[list(rows)].any(0)
        return torch.from_numpy(counts)

    @property
    def image_weights(self) -> Tensor:
        return self.task.image_weights(self.truth, self.weights)

    @property
    def can_hold_out(self) -> Tensor:
        """The rows whose class can be learned without them."""
        usable = self.task.can_hold_out(self.truth, self.sets_of_each_class, len(self.sets))
        usable[self.labelled or len(usable) :] = False
        return usable


def solve(
    features: Tensor,
    examples: Examples,
    penalty: float | None = None,
    temperature: float | None = None,
) -> Solution:
    """Without a `penalty` or a `temperature`, the one whose held-out answers are best."""
    centre, spread = features.double().mean(0), features.double().std(0, correction=0)
    scale = (spread + MIN_SPREAD * spread.mean() + 1e-12) * features.shape[1] ** 0.5
    rows = functional.pad((features - centre) / scale, (0, 1), value=BIAS_FEATURE)
    ridge = _Ridge(rows, examples)
    usable, fit_temperature = examples.can_hold_out, examples.task.fit_temperature
    truth, weights = examples.truth[usable], examples.image_weights[usable]
    midpoints = examples.task.midpoints

    def loss(candidate: float) -> float:
        answers = ridge.held_out(candidate)[usable]
        return fit_temperature(answers - midpoints(answers, truth), truth, weights)[1]

    penalty = penalty or (min(PENALTIES, key=loss) if len(truth) else PLAIN_PENALTY)
    held_out = ridge.held_out(penalty)
    held_out = held_out - (middle := midpoints(held_out[usable], truth))
    if not temperature:
        temperature = (
            fit_temperature(held_out[usable], truth)[0] if len(truth) else PLAIN_TEMPERATURE
        )
    solved = ridge.weights(penalty).T / temperature
    weight = solved[:, :-1] / scale
    bias = solved[:, -1] * BIAS_FEATURE - weight @ centre - middle / temperature
    held_out = held_out / temperature
    return Solution(weight.float(), bias.float(), held_out.float(), penalty, temperature)


class _Ridge:
    """One decomposition serves every penalty."""

    def __init__(self, rows: Tensor, examples: Examples) -> None:
        classes = len(examples.weights)
        self._root = examples.image_weights.double()[:, None].sqrt()
        self._rows = rows = rows * self._root
        self._targets = examples.task.regression_targets(examples.truth, classes) * self._root
        self._larger_sets = [list(some) for some in examples.sets if len(some) > 1]
        is_wide = len(rows) <= rows.shape[1]
        levels, axes = torch.linalg.eigh(rows @ rows.T if is_wide else rows.T @ rows)
        self._levels = levels.clamp(min=1e-12)
        self._axes = axes if is_wide else rows @ axes / self._levels.sqrt()
        self._along = self._axes.T @ self._targets

    def weights(self, penalty: float) -> Tensor:
        dual = self._axes @ (self._along / (self._levels + penalty)[:, None])
        solved: Tensor = self._rows.T @ dual
        return solved

    def held_out(self, penalty: float) -> Tensor:
        kept = self._axes * (self._levels / (self._levels + penalty))
        missed = self._targets - kept @ self._along
        errors = missed / (1 - (kept * self._axes).sum(1, keepdim=True))
        for some in self._larger_sets:
            influence = kept[some] @ self._axes[some].T
            errors[some] = torch.linalg.solve(torch.eye(len(some)) - influence, missed[some])
        answers: Tensor = (self._targets - errors) / self._root
        return answers


def fit_head(
    model: Model,
    labelled: Sequence[ImageFile],
    class_weights: ClassWeights,
    penalty: float | None = None,
    temperature: float | None = None,
) -> Solution:
    card = model.card
    examples = examples_of(card, labelled, model.teacher_answers, class_weights)
    if not card.labels:
        _check_enough_to_project(len(examples.images), model.width)
    solution = solve(head_inputs(model, examples.images), examples, penalty, temperature)
    model.network.set_classifier(solution.weight, solution.bias)
    card.probed_on = sorted({image.digest for image in labelled})
    card.note_fitted(image.digest for image in examples.images)
    return solution


def _check_enough_to_project(images: int, width: int) -> None:
    if images < 2:
        raise InputError("A head for an embedding needs images to fit on. Give --calibration DIR.")
    if images < width:
        log.info("A head fitted on %d images spans only part of %d values.", images, width)


def last_class_weights(card: Card) -> ClassWeights:
    """Those that the head was last fitted with."""
    used: list[ClassWeights | None] = [
        settings.get("class_weights") for step in card.steps for settings in step.values()
    ]
    return next(filter(None, reversed(used)), "balanced")


def examples_of(
    card: Card, labelled: Sequence[ImageFile], answers: Answers, class_weights: ClassWeights
) -> Examples:
    """The `labelled` images come first. A teacher's answer is a pseudo-label (Lee, 2013)."""
    targets, known = card.targets(labelled), set(labelled)
    images = [*labelled, *(image for image in answers.images if image not in known)]
    said = (
        dict(zip(answers.images, card.task.decode(answers.logits).tolist(), strict=True))
        if answers
        else {}
    )
    wanted = [(targets[image] if image in targets else said[image]) for image in images]
    truth, named = torch.tensor(wanted), images
    if card.labels:
        # Named by their answers, so that a near copy of a labelled one is held out with it.
        rows = zip(images, wanted, strict=True)
        named = [
            replace(x, class_name=card.task.describe(answer, card.labels)) for x, answer in rows
        ]
    weights = card.task.class_weights(class_weights, truth, card.labels)
    return Examples(truth, weights, _sets(tuple(named)), card.task, len(labelled), images)


@lru_cache(maxsize=4)  # a search fits many heads on the same images
def _sets(images: tuple[ImageFile, ...]) -> list[list[int]]:
    rows = {image: row for row, image in enumerate(images)}
    return [[rows[image] for image in some] for some in inseparable(images)]
