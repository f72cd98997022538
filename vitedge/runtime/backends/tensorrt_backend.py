"""TensorRT on this machine: finding it, building each engine once, and running it."""

from __future__ import annotations

import errno
import importlib
import json
import os
import re
import shutil
import tempfile
from ctypes import c_void_p
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from ..cache import cache_folder, disk_full_error, require_space
from ..deployable import Deployable
from ..engines import Engine
from ..errors import BuildError, InputError, VitedgeError, log
from ..machine import call_in_subprocess, parse_version
from ..manifest import INPUT_NAME, content_key, file_sha256, read_versioned_json
from . import Backend, Runner, tensorrt_build
from .cuda import Buffer, Cuda, Stream
from .tensorrt_build import LAYERS_FILE, PLAN_FILE, Build, Trtexec, TrtexecRunner

OLDEST = (8, 5)
RECORD_FILE = "engine.json"
RECORD_VERSION = 1
MAX_WORKSPACE_MIB = 4096
LAYERS_PROFILED = 10
KEY_LENGTH = 24
KILLED = -9
NEWEST_CUDA = 13
OLD_DRIVER = re.compile(r"error:? *35\b|driver version is insufficient", re.IGNORECASE)
ENGINE_FOLDER = "engine"


@lru_cache(maxsize=None)
def _logger(trt: Any) -> Any:
    """TensorRT keeps using the first that it is given, so that one must never be freed."""
    return trt.Logger(trt.Logger.WARNING)


class TensorRTRunner(Runner):
    on_gpu = True

    def __init__(
        self, trt: Any, cuda: Cuda, plan: Path, model: Deployable, batch_size: int
    ) -> None:
        shape, outputs = model.input_shape(batch_size), model.outputs
        self.image_size, self.fixed_batch, self._cuda = shape[2:], batch_size, cuda
        cuda.activate()
        # TensorRT 8 builds a group or instance norm as a plugin, which only its parser registers.
        trt.init_libnvinfer_plugins(_logger(trt), "")
        self._runtime = trt.Runtime(_logger(trt))  # it must outlive the engine
        self._engine = self._runtime.deserialize_cuda_engine(plan.read_bytes())
        self._context = None if self._engine is None else self._engine.create_execution_context()
        if self._context is None:
            raise VitedgeError(
                f"TensorRT could not load {plan}. Free some GPU memory or, if the file is "
                f"damaged, delete {plan.parent} to build it again."
            )
        self._context.set_input_shape(INPUT_NAME, shape)
        self._pixels = Buffer(cuda, shape)
        self._outputs = {x: Buffer(cuda, tuple(self._context.get_tensor_shape(x))) for x in outputs}
        for name, buffer in {INPUT_NAME: self._pixels, **self._outputs}.items():
            self._context.set_tensor_address(name, buffer.device.value)
        scratch = getattr(self._engine, "device_memory_size_v2", None)
        scratch = self._engine.device_memory_size if scratch is None else scratch
        self.gpu_bytes = plan.stat().st_size + scratch + self._pixels.size.value
        self._stream = Stream(cuda)
        self._recording = self._record()

    def outputs(self, pixels: np.ndarray) -> dict[str, np.ndarray]:
        self._cuda.activate()
        self._pixels.values[...] = pixels
        self._stream.upload(self._pixels)
        if self._recording:
            self._stream.replay(self._recording)
        else:
            self._enqueue()
        for buffer in self._outputs.values():
            self._stream.download(buffer)
        self._stream.wait()
        return {name: buffer.values.copy() for name, buffer in self._outputs.items()}

    def _enqueue(self) -> None:
        if self._context is None or not self._context.execute_async_v3(self._stream.handle.value):
            raise VitedgeError("TensorRT could not run the engine. Free some GPU memory.")

    def _record(self) -> c_void_p | None:
        self._pixels.values[...] = 0
        self._stream.upload(self._pixels)
        self._enqueue()  # the first run sets things up, which cannot be recorded
        self._stream.wait()
        try:
            return self._stream.record(self._enqueue)
        except VitedgeError:
            log.warning("This engine cannot run as a CUDA graph, so it launches kernel by kernel.")
            return None


