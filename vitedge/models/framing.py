"""How the user's images are cut, resized and normalised for a model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from vitedge.runtime.inputs.preprocessing import Preprocessing
from vitedge.support.errors import InputError

RESIZE_MODES = {"squash": "squash", "crop": "cover", "pad": "contain"}
MAX_SIDE = 2048
MAX_REGION_END = 16_384


@dataclass(frozen=True)
class Framing:
    """What the user says of their images. Whatever is None stays as the model has it."""

    roi: Sequence[float] | None = None
    resize: str | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None

    def __post_init__(self) -> None:
        if self.resize not in (None, *RESIZE_MODES):
            raise InputError(f"--resize is '{self.resize}'. Give {', '.join(RESIZE_MODES)}.")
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
        return any(part is not None for part in (self.roi, self.resize, self.mean, self.std))

    def for_new_classes(self) -> "Framing":
        """By default nothing is cropped, as what tells the classes apart may sit at an edge."""
        return replace(self, resize=self.resize or "squash")

    def applied_to(self, own: Preprocessing) -> Preprocessing:
        if self.resize:
            own = replace(own, mode=RESIZE_MODES[self.resize], resize=own.size)
        return replace(
            own,
            roi=own.roi if self.roi is None else tuple(map(float, self.roi)),
            mean=_by_channel(self.mean) or own.mean,
            std=_by_channel(self.std) or own.std,
        )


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
