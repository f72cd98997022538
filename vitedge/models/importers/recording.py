"""What a module does to its input, call by call. Hooks would miss functions such as `F.relu`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

LAST_ACTIVATIONS = "softmax", "log_softmax", "sigmoid"
LAYERS = "linear", "conv2d", "addmm", "layer_norm", "batch_norm", "scaled_dot_product_attention"


@dataclass(frozen=True)
class Call:
    """`before` is a copy of the first argument, and `earlier` the call that gave that."""

    name: str
    before: Tensor
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    earlier: "Call | None"

    def argument(self, place: int, name: str, default: Any = None) -> Any:
        return (
            self.arguments[place]
            if place < len(self.arguments)
            else self.options.get(name, default)
        )


class _Recorder(TorchFunctionMode):
    """Only calls on one row for each image are kept, as the others are large."""

    def __init__(self) -> None:
        super().__init__()
        # The tensors are held, so that no `id` is used twice.
        self.calls: dict[int, tuple[Tensor, Call | None]] = {}
        self.since_last_layer: list[str] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        given, name = args[0] if args else None, getattr(func, "__name__", "").strip("_")
        self.since_last_layer = [] if name in LAYERS else [*self.since_last_layer[-200:], name]
        if not (isinstance(given, Tensor) and given.is_floating_point() and is_rows(given)):
            return func(*args, **kwargs or {})
        before, earlier = given.clone(), self.last_call(given)
        found = func(*args, **kwargs or {})
        if isinstance(found, Tensor) and found.ndim:
            # Dropout, reshaping and the like leave no trace.
            is_same = found.numel() == before.numel() and torch.equal(
                found.flatten(), before.flatten()
            )
            is_same = is_same and name not in ("relu", "leaky_relu")
            call = earlier if is_same else Call(name, before, args, kwargs or {}, earlier)
            self.calls[id(found)] = found, call
        return found

    def last_call(self, tensor: Tensor) -> Call | None:
        return self.calls.get(id(tensor), (None, None))[1]


def is_rows(tensor: Tensor) -> bool:
    return tensor.ndim > 0 and sum(side > 1 for side in tensor.shape[1:]) <= 1


@dataclass(frozen=True)
class Recording:
    """`outputs` are those before any last `activation`, and `last` is the call that gave them.

    If they `are_chances`, the module went on after its `activation`, as to average several.
    """

    pixels: Tensor
    outputs: Tensor
    last: Call | None
    activation: str | None
    are_chances: bool = False

    @property
    def size(self) -> tuple[int, int]:
        return self.pixels.shape[2], self.pixels.shape[3]

    def backwards(self) -> Iterator[tuple[Tensor, Call | None]]:
        """Each value on the way to the outputs, the last first, with the call that gave it."""
        values, call = self.outputs, self.last
        yield values, call
        while call:
            values, call = call.before.reshape(len(call.before), -1), call.earlier
            yield values, call


def record(module: nn.Module, pixels: Tensor) -> Recording:
    with torch.no_grad(), _Recorder() as recorder:
        outputs = module(pixels.clone())
    last = recorder.last_call(outputs)
    if last and last.name in LAST_ACTIVATIONS:
        return Recording(pixels, last.before.reshape(len(pixels), -1), last.earlier, last.name)
    if outputs.is_floating_point() and outputs.min() >= 0:
        sums, calls = outputs.sum(1), recorder.since_last_layer
        sum_to_one = outputs.shape[1] > 1 and torch.allclose(sums, torch.ones_like(sums))
        if sum_to_one or "softmax" in calls or "log_softmax" in calls:
            return Recording(pixels, outputs, last, "softmax", True)
        if "sigmoid" in calls and outputs.max() <= 1:
            return Recording(pixels, outputs, last, "sigmoid", True)
    return Recording(pixels, outputs, last, None)


def is_close(found: Tensor, expected: Tensor) -> bool:
    """Beside how much the images' values differ, so that a faint signal cannot pass for a match."""
    if found.shape != expected.shape:
        return False
    spread, size = (float(x.abs().max()) for x in (expected - expected.mean(0), expected))
    return float((found - expected).abs().max()) <= 1e-2 * spread + 1e-5 * size
