"""What must travel with a network's weights."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, model_validator

from vitedge.data.folders import ImageFile
from vitedge.data.history import History, Mark
from vitedge.outputs.choosing import output_named
from vitedge.outputs.embedding import classes_in
from vitedge.outputs.kind import OutputKind
from vitedge.runtime.gate import Gate
from vitedge.runtime.inputs.preprocessing import Preprocessing
from vitedge.runtime.inputs.resizing import PILLOW_FILTERS
from vitedge.runtime.manifest import BUNDLE_FOLDER, with_output_kind
from vitedge.runtime.output_kinds import CLASSES, EMBEDDING, OUTPUT_KINDS
from vitedge.support.errors import InputError


class Source(BaseModel):
    """Where the weights came from. `sha256` is of the tensors as imported."""

    name: str
    sha256: str
    licence: str | None = None
    pretrained: bool = True


def public_name(name: str) -> str:
    """A hub's id as it is, and of a path only its last telling part."""
    path = PureWindowsPath(name)  # which takes either kind of slash
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not Path(name).exists():
        return name
    telling = [part for part in path.parts if part not in (BUNDLE_FOLDER, "checkpoint", "..")]
    return telling[-1] if telling and re.search(r"[/\\]", name) else name


class Card(BaseModel):
    """`synsets` is set for ImageNet-1k models. `fitted_on` holds digests of images.

    `steps` is all that was done to the source's weights, in order, each with its settings. Of the
    images, `trained_on` are those whose labels shaped more than the head, and `probed_on` those
    that a linear head was solved for. A student's heads are also solved for its `pseudo_labels`,
    which are its teacher's answers, and are not stored. For an embedding they are the teacher's
    embeddings, of the labelled images too.

    `marks` tell those images again, and `group_by` is how they were grouped. A model that
    `was_trained_elsewhere` on its classes may have learned any image before vitedge had it.

    `gate`, `unknown_rate` and a multi-label model's `thresholds` are those of the bundle that it
    came from. They belong to that one file, and a new file gets its own.

    The `output_is_assumed` if only its width is known, and the `framing_is_assumed` if it did not
    come with these very weights.
    """

    labels: list[str]
    synsets: list[str] | None = None
    preprocessing: Preprocessing
    source: Source
    fitted_on: list[str] = []
    steps: list[dict[str, Any]] = []
    trained_on: list[str] = []
    probed_on: list[str] = []
    marks: dict[str, Mark] = Field({}, repr=False)
    group_by: str | None = None
    was_trained_elsewhere: bool = True
    gate: Gate | None = None
    unknown_rate: float | None = None
    output_kind: Annotated[str, Field(pattern=f"^({'|'.join(OUTPUT_KINDS)})$")] = CLASSES
    thresholds: list[float] | None = None
    output_is_assumed: bool = Field(False, exclude=True, repr=False)
    framing_is_assumed: bool = Field(False, exclude=True, repr=False)
    ended_in_activation: bool = Field(False, exclude=True, repr=False)
    is_regression: bool = Field(False, exclude=True, repr=False)
    pseudo_labels: dict[ImageFile, Any] = Field({}, exclude=True, repr=False)

    @model_validator(mode="before")
    @classmethod
    def _from_format_3(cls, record: Any) -> Any:
        return with_output_kind(record) if isinstance(record, dict) else record

    @model_validator(mode="after")
    def _from_earlier_formats(self) -> Self:
        """Their steps show what they did not record."""
        stored, steps = self.model_fields_set, {name for step in self.steps for name in step}
        if "probed_on" not in stored and "probe" in steps:
            self.probed_on = list(self.fitted_on)
        if "was_trained_elsewhere" not in stored and steps & {"probe", "finetune"}:
            self.was_trained_elsewhere = False
        return self

    @property
    def history(self) -> History:
        """Weights for ImageNet, or for no classes, are taken to be public, and so to be new to
        the user's images."""
        is_whole = not (self.was_trained_elsewhere and self.labels and not self.synsets)
        return History(self.fitted_on, [*self.trained_on, *self.probed_on], self.marks, is_whole)

    @property
    def output(self) -> OutputKind:
        return output_named(self.output_kind, self.thresholds)

    @property
    def is_embedding(self) -> bool:
        return self.output_kind == EMBEDDING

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
        """One that was chosen for the device, and did not come with the weights."""
        if other.preprocessing.interpolation not in PILLOW_FILTERS:
            chosen = other.preprocessing.interpolation
            self.preprocessing = replace(self.preprocessing, interpolation=chosen)

    def truth(self, images: Sequence[ImageFile]) -> list[Any]:
        """The index of each image's class among the outputs, or a tick for each label."""
        return self.output.truth(images, self.labels, self.synsets)

    def labels_for(self, images: Sequence[ImageFile]) -> list[str]:
        """What `truth` counts in. An embedding has no classes but those of the images."""
        return classes_in(images) if self.is_embedding else self.labels
