"""An engine on a machine, ready to measure bundles for a target. The machine may be over ssh."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from vitedge.data.folders import ImageFile
from vitedge.deploy.artifact import Artifact
from vitedge.deploy.conditions import BuiltEngine, Conditions
from vitedge.deploy.presets import BOARDS
from vitedge.deploy.ssh import SshHost
from vitedge.deploy.targets import CPU_TARGET, FLOAT_PRECISIONS, Target
from vitedge.runtime.backends import load_backend
from vitedge.runtime.decoding import Outputs
from vitedge.runtime.deployable import Deployable
from vitedge.runtime.device.jobs import Jobs
from vitedge.runtime.device.system_info import system_info
from vitedge.runtime.device.timing import GPU_RUNS_PER_TURN, RUNS_PER_TURN, round_count
from vitedge.runtime.engines import ONNXRUNTIME, Engine
from vitedge.runtime.machine import ARM_MACHINES, is_jetson
from vitedge.runtime.manifest import WEIGHTS_SUFFIX
from vitedge.support.messages import InputError, VitedgeError, log, track


class LocalHost:
    """It has the methods of `SshHost`, and no name."""

    name: str | None = None

    def call(
        self, job: str, engine: Engine = ONNXRUNTIME, threads: int | None = None, **arguments: Any
    ) -> Iterator[Any]:
        if job == "system_info":
            yield system_info()
        else:
            yield from getattr(Jobs(load_backend(engine), threads), job)(**arguments)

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


@dataclass(frozen=True)
class Harness:
    """If it is `accuracy_only`, this CPU scores for an absent board, and nothing is timed."""

    target: Target
    host: Host
    conditions: Conditions
    accuracy_only: bool = False

    @property
    def engine(self) -> Engine:
        return ONNXRUNTIME if self.accuracy_only else self.target.engine

    @property
    def warnings(self) -> list[str]:
        absent = (
            f"{self.target.name} is not this machine, so accuracy comes from ONNX Runtime on the "
            "CPU, and nothing is timed. Give --device USER@HOST to build and measure there."
        )
        return [absent] if self.accuracy_only else []

    def call(self, job: str, **arguments: Any) -> Iterator[Any]:
        return self.host.call(job, self.engine, self.conditions.threads, **arguments)

    def prepare(self, name: str, artifact: Artifact, batch_size: int = 1) -> BuiltEngine | None:
        """Lint, copy and build a model, and hold the result to the bundle's stored outputs."""
        if self.target.tensorrt:
            for part in artifact.parts:
                self.target.check_graph(part.model_file)
        if self.engine.is_reference and not self.host.name:
            return None
        model = self.as_run(name, artifact)
        # Random weights give logits that mean nothing.
        model = model.with_self_test() if artifact.manifest.source.pretrained else model
        [built] = self.call("prepare", model=self.placed(model), batch_size=batch_size)
        return built and BuiltEngine.model_validate(built)

    def as_run(self, name: str, artifact: Artifact) -> Deployable:
        model = artifact.deployable(name)
        if self.engine.runs_checkpoint and model.precision in FLOAT_PRECISIONS:
            return model.altered(precision=self.target.float_precision)
        if model.precision == "bf16" and not model.deployment.for_gpu:
            return model.altered(precision=self.conditions.bf16_runs_as or "fp32")
        return model

    def place(self, name: str, artifact: Artifact) -> dict[str, Any]:
        return self.placed(self.as_run(name, artifact))

    def placed(self, model: Deployable) -> dict[str, Any]:
        """The model as the host's jobs take it. Weights keep the names that their graph reads."""
        hashes = model.manifest["hashes"]
        keys = {x: x if x.endswith(WEIGHTS_SUFFIX) else hashes[x] for x in model.files}
        there = self.host.place({keys[name]: path for name, path in model.files.items()})
        files = {name: there[key] for name, key in keys.items()}
        return model.record() | {"files": files, "inner": [*map(self.placed, model.inner)]}

    @property
    def runs_per_turn(self) -> int:
        return GPU_RUNS_PER_TURN if self.target.on_gpu else RUNS_PER_TURN

    def time_in_turns(self, models: list[dict[str, Any]], batch_size: int, runs: int) -> np.ndarray:
        """Milliseconds, as (models, runs)."""
        per_turn = self.runs_per_turn
        job = self.call("time", models=models, batch_size=batch_size, runs=runs, per_turn=per_turn)
        return np.concatenate(
            list(track(job, "Timing", "rounds", round_count(runs, per_turn))), axis=1
        )

    def median_ms(self, models: list[dict[str, Any]], runs: int) -> list[float]:
        return [float(np.median(times)) for times in self.time_in_turns(models, 1, runs)]

    def answer(
        self, name: str, artifact: Artifact, images: Sequence[ImageFile]
    ) -> Iterator[Outputs]:
        files, model = self.place_images(images), self.place(name, artifact)
        return self.call("answer", files=files, model=model)

    def logits(
        self, name: str, artifact: Artifact, images: Sequence[ImageFile]
    ) -> Iterator[np.ndarray]:
        """Only the first output."""
        return (x[artifact.manifest.outputs[0]] for x in self.answer(name, artifact, images))

    def answer_clips(
        self, name: str, artifact: Artifact, clips: Sequence[ImageFile], stride: int, smooth: int
    ) -> Iterator[Outputs]:
        """For each clip, those of each frame and then those of the whole."""
        files, model = self.place_images(clips), self.place(name, artifact)
        return self.call("answer_clips", files=files, model=model, stride=stride, smooth=smooth)

    def place_images(self, images: Sequence[ImageFile]) -> list[str]:
        there = self.host.place({image.digest: image.path for image in images}, keep=False)
        return [there[image.digest] for image in images]

    def conditions_now(self) -> Conditions:
        """Refuse figures from a board whose settings changed under them."""
        now = describe(self.host, self.conditions.target, self.engine, self.conditions.threads)
        before = self.conditions.board
        if before and now.board and now.board.has_other_settings(before):
            raise VitedgeError(
                "The board's power mode or clocks changed during this run, so its times would mix "
                "two settings. Run the same command again."
            )
        return now

    def throttling_warnings(self, now: Conditions) -> list[str]:
        before = self.conditions.board
        moved = now.board.moved_limits(before) if before and now.board else []
        return [
            f"The limit of the {clock.upper()} clock went from {was:.0f} to {limit:.0f} MHz "
            "during this run, as it does when a board is too hot. The times include that."
            for clock, was, limit in moved
        ]


