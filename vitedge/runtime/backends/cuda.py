"""The little of the CUDA driver that running an engine needs. JetPack has no Python binding."""

from __future__ import annotations

import ctypes
import os
import weakref
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from typing import Any, Callable

import numpy as np

from ..errors import VitedgeError

DRIVER = "nvcuda.dll" if os.name == "nt" else "libcuda.so.1"
CAPABILITY_ATTRIBUTES = (75, 76)
NON_BLOCKING = 1
THREAD_LOCAL_CAPTURE = 1
OUT_OF_MEMORY = 2


class Cuda:
    """The first GPU; CUDA_VISIBLE_DEVICES chooses which that is."""

    def __init__(self) -> None:
        self._device, self._context = c_int(), c_void_p()
        try:
            self._driver = ctypes.CDLL(DRIVER)
            self.call("cuInit", 0)
            self.call("cuDeviceGet", byref(self._device), 0)
        except (OSError, VitedgeError) as error:
            cause = "no driver is installed" if isinstance(error, OSError) else "its driver failed"
            raise VitedgeError(
                f"No NVIDIA GPU can be used here: {cause}. Check `nvidia-smi`; on a Jetson, join "
                "the group `video`, and give a container `--runtime nvidia`."
            ) from error

    def call(self, name: str, *arguments: object) -> None:
        status = getattr(self._driver, name)(*arguments)
        if status:
            text = c_char_p()
            self._driver.cuGetErrorName(status, byref(text))
            remedy = "Close other programs" if status == OUT_OF_MEMORY else "Check the driver"
            raise VitedgeError(
                f"CUDA's {name} failed with {(text.value or b'').decode()} ({status}). {remedy}, "
                "and try again."
            )

    def describe(self) -> dict[str, Any]:
        name = ctypes.create_string_buffer(256)
        self.call("cuDeviceGetName", name, len(name), self._device)
        parts = [c_int(), c_int()]
        for part, attribute in zip(parts, CAPABILITY_ATTRIBUTES):
            self.call("cuDeviceGetAttribute", byref(part), attribute, self._device)
        return {"device": name.value.decode(), "capability": f"{parts[0].value}.{parts[1].value}"}

    def newest_cuda(self) -> int:
        """The major version of the newest CUDA that this driver runs."""
        version = c_int()
        self.call("cuDriverGetVersion", byref(version))
        return version.value // 1000

    def total_memory(self) -> int:
        total = c_size_t()
        self.call("cuDeviceTotalMem_v2", byref(total), self._device)
        return total.value

    def activate(self) -> None:
        """Give this thread the context that TensorRT uses. A camera's callback has none."""
        if not self._context:
            self.call("cuDevicePrimaryCtxRetain", byref(self._context), self._device)
        self.call("cuCtxSetCurrent", self._context)

    def free_with(self, owner: object, function: str, handle: object) -> None:
        weakref.finalize(owner, getattr(self._driver, function), handle)


class Buffer:
    """Float32 values in pinned host memory, and their twin on the GPU."""

    def __init__(self, cuda: Cuda, shape: tuple[int, ...]) -> None:
        count = int(np.prod(shape))
        self.size, self.host, self.device = c_size_t(4 * count), c_void_p(), c_uint64()
        cuda.call("cuMemAllocHost_v2", byref(self.host), self.size)
        cuda.free_with(self, "cuMemFreeHost", self.host)
        cuda.call("cuMemAlloc_v2", byref(self.device), self.size)
        cuda.free_with(self, "cuMemFree_v2", self.device)
        floats = ctypes.cast(self.host, ctypes.POINTER(ctypes.c_float))
        self.values: np.ndarray = np.ctypeslib.as_array(floats, shape)


class Stream:
    def __init__(self, cuda: Cuda) -> None:
        self._cuda, self.handle = cuda, c_void_p()
        cuda.call("cuStreamCreate", byref(self.handle), NON_BLOCKING)
        cuda.free_with(self, "cuStreamDestroy_v2", self.handle)

    def upload(self, data: Buffer) -> None:
        self._cuda.call("cuMemcpyHtoDAsync_v2", data.device, data.host, data.size, self.handle)

    def download(self, data: Buffer) -> None:
        self._cuda.call("cuMemcpyDtoHAsync_v2", data.host, data.device, data.size, self.handle)

    def wait(self) -> None:
        self._cuda.call("cuStreamSynchronize", self.handle)

    def record(self, enqueue: Callable[[], None]) -> c_void_p:
        """What `enqueue` does, as a CUDA graph: one launch in place of one for each kernel."""
        graph, runnable = c_void_p(), c_void_p()
        self._cuda.call("cuStreamBeginCapture_v2", self.handle, THREAD_LOCAL_CAPTURE)
        try:
            enqueue()
        finally:
            self._cuda.call("cuStreamEndCapture", self.handle, byref(graph))
        self._cuda.free_with(self, "cuGraphDestroy", graph)
        self._cuda.call("cuGraphInstantiateWithFlags", byref(runnable), graph, c_uint64(0))
        self._cuda.free_with(self, "cuGraphExecDestroy", runnable)
        return runnable

    def replay(self, recording: c_void_p) -> None:
        self._cuda.call("cuGraphLaunch", recording, self.handle)
