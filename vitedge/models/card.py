"""What must travel with a network's weights."""

from typing import Any

from pydantic import BaseModel

from vitedge.runtime.preprocessing import Preprocessing


class Source(BaseModel):
    """Where the weights came from. `sha256` is of the tensors as imported."""

    name: str
    sha256: str
    licence: str | None = None
    pretrained: bool = True


class Card(BaseModel):
    """`synsets` is set for ImageNet-1k models. `fitted_on` holds digests of images.

    `steps` is all that was done to the source's weights, in order, each with its settings.
    """

    labels: list[str]
    synsets: list[str] | None = None
    preprocessing: Preprocessing
    source: Source
    fitted_on: list[str] = []
    steps: list[dict[str, Any]] = []
