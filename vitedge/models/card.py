"""What must travel with a network's weights."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, model_validator

from vitedge.data.folders import ImageFile
from vitedge.outputs.choosing import output_named
from vitedge.outputs.embedding import classes_in
from vitedge.outputs.kind import OutputKind
from vitedge.runtime.gate import Gate
from vitedge.runtime.inputs.preprocessing import Preprocessing
from vitedge.runtime.inputs.resizing import PILLOW_FILTERS
from vitedge.runtime.manifest import with_output_kind
from vitedge.runtime.output_kinds import CLASSES, EMBEDDING, OUTPUT_KINDS
from vitedge.support.errors import InputError


class Source(BaseModel):
    """Where the weights came from. `sha256` is of the tensors as imported."""

    name: str
    sha256: str
    licence: str | None = None
    pretrained: bool = True


class Card(BaseModel):
    """`synsets` is set for ImageNet-1k models. `fitted_on` holds digests of images.

    `steps` is all that was done to the source's weights, in order, each with its settings. Of the
    images, `trained_on` are those whose labels shaped more than the head, and `probed_on` those
    that a linear head was solved for. A student's heads are also solved for its `pseudo_labels`,
    which are its teacher's answers, and are not stored. For an embedding they are the teacher's
    embeddings, of the labelled images too.

    `thresholds` are those of a multi-label model. The `output_is_assumed` if only its width is
    known, and the `framing_is_assumed` if it did not come with these very weights.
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
    # Left out at their defaults, as the keys of runs hold the rest in its released form.
    output_kind: Annotated[str, Field(pattern=f"^({'|'.join(OUTPUT_KINDS)})$")] = Field(
        CLASSES, exclude_if=lambda kind: kind == CLASSES
    )
    thresholds: list[float] | None = Field(None, exclude_if=lambda given: given is None)
    output_is_assumed: bool = Field(False, exclude=True, repr=False)
    framing_is_assumed: bool = Field(False, exclude=True, repr=False)
    is_regression: bool = Field(False, exclude=True, repr=False)
    pseudo_labels: dict[ImageFile, Any] = Field({}, exclude=True, repr=False)

    @model_validator(mode="before")
    @classmethod
    def _from_format_3(cls, record: Any) -> Any:
        return with_output_kind(record) if isinstance(record, dict) else record

    @model_validator(mode="after")
    def _from_format_2(self) -> Self:
        """Before format 3, a probe's images were only among `fitted_on`."""
        if "probed_on" not in self.model_fields_set and any("probe" in step for step in self.steps):
            self.probed_on = list(self.fitted_on)
        return self

    @property
    def output(self) -> OutputKind:
        return output_named(self.output_kind, self.thresholds)

    @property
    def is_embedding(self) -> bool:
        return self.output_kind == EMBEDDING

    @property
    def has_deployed_filter(self) -> bool:
        """One that was chosen for the device, and did not come with the weights."""
        return self.preprocessing.interpolation not in PILLOW_FILTERS

    @property
    def stated_output(self) -> str | None:
        return None if self.output_is_assumed and self.labels else self.output_kind

    def require_classifier(self) -> None:
        if not self.labels:
            raise InputError(
                f"{self.source.name} has no classifier. Give it one for your classes with "
                "`vitedge finetune MODEL --data DIR --out DIR`, then use that bundle."
            )

    def require_supported(self) -> None:
        if self.is_regression:
            raise InputError(
                f"The config of {self.source.name} says that it does regression, which vitedge "
                "does not support. If its outputs are logits, say which kind with --output."
            )

    def require_one_class(self, what: str) -> None:
        if not self.output.gives_one_class:
            raise InputError(
                f"{what} is for a model that gives each image one class, and the output of "
                f"{self.source.name} is '{self.output_kind}'. Leave it out."
            )

    def has_classes_of(self, other: "Card") -> bool:
        """In the same order. Libraries spell some of ImageNet's names differently."""
        has_same_names = (self.synsets or self.labels) == (other.synsets or other.labels)
        return has_same_names and self.output_kind == other.output_kind

    def frame_like(self, other: "Card") -> None:
        """See the same part of each image, at this model's own size and with its own levels."""
        own = self.preprocessing
        framed = other.preprocessing.at_size(*own.size)
        self.preprocessing = replace(
            framed, mean=own.mean, std=own.std, interpolation=own.interpolation
        )
        self._take_deployed_filter(other)

    def take_region(self, other: "Card") -> None:
        """For a model that keeps its head, and so the framing that it learned the classes with."""
        if not self.preprocessing.roi:
            self.preprocessing = replace(self.preprocessing, roi=other.preprocessing.roi)
        self.preprocessing = replace(self.preprocessing, bits=other.preprocessing.bits)
        self._take_deployed_filter(other)

    def _take_deployed_filter(self, other: "Card") -> None:
        if other.has_deployed_filter:
            chosen = other.preprocessing.interpolation
            self.preprocessing = replace(self.preprocessing, interpolation=chosen)

    def truth(self, images: Sequence[ImageFile]) -> list[Any]:
        """The index of each image's class among the outputs, or a tick for each label."""
        return self.output.truth(images, self.labels, self.synsets)

    def labels_for(self, images: Sequence[ImageFile]) -> list[str]:
        """What `truth` counts in. An embedding has no classes but those of the images."""
        return classes_in(images) if self.is_embedding else self.labels
