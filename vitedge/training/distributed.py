"""Several processes under `torchrun`. Rank 0 runs the command, and the workers only train.

So one process writes, chooses and times, and the others need nothing on disk but the images.
"""

import atexit
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

import torch
from accelerate import PartialState
from torch import Tensor, distributed, nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from vitedge.runtime.machine import cpu_flags
from vitedge.support.messages import InputError, VitedgeError, first_line, is_worker, log

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
# Workers wait while the first process calibrates, exports and measures.
LONGEST_WAIT = timedelta(days=7)
# In multiplications.
LARGE_PRODUCT = 2**25


@dataclass(frozen=True)
class _Finished:
    result: Any


class Processes:
    """Those that share a training.

    It is no `Accelerator`, as all of those in a program share one precision, the user's too.
    """

    def __init__(self) -> None:
        if distributed.is_initialized() and not _channel():
            raise InputError(
                "vitedge cannot train inside another program's process group. Run it as "
                "`torchrun -m vitedge`, or after that program has ended."
            )
        self.rank, self.count, self.device = 0, 1, best_device()
        if _channel():
            self.rank, self.count = distributed.get_rank(), distributed.get_world_size()

    def parallel(self, module: nn.Module) -> nn.Module:
        if self.count == 1:
            return module
        # Quantized layers' buffers hold gradients, and some CNNs have heads that are never used.
        return DistributedDataParallel(module, broadcast_buffers=False, find_unused_parameters=True)

    def without_sync(self, parallel: Any) -> AbstractContextManager[None]:
        return parallel.no_sync() if self.count > 1 else nullcontext()

    def summed(self, values: Tensor) -> Tensor:
        if self.count > 1:
            distributed.all_reduce(values)
        return values


def best_device() -> torch.device:
    return torch.device("cuda" if has_usable_gpu() else "cpu")


@cache
def has_usable_gpu() -> bool:
    """PyTorch also counts a GPU that is too old for any of its kernels."""
    if not torch.cuda.is_available():
        return False
    try:
        torch.ones(2, device=f"cuda:{os.environ.get('LOCAL_RANK', 0)}").sum().item()
    except RuntimeError as error:
        log.warning(
            "PyTorch %s cannot use this GPU (%s), so the CPU does the work. Install a build that "
            "supports it, or hide it with CUDA_VISIBLE_DEVICES=.",
            *(torch.__version__, first_line(error)),
        )
        return False
    return True


@contextmanager
def within_gpu_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise VitedgeError(
            "The GPU ran out of memory. Free some, use a smaller --size, raise the training "
            "setting `accumulation`, or work on the CPU with CUDA_VISIBLE_DEVICES=."
        ) from error


def has_fast_bf16() -> bool:
    """Where the hardware lacks it, bfloat16 is slower than float32."""
    if has_usable_gpu():
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return "avx512_bf16" in cpu_flags()


class FastProducts(TorchFunctionMode):
    """Runs large linear layers as convolutions, which takes them from MKL to oneDNN.

    On AMD's CPUs that is twice as fast in float32, and on Intel's it makes no difference.
    Attention that trains on a CPU runs as plain products, in half the time of PyTorch's kernels.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_attention = func is functional.scaled_dot_product_attention and len(args) == 4
        if is_attention and not kwargs and args[0].is_cpu and args[0].requires_grad:
            query, key, value, bias = args
            if bias is None or bias.is_floating_point():
                logits = query * query.shape[-1] ** -0.5 @ key.mT
                return (logits if bias is None else logits + bias).softmax(-1) @ value
        if func is not functional.linear or kwargs or torch.is_autocast_enabled("cpu"):
            return func(*args, **(kwargs or {}))
        values, weight, *bias = args
        is_large = values.numel() * len(weight) >= LARGE_PRODUCT
        if not (is_large and values.is_cpu and values.dtype is torch.float32):
            return func(*args)
        column = values.reshape(1, -1, 1, weight.shape[1]).permute(0, 3, 1, 2)
        found = functional.conv2d(column, weight[:, :, None, None], *bias)
        return found.permute(0, 2, 3, 1).reshape(*values.shape[:-1], -1)


def on_rank_zero(command: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Every process may call the command, and each is given the first one's result."""

    @wraps(command)
    def run(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        if not _channel():
            return command(*arguments, **options)
        result: Result = _serve_rank_zero() if is_worker() else command(*arguments, **options)
        if not is_worker():
            _broadcast(_Finished(result))
        return result

    return run


def run_on_workers(job: Callable[[], object]) -> None:
    """Have each worker run its own copy of `job`."""
    if _channel():
        _broadcast(job)


@cache
def _channel() -> Any:
    # A script with a process group of its own may call vitedge from one of its processes alone.
    if int(os.environ.get("WORLD_SIZE", "1")) < 2 or distributed.is_initialized():
        return None
    PartialState(cpu=not has_usable_gpu(), timeout=LONGEST_WAIT)
    atexit.register(distributed.destroy_process_group)
    return distributed.new_group(backend="gloo", timeout=LONGEST_WAIT)


def _broadcast(message: Any = None) -> Any:
    box = [message]
    distributed.broadcast_object_list(box, src=0, group=_channel())
    return box[0]


def _serve_rank_zero() -> Any:
    log.disabled = True
    while True:
        try:
            message = _broadcast()
        except RuntimeError as error:
            raise VitedgeError("The first process has stopped. Its message says why.") from error
        if isinstance(message, _Finished):
            return message.result
        message()
