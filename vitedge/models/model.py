"""A network with its card, saved as tensors and JSON so that loading one never runs its code."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from pydantic import Field
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from vitedge.data.folders import ImageFile
from vitedge.data.labels import is_nameless, knows_most
from vitedge.models.card import Card, read_as
from vitedge.models.framing import Framing
from vitedge.models.network import (
    NoLinearHeadError,
    Record,
    Structure,
    ViTStructure,
    WrappedStructure,
)
from vitedge.models.quantization import ARM_SCHEME, Scheme
from vitedge.models.vit import ViT, assemble
from vitedge.models.wrapped import Wrapped
from vitedge.runtime.manifest import content_key, read_versioned_json, upgrade_card
from vitedge.support.messages import InputError, first_line, log
from vitedge.tasks import task_named
from vitedge.tasks.task import CLASSES

FORMAT_VERSION = 7
CHECKPOINT_FOLDER = "checkpoint"
STRUCTURE_FILE = "structure.json"
WEIGHTS_FILE = "model.safetensors"


@dataclass(frozen=True)
class Answers:
    """A model's logits for each of the images, and the features that its head read."""

    images: Sequence[ImageFile] = ()
    logits: Tensor = field(default_factory=Tensor)
    features: Tensor = field(default_factory=Tensor)

    def __len__(self) -> int:
        return len(self.images)

    def of(self, images: Sequence[ImageFile]) -> "Answers":
        rows = [self._rows[image] for image in images]
        return Answers(images, self.logits[rows], self.features[rows])

    @cached_property
    def _rows(self) -> dict[ImageFile, int]:
        return {image: row for row, image in enumerate(self.images)}


@dataclass
class Model:
    """While a recipe runs, whatever is taught also learns the `teacher_answers`."""

    network: ViT | Wrapped
    card: Card
    teacher_answers: Answers = field(default_factory=Answers)

    @property
    def parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.network.parameters())

    @property
    def vit(self) -> ViT:
        """The network, for code that only runs on a plain ViT."""
        assert isinstance(self.network, ViT)
        return self.network

    def become(self, other: "Model") -> None:
        vars(self).update(vars(other))

    def gmacs(self, trimmed: bool = False) -> float:
        return self.network.macs(trimmed) / 1e9

    @property
    def scheme(self) -> Scheme | None:
        """How it is quantized, if it is."""
        return self.network.structure.scheme

    @property
    def knows_its_size(self) -> bool:
        return self.network.knows_its_size

    @property
    def precision(self) -> str:
        return self.scheme.precision if self.scheme else "fp32"

    @property
    def has_full_range(self) -> bool:
        """Its weights would overflow the kernels of an x86 CPU without VNNI."""
        return self.scheme == ARM_SCHEME

    def resize(self, size: tuple[int, int]) -> None:
        self.network.check_size(size)
        self.network.resize(size)
        self.card.preprocessing = self.card.preprocessing.at_size(*size)

    def resize_near(self, size: tuple[float, float] | None) -> None:
        """To whole patches, or to a CNN's whole strides. One that cannot stays as it is."""
        if size and not self.scheme:
            stride = self.network.structure.stride
            rows, columns = (max(round(side / stride), 1) for side in size)
            with suppress(InputError):
                self.resize((stride * rows, stride * columns))

    def take_task_of(self, other: "Model", labels: list[str]) -> None:
        """A blank head for those of its `labels`."""
        self.resize_near(other.card.task.input_beside(other.card.preprocessing))
        self.reset_head(labels, other.card.output_kind, None if labels else other.width)

    def take_framing(self, framing: Framing) -> None:
        if framing.size not in (None, self.network.structure.image_size):
            assert framing.size
            if self.scheme or any(block.reduction for block in self.network.structure.blocks):
                raise InputError(
                    f"This bundle of {self.card.source.name} is quantized, or has its tokens "
                    "reduced, so its size is fixed. Give --size with the model before that."
                )
            self.resize(framing.size)
        self.card.preprocessing = framing.applied_to(self.card.preprocessing)

    def dequantize(self) -> None:
        self.network.dequantize()
        undone = {"quantize", "quantize_weights"}
        self.card.steps = [step for step in self.card.steps if undone.isdisjoint(step)]

    def identity(self) -> str:
        """Changes whenever the model's answers could."""
        structure = self.network.structure.model_dump()
        return content_key(structure, self.card.model_dump(), weights_sha256(self.network))

    @property
    def head(self) -> tuple[str, nn.Linear]:
        """The linear classifier, and its name."""
        if not (head := self.network.classifier()):
            raise NoLinearHeadError(self.card.source.name)
        return head

    def reset_head(self, labels: list[str], kind: str = CLASSES, width: int | None = None) -> None:
        """Give it other classes, and a head for them that is yet to be fitted.

        An embedding has no labels, but a `width`. With one of 0 it is the model's features.
        """
        card, task = self.card, task_named(kind)
        card.task.check_can_become(kind, card.source.name)
        if self.scheme:
            raise InputError(
                f"This bundle of {card.source.name} is already quantized. Fine-tune the original "
                "and then compress it, or start from `vitedge export BUNDLE --precision fp32`."
            )
        task.give_head(self.network, width or task.head_width(labels))
        had_them = knows_most(labels, card.labels, None) or (
            is_nameless(card.labels) and len(card.labels) == len(labels)
        )
        card.was_trained_elsewhere = had_them and task.learns and not card.history.is_whole
        card.labels, card.synsets, card.probed_on = labels, None, []
        card.thresholds, self.teacher_answers = None, Answers()
        card.output_kind, card.output_is_assumed, card.skips_mask_zero = kind, False, False

    def require_classifier(self) -> None:
        self.card.require_classifier()

    def check_exportable(self) -> None:
        self.network.check_exportable(self.card.source.name)

    def read_output_as(self, kind: str) -> None:
        """A head of named classes is dropped for an embedding. Any other is its projection."""
        card = self.card
        is_classifier = not (card.output_is_assumed and is_nameless(card.labels))
        loses_labels = card.labels and not task_named(kind).head_labels(card.labels)
        if loses_labels and is_classifier:
            log.info("The embedding of %s is what its classifier reads.", card.source.name)
            self.reset_head([], kind)
        elif loses_labels:
            log.info("The last layer names no classes, so it is kept as part of the embedding.")
        read_as(card, kind)

    @property
    def width(self) -> int:
        """How many outputs it has."""
        structure = self.network.structure
        with torch.no_grad():
            blank = torch.zeros(1, 3, *structure.image_size)
            return structure.classes or int(self.network(blank).shape[1])


