"""What must travel with a network's weights, and the names of its classes."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field

from vitedge.data.copies import History, Mark
from vitedge.data.folders import ImageFile
from vitedge.runtime.decoding import Gate
from vitedge.runtime.inputs.preprocessing import PILLOW_FILTERS, Preprocessing
from vitedge.runtime.manifest import BUNDLE_FOLDER
from vitedge.runtime.maps import NO_CLASS
from vitedge.support.files import read_text
from vitedge.support.messages import InputError
from vitedge.tasks import TASKS, task_named
from vitedge.tasks.task import (
    BINARY,
    CLASSES,
    EMBEDDING,
    MULTI_LABEL,
    SEGMENTATION,
    Feature,
    Task,
    no_classifier,
)

IMAGENET_CLASSES = 1000
MAX_LABELS_BYTES = 10_000_000
PROBLEM_TYPES = {"single_label_classification": CLASSES, "multi_label_classification": MULTI_LABEL}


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
    that a linear head was solved for.

    `marks` tell those images again, and `group_by` is how they were grouped. A model that
    `was_trained_elsewhere` on its classes may have learned any image before vitedge had it.

    `gate`, `unknown_rate` and a multi-label model's `thresholds` are those of the bundle that it
    came from. They belong to that one file, and a new file gets its own. A recipe may have limited
    an anomaly model's `bank_centres`.

    The `output_is_assumed` if only its width is known, and the `framing_is_assumed` if it did not
    come with these very weights. A segmenter that `skips_mask_zero` gives a mask's 1 as its 0.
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
    output_kind: Annotated[str, Field(pattern=f"^({'|'.join(TASKS)})$")] = CLASSES
    thresholds: list[float] | None = None
    bank_centres: int | None = None
    output_is_assumed: bool = Field(False, exclude=True, repr=False)
    framing_is_assumed: bool = Field(False, exclude=True, repr=False)
    ended_in_activation: bool = Field(False, exclude=True, repr=False)
    is_regression: bool = Field(False, exclude=True, repr=False)
    skips_mask_zero: bool = Field(False, exclude=True, repr=False)

    @property
    def history(self) -> History:
        """Weights for ImageNet, or for no classes, are taken to be public, and so to be new to
        the user's images."""
        is_whole = not (self.was_trained_elsewhere and self.labels and not self.synsets)
        return History(self.fitted_on, [*self.trained_on, *self.probed_on], self.marks, is_whole)

    @property
    def task(self) -> Task:
        return task_named(self.output_kind, self.thresholds)

    @property
    def stated_output(self) -> str | None:
        return None if self.output_is_assumed and self.labels else self.output_kind

    def require_classifier(self) -> None:
        if not self.labels:
            raise no_classifier(self.source.name)

    def require_supported(self) -> None:
        if self.is_regression:
            raise InputError(
                f"The config of {self.source.name} says that it does regression, which vitedge "
                "does not support. If its outputs are logits, say which kind with --output."
            )

    def require(self, feature: Feature, what: str) -> None:
        if feature not in self.task.supports:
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
        return self.task.truth(images, self.labels, self.synsets)

    def to_score(self, images: list[ImageFile]) -> list[ImageFile]:
        return self.task.to_score(images, self.labels, self.preprocessing)

    def labels_for(self, images: Sequence[ImageFile]) -> list[str]:
        return self.task.labels_for(images, self.labels)

    def targets(self, images: Sequence[ImageFile]) -> dict[ImageFile, Any]:
        return self.task.targets(images, self.labels, self.synsets)

    def labels_shown(self, targets: Iterable[Any]) -> list[int]:
        """The places of those that any of the `targets` shows."""
        ticks = self.task.ticks(np.array(list(targets)), len(self.labels))
        return list(np.flatnonzero(ticks.any(0)).tolist())

    def note_fitted(self, digests: Iterable[str]) -> None:
        """Those images shaped the model or chose something of it, and so can never score it."""
        self.fitted_on = sorted({*self.fitted_on, *digests})


@cache
def imagenet_classes() -> tuple[list[str], list[str]]:
    """ImageNet-1k's names and synsets, in class order."""
    from timm.data.imagenet_info import ImageNetInfo

    info = ImageNetInfo("imagenet-1k")
    names = [info.index_to_description(index) for index in range(IMAGENET_CLASSES)]
    return names, list(info.label_names())


