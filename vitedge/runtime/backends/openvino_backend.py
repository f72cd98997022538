"""Running an ONNX file with OpenVINO, on the CPU."""

from __future__ import annotations

import importlib
from typing import Any, Iterator

import numpy as np

from ..deployable import Deployable
from ..engines import Engine
from ..errors import BuildError, InputError, VitedgeError, first_line, log
from ..machine import is_arm, may_overflow_full_range, physical_cores
from . import Backend, Runner

FLOAT_TYPES = {"fp32": "f32", "fp16": "f16", "bf16": "bf16"}


class OpenVino(Backend):
    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        try:
            self._openvino = importlib.import_module("openvino")
        except ImportError as error:
            raise VitedgeError(
                f"OpenVINO cannot be loaded ({first_line(error)}). Run `pip install openvino`."
            ) from error

    def describe(self) -> dict[str, Any]:
        version = self._openvino.__version__.partition("-")[0]
        return {"engine": f"OpenVINO {version}", "bf16_runs_as": self._narrowest_float()}

    def open(self, model: Deployable, threads: int | None, batch_size: int) -> Runner:
        return CompiledModel(self.compile(model, threads, batch_size), model)

    def profile(
        self, model: Deployable, threads: int | None, pixels: np.ndarray, runs: int
    ) -> Iterator[tuple[str, str, float]]:
        request = self.compile(model, threads, 1, profiled=True).create_infer_request()
        for _ in range(runs):
            request.infer([pixels])
        # Its counters are means over all runs so far.
        for node in request.profiling_info:
            if seconds := node.real_time.total_seconds():
                yield node.node_name, node.node_type, 1000 * seconds

    def compile(
        self, model: Deployable, threads: int | None, batch_size: int, profiled: bool = False
    ) -> Any:
        core, size = self._openvino.Core(), model.preprocessing.size
        _check_this_cpu(model)
        floats = self._narrowest_float() if model.deployment.float_precision == "bf16" else "fp32"
        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": threads or physical_cores(),
            # Left to itself, OpenVINO would narrow float32 wherever the CPU can.
            "INFERENCE_PRECISION_HINT": FLOAT_TYPES[floats],
            # Pinned threads would stay so for whatever the process runs next.
            "ENABLE_CPU_PINNING": False,
            "PERF_COUNT": profiled,
        }
        try:
            graph = core.read_model(str(model.file))
            graph.reshape([batch_size, 3, *size])
            return core.compile_model(graph, "CPU", settings)
        except RuntimeError as error:
            raise BuildError(
                f"OpenVINO cannot load {model.name} ({str(error).strip().splitlines()[-1]}). "
                "Export it for this engine, with --target openvino."
            ) from error

    def _narrowest_float(self) -> str:
        """ARM has no bfloat16 in OpenVINO, and takes half precision in its place."""
        capabilities = self._openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        narrow = "fp16" if is_arm() else "bf16"
        return narrow if narrow.upper() in capabilities else "fp32"


def _check_this_cpu(model: Deployable) -> None:
    if is_arm() and model.precision.startswith("int"):
        log.warning(
            "On ARM, OpenVINO runs quantized layers in float, so %s gains no speed from them. Use "
            "--target arm64.",
            model.name,
        )
    if model.deployment.full_range and may_overflow_full_range():
        raise InputError(
            f"{model.name} is for ARM, and in OpenVINO its weights would overflow on this CPU. "
            "Run it with onnxruntime."
        )


class CompiledModel(Runner):
    def __init__(self, compiled: Any, model: Deployable) -> None:
        self.compiled, self._names = compiled, model.outputs
        self.image_size = model.preprocessing.size
        self.fixed_batch = compiled.input().shape[0]
        self._request = compiled.create_infer_request()

    def outputs(self, pixels: np.ndarray) -> dict[str, np.ndarray]:
        return dict(zip(self._names, self._request.infer([pixels], share_inputs=True).to_tuple()))
