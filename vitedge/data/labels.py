"""Matching class folders to a model's outputs: by name, never by folder order."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from vitedge.data.folders import ImageFile
from vitedge.support.messages import InputError, suggestion

NAMELESS_REMEDY = (
    "Its outputs have no names: give them with --labels or, if they are no classes, give --output "
    "embedding."
)
GOOD_NAMES = "good", "ok", "normal", "pass"


def has_good_name(name: str) -> bool:
    return _plain(name) in GOOD_NAMES


def class_indices(
    images: Sequence[ImageFile], labels: Sequence[str], synsets: Sequence[str] | None
) -> list[int]:
    """The model's output index for each image."""
    if several := [image for image in images if len(image.label_names) != 1]:
        raise InputError(
            f"{several[0].path} has {len(several[0].label_names)} labels, and the model gives each "
            "image one class. If it was trained to give any number, say --output multi-label."
        )
    indices = _indices_by_name(images, labels, synsets)
    return [indices[image.class_name] for image in images]


def label_ticks(images: Sequence[ImageFile], labels: Sequence[str]) -> list[list[bool]]:
    """For each image, whether it has each of the model's labels."""
    indices = _indices_by_name(images, labels, None)
    own = ({indices[name] for name in image.label_names} for image in images)
    return [[at in some for at in range(len(labels))] for some in own]


def _indices_by_name(
    images: Sequence[ImageFile], labels: Sequence[str], synsets: Sequence[str] | None
) -> dict[str, int]:
    names = sorted({name for image in images for name in image.label_names})
    matches = matching_outputs(names, labels, synsets)
    unknown = [name for name in names if not matches[name]]
    if unknown:
        others = f" (nor are {len(unknown) - 1} more)" if len(unknown) > 1 else ""
        rename = (
            f"Name each folder or row by a label (such as '{labels[0]}'), or give the model your "
            "classes with `vitedge finetune`."
        )
        remedy = wrapper_remedy(images) or (NAMELESS_REMEDY if is_nameless(labels) else rename)
        raise InputError(
            f"'{unknown[0]}' is not one of the model's {len(labels)} classes{others}."
            f"{suggestion(unknown[0], labels)} {remedy}"
        )
    for name, found in matches.items():
        if len(found) > 1:
            choices = " or ".join(f"{index} ('{labels[index]}')" for index in sorted(found))
            raise InputError(
                f"'{name}' could be class {choices}. Rename that folder or label to its number."
            )
    return {name: min(found) for name, found in matches.items()}


def is_nameless(labels: Sequence[str]) -> bool:
    """Whether the classes only have the numbers that libraries give by default."""
    return all(label.removeprefix("LABEL_") == str(at) for at, label in enumerate(labels))


def wrapper_remedy(images: Sequence[ImageFile]) -> str | None:
    """For where the only "class" is a folder around the real ones."""
    name, inner = images[0].class_name, {image.path.parent for image in images}
    outer = {folder.parent for folder in inner}
    if len(inner) < 2 or len(outer) > 1 or any(image.class_name != name for image in images):
        return None
    [folder] = outer
    remedy = f"If the folders in {folder} are the classes, give that as --data."
    return remedy if folder.name == name else None


def matching_outputs(
    names: Iterable[str], labels: Sequence[str], synsets: Sequence[str] | None
) -> dict[str, set[int]]:
    """The outputs that each name could mean."""
    lookups = _lookups(labels, synsets)
    return {name: _candidates(name, lookups) for name in names}


def knows_most(
    names: Collection[str], labels: Sequence[str], synsets: Sequence[str] | None
) -> bool:
    """Whether over half of these class names are among a model's."""
    return 2 * sum(map(bool, matching_outputs(names, labels, synsets).values())) > len(names)


def ok_index(name: str, labels: Sequence[str], synsets: Sequence[str] | None) -> int:
    """The output that --ok-class names, spelled in any way that a folder may be."""
    found = _candidates(name, _lookups(labels, synsets))
    if len(found) != 1:
        raise InputError(
            f"--ok-class '{name}' is not one of the model's {len(labels)} classes."
            f"{suggestion(name, labels)} Name one, such as '{labels[0]}'."
        )
    return min(found)


def whole_number_form(name: str) -> str:
    """A column of whole numbers that has a gap is saved as floats, so 1.0 is the class 1."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", name)


def _plain(name: str) -> str:
    """A sign at either end is part of the name, as in -1 or A-."""
    name = unicodedata.normalize("NFC", whole_number_form(name.strip()))
    return re.sub(r"(?<=[^\s_-])[\s_-]+(?=[^\s_-])", " ", name).casefold()


def _lookups(labels: Sequence[str], synsets: Sequence[str] | None) -> list[dict[str, set[int]]]:
    """Spellings of each class, the surest kind first."""
    exact, loose, synonyms = (defaultdict[str, set[int]](set) for _ in range(3))
    # Where any label is itself a number, a number can only mean a label.
    numbered = any(whole_number_form(label).isdecimal() for label in labels)
    for index, label in enumerate(labels):
        exact[label].add(index)
        loose[_plain(label)].add(index)
        if synsets:
            exact[synsets[index]].add(index)
            for synonym in label.split(","):
                synonyms[_plain(synonym)].add(index)
        if not numbered:
            synonyms[str(index)].add(index)
    return [exact, loose, synonyms]


def _candidates(name: str, lookups: list[dict[str, set[int]]]) -> set[int]:
    spellings = [name, _plain(name)]
    if name.isdecimal():
        spellings.append(str(int(name)))
    if synset := re.match(r"n\d{8}\b", _plain(name)):
        spellings.append(synset.group())
    for lookup in lookups:
        for spelling in spellings:
            if spelling in lookup:
                return lookup[spelling]
    return set()
