"""Running an ONNX file with OpenVINO, on the CPU."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..deployable import OPENVINO, Deployable
from ..errors import BuildError, VitedgeError, first_line
from ..machine import available_cores
from .base import Runner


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
        return {"engine": f"OpenVINO {self._openvino.__version__.partition('-')[0]}"}

    def build(self, model: Deployable, batch_size: int) -> None:
        return None

    def open(self, model: Deployable, threads: int | None, batch_size: int) -> Runner:
        return CompiledModel(self.compile(model, threads, batch_size), model.preprocessing.size)

    def compile(
        self, model: Deployable, threads: int | None, batch_size: int, profiled: bool = False
    ) -> Any:
        core, size = self._openvino.Core(), model.preprocessing.size
        has_bf16 = "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        in_bf16 = has_bf16 and model.deployment.float_precision == "bf16"
        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": threads or available_cores(),
            # Left to itself, OpenVINO would narrow float32 wherever the CPU can.
            "INFERENCE_PRECISION_HINT": "bf16" if in_bf16 else "f32",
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


class CompiledModel(Runner):
    def __init__(self, compiled: Any, image_size: tuple[int, int]) -> None:
        self.compiled, self.image_size = compiled, image_size
        self._request = compiled.create_infer_request()

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        logits: np.ndarray = self._request.infer([pixels], share_inputs=True)[0]
        return logits
