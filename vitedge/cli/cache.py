"""`vitedge cache`."""

from typing import Annotated

from typer import Option

from vitedge.runtime.cache import cache_root
from vitedge.support.errors import printable


def cache(
    clear: Annotated[bool, Option("--clear", help="Delete all that is not in use.")] = False,
) -> None:
    """Show the cache's size, or clear it."""
    from vitedge.api.cache import cache_sizes, clear_cache
    from vitedge.support.cache import SECTIONS

    sizes = clear_cache() if clear else cache_sizes()
    for section in filter(sizes.get, sizes):
        print(f"{section:9}{sizes[section] / 1e6:10,.1f} MB  {SECTIONS[section]}")
    total, root = f"{sum(sizes.values()) / 1e6:,.1f} MB", printable(str(cache_root()))
    print(f"Deleted {total} from {root}." if clear else f"The cache holds {total}, in {root}.")
