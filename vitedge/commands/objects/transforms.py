"""Reading a user's transform as our preprocessing, by what it does to drawn pictures.

That works for any library's, and for a plain function. Real images then check the reading.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
import torch
from PIL import Image

from vitedge.models.framing import Framing, flag_values, usual_preprocessing
from vitedge.runtime.inputs.images import LUMA_SHARES
from vitedge.runtime.inputs.preprocessing import (
    AREA,
    LINEAR,
    PILLOW_FILTERS,
    Letterbox,
    Preprocessing,
)
from vitedge.support.messages import InputError, first_line

# Of 255, on average over an image. Resizing a tensor differs from Pillow by about a third of it.
MAX_LEVELS_APART = 1.0
RAMP_SIDE, MAX_RESIZED = 256, 4096
REPEATS = 16
# Those of torchvision and timm whose names do not start with "Random".
AUGMENTATIONS = (
    *("ColorJitter", "AutoAugment", "RandAugment", "TrivialAugmentWide", "AugMix"),
    *("AugMixAugment", "GaussianNoise", "ElasticTransform", "ScaleJitter"),
)
# Pillow's come first, and so win a tie.
TRIED_FILTERS = *PILLOW_FILTERS, LINEAR, AREA
LETTERBOXES = [
    Letterbox(None, margin, side, bars_first)
    for side, bars_first in (("round", False), ("floor", False), ("round", True))
    for margin in ("floor", "round", "none")
]
IMAGE_KEYS = "pixel_values", "image", "img", "pixels", "x"


@dataclass(frozen=True)
class Trial:
    """A real image as the bundle reads it, and the `pixels` that the user's code makes of it."""

    name: str
    picture: Image.Image
    pixels: np.ndarray
    target: object = None


