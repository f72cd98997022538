"""What every bundle holds beside its model: the runtime, its script, and the manifest."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from vitedge.models.card import Card, public_name
from vitedge.quant.rules import GraphRules
from vitedge.runtime.deployable import Deployment
from vitedge.runtime.hashing import file_sha256
from vitedge.runtime.manifest import (
    FORMAT_VERSION,
    MANIFEST_FILE,
    QUICK_FOLDER,
    RUNTIME_PACKAGE,
    quick_bundle,
    read_manifest,
    verified_file,
)
from vitedge.support.errors import InputError
from vitedge.support.files import write_text
from vitedge.support.sources import runtime_sources
from vitedge.version import __version__

PREDICT_FILE = "predict.py"
PREDICT_SCRIPT = f'''\
"""Classify images: python predict.py IMAGE... It needs NumPy, Pillow and an engine.

For a camera loop, `from predict import Predictor`. See MODEL_CARD.md.
"""

import sys
from pathlib import Path

BUNDLE = Path(__file__).resolve().parent
sys.path.insert(0, str(BUNDLE))

from {RUNTIME_PACKAGE}.inference import predictor, script


class Predictor(predictor.Predictor):
    def __init__(self, bundle=BUNDLE, **options):
        super().__init__(bundle, **options)


if __name__ == "__main__":
    sys.exit(script.main(BUNDLE))
'''


class BundleTarget(Protocol):
    """What a bundle needs to know of its target."""

    @property
    def name(self) -> str: ...
    @property
    def rules(self) -> GraphRules: ...
    @property
    def is_arm(self) -> bool: ...
    def deployment(self, float32_layers: list[str]) -> Deployment: ...
    def check_graph(self, model_file: Path) -> dict[str, int]: ...


def card_of_a_new_file(card: Card) -> Card:
    """With nothing that was derived from another file, and no path of the user's."""
    source = card.source.model_copy(update={"name": public_name(card.source.name)})
    derived = dict.fromkeys(("gate", "unknown_rate", "thresholds"))
    return card.model_copy(update=derived | {"source": source, "steps": without_paths(card.steps)})


def without_paths(record: Any) -> Any:
    """Of steps, or of a recipe. Only a student's `model` can be one."""
    return renaming_students(record, public_name)


def renaming_students(record: Any, rename: Callable[[str], str]) -> Any:
    if isinstance(record, list):
        return [renaming_students(each, rename) for each in record]
    if not isinstance(record, dict):
        return record
    if isinstance(student := record.get("student"), dict):
        return {"student": student | {"model": rename(student["model"])}}
    return {key: renaming_students(value, rename) for key, value in record.items()}


def finish_bundle(folder: Path, card: Card, facts: dict[str, Any]) -> None:
    """Add the runtime, and a manifest of all that is then in the folder."""
    _write_runtime(folder)
    _write_manifest(folder, facts | {"hashes": _hashes(folder)} | card.model_dump(mode="json"))


def amend_manifest(folder: Path, facts: dict[str, Any], files_changed: bool = False) -> None:
    manifest = read_manifest(folder) | facts
    _write_manifest(folder, manifest | {"hashes": _hashes(folder)} if files_changed else manifest)


def copy_bundle(bundle: Path, folder: Path, with_checkpoint: bool = True) -> None:
    """The same model, with all that was derived from it, and with this release's runtime."""
    manifest = read_manifest(bundle)
    for name in manifest["hashes"]:
        if not (folder / name).resolve().is_relative_to(folder.resolve()):
            raise InputError(f"{bundle / MANIFEST_FILE} lists a file outside it. Make it again.")
        top = name.partition("/")[0]
        is_written_anew = top in (QUICK_FOLDER, RUNTIME_PACKAGE, PREDICT_FILE)
        if not is_written_anew and (with_checkpoint or top != "checkpoint"):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(verified_file(bundle, manifest, name), folder / name)
    if manifest.get("cascade"):
        copy_bundle(quick_bundle(bundle, manifest), folder / QUICK_FOLDER, with_checkpoint)
    _write_runtime(folder)
    card = Card.model_validate(manifest)
    public = card_of_a_new_file(card).model_dump(mode="json", include={"source", "steps"})
    facts = manifest | card.model_dump(mode="json") | public | {"hashes": _hashes(folder)}
    _write_manifest(folder, facts | {"recipe": without_paths(manifest["recipe"])})


def _write_runtime(folder: Path) -> None:
    write_text(folder / PREDICT_FILE, PREDICT_SCRIPT)
    for name, source in runtime_sources().items():
        if not name.startswith("device/"):
            write_text(folder / RUNTIME_PACKAGE / name, source)


def _hashes(folder: Path) -> dict[str, str]:
    files = sorted(x for x in folder.rglob("*") if x.is_file() and x != folder / MANIFEST_FILE)
    return {path.relative_to(folder).as_posix(): file_sha256(path) for path in files}


def _write_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    versions = {"format_version": FORMAT_VERSION, "vitedge_version": __version__}
    write_text(folder / MANIFEST_FILE, json.dumps(versions | manifest | versions, indent=1))
