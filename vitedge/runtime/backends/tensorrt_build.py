"""Building an engine, by TensorRT's Python API (8.5 to 11) or by trtexec, which also runs one."""

from __future__ import annotations

import importlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..deployable import Deployable
from ..errors import VitedgeError
from ..machine import parse_version
from ..manifest import INPUT_NAME
from . import GPU_WARMUP_SECONDS, Runner

PLAN_FILE = "model.plan"
LAYERS_FILE = "layers.json"
MAX_LINES = 8
LONGEST_LINE = 300
_TAGGED = re.compile(r"(?:\[[\d/:-]+\] )?(?:\[TRT\] )?\[([EFWIV])\] ?(?:\[TRT\] )?(.*)")
# Said after every failure, whatever its cause.
_AFTERMATH = re.compile(
    r"--- (Begin|End) node|^(input|output): |Engine could not be created|Building engine failed"
    r"|Failed to create engine from|Engine set up failed|Parsing model failed|Failed to parse onnx"
)
_PRECISIONS = {
    "int8": "int8",
    "fp8": "fp8",
    "bf16": "bf16|bfloat",
    "fp16": "fp16|half",
    "fp32": "fp32|float",
}
# JetPack leaves it off the PATH.
JETPACK_FOLDER = "/usr/src/tensorrt/bin"
# The versions from which a build takes other flags.
NEW_FLAGS = "8.4", "8.6", "10.0", "11.0"


@dataclass(frozen=True)
class Build:
    """The engine and its layers go into `folder`. `allow` is for a weakly typed graph alone."""

    onnx: str
    folder: str
    timing_cache: str
    shape: list[int]
    workspace_mib: int
    weakly_typed: bool
    allow: list[str]
    float32_layers: list[str]
    fixed_batch: bool = False

    @classmethod
    def of(
        cls, model: Deployable, folder: str, timing_cache: str, workspace_mib: int, batch_size: int
    ) -> Build:
        made, shape = model.deployment, list(model.input_shape(batch_size))
        narrow = sorted({made.float_precision, model.precision} - {"fp32"})
        typing = made.weakly_typed, narrow if made.weakly_typed else [], made.float32_layers
        file = str(model.file.resolve())
        return cls(file, folder, timing_cache, shape, workspace_mib, *typing, made.fixed_batch)


def build(settings: dict[str, Any]) -> None:
    """For a process of its own: the builder is native code, and keeps gigabytes when done."""
    job, trt = Build(**settings), importlib.import_module("tensorrt")
    logger = trt.Logger(trt.Logger.WARNING)
    builder = trt.Builder(logger)
    network = builder.create_network(_network_flags(trt, job))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(job.onnx):
        sys.exit("\n".join(f"[E] {parser.get_error(each)}" for each in range(parser.num_errors)))
    config = _configure(trt, builder, network, job)
    stored = Path(job.timing_cache)
    timings = config.create_timing_cache(stored.read_bytes() if stored.exists() else b"")
    if timings is not None:
        config.set_timing_cache(timings, False)
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        sys.exit("[E] The builder gave no engine")
    Path(job.folder, PLAN_FILE).write_bytes(plan)
    if timings is not None:
        stored.write_bytes(timings.serialize())
    runtime = trt.Runtime(logger)
    engine = runtime.deserialize_cuda_engine(plan)
    if engine is None:
        sys.exit("[E] The engine was built, but does not load")
    inspector = engine.create_engine_inspector()
    layers = inspector.get_engine_information(trt.LayerInformationFormat.JSON)
    Path(job.folder, LAYERS_FILE).write_text(layers, encoding="utf-8")
    del inspector, engine  # in this order, as in 8.5 neither keeps its maker alive


def _network_flags(trt: Any, job: Build) -> int:
    flags = trt.NetworkDefinitionCreationFlag
    if parse_version(trt.__version__)[0] == 8:
        return 1 << int(flags.EXPLICIT_BATCH)
    return 0 if job.weakly_typed else 1 << int(flags.STRONGLY_TYPED)


def _configure(trt: Any, builder: Any, network: Any, job: Build) -> Any:
    config = builder.create_builder_config()
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, job.workspace_mib << 20)
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    config.clear_flag(trt.BuilderFlag.TF32)
    profile = builder.create_optimization_profile()
    profile.set_shape(INPUT_NAME, job.shape, job.shape, job.shape)
    config.add_optimization_profile(profile)
    for precision in job.allow:
        config.set_flag(getattr(trt.BuilderFlag, precision.upper()))
    if job.float32_layers:
        config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
    for layer in map(network.get_layer, range(network.num_layers)):
        if layer.name in job.float32_layers:
            layer.precision = trt.float32
            layer.set_output_type(0, trt.float32)
    return config


def version_in(log: str) -> str | None:
    """trtexec's tag is v8502 for 8.5.2, and v100300 for 10.3.0."""
    tag = re.search(r"\[TensorRT v(?:(\d\d)(\d\d)|(\d)(\d))(\d\d)\]", log)
    return tag and ".".join(str(int(part)) for part in tag.groups() if part)


def passed(log: str) -> bool:
    """A crash leaves no verdict, and so has not passed."""
    return bool(re.search(r"^&&&& PASSED", log, re.MULTILINE))


def useful_lines(log: str) -> list[str]:
    """The errors, with the untagged lines after them, where the cause often is."""
    lines = [line.strip() for line in log.splitlines() if line.strip()]
    found, in_error = [], False
    for line in lines:
        tagged = _TAGGED.match(line)
        if tagged or line.startswith("&&&&"):
            in_error = bool(tagged and tagged.group(1) in "EF")
        text = tagged.group(2) if tagged else line
        if (in_error or "No importer registered" in text) and not _AFTERMATH.search(text):
            found.append(text)
    chosen = list(dict.fromkeys(found))[:MAX_LINES] or lines[-MAX_LINES:]
    return [line[:LONGEST_LINE] for line in chosen]


