"""`cache`: its size, and clearing it."""

import shutil
from contextlib import suppress
from pathlib import Path

from vitedge.runtime.cache import MARK_FILE, cache_root, claim, release
from vitedge.runtime.errors import printable
from vitedge.support.cache import SECTIONS, section_entries
from vitedge.support.files import remove
from vitedge.support.messages import log


def cache_sizes() -> dict[str, int]:
    """The bytes in each section."""
    return {section: sum(map(_size_of, section_entries(section))) for section in SECTIONS}


def clear_cache() -> dict[str, int]:
    """Delete all that no running command needs, and give the bytes of each section."""
    deleted = {}
    for section, size in cache_sizes().items():
        if not (entries := section_entries(section)):
            continue
        if not claim(section):
            log.info("A running command has `%s` in use, so that is kept.", section)
            continue
        try:
            for entry in entries:
                _delete(entry)
        finally:
            release(section)
        deleted[section] = size
    return deleted


def _size_of(entry: Path) -> int:
    size = 0
    for path in entry.rglob("*"):
        with suppress(FileNotFoundError):  # a running command has just renamed it
            size += path.lstat().st_size if path.is_file() else 0
    return size


def _delete(entry: Path) -> None:
    """The mark goes last, so that what a kill leaves is still known as ours."""
    with suppress(FileNotFoundError):
        for path in entry.iterdir():
            if path.name != MARK_FILE:
                remove(path)
    shutil.rmtree(entry, ignore_errors=True)


def cache_command(clear: bool) -> None:
    sizes = clear_cache() if clear else cache_sizes()
    for section in filter(sizes.get, sizes):
        print(f"{section:9}{sizes[section] / 1e6:10,.1f} MB  {SECTIONS[section]}")
    total, root = f"{sum(sizes.values()) / 1e6:,.1f} MB", printable(str(cache_root()))
    print(f"Deleted {total} from {root}." if clear else f"The cache holds {total}, in {root}.")
