"""The user's own weights, class names and framing, as every command takes them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from vitedge.api.arguments import PathLike, as_path
from vitedge.models.adapting import Framing, name_outputs
from vitedge.models.loading import load_model
from vitedge.models.model import Model

Levels = Sequence[float] | None


@dataclass(frozen=True)
class Given:
    model: str
    weights: Path | None
    labels: Path | None
    framing: Framing

    def load(self) -> Model:
        model = load_model(self.model, self.weights)
        model.require_classifier()
        if self.labels:
            name_outputs(model, self.labels)
        model.card.preprocessing = self.framing.applied_to(model.card.preprocessing)
        return model


def given_model(
    model: PathLike,
    weights: PathLike | None,
    labels: PathLike | None,
    roi: Levels,
    resize: str | None,
    mean: Levels,
    std: Levels,
) -> Given:
    return Given(str(model), as_path(weights), as_path(labels), Framing(roi, resize, mean, std))
