"""Loading a file's tensors or an adapter into an architecture, and reading how that was changed.

LoRA adapters (Hu et al., 2021) as peft saves them, merged into the weights of their base.
"""

import json
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn

from vitedge.models.importers.common import LUMA
from vitedge.models.importers.state_files import OUTER, State, Weights, is_matrix, read_weights
from vitedge.support.messages import InputError, first_line, log

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILES = "adapter_model.safetensors", "adapter_model.bin"
PREFIX = "base_model.model."
BASE_FILES = "model*.safetensors", "pytorch_model*.bin"


class WeightsUnavailableError(InputError):
    """The architecture is known, but its pretrained weights cannot be had."""


def class_count(tensors: dict[str, Tensor], head: str) -> int | None:
    weight = tensors.get(f"{head}.weight")
    return None if weight is None else len(weight)


def as_architecture(tensors: State, module: nn.Module, head: str, origin: str) -> State:
    """Under the architecture's own names, with a replaced head as its `head`, and taking colour."""
    refuse_adapter_tensors(tensors, origin)
    tensors = with_prefix_of(tensors, wanted := module.state_dict())
    if all(name in tensors or name.startswith(f"{head}.") for name in wanted):
        known = {*wanted, f"{head}.weight", f"{head}.bias"}
        surplus = [name for name in tensors if name not in known]
        own = wanted.get(f"{head}.weight")
        inputs = getattr(module, "head_hidden_size", None) if own is None else own.shape[1]
        tensors = with_plain_head(tensors, surplus, head, inputs, origin)
    first = next(
        (name for name in wanted if wanted[name].ndim == 4 and name.endswith("weight")), ""
    )
    if first in tensors and tensors[first].shape[1:2] == (1,) and wanted[first].shape[1] == 3:
        log.info("%s takes one channel, so images are turned grey in its first layer.", origin)
        tensors = tensors | {first: tensors[first] * LUMA.view(1, 3, 1, 1)}
    return tensors


def refuse_adapter_tensors(tensors: State, origin: str) -> None:
    if any(".lora_" in name for name in tensors):
        raise InputError(
            f"{origin} holds LoRA matrices, but not the `lora_alpha` that scales them. Give the "
            "folder that peft's `save_pretrained` writes, or save after `merge_and_unload()`."
        )


def with_prefix_of(tensors: State, wanted: State) -> State:
    """A wrapper puts a name of its own before those of the model, such as `backbone.`."""
    first, others = next(iter(wanted), ""), list(wanted)[1:4]
    for name in [] if first in tensors else tensors:
        old, new = name.removesuffix(first), first.removesuffix(name)
        old, new = (old, "") if old != name else ("", new)
        if (old or new).endswith(".") and all(old + x.removeprefix(new) in tensors for x in others):
            renamed = {key: new + key.removeprefix(old) for key in tensors if key.startswith(old)}
            renamed = {key: each for key, each in renamed.items() if old or each in wanted}
            taken = set(renamed.values())
            return {
                renamed.get(key, OUTER + key if key in taken else key): tensor
                for key, tensor in tensors.items()
            }
    return tensors


def with_plain_head(
    tensors: State, surplus: list[str], head: str, inputs: int | None, origin: str
) -> State:
    """The `surplus` tensors may be a head of the user's own. Only one linear layer can be read."""
    if not (matrices := [name for name in surplus if is_matrix(name, tensors[name])]):
        return tensors
    layer = matrices[0].removesuffix(".weight")
    is_alone = (
        set(surplus) <= {f"{layer}.weight", f"{layer}.bias"} and f"{head}.weight" not in tensors
    )
    if not is_alone or tensors[matrices[0]].shape[1] != inputs:
        raise InputError(
            f"{origin} has layers of its own, such as '{layer}', and weights alone do not say what "
            "runs between them. Check that MODEL is the right architecture. If so, build the model "
            "in Python, and give that to `vitedge.export_model` or `vitedge.compress`. To load "
            "only what is under one name, write FILE#NAME."
        )
    log.warning(
        "The head of %s is taken to be the linear layer '%s', with at most dropout before it. If "
        "it has an activation there, give the model itself, from Python.",
        *(origin, layer),
    )
    weight = tensors[f"{layer}.weight"]
    own = {"weight": weight, "bias": tensors.get(f"{layer}.bias", weight.new_zeros(len(weight)))}
    body = {name: tensor for name, tensor in tensors.items() if name not in surplus}
    return body | {f"{head}.{name}": tensor for name, tensor in own.items()}


