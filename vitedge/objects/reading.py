"""How the user prepares their images, read from a transform or their data, and checked."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from vitedge.data.folders import ImageFile, first_picture
from vitedge.data.roles import draw
from vitedge.export.self_test import pictures as drawn_pictures
from vitedge.models.framing import Framing, flag_values, usual_preprocessing
from vitedge.objects.datasets import SAMPLES, Item, UserData, require_pixels
from vitedge.objects.image_store import levels_of
from vitedge.objects.items import Target, image_and_target, read_target
from vitedge.objects.transforms import Transform, Trial, check_pixels, closest, mismatch
from vitedge.runtime.inputs.images import ORIENTATION_TAG, decode
from vitedge.runtime.inputs.preprocessing import Preprocessing
from vitedge.support.errors import InputError
from vitedge.support.progress import log

USUAL_RESIZES = "squash", "crop", "crop:0.875", "pad"


class FramingReading:
    """The first of the `sets` is the one to evaluate with. The others give only their images.

    `read` is what the transform or the data say, and `framing` that with the user's `options`.
    """

    def __init__(self, sets: Sequence[UserData], transform: Any, options: Framing) -> None:
        self._sets, self._explicit = sets, None if transform is None else Transform(transform)
        own = Transform(sets[0].transform) if sets and sets[0].transform else None
        is_random = bool(own and own.augmentation())
        # An explicit transform may stand in for a random one, whose pixels then say nothing.
        self._lead = sets[0] if sets and not is_random else None
        if self._lead and self._lead.varies():
            raise InputError(
                f"Reading {self._lead.name} twice gives different images, so it has a random "
                "augmentation of its own. Give the data set that you evaluate with."
            )
        usable = self._explicit or (own if own and (is_random or own.is_whole) else None)
        self._name = f"{own.name if own else 'The data'} of {sets[0].name}" if sets else ""
        self._delivered = list(_delivered(self._lead)) if self._lead else []
        found = usable.read() if usable else Framing()
        if found.mean is None and (tensors := self._bare_tensors()):
            is_given = options.mean is not None and options.std is not None
            found = Framing(mean=options.mean, std=options.std) if is_given else levels_of(tensors)
        self._of_files = list(_of_files(self._lead)) if self._lead else []
        self._assumes_squash = bool(found) and not (found.resize or options.resize)
        if found and not found.resize:
            found = replace(found, resize=options.resize or "squash")
        if prepared := [*(each.pixels for each in self._delivered), *self._bare_tensors()]:
            channels, *size = prepared[0].shape
            found = replace(
                found, size=found.size or (size[0], size[1]), is_grey=channels == 1 or None
            )
        if self._assumes_squash and any(x.picture.size[::-1] != found.size for x in self._of_files):
            # The data set resizes its files itself, and these show how.
            shapes = [replace(found, resize=each, filter="bilinear") for each in USUAL_RESIZES]
            found, self._assumes_squash = closest(shapes, self._of_files), False
        self.read, self.framing = found, _joined(options, found)

    def check(self, own: Preprocessing, images: Sequence[ImageFile]) -> list[Trial]:
        """Refuse a reading that does not give the user's own pixels. Give what it was tried on."""
        ours = self.read.applied_to(replace(own, roi=None))
        if self._assumes_squash:
            log.warning(
                "Nothing says how the images were brought to their size, so the bundle squashes "
                "each to it. If you crop or pad, give your whole `transform`, or `resize`."
            )
        if any(each.picture.getexif().get(ORIENTATION_TAG, 1) != 1 for each in self._delivered):
            log.warning(
                "Some photos of %s are stored on their side, and it does not turn them upright, "
                "as a bundle does. Train with `ImageOps.exif_transpose`.",
                self._sets[0].name,
            )
        check_pixels(ours, self._delivered, self._name)
        check_pixels(ours, self._of_files, f"What {self._sets[0].name} does" if self._sets else "")
        trials = self._of_files or self._delivered
        if (transform := self._explicit) and not self._bare_tensors():
            explicit = trials_of(transform, images, ours)
            check_pixels(ours, explicit, transform.name)
            trials = trials or explicit
        return trials

    def warn_if_unlike(self, own: Preprocessing) -> None:
        """For a bundle, which keeps its own. It may well have been made smaller."""
        ours, theirs = flag_values(own), flag_values(self.read.applied_to(own))
        if odd := [flag for flag in ("mean", "std", "filter") if ours[flag] != theirs[flag]]:
            log.warning(
                "The bundle prepares images in its own way, with the %s %s, and the data set has "
                "%s. To change the bundle's, give `transform`.",
                *(odd[0], ours[odd[0]], theirs[odd[0]]),
            )

    def _bare_tensors(self) -> list[np.ndarray]:
        """Those of samples whose images cannot be had."""
        bare = (item for each in self._sets for item in each.samples if not item.picture)
        return [require_pixels(image_and_target(item.given)[0]) for item in bare]


def trials_of(
    prepare: Callable[[Image.Image], np.ndarray], images: Sequence[ImageFile], own: Preprocessing
) -> list[Trial]:
    """On a few of the `images` or, with none, on pictures that are drawn for the model's `own`."""
    pictures = [(str(each.path), first_picture(each)) for each in draw(images, SAMPLES)]
    pictures = pictures or [("a drawn picture", each) for each in drawn_pictures(own)]
    return [Trial(name, picture, prepare(picture)) for name, picture in pictures]


def _delivered(data: UserData) -> Iterator[Trial]:
    for number, item in enumerate(data.samples, start=1):
        if (pixels := data.delivered(item)) is None:
            continue
        if item.picture:
            yield Trial(f"its sample {number}", item.picture, pixels, _target_of(item))
        elif not np.array_equal(pixels, require_pixels(image_and_target(item.given)[0])):
            raise mismatch(f"The `collate_fn` of {data.name}", "it changes the pixels")


def _of_files(data: UserData) -> Iterator[Trial]:
    """Its samples from their own files on, and so with whatever it does before its transform."""
    for item in data.samples:
        if item.file and (pixels := data.delivered(item)) is not None and _is_upright(item.file):
            yield Trial(str(item.file), decode(item.file), pixels, _target_of(item))


def _is_upright(file: Path) -> bool:
    with Image.open(file) as header:
        return bool(header.getexif().get(ORIENTATION_TAG, 1) == 1)


def _target_of(item: Item) -> Target:
    return read_target(image_and_target(item.given)[1])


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
