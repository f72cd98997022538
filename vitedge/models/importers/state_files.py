"""Finding a model's tensors in the files that training scripts save, without running their code.

Of the settings beside them, only those that change a model's answers are read. The others, such as
a learning rate, only shaped the weights.
"""

import re
import zipfile
from argparse import Namespace
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from vitedge.models.framing import Framing
from vitedge.runtime.inputs.preprocessing import PILLOW_FILTERS
from vitedge.support.messages import InputError, log

State = dict[str, Tensor]
Weights = Path | Mapping[str, Any]
# What DataParallel, Lightning modules and averaged copies put in front of the names.
WRAPPERS = ("module", "model", "net", "network")
AVERAGED = ("ema", "model_ema", "ema_model", "state_dict_ema", "ema_state_dict", "ema_net")
CONTAINERS = ("state_dict", "model_state_dict", "model_state", "weights", *WRAPPERS, *AVERAGED)
COMPILED, OUTER = "_orig_mod.", "wrapper."
MAX_NESTING = 6
# What only training keeps, by the first part of its name.
OF_TRAINING = re.compile(
    r"(^|_)(loss(es)?|criterion|metrics?|acc(uracy)?|f1|auc|auroc|confusion|confmat|queue|n_averaged"
    r"|num_updates|initted|steps?|epochs?|decay|(class|pos|sample)_weights?|opt|optim\w*|sched\w*"
    r"|scaler|amp|rng|random|seed|callbacks|loops|history|args|hparams|hyper_parameters)(_|\d*$)",
    re.I,
)
LEVELS_NAME = re.compile(r"(?:^|[._])(mean|std)$")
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


class Inert:
    """Takes the place of any class or function that a pickle names, and only holds its state."""

    state: object = None

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.state = state


def read_weights(given: Weights, whole: Collection[str] = ()) -> State:
    """`FILE#KEY` picks among several copies. Otherwise an averaged one is preferred.

    A set with just the names in `whole` is taken as it is, wrappers and all.
    """
    if not isinstance(given, Path):
        if not (found := dict(_copies(dict(given), (), False, whole))):
            raise InputError("`weights` holds no dictionary of tensors. Give `model.state_dict()`.")
        tensors = found[_choose(found, "", Path(origin_of(given)))]
        return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}
    path, key = file_and_key(given)
    if not (found := dict(_copies(read_content(path), (), bool(key), whole))):
        raise _refusal(path)
    chosen = _choose(found, key, path)
    if others := [place for place in found if place != chosen]:
        log.warning(
            "%s holds several sets of weights, and '%s' was chosen. For another, give %s#%s.",
            *(path, chosen, path.name, others[0]),
        )
    elif chosen:
        log.info("The weights are those under '%s' in %s.", chosen, path)
    return found[chosen]


def file_and_key(given: Path) -> tuple[Path, str]:
    name, _, key = given.name.rpartition("#")
    return (given.with_name(name), key) if name and not given.exists() else (given, "")


def read_content(path: Path, is_lazy: bool = False) -> Any:
    """If it `is_lazy`, a tensor is read only when it is used."""
    if not path.is_file():
        raise InputError(f"The weights file {path} does not exist. Check its path.")
    try:
        return _load(path, is_lazy)
    except Exception as error:  # unpickling damaged bytes can raise nearly anything
        raise _refusal(path) from error


def is_level(name: str, tensor: Tensor) -> bool:
    """Whether it is the mean or the deviation that a module normalises its own pixels with."""
    return bool(LEVELS_NAME.search(name)) and "running_" not in name and tensor.numel() in (1, 3)


def origin_of(weights: Weights) -> str:
    return str(weights) if isinstance(weights, Path) else "`weights`"


def _refusal(path: Path) -> InputError:
    return InputError(
        f"{path} is damaged or holds no plain dictionary of tensors, and vitedge runs no code from "
        "a file. Save `model.state_dict()`, with safetensors or torch.save."
    )


def _load(path: Path, is_lazy: bool) -> Any:
    if path.suffix.lower() == ".safetensors":
        return load_file(path)
    named = ["argparse.Namespace"]
    if is_zipped := zipfile.is_zipfile(path):
        named = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    # Lightning's saved arguments are a kind of dictionary, which the pickle goes on to fill.
    stand_ins = [(OrderedDict if name.endswith("Dict") else Inert, name) for name in named]
    with torch.serialization.safe_globals(list(stand_ins)):
        return torch.load(path, map_location="cpu", weights_only=True, mmap=is_lazy and is_zipped)


