"""A device reached through the user's own ssh, over one connection.

The remote command is a constant. Paths, names and files travel on its standard input, so no shell
ever reads them.
"""

import base64
import contextlib
import errno
import inspect
import json
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from vitedge.runtime.cache import MARK_FILE, cache_root
from vitedge.runtime.device.agent import ARRAY_KEY, REPLY_PREFIX
from vitedge.runtime.engines import ONNXRUNTIME, Engine
from vitedge.runtime.errors import BuildError
from vitedge.runtime.manifest import content_key
from vitedge.support.cache import runtime_sources
from vitedge.support.messages import InputError, VitedgeError, log, track

DESTINATION = re.compile(r"(?:\w[\w.@\\-]*@)?(?:\w[\w.-]*|[\da-f:]*:[\da-f:]*:[\w:.%]*)", re.I)
URL = re.compile(r"ssh://(?:\w[\w.-]*@)?\w[\w.-]*(?::\d+)?")
OPTIONS = (
    "ConnectTimeout=10",
    "ServerAliveInterval=10",
    "ServerAliveCountMax=3",
    # A config written for logging in may set these.
    "RemoteCommand=none",
    "ClearAllForwardings=yes",
)
LOADER = "import sys; given = sys.stdin.buffer; exec(given.read(int(given.readline())))"
ERRORS = {kind.__name__: kind for kind in (VitedgeError, InputError, BuildError)}
SSH_FAILED, NO_SUCH_COMMAND = 255, 127
LINES_SHOWN = 6
SECONDS_TO_TIDY = 60


