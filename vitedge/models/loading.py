"""Turning the MODEL that a user names into a model. Each library is imported only if needed."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from vitedge.models.card import Card, read_problem_type
from vitedge.models.framing import Framing
from vitedge.models.importers.state_files import Weights
from vitedge.models.importers.weights import (
    ADAPTER_CONFIG,
    ADAPTER_FILES,
    WeightsUnavailableError,
    adapter_in,
    base_of,
    read_config,
)
from vitedge.models.model import CHECKPOINT_FOLDER, STRUCTURE_FILE, Model, load_checkpoint
from vitedge.runtime.errors import require_utf8
from vitedge.runtime.manifest import MANIFEST_FILE, find_bundle, read_manifest, verified_file
from vitedge.support.messages import InputError, VitedgeError, first_line, log, suggestion

KINDS_OF_MODEL = "a timm name, a Hugging Face id or folder, torchvision:NAME, or a vitedge bundle"
SEGMENTER_ENDING = "ForSemanticSegmentation"
ONLY_LAST_STAGE = "%s is a cascade, and only its last stage is used here."


def load_model(
    model: str | Path, weights: Weights | None = None, framing: Framing | None = None
) -> Model:
    """The `framing` only fills in what the model's files leave open."""
    name = str(model)
    require_utf8(name)
    require_utf8(weights if isinstance(weights, Path) else "")
    if adapter := adapter_in(weights):
        weights = None
    elif adapter := adapter_in(Path(name)):
        name = base_of(adapter)
    try:
        loaded = _load(name, weights, framing or Framing(), adapter)
    except (VitedgeError, OSError):
        raise
    except Exception as error:  # each library fails in ways of its own
        raise InputError(
            f"{name} cannot be imported ({type(error).__name__}: {first_line(error)}). Choose a "
            "model of a family that vitedge takes, or build it in Python and give the module."
        ) from error
    loaded.card.framing_is_assumed |= weights is not None
    return loaded


def _load(name: str, weights: Weights | None, framing: Framing, adapter: Path | None) -> Model:
    path, is_changed = Path(name), weights is not None or adapter is not None
    if bundle := find_bundle(name):
        return _from_bundle(bundle, is_changed)
    if (path / STRUCTURE_FILE).is_file() and not is_changed:
        is_in_bundle = path.name == CHECKPOINT_FOLDER and (path.parent / MANIFEST_FILE).is_file()
        return _from_bundle(path.parent, False) if is_in_bundle else load_checkpoint(path)
    if name.startswith("torchvision:"):
        from vitedge.models.importers import from_torchvision

        if adapter:
            raise InputError(f"An adapter for {name} is read only from Python. Give the module.")
        return from_torchvision.load(name, weights)
    if (path / "config.json").is_file():
        return _from_config(name, path / "config.json", "local-dir", weights, framing, adapter)
    if path.is_file() and path.suffix.lower() == ".onnx":
        from vitedge.models.importers import from_onnx

        return from_onnx.load(path, framing.size, is_changed)
    if path.is_file():
        raise InputError(
            f"{name} is a file. Name the model ({KINDS_OF_MODEL}), and give a weights file with "
            "--weights."
        )
    if "/" not in name and _is_timm_name(name):
        return _from_timm(name, weights, None, None, framing, adapter)
    if path.is_dir():
        raise InputError(f"{name} holds no manifest.json or config.json. Give {KINDS_OF_MODEL}.")
    check_model_name(name)
    name = name.removeprefix("hf-hub:").removeprefix("hf_hub:")
    if (config := _download_config(name)).name == ADAPTER_CONFIG and not adapter:
        return _load(base_of(config.parent), weights, framing, config.parent)
    return _from_config(name, config, "hf-hub", weights, framing, adapter)


def check_model_name(name: str, lead: str = "") -> None:
    """Refuse one that can name no model, with no need to load any. `lead` opens the message."""
    if Path(name).expanduser().exists() or name.startswith("torchvision:") or _is_hub_id(name):
        return
    if "/" in name:
        why = ": there is no such folder."
    elif _is_timm_name(name):
        return
    else:
        why = f".{_close_timm_name(name)}"
    raise InputError(f"{lead}Unknown model '{name}'{why} Give {KINDS_OF_MODEL}.")


def _from_timm(
    name: str,
    weights: Weights | None,
    locator: str | None,
    arguments: dict[str, Any] | None,
    framing: Framing,
    adapter: Path | None,
) -> Model:
    from vitedge.models.importers import from_timm

    model = from_timm.load(name, weights, locator, arguments, framing.size, adapter)
    model.card.framing_is_assumed = adapter is not None
    return model


def _is_hub_id(name: str) -> bool:
    return name.count("/") == 1 and not name.startswith(("/", "."))


