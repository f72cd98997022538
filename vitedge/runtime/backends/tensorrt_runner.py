"""Running an engine with TensorRT's Python API, 8.5 to 11."""

from __future__ import annotations

from ctypes import c_void_p
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import VitedgeError, log
from ..manifest import INPUT_NAME
from .base import Runner
from .cuda import Buffer, Cuda, Stream


@lru_cache(maxsize=None)
def _logger(trt: Any) -> Any:
    """TensorRT keeps using the first that it is given, so that one must never be freed."""
    return trt.Logger(trt.Logger.WARNING)


class TensorRTRunner(Runner):
    on_gpu = True

    def __init__(
        self,
        trt: Any,
        cuda: Cuda,
        plan: Path,
        shape: tuple[int, int, int, int],
        outputs: list[str],
    ) -> None:
        self.image_size, self._cuda = shape[2:], cuda
        cuda.activate()
        # TensorRT 8 builds a group or instance norm as a plugin, which only its parser registers.
        trt.init_libnvinfer_plugins(_logger(trt), "")
        self._runtime = trt.Runtime(_logger(trt))  # it must outlive the engine
        self._engine = self._runtime.deserialize_cuda_engine(plan.read_bytes())
        self._context = None if self._engine is None else self._engine.create_execution_context()
        if self._context is None:
            raise VitedgeError(
                f"TensorRT could not load {plan}. Free some GPU memory or, if the file is "
                f"damaged, delete {plan.parent} to build it again."
            )
        self._context.set_input_shape(INPUT_NAME, shape)
        self._pixels = Buffer(cuda, shape)
        self._outputs = [Buffer(cuda, tuple(self._context.get_tensor_shape(x))) for x in outputs]
        for name, buffer in zip([INPUT_NAME, *outputs], [self._pixels, *self._outputs]):
            self._context.set_tensor_address(name, buffer.device.value)
        scratch = getattr(self._engine, "device_memory_size_v2", None)
        scratch = self._engine.device_memory_size if scratch is None else scratch
        self.gpu_bytes = plan.stat().st_size + scratch + self._pixels.size.value
        self._stream = Stream(cuda)
        self._recording = self._record()

    def outputs(self, pixels: np.ndarray) -> list[np.ndarray]:
        self._cuda.activate()
        self._pixels.values[...] = pixels
        self._stream.upload(self._pixels)
        if self._recording:
            self._stream.replay(self._recording)
        else:
            self._enqueue()
        for buffer in self._outputs:
            self._stream.download(buffer)
        self._stream.wait()
        return [buffer.values.copy() for buffer in self._outputs]

    def _enqueue(self) -> None:
        if self._context is None or not self._context.execute_async_v3(self._stream.handle.value):
            raise VitedgeError("TensorRT could not run the engine. Free some GPU memory.")

    def _record(self) -> c_void_p | None:
        self._pixels.values[...] = 0
        self._stream.upload(self._pixels)
        self._enqueue()  # the first run sets things up, which cannot be recorded
        self._stream.wait()
        try:
            return self._stream.record(self._enqueue)
        except VitedgeError:
            log.warning("This engine cannot run as a CUDA graph, so it launches kernel by kernel.")
            return None
