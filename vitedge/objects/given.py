"""What the user's data sets and transform come to: parts of files, a framing, and a check of it."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from vitedge.data.folders import ImageFile, first_picture, image_file
from vitedge.data.layouts import Data, Part, parts_of
from vitedge.data.roles import draw
from vitedge.export.self_test import pictures as drawn_pictures
from vitedge.models.framing import Framing, flag_values, usual_preprocessing
from vitedge.objects.datasets import SAMPLES, UserData, require_pixels
from vitedge.objects.image_store import levels_of
from vitedge.objects.items import Target, image_and_target, label_of
from vitedge.objects.transforms import Transform, check_pixels, mismatch
from vitedge.runtime.inputs.images import ORIENTATION_TAG
from vitedge.runtime.inputs.preprocessing import Preprocessing
from vitedge.runtime.output_kinds import MULTI_LABEL
from vitedge.support.errors import InputError
from vitedge.support.progress import log, track

MAX_CLASSES = 1_000_000
Sample = tuple[str, Image.Image, np.ndarray]


class GivenObjects:
    """`sides` are the data, or the pair that trains and scores. Any of them may be a path.

    `framing` is the user's own options, with all that their transform says.
    """

    def __init__(
        self, sides: Sequence[Any], calibration: Any, transform: Any, options: Framing
    ) -> None:
        roles = ["training", "scoring"] if len(sides) == 2 else ["data"] * len(sides)
        self._sides = [_opened(*each) for each in zip(sides, roles, strict=True)]
        self._calibration = _opened(calibration, "calibration")
        # The side that scores comes first, as its transform is the one to evaluate with.
        every = [*reversed(self._sides), self._calibration]
        self._sets = [each for each in every if isinstance(each, UserData)]
        self._random = [each for each in self._sets if _augmentation(each)]
        steady = [each for each in self._sets if each not in self._random]
        own = next(filter(None, (each.transform for each in (*steady, *self._random))), None)
        if self._sets and self._sets[0] in steady and self._sets[0].varies():
            raise InputError(
                f"Reading {self._sets[0].name} twice gives different images, so it has a random "
                "augmentation of its own. Give the data set that you evaluate with."
            )
        self._is_explicit = transform is not None
        chosen = own if transform is None else transform
        self._transform = None if chosen is None else Transform(chosen)
        self._read = self._reading(options)
        self.framing = _joined(options, self._read)
        for each in self._random:
            log.info("The images of %s are read without its %s.", each.name, _augmentation(each))

    def parts(
        self, labels: Sequence[str] | None, label_column: str | None, output: str | None
    ) -> tuple[Data | None, Path | Part | None, list[str]]:
        """The data, the images that calibrate, and the names of the targets in their order."""
        files = {each: each.files(self._read) for each in self._sets}
        targets = [target for side in self._sides for _, target in files.get(side, ())]
        names = self._names(labels, targets)
        is_one_hot = output != MULTI_LABEL and all(
            sum(x) == 1 for x in targets if isinstance(x, tuple)
        )

        def part(side: Any, is_labelled: bool = True) -> Part:
            if isinstance(side, Path):
                return parts_of(side, label_column, output)[1]
            found = [
                image_file(path).labelled(
                    label_of(target, names, is_one_hot) if is_labelled else ""
                )
                for path, target in track(files[side], "Indexing")
            ]
            return Part(side.name, found[0].path.parent.parent, partial(list, found))

        calibration = self._calibration
        if isinstance(calibration, UserData):
            calibration = part(calibration, is_labelled=False)
        if len(self._sides) < 2 and not any(isinstance(each, UserData) for each in self._sides):
            return next(iter(self._sides), None), calibration, []
        *train, score = map(part, self._sides)
        return (train[0] if train else None, score), calibration, names

    def check(self, own: Preprocessing, images: Sequence[ImageFile]) -> None:
        """Refuse a reading that does not give the user's own pixels, on real images."""
        ours = self._read.applied_to(replace(own, roi=None))
        if self._assumes_squash:
            log.warning(
                "Nothing says how the images were brought to their size, so the bundle squashes "
                "each to it. If you crop or pad, give your whole `transform`, or `resize`."
            )
        for each in self._sets:
            if any(
                item.picture and item.picture.getexif().get(ORIENTATION_TAG, 1) != 1
                for item in each.samples
            ):
                log.warning(
                    "Some photos of %s are stored on their side, and it does not turn them "
                    "upright, as a bundle does. Train with `ImageOps.exif_transpose`.",
                    each.name,
                )
            if each not in self._random:
                name = Transform(each.transform).name if each.transform else "The data"
                check_pixels(ours, _delivered(each), f"{name} of {each.name}")
        if (transform := self._transform) and self._is_explicit and not self._has_only_tensors:
            pictures = [(str(each.path), first_picture(each)) for each in draw(images, SAMPLES)]
            pictures = pictures or [("a drawn picture", each) for each in drawn_pictures(ours)]
            check_pixels(ours, ((*each, transform(each[1])) for each in pictures), transform.name)

    @property
    def _has_only_tensors(self) -> bool:
        return any(each.samples[0].picture is None for each in self._sets)

    def _reading(self, options: Framing) -> Framing:
        found = self._transform.read() if self._transform else Framing()
        prepared = [each.delivered(item) for each in self._sets for item in each.samples]
        size = next((x.shape[1:] for x in prepared if x is not None), None)
        if self._has_only_tensors:
            bare = (item for each in self._sets for item in each.samples if not item.picture)
            tensors = [require_pixels(image_and_target(item.given)[0]) for item in bare]
            if found.mean is None:
                is_given = options.mean is not None and options.std is not None
                found = (
                    Framing(mean=options.mean, std=options.std) if is_given else levels_of(tensors)
                )
        self._assumes_squash = bool(found) and not (found.resize or options.resize)
        if found and not found.resize:
            sides = size and (size[0], size[1])
            found = replace(found, size=sides or None, resize=options.resize or "squash")
        return found

    def _names(self, labels: Sequence[str] | None, targets: Sequence[Target]) -> list[str]:
        """A target is the index of an output, unless the data set's names are among `labels`."""
        named = [
            each.classes for each in self._sides if isinstance(each, UserData) and each.classes
        ]
        if any(each != named[0] for each in named):
            odd = sorted(set(named[0]) ^ set(named[-1])) or named[0]
            raise InputError(
                f"The two data sets number their classes differently, as for '{odd[0]}'. Give both "
                "the same classes, in the same order."
            )
        count = max(
            (
                len(x) if isinstance(x, tuple) else x + 1
                for x in targets
                if isinstance(x, int | tuple)
            ),
            default=0,
        )
        if labels and len(labels) >= count and not (named and set(named[0]) <= set(labels)):
            return list(labels)
        return named[0] if named else list(map(str, range(min(count, MAX_CLASSES))))


