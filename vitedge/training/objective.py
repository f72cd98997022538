"""What the loop minimises."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from vitedge.data.folders import ImageFile
from vitedge.models.model import Model
from vitedge.training.augmentation import View
from vitedge.training.settings import Training


class Objective(nn.Module, ABC):
    """The network stays in evaluation mode, with no dropout and fixed batch statistics.

    An image's loss then never depends on its batch, or on which process met it.
    """

    def __init__(self, model: Model, settings: Training) -> None:
        super().__init__()
        self.model, self.network, self.settings = model, model.network, settings
        self.output = model.card.output

    @abstractmethod
    def groups(self) -> list[dict[str, Any]]:
        """What trains, as an optimiser takes it."""

    def view_number(self, epoch: int) -> int:
        return epoch + 1

    def inputs(self, view: View) -> tuple[np.ndarray, ...]:
        """Runs in a decoding thread."""
        preprocessing = self.model.card.preprocessing
        return (preprocessing.normalised(view.picture(preprocessing, self.settings)),)

    @abstractmethod
    def forward(self, views: Sequence[View], *inputs: Tensor) -> Tensor:
        """Each view's loss."""

    @abstractmethod
    def validate(self, views: Sequence[View], *inputs: Tensor) -> Tensor:
        """A row for each held-out view, for `validation_metrics`."""

    @abstractmethod
    def validation_metrics(self, rows: Tensor, images: Sequence[ImageFile]) -> tuple[float, float]:
        """A loss to stop by, and the percentage of right answers."""

    def finish(self) -> None:
        """Leave all that was learned in the model itself."""
        self.requires_grad_(False).zero_grad()
