"""`cache`: its size, and clearing it."""

from vitedge.support.cache import SECTIONS, section_entries
from vitedge.support.files import discard


def cache_sizes(clear: bool = False) -> dict[str, int]:
    """The bytes in each section. With `clear`, they are then deleted."""
    sizes = {}
    for section in SECTIONS:
        entries = section_entries(section)
        inside = (path for entry in entries if not entry.is_symlink() for path in entry.rglob("*"))
        sizes[section] = sum(path.lstat().st_size for path in (*entries, *inside) if path.is_file())
        for entry in entries if clear else ():
            discard(entry)
    return sizes
