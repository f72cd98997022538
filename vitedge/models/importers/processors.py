"""The preprocessing of a Hugging Face image processor, checked against the processor itself."""

from contextlib import suppress
from typing import Any

import numpy as np
import transformers
from PIL import Image

from vitedge.runtime.inputs.preprocessing import Preprocessing
from vitedge.support.errors import InputError, first_line

# From this side up, a processor with a `crop_pct` squashes the image and crops nothing.
UNCROPPED_FROM = 384
# LeViT's processor enlarges its `shortest_edge` by this, and no setting says so.
LEVIT_MARGIN = 256 / 224
# Of 255, on average. Its backends differ from each other by less.
MAX_LEVELS_APART = 2


def find_processor(*places: str) -> tuple[str, Any] | None:
    """The first of these folders or hub ids that has one, and that."""
    for place in places:
        with suppress(OSError, ValueError):
            return place, transformers.AutoImageProcessor.from_pretrained(
                place, trust_remote_code=False
            )
    return None


def preprocessing_of(name: str, processor: Any) -> tuple[Preprocessing, bool]:
    """Ours always gives RGB. The flag says that the processor gives the same pixels as BGR."""
    try:
        settings = processor.to_dict()
        ours, is_bgr = _from_settings(settings), bool(settings.get("do_flip_channel_order"))
        _check(ours, processor, is_bgr, np.shape(settings.get("image_mean")) == (1,))
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"vitedge cannot follow the {type(processor).__name__} of {name} "
            f"({first_line(error)}). Save one that only resizes, crops and normalises."
        ) from error
    return ours, is_bgr


def _from_settings(settings: dict[str, Any]) -> Preprocessing:
    side = settings["size"].get("shortest_edge")
    size = resize = (side, side) if side else _sides(settings["size"])
    mode = "cover" if side else "squash"
    if side and (share := settings.get("crop_pct")):
        mode = "cover" if side < UNCROPPED_FROM else "squash"
        resize = (int(side / share),) * 2 if mode == "cover" else size
    if side and settings.get("image_processor_type", "").startswith("Levit"):
        resize = (int(LEVIT_MARGIN * side),) * 2
    if settings.get("do_center_crop"):
        size = _sides(settings["crop_size"])
    mean, std = np.zeros(3), np.ones(3)
    if settings.get("do_normalize"):
        mean, std = mean + settings["image_mean"], std * settings["image_std"]
    if settings.get("include_top"):
        std = std * settings["image_std"]
    # Our pixels are always scaled to 0..1, so another scale moves into the mean and deviation.
    scale = 255.0
    if settings.get("do_rescale"):
        scale = round(255 * settings["rescale_factor"], 9)
        mean = mean + bool(settings.get("rescale_offset"))
    return Preprocessing(
        size=size,
        resize=resize,
        mode=mode,
        interpolation=Image.Resampling(int(settings["resample"])).name.lower(),
        mean=tuple((mean / scale).tolist()),
        std=tuple((std / scale).tolist()),
        floor_crop=True,
    )


def _sides(size: dict[str, int]) -> tuple[int, int]:
    return size["height"], size["width"]


def _check(ours: Preprocessing, processor: Any, is_bgr: bool, is_grey: bool) -> None:
    blotches = np.random.default_rng(0).integers(256, size=(3, 3, 3), dtype=np.uint8)
    side = max(ours.resize)
    picture = Image.fromarray(blotches).resize((2 * side, side), Image.Resampling.BICUBIC)
    picture = picture.convert("L") if is_grey else picture
    found, expected = ours.apply(picture), np.asarray(processor(picture)["pixel_values"][0])
    expected = expected.repeat(3, axis=0) if len(expected) == 1 else expected
    expected = expected[::-1] if is_bgr else expected
    levels = 255 * np.array(ours.std)[:, None, None]
    if found.shape != expected.shape or abs((found - expected) * levels).mean() > MAX_LEVELS_APART:
        raise ValueError("it gives other pixels than its settings say")
