"""Finding a backend by its engine's name."""

from __future__ import annotations

from ..deployable import CPU_ENGINE, OPENVINO
from ..errors import InputError, VitedgeError, first_line
from .base import Backend

ENGINES = (CPU_ENGINE, OPENVINO, "onnxruntime-cuda", "onnxruntime-tensorrt", "tensorrt")


def find_backend(name: str) -> Backend:
    """Each engine is imported only if asked for, as a device has just one."""
    if name not in ENGINES:
        raise InputError(f"Unknown engine '{name}'. Use one of: {', '.join(ENGINES)}.")
    if name == "tensorrt":
        from .tensorrt_backend import TensorRT

        return TensorRT()
    if name == OPENVINO:
        from .openvino_backend import OpenVino

        return OpenVino()
    try:
        from .onnxruntime_backend import OnnxRuntime
    except ImportError as error:
        package = "onnxruntime" if name == CPU_ENGINE else "onnxruntime-gpu"
        raise VitedgeError(
            f"ONNX Runtime cannot be loaded ({first_line(error)}). Run `pip install {package}`."
        ) from error
    return OnnxRuntime(name)
