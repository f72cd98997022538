"""What a search has measured, kept by content, so that a stopped or repeated one goes on."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from pydantic import TypeAdapter, ValidationError

from vitedge.files import cache_root, content_key, write_text
from vitedge.progress import log
from vitedge.version import __version__

Value = TypeVar("Value")


def remembered(stage: str, inputs: object, kind: type[Value], find: Callable[[], Value]) -> Value:
    path = cache_root() / "search" / f"{stage}-{content_key(__version__, inputs)}.json"
    adapter = TypeAdapter(kind)
    with suppress(OSError, ValidationError):
        return adapter.validate_json(path.read_bytes())
    found = find()
    try:
        write_text(path, adapter.dump_json(found).decode())
    except OSError as error:
        log.warning("The search could not resume from here (%s). Set VITEDGE_CACHE.", error)
    return found
