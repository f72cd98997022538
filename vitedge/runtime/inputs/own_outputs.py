"""Telling what vitedge wrote from the user's images, wherever the two lie together."""

from __future__ import annotations

import re
from pathlib import Path

from ..cache import is_marked
from ..manifest import BUNDLE_FOLDER, MANIFEST_FILE, MODEL_FILE, RUNTIME_PACKAGE

STATE_FOLDER = ".vitedge"
PICTURES_FOLDER = "pictures"
PICTURE_NAME = re.compile(r"(flip|tokens|mistake)(-\d+)+\.jpg")


def is_bundle(folder: Path) -> bool:
    """A damaged one too, which may have lost any one of its files."""
    marks = MANIFEST_FILE, MODEL_FILE, RUNTIME_PACKAGE, "predict.py"
    return sum((folder / name).exists() for name in marks) >= len(marks) - 1


def is_run(folder: Path) -> bool:
    """A copy may lack the hidden state."""
    has_results = (folder / "results.json").exists()
    return (folder / STATE_FOLDER).is_dir() or (has_results and is_bundle(folder / BUNDLE_FOLDER))


def is_run_picture(file: Path) -> bool:
    is_named_so = file.parent.name == PICTURES_FOLDER and PICTURE_NAME.fullmatch(file.name)
    return bool(is_named_so) and is_run(file.parent.parent)


def holds_own_images(folder: Path) -> bool:
    """A bundle has those of its self-test, and the cache has frames of clips."""
    return is_marked(folder) or is_bundle(folder)
