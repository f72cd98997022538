"""What must travel with a network's weights."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

from pydantic import BaseModel, Field, model_validator

from vitedge.data.folders import ImageFile
from vitedge.data.labels import class_indices
from vitedge.outputs.kind import OutputKind
from vitedge.outputs.single_label import SINGLE_LABEL
from vitedge.runtime.gate import Gate
from vitedge.runtime.inputs.preprocessing import Preprocessing


class Source(BaseModel):
    """Where the weights came from. `sha256` is of the tensors as imported."""

    name: str
    sha256: str
    licence: str | None = None
    pretrained: bool = True


class Card(BaseModel):
    """`synsets` is set for ImageNet-1k models. `fitted_on` holds digests of images.

    `steps` is all that was done to the source's weights, in order, each with its settings.
    Of the images, `trained_on` are those whose labels shaped more than the head, and `probed_on`
    those that a linear head was solved for. A student's heads are also solved for its
    `pseudo_labels`, which are its teacher's answers, and are not stored.
    """

    labels: list[str]
    synsets: list[str] | None = None
    preprocessing: Preprocessing
    source: Source
    fitted_on: list[str] = []
    steps: list[dict[str, Any]] = []
    trained_on: list[str] = []
    probed_on: list[str] = []
    gate: Gate | None = None
    pseudo_labels: dict[ImageFile, int] = Field({}, exclude=True, repr=False)

    @model_validator(mode="after")
    def _from_format_2(self) -> Self:
        """Before format 3, a probe's images were only among `fitted_on`."""
        if "probed_on" not in self.model_fields_set and any("probe" in step for step in self.steps):
            self.probed_on = list(self.fitted_on)
        return self

    @property
    def output(self) -> OutputKind:
        return SINGLE_LABEL

    def has_classes_of(self, other: "Card") -> bool:
        """In the same order. Libraries spell some of ImageNet's names differently."""
        return (self.synsets or self.labels) == (other.synsets or other.labels)

    def frame_like(self, other: "Card") -> None:
        """See the same part of each image, at this model's own size and with its own levels."""
        own = self.preprocessing
        framed = other.preprocessing.at_size(*own.size)
        self.preprocessing = replace(
            framed, mean=own.mean, std=own.std, interpolation=own.interpolation
        )

    def take_region(self, other: "Card") -> None:
        """For a model that keeps its head, and so the framing that it learned the classes with."""
        if not self.preprocessing.roi:
            self.preprocessing = replace(self.preprocessing, roi=other.preprocessing.roi)

    def truth(self, images: Sequence[ImageFile]) -> list[int]:
        """The index of each image's class among the outputs."""
        return class_indices(images, self.labels, self.synsets)
