"""The one rule for which files are inputs."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Iterator, Sequence

from ..errors import InputError, log
from .own_outputs import holds_own_images, is_run_picture

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp")
CLIP_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".mts", ".wmv")
INPUT_SUFFIXES = IMAGE_SUFFIXES + CLIP_SUFFIXES
# Pictures that would otherwise be left out in silence.
UNREAD_SUFFIXES = (".heic", ".heif", ".avif", ".jxl", ".jfif", ".gif", ".dng")


def is_hidden(name: str) -> bool:
    """True for what file managers, archivers and notebooks leave in a folder."""
    return name.startswith(".") or name == "__MACOSX"


def is_clip(path: Path) -> bool:
    return path.suffix.lower() in CLIP_SUFFIXES


def find_inputs(folder: Path, other_sides: Sequence[Path] = ()) -> list[Path]:
    found = inputs_below(folder, other_sides)
    if not found:
        raise InputError(
            f"{folder} holds no images. Use {', '.join(IMAGE_SUFFIXES)} files, or video clips."
        )
    return found


def inputs_below(folder: Path, other_sides: Sequence[Path] = ()) -> list[Path]:
    """Every image below `folder`, sorted; or, if there is none, every clip.

    A phone keeps a clip beside each live photo, so the two are never mixed. No link is followed
    into `other_sides`, which are the other parts of a split.
    """
    files = sorted(_files_below(folder, other_sides))
    images = [path for path in files if path.suffix.lower() in IMAGE_SUFFIXES]
    skipped = UNREAD_SUFFIXES + CLIP_SUFFIXES if images else UNREAD_SUFFIXES
    left = [path for path in files if path.suffix.lower() in skipped]
    if left:
        why = "clips count only where there is no image" if is_clip(left[0]) else "convert it"
        log.warning("%s is left out (%d such): %s.", left[0], len(left), why)
    return images or [path for path in files if is_clip(path)]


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
