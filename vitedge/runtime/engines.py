"""What is known of each engine. No other code tells engines apart: it reads these records."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from .errors import InputError

# Its graphs also suit every later version.
USUAL_TENSORRT = "10.3"


@dataclass(frozen=True)
class Engine:
    """`backend` names the class that runs its files, and `package` is what pip installs for that.

    The first of its `precisions` is the usual one for float layers. `schemes` name its integer
    formats, and `placement` where it rounds a traced graph. `plain_attention` is the textbook form.
    `tensorrt` is the version whose parser reads its graphs, if one does.

    The engine that `is_reference` verifies every export, and alone runs weights in groups.
    One with a `bundle_engine` runs the checkpoint. A bundle has no torch, and so takes that one.
    """

    name: str
    backend: str
    package: str
    device: Literal["cpu", "gpu"]
    precisions: tuple[str, ...]
    schemes: tuple[str, ...] = ()
    activation_mode: Literal["static", "dynamic"] = "static"
    placement: str = "layer inputs"
    plain_attention: bool = True
    tensorrt: str | None = None
    model_file: str = "model.onnx"
    is_reference: bool = False
    bundle_engine: Engine | None = None

    @property
    def on_gpu(self) -> bool:
        return self.device == "gpu"

    @property
    def runs_checkpoint(self) -> bool:
        return self.bundle_engine is not None


ONNXRUNTIME = Engine(
    "onnxruntime",
    ".onnxruntime_backend.OnnxRuntime",
    "onnxruntime",
    "cpu",
    ("fp32", "int8"),
    schemes=("cpu-u8-s7",),
    # Dynamic ranges are as fast as static ones there, as their kernel takes the bias too.
    activation_mode="dynamic",
    placement="whole maps",
    plain_attention=False,
    is_reference=True,
)
OPENVINO = Engine(
    "openvino",
    ".openvino_backend.OpenVino",
    "openvino",
    "cpu",
    ("bf16", "fp32", "int8"),
    schemes=("openvino-u8-s7",),
    placement="fused additions",
)
ONNXRUNTIME_CUDA = Engine(
    "onnxruntime-cuda", ".onnxruntime_backend.OnCuda", "onnxruntime-gpu", "gpu", ("fp16", "fp32")
)
ONNXRUNTIME_TENSORRT = replace(
    ONNXRUNTIME_CUDA,
    name="onnxruntime-tensorrt",
    backend=".onnxruntime_backend.OnTensorRT",
    precisions=("fp16", "fp32", "int8"),
    schemes=("tensorrt-s8",),
    tensorrt=USUAL_TENSORRT,
)
TENSORRT = Engine(
    "tensorrt",
    ".tensorrt_backend.TensorRT",
    "tensorrt",
    "gpu",
    ("fp16", "fp32", "int8", "fp8"),
    schemes=("tensorrt-s8", "tensorrt-e4m3"),
    tensorrt=USUAL_TENSORRT,
)
ENGINES = {
    engine.name: engine
    for engine in (ONNXRUNTIME, OPENVINO, ONNXRUNTIME_CUDA, ONNXRUNTIME_TENSORRT, TENSORRT)
}


def find_engine(name: str) -> Engine:
    if name not in ENGINES:
        raise InputError(f"Unknown engine '{name}'. Use one of: {', '.join(ENGINES)}.")
    return ENGINES[name]