def describe(host: Host, target: str, engine: Engine, threads: int | None) -> Conditions:
    [found] = host.call("describe", engine, threads)
    return Conditions(target=target, host=host.name, **found)


def cpu_harness(threads: int | None = None) -> Harness:
    return _on_own_engine(CPU_TARGET, LocalHost(), threads)


@contextmanager
def open_harness(
    target: Target,
    threads: int | None = None,
    device: str | None = None,
    device_python: str | None = None,
    allow_accuracy_only: bool = False,
) -> Iterator[Harness]:
    """With `allow_accuracy_only`, this CPU scores for a target that names another machine."""
    if device and target.engine.runs_checkpoint:
        raise InputError(
            f"The target {target.name} runs on this machine only. Drop --device, or use "
            "--target tensorrt."
        )
    with open_host(device, device_python) as host:
        try:
            harness = _on_own_engine(target, host, threads)
        except VitedgeError as error:
            # A Jetson whose TensorRT does not work needs mending, and is not just another machine.
            is_broken = is_jetson() and not isinstance(error, InputError)
            if device or is_broken or not (allow_accuracy_only and target.names_a_machine):
                raise _with_way_out(error, target, device) from None
            harness = replace(cpu_harness(threads), target=target, accuracy_only=True)
        yield harness


def _on_own_engine(target: Target, host: Host, threads: int | None) -> Harness:
    if target.board and not target.board.measurable:
        raise InputError(
            f"Bundles can be made for {target.name}, but not measured on it: its Python and "
            "TensorRT are too old. Use `vitedge export`, and trtexec on the board."
        )
    conditions = describe(host, target.name, target.engine, threads)
    if target.board:
        _require_board(target, conditions)
    if fault := unlike_arm_target(target, conditions):
        raise InputError(fault)
    _warn_of_another_model(target, conditions)
    if conditions.tensorrt:
        version = conditions.tensorrt
        if target.named_version and not f"{version}.".startswith(f"{target.named_version}."):
            raise InputError(
                f"The target asks for TensorRT {target.named_version}, and "
                f"{host.name or 'this machine'} has {version}. Use --target {target.name}, "
                "which follows the machine."
            )
        target = target.with_tensorrt(version, conditions.capability)
    return Harness(target, host, conditions)


def _require_board(target: Target, conditions: Conditions) -> None:
    """Another device's figures must never pass for this board's."""
    assert target.board
    model = conditions.board and conditions.board.model
    if conditions.capability != target.board.capability:
        fitting = [name for name in BOARDS if BOARDS[name].capability == conditions.capability]
        raise InputError(
            f"{conditions.host or 'This machine'} is no Jetson {target.board.title}: it is "
            f"{model or conditions.device}. Use --target {' or '.join(fitting) or 'tensorrt'}."
        )


def unlike_arm_target(target: Target, conditions: Conditions) -> str | None:
    """Why this machine's figures could not stand for those of an ARM target."""
    if not (arm := target.arm):
        return None
    unlike = f"{conditions.host or 'This machine'} is no {arm.title}"
    if conditions.system.split()[-1].lower() not in ARM_MACHINES:
        return (
            f"{unlike}: it runs {conditions.system}. To measure there, give a board with a 64-bit "
            "system as --device USER@HOST."
        )
    if arm.has_dot_product not in (None, has_them := "asimddp" in conditions.features):
        verb = "has" if has_them else "shows no"
        return f"{unlike}: its CPU {verb} dot-product instructions. Use --target arm64."
    return None


def _warn_of_another_model(target: Target, conditions: Conditions) -> None:
    model = conditions.board.model if conditions.board else None
    if target.board:
        title = target.board.title
    elif target.arm and target.arm.has_dot_product is not None:  # `arm64` names no one board
        title, model = target.arm.title, model or conditions.device
    else:
        return
    if model and title not in model:
        log.warning("The target is %s, but the figures will be those of %s.", target.name, model)


def _with_way_out(error: VitedgeError, target: Target, device: str | None) -> VitedgeError:
    if device or not target.tensorrt or isinstance(error, InputError):
        return error
    return VitedgeError(
        f"{error} To measure on another machine, give --device USER@HOST. For a bundle and its "
        f"accuracy alone, run `compress` with a Jetson target or tensorrt@{target.tensorrt}."
    )
