"""Two classes from one logit, by a sigmoid. All that holds for two classes holds for it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from vitedge.data.folders import ImageFile
from vitedge.data.labels import matching_outputs
from vitedge.outputs.kind import TEMPERATURE, random_signs
from vitedge.outputs.single_label import SingleLabel
from vitedge.runtime.output_kinds import BINARY, binary_labels, class_logits
from vitedge.support.errors import InputError

if TYPE_CHECKING:
    from torch import Generator, Tensor


class Binary(SingleLabel):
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

    def head_width(self, labels: Sequence[str]) -> int:
        if len(labels) != 2:
            raise InputError(
                f"A binary output tells two classes apart, and there are {len(labels)}. Give "
                "--output classes."
            )
        return 1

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
