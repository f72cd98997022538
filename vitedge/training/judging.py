"""Whether a smaller model still does the user's task, judged on the training images alone."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from vitedge.data.folders import ImageFile
from vitedge.data.labels import class_index
from vitedge.demands import Demands
from vitedge.models.model import Model
from vitedge.runtime.gate import log_odds
from vitedge.training.features import head_inputs
from vitedge.training.probe import examples_of, last_class_weights
from vitedge.training.ridge import solve
from vitedge.training.threshold import pick_threshold

# With no budget, the errors may about double, within these points.
LEAST_DROP, MOST_DROP = 0.5, 1.0
# A near miss counts as part of an error, which makes a difference far steadier than a count.
SHARPNESS = 2.0


class Judge:
    """It compares held-out answers with those of `model`, on the same `images`."""

    def __init__(self, model: Model, images: Sequence[ImageFile], demands: Demands) -> None:
        card = model.card
        self.images, self.class_weights = images, last_class_weights(card)
        self.examples = examples_of(images, card, self.class_weights)
        self._demands, self._truth = demands, self.examples.truth
        self._ok = None
        if demands.ok_class is not None:
            self._ok = class_index(demands.ok_class, card.labels, card.synsets, "--ok-class")
        self._reference = solve(head_inputs(model, images), self.examples).held_out
        self.reference_top1 = self.top1(self._reference)
        by_default = min(max(100 - self.reference_top1, LEAST_DROP), MOST_DROP)
        self.allowed = by_default if demands.max_drop is None else demands.max_drop

    def top1(self, logits: Tensor) -> float:
        return 100 * float((logits.argmax(1) == self._truth).float().mean())

    def agreement(self, logits: Tensor) -> float:
        return 100 * float((logits.argmax(1) == self._reference.argmax(1)).float().mean())

    def excess(self, logits: Tensor, caution: float = 1) -> float:
        """Points past the tightest demand, with `caution` standard errors added to each loss."""
        lost = self._errors(logits) - self._errors(self._reference)
        limits = [(lost, self.allowed)]
        if (most := self._demands.max_class_drop) is not None:
            limits += [(lost[self._truth == index], most) for index in self._truth.unique()]
        if self._ok is not None:
            limits.append((self._rejects(logits) - self._rejects(self._reference), self.allowed))
        return max(
            100 * float(each.mean() + caution * each.std(correction=0) / len(each) ** 0.5) - limit
            for each, limit in limits
        )

    def _errors(self, logits: Tensor) -> Tensor:
        right = self._truth[:, None]
        rival = logits.scatter(1, right, -torch.inf).amax(1)
        return torch.sigmoid(SHARPNESS * (rival - logits.gather(1, right)[:, 0]))

    def _rejects(self, logits: Tensor) -> Tensor:
        """Which good parts are rejected, at the threshold that these answers would be given."""
        assert self._ok is not None and self._demands.max_escape is not None
        odds, is_good = log_odds(logits.numpy(), self._ok), (self._truth == self._ok).numpy()
        threshold = pick_threshold(odds, is_good, self._demands.max_escape)
        return torch.from_numpy((odds[is_good] <= threshold).astype(np.float32))
