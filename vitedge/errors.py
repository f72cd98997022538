"""Expected failures, and the wording that their messages share."""

import difflib
from collections.abc import Iterable

from vitedge.runtime.errors import InputError, VitedgeError, first_line

__all__ = ["InputError", "VitedgeError", "first_line", "require_positive", "suggestion"]


def suggestion(name: str, known: Iterable[str]) -> str:
    """' Did you mean X?', or nothing when no known name is close."""
    close = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean '{close[0]}'?" if close else ""


def require_positive(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and count < 1:
            raise InputError(f"--{name.replace('_', '-')} is {count}. Give 1 or more.")
