"""The far end of `--device`: requests come on stdin, and answers go to stdout, as JSON lines.

It starts on the standard library alone, so that it can say what else is missing.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import json
import logging
import os
import sys
import tempfile
from pathlib import Path
from typing import IO, Any, Callable, Iterator

from ..cache import cache_folder, full_disk, require_space
from ..errors import VitedgeError, first_line, log
from .system_info import import_problem, system_info

# Tells our lines from whatever a login script prints.
MARK = "@vitedge "
CHUNK_BYTES = 1 << 20


def serve() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # native libraries print too

    def send(**message: object) -> None:
        answers.write(f"\n{MARK}{json.dumps(message)}\n")
        answers.flush()

    log.addHandler(_Forward(send))
    log.setLevel(logging.INFO)
    send(done=True)
    for line in sys.stdin.buffer:
        request = json.loads(line)
        try:
            for item in _answer(request, sys.stdin.buffer):
                send(item=item)
            send(done=True)
        except (VitedgeError, OSError) as error:
            fault = _as_ours(error)
            send(error=str(fault), kind=type(fault).__name__, details=fault.details)
            if request["job"] == "receive":
                return  # the rest of the files would be taken for requests


class _Forward(logging.Handler):
    def __init__(self, send: Callable[..., None]) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        self._send(log=record.getMessage(), level=record.levelno)


def _as_ours(error: Exception) -> VitedgeError:
    if isinstance(error, VitedgeError):
        return error
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
        return full_disk("a file could not be written")
    return VitedgeError(f"{first_line(error)}. Mend that, and run the same command again.")


def _answer(request: dict[str, Any], stream: IO[bytes]) -> Iterator[object]:
    job, arguments = request["job"], request["arguments"]
    if job == "system_info":
        yield system_info()
    elif job == "missing":
        yield _missing(**arguments)
    elif job == "receive":
        _receive(stream, **arguments)
    else:
        problem = import_problem()
        if problem:
            raise VitedgeError(problem)
        from ..backends.registry import find_backend
        from .jobs import Jobs

        jobs = Jobs(find_backend(request["engine"]), request["threads"])
        with contextlib.nullcontext() if job == "describe" else _alone():
            yield from getattr(jobs, job)(**arguments)


def _missing(sizes: dict[str, int]) -> dict[str, Any]:
    """Files are named by their hash, so each is copied once."""
    folder = cache_folder("files")
    names = [
        name
        for name, size in sizes.items()
        if not (folder / name).is_file() or (folder / name).stat().st_size != size
    ]
    if names:
        require_space(sum(sizes[name] for name in names))
    return {"folder": str(folder.resolve()), "names": names}


def _receive(stream: IO[bytes], sizes: dict[str, int]) -> None:
    folder = cache_folder("files")
    for name, left in sizes.items():
        digest = hashlib.sha256()
        with tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as scratch:
            with open(Path(scratch, name), "wb") as file:
                while left and (chunk := stream.read(min(left, CHUNK_BYTES))):
                    file.write(chunk)
                    digest.update(chunk)
                    left -= len(chunk)
            if not digest.hexdigest().startswith(name.partition(".")[0]):
                raise VitedgeError("A file changed while it was copied. Run the command again.")
            Path(scratch, name).replace(folder / name)


@contextlib.contextmanager
def _alone() -> Iterator[None]:
    """A build that outlived its link, or another run, would spoil the times."""
    import fcntl

    with open(cache_folder() / "lock", "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            log.info("Waiting for earlier work on the device to end.")
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield
