"""The ONNX operators that pixels pass through in a traced classifier, as PyTorch functions.

Each takes the node's inputs in order, with None for one that is left out, and then its attributes.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from onnx import helper
from torch import Tensor
from torch.nn import functional

Operator = Callable[..., Tensor | Sequence[Tensor]]
PAIR, NO_PADS = (1, 1), (0, 0, 0, 0)


def padded(
    values: Tensor, pads: Sequence[int], filling: float = 0
) -> tuple[Tensor, tuple[int, ...]]:
    """The values and the even padding that is left to add. ONNX lists all beginnings first."""
    before, after = tuple(pads[: len(pads) // 2]), tuple(pads[len(pads) // 2 :])
    if before == after:
        return values, before
    return _pad(values, torch.tensor(pads), torch.tensor(filling)), (0,) * len(before)


def conv_pads(kernel: Sequence[int], given: dict[str, Any]) -> list[int]:
    """The tracer writes `auto_pad` for PyTorch's padding "same", which has a stride of 1."""
    if given.get("auto_pad") != b"SAME_UPPER":
        return list(given.get("pads", [0] * 2 * len(kernel)))
    totals = [(side - 1) * gap for side, gap in zip(kernel, given["dilations"], strict=True)]
    return [total // 2 for total in totals] + [total - total // 2 for total in totals]


def _conv(values: Tensor, weight: Tensor, bias: Tensor | None = None, **given: Any) -> Tensor:
    ones = [1] * (weight.ndim - 2)
    values, padding = padded(values, conv_pads(weight.shape[2:], given))
    strides, dilations = given.get("strides", ones), given.get("dilations", ones)
    convolve: Callable[..., Tensor] = getattr(functional, f"conv{len(ones)}d")
    return convolve(values, weight, bias, strides, padding, dilations, given.get("group", 1))


def _gemm(left: Tensor, right: Tensor, bias: Tensor | None = None, **given: Any) -> Tensor:
    product = (left.T if given.get("transA") else left) @ (
        right.T if given.get("transB") else right
    )
    product = product * float(given.get("alpha", 1))
    return product if bias is None else product + bias * float(given.get("beta", 1))


def _max_pool(values: Tensor, kernel_shape: list[int], **given: Any) -> Tensor:
    values, padding = padded(values, given.get("pads", NO_PADS), -math.inf)
    settings = given.get("strides", PAIR), padding, given.get("dilations", PAIR)
    return torch.max_pool2d(values, kernel_shape, *settings, bool(given.get("ceil_mode")))


def _average_pool(values: Tensor, kernel_shape: list[int], **given: Any) -> Tensor:
    """The tracer writes only even padding here."""
    sides = len(kernel_shape)
    pool: Callable[..., Tensor] = getattr(functional, f"avg_pool{sides}d")
    settings = given.get("strides", PAIR[:sides]), given.get("pads", NO_PADS)[:sides]
    flags = bool(given.get("ceil_mode")), bool(given.get("count_include_pad"))
    return pool(values, kernel_shape, *settings, *flags)


def _layer_norm(values: Tensor, weight: Tensor, bias: Tensor | None = None, **given: Any) -> Tensor:
    shape = values.shape[given.get("axis", -1) :]
    return functional.layer_norm(values, shape, weight, bias, given.get("epsilon", 1e-5))


def _batch_norm(values: Tensor, *parts: Tensor, epsilon: float = 1e-5, **_: Any) -> Tensor:
    weight, bias, mean, variance = parts
    return functional.batch_norm(values, mean, variance, weight, bias, eps=epsilon)


def _reduction(
    method: Callable[..., Tensor], values: Tensor, along: Tensor | None = None, **given: Any
) -> Tensor:
    axes = given.get("axes", list(range(values.ndim))) if along is None else along.tolist()
    return method(values, dim=axes, keepdim=bool(given.get("keepdims", 1)))


def _clip(values: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    limits = (None if limit is None else float(limit) for limit in (low, high))
    return values.clamp(*limits)


def _pad(
    values: Tensor, pads: Tensor, filling: Tensor | None = None, mode: bytes = b"constant"
) -> Tensor:
    amounts = pads.view(2, -1).T.flip(0).flatten().tolist()
    if mode == b"constant":
        return functional.pad(values, amounts, value=0 if filling is None else float(filling))
    return functional.pad(values, amounts[:-4], "reflect" if mode == b"reflect" else "replicate")


def _reshape(values: Tensor, shape: Tensor, allowzero: int = 0) -> Tensor:
    sizes = enumerate(shape.tolist())
    return values.reshape([size if size or allowzero else values.shape[at] for at, size in sizes])


def _slice(values: Tensor, starts: Tensor, ends: Tensor, *others: Tensor | None) -> Tensor:
    axes, steps = (None if each is None else each.tolist() for each in (*others, None, None)[:2])
    for at, axis in enumerate(axes or range(len(starts))):
        kept = range(values.shape[axis])[
            int(starts[at]) : int(ends[at]) : steps[at] if steps else 1
        ]
        if kept.step == 1:
            values = values.narrow(axis, kept.start, len(kept))
        else:
            values = values.index_select(axis, torch.tensor(kept, device=values.device))
    return values


def _gather(values: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    index: list[slice | Tensor] = [slice(None)] * (axis % values.ndim)
    return values[*index, indices]


def _unsqueeze(values: Tensor, axes: Tensor) -> Tensor:
    rank = values.ndim + len(axes)
    return reduce(torch.unsqueeze, sorted(axis % rank for axis in axes.tolist()), values)


def _squeeze(values: Tensor, axes: Tensor | None = None) -> Tensor:
    return values.squeeze() if axes is None else values.squeeze(axes.tolist())


def _resize(values: Tensor, _: Any, scales: Any, sizes: Tensor | None = None, **given: Any) -> Any:
    mode = {b"nearest": "nearest", b"linear": "bilinear", b"cubic": "bicubic"}[given["mode"]]
    aligned = given.get("coordinate_transformation_mode") == b"align_corners"
    size, factor = (None, scales[2:].tolist()) if sizes is None else (sizes[2:].tolist(), None)
    return functional.interpolate(values, size, factor, mode, aligned or None)


def _depth_to_space(values: Tensor, blocksize: int, **_: Any) -> Tensor:
    """The tracer writes it only for a pixel shuffle."""
    return functional.pixel_shuffle(values, blocksize)


def _cast(values: Tensor, to: int, **_: Any) -> Tensor:
    return values.to(getattr(torch, helper.tensor_dtype_to_np_dtype(to).name))


OPERATORS: dict[str, Operator] = {
    "Abs": torch.abs,
    "Add": torch.add,
    "AveragePool": _average_pool,
    "BatchNormalization": _batch_norm,
    "Cast": _cast,
    "Clip": _clip,
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Conv": _conv,
    "DepthToSpace": _depth_to_space,
    "Div": torch.div,
    "Einsum": lambda *parts, equation: torch.einsum(equation.decode(), *parts),
    "Erf": torch.erf,
    "Exp": torch.exp,
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, shape.tolist())),
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "Gather": _gather,
    "Gemm": _gemm,
    "GlobalAveragePool": lambda x: x.mean(tuple(range(2, x.ndim)), keepdim=True),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "HardSwish": functional.hardswish,
    "Identity": lambda x: x,
    "InstanceNormalization": lambda x, weight, bias, epsilon=1e-5: functional.instance_norm(
        x, weight=weight, bias=bias, eps=epsilon
    ),
    "LayerNormalization": _layer_norm,
    "LeakyRelu": lambda x, alpha=0.01: functional.leaky_relu(x, alpha),
    "Log": torch.log,
    "MatMul": torch.matmul,
    "Max": lambda *parts: reduce(torch.maximum, parts),
    "MaxPool": _max_pool,
    "Min": lambda *parts: reduce(torch.minimum, parts),
    "Mul": torch.mul,
    "Neg": torch.neg,
    "Pad": _pad,
    "Pow": torch.pow,
    "Reciprocal": torch.reciprocal,
    "ReduceL2": partial(_reduction, torch.linalg.vector_norm),
    "ReduceMax": partial(_reduction, torch.amax),
    "ReduceMean": partial(_reduction, torch.mean),
    "ReduceSum": partial(_reduction, torch.sum),
    "Relu": torch.relu,
    "Reshape": _reshape,
    "Resize": _resize,
    "Sigmoid": torch.sigmoid,
    "Slice": _slice,
    "Softmax": lambda x, axis=-1: x.softmax(axis),
    "Softplus": functional.softplus,
    "Split": lambda x, sizes, axis=0: x.split(sizes.tolist(), axis),
    "Sqrt": torch.sqrt,
    "Squeeze": _squeeze,
    "Sub": torch.sub,
    "Tanh": torch.tanh,
    "Transpose": lambda x, perm: x.permute(perm),
    "Unsqueeze": _unsqueeze,
    "Where": torch.where,
}
