"""Expected failures, and the wording that their messages share."""

import difflib
from collections.abc import Iterable

from vitedge.runtime.errors import (
    InputError,
    VitedgeError,
    encodable,
    first_line,
    printable,
    require_utf8,
)

__all__ = [
    "InputError",
    "VitedgeError",
    "encodable",
    "first_line",
    "printable",
    "require_utf8",
    "suggestion",
]


def suggestion(name: str, known: Iterable[str]) -> str:
    """' Did you mean X?', or nothing when no known name is close."""
    close = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean '{close[0]}'?" if close else ""
