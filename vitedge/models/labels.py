"""Class names: those that a model comes with, and those of a `--labels` file."""

from dataclasses import replace
from functools import cache
from pathlib import Path

from vitedge.models.card import Card
from vitedge.support.errors import InputError
from vitedge.support.files import read_text

IMAGENET_CLASSES = 1000
MAX_LABELS_BYTES = 10_000_000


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


def name_outputs(card: Card, path: Path) -> None:
    names = read_labels(path)
    if len(names) != len(card.labels):
        raise InputError(
            f"{path} names {len(names)} classes, and {card.source.name} has {len(card.labels)}. "
            "Give a name on each line, in the order of the model's outputs, with no heading."
        )
    card.labels, card.synsets = names, None
    card.gate = card.gate and replace(card.gate, ok_class=names[card.gate.index])


def _lemma(name: str) -> str:
    return name.split(",")[0].strip().casefold()
