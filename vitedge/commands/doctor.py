"""`doctor`: what is installed, and which targets work."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Unpack

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from PIL import Image
from pydantic import BaseModel

from vitedge.commands.options import DeviceOptions, takes_options
from vitedge.data.folders import image_file
from vitedge.deploy.conditions import Board, Conditions
from vitedge.deploy.harness import Harness, Host, describe, open_host, unlike_arm_target
from vitedge.deploy.targets import TARGETS, Target
from vitedge.models.graphs.files import OPSET
from vitedge.report.cells import describe_board
from vitedge.report.terminal import print_json, print_text
from vitedge.runtime.backends import load_backend
from vitedge.runtime.deployable import Deployable, Deployment
from vitedge.runtime.device.system_info import CRASHES
from vitedge.runtime.engines import Engine
from vitedge.runtime.inputs.preprocessing import Preprocessing
from vitedge.runtime.manifest import INPUT_NAME, OUTPUT_NAME
from vitedge.support.cache import installed_version
from vitedge.support.messages import VitedgeError

OWN_PACKAGES = ("vitedge", "torch", "timm", "transformers", "onnx", "torch-tensorrt")
SIDE = 4
FRAMING = Preprocessing((SIDE, SIDE), (SIDE, SIDE), "squash", "nearest", (0, 0, 0), (1, 1, 1))
WEIGHTS = np.random.default_rng(0).random((3 * SIDE**2, 8), np.float32)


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


def _tried(host: Host, packages: dict[str, str | None], engine: Engine) -> Conditions | str:
    """Where the engine ran, or why it did not."""
    if packages.get(package := engine.package.removesuffix("-gpu")) == CRASHES:
        return (
            f"Importing {package} crashes. On ARM, ONNX Runtime does that when some cores are "
            "offline: choose a power mode with all of them on. If they are, install it again."
        )
    try:
        return try_engine(host, engine)
    except VitedgeError as error:
        return str(error).removeprefix(f"On {host.name}: ")


def _status(
    host: Host, target: Target, tried: Callable[[Engine], Conditions | str]
) -> TargetStatus:
    def status(works: bool, detail: str) -> TargetStatus:
        return TargetStatus(name=target.name, works=works, detail=detail)

    if host.name and target.engine.runs_checkpoint:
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


def doctor_command(as_json: bool, **given: Any) -> None:
    (print_json if as_json else _print_diagnosis)(doctor(**given))


def _print_diagnosis(found: Diagnosis) -> None:
    features = f" ({', '.join(found.features)})" if found.features else ""
    present = [f"{name} {version}" for name, version in found.packages.items() if version]
    absent = [name for name, version in found.packages.items() if not version]
    print_text(f"{found.host or 'This machine'}: {found.system}, {found.cpu}{features}.")
    if found.board:
        print_text(describe_board(found.board, found.temperature_c))
    print_text(
        f"Python {found.python}.",
        f"Installed: {', '.join(present) or 'nothing'}. Absent: {', '.join(absent) or 'nothing'}.",
        f"Cache: {found.cache}, with {found.free_gb:.1f} GB free.",
    )
    alike: dict[tuple[bool, str], list[str]] = {}
    for target in found.targets:
        alike.setdefault((target.works, target.detail), []).append(target.name)
    for (works, detail), names in alike.items():
        heading = "Works" if works else "Does not work"
        print_text("", f"{heading}: {', '.join(names)}", f"  {detail}")


def try_engine(host: Host, engine: Engine) -> Conditions:
    """An engine can be imported, and list a provider, and still fail to start."""
    harness = Harness(TARGETS[engine.name], host, describe(host, engine.name, engine, None))
    if engine.runs_checkpoint:
        backend: Any = load_backend(engine)
        backend.try_out()
        return harness.conditions
    with TemporaryDirectory() as scratch:
        file, picture = Path(scratch, "trial.onnx"), Path(scratch, "white.png")
        file.write_bytes(_one_layer())
        Image.new("RGB", (SIDE, SIDE), "white").save(picture)
        made = Deployment(engine.name, tensorrt="8.2", weakly_typed=True)
        model = harness.placed(Deployable.of_file("a trial", file, "fp32", FRAMING, made))
        files = harness.place_images([image_file(picture)])
        [outputs] = harness.call("answer", model=model, files=files)
    if not np.allclose(outputs[OUTPUT_NAME], WEIGHTS.sum(0), rtol=0.01):
        raise VitedgeError(f"{engine.name} starts, but gets a trial wrong. Install it again.")
    return harness.conditions


def _one_layer() -> bytes:
    nodes = [
        helper.make_node("Flatten", [INPUT_NAME], ["row"]),
        helper.make_node("MatMul", ["row", "weights"], [OUTPUT_NAME]),
    ]
    pixels = helper.make_tensor_value_info(INPUT_NAME, TensorProto.FLOAT, ["batch", 3, SIDE, SIDE])
    logits = helper.make_tensor_value_info(OUTPUT_NAME, TensorProto.FLOAT, ["batch", 8])
    weights = numpy_helper.from_array(WEIGHTS, "weights")
    graph = helper.make_graph(nodes, "trial", [pixels], [logits], [weights])
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", OPSET)])
    return bytes(model.SerializeToString())
