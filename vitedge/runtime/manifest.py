"""Reading a bundle's manifest, and checking its files against their hashes."""

from __future__ import annotations

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from .errors import InputError, first_line, require_utf8

FORMAT_VERSION = 6
BUNDLE_FOLDER = "bundle"
MANIFEST_FILE = "manifest.json"
WEIGHTS_SUFFIX = ".weights"
QUICK_FOLDER = "quick"
RUNTIME_PACKAGE = "vitedge_runtime"
SELF_TEST_FOLDER = "self_test"
INPUT_NAME = "pixels"
OUTPUT_NAME = "logits"
NOVELTY_NAME = "novelty"
SCORE_NAME, MAP_NAME = "score", "map"
MODEL_CARD_FILE = "MODEL_CARD.md"


def file_sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


def content_key(*parts: object) -> str:
    """A cache key: the hash of everything that a result depends on."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()


def read_versioned_json(path: Path, newest: int) -> dict[str, Any]:
    """Read one of our JSON files. Refuse one that is damaged, or of a format after `newest`."""
    try:
        record: dict[str, Any] = json.loads(path.read_bytes())
        is_newer = record["format_version"] > newest
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{path} is missing or damaged ({first_line(error)}). Copy or make it again."
        ) from error
    if is_newer:
        raise InputError(
            f"{path} has format version {record['format_version']}, and this release reads up to "
            f"{newest}. Upgrade vitedge."
        )
    return record


def find_bundle(model: str | os.PathLike[str]) -> Path | None:
    """The bundle that `model` names: the folder itself, or the one in a run folder."""
    if not isinstance(model, (str, os.PathLike)):
        raise InputError(f"The bundle is given as a {type(model).__name__}. Give its path.")
    for folder in (Path(model), Path(model, BUNDLE_FOLDER)):
        if (folder / MANIFEST_FILE).is_file():
            return folder
    return None


def read_manifest(bundle: Path) -> dict[str, Any]:
    require_utf8(bundle)
    path = bundle / MANIFEST_FILE
    manifest = read_versioned_json(path, FORMAT_VERSION)
    for key, kind in (("labels", list), ("preprocessing", dict), ("hashes", dict)):
        if not isinstance(manifest.get(key), kind):
            raise InputError(f"{path} lacks usable `{key}`. Copy or make the bundle again.")
    try:
        return upgrade(manifest)
    except (AttributeError, TypeError) as error:
        raise damaged_manifest(bundle, error) from error


def upgrade(manifest: dict[str, Any]) -> dict[str, Any]:
    """One of any version, as the newest has it."""
    version, manifest = manifest["format_version"], upgrade_card(manifest)
    if version < 5:
        manifest["unknown_rate"] = (manifest.get("familiar") or {}).get("rate")
        if manifest.get("cascade"):  # the manifest's own gate was that of the last stage alone
            manifest["gate"] = manifest["cascade"].pop("gate", None)
    if version < 6:
        others = {"multi-label": ("labels", OUTPUT_NAME), "embedding": ("vector", "embedding")}
        decoder, output = others.get(str(manifest.get("output_kind")), ("one class", OUTPUT_NAME))
        outputs = [output, NOVELTY_NAME] if manifest.get("familiar") else [output]
        manifest.update(model_file="model.onnx", decoder=decoder, outputs=outputs)
    return manifest


def upgrade_card(card: dict[str, Any]) -> dict[str, Any]:
    """The part that a manifest shares with a checkpoint. Steps show what it did not yet record."""
    steps, earlier = {name for step in card.get("steps", ()) for name in step}, {}
    if "probe" in steps:
        earlier["probed_on"] = card.get("fitted_on", [])
    if steps & {"probe", "finetune"}:
        earlier["was_trained_elsewhere"] = False
    # Before it had kinds, a lone output was stored as one class, which made every score 1.
    if "output_kind" not in card and len(card["labels"]) == 1:
        card = {**card, "output_kind": "binary", "labels": binary_labels(card["labels"][0])}
    return {**earlier, **card}


def inner_bundles(bundle: Path, manifest: dict[str, Any]) -> list[Path]:
    """Those of the models that run before its own, once they are known to belong here."""
    folders = [QUICK_FOLDER] if manifest.get("cascade") else []
    return [verified_file(bundle, manifest, f"{x}/{MANIFEST_FILE}").parent for x in folders]


def model_files(manifest: dict[str, Any]) -> list[str]:
    """The file that runs, and then any weights beside it."""
    beside = [name for name in manifest["hashes"] if Path(name).suffix == WEIGHTS_SUFFIX]
    return [manifest["model_file"], *(name for name in beside if "/" not in name)]


def damaged_manifest(bundle: Path, error: Exception) -> InputError:
    return InputError(
        f"{bundle / MANIFEST_FILE} is damaged ({first_line(error)}). Copy or make the bundle again."
    )


def external_weights(model_file: Path) -> list[Path]:
    """The external weight files, which only a model of over 2 GiB has."""
    return sorted(model_file.parent.glob(f"*{WEIGHTS_SUFFIX}"))


def model_bytes(model_file: Path) -> int:
    return sum(path.stat().st_size for path in (model_file, *external_weights(model_file)))


def verified_file(bundle: Path, manifest: dict[str, Any], name: str) -> Path:
    """The path of one of the bundle's files, once its hash matches the manifest."""
    path = bundle / name
    if not path.is_file():
        raise InputError(f"{path} is missing. Copy the whole bundle again.")
    if file_sha256(path) != manifest["hashes"].get(name):
        raise InputError(
            f"{path} does not match the hash in {MANIFEST_FILE}: it is damaged or was replaced. "
            "Copy or make the bundle again."
        )
    return path


def binary_labels(name: str) -> list[str]:
    """The two classes of a lone output. One that is only numbered has the classes 0 and 1."""
    return ["0", "1"] if name in ("0", "LABEL_0") else [f"not {name}", name]