def sides_of(data: Any) -> list[Any]:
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


def _opened(given: Any, role: str) -> Any:
    if given is None or isinstance(given, str | os.PathLike):
        return given and Path(given).expanduser()
    return UserData(given, role)


def _augmentation(data: UserData) -> str | None:
    return Transform(data.transform).augmentation() if data.transform else None


def _delivered(data: UserData) -> Iterator[Sample]:
    for number, item in enumerate(data.samples, start=1):
        if (pixels := data.delivered(item)) is None:
            continue
        if item.picture:
            yield f"its sample {number}", item.picture, pixels
        elif not np.array_equal(pixels, require_pixels(image_and_target(item.given)[0])):
            raise mismatch(f"The `collate_fn` of {data.name}", "it changes the pixels")


def _joined(options: Framing, read: Framing) -> Framing:
    """Options may add a region, or another size. They may not contradict the transform."""
    base = usual_preprocessing(read.size or (224, 224))
    said, wanted = flag_values(ours := read.applied_to(base)), flag_values(options.applied_to(ours))
    for flag in ("resize", "filter", "mean", "std"):
        if (
            getattr(options, flag) is not None
            and getattr(read, flag) is not None
            and said[flag] != wanted[flag]
        ):
            raise InputError(
                f"`{flag}` is {wanted[flag]}, and the transform has {said[flag]}. Give only one."
            )
    joined = replace(
        options, **{key: value for key, value in vars(read).items() if value is not None}
    )
    if options.size in (None, read.size):
        return joined
    assert options.size
    resized_to = ours.at_size(*options.size).resize if read.resized_to else None
    return replace(joined, size=options.size, resized_to=resized_to)