def name_classes(count: int, names: list[str] | None) -> tuple[list[str], list[str] | None]:
    """Labels, and synsets if the classes are ImageNet's. Nameless classes go by their numbers."""
    if names and count == IMAGENET_CLASSES + 1:  # TensorFlow's models begin with a background
        synsets = name_classes(IMAGENET_CLASSES, names[1:])[1]
        return names, synsets and [names[0], *synsets]
    if count != IMAGENET_CLASSES:
        return names or [str(index) for index in range(count)], None
    imagenet, synsets = imagenet_classes()
    if names is None or names == synsets:
        return imagenet, synsets
    # Libraries spell a few of the names differently.
    pairs = zip(imagenet, names, strict=True)
    alike = sum(_lemma(ours) == _lemma(theirs) for ours, theirs in pairs)
    return names, synsets if alike > 0.95 * count else None


def read_labels(path: Path) -> list[str]:
    """A name on each line, in the order of the model's outputs."""
    try:
        lines = read_text(path, MAX_LABELS_BYTES).rstrip().splitlines()
    except OSError as error:
        raise InputError(f"--labels {path} cannot be read ({error.strerror}). Check it.") from error
    names: dict[str, int] = {}
    for number, name in enumerate(map(str.strip, lines), start=1):
        if not name or "\0" in name or name in names:
            fault = f"repeats line {names[name]}" if name in names else "is empty or not text"
            raise InputError(f"{path}, line {number} {fault}. Give each class a line of its own.")
        names[name] = number
    return list(names)


def check_labels(names: Sequence[str]) -> list[str]:
    """Those of a list in Python."""
    names = [str(name) for name in names]
    if odd := [name for name, count in Counter(names).items() if count > 1 or not name.strip()]:
        raise InputError(
            f"`labels` holds '{odd[0]}', which is empty or repeats. Name each class once."
        )
    return names


def name_outputs(card: Card, names: list[str], origin: str) -> None:
    card.require_classifier()
    names = card.task.head_labels(names)
    if len(names) != len(card.labels):
        raise InputError(
            f"{origin} names {len(names)} classes, and {card.source.name} has {len(card.labels)}. "
            "Give a name on each line, in the order of the model's outputs, with no heading."
        )
    card.labels, card.synsets = names, None
    card.gate = card.gate and replace(card.gate, ok_class=names[card.gate.index])


def read_as(card: Card, kind: str) -> None:
    """The same outputs, as another kind."""
    card.task.check_can_become(kind, card.source.name)
    if card.task.is_dense:
        return
    width = card.task.head_width(card.labels)
    task = task_named(kind).reading(width, card.source.name)
    labels = task.head_labels(card.labels)
    card.labels = labels[-width:] if task.head_width(labels) > width else labels
    if task.name != card.output_kind:
        card.synsets, card.thresholds = None, None
    card.output_kind, card.output_is_assumed, card.is_regression = task.name, False, False


def as_segmenter(card: Card, activation: str | None) -> None:
    """Of a model whose logits are a map."""
    if len(card.labels) > NO_CLASS or (activation == "sigmoid" and len(card.labels) > 2):
        raise InputError(
            f"{card.source.name} gives {len(card.labels)} maps. A segmenter gives each pixel one "
            f"of up to {NO_CLASS} classes, so give a model that ends in their logits or softmax."
        )
    card.output_kind, card.output_is_assumed, card.synsets = SEGMENTATION, False, None
    card.ended_in_activation = bool(activation)


def as_backbone(card: Card) -> None:
    """An embedding, until it is asked to learn classes."""
    read_as(card, EMBEDDING)
    card.output_is_assumed = True


def read_activation(card: Card, activation: str | None) -> None:
    """A model that ended in a softmax or a sigmoid has said what its outputs are."""
    if activation and card.labels:
        card.ended_in_activation = True
        has_several = activation == "sigmoid" and card.task.head_width(card.labels) > 1
        read_as(card, MULTI_LABEL if has_several else CLASSES)


def read_problem_type(card: Card, problem_type: str | None) -> None:
    """transformers notes in a config which loss it trained with, for timm's models too."""
    if not card.labels:
        return
    if problem_type in PROBLEM_TYPES:
        has_one_logit = card.task.head_width(card.labels) == 1
        read_as(card, BINARY if has_one_logit else PROBLEM_TYPES[problem_type])
    card.is_regression = problem_type == "regression"


def new_card(
    outputs: int, labels: list[str] | None, preprocessing: Preprocessing, source: Source
) -> Card:
    """With no `outputs` that are classes, it is an embedding's."""
    names, synsets = name_classes(outputs, labels)
    card = Card(labels=names, synsets=synsets, preprocessing=preprocessing, source=source)
    if len(names) < 2:
        read_as(card, CLASSES if names else EMBEDDING)
    card.output_is_assumed = not synsets
    return card


def _lemma(name: str) -> str:
    return name.split(",")[0].strip().casefold()
