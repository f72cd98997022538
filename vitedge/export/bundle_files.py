"""What every bundle holds beside its model: the runtime, its script, and the manifest."""

import json
from pathlib import Path
from typing import Any, Protocol

from vitedge.models.card import Card
from vitedge.quant.rules import GraphRules
from vitedge.runtime.deployable import NEW_SETTINGS, Deployment
from vitedge.runtime.hashing import file_sha256
from vitedge.runtime.manifest import (
    FORMAT_VERSION,
    MANIFEST_FILE,
    PLAIN_VERSION,
    RUNTIME_PACKAGE,
    read_manifest,
)
from vitedge.runtime.output_kinds import CLASSES
from vitedge.support.files import write_text
from vitedge.support.sources import runtime_sources
from vitedge.version import __version__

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


def finish_bundle(folder: Path, card: Card, facts: dict[str, Any]) -> None:
    """Add the runtime, and a manifest of all that is then in the folder."""
    (folder / "predict.py").write_text(PREDICT_SCRIPT, encoding="utf-8")
    for name, source in runtime_sources().items():
        if not name.startswith("device/"):
            write_text(folder / RUNTIME_PACKAGE / name, source)
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    has_new_settings = any(key in facts["deployment"] for key in NEW_SETTINGS)
    is_new = has_new_settings or card.has_deployed_filter or card.output_kind != CLASSES
    manifest = {
        "format_version": FORMAT_VERSION if is_new else PLAIN_VERSION,
        "vitedge_version": __version__,
        **facts,
        "hashes": {path.relative_to(folder).as_posix(): file_sha256(path) for path in files},
        **card.model_dump(mode="json"),
    }
    _write_manifest(folder, manifest)


def amend_manifest(folder: Path, facts: dict[str, Any], new_file: str) -> None:
    """Add `facts` of the newest format and one more file, and hash all of its files again."""
    manifest = read_manifest(folder)
    hashes = {name: file_sha256(folder / name) for name in (*manifest["hashes"], new_file)}
    _write_manifest(folder, manifest | facts | {"format_version": FORMAT_VERSION, "hashes": hashes})


def _write_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    (folder / MANIFEST_FILE).write_text(json.dumps(manifest, indent=1), encoding="utf-8")
