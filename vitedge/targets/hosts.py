"""A machine that runs the runtime's jobs: this one, or another over ssh."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from vitedge.runtime.backends.base import Backend
from vitedge.runtime.backends.registry import find_backend
from vitedge.runtime.device.jobs import Jobs
from vitedge.runtime.device.system_info import system_info
from vitedge.support.errors import InputError
from vitedge.targets.ssh import SshHost
from vitedge.targets.target import TORCH_ENGINES


class LocalHost:
    """It has the methods of `SshHost`, and no name."""

    name: str | None = None

    def call(
        self, job: str, engine: str = "", threads: int | None = None, **arguments: Any
    ) -> Iterator[Any]:
        if job == "system_info":
            yield system_info()
        else:
            yield from getattr(Jobs(local_backend(engine), threads), job)(**arguments)

    def place(self, files: Mapping[str, Path], keep: bool = True) -> dict[str, str]:
        return {name: str(path) for name, path in files.items()}


Host = LocalHost | SshHost


@contextmanager
def open_host(device: str | None, python: str | None) -> Iterator[Host]:
    if device is not None:
        with closing(SshHost(device, python)) as host:
            yield host
    elif python:
        raise InputError("--device-python is the Python on --device. Give both, or neither.")
    else:
        yield LocalHost()


def local_backend(engine: str) -> Backend:
    if engine not in TORCH_ENGINES:
        return find_backend(engine)
    from vitedge.targets.torch_gpu import TorchGpu

    return TorchGpu(engine)
