"""What a training script saved beside its weights, of the things that change a model's answers.

Its other settings, such as a learning rate, only shaped those weights.
"""

import re
from argparse import Namespace
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vitedge.models.framing import Framing
from vitedge.models.importers.state_files import (
    LEVELS_NAME,
    MAX_NESTING,
    Inert,
    Weights,
    file_and_key,
    is_level,
    origin_of,
    read_content,
)
from vitedge.runtime.inputs.resizing import PILLOW_FILTERS
from vitedge.support.errors import InputError
from vitedge.support.progress import log

SECTIONS = (
    *("args", "hyper_parameters", "hparams", "config", "cfg", "opt", "options", "settings"),
    *("params", "meta", "metadata", "data", "dataset", "data_config", "preprocessing", "transform"),
)
ARCHITECTURE = "arch", "architecture", "model", "model_name", "backbone"
SIZE = "img_size", "image_size", "input_size", "imgsz"
LABELS = "class_to_idx", "label2id", "idx_to_class", "id2label", "classes", "class_names", "labels"
LEVELS = [(f"{x}mean", f"{x}std") for x in ("", "img_", "image_", "norm_", "normalize_", "pixel_")]
# They act on the answers or the pixels, in a way that only the user's code knows.
UNFOLLOWED = re.compile(r"(\w+_)?(thresholds?|temperature)|bgr|is_bgr|channel_order")
Settings = Mapping[Any, Any]


@dataclass(frozen=True)
class Recorded:
    """`arguments` are timm's. If it `normalises_inside`, the `framing` has the module's buffers."""

    architecture: str | None = None
    arguments: dict[str, Any] = field(default_factory=dict)
    labels: list[str] | None = None
    framing: Framing = field(default_factory=Framing)
    normalises_inside: bool = False

    def beneath(self, given: Framing, origin: str) -> Framing:
        """The user's options come first. A module that normalises was given levels of 0 to 1."""
        own = self.framing
        for name, plain in (("mean", 0), ("std", 1)) if self.normalises_inside else ():
            levels, inside = getattr(given, name), getattr(own, name)
            if levels and not (
                np.allclose(levels, plain) or np.allclose(levels, inside, atol=1e-4)
            ):
                raise InputError(
                    f"{origin} normalises its own pixels, with the {name} "
                    f"{','.join(f'{x:.4g}' for x in inside)} that it holds, and --{name} differs. "
                    "Drop --mean and --std. If both apply, give the module itself, from Python."
                )
            given = replace(given, **{name: inside})
        taken = {x: y for x, y in vars(own).items() if y is not None and getattr(given, x) is None}
        if taken:
            log.info("%s records the %s, which is used.", origin, ", ".join(taken))
        return replace(given, **taken)


def recorded(weights: Weights) -> Recorded:
    path, key = file_and_key(weights) if isinstance(weights, Path) else (None, "")
    content: Any = read_content(path, is_lazy=True) if path else weights
    sections, origin = list(_sections(content, 0)), origin_of(weights)
    for name, value in content.items() if sections and not key else ():
        is_off = value is None or value is False or str(value).lower() == "rgb"
        if UNFOLLOWED.fullmatch(str(name)) and not is_off:
            raise InputError(
                f"{origin} records `{name}`, and nothing says how your code applies that. Give the "
                "module itself from Python or, to take only the weights, write FILE#KEY."
            )

    def first(names: tuple[str, ...], kind: Any) -> Any:
        values = (section.get(name) for section in sections for name in names)
        return next((each for each in values if isinstance(each, kind) and each), None)

    inside = _buffers(content, origin)
    size, share = first(SIZE, int | list | tuple), first(("crop_pct",), float)
    pooling, name = first(("gp", "global_pool"), str), first(("interpolation",), str)
    try:
        framing = Framing(
            **(inside or _levels(sections)),
            size=size and tuple(np.resize(np.ravel(size)[-2:], 2).tolist()),
            filter=name if name in PILLOW_FILTERS else None,
            resize=share and f"crop:{share:g}",
        )
    except (InputError, TypeError, ValueError) as error:
        raise InputError(
            f"{origin} records a size or a normalisation that cannot be used ({error}) Save only "
            "`model.state_dict()`, and give those as options."
        ) from error
    arguments = dict(first(("model_kwargs",), dict) or {})
    arguments |= {"global_pool": pooling} if pooling else {}
    labels = _labels(first(LABELS, list | tuple | dict))
    return Recorded(first(ARCHITECTURE, str), arguments, labels, framing, bool(inside))


def _sections(content: Any, depth: int) -> Iterator[Settings]:
    content = content.state if isinstance(content, Inert) else content
    content = vars(content) if isinstance(content, Namespace) else content
    if isinstance(content, Mapping) and depth < MAX_NESTING:
        yield content
        for name in SECTIONS:
            yield from _sections(content.get(name), depth + 1)


def _levels(sections: list[Settings]) -> dict[str, Any]:
    for pair in ([section.get(x) for x in names] for section in sections for names in LEVELS):
        if all(isinstance(each, list | tuple | float | torch.Tensor) for each in pair):
            return _as_shares(*pair)
    return {}


def _buffers(content: Any, origin: str) -> dict[str, Any]:
    """Those that lie among the model's own tensors."""

    def found_in(holder: Any, depth: int) -> Iterator[tuple[str, Any]]:
        is_dictionary = isinstance(holder, Mapping) and depth < MAX_NESTING
        for name, value in holder.items() if is_dictionary else ():
            if not torch.is_tensor(value):
                yield from found_in(value, depth + 1)
            elif is_level(str(name), value) and any(".weight" in str(x) for x in holder):
                yield name, value

    found = dict(found_in(content, 0))
    kinds = {name: LEVELS_NAME.findall(name)[0] for name in found}
    levels = {kind: found[name] for name, kind in kinds.items()}
    agree = all(torch.equal(found[name], levels[kind]) for name, kind in kinds.items())
    if levels and not (len(levels) == 2 and agree):
        raise InputError(
            f"{origin} holds '{min(found)}', and nothing says how your code applies that. Give the "
            "module itself, from Python."
        )
    return _as_shares(levels["mean"], levels["std"]) if levels else {}


def _as_shares(mean: Any, std: Any) -> dict[str, Any]:
    """Some libraries keep them in levels of 255."""
    mean, std = (torch.as_tensor(each).detach().double().flatten() for each in (mean, std))
    scale = 255 if max(*mean, *std) > 1 else 1
    return {x: [round(y / scale, 7) for y in z.tolist()] for x, z in (("mean", mean), ("std", std))}


def _labels(given: Any) -> list[str] | None:
    """From a list of names, or a dictionary between names and outputs in either direction."""
    if isinstance(given, dict):
        is_by_name = all(isinstance(x, str) and isinstance(y, int) for x, y in given.items())
        by_output = (
            {str(y): x for x, y in given.items()}
            if is_by_name
            else {str(x): y for x, y in given.items()}
        )
        given = [by_output.get(str(at)) for at in range(len(given))]
    return list(given) if given and all(isinstance(each, str) for each in given) else None
