"""Building and running engines with trtexec, for a Python that cannot import TensorRT."""

from __future__ import annotations

import os
import shutil
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..errors import VitedgeError
from ..manifest import INPUT_NAME
from ..versions import parse_version
from . import tensorrt_logs
from .base import GPU_WARMUP_SECONDS, Runner
from .tensorrt_build import PLAN_FILE, Build

# JetPack leaves it off the PATH.
JETPACK_FOLDER = "/usr/src/tensorrt/bin"
# The versions from which a build takes other flags.
NEW_FLAGS = "8.4", "8.6", "10.0", "11.0"


@dataclass(frozen=True)
class Trtexec:
    """An unknown flag is fatal to it, so each version gets its own."""

    program: str
    version: str

    @classmethod
    def find(cls) -> Trtexec | None:
        program = shutil.which("trtexec") or shutil.which("trtexec", path=JETPACK_FOLDER)
        version = program and tensorrt_logs.version_in(_run([program, "--help"])[1])
        return cls(os.path.abspath(program), version) if program and version else None

    def build(self, job: Build) -> tuple[int, str]:
        """The exit code and the log."""
        code, log, _ = _run([self.program, *self.building_flags(job)])
        return code or int(not tensorrt_logs.passed(log)), log

    def building_flags(self, job: Build) -> list[str]:
        version = parse_version(self.version)
        shape = f"{INPUT_NAME}:{'x'.join(map(str, job.shape))}"
        # It refuses shapes for a graph that has them all fixed.
        bounds = () if job.fixed_batch else ("min", "opt", "max")
        # Before 8.4 it can pin no layer, so one that needs float32 keeps all of them in that.
        is_old = version < (8, 4)
        allowed = [x for x in job.allow if x != "fp16" or not (is_old and job.float32_layers)]
        flags = [
            f"--onnx={job.onnx}",
            f"--saveEngine={Path(job.folder, PLAN_FILE)}",
            f"--timingCacheFile={job.timing_cache}",
            *(f"--{bound}Shapes={shape}" for bound in bounds),
            # With no unit, as 10.3 would read MiB as bytes.
            f"--{'workspace=' if is_old else 'memPoolSize=workspace:'}{job.workspace_mib}",
            "--profilingVerbosity=detailed",
            "--noTF32",
            "--buildOnly" if version < (8, 6) else "--skipInference",
            *(f"--{precision}" for precision in allowed),
        ]
        if not job.weakly_typed and version >= (10,):
            flags.append("--stronglyTyped")
        if job.float32_layers and not is_old:
            pins = ",".join(f"{name}:fp32" for name in job.float32_layers)
            flags += ["--precisionConstraints=obey"]
            flags += [f"--layerPrecisions={pins}", f"--layerOutputTypes={pins}"]
        return flags

    def running_flags(self) -> list[str]:
        """As a bundle runs: a CUDA graph, copies included, no spinning. 11 flipped the defaults."""
        if parse_version(self.version) >= (11,):
            return ["--includeDataTransfers", "--noSpinWait"]
        return ["--useCudaGraph"]


class TrtexecRunner(Runner):
    """Each call starts trtexec, which takes seconds. Times are therefore trtexec's own."""

    on_gpu = True
    stays_loaded = False

    def __init__(self, trtexec: Trtexec, plan: Path, shape: tuple[int, int, int, int]) -> None:
        self.image_size, self._shape = shape[2:], shape
        self._command = [trtexec.program, f"--loadEngine={plan.resolve()}"]
        self._command += trtexec.running_flags()
        self._command.append(f"--shapes={INPUT_NAME}:{'x'.join(map(str, shape))}")

    def outputs(self, pixels: np.ndarray) -> list[np.ndarray]:
        flags = ["--warmUp=0", "--duration=0", "--iterations=1"]
        return tensorrt_logs.outputs_in(self._export("Output", pixels, flags)[0])

    def layer_info(self) -> str:
        flags = ["--duration=0", "--iterations=1", "--profilingVerbosity=detailed"]
        return self._export("LayerInfo", self.sample_input(self._shape[0]), flags)[0]

    def profile(self) -> list[tuple[str, float]]:
        flags = ["--duration=0", "--iterations=20", "--separateProfileRun"]
        profile, _ = self._export("Profile", self.sample_input(self._shape[0]), flags)
        return tensorrt_logs.slowest_layers(profile)

    def time(self, *flags: str) -> tuple[list[float], float]:
        """The milliseconds that trtexec measured, and when it began to run the engine."""
        warmed = [f"--warmUp={GPU_WARMUP_SECONDS * 1000:.0f}", *flags]
        times, began = self._export("Times", self.sample_input(self._shape[0]), warmed)
        return tensorrt_logs.latencies_in(times), began

    def _export(self, what: str, pixels: np.ndarray, flags: list[str]) -> tuple[str, float]:
        with tempfile.TemporaryDirectory() as folder:
            pixels.astype("<f4").reshape(self._shape).tofile(Path(folder, "pixels"))
            # Relative names, as a comma or colon in a path would split the flag's value.
            files = [f"--loadInputs={INPUT_NAME}:pixels", f"--export{what}=exported"]
            code, log, began = _run([*self._command, *flags, *files], folder)
            exported = Path(folder, "exported")
            if code or not tensorrt_logs.passed(log) or not exported.is_file():
                raise VitedgeError(
                    f"trtexec could not run the engine, or wrote no {what.lower()}. Check that "
                    "the GPU has free memory, and try again.",
                    details=tensorrt_logs.useful_lines(log),
                )
            self.gpu_bytes = tensorrt_logs.gpu_bytes_in(log)
            return exported.read_text(), began


def _run(command: list[str], folder: str | None = None) -> tuple[int, str, float]:
    """The exit code, the log, and when inference began."""
    lines, began = [], time.perf_counter()
    with subprocess.Popen(
        command,
        cwd=folder,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    ) as process:
        for line in process.stdout or ():
            began = time.perf_counter() if "Starting inference" in line else began
            lines.append(line)
    return process.returncode, "".join(lines), began
