"""Expected failures. Each message names the cause and a remedy."""

import io
import logging
import re
import sys
from typing import Sequence

log = logging.getLogger("vitedge")
# Controls, line breaks, marks that reorder a whole line, and bytes that were no UTF-8.
UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class VitedgeError(Exception):
    """The work failed. `details` are the relevant lines of another program's log."""

    exit_code = 1

    def __init__(self, *arguments: object, details: Sequence[str] = ()) -> None:
        super().__init__(*arguments)
        self.details = list(details)

    def for_terminal(self) -> str:
        return "\n  | ".join(map(printable, [f"error: {self}", *self.details]))


class BuildError(VitedgeError):
    """An engine refused one model, or got it wrong. Other models may still work."""


class InputError(VitedgeError):
    """A path, model, recipe or option cannot be used."""

    exit_code = 2


def first_line(error: BaseException) -> str:
    """The start of another library's error message, short enough to quote in ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:200].rstrip(".: ") if lines else type(error).__name__


def escape_unencodable_output() -> None:
    """A pipe on Windows, or an old locale, cannot encode every character."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def encodable(text: str) -> str:
    """Python keeps the bytes of a file name that is not UTF-8 as characters that no file takes."""
    return text.encode(errors="backslashreplace").decode()


def require_utf8(name: object, path: object = None) -> None:
    """For a name that an engine must open, or that becomes a class. `path` says where it is."""
    if encodable(str(name)) != str(name):
        raise InputError(f"{encodable(str(path or name))} has a name that is not UTF-8. Rename it.")


def printable(text: str) -> str:
    """Text with its control characters escaped, so that a terminal does not act on them."""
    return UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)
