"""How the user prepares their images, read from a transform or their data, and checked.

Their own module is the oracle: the same real files must get the same answers from ours. Each export
then proves that the bundle's file answers as our model does.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from vitedge.commands.objects.datasets import (
    SAMPLES,
    Item,
    ItemTarget,
    UserData,
    image_and_target,
    read_target,
    require_pixels,
)
from vitedge.commands.objects.image_store import levels_of
from vitedge.commands.objects.transforms import Transform, Trial, check_pixels, closest, mismatch
from vitedge.data.folders import ImageFile, first_picture
from vitedge.data.labels import matching_outputs
from vitedge.data.roles import draw
from vitedge.data.synthetic import pictures as drawn_pictures
from vitedge.models.framing import Framing, flag_values, usual_preprocessing
from vitedge.models.importers.from_module import OnPixels, plain_copy
from vitedge.models.model import Model
from vitedge.models.spec import ModelSpec
from vitedge.runtime.inputs.images import ORIENTATION_TAG, decode
from vitedge.runtime.inputs.preprocessing import Preprocessing
from vitedge.support.messages import InputError, first_line, log
from vitedge.tasks.task import CLASSES

USUAL_RESIZES = "squash", "crop", "crop:0.875", "pad"
# Of a chance, or of a unit vector. From the same pixels, and from those that each side prepares.
MAX_APART, MAX_APART_FROM_FILES = 0.01, 0.1
NEARLY_ALL = 0.85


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


def _target_of(item: Item) -> ItemTarget:
    return read_target(image_and_target(item.given)[1])


def _joined(options: Framing, read: Framing) -> Framing:
    """Options may add a region, or another size. They may not contradict the transform."""
    base = usual_preprocessing(read.size or (224, 224))
    said, wanted = flag_values(ours := read.applied_to(base)), flag_values(options.applied_to(ours))
    for flag in ("resize", "filter", "mean", "std"):
        both_say = getattr(options, flag) is not None and getattr(read, flag) is not None
        if both_say and said[flag] != wanted[flag]:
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


def check_answers(
    spec: ModelSpec,
    model: Model,
    trials: list[Trial] | None,
    images: Sequence[ImageFile],
    target_names: Sequence[str],
) -> None:
    """Without `trials` of the user's own preparing, both get our pixels."""
    card = model.card
    framing = replace(card.preprocessing, roi=None) if trials else card.preprocessing
    trials = trials or trials_of(framing.apply, images, framing)
    if trials[0].pixels.shape[1:] != framing.size:
        return  # the user has asked for a model of another size
    theirs = _run_theirs(spec, pixels := np.stack([each.pixels for each in trials]))
    same = _run(model.network, pixels.repeat(3 // pixels.shape[1], 1))
    own = _run(model.network, np.stack([framing.apply(each.picture) for each in trials]))
    if theirs is None or (spec.output and not card.labels):
        return  # its classifier may have been dropped
    expected = _scores(theirs, model, may_be_chances=True)
    apart, from_files = (abs(_scores(x, model) - expected).max(1) for x in (same, own))
    if apart.max() > MAX_APART:
        raise InputError(
            f"On {trials[apart.argmax()].name}, a score of {spec.name} is {apart.max():.2f} from "
            "that of our copy of it, from the same pixels. What it does must not depend on the "
            "pixels' values or on chance, and it must end in logits or in chances."
        )
    if np.median(from_files) > MAX_APART_FROM_FILES:
        raise InputError(
            f"On {trials[from_files.argmax()].name}, a score of {spec.name} is "
            f"{from_files.max():.2f} from the bundle's. They part in the preprocessing, whose "
            "small differences this model magnifies. Resize with Pillow, as the bundle does."
        )
    if card.output_kind == CLASSES:
        _check_class_order(spec, model, trials, expected.argmax(1), target_names)


def _run_theirs(spec: ModelSpec, pixels: np.ndarray) -> np.ndarray | None:
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        module, errors = plain_copy(spec.module, spec.weights), []
        for takes_grey in (False, True):
            try:
                return _run(OnPixels(module, takes_grey), pixels)
            except Exception as error:  # it is the user's code
                errors.append(error)
    if spec.framing.size:
        return None  # it runs only at its own size, and ours has been resized
    raise InputError(f"{spec.name} does not run on real images ({first_line(errors[0])}).")


@torch.no_grad()
def _run(module: torch.nn.Module, pixels: np.ndarray) -> np.ndarray:
    return np.asarray(module(torch.tensor(pixels, dtype=torch.float32)), np.float64)


def _scores(outputs: np.ndarray, model: Model, may_be_chances: bool = False) -> np.ndarray:
    are_chances = may_be_chances and model.card.ended_in_activation and outputs.min() >= 0
    return model.card.task.chances(outputs, bool(are_chances))


def _check_class_order(
    spec: ModelSpec, model: Model, trials: list[Trial], outputs: np.ndarray, names: Sequence[str]
) -> None:
    """A module that gives its data set's own targets must have those targets' names."""
    labels, pairs = model.card.labels, zip(trials, outputs.tolist(), strict=True)
    hits = [(x, at) for x, at in pairs if isinstance(x.target, int) and x.target == at < len(names)]
    known = matching_outputs(names, labels, model.card.synsets)
    misnamed = [(x, at) for x, at in hits if known[names[at]] and at not in known[names[at]]]
    if len(trials) > 3 and len(hits) >= NEARLY_ALL * len(trials) and len(misnamed) > 1:
        trial, at = misnamed[0]
        raise InputError(
            f"{spec.name} rightly gives {trial.name} the output {at}, which the data set calls "
            f"'{names[at]}' and the bundle would call '{labels[at]}'. Give `labels` in the order "
            "of the data set's targets."
        )
