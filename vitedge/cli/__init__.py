"""The command line. Results go to stdout, and progress and errors to stderr."""

import logging
import shutil
import sys

from vitedge.cli.app import app
from vitedge.runtime.errors import escape_unencodable_output
from vitedge.support.errors import VitedgeError, printable


class _PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        kind = "warning: " if record.levelno >= logging.WARNING else ""
        return kind + printable(record.getMessage())


class _EachWarningOnce(logging.Filter):
    """A warning is given as soon as it is known, and the results then hold it too."""

    def __init__(self) -> None:
        super().__init__()
        self._given: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        is_new = record.getMessage() not in self._given
        if record.levelno >= logging.WARNING:
            self._given.add(record.getMessage())
        return is_new


def main(arguments: list[str] | None = None) -> None:
    escape_unencodable_output()
    handler = logging.StreamHandler()
    handler.setFormatter(_PlainFormatter())
    handler.addFilter(_EachWarningOnce())
    log = logging.getLogger("vitedge")
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)
    try:
        app(arguments, prog_name="vitedge")
    except VitedgeError as error:
        _fail(error)
    except OSError as error:
        remedy = "Mend that and run the same command again; finished work is kept."
        _fail(VitedgeError(f"{_cause_of(error)}. {remedy}"))


def _cause_of(error: OSError) -> str:
    """A copy of a folder lists every file that failed, with its source and its destination."""
    is_listed = isinstance(error, shutil.Error) and isinstance(error.args[0], list)
    return str(error.args[0][0][2] if is_listed else error)


def _fail(error: VitedgeError) -> None:
    print(error.for_terminal(), file=sys.stderr)
    sys.exit(error.exit_code)
