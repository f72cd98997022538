"""Running an ONNX file with OpenVINO, on the CPU."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..deployable import OPENVINO, Deployable
from ..errors import BuildError, InputError, VitedgeError, first_line, log
from ..machine import is_arm, may_overflow_full_range, physical_cores
from .base import Runner

FLOAT_TYPES = {"fp32": "f32", "fp16": "f16", "bf16": "bf16"}


def import_openvino() -> Any:
    try:
        import openvino
    except ImportError as error:
        raise VitedgeError(
            f"OpenVINO cannot be loaded ({first_line(error)}). Run `pip install openvino`."
        ) from error
    return openvino


class OpenVino:
    name = OPENVINO

    def __init__(self) -> None:
        self._openvino = import_openvino()

    def describe(self) -> dict[str, Any]:
        version = self._openvino.__version__.partition("-")[0]
        return {"engine": f"OpenVINO {version}", "bf16_runs_as": self._narrowest_float()}

    def build(self, model: Deployable, batch_size: int) -> None:
        return None

    def open(self, model: Deployable, threads: int | None, batch_size: int) -> Runner:
        return CompiledModel(self.compile(model, threads, batch_size), model.preprocessing.size)

    def compile(
        self, model: Deployable, threads: int | None, batch_size: int, profiled: bool = False
    ) -> Any:
        core, size = self._openvino.Core(), model.preprocessing.size
        _check_this_cpu(model)
        may_narrow = model.deployment.float_precision == "bf16"
        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": threads or physical_cores(),
            # Left to itself, OpenVINO would narrow float32 wherever the CPU can.
            "INFERENCE_PRECISION_HINT": FLOAT_TYPES[
                self._narrowest_float() if may_narrow else "fp32"
            ],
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
    def __init__(self, compiled: Any, image_size: tuple[int, int]) -> None:
        self.compiled, self.image_size = compiled, image_size
        self._request = compiled.create_infer_request()

    def outputs(self, pixels: np.ndarray) -> list[np.ndarray]:
        return list(self._request.infer([pixels], share_inputs=True).to_tuple())
