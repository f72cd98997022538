"""The one rule for which files are inputs. What vitedge wrote among them is not."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Iterator, Sequence

from PIL import Image

from ..cache import is_marked
from ..engines import ONNXRUNTIME
from ..errors import InputError, log
from ..manifest import BUNDLE_FOLDER, MANIFEST_FILE, RUNTIME_PACKAGE
from .images import DECODING_ERRORS

STATE_FOLDER = ".vitedge"
PICTURES_FOLDER = "pictures"
PICTURE_NAME = re.compile(r"(flip|tokens|mistake)(-\d+)+\.jpg")
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".pbm", ".pnm"),
)
CLIP_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".mts", ".wmv")
INPUT_SUFFIXES = IMAGE_SUFFIXES + CLIP_SUFFIXES
# Pictures that Pillow may not know as such.
UNREAD_SUFFIXES = (
    *(".heic", ".heif", ".avif", ".jxl", ".gif", ".exr", ".hdr", ".pam", ".dcm", ".dicom", ".svg"),
    *(".raw", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".rw2", ".raf", ".npy"),
)


def is_bundle(folder: Path) -> bool:
    """A damaged one too, which may have lost any one of its files."""
    marks = MANIFEST_FILE, ONNXRUNTIME.model_file, RUNTIME_PACKAGE, "predict.py"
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


def is_hidden(name: str) -> bool:
    """True for what file managers, archivers and notebooks leave in a folder."""
    return name.startswith(".") or name == "__MACOSX"


def is_clip(path: Path) -> bool:
    return path.suffix.lower() in CLIP_SUFFIXES


def find_inputs(folder: Path, other_sides: Sequence[Path] = ()) -> list[Path]:
    found = inputs_below(folder, other_sides)
    if not found:
        raise InputError(
            f"{folder} holds no images. Use JPEG, PNG, BMP, TIFF, WebP or PPM files, or clips."
        )
    return found


def inputs_below(folder: Path, other_sides: Sequence[Path] = ()) -> list[Path]:
    """Every image below `folder`, sorted; or, if there is none, every clip.

    A phone keeps a clip beside each live photo, so the two are never mixed. No link is followed
    into `other_sides`, which are the other parts of a split.
    """
    files = sorted(_files_below(folder, other_sides))
    images = [path for path in files if path.suffix.lower() in IMAGE_SUFFIXES]
    clips = [path for path in files if is_clip(path)]
    if images and clips:
        why = "clips count only where there is no image"
        log.warning("%s is left out (%d such): %s.", clips[0], len(clips), why)
    others: dict[str, list[Path]] = {}
    for path in files:
        if path.suffix.lower() not in INPUT_SUFFIXES:
            others.setdefault(path.suffix.lower(), []).append(path)
    if left := [path for alike in others.values() if _is_picture(alike[0]) for path in alike]:
        why = "convert it to PNG, or give it the ending of its format"
        log.warning("%s is left out (%d such): %s.", left[0], len(left), why)
    return images or clips


def holds_inputs(folder: Path) -> bool:
    """It stops at the first, and says nothing of what it passes over."""
    seen = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        place = Path(parent)
        is_new = place.resolve() not in seen and not holds_own_images(place)
        seen.add(place.resolve())
        folders[:] = [name for name in folders if is_new and not is_hidden(name)]
        inputs = (name for name in files if is_new and is_input_name(name))
        if not all(is_run_picture(place / name) for name in inputs):
            return True
    return False


def is_input_name(name: str) -> bool:
    return name.lower().endswith(INPUT_SUFFIXES) and not is_hidden(name)


def _is_picture(file: Path) -> bool:
    if file.suffix.lower() in UNREAD_SUFFIXES:
        return True
    with suppress(*DECODING_ERRORS, Image.DecompressionBombError):
        if file.is_file():
            with Image.open(file) as header:
                return header.format not in ("EPS", "HDF5")
    return False


def expand_paths(paths: list[Path]) -> list[Path]:
    """Files as given, and folders replaced by the inputs in them."""
    files: list[Path] = []
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist. Give images, clips or folders of them.")
        files += find_inputs(path) if path.is_dir() else [path]
    return files


def _files_below(folder: Path, other_sides: Sequence[Path]) -> Iterator[Path]:
    """Links are followed, but not back into the data. What vitedge itself wrote is passed over."""
    root = folder.resolve()
    read = [root, *(side.resolve() for side in other_sides if side.resolve() != root)]
    for parent, folders, files in os.walk(folder, followlinks=True, onerror=_warn):
        inner = (Path(parent, name) for name in sorted(folders) if not is_hidden(name))
        folders[:] = [
            each.name for each in inner if not holds_own_images(each) and _is_new(each, read)
        ]
        for path in (Path(parent, name) for name in files if not is_hidden(name)):
            if not path.suffix and not path.exists():
                log.warning("The link %s leads nowhere, and is left out.", path)
            if not is_run_picture(path):
                yield path


def _is_new(folder: Path, read: list[Path]) -> bool:
    """False for a link to what lies within or around one of `read`. Any other link joins those."""
    if not folder.is_symlink():
        return True
    real = folder.resolve()
    for other in read:
        is_within = other in real.parents and not any(map(is_hidden, real.relative_to(other).parts))
        if is_within or real == other or real in other.parents:
            log.warning(
                "The link %s leads back into the data, to %s, and is left out.", folder, real
            )
            return False
    read.append(real)
    return True


def _warn(error: OSError) -> None:
    log.warning("%s cannot be listed (%s), and is left out.", error.filename, error.strerror)