def _copies(
    content: Any, place: tuple[str, ...], is_picked: bool, whole: Collection[str]
) -> Iterator[tuple[str, State]]:
    """Each set of weights, with the keys and prefixes that lead to it.

    Whatever lies beside it comes with it, to be used or refused, unless it `is_picked` by its key.
    """
    if not isinstance(content, dict) or len(place) > MAX_NESTING:
        return
    if not content or not all(isinstance(name, str) for name in content):
        return
    of_layers = sum(torch.is_tensor(content[name]) and "." in name for name in content)
    if 2 * of_layers <= len(content) and not all(map(torch.is_tensor, content.values())):
        yield from _nested_copies(content, place, is_picked, whole)
        return
    tensors = _needed(content, whole)
    firsts = {name.partition(".")[0] for name in tensors}
    wrapped = {first: _under(tensors, first) for first in (*WRAPPERS, *AVERAGED) if first in firsts}
    beside = {x: tensors[x] for x in tensors if x.partition(".")[0] not in (*wrapped, "teacher")}
    if sum(map(len, wrapped.values())) > len(beside) and set(tensors) != set(whole):
        for first, inner in wrapped.items():
            joined = inner if is_picked else _joined(inner, beside)
            yield from _copies(joined, (*place, first), is_picked, whole)
    elif tensors:
        yield ".".join(place), tensors


def _nested_copies(
    content: dict[str, Any], place: tuple[str, ...], is_picked: bool, whole: Collection[str]
) -> Iterator[tuple[str, State]]:
    known = [key for key in content if key in CONTAINERS]
    others = [key for key in content if key not in known and not OF_TRAINING.search(key)]
    found = {key: dict(_copies(content[key], (*place, key), is_picked, whole)) for key in known}
    if is_picked or not any(found.values()):
        for key in (*known, *others):
            yield from _copies(content[key], (*place, key), is_picked, whole)
        return
    copies, beside = {at: x for each in found.values() for at, x in each.items()}, State()
    for key in (key for key in others if key != "teacher"):
        if torch.is_tensor(value := content[key]) and value.ndim and not is_level(key, value):
            beside[key] = value
        for at, tensors in _copies(value, (*place, key), is_picked, whole):
            if any(tensors.keys() == each.keys() for each in copies.values()):
                copies[at] = tensors
            else:
                beside |= {f"{key}.{name}": tensors[name] for name in tensors}
    yield from ((at, _joined(tensors, beside)) for at, tensors in copies.items())


def _needed(content: dict[str, Any], whole: Collection[str]) -> State:
    """With any pruning masks applied. A normalisation is left to `recorded`, or to the module."""
    tensors = {x.replace(COMPILED, ""): content[x] for x in content if torch.is_tensor(content[x])}
    if set(tensors) == set(whole):
        return tensors
    for name in [x.removesuffix("_mask") for x in tensors if x.endswith("_mask")]:
        if f"{name}_orig" in tensors:
            tensors[name] = tensors.pop(f"{name}_orig") * tensors.pop(f"{name}_mask")

    def is_needed(name: str) -> bool:
        is_spare = OF_TRAINING.search(name.partition(".")[0])
        return name in whole or not (is_spare or (not whole and is_level(name, tensors[name])))

    return {name: tensors[name] for name in tensors if is_needed(name)}


def _joined(inner: State, beside: State) -> State:
    """Under another name, where the model has a layer of the same one."""
    return inner | {f"{OUTER}{name}" if name in inner else name: beside[name] for name in beside}


def is_matrix(name: str, tensor: Tensor) -> bool:
    """Whether it is the weight of a linear layer."""
    return name.endswith(".weight") and tensor.ndim == 2


def _under(tensors: State, first: str) -> State:
    prefix = f"{first}."
    return {name.removeprefix(prefix): tensors[name] for name in tensors if name.startswith(prefix)}


def _choose(found: dict[str, State], key: str, path: Path) -> str:
    if key:
        fitting = [place for place in found if f"{place}.".startswith(f"{key}.")]
    else:
        fitting = [place for place in found if set(place.split(".")) & set(AVERAGED)] or list(found)
    if len(fitting) != 1:
        raise InputError(
            f"{path} holds weights under {', '.join(repr(place) for place in found)}. Name one "
            f"set, as in --weights {path.name}#{next(iter(found))}."
        )
    return fitting[0]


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
        pairs = zip(given.values(), given, strict=True) if is_by_name else given.items()
        by_output = {str(output): name for output, name in pairs}
        given = [by_output.get(str(at)) for at in range(len(given))]
    return list(given) if given and all(isinstance(each, str) for each in given) else None
