"""Ridge regression with exact leave-one-out answers (Rifkin and Lippert, 2007), from one fit.

So every training image can also validate a model, with no share held back. Ours leaves out the
near-duplicates and the other photos of a part together.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from vitedge.outputs.kind import OutputKind
from vitedge.outputs.single_label import SINGLE_LABEL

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
    """

    truth: Tensor
    weights: Tensor
    sets: Sequence[Sequence[int]]
    output: OutputKind = SINGLE_LABEL
    labelled: int | None = None

    @property
    def sets_of_each_class(self) -> Tensor:
        if self.truth.ndim > 1:
            return torch.stack([self.truth[list(rows)].any(0) for rows in self.sets]).sum(0)
        present = torch.cat([self.truth[list(rows)].unique() for rows in self.sets])
        return present.bincount(minlength=len(self.weights))

    @property
    def image_weights(self) -> Tensor:
        return self.output.image_weights(self.truth, self.weights)

    @property
    def can_hold_out(self) -> Tensor:
        """The rows whose class can be learned without them."""
        if self.truth.ndim > 1:
            usable = torch.full((len(self.truth),), len(self.sets) > 1)
        else:
            usable = self.sets_of_each_class[self.truth] > 1
        usable[self.labelled or len(usable) :] = False
        return usable


def solve(features: Tensor, examples: Examples, penalty: float | None = None) -> Solution:
    """Without a `penalty`, the one whose held-out answers are best."""
    centre, spread = features.double().mean(0), features.double().std(0, correction=0)
    scale = (spread + MIN_SPREAD * spread.mean() + 1e-12) * features.shape[1] ** 0.5
    rows = functional.pad((features - centre) / scale, (0, 1), value=BIAS_FEATURE)
    ridge = _Ridge(rows, examples)
    usable, fit_temperature = examples.can_hold_out, examples.output.fit_temperature
    truth, weights = examples.truth[usable], examples.image_weights[usable]
    midpoints = examples.output.midpoints

    def loss(candidate: float) -> float:
        answers = ridge.held_out(candidate)[usable]
        return fit_temperature(answers - midpoints(answers, truth), truth, weights)[1]

    penalty = penalty or (min(PENALTIES, key=loss) if len(truth) else PLAIN_PENALTY)
    held_out = ridge.held_out(penalty)
    held_out = held_out - (middle := midpoints(held_out[usable], truth))
    temperature = fit_temperature(held_out[usable], truth)[0] if len(truth) else PLAIN_TEMPERATURE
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
        self._targets = examples.output.regression_targets(examples.truth, classes) * self._root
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
