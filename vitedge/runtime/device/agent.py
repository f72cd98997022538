"""The server that `--device` starts. It reads requests on stdin and replies on stdout, in JSON.

It needs only the standard library to start, so that it can report which packages are missing.
"""

from __future__ import annotations

import base64
import contextlib
import errno
import hashlib
import json
import logging
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path
from typing import IO, Any, Callable, Iterator

from ..cache import (
    SOLE_ENTRY,
    cache_folder,
    cache_root,
    disk_full_error,
    existing_root,
    keep_in_use,
    require_space,
)
from ..engines import find_engine
from ..errors import VitedgeError, first_line, log
from ..manifest import file_sha256
from .system_info import require_numpy_and_pillow, system_info

# Starts each of our lines, to tell them from whatever a login script prints.
REPLY_PREFIX = "@vitedge "
ARRAY_KEY = "@array"
CHUNK_BYTES = 1 << 20
IMAGES = "images-of-"
# Each job asks for its files again, and a board is slow to hash them.
_verified: set[Path] = set()


def serve() -> None:
    """The user's images are deleted however it ends, or else by the next agent."""
    for ending in (signal.SIGHUP, signal.SIGTERM):
        signal.signal(ending, lambda *_: sys.exit(1))
    try:
        keep_in_use("runtimes")
        _answer_requests()
    finally:
        _delete_images()


def _answer_requests() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # so that what native libraries print cannot mix with the replies

    def send(**message: object) -> None:
        replies.write(f"\n{REPLY_PREFIX}{json.dumps(message, default=_array_as_json)}\n")
        replies.flush()

    log.addHandler(_ForwardingHandler(send))
    log.setLevel(logging.INFO)
    send(done=True)
    for line in sys.stdin.buffer:
        request = json.loads(line)
        try:
            for item in _handle(request):
                send(item=item)
            send(done=True)
        except (VitedgeError, OSError) as error:
            failure = _as_vitedge_error(error)
            send(error=str(failure), kind=type(failure).__name__, details=failure.details)
            if request["job"] == "receive":
                return  # the rest of the files would be read as requests


def _array_as_json(array: Any) -> dict[str, Any]:
    content = base64.b64encode(array.tobytes()).decode()
    return {ARRAY_KEY: content, "type": array.dtype.str, "shape": array.shape}


class _ForwardingHandler(logging.Handler):
    def __init__(self, send: Callable[..., None]) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        self._send(log=record.getMessage(), level=record.levelno)


def _as_vitedge_error(error: Exception) -> VitedgeError:
    if isinstance(error, VitedgeError):
        return error
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
        return disk_full_error("a file could not be written")
    return VitedgeError(f"{first_line(error)}. Mend that, and run the same command again.")


def _handle(request: dict[str, Any]) -> Iterator[object]:
    job, arguments = request["job"], request["arguments"]
    if job == "system_info":
        yield system_info()
    elif job == "missing":
        yield _missing_files(**arguments)
    elif job == "receive":
        _receive_files(sys.stdin.buffer, **arguments)
    else:
        require_numpy_and_pillow()
        from ..backends import load_backend
        from .jobs import Jobs

        jobs = Jobs(load_backend(find_engine(request["engine"])), request["threads"])
        with contextlib.nullcontext() if job == "describe" else _device_lock():
            yield from getattr(jobs, job)(**arguments)


def _missing_files(sizes: dict[str, int], keep: bool) -> dict[str, Any]:
    """Files are named by their hash, so each is copied once."""
    folder = _folder_for_files(keep)
    names = [name for name in sizes if not _is_stored(folder / name)]
    if names:
        require_space(sum(sizes[name] for name in names))
    return {"folder": str(folder.resolve()), "names": names}


def _folder_for_files(keep: bool) -> Path:
    return cache_folder("files") if keep else cache_folder("files", f"{IMAGES}{os.getpid()}")


def _delete_images() -> None:
    """Those of this agent and of any that was killed, and those that earlier releases left."""
    section = cache_root() / "files"
    for path in (section / SOLE_ENTRY).glob(f"{IMAGES}*"):
        owner = int(path.name[len(IMAGES) :])
        if owner == os.getpid() or not _is_running(owner):
            shutil.rmtree(path, ignore_errors=True)
    for path in section.glob("[0-9a-f]" * 16):
        if path.is_file() and file_sha256(path).startswith(path.name):
            path.unlink()


def _is_running(process: int) -> bool:
    try:
        os.kill(process, 0)
    except OSError:
        return False
    return True


def _is_stored(file: Path) -> bool:
    is_unchecked = file not in _verified and file.is_file()
    if is_unchecked and file_sha256(file).startswith(_hash_in(file.name)):
        _verified.add(file)
    return file in _verified


def _hash_in(name: str) -> str:
    return name.partition(".")[0]


def _receive_files(stream: IO[bytes], sizes: dict[str, int], keep: bool) -> None:
    folder = _folder_for_files(keep)
    for name, remaining in sizes.items():
        digest = hashlib.sha256()
        with tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as scratch:
            with open(Path(scratch, name), "wb") as file:
                while remaining and (chunk := stream.read(min(remaining, CHUNK_BYTES))):
                    file.write(chunk)
                    digest.update(chunk)
                    remaining -= len(chunk)
            if not digest.hexdigest().startswith(_hash_in(name)):
                raise VitedgeError("A file changed while it was copied. Run the command again.")
            Path(scratch, name).replace(folder / name)


@contextlib.contextmanager
def _device_lock() -> Iterator[None]:
    """One job at a time: another run, or a build left by a dropped link, would skew timings."""
    import fcntl

    with open(existing_root() / ".vitedge-device.lock", "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            log.info("Waiting for earlier work on the device to end.")
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield
