"""How the user's images are cut, resized and normalised for a model."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from vitedge.runtime.inputs.preprocessing import FILTERS, Letterbox, Preprocessing
from vitedge.support.messages import InputError

RESIZE_MODES = {"squash": "squash", "crop": "cover", "pad": "contain"}
RESIZE_PATTERN = r"pad(:(1?\d?\d|2[0-4]\d|25[0-5]))?|(squash|crop)(:(0?\.[1-9]\d*|1(\.0*)?))?"
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CLIP_MEAN, CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
USUAL_LEVELS = (
    ((0.0,), (1.0,)),
    ((0.5,), (0.5,)),
    (IMAGENET_MEAN, IMAGENET_STD),
    (CLIP_MEAN, CLIP_STD),
)
MAX_SIDE, MIN_TILE = 2048, 16
MAX_REGION_END = 16_384


@dataclass(frozen=True)
class Framing:
    """What the user says of their images. Whatever is None stays as the model has it.

    `resize` may be `crop:SHARE` or `pad:LEVEL`. Only a transform gives the four before `tile`.
    """

    roi: Sequence[float] | None = None
    resize: str | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    size: tuple[int, int] | None = None
    filter: str | None = None
    bits: int | None = None
    resized_to: tuple[int, int] | None = None
    floor_crop: bool | None = None
    letterbox: Letterbox | None = None
    is_grey: bool | None = None
    tile: int | None = None

    def __post_init__(self) -> None:
        if self.resize is not None and not re.fullmatch(RESIZE_PATTERN, self.resize):
            raise InputError(
                f"--resize is '{self.resize}'. Give {', '.join(RESIZE_MODES)}, or crop with the "
                "share of the side that it keeps, as in crop:0.875, or pad with a grey level of 0 "
                "to 255, as in pad:0."
            )
        if self.filter not in (None, *FILTERS):
            raise InputError(f"--filter is '{self.filter}'. Give one of {', '.join(FILTERS)}.")
        if self.bits is not None and not 8 <= self.bits <= 16:
            raise InputError(f"--bits is {self.bits}. Give 8 to 16, such as 12.")
        if self.tile is not None and not MIN_TILE <= self.tile <= MAX_REGION_END:
            raise InputError(f"--tile is {self.tile}. Give {MIN_TILE} to {MAX_REGION_END} px.")
        if self.size and not (
            len(self.size) == 2 and 1 <= min(self.size) <= max(self.size) <= MAX_SIDE
        ):
            raise InputError(f"--size is out of range. Give sides of 1 to {MAX_SIDE} px.")
        for name, levels in (("mean", self.mean), ("std", self.std)):
            if levels is None:
                continue
            if len(levels) not in (1, 3) or not all(0 <= level <= 1 for level in levels):
                raise InputError(
                    f"--{name} is {_listed(levels)}. Give one value or three (R,G,B) from 0 to 1; "
                    "divide levels of 255 by 255."
                )
        if self.std is not None and min(self.std) == 0:
            raise InputError("--std holds a 0, which nothing can be divided by. Give above 0.")
        if self.roi is not None and not _is_region(self.roi):
            raise InputError(
                f"--roi is {_listed(self.roi)}. Give LEFT,TOP,WIDTH,HEIGHT inside the image: in "
                f"whole pixels up to {MAX_REGION_END}, or as shares such as 0.25,0,0.5,1."
            )

    def __bool__(self) -> bool:
        return any(part is not None for part in vars(self).values())

    def for_new_classes(self) -> "Framing":
        """By default nothing is cropped, as what tells the classes apart may sit at an edge."""
        return replace(self, resize=self.resize or "squash")

    def applied_to(self, own: Preprocessing) -> Preprocessing:
        own = own.at_size(*self.size) if self.size else own
        if self.resize:
            mode, _, share = self.resize.partition(":")
            if mode == "pad":
                bars = replace(self.letterbox or Letterbox(), level=int(share) if share else None)
                own, share = replace(own, letterbox=bars), ""
            height, width = (math.floor(side / float(share or 1)) for side in own.size)
            own = replace(own, mode=RESIZE_MODES[mode], resize=self.resized_to or (height, width))
        if (self.tile or own.tile) and (own.mode, own.resize) != ("squash", own.size):
            if self.resize:
                raise InputError("--tile covers the whole frame, so it takes no --resize.")
            own = replace(own, mode="squash", resize=own.size)
        return replace(
            own,
            roi=own.roi if self.roi is None else tuple(map(float, self.roi)),
            mean=_by_channel(self.mean) or own.mean,
            std=_by_channel(self.std) or own.std,
            interpolation=self.filter or own.interpolation,
            bits=self.bits or own.bits,
            tile=self.tile or own.tile,
            floor_crop=own.floor_crop if self.floor_crop is None else self.floor_crop,
        )

    def describe_assumed(self, name: str, used: Preprocessing, size_is_known: bool) -> str | None:
        """What was `used` without the user's having said so, as the flags that would change it."""
        values = flag_values(used)
        assumed = [flag for flag in values if getattr(self, flag) is None]
        if not (assumed := [flag for flag in assumed if flag != "size" or not size_is_known]):
            return None
        return (
            f"Nothing records how the images of {name} were prepared, so this is assumed: "
            f"{' '.join(f'--{flag} {values[flag]}' for flag in assumed)}. If it was trained "
            "otherwise, it loses accuracy. Give the right values or, from Python, your `transform`."
        )


def flag_values(used: Preprocessing) -> dict[str, str]:
    mode = next(name for name in RESIZE_MODES if RESIZE_MODES[name] == used.mode)
    share = (
        ""
        if used.resize == used.size
        else f":{math.floor(1e4 * used.size[0] / used.resize[0]) / 1e4:g}"
    )
    if mode == "pad" and used.letterbox.level is not None:
        share = f":{used.letterbox.level}"
    levels = {"mean": _listed(used.mean), "std": _listed(used.std)}
    return {
        "size": "{}x{}".format(*used.size),
        "resize": mode + share,
        "filter": used.interpolation,
    } | levels


def usual_preprocessing(size: tuple[int, int]) -> Preprocessing:
    """For a model that comes with none."""
    return Preprocessing(size, size, "squash", "bilinear", IMAGENET_MEAN, IMAGENET_STD)


def _is_region(roi: Sequence[float]) -> bool:
    if len(roi) != 4 or not all(map(math.isfinite, roi)) or min(roi) < 0 or min(roi[2:]) == 0:
        return False
    end = max(roi[0] + roi[2], roi[1] + roi[3])
    if max(roi) <= 1:
        return end <= 1 + 1e-9
    return end <= MAX_REGION_END and all(value == int(value) for value in roi)


def _by_channel(levels: Sequence[float] | None) -> tuple[float, ...]:
    return tuple(map(float, levels)) * (3 // len(levels)) if levels else ()


def _listed(values: Sequence[float]) -> str:
    return ",".join(f"{value:g}" for value in values)
