"""The cache folder, on a host and on a device. Everything in it can be made again."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from .errors import VitedgeError

SPARE_BYTES = 50_000_000


def cache_root() -> Path:
    """Its source is also sent to a device ahead of the runtime, so it uses only `os` and `Path`."""
    user_cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("VITEDGE_CACHE") or Path(user_cache, "vitedge"))


def cache_folder(*parts: str) -> Path:
    folder = cache_root().joinpath(*parts)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def require_space(size: int) -> None:
    free = shutil.disk_usage(cache_folder()).free
    needed = size + SPARE_BYTES
    if free < needed:
        raise disk_full_error(f"{needed / 1e6:.0f} MB are needed, {free / 1e6:.0f} free")


def disk_full_error(detail: str) -> VitedgeError:
    return VitedgeError(
        f"The disk that holds {cache_folder()} is full ({detail}). Free some space; that folder "
        "is safe to delete. Or set VITEDGE_CACHE to a folder on another disk."
    )