class Transform:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    @property
    def name(self) -> str:
        names = [_name_of(step) for step in _steps(self._function)]
        return f"The transform ({', '.join(names)})"

    def __call__(self, picture: Image.Image) -> np.ndarray:
        """With the channels first. There may be only one."""
        return self._run(self._form, picture)

    @property
    def is_whole(self) -> bool:
        """A data set may go on to make the tensor itself."""
        try:
            return self._form is not None
        except InputError:
            return False

    def augmentation(self) -> str | None:
        """The name of what is random in it, if anything is."""
        for step in _steps(self._function):
            name, chance = _name_of(step), getattr(step, "p", None)
            is_named = name.startswith("Random") or name in AUGMENTATIONS
            if chance != 0 and (is_named or (isinstance(chance, float) and chance < 1)):
                return name
        if not self.is_whole:
            return None
        picture = _blotches(96, 64)
        first = self(picture)
        is_steady = all(np.array_equal(self(picture), first) for _ in range(REPEATS))
        return None if is_steady else _name_of(self._function)

    def read(self) -> Framing:
        """One that does not resize gives only its mean and deviation."""
        if name := self.augmentation():
            raise InputError(
                f"The transform has a random augmentation, {name}, and a bundle must prepare each "
                "image in one way. Give the one that you evaluate with, as `transform`."
            )
        levels = self._levels()
        wide, tall, square, larger = (
            self(_blotches(*sides)).shape[1:] for sides in ((96, 64), (80, 112), (64, 64), (96, 96))
        )
        if square != larger:
            return levels
        start = replace(levels, size=(square[0], square[1]), filter=PILLOW_FILTERS[0])
        # One that only resizes the shorter side gives a fixed size for square images alone.
        return self._closest(start, has_any_shape=wide == tall)

    @cached_property
    def _form(self) -> Callable[[Image.Image], Any]:
        """It may take a Pillow image, a tensor as `decode_image` gives it, or an array."""
        function, errors = self._function, []
        forms: list[Callable[[Image.Image], Any]] = [
            function,
            lambda picture: function(torch.from_numpy(np.array(picture)).permute(2, 0, 1)),
            lambda picture: function(image=np.array(picture)),
            lambda picture: function(np.array(picture)),
            lambda picture: function(picture.convert("L")),
        ]
        for form in forms:
            try:
                self._run(form, _blotches(96, 64))
            except Exception as error:  # it is the user's code
                errors.append(first_line(error))
            else:
                return form
        raise InputError(
            f"{self.name} does not turn an image into a tensor of floats ({errors[0]}). Give all "
            "that your model needs, from resizing to normalising."
        )

    def _run(self, form: Callable[[Image.Image], Any], picture: Image.Image) -> np.ndarray:
        pixels = as_pixels(form(picture))
        if pixels is None:
            raise TypeError("it gives something else")
        return pixels

    def _levels(self) -> Framing:
        def centre(colour: tuple[int, int, int]) -> np.ndarray:
            pixels = self(Image.new("RGB", (RAMP_SIDE, RAMP_SIDE), colour))
            return np.broadcast_to(pixels[:, pixels.shape[1] // 2, pixels.shape[2] // 2], 3)

        black, white, red = map(centre, [(0, 0, 0), (255, 255, 255), (255, 0, 0)])
        if not (white > black).all():
            raise mismatch(self.name, "it does not keep white brighter than black")
        if (red > (black + white) / 2).tolist() == [False, False, True]:
            raise mismatch(self.name, "it gives the channels as BGR, and a bundle's are RGB")
        std = 1 / (white - black).astype(np.float64)
        mean, std = self._as_written("mean", -black * std), self._as_written("std", std)
        try:
            return Framing(mean=mean, std=std, is_grey=len(self(_blotches(96, 64))) == 1 or None)
        except InputError as error:
            raise mismatch(self.name, "its mean or deviation is outside 0 to 1") from error

    def _as_written(self, name: str, measured: np.ndarray) -> list[float]:
        """The very numbers that the user gave, where they can be found."""
        for step, key in product(_steps(self._function), (name, f"image_{name}")):
            if np.size(written := getattr(step, key, ())) in (1, 3) and not callable(written):
                written = np.broadcast_to(np.asarray(written, np.float32).flatten(), 3)
                if np.allclose(written, measured, atol=1e-4):
                    return [float(str(each)) for each in written]
        return [float(f"{each:.5g}") + 0.0 for each in measured.round(7)]

    def _closest(self, start: Framing, has_any_shape: bool) -> Framing:
        """Of the framings near the measured scale, the one that gives its pixels."""
        assert start.size
        # Of consecutive shapes, so that one has a margin which libraries round differently.
        side = max(start.size) + 37
        oblongs = [*((side + 41 + at, side) for at in range(6)), (side, 2 * side)]
        pictures = [_blotches(*sides) for sides in (oblongs if has_any_shape else [(side, side)])]
        shapes = [
            replace(start, resize=mode, resized_to=sides, floor_crop=floor)
            for sides in self._scales(start)
            for mode in (("squash", "crop", "pad") if has_any_shape else ("crop",))
            for floor in (False, True)
        ]
        return closest(shapes, [Trial("", picture, self(picture)) for picture in pictures])

    def _scales(self, start: Framing) -> list[tuple[int, int]]:
        """What a square may be resized to before it is cropped, from the slope of a ramp."""
        assert start.size and start.std
        ramp, sides = np.tile(np.arange(RAMP_SIDE, dtype=np.uint8), (RAMP_SIDE, 1)), []
        for axis, levels in enumerate((ramp.T, ramp)):
            pixels = self(Image.fromarray(np.ascontiguousarray(levels)).convert("RGB"))[0]
            line = np.take(pixels, pixels.shape[1 - axis] // 2, 1 - axis) * start.std[0] * 255
            middle = line[len(line) // 4 : len(line) - len(line) // 4]
            slope = np.polyfit(np.arange(len(middle)), middle, 1)[0] if len(middle) > 1 else 0
            sides.append(
                round(RAMP_SIDE / slope) if slope > RAMP_SIDE / MAX_RESIZED else start.size[axis]
            )
        height, width = start.size
        oblong = [
            (side * height // max(start.size), side * width // max(start.size))
            for side in sides[:1]
        ]
        steps = (0, -1, 1)
        found = [(h + x, w + y) for h, w in (tuple(sides), *oblong) for x in steps for y in steps]
        return [each for each in dict.fromkeys([start.size, *found]) if min(each) > 0]


def closest(shapes: list[Framing], trials: list[Trial]) -> Framing:
    """Of the `shapes`, with any filter and any bars, the one that best gives the trials' pixels."""
    assert shapes[0].size
    base = usual_preprocessing(shapes[0].size)

    def error(framing: Framing, count: int = len(trials)) -> float:
        ours = framing.applied_to(base)
        return sum(levels_apart(ours, each.picture, each.pixels) for each in trials[-count:])

    # Bars lie in the last corner, wherever the image is put between them.
    levels = shapes[0].applied_to(base)
    oblong = max(trials[::-1], key=lambda each: max(each.picture.size) / min(each.picture.size))
    corner = 255 * (oblong.pixels[0, -1, -1] * levels.std[0] + levels.mean[0])
    is_mean = abs(oblong.pixels[:, -1, -1] * levels.std[0]).max() < 1 / 255
    padding = "pad" if is_mean else f"pad:{np.clip(round(corner), 0, 255)}"
    boxed = (replace(shapes[0], resize=padding, letterbox=each) for each in LETTERBOXES)
    pads = any(each.resize == "pad" for each in shapes)
    near = sorted([*shapes, *(boxed if pads else ())], key=lambda each: error(each, 2))[:6]
    best = min(near, key=error)
    best = min((replace(best, filter=name) for name in TRIED_FILTERS), key=error)
    return min((replace(each, filter=best.filter) for each in near), key=error)


def first_of(item: Mapping[str, Any], keys: Iterable[str]) -> Any:
    return next((item[key] for key in keys if key in item), None)


def as_pixels(given: Any) -> np.ndarray | None:
    """One prepared image, if that is what a transform or a data set gave."""
    if isinstance(given, Mapping):
        given = first_of(given, IMAGE_KEYS)
    given = given[0] if isinstance(given, list) and len(given) == 1 else given
    if isinstance(given, torch.Tensor) and given.is_floating_point():
        given = given.detach().float().cpu().numpy()
    if not isinstance(given, np.ndarray) or given.dtype.kind != "f":
        return None
    return channels_first(given[0] if given.ndim == 4 and len(given) == 1 else given)


def channels_first(image: np.ndarray) -> np.ndarray | None:
    if image.ndim == 2:
        return image[None]
    if image.ndim == 3 and len(image) in (1, 3):
        return image
    return image.transpose(2, 0, 1) if image.ndim == 3 and image.shape[2] in (1, 3) else None


def levels_apart(ours: Preprocessing, picture: Image.Image, pixels: np.ndarray) -> float:
    """On average, of 255. A model of one channel turns our pixels grey itself."""
    found = ours.apply(picture)
    if found.shape[1:] != pixels.shape[1:]:
        return np.inf
    if len(pixels) == 1:
        found = np.tensordot(LUMA_SHARES, found, 1)
    return float((255 * np.array(ours.std)[:, None, None] * abs(found - pixels)).mean())


def check_pixels(ours: Preprocessing, trials: Iterable[Trial], name: str) -> None:
    for trial in trials:
        image, picture, pixels = trial.name, trial.picture, trial.pixels
        if (apart := levels_apart(ours, picture, pixels)) > MAX_LEVELS_APART:
            if levels_apart(ours, swapped(picture), pixels) <= MAX_LEVELS_APART:
                raise mismatch(name, f"it reads {image} as BGR, and a bundle reads RGB")
            flags = " ".join(f"--{flag} {value}" for flag, value in flag_values(ours).items())
            fault = f"it is {apart:.1f} levels of 255 from"
            if apart == np.inf:
                fault = f"it gives {pixels.shape[1]} x {pixels.shape[2]} px, unlike"
            raise mismatch(name, f"on {image} {fault} the nearest that a bundle can do, {flags}")


def swapped(picture: Image.Image) -> Image.Image:
    return Image.merge("RGB", picture.split()[::-1])


def mismatch(name: str, cause: str) -> InputError:
    return InputError(
        f"{name} does not match our preprocessing: {cause}. A bundle can resize, crop the centre "
        "or pad, and normalise. Give a `transform` that does only that, and move any "
        "other step into the module."
    )


def _steps(transform: Any) -> Iterator[Any]:
    """Those of a composed transform. One that chooses among its own is a step itself."""
    inner: Sequence[Any] = getattr(transform, "transforms", ())
    inner = list(transform) if isinstance(transform, torch.nn.Sequential) else inner
    if not (isinstance(inner, list | tuple) and inner) or _name_of(transform).startswith("Random"):
        yield transform
        return
    for step in inner:
        yield from _steps(step)


def _name_of(step: Any) -> str:
    return str(getattr(step, "__name__", type(step).__name__))


def _blotches(width: int, height: int) -> Image.Image:
    """Grey, so that a transform which makes it so changes nothing. Its edges tell filters apart."""
    cells = np.random.default_rng(0).integers(256, size=(12, 12), dtype=np.uint8)
    return Image.fromarray(cells).resize((width, height), Image.Resampling.NEAREST).convert("RGB")
