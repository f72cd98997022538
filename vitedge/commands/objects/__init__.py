"""A user's own PyTorch objects. Their data sets become parts of image files, with labels."""

import os
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader, Dataset

from vitedge.commands.objects.datasets import ItemTarget, UserData, label_of
from vitedge.commands.objects.reading import FramingReading
from vitedge.data.class_masks import with_class_masks
from vitedge.data.folders import ImageFile, image_file
from vitedge.data.labels import is_nameless
from vitedge.data.layouts import Data, Labelling, Part, parts_of
from vitedge.models.framing import Framing
from vitedge.runtime.manifest import binary_labels
from vitedge.support.messages import InputError, recorded_warnings, track

MAX_CLASSES = 1_000_000


class GivenObjects:
    """`data` is one side, or the pair that trains and scores. Any side may be a path."""

    def __init__(self, data: Any, calibration: Any, transform: Any, options: Framing) -> None:
        sides = _sides_of(data)
        roles = ["training", "scoring"] if len(sides) == 2 else ["data"] * len(sides)
        self._sides = [_opened(*each) for each in zip(sides, roles, strict=True)]
        self._sets = [each for each in self._sides if isinstance(each, UserData)]
        self._calibration = _opened(calibration, "calibration")
        every = [*reversed(self._sides), self._calibration]
        sets = [each for each in every if isinstance(each, UserData)]
        self.reading = FramingReading(sets, transform, options)
        with recorded_warnings() as self.warnings:
            self._files = {each: _indexed(each, self.reading.read) for each in sets}
        items = [item for each in self._sets for item in self._files[each]]
        self._targets = [target for _, target in items]
        self._masks = [(image, target) for image, target in items if isinstance(target, Path)]

    @property
    def calibration(self) -> Path | Part | None:
        given = self._calibration
        if not isinstance(given, UserData):
            return given
        return _part(given, [image for image, _ in self._files[given]])

    def data(
        self, names: Sequence[str], label_column: str | None, labelling: Labelling
    ) -> Data | None:
        """`names` are those of the targets, in their order."""
        if len(self._sides) < 2 and not self._targets:
            return next((each for each in self._sides if isinstance(each, Path)), None)
        ticks = (each for each in self._targets if isinstance(each, tuple))
        is_one_hot = not labelling.several and all(sum(each) == 1 for each in ticks)
        table = [(name, None) for name in names]
        images = with_class_masks(self._masks, table, "`labels`") if self._masks else []
        masked: dict[tuple[ImageFile, ItemTarget], ImageFile] = dict(
            zip(self._masks, images, strict=True)
        )

        def part(side: Any) -> Part:
            if isinstance(side, Path):
                return parts_of(side, label_column, labelling)[1]
            files = self._files[side]
            if self._masks:
                return _part(side, [masked[each] for each in files])
            _check_folders(side, files, names)
            return _part(
                side, [image.labelled(label_of(x, names, is_one_hot)) for image, x in files]
            )

        *train, score = map(part, self._sides)
        return train[0] if train else None, score

    def names(self, labels: Sequence[str] | None) -> list[str] | None:
        """Of the targets, which index `labels` unless the data set's own names are among those."""
        # A data set that maps its targets to fewer is no longer described by its names.
        named = [
            x.classes
            for x in self._sets
            if x.classes and (x.lists_its_files or self._masks or len(x.classes) == self.count)
        ]
        if any(each != named[0] for each in named):
            odd = sorted(set(named[0]) ^ set(named[-1])) or named[0]
            raise InputError(
                f"The two data sets number their classes differently, as for '{odd[0]}'. Give both "
                "the same classes, in the same order."
            )
        if labels and len(labels) == 1 and not any(isinstance(x, tuple) for x in self._targets):
            labels = binary_labels(labels[0]) if not named else labels
        if labels and len(labels) >= self.count and not (named and set(named[0]) <= set(labels)):
            return list(labels)
        return named[0] if named else None

    @cached_property
    def count(self) -> int:
        """How many outputs the targets call for."""
        numbered = (x for x in self._targets if isinstance(x, int | tuple))
        count = max((len(x) if isinstance(x, tuple) else x + 1 for x in numbered), default=0)
        if count > MAX_CLASSES:
            raise InputError(f"A target is {count - 1:,}. Give the index of an output, from 0.")
        return count


def _indexed(data: UserData, framing: Framing) -> list[tuple[ImageFile, ItemTarget]]:
    return [
        (image_file(path), target)
        for path, target in track(data.files(framing), "Indexing", "files")
    ]


def _check_folders(
    data: UserData, files: list[tuple[ImageFile, ItemTarget]], names: Sequence[str]
) -> None:
    """Where each target's files lie in a folder with a class's name, that must be its name."""
    pairs = {(x.path.parent.name, at) for x, at in files if isinstance(at, int) and at < len(names)}
    by_target = {at: folder for folder, at in pairs}
    if len(by_target) < len(pairs) or is_nameless(names) or {*by_target.values()} - {*names}:
        return
    for at in (at for at in sorted(by_target) if by_target[at] != names[at]):
        raise InputError(
            f"In {data.name}, the files in the folder '{by_target[at]}' have the target {at}, "
            f"which the bundle would call '{names[at]}'. Give it `classes` in the order of its "
            "targets."
        )


def _part(data: UserData, images: list[ImageFile]) -> Part:
    return Part(data.name, images[0].path.parent.parent, partial(list, images))


def _sides_of(data: Any) -> list[Any]:
    """A pair is told from a data set of two items by what it holds."""

    def is_side(each: Any) -> bool:
        is_data = isinstance(each, str | os.PathLike | Dataset | DataLoader) or hasattr(
            each, "features"
        )
        return is_data or (
            isinstance(each, list) and bool(each) and isinstance(each[0], tuple | dict)
        )

    is_pair = isinstance(data, tuple | list) and len(data) == 2 and all(map(is_side, data))
    return [] if data is None else list(data) if is_pair else [data]


def _opened(given: Any, role: str) -> Path | UserData | None:
    if given is None or isinstance(given, str | os.PathLike):
        return None if given is None else Path(given).expanduser()
    return UserData(given, role)