class SshHost:
    def __init__(self, device: str, python: str | None = None) -> None:
        if not (DESTINATION.fullmatch(device) or URL.fullmatch(device)):
            raise InputError(
                f"--device '{device}' is no ssh destination. Give [USER@]HOST, a name from your "
                "ssh config, or ssh://USER@HOST:PORT."
            )
        self.name: str | None = device
        # The remote command starts in the home folder.
        self._python = (python or "python3").removeprefix("~/")
        self._process: subprocess.Popen[bytes] | None = None
        self._has_answered = self._is_idle = False

    def call(
        self, job: str, engine: Engine = ONNXRUNTIME, threads: int | None = None, **arguments: Any
    ) -> Iterator[Any]:
        request = {"job": job, "engine": engine.name, "threads": threads, "arguments": arguments}
        return self._exchange(request, [])

    def place(self, files: Mapping[str, Path], keep: bool = True) -> dict[str, str]:
        """Copy those that the device lacks. Each is named by its hash. Give their paths there.

        Unless it is to `keep` them, they go when the link ends.
        """
        sizes = {name: path.stat().st_size for name, path in files.items()}
        [found] = self.call("missing", sizes=sizes, keep=keep)
        if missing := {name: sizes[name] for name in found["names"]}:
            megabytes = sum(missing.values()) / 1e6
            log.info("Copying %d files, %.0f MB, to %s.", len(missing), megabytes, self.name)
            request = {"job": "receive", "arguments": {"sizes": missing, "keep": keep}}
            list(
                self._exchange(
                    request, track([files[name] for name in missing], "Copying", "files")
                )
            )
        return {name: f"{found['folder']}/{name}" for name in files}

    def close(self) -> None:
        """The agent ends when its input does. A build that is under way goes on, and is kept."""
        process, self._process = self._process, None
        if process:
            # An idle agent deletes the images at once, and a busy one when it has done its step.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=SECONDS_TO_TIDY if self._is_idle else 0)
            with _unless_far_end_stopped(), process:
                process.terminate()
            self._stderr.close()

    def _exchange(self, request: dict[str, Any], files: Iterable[Path]) -> Iterator[Any]:
        self._is_idle = False
        try:
            if not self._process or self._process.poll() is not None:
                self._connect()
            self._send(json.dumps(request, default=str).encode() + b"\n", files)
            yield from self._answers(outlives_errors=request["job"] != "receive")
            self._is_idle = True
        finally:
            if not self._is_idle:
                self.close()

    def _connect(self) -> None:
        self.close()
        if not (ssh := shutil.which("ssh")):
            raise VitedgeError("--device needs the program ssh. Install OpenSSH's client.")
        options = [part for option in OPTIONS for part in ("-o", option)]
        remote = shlex.join([self._python, "-c", LOADER])
        self._stderr: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115  (closed with the link)
        self._process = subprocess.Popen(
            [ssh, "-T", *options, "--", str(self.name), remote],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr,
        )
        self._has_answered, program = False, _first_program()
        self._send(b"%d\n%b" % (len(program), program), [])
        list(self._answers(outlives_errors=False))
        self._has_answered = True

    def _send(self, message: bytes, files: Iterable[Path]) -> None:
        assert self._process and self._process.stdin
        pipe = self._process.stdin
        with _unless_far_end_stopped():
            pipe.write(message)
            for path in files:
                with path.open("rb") as file:
                    shutil.copyfileobj(file, pipe)
            pipe.flush()

    def _answers(self, outlives_errors: bool) -> Iterator[Any]:
        """If the agent gives an error, the link is sound. It is kept if the agent goes on."""
        assert self._process and self._process.stdout
        for line in self._process.stdout:
            if not (line.startswith(REPLY_PREFIX.encode()) and line.endswith(b"\n")):
                continue
            match json.loads(line.removeprefix(REPLY_PREFIX.encode()), object_hook=_with_arrays):
                case {"item": item}:
                    yield item
                case {"log": text, "level": level}:
                    log.log(level, "On %s: %s", self.name, text)
                case {"error": text, "kind": kind, "details": details}:
                    self._is_idle = outlives_errors
                    raise ERRORS[kind](f"On {self.name}: {text}", details=details)
                case _:
                    return
        raise self._why_it_ended(self._process.wait())

    def _why_it_ended(self, code: int) -> VitedgeError:
        self._stderr.seek(0)
        said = self._stderr.read().decode(errors="replace")
        if self._has_answered:
            cause = f"The link to {self.name} dropped, or the program there died (exit {code})"
            remedy = "Run the same command again; finished work is kept"
        elif code == NO_SUCH_COMMAND:
            cause, remedy = f"{self.name} has no {self._python}", "Name one with --device-python"
        elif code != SSH_FAILED:
            cause = f"{self._python} did not start on {self.name}"
            remedy = "Name a Python of 3.8 or later with --device-python"
        else:
            cause, remedy = f"ssh cannot reach {self.name}", _connection_remedy(said, self.name)
        return VitedgeError(f"{cause}. {remedy}.", details=said.strip().splitlines()[-LINES_SHOWN:])


@contextlib.contextmanager
def _unless_far_end_stopped() -> Iterator[None]:
    """Its answer or its exit then says why. Windows gives EINVAL for a closed pipe."""
    try:
        yield
    except OSError as error:
        if error.filename or error.errno not in (errno.EPIPE, errno.EINVAL):
            raise


def _connection_remedy(said: str, device: str | None) -> str:
    if "Host key verification failed" in said:
        return f"Its host key is unknown or has changed: check it with `ssh {device}`"
    if "Permission denied" in said:
        return f"It refused the login: check the user's name, or run `ssh-copy-id {device}`"
    return f"Check that it is on, and that `ssh {device}` works"


def _first_program() -> bytes:
    sources = runtime_sources()
    bootstrap = Path(__file__).with_name("bootstrap.py").read_text(encoding="utf-8")
    folder = f"cache_root() / 'runtimes' / {content_key(sources)[:16]!a}"
    start = f"start({REPLY_PREFIX!a}, {folder}, {MARK_FILE!a}, {sources!a})"
    parts = bootstrap, inspect.getsource(cache_root), start
    return "\n".join(parts).encode()


def _with_arrays(record: dict[str, Any]) -> Any:
    if ARRAY_KEY not in record:
        return record
    content = base64.b64decode(record[ARRAY_KEY])
    return np.frombuffer(content, record["type"]).reshape(record["shape"])
