"""Reading a bundle's manifest, and checking its files against it."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from .errors import InputError, first_line, require_utf8
from .hashing import file_sha256
from .output_kinds import BINARY, EMBEDDING, binary_labels

FORMAT_VERSION = 5
BUNDLE_FOLDER = "bundle"
MANIFEST_FILE = "manifest.json"
MODEL_FILE = "model.onnx"
WEIGHTS_SUFFIX = ".weights"
QUICK_FOLDER = "quick"
RUNTIME_PACKAGE = "vitedge_runtime"
SELF_TEST_FOLDER = "self_test"
INPUT_NAME = "pixels"
OUTPUT_NAME = "logits"
NOVELTY_NAME = "novelty"


def output_name(kind: str) -> str:
    return EMBEDDING if kind == EMBEDDING else OUTPUT_NAME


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
    return upgrade(manifest)


def upgrade(manifest: dict[str, Any]) -> dict[str, Any]:
    """One of any version, as the newest has it."""
    manifest = with_output_kind(manifest)
    if manifest["format_version"] < 5:
        manifest["unknown_rate"] = (manifest.get("familiar") or {}).get("rate")
        if manifest.get("cascade"):  # the manifest's own gate was that of the last stage alone
            manifest["gate"] = manifest["cascade"].pop("gate", None)
    return manifest


def with_output_kind(card: dict[str, Any]) -> dict[str, Any]:
    """Before it had kinds, a lone output was stored as one class, which made every score 1."""
    if "output_kind" in card or len(card.get("labels", ())) != 1:
        return card
    return {**card, "output_kind": BINARY, "labels": binary_labels(card["labels"][0])}


def verified_model(bundle: Path, manifest: dict[str, Any]) -> Path:
    """The ONNX file, once it and any weights beside it match their hashes."""
    for name in manifest["hashes"]:
        if name.endswith(WEIGHTS_SUFFIX):
            verified_file(bundle, manifest, name)
    return verified_file(bundle, manifest, MODEL_FILE)


def quick_bundle(bundle: Path, manifest: dict[str, Any]) -> Path:
    """The bundle of a cascade's quick stage, once it is known to be the one that belongs here."""
    return verified_file(bundle, manifest, f"{QUICK_FOLDER}/{MANIFEST_FILE}").parent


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