def load_model_or_architecture(
    model: str | Path, weights: Weights | None = None, framing: Framing | None = None
) -> Model:
    """For work that needs only the shapes: a timm model stays untrained if it has to."""
    try:
        return load_model(model, weights, framing)
    except WeightsUnavailableError:
        name = str(model)
        if not _is_timm_name(name):
            raise
    from vitedge.models.importers import from_timm

    log.warning("The weights of %s cannot be had, so only its architecture is used.", name)
    return from_timm.untrained(name)


def _from_bundle(bundle: Path, has_other_weights: bool) -> Model:
    if has_other_weights:
        raise InputError(f"{bundle} is a bundle, which has its own weights. Drop --weights.")
    if not (bundle / CHECKPOINT_FOLDER).is_dir():
        raise InputError(
            f"{bundle} has no {CHECKPOINT_FOLDER}/ folder, so it can only be run. "
            "Use the whole bundle, as vitedge wrote it."
        )
    manifest = read_manifest(bundle)
    if manifest.get("cascade"):
        log.warning(ONLY_LAST_STAGE, bundle)
    for name in manifest["hashes"]:
        if name.startswith(f"{CHECKPOINT_FOLDER}/"):
            verified_file(bundle, manifest, name)
    model = load_checkpoint(bundle / CHECKPOINT_FOLDER)
    # A run's last step adds these to the manifest, after the checkpoint is written.
    names = "fitted_on", "marks", "group_by", "gate", "unknown_rate", "thresholds"
    added = {name: manifest[name] for name in names if name in manifest}
    try:
        return Model(model.network, Card.model_validate(model.card.model_dump() | added))
    except ValidationError as error:
        raise InputError(
            f"{bundle / MANIFEST_FILE} has no usable `{error.errors()[0]['loc'][0]}`. Copy or make "
            "the bundle again."
        ) from error


def _from_config(
    name: str,
    path: Path,
    timm_source: str,
    weights: Weights | None,
    framing: Framing,
    adapter: Path | None,
) -> Model:
    config = read_config(path)
    if "architecture" in config:
        architecture = str(config["architecture"])
        if not _is_timm_name(architecture):
            raise InputError(
                f"{path} names the architecture '{architecture}', which the installed timm lacks."
                f"{_close_timm_name(architecture)} Mend the name, or upgrade timm."
            )
        model = _from_timm(
            name, weights, f"{timm_source}:{name}", config.get("model_args"), framing, adapter
        )
        read_problem_type(model.card, config.get("problem_type"))
        return model
    from vitedge.models.importers import from_transformers

    if adapter or not (config.get("architectures") or [""])[0].endswith(SEGMENTER_ENDING):
        return from_transformers.load(name, config, _licence(name), weights, framing, adapter)
    from vitedge.models.importers import from_module

    module, prepared = from_transformers.load_segmenter(name, config, weights, framing)
    size = framing.size or prepared.preprocessing.size
    card = (model := from_module.load(module, None, size)).card
    card.preprocessing = prepared.preprocessing.at_size(*size)
    card.framing_is_assumed, card.skips_mask_zero = not prepared.is_own, prepared.reduces_labels
    card.source.name, card.source.licence = name, _licence(name)
    return model


def _download_config(name: str) -> Path:
    """That of an adapter, with its other files beside it, or else that of the model."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, GatedRepoError

    def fetch(file: str) -> Path | None:
        with suppress(EntryNotFoundError):  # offline, that is any file which is not in the cache
            return Path(hf_hub_download(name, file))
        return None

    try:
        if not (adapter := fetch(ADAPTER_CONFIG)):
            return Path(hf_hub_download(name, "config.json"))
        if not any(map(fetch, ADAPTER_FILES)):
            raise InputError(f"The adapter {name} has no {' and no '.join(ADAPTER_FILES)}.")
        for file in ("config.json", "preprocessor_config.json"):
            fetch(file)
        return adapter
    except GatedRepoError as error:
        raise InputError(
            f"{name} is a gated model. Accept its terms on its page at huggingface.co, and then "
            "log in with `hf auth login`."
        ) from error
    except (OSError, ValueError) as error:
        raise InputError(
            f"Unknown model '{name}': there is no such folder, and huggingface.co did not serve "
            f"it. Check the name and the connection. MODEL is {KINDS_OF_MODEL}."
        ) from error


def _licence(name: str) -> str | None:
    from huggingface_hub import hf_hub_download, metadata_load

    is_local = Path(name).is_dir()
    try:
        card = Path(name, "README.md") if is_local else hf_hub_download(name, "README.md")
        licence = (metadata_load(card) or {}).get("license")
    except (OSError, ValueError):
        return None
    return str(licence) if licence else None


def _is_timm_name(name: str) -> bool:
    import timm

    return name in timm.list_models() or name in timm.list_pretrained()


def _close_timm_name(name: str) -> str:
    import timm

    return suggestion(name, timm.list_pretrained() if "." in name else timm.list_models())