def size_from_positions(
    patches: int, patch: int, size: tuple[int, int] | None, origin: str
) -> tuple[int, int]:
    """The input size that a position table is for. Only the user's `size` can give its shape."""
    if size and (size[0] // patch) * (size[1] // patch) == patches:
        return size
    if patches < 1 or (side := math.isqrt(patches)) ** 2 != patches:
        raise InputError(
            f"{origin} has positions for {patches} patches of {patch} px, which make no square. "
            "Give the size that it was trained at, as --size HEIGHTxWIDTH."
        )
    log.info("By its position table, %s was trained at %d px.", origin, side * patch)
    return side * patch, side * patch


def fill(module: nn.Module, tensors: dict[str, Tensor], path: str) -> None:
    wanted = module.state_dict()
    if _is_renamed_copy(tensors, wanted):
        log.warning("%s names its tensors differently; they were matched by order and shape.", path)
        tensors = dict(zip(wanted, tensors.values(), strict=True))
    faults = [f"it lacks '{name}'" for name in wanted if name not in tensors]
    faults += [f"'{name}' has no place in it" for name in tensors if name not in wanted]
    faults += [
        f"'{name}' is {list(tensors[name].shape)}, not {list(tensor.shape)}"
        for name, tensor in wanted.items()
        if name in tensors and tensors[name].shape != tensor.shape
    ]
    if faults:
        more = f", and {len(faults) - 1} more faults" if len(faults) > 1 else ""
        raise InputError(
            f"{path} does not fit this architecture: {faults[0]}{more}. "
            "Name the architecture that the weights were trained as."
        )
    module.load_state_dict(tensors)


def _is_renamed_copy(tensors: dict[str, Tensor], wanted: dict[str, Tensor]) -> bool:
    """Another library's port: no name in common, but the same kinds and shapes in order."""

    def outline(state: dict[str, Tensor]) -> list[tuple[str, torch.Size]]:
        return [(name.rpartition(".")[2], tensor.shape) for name, tensor in state.items()]

    return tensors.keys().isdisjoint(wanted) and outline(tensors) == outline(wanted)


def adapter_in(given: Weights | None) -> Path | None:
    """The folder of an adapter, given that or its weights."""
    if not isinstance(given, Path):
        return None
    folder = given.parent if given.name in ADAPTER_FILES else given
    return folder if (folder / ADAPTER_CONFIG).is_file() else None


def base_of(adapter: Path) -> str:
    """A base that lies beside it comes before the one that it names, which may have moved."""
    if (adapter / "config.json").is_file() and any(any(adapter.glob(x)) for x in BASE_FILES):
        return str(adapter)
    base = read_config(adapter / ADAPTER_CONFIG).get("base_model_name_or_path")
    if not isinstance(base, str) or not base or adapter_in(Path(base)):
        raise InputError(
            f"The adapter in {adapter} does not name a usable base model. Give the base as MODEL, "
            f"with --weights {adapter}."
        )
    return base


@contextmanager
def without_adapter(name: str) -> Iterator[str]:
    """A folder of only the base's files, as transformers would apply an adapter that it finds."""
    if not adapter_in(Path(name)):
        yield name
        return
    with TemporaryDirectory() as folder:
        for path in Path(name).iterdir():
            if not path.name.startswith("adapter_"):
                Path(folder, path.name).symlink_to(path.absolute())
        yield folder


def adapter_classes(adapter: Path, head: str) -> int | None:
    """The width of a head that was saved whole, among `modules_to_save`."""
    return class_count(_tensors(adapter), PREFIX + head)


def merged(module: Any, adapter: Path) -> Any:
    import peft

    if (kind := read_config(adapter / ADAPTER_CONFIG).get("peft_type")) != "LORA":
        raise InputError(
            f"The adapter in {adapter} is of the kind {kind}, and vitedge reads only LoRA. Merge "
            "it with `merge_and_unload()`, and save the model."
        )
    try:
        with warnings.catch_warnings(action="ignore"):
            config: Any = peft.PeftConfig.from_pretrained(str(adapter))
            config.megatron_config = None  # it would import a module that the file names
            tensors = _with_current_names(_tensors(adapter), config, module)
            adapted = peft.PeftModel(module, config)
            report: Any = peft.set_peft_model_state_dict(adapted, tensors)
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        raise _misfit(adapter, first_line(error)) from error
    if odd := [*report.unexpected_keys, *(key for key in report.missing_keys if ".lora_" in key)]:
        raise _misfit(adapter, f"'{odd[0]}' is missing, or has no place")
    log.info("The LoRA adapter in %s is merged into its base.", adapter)
    return adapted.merge_and_unload().eval()


def _with_current_names(tensors: State, config: Any, module: Any) -> State:
    """transformers 5 renamed a ViT's layers, and peft does not. The `config` is changed to suit."""
    if not hasattr(module, "base_model_prefix"):
        return tensors
    from peft.utils.other import get_pattern_key
    from transformers.conversion_mapping import get_model_conversion_mapping

    rules, layers = get_model_conversion_mapping(module), dict(module.named_modules())
    renamed, targets = {}, {}
    for key, tensor in tensors.items():
        name = old = key.removeprefix(PREFIX)
        for rule in rules if old.partition(".lora_")[0] not in layers else ():
            name = rule.rename_source_key(name)[0]
        renamed[PREFIX + name] = tensor
        if ".lora_" in name:
            targets[name.partition(".lora_")[0]] = old.partition(".lora_")[0]
    if all(new == old for new, old in targets.items()):
        return tensors
    config.target_modules = set(targets)
    config.layers_to_transform = None
    config.layers_pattern = None
    for setting in ("rank_pattern", "alpha_pattern"):
        given = getattr(config, setting)
        keys = {new: get_pattern_key(given, old) for new, old in targets.items()}
        setattr(config, setting, {new: given[key] for new, key in keys.items() if key in given})
    return renamed


def _misfit(adapter: Path, cause: str) -> InputError:
    return InputError(
        f"The adapter in {adapter} does not fit its base ({cause}). Give the model that it was "
        f"trained on as MODEL, with --weights {adapter}."
    )


def read_config(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is not a JSON object ({first_line(error)}). Mend it.") from error


def _tensors(adapter: Path) -> State:
    files = [adapter / name for name in ADAPTER_FILES]
    return read_weights(next(filter(Path.is_file, files), files[0]))
