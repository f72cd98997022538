"""Class names: those that a model comes with, and those of a `--labels` file."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from vitedge.models.card import Card, Source
from vitedge.runtime.inputs.preprocessing import Preprocessing
from vitedge.runtime.output_kinds import BINARY, CLASSES, EMBEDDING, MULTI_LABEL, binary_labels
from vitedge.support.errors import InputError
from vitedge.support.files import read_text

IMAGENET_CLASSES = 1000
MAX_LABELS_BYTES = 10_000_000
PROBLEM_TYPES = {"single_label_classification": CLASSES, "multi_label_classification": MULTI_LABEL}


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
    """A binary model takes both of its classes, or only the one that it detects."""
    card.require_classifier()
    if card.output_kind == BINARY and len(names) == 1:
        names = binary_labels(names[0])
    if len(names) != len(card.labels):
        raise InputError(
            f"{origin} names {len(names)} classes, and {card.source.name} has {len(card.labels)}. "
            "Give a name on each line, in the order of the model's outputs, with no heading."
        )
    card.labels, card.synsets = names, None
    card.gate = card.gate and replace(card.gate, ok_class=names[card.gate.index])


def read_as(card: Card, kind: str) -> None:
    """The same outputs, as another kind."""
    width = card.output.head_width(card.labels)
    if kind == EMBEDDING:
        card.labels = []
    elif not width:
        card.require_classifier()
    elif width == 1 and kind != MULTI_LABEL:
        kind = BINARY
        card.labels = card.labels if card.labels[1:] else binary_labels(card.labels[0])
    elif kind == BINARY:
        raise InputError(
            f"--output binary is for one logit, and {card.source.name} gives {width}. Leave it out."
        )
    else:
        card.labels = card.labels[-width:]
    if kind != card.output_kind:
        card.synsets, card.thresholds = None, None
    card.output_kind, card.output_is_assumed, card.is_regression = kind, False, False


def as_backbone(card: Card) -> None:
    """An embedding, until it is asked to learn classes."""
    read_as(card, EMBEDDING)
    card.output_is_assumed = True


def read_activation(card: Card, activation: str | None) -> None:
    """A model that ended in a softmax or a sigmoid has said what its outputs are."""
    if activation and card.labels:
        card.ended_in_activation = True
        has_several = activation == "sigmoid" and card.output_kind != BINARY
        read_as(card, MULTI_LABEL if has_several else CLASSES)


def read_problem_type(card: Card, problem_type: str | None) -> None:
    """transformers notes in a config which loss it trained with, for timm's models too."""
    if not card.labels:
        return
    if problem_type in PROBLEM_TYPES:
        has_one_logit = card.output.head_width(card.labels) == 1
        read_as(card, BINARY if has_one_logit else PROBLEM_TYPES[problem_type])
    card.is_regression = problem_type == "regression"


def new_card(
    outputs: int, labels: list[str] | None, preprocessing: Preprocessing, source: Source
) -> Card:
    """With no `outputs` that are classes, it is an embedding's."""
    names, synsets = name_classes(outputs, labels)
    card = Card(labels=names, synsets=synsets, preprocessing=preprocessing, source=source)
    card.output_kind = card.output_kind if names else EMBEDDING
    card.output_is_assumed = not synsets
    return card


def _lemma(name: str) -> str:
    return name.split(",")[0].strip().casefold()
