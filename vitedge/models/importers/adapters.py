"""LoRA adapters (Hu et al., 2021) as peft saves them, merged into the weights of their base."""

import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from vitedge.models.importers.state_files import State, Weights, read_weights
from vitedge.support.errors import InputError, first_line
from vitedge.support.progress import log

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILES = "adapter_model.safetensors", "adapter_model.bin"
PREFIX = "base_model.model."
BASE_FILES = "model*.safetensors", "pytorch_model*.bin"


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
    weight = _tensors(adapter).get(f"{PREFIX}{head}.weight")
    return None if weight is None else len(weight)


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
