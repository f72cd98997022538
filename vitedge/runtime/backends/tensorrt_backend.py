"""TensorRT on this machine: finding it, and building each engine once."""

from __future__ import annotations

import errno
import importlib
import json
import os
import re
import shutil
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..cache import cache_folder, disk_full_error, require_space
from ..deployable import Deployable
from ..errors import BuildError, InputError, VitedgeError, log
from ..hashing import content_key, file_sha256
from ..isolation import call_in_subprocess
from ..versions import parse_version
from . import tensorrt_build, tensorrt_logs
from .base import Runner
from .cuda import Cuda
from .tensorrt_build import LAYERS_FILE, PLAN_FILE, Build
from .tensorrt_runner import TensorRTRunner
from .trtexec import Trtexec, TrtexecRunner

OLDEST = (8, 5)
RECORD_FILE = "engine.json"
RECORD_VERSION = 1
MAX_WORKSPACE_MIB = 4096
LAYERS_PROFILED = 10
KEY_LENGTH = 24
KILLED = -9
NEWEST_CUDA = 13
OLD_DRIVER = re.compile(r"error:? *35\b|driver version is insufficient", re.IGNORECASE)


class TensorRT:
    """The Python API if it can be imported, and else trtexec."""

    name = "tensorrt"

    def __init__(self) -> None:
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

    def load(self, plan: Path, model: Deployable, batch_size: int) -> Runner:
        shape = model.input_shape(batch_size)
        if self._trtexec:
            return TrtexecRunner(self._trtexec, plan, shape)
        return TensorRTRunner(self._module, self._cuda, plan, shape, model.output_names)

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
            runner = TrtexecRunner(self._trtexec, folder / PLAN_FILE, model.input_shape(batch_size))
            layers.write_text(runner.layer_info(), encoding="utf-8")
        record = {
            "format_version": RECORD_VERSION,
            **self.identity(model, batch_size),
            "plan_sha256": file_sha256(folder / PLAN_FILE),
            "size_mb": (folder / PLAN_FILE).stat().st_size / 1e6,
            **tensorrt_logs.summarise_layers(layers.read_text(encoding="utf-8")),
            "slowest_layers_ms": self._profile(folder / PLAN_FILE, model, batch_size),
        }
        (folder / RECORD_FILE).write_text(json.dumps(record, indent=1))

    def _profile(self, plan: Path, model: Deployable, batch_size: int) -> list[tuple[str, float]]:
        """Only trtexec is asked, and an engine is no worse for having no profile."""
        trtexec = self._trtexec or Trtexec.find()
        if not trtexec or trtexec.version != self._version:
            return []
        runner = TrtexecRunner(trtexec, plan, model.input_shape(batch_size))
        try:
            return runner.profile()[:LAYERS_PROFILED]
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
            details=tensorrt_logs.useful_lines(output),
        )


def is_whole(folder: Path) -> bool:
    """An engine that was recorded without its hash is taken on trust."""
    try:
        record = json.loads((folder / RECORD_FILE).read_bytes())
        found = file_sha256(folder / PLAN_FILE)
    except (OSError, ValueError):
        return False
    return bool(record.get("plan_sha256", found) == found)
