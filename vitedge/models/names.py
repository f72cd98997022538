"""Telling a bundle from the other kinds of MODEL, without importing torch."""

from pathlib import Path

from vitedge.runtime.manifest import MANIFEST_FILE

BUNDLE_FOLDER = "bundle"


def find_bundle(model: str | Path) -> Path | None:
    """The bundle that `model` names: the folder itself, or the one in a run folder."""
    for folder in (Path(model), Path(model, BUNDLE_FOLDER)):
        if (folder / MANIFEST_FILE).is_file():
            return folder
    return None
