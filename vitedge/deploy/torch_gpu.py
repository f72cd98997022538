"""A bundle's checkpoint on this machine's GPU: in PyTorch, or through Torch-TensorRT."""

import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch._dynamo
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from vitedge.models.loading import load_model
from vitedge.runtime.backends import Backend, Runner
from vitedge.runtime.deployable import Deployable
from vitedge.runtime.engines import Engine
from vitedge.runtime.errors import BuildError
from vitedge.runtime.manifest import OUTPUT_NAME
from vitedge.support.messages import InputError, VitedgeError, first_line, log

TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
# FlashAttention takes neither float32 nor the bias that merged tokens need; the next one does.
KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
RUNS_BEFORE_CAPTURE = 3
MAX_MODELS = 256
Forward = Callable[[Tensor], Tensor]


class TorchGpu(Backend):
    _compiler: Any = None

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        if not torch.cuda.is_available():
            cause = "sees no GPU" if torch.version.cuda else "was built without CUDA"
            raise VitedgeError(
                f"The target {engine.name} needs an NVIDIA GPU, and PyTorch {torch.__version__} "
                f"{cause}. Check `nvidia-smi`, and install a build of torch for that driver's CUDA."
            )

    def describe(self) -> dict[str, Any]:
        extra = f" with Torch-TensorRT {self._compiler.__version__}" if self._compiler else ""
        return {
            "engine": f"PyTorch {torch.__version__}{extra}",
            "device": torch.cuda.get_device_name(),
            "capability": "{}.{}".format(*torch.cuda.get_device_capability()),
        }

    def build(self, model: Deployable, batch_size: int) -> None:
        if model.precision not in TYPES:
            raise InputError(
                f"{model.name} is quantized, which {self.engine.name} would only imitate. Use "
                "--target tensorrt, or a model from a recipe that does not quantize, such as `gpu`."
            )

    def open(self, model: Deployable, threads: int | None, batch_size: int) -> Runner:
        self.build(model, batch_size)
        torch.cuda.empty_cache()
        before, kind = torch.cuda.memory_allocated(), TYPES[model.precision]
        outside_before = _bytes_outside_torch()
        torch.cuda.reset_peak_memory_stats()
        loaded = load_model(model.file.parent)
        loaded.network.check_capturable(model.name, self.engine.name)
        network = loaded.network.to("cuda", kind)
        pixels = torch.zeros(batch_size, 3, *model.preprocessing.size, device="cuda", dtype=kind)
        log.info("Compiling %s.", model.name)
        # By default cuDNN would give a CNN's convolutions TF32, which a ViT's products do not get.
        exact = torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
        with torch.no_grad(), sdpa_kernel(KERNELS, set_priority=True), exact:
            forward = self._compile(network, pixels, model.name)
            runner = GraphRunner(forward, pixels, model.outputs[0])
        # A TensorRT engine lives outside PyTorch's allocator.
        engines = max(_bytes_outside_torch() - outside_before, 0) if self._compiler else 0
        runner.gpu_bytes = torch.cuda.max_memory_allocated() - before + engines
        return runner

    def try_out(self) -> None:
        """Compile and run a small network, as `open` would a bundle's."""
        network = nn.Sequential(nn.Flatten(), nn.Linear(12, 4), nn.GELU()).cuda()
        pixels = torch.zeros(1, 3, 2, 2, device="cuda")
        with torch.no_grad():
            runner = GraphRunner(self._compile(network, pixels, "a small network"), pixels)
        runner(runner.sample_input(1))

    def _compile(self, network: nn.Module, pixels: Tensor, name: str) -> Forward:
        compiled: Forward
        try:
            if self._compiler:
                # It takes its precision from the tensors, and ignores `enabled_precisions`.
                settings = {"min_block_size": 1, "disable_tf32": True}
                compiled = self._compiler.compile(network, "dynamo", inputs=[pixels], **settings)
            else:
                # Every model is the same code to the compiler, which gives up after a few.
                torch._dynamo.config.recompile_limit = MAX_MODELS
                compiled = torch.compile(network, dynamic=False)
            compiled(pixels)
        except Exception as error:  # their errors share no base class
            raise BuildError(
                f"{self.engine.name} could not compile {name} ({first_line(error)}). `cuda` needs "
                "Triton and a C compiler; or use --target tensorrt."
            ) from error
        return compiled


class TorchTensorRT(TorchGpu):
    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        remedy = "Install the release that matches torch: `pip install 'torch-tensorrt==2.14.*'`."
        if not importlib.util.find_spec("torch_tensorrt"):
            raise VitedgeError(f"Torch-TensorRT is not installed. {remedy}")
        try:
            self._compiler = importlib.import_module("torch_tensorrt")
        except Exception as error:  # it raises bare exceptions
            raise VitedgeError(
                f"Torch-TensorRT does not load ({first_line(error)}). {remedy}"
            ) from error


class GraphRunner(Runner):
    """A forward pass recorded as one CUDA graph. A call includes the copies both ways."""

    on_gpu = True

    def __init__(self, forward: Forward, pixels: Tensor, output: str = OUTPUT_NAME) -> None:
        self._output, self.fixed_batch = output, len(pixels)
        self.image_size = pixels.shape[2], pixels.shape[3]
        self._forward = forward  # the graph holds only the addresses of its weights
        self._pinned = torch.zeros(pixels.shape, pin_memory=True)
        self._pixels = torch.zeros_like(pixels, dtype=torch.float32)
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(RUNS_BEFORE_CAPTURE):
                forward(self._pixels.to(pixels.dtype))
        stream.synchronize()
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, stream=stream):
            self._logits = forward(self._pixels.to(pixels.dtype)).float()

    def outputs(self, pixels: np.ndarray) -> dict[str, np.ndarray]:
        self._pinned.numpy()[...] = pixels
        self._pixels.copy_(self._pinned, non_blocking=True)
        self._graph.replay()
        return {self._output: self._logits.cpu().numpy()}


def _bytes_outside_torch() -> int:
    free, total = torch.cuda.mem_get_info()
    return total - free - torch.cuda.memory_reserved()
