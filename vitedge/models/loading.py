"""Turning the MODEL that a user names into a model. Each library is imported only if needed."""

import json
from pathlib import Path
from typing import Any

from vitedge.models.checkpoint import CHECKPOINT_FOLDER, STRUCTURE_FILE, load_checkpoint
from vitedge.models.importers.weights import WeightsUnavailableError
from vitedge.models.model import Model
from vitedge.runtime.manifest import MANIFEST_FILE, find_bundle, read_manifest, verified_file
from vitedge.support.errors import InputError, first_line, require_utf8, suggestion
from vitedge.support.progress import log

KINDS_OF_MODEL = "a timm name, a Hugging Face id or folder, torchvision:NAME, or a vitedge bundle"


def load_model(model: str | Path, weights: Path | None = None) -> Model:
    name, path = str(model), Path(model)
    require_utf8(name)
    require_utf8(weights)
    if bundle := find_bundle(model):
        return _from_bundle(bundle, weights)
    if (path / STRUCTURE_FILE).is_file() and not weights:
        is_in_bundle = path.name == CHECKPOINT_FOLDER and (path.parent / MANIFEST_FILE).is_file()
        return _from_bundle(path.parent, None) if is_in_bundle else load_checkpoint(path)
    if name.startswith("torchvision:"):
        from vitedge.models.importers import from_torchvision

        return from_torchvision.load(name, weights)
    if (path / "config.json").is_file():
        return _from_config(name, path / "config.json", f"local-dir:{name}", weights)
    if path.is_file():
        raise InputError(
            f"{name} is a file. Name the model ({KINDS_OF_MODEL}), and give a weights file with "
            "--weights."
        )
    if "/" not in name and _is_timm_name(name):
        from vitedge.models.importers import from_timm

        return from_timm.load(name, weights)
    if path.is_dir():
        raise InputError(f"{name} holds no manifest.json or config.json. Give {KINDS_OF_MODEL}.")
    if "/" not in name:
        raise InputError(f"Unknown model '{name}'.{_close_timm_name(name)} Give {KINDS_OF_MODEL}.")
    if name.count("/") > 1 or name.startswith(("/", ".")):
        raise InputError(f"Unknown model '{name}': there is no such folder. Give {KINDS_OF_MODEL}.")
    name = name.removeprefix("hf-hub:").removeprefix("hf_hub:")
    return _from_config(name, _download_config(name), f"hf-hub:{name}", weights)


def load_model_or_architecture(model: str | Path, weights: Path | None = None) -> Model:
    """For work that needs only the shapes: a timm model stays untrained if it has to."""
    try:
        return load_model(model, weights)
    except WeightsUnavailableError:
        name = str(model)
        if not _is_timm_name(name):
            raise
    from vitedge.models.importers import from_timm

    log.warning("The weights of %s cannot be had, so only its architecture is used.", name)
    return from_timm.untrained(name)


def _from_bundle(bundle: Path, weights: Path | None) -> Model:
    if weights:
        raise InputError(f"{bundle} is a bundle, which has its own weights. Drop --weights.")
    if not (bundle / CHECKPOINT_FOLDER).is_dir():
        raise InputError(
            f"{bundle} has no {CHECKPOINT_FOLDER}/ folder, so it can only be run. "
            "Use the whole bundle, as vitedge wrote it."
        )
    manifest = read_manifest(bundle)
    if manifest.get("cascade"):
        log.warning("%s is a cascade, and only its last stage is used here.", bundle)
    for name in manifest["hashes"]:
        if name.startswith(f"{CHECKPOINT_FOLDER}/"):
            verified_file(bundle, manifest, name)
    return load_checkpoint(bundle / CHECKPOINT_FOLDER)


def _from_config(name: str, path: Path, timm_locator: str, weights: Path | None) -> Model:
    try:
        config: dict[str, Any] = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is not a JSON object ({first_line(error)}). Mend it.") from error
    if "architecture" in config:
        architecture = str(config["architecture"])
        if not _is_timm_name(architecture):
            raise InputError(
                f"{path} names the architecture '{architecture}', which the installed timm lacks."
                f"{_close_timm_name(architecture)} Mend the name, or upgrade timm."
            )
        from vitedge.models.importers import from_timm

        return from_timm.load(name, weights, timm_locator, config.get("model_args"))
    from vitedge.models.importers import from_transformers

    return from_transformers.load(name, config, _licence(name), weights)


def _download_config(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, "config.json"))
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