class TensorRT(Backend):
    """The Python API if it can be imported, and else trtexec."""

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._cuda = Cuda()
        self._module, self._trtexec = None, None
        try:
            self._module = importlib.import_module("tensorrt")
            self._version = ".".join(map(str, parse_version(self._module.__version__)))
        except ImportError as error:
            self._trtexec = Trtexec.find()
            if not self._trtexec:
                raise VitedgeError(
                    "TensorRT is not installed: neither its Python module nor trtexec was found. "
                    "On a Jetson, use the system's python3, or a venv made with "
                    f"--system-site-packages. Elsewhere, run `pip install {self._package()}`."
                ) from error
            self._version = self._trtexec.version
        if parse_version(self._version) < OLDEST:
            raise VitedgeError(f"TensorRT {self._version} is too old. Install 8.5 or later.")

    def describe(self) -> dict[str, Any]:
        engine = f"TensorRT {self._version}{' (trtexec)' if self._trtexec else ''}"
        return {"engine": engine, "tensorrt": self._version, **self._cuda.describe()}

    def identity(self, model: Deployable, batch_size: int) -> dict[str, Any]:
        """All that an engine is bound to."""
        bound = {"tensorrt": self._version, **self._cuda.describe()}
        return {**bound, "model_sha256": model.sha256, "batch_size": batch_size}

    def cached_engine(self, model: Deployable, batch_size: int) -> Path:
        """The folder that holds this engine, or will."""
        key = content_key(self.identity(model, batch_size), asdict(model.deployment))
        return cache_folder("engines") / key[:KEY_LENGTH]

    def build(self, model: Deployable, batch_size: int) -> dict[str, Any]:
        folder = self.cached_engine(model, batch_size)
        if not is_whole(folder):
            self._require_readable(model)
            require_space(model.file.stat().st_size)
            log.info("Building an engine for %s. That takes minutes, once.", model.name)
            with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".partial-") as scratch:
                built = Path(scratch, "engine")
                built.mkdir()
                self._build_into(built, model, batch_size)
                shutil.rmtree(folder, ignore_errors=True)
                built.rename(folder)
        return {**json.loads((folder / RECORD_FILE).read_bytes()), "path": str(folder / PLAN_FILE)}

    def open(self, model: Deployable, threads: int | None, batch_size: int) -> Runner:
        return self.load(Path(self.build(model, batch_size)["path"]), model, batch_size)

    def open_in_bundle(self, model: Deployable, threads: int | None, rebuild: bool) -> Runner:
        """The bundle keeps the engine, so that copies of it start at once."""
        folder = (bundle := model.file.parent) / ENGINE_FOLDER
        if rebuild:
            for stale in (folder, self.cached_engine(model, 1)):
                shutil.rmtree(stale, ignore_errors=True)
        if folder.exists() and not is_whole(folder):
            log.warning("The engine in %s is damaged, and is built again.", folder)
            shutil.rmtree(folder, ignore_errors=True)
        elif folder.exists():
            record = read_versioned_json(folder / RECORD_FILE, RECORD_VERSION)
            _require_match(folder, record, self.identity(model, 1))
            return self.load(folder / PLAN_FILE, model, 1)
        plan = Path(self.build(model, 1)["path"])
        try:
            with tempfile.TemporaryDirectory(dir=bundle, prefix=".partial-") as scratch:
                Path(shutil.copytree(plan.parent, Path(scratch, ENGINE_FOLDER))).rename(folder)
        except OSError:
            log.info("The bundle cannot be written, so its engine stays in %s.", plan.parent)
        return self.load(plan, model, 1)

    def load(self, plan: Path, model: Deployable, batch_size: int) -> Runner:
        if self._trtexec:
            return TrtexecRunner(self._trtexec, plan, model, batch_size)
        return TensorRTRunner(self._module, self._cuda, plan, model, batch_size)

    def _package(self) -> str:
        """Plain `tensorrt` is built for the newest CUDA, which an older driver cannot run."""
        return f"tensorrt-cu{min(self._cuda.newest_cuda(), NEWEST_CUDA)}"

    def _require_readable(self, model: Deployable) -> None:
        made, version = model.deployment, parse_version(self._version)
        if made.tensorrt is None:
            problem = "was not made for TensorRT"
        elif version < parse_version(made.tensorrt):
            problem = f"needs TensorRT {made.tensorrt} or later"
        elif made.leaves_halves_to_builder and version >= (11,):
            problem = "leaves half precision to the builder, as only TensorRT 8 to 10 allow"
        else:
            return
        raise InputError(
            f"{model.name} {problem}, and this machine has TensorRT {self._version}. Make it again "
            f"with `vitedge export BUNDLE --target tensorrt@{version[0]}.{version[1]}`."
        )

    def _build_into(self, folder: Path, model: Deployable, batch_size: int) -> None:
        key = content_key(self._version, self._cuda.describe())
        shared = cache_folder("engines") / f"{key[:KEY_LENGTH]}.timings"
        # The builder gets a copy, so that a build that is cut short cannot damage the cache.
        timings = folder / "timings"
        if shared.exists():
            shutil.copyfile(shared, timings)
        # A Jetson's GPU shares its memory with everything else.
        workspace_mib = min((self._cuda.total_memory() >> 20) // 4, MAX_WORKSPACE_MIB)
        job = Build.of(model, str(folder), str(timings), workspace_mib, batch_size)
        if self._trtexec:
            code, output = self._trtexec.build(job)
        else:
            code, output = call_in_subprocess(tensorrt_build.build, asdict(job))
        if code or not (folder / PLAN_FILE).is_file():
            raise self._failure(model, code, output)
        if timings.exists():
            timings.replace(shared)
        layers = folder / LAYERS_FILE
        if self._trtexec:
            runner = TrtexecRunner(self._trtexec, folder / PLAN_FILE, model, batch_size)
            layers.write_text(runner.layer_info(), encoding="utf-8")
        record = {
            "format_version": RECORD_VERSION,
            **self.identity(model, batch_size),
            "plan_sha256": file_sha256(folder / PLAN_FILE),
            "size_mb": (folder / PLAN_FILE).stat().st_size / 1e6,
            **tensorrt_build.summarise_layers(layers.read_text(encoding="utf-8")),
            "slowest_layers_ms": self._profile(folder / PLAN_FILE, model, batch_size),
        }
        (folder / RECORD_FILE).write_text(json.dumps(record, indent=1))

    def _profile(self, plan: Path, model: Deployable, batch_size: int) -> list[tuple[str, float]]:
        """Only trtexec is asked, and an engine is no worse for having no profile."""
        trtexec = self._trtexec or Trtexec.find()
        if not trtexec or trtexec.version != self._version:
            return []
        try:
            return TrtexecRunner(trtexec, plan, model, batch_size).profile()[:LAYERS_PROFILED]
        except VitedgeError:
            return []

    def _failure(self, model: Deployable, code: int, output: str) -> VitedgeError:
        if os.strerror(errno.ENOSPC) in output:
            return disk_full_error("the engine could not be saved")
        require_space(0)  # trtexec does not say why it could not save
        kept = cache_folder("engines") / "failed-build.log"
        kept.write_text(output, encoding="utf-8")
        if code == KILLED or "out of memory" in output.lower():
            remedy = "It ran out of memory: close other programs, or add swap"
        elif OLD_DRIVER.search(output):
            remedy = (
                f"The driver is too old for it: replace it with `pip install {self._package()}`"
            )
        else:
            remedy = "Try the recipe `gpu`, which does not quantize, or --precision fp32"
        return BuildError(
            f"TensorRT {self._version} could not build {model.name}. {remedy}. The whole log is "
            f"in {kept}.",
            details=tensorrt_build.useful_lines(output),
        )


def is_whole(folder: Path) -> bool:
    """An engine that was recorded without its hash is taken on trust."""
    try:
        record = json.loads((folder / RECORD_FILE).read_bytes())
        found = file_sha256(folder / PLAN_FILE)
    except (OSError, ValueError):
        return False
    return bool(record.get("plan_sha256", found) == found)


def _require_match(folder: Path, built: dict[str, Any], here: dict[str, Any]) -> None:
    if built.get("model_sha256") != here["model_sha256"]:
        problem = "was built from another model"
    elif any(built.get(key) != here[key] for key in here):
        problem = f"was built with {_machine(built)}, and this machine has {_machine(here)}"
    else:
        return
    raise InputError(
        f"The engine in {folder} {problem}. Build it here with `python predict.py --rebuild`."
    )


def _machine(record: dict[str, Any]) -> str:
    version, device, capability = map(record.get, ("tensorrt", "device", "capability"))
    return f"TensorRT {version} on {device} (SM {capability})"
