"""`doctor`: what is installed, and which targets work."""

from collections.abc import Callable
from functools import cache, partial
from typing import Unpack

from pydantic import BaseModel

from vitedge.api.shared.flags import takes_options
from vitedge.api.shared.options import DeviceOptions
from vitedge.runtime.device.system_info import CRASHES
from vitedge.support.errors import VitedgeError
from vitedge.support.sources import installed_version
from vitedge.targets import TARGETS, Target
from vitedge.targets.conditions import Board, Conditions
from vitedge.targets.harness import describe, unlike_arm_target
from vitedge.targets.hosts import Host, open_host
from vitedge.targets.target import TORCH_ENGINES
from vitedge.targets.trial import try_engine

OWN_PACKAGES = ("vitedge", "torch", "timm", "transformers", "onnx", "torch-tensorrt")


class TargetStatus(BaseModel):
    """`works` means that it can be measured there. If not, `detail` has the cause and a remedy."""

    name: str
    works: bool
    detail: str


class Diagnosis(BaseModel):
    """A package that is not installed has no version."""

    host: str | None
    system: str
    cpu: str
    features: list[str]
    board: Board | None
    temperature_c: float | None
    python: str
    packages: dict[str, str | None]
    cache: str
    free_gb: float
    targets: list[TargetStatus]


@takes_options
def doctor(**options: Unpack[DeviceOptions]) -> Diagnosis:
    """Look over this machine, or `device`. Each engine runs a tiny model, to show that it can."""
    device = options["device"]
    with open_host(device, options["device_python"]) as host:
        [found] = host.call("system_info")
        if not device:
            found["packages"] |= {name: installed_version(name) for name in OWN_PACKAGES}
        tried = cache(partial(_tried, host, found["packages"]))
        statuses = [_status(host, target, tried) for target in TARGETS.values()]
    return Diagnosis(host=device, targets=statuses, **found)


def _tried(host: Host, packages: dict[str, str | None], engine: str) -> Conditions | str:
    """Where the engine ran, or why it did not."""
    if packages.get(package := engine.partition("-")[0]) == CRASHES:
        return (
            f"Importing {package} crashes. On ARM, ONNX Runtime does that when some cores are "
            "offline: choose a power mode with all of them on. If they are, install it again."
        )
    try:
        found = describe(host, engine, engine, None)
        try_engine(host, engine)
    except VitedgeError as error:
        return str(error).removeprefix(f"On {host.name}: ")
    return found


def _status(host: Host, target: Target, tried: Callable[[str], Conditions | str]) -> TargetStatus:
    def status(works: bool, detail: str) -> TargetStatus:
        return TargetStatus(name=target.name, works=works, detail=detail)

    if host.name and target.engine in TORCH_ENGINES:
        return status(False, "It runs only where vitedge is installed. Use tensorrt on a device.")
    elsewhere = "Its bundles can be made anywhere. To measure them, give such a board as --device."
    if target.board and not target.board.measurable:
        return status(False, "Its bundles can be made anywhere, and built there with trtexec.")
    if isinstance(found := tried(target.engine), str):
        return status(False, elsewhere if target.board else found)
    is_other_gpu = target.board and target.board.capability != found.capability
    if is_other_gpu or unlike_arm_target(target, found):
        return status(False, elsewhere)
    where = found.device if target.on_gpu else "the CPU"
    return status(True, f"{found.engine} on {where}.")
