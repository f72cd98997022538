"""ONNX Runtime on this machine's CPU."""

import json
import platform
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

import onnx

from vitedge.errors import VitedgeError
from vitedge.runtime import engine, memory
from vitedge.runtime.machine import describe_cpu
from vitedge.targets.base import Conditions

if TYPE_CHECKING:
    from vitedge.quant.linear import ActivationMode
    from vitedge.quant.scheme import Scheme

INTEGER_KERNELS = (
    "DynamicQuantizeMatMul",
    "MatMulInteger",
    "MatMulIntegerToFloat",
    "QGemm",
    "QLinearConv",
    "QLinearMatMul",
)


class OnnxRuntime:
    name = "onnxruntime"
    # Here dynamic ranges are as fast as static ones, as their kernel takes the bias too.
    best_mode: "ActivationMode" = "dynamic"

    @property
    def scheme(self) -> "Scheme":
        from vitedge.quant.scheme import CPU_SCHEME

        return CPU_SCHEME

    def conditions(self, threads: int | None) -> Conditions:
        device, features = describe_cpu()
        return Conditions(
            target=self.name,
            engine=engine.ENGINE_NAME,
            device=device,
            features=features,
            system=f"{platform.system()} {platform.machine()}",
            threads=threads or engine.available_cores(),
        )

    def check_graph(self, model_file: Path) -> dict[str, int]:
        """Every layer with INT8 weights must run on an integer kernel once optimised."""
        constants = onnx.load(model_file).graph.initializer
        layers = sum(
            tensor.data_type == onnx.TensorProto.INT8 and len(tensor.dims) > 1
            for tensor in constants
        )
        operators = optimised_operators(model_file) if layers else Counter()
        kernels = sum(operators[name] for name in INTEGER_KERNELS)
        if kernels < layers:
            raise VitedgeError(
                f"{engine.ENGINE_NAME} runs only {kernels} of the {layers} quantized layers on "
                "integer kernels, so INT8 would be slow. Upgrade onnxruntime, or do not quantize."
            )
        return {"integer_kernels": kernels}

    def load(self, model_file: Path, threads: int) -> engine.Engine:
        return engine.Engine(model_file, threads)

    def peak_memory(self, model_file: Path, threads: int, batch_size: int) -> int | None:
        # -P keeps the working folder, which may hold anything, off the import path.
        command = [sys.executable, "-P", "-m", memory.__name__, str(model_file.resolve())]
        done = subprocess.run([*command, str(threads), str(batch_size)], capture_output=True)
        peak: int | None = None if done.returncode else json.loads(done.stdout)
        return peak


def optimised_operators(model_file: Path) -> Counter[str]:
    """The operators that ONNX Runtime really runs for this file."""
    with tempfile.TemporaryDirectory() as folder:
        options = engine.session_options(1)
        options.optimized_model_filepath = str(Path(folder, "optimised.onnx"))
        engine.open_session(model_file, options)
        nodes = onnx.load(options.optimized_model_filepath).graph.node
        return Counter(node.op_type for node in nodes)
