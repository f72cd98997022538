"""A model as the user names it: with their own weights, class names and framing."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from vitedge.models.framing import Framing
from vitedge.models.labels import name_outputs

if TYPE_CHECKING:
    from vitedge.models.model import Model


@dataclass(frozen=True)
class ModelSpec:
    name: str
    weights: Path | None
    labels: Path | None
    framing: Framing

    @property
    def is_changed(self) -> bool:
        return bool(self.weights or self.labels or self.framing)

    def load(self, needs_classifier: bool = True) -> "Model":
        # Imported late, so that a bundle is measured without torch.
        from vitedge.models.loading import load_model

        model = load_model(self.name, self.weights)
        if needs_classifier or self.labels:
            model.require_classifier()
        if self.labels:
            name_outputs(model.card, self.labels)
        model.card.preprocessing = self.framing.applied_to(model.card.preprocessing)
        return model
