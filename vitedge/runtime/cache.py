"""The cache folder, on a host and on a device. Everything in it can be made again.

The root may hold the user's own files too. So all that vitedge keeps lies in `SECTION/ENTRY/`,
beside a mark, and nothing without that mark is ever deleted.
"""

from __future__ import annotations

import os
import shutil
import sys
from pathlib import Path
from typing import IO

from .errors import VitedgeError

SPARE_BYTES = 50_000_000
MARK_FILE = ".vitedge-cache"
# The entry of a section that has only one.
SOLE_ENTRY = "vitedge"
_held: dict[Path, IO[str]] = {}


def cache_root() -> Path:
    """Its source is also sent to a device ahead of the runtime, so it uses only `os` and `Path`."""
    user_cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("VITEDGE_CACHE") or Path(user_cache, "vitedge"))


def existing_root() -> Path:
    (root := cache_root()).mkdir(parents=True, exist_ok=True)
    return root


def cache_folder(section: str, *inner: str) -> Path:
    """For files that are opened by their paths later on, and so are spared while this runs."""
    keep_in_use(section)
    folder = marked(cache_root() / section / SOLE_ENTRY).joinpath(*inner)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def marked(entry: Path) -> Path:
    if not is_marked(entry):
        entry.mkdir(parents=True, exist_ok=True)
        (entry / MARK_FILE).touch()
    return entry


def is_marked(entry: Path) -> bool:
    return (entry / MARK_FILE).is_file() and not entry.is_symlink()


def keep_in_use(section: str) -> None:
    """Until this process ends, no other clears the section."""
    _lock(section, shared=True)


def claim(section: str) -> bool:
    """Whether no other process has the section in use. None can then start to, until `release`."""
    try:
        _lock(section, shared=False)
    except (BlockingIOError, PermissionError):
        return False
    return True


def release(section: str) -> None:
    _held.pop(_lock_file(section)).close()


def _lock_file(section: str) -> Path:
    return existing_root().absolute() / f".vitedge-{section}.lock"


def _lock(section: str, shared: bool) -> None:
    path = _lock_file(section)
    if path not in _held or not path.exists():
        _held[path] = path.open("a+")
    if sys.platform != "win32":
        import fcntl

        fcntl.lockf(_held[path], fcntl.LOCK_SH if shared else fcntl.LOCK_EX | fcntl.LOCK_NB)


def require_space(size: int) -> None:
    free = shutil.disk_usage(existing_root()).free
    needed = size + SPARE_BYTES
    if free < needed:
        raise disk_full_error(f"{needed / 1e6:.0f} MB are needed, {free / 1e6:.0f} free")


def disk_full_error(detail: str) -> VitedgeError:
    return VitedgeError(
        f"The disk that holds {cache_root()} is full ({detail}). Free some space; what vitedge "
        "keeps there is safe to delete. Or set VITEDGE_CACHE to a folder on another disk."
    )
