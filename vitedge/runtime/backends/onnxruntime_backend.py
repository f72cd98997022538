"""Running an ONNX file with ONNX Runtime. Scoring, timing and deployment share these settings."""

from __future__ import annotations

import contextlib
import importlib
import json
import sys
import tempfile
from pathlib import Path
from typing import Any, Iterator

import numpy as np
import onnxruntime
from onnxruntime import InferenceSession, SessionOptions

from ..cache import cache_folder
from ..deployable import Deployable, Deployment
from ..engines import Engine
from ..errors import BuildError, InputError, VitedgeError, first_line, log
from ..machine import is_arm, may_overflow_full_range, parse_version, physical_cores
from ..manifest import INPUT_NAME
from . import Backend, Runner
from .cuda import Cuda

ENGINE_NAME = f"ONNX Runtime {onnxruntime.__version__}"
CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
TENSORRT_PROVIDER = "TensorrtExecutionProvider"
ONE_THREAD_GMACS = 0.05


def session_options(
    threads: int | None, for_gpu: bool = False, full_range: bool = False
) -> SessionOptions:
    options = SessionOptions()
    options.intra_op_num_threads = threads or physical_cores()
    options.log_severity_level = 3
    # Workers that spin on after a run would steal cores from decoding and from the next model.
    for switch in ("session.force_spinning_stop", *overflow_switches(for_gpu, full_range)):
        options.add_session_config_entry(switch, "1")
    return options


def threads_that_pay(model: Deployable, threads: int | None) -> int | None:
    """An x86 core ends a tiny layer sooner than it could hand half of it to another."""
    is_tiny = 0 < (model.manifest.get("gmacs_exported") or 0) < ONE_THREAD_GMACS
    return 1 if is_tiny and not is_arm() else threads


def overflow_switches(for_gpu: bool, full_range: bool) -> list[str]:
    """What keeps full-range weights from overflowing on x86 without VNNI.

    A GPU's are then not fused into integer kernels. ARM's get slower kernels, on such a CPU only.
    """
    return ["session.disable_quant_qdq"] * for_gpu + ["session.x64quantprecision"] * full_range


def open_session(model: Path | bytes, options: SessionOptions) -> InferenceSession:
    source = model if isinstance(model, bytes) else str(model)
    return InferenceSession(source, options, providers=[CPU])


class _Session(Runner):
    def __init__(self, session: InferenceSession) -> None:
        self._session, self._names = session, [output.name for output in session.get_outputs()]
        self.image_size = tuple(session.get_inputs()[0].shape[2:])
        self.on_gpu = session.get_providers()[0] != CPU

    def outputs(self, pixels: np.ndarray) -> dict[str, np.ndarray]:
        return dict(zip(self._names, self._session.run(self._names, {INPUT_NAME: pixels})))


class CpuSession(_Session):
    """A file on the CPU. One that was made `for_gpu` has its rounding simulated in float."""

    def __init__(
        self,
        model: Path | bytes,
        threads: int | None = None,
        for_gpu: bool = False,
        full_range: bool = False,
    ) -> None:
        super().__init__(open_session(model, session_options(threads, for_gpu, full_range)))

    @classmethod
    def of(cls, file: Path, made: Deployment, threads: int | None = None) -> CpuSession:
        return cls(file, threads, made.for_gpu, made.full_range)


def _warn_of_this_cpu(model: Deployable) -> None:
    made = model.deployment
    if made.full_range and may_overflow_full_range():
        log.warning(
            "A file that is made for ARM can overflow on this CPU, which shows no VNNI. It runs on "
            "slower kernels that do not. Other programs must set session.x64quantprecision."
        )
    rounds_halves = model.precision == "int8" and made.float_precision == "fp16"
    if rounds_halves and not made.weakly_typed and parse_version(ENGINE_NAME) < (1, 32):
        log.warning(
            "On the CPU, %s may round half-precision values towards zero, and so be less accurate "
            "than TensorRT. Use 1.32 or later.",
            ENGINE_NAME,
        )


