"""Finding a model's tensors in the files that training scripts save, without running their code."""

import zipfile
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from vitedge.support.errors import InputError
from vitedge.support.progress import log

State = dict[str, Tensor]
Weights = Path | Mapping[str, Any]
# What DataParallel, Lightning modules and averaged copies put in front of the names.
WRAPPERS = ("module", "model", "net", "network")
AVERAGED = ("ema", "model_ema", "ema_model", "state_dict_ema", "ema_state_dict", "ema_net")
CONTAINERS = ("state_dict", "model_state_dict", "model_state", "weights", *WRAPPERS, *AVERAGED)
COMPILED, OUTER = "_orig_mod.", "wrapper."
MAX_NESTING = 6


class _Inert:
    """Takes the place of any class or function that a pickle names, and does nothing."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def read_weights(given: Weights, whole: Collection[str] = ()) -> State:
    """`FILE#KEY` picks among several copies. Otherwise an averaged one is preferred.

    A set with just the names in `whole` is taken as it is, wrappers and all.
    """
    if not isinstance(given, Path):
        if not (found := dict(_copies(dict(given), (), False, whole))):
            raise InputError("`weights` holds no dictionary of tensors. Give `model.state_dict()`.")
        tensors = found[_choose(found, "", Path(origin_of(given)))]
        return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}
    name, _, key = given.name.rpartition("#")
    path, key = (given.with_name(name), key) if name and not given.exists() else (given, "")
    if not path.is_file():
        raise InputError(f"The weights file {path} does not exist. Check its path.")
    try:
        found = dict(_copies(_load(path), (), bool(key), whole))
    except Exception as error:  # unpickling damaged bytes can raise nearly anything
        raise _refusal(path) from error
    if not found:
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


def origin_of(weights: Weights) -> str:
    return str(weights) if isinstance(weights, Path) else "`weights`"


def _refusal(path: Path) -> InputError:
    return InputError(
        f"{path} is damaged or holds no plain dictionary of tensors, and vitedge runs no code from "
        "a file. Save `model.state_dict()`, with safetensors or torch.save."
    )


def _load(path: Path) -> Any:
    if path.suffix.lower() == ".safetensors":
        return load_file(path)
    named = ["argparse.Namespace"]
    if zipfile.is_zipfile(path):
        named = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    # Lightning's saved arguments are a kind of dictionary, which the pickle goes on to fill.
    stand_ins = [(OrderedDict if name.endswith("Dict") else _Inert, name) for name in named]
    with torch.serialization.safe_globals(list(stand_ins)):
        return torch.load(path, map_location="cpu", weights_only=True)


def _copies(
    content: Any, place: tuple[str, ...], is_picked: bool, whole: Collection[str]
) -> Iterator[tuple[str, State]]:
    """Each set of weights, with the keys and prefixes that lead to it.

    One that `is_picked` by its key comes without any layers that lie beside it.
    """
    if not isinstance(content, dict) or len(place) > MAX_NESTING:
        return
    if not content or not all(isinstance(name, str) for name in content):
        return
    if not all(map(torch.is_tensor, content.values())):
        known = [key for key in content if key in CONTAINERS]
        for key in known or [key for key in content if "optim" not in key.lower()]:
            yield from _copies(content[key], (*place, key), is_picked, whole)
        return
    tensors = {name.replace(COMPILED, ""): tensor for name, tensor in content.items()}
    firsts = {name.partition(".")[0] for name in tensors}
    wrapped = {first: _under(tensors, first) for first in (*WRAPPERS, *AVERAGED) if first in firsts}
    # Beside the model, a wrapper may hold a little of its own: a loss's class weights, or a head.
    if sum(map(len, wrapped.values())) > len(tensors) / 2 and set(tensors) != set(whole):
        beside = {name for name in tensors if name.partition(".")[0] not in wrapped}
        heads = {
            name.partition(".")[0]
            for name in beside
            if is_matrix(name, tensors[name]) or name.endswith((".bias", ".running_mean"))
        }
        own = {name: tensors[name] for name in sorted(beside) if name.partition(".")[0] in heads}
        for first, inner in wrapped.items():
            # Under another name, where the model has a layer of the same one.
            kept = {f"{OUTER}{name}" if name in inner else name: own[name] for name in own}
            kept = {} if is_picked or 2 * len(own) >= len(inner) else kept
            yield from _copies(inner | kept, (*place, first), is_picked, whole)
    else:
        yield ".".join(place), tensors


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