def weights_sha256(network: nn.Module, without: str | None = None) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(network.state_dict().items()):
        if without and name.startswith(without):
            continue
        digest.update(name.encode())
        digest.update(tensor.reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


class _Description(Record):
    format_version: int
    network: Structure = Field(discriminator="kind")
    card: Card


def save_checkpoint(model: Model, folder: Path) -> None:
    folder.mkdir()
    network, structure = model.network, model.network.structure
    description = _Description(format_version=FORMAT_VERSION, network=structure, card=model.card)
    (folder / STRUCTURE_FILE).write_text(description.model_dump_json(indent=1), encoding="utf-8")
    tensors = {name: tensor.contiguous() for name, tensor in network.state_dict().items()}
    try:
        save_file(tensors, folder / WEIGHTS_FILE)
    except SafetensorError as error:  # as when the disk is full
        raise OSError(f"{folder / WEIGHTS_FILE} cannot be written ({error})") from error
    # safetensors writes owner-only files; a bundle is there to be shared.
    (folder / WEIGHTS_FILE).chmod((folder / STRUCTURE_FILE).stat().st_mode)
    for name, graph in network.stored_graphs().items():
        (folder / name).write_bytes(graph)


def load_checkpoint(folder: Path) -> Model:
    record = read_versioned_json(folder / STRUCTURE_FILE, FORMAT_VERSION)
    try:
        description = _Description.model_validate(upgrade_checkpoint(record))
        return Model(_load_network(description.network, folder), description.card)
    except (SafetensorError, LookupError, OSError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"The checkpoint in {folder} is damaged ({first_line(error)}). Copy or make it again."
        ) from error


def upgrade_checkpoint(record: dict[str, Any]) -> dict[str, Any]:
    """One of any version, as the newest has it. Every new part of a structure has a default."""
    return record | {"card": upgrade_card(record["card"])}


def _load_network(structure: Structure, folder: Path) -> ViT | Wrapped:
    # Copies are aligned in memory, and kernels sum in another order on tensors that are not.
    tensors = {name: each.clone() for name, each in load_file(folder / WEIGHTS_FILE).items()}
    match structure:
        case ViTStructure():
            return assemble(structure, tensors)
        case WrappedStructure():
            return Wrapped.restored(structure, tensors, folder)