class OnnxRuntime(Backend):
    """On the CPU."""

    def describe(self) -> dict[str, Any]:
        return {"engine": ENGINE_NAME}

    def open(self, model: Deployable, threads: int | None, batch_size: int) -> Runner:
        _warn_of_this_cpu(model)
        try:
            return CpuSession.of(model.file, model.deployment, threads_that_pay(model, threads))
        except Exception as error:  # its errors share no base class
            oldest = model.deployment.onnxruntime
            if parse_version(ENGINE_NAME) < parse_version(oldest):
                raise InputError(
                    f"{model.name} needs ONNX Runtime {oldest} or later, and this is "
                    f"{ENGINE_NAME}. Upgrade it, which may take a newer Python, or use the recipe "
                    "`int8`."
                ) from error
            raise BuildError(
                f"{ENGINE_NAME} cannot load {model.name} ({first_line(error)}). Upgrade it, or "
                "make the bundle again with `vitedge export`."
            ) from error

    def profile(
        self, model: Deployable, threads: int | None, pixels: np.ndarray, runs: int
    ) -> Iterator[tuple[str, str, float]]:
        with tempfile.TemporaryDirectory() as scratch:
            made, threads = model.deployment, threads_that_pay(model, threads)
            options = session_options(threads, made.for_gpu, made.full_range)
            options.enable_profiling, options.profile_file_prefix = True, f"{scratch}/profile"
            session = open_session(model.file, options)
            for _ in range(runs):
                session.run(None, {INPUT_NAME: pixels})
            events = json.loads(Path(session.end_profiling()).read_bytes())
        for event in events:
            # The time of a Scan is that of the nodes within it.
            if event["name"].endswith("_kernel_time") and event["args"]["op_name"] != "Scan":
                yield event["name"], event["args"]["op_name"], event["dur"] / 1000


class OnCuda(Backend):
    _provider = CUDA
    _remedy = "Install its CUDA and cuDNN: `pip install 'onnxruntime-gpu[cuda,cudnn]'`."

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        if self._provider not in onnxruntime.get_available_providers():
            raise VitedgeError(
                f"{ENGINE_NAME} here has no {self._provider}. Run `pip uninstall onnxruntime` and "
                "`pip install onnxruntime-gpu`; on a Jetson, take NVIDIA's build for its JetPack."
            )
        self._gpu = Cuda()
        # pip puts its libraries where the system's loader does not look.
        if hasattr(onnxruntime, "preload_dlls"):  # from 1.21 on
            with contextlib.redirect_stdout(sys.stderr):  # it prints what it misses
                onnxruntime.preload_dlls()

    def describe(self) -> dict[str, Any]:
        return {"engine": f"{ENGINE_NAME} ({self._provider})", **self._gpu.describe()}

    def open(self, model: Deployable, threads: int | None, batch_size: int) -> Runner:
        try:
            session = self._on_gpu(model, threads, wholly=True)
        except Exception:  # its errors share no base class
            session = self._partly_on_gpu(model, threads)
        if session.get_providers()[0] != self._provider:
            raise VitedgeError(
                f"{ENGINE_NAME} could not start {self._provider}, and would have used "
                f"{session.get_providers()[0]}. {self._remedy}"
            )
        return _Session(session)

    def _partly_on_gpu(self, model: Deployable, threads: int | None) -> InferenceSession:
        try:
            session = self._on_gpu(model, threads, wholly=False)
        except Exception as error:
            raise BuildError(
                f"{self._provider} cannot load {model.name} ({first_line(error)}). Export it for "
                f"this engine, with --target {self.engine.name}."
            ) from error
        if session.get_providers()[0] == self._provider:
            log.warning("%s leaves some nodes of %s on the CPU.", self._provider, model.name)
        return session

    def _on_gpu(self, model: Deployable, threads: int | None, wholly: bool) -> InferenceSession:
        options = session_options(threads)
        options.add_session_config_entry("session.disable_cpu_ep_fallback", str(int(wholly)))
        providers = self._providers(model, options)
        return InferenceSession(str(model.file), options, providers=providers, enable_fallback=0)

    def _providers(self, model: Deployable, options: SessionOptions) -> list[tuple[str, Any]]:
        return [(CUDA, {"use_tf32": 0})]


class OnTensorRT(OnCuda):
    _provider = TENSORRT_PROVIDER
    _remedy = (
        "It needs its own CUDA and cuDNN, and TensorRT 10 and no later one: `pip install "
        "'onnxruntime-gpu[cuda,cudnn]' 'tensorrt>=10,<11'`."
    )

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        with contextlib.suppress(ImportError):  # a system's own is found without it
            importlib.import_module("tensorrt")

    def _providers(self, model: Deployable, options: SessionOptions) -> list[tuple[str, Any]]:
        # TensorRT must meet the Q/DQ pairs as they were written.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        own = TENSORRT_PROVIDER, self._tensorrt_options(model)
        return [own, *super()._providers(model, options)]

    def _tensorrt_options(self, model: Deployable) -> dict[str, Any]:
        # The provider's own cache cannot tell two models of one shape apart.
        cache = cache_folder("engines", f"onnxruntime-{onnxruntime.__version__}-{model.sha256}")
        # Either flag has the builder ignore the graph's types, and so its casts to float32.
        is_weak = model.deployment.weakly_typed
        return {
            "trt_fp16_enable": is_weak and model.deployment.float_precision == "fp16",
            "trt_int8_enable": is_weak and model.precision == "int8",
            "trt_layer_norm_fp32_fallback": is_weak,
            "trt_engine_cache_enable": True,
            "trt_timing_cache_enable": True,
            "trt_engine_cache_path": str(cache),
        }
