"""`doctor`: what is installed, and which targets work."""

from typing import Unpack

from pydantic import BaseModel

from vitedge.api.flags import takes_options
from vitedge.api.options import DeviceOptions
from vitedge.support.errors import VitedgeError
from vitedge.support.sources import installed_version
from vitedge.targets import TARGETS, Target
from vitedge.targets.conditions import Board
from vitedge.targets.harness import describe
from vitedge.targets.hosts import Host, open_host
from vitedge.targets.target import TORCH_ENGINES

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
    """Look over this machine, or `device`. Each engine is started, and not only looked for."""
    device = options["device"]
    with open_host(device, options["device_python"]) as host:
        [found] = host.call("system_info")
        if not device:
            found["packages"] |= {name: installed_version(name) for name in OWN_PACKAGES}
        statuses = [_status(host, target) for target in TARGETS.values()]
    return Diagnosis(host=device, targets=statuses, **found)


def _status(host: Host, target: Target) -> TargetStatus:
    def status(works: bool, detail: str) -> TargetStatus:
        return TargetStatus(name=target.name, works=works, detail=detail)

    if host.name and target.engine in TORCH_ENGINES:
        return status(False, "It runs only where vitedge is installed. Use tensorrt on a device.")
    elsewhere = "Its bundles can be made anywhere. To measure them, give such a board as --device."
    if target.board and not target.board.measurable:
        return status(False, "Its bundles can be made anywhere, and built there with trtexec.")
    try:
        found = describe(host, target.name, target.engine, None)
    except VitedgeError as error:
        cause = str(error).removeprefix(f"On {host.name}: ")
        return status(False, elsewhere if target.board else cause)
    if target.board and target.board.capability != found.capability:
        return status(False, elsewhere)
    where = found.device if target.on_gpu else "the CPU"
    return status(True, f"{found.engine} on {where}.")