def gpu_bytes_in(log: str) -> int | None:
    """What TensorRT held on the GPU once the engine and its context were loaded."""
    totals = re.findall(r"TensorRT-managed allocation .* GPU (\d+) \(MiB\)", log)
    return int(totals[-1]) << 20 if totals else None


def latencies_in(times: str) -> list[float]:
    """From --exportTimes: each run's milliseconds, with the copies to and from the GPU."""
    return [run["latencyMs"] for run in json.loads(times)]


def slowest_layers(profile: str) -> list[tuple[str, float]]:
    """From --exportProfile: names and median milliseconds. It is not JSON if a name has quotes."""
    layers = re.findall(r'"name" : "(.*)", "timeMs".*"medianMs" : ([^,]+),', profile)
    return sorted(((name, float(time)) for name, time in layers), key=lambda layer: -layer[1])


def outputs_in(exported: str) -> dict[str, np.ndarray]:
    """From --exportOutput, which spells what is not finite as C does."""
    spelled = re.sub(r"-?\bnan\b", "NaN", re.sub(r"\binf\b", "Infinity", exported))
    found = {}
    for output in json.loads(spelled):
        shape = [int(size) for size in output["dimensions"].split("x")]
        found[output["name"]] = np.array(output["values"], np.float32).reshape(shape)
    return found


def summarise_layers(layer_info: str) -> dict[str, Any]:
    """How many layers read each precision, and how many are fused attention kernels.

    The latter is unknown if TensorRT made whole blocks into one opaque layer, as version 8 does.
    """
    layers = json.loads(layer_info, strict=False)["Layers"]
    described = [layer if isinstance(layer, dict) else {"Name": layer} for layer in layers]
    names = [f"{layer.get('Name')} {layer.get('TacticName')}".lower() for layer in described]
    precisions = dict(Counter(map(_precision_of, described)))
    fused, is_opaque = sum("mha" in x for x in names), any("foreignnode" in x for x in names)
    return {"layers": precisions, "fused_attention": fused or (None if is_opaque else 0)}


def _precision_of(layer: dict[str, Any]) -> str:
    """That of its narrowest input."""
    inputs = layer.get("Inputs", [])
    types = " ".join(str(each.get("Datatype") or each.get("Format/Datatype")) for each in inputs)
    for precision, spellings in _PRECISIONS.items():
        if re.search(spellings, types, re.IGNORECASE):
            return precision
    return "other"


@dataclass(frozen=True)
class Trtexec:
    """An unknown flag is fatal to it, so each version gets its own."""

    program: str
    version: str

    @classmethod
    def find(cls) -> Trtexec | None:
        program = shutil.which("trtexec") or shutil.which("trtexec", path=JETPACK_FOLDER)
        version = program and version_in(_run([program, "--help"])[1])
        return cls(os.path.abspath(program), version) if program and version else None

    def build(self, job: Build) -> tuple[int, str]:
        """The exit code and the log."""
        code, log, _ = _run([self.program, *self.building_flags(job)])
        return code or int(not passed(log)), log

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

    def __init__(self, trtexec: Trtexec, plan: Path, model: Deployable, batch_size: int) -> None:
        self._shape, self._names = model.input_shape(batch_size), model.outputs
        self.image_size, self.fixed_batch = model.preprocessing.size, batch_size
        self._command = [trtexec.program, f"--loadEngine={plan.resolve()}"]
        self._command += trtexec.running_flags()
        self._command.append(f"--shapes={INPUT_NAME}:{'x'.join(map(str, self._shape))}")

    def outputs(self, pixels: np.ndarray) -> dict[str, np.ndarray]:
        flags = ["--warmUp=0", "--duration=0", "--iterations=1"]
        found = outputs_in(self._export("Output", flags, pixels)[0])
        return {name: found[name] for name in self._names}

    def layer_info(self) -> str:
        flags = ["--duration=0", "--iterations=1", "--profilingVerbosity=detailed"]
        return self._export("LayerInfo", flags)[0]

    def profile(self) -> list[tuple[str, float]]:
        flags = ["--duration=0", "--iterations=20", "--separateProfileRun"]
        return slowest_layers(self._export("Profile", flags)[0])

    def time(self, *flags: str) -> tuple[list[float], float]:
        """The milliseconds that trtexec measured, and when it began to run the engine."""
        times, began = self._export("Times", [f"--warmUp={GPU_WARMUP_SECONDS * 1000:.0f}", *flags])
        return latencies_in(times), began

    def _export(
        self, what: str, flags: list[str], pixels: np.ndarray | None = None
    ) -> tuple[str, float]:
        pixels = self.sample_input(self._shape[0]) if pixels is None else pixels
        with tempfile.TemporaryDirectory() as folder:
            pixels.astype("<f4").reshape(self._shape).tofile(Path(folder, "pixels"))
            # Relative names, as a comma or colon in a path would split the flag's value.
            files = [f"--loadInputs={INPUT_NAME}:pixels", f"--export{what}=exported"]
            code, log, began = _run([*self._command, *flags, *files], folder)
            exported = Path(folder, "exported")
            if code or not passed(log) or not exported.is_file():
                raise VitedgeError(
                    f"trtexec could not run the engine, or wrote no {what.lower()}. Check that "
                    "the GPU has free memory, and try again.",
                    details=useful_lines(log),
                )
            self.gpu_bytes = gpu_bytes_in(log)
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
