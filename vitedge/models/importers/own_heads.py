"""A ViT of a known library inside a user's module, with what that does before and after it.

The module is recorded call by call, as hooks would miss functions such as `F.relu`.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torchvision.models.vision_transformer import VisionTransformer

from vitedge.models.importers import from_timm, from_torchvision, transformers_vits
from vitedge.models.importers.common import LUMA, first_convolution, fold_colours
from vitedge.models.network import NeckLayer, Readout, ViTStructure
from vitedge.models.vit import ViT, assemble
from vitedge.support.messages import VitedgeError

LAST_ACTIVATIONS = "softmax", "log_softmax", "sigmoid"
LAYERS = "linear", "conv2d", "addmm", "layer_norm", "batch_norm", "scaled_dot_product_attention"
PLAIN_CALLS = {name: name for name in ("relu", "silu", "hardswish", "tanh", "sigmoid")}
PLAIN_CALLS["normalize"] = "unit"
# A layer of the neck, and its weight and bias if it has them.
Layer = tuple[NeckLayer, tuple[Tensor, ...]]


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


def is_map(tensor: Tensor) -> bool:
    return tensor.ndim == 4 and min(tensor.shape[2:]) > 1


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


class UnknownPartError(VitedgeError):
    """Its message says what our ViT cannot hold."""


def is_known_vit(module: Any) -> bool:
    if isinstance(module, VisionTransformer) or from_timm.is_plain_vit(module):
        return True
    name, config = type(module).__name__, getattr(module, "config", None)
    is_body = name.endswith("Model") and type(module).__module__.startswith("transformers.")
    return bool(is_body and config and transformers_vits.is_plain(name, config.to_dict()))


def as_our_vit(whole: nn.Module, vit: nn.Module, recording: Recording) -> ViT:
    """It gives the recorded outputs of the `whole` module."""
    pixels = recording.pixels
    body = _body(_taking_pixels(whole, vit, pixels), recording.size)
    *_, last = body.block_outputs(pixels)
    readouts, layers = list(_readouts(body, last.tokens)), list[Layer]()
    for values, call in recording.backwards():
        for structure, features, first in readouts:
            if is_close(features, values):
                return _assembled(body, structure, [*first, *reversed(layers)])
        if not call:
            break
        layers.append(_layer(call, values.shape[1]))
    raise UnknownPartError("its head reads neither the class token nor the mean of the tokens")


def _taking_pixels(whole: nn.Module, vit: nn.Module, pixels: Tensor) -> nn.Module:
    """A wrapper may normalise each pixel, flip its channels, or turn it grey."""
    first, seen = first_convolution(vit), list[Tensor]()
    assert first
    with first.register_forward_pre_hook(lambda _, given: seen.append(given[0])):
        whole(pixels.clone())
    if len(seen) != 1 or seen[0].shape[2:] != pixels.shape[2:] or len(seen[0]) != len(pixels):
        raise UnknownPartError("it resizes its images, or does not run the ViT once on each")
    if torch.equal(seen[0], pixels):
        return vit
    rows, wanted = (each.movedim(1, -1).flatten(0, -2).double() for each in (pixels, seen[0]))
    solved = torch.linalg.lstsq(nn.functional.pad(rows, (0, 1), value=1), wanted).solution.float()
    vit, matrix, offset = copy.deepcopy(vit), solved[:3].T, solved[3]
    is_grey = matrix.shape == LUMA.shape and torch.allclose(matrix, LUMA) and abs(offset) < 1e-6
    fold_colours(vit, *((LUMA, None) if is_grey else (matrix, offset)))
    return vit


def _body(vit: Any, size: tuple[int, int]) -> ViT:
    if isinstance(vit, VisionTransformer):
        body = from_torchvision.copy_vit(vit, with_head=False)
    elif from_timm.is_plain_vit(vit):
        body = from_timm.copy_vit(vit, with_head=False)
    else:
        return transformers_vits.copy_vit(vit, size, type(vit).__name__, is_meant=True)
    body.resize(size)
    return body


def _readouts(body: ViT, tokens: Tensor) -> Iterator[tuple[ViTStructure, Tensor, list[Layer]]]:
    """Each thing that a head may read: our structure for it, its values, and any layer it takes."""
    whole, prefix = body.structure, len(body.prefix)
    normed = body.norm(tokens)

    def structure(readout: Readout, leading: int = min(prefix, 1)) -> ViTStructure:
        changed = {"readout": readout, "readout_tokens": leading, "pool": None}
        return whole.model_copy(update=changed | {"has_class_token": readout.startswith("tokens")})

    if body.pool:
        yield whole, body.read_out(body.features_of(tokens, None), "attention"), []
    for leading in range(1, min(prefix, 2) + 1):
        yield structure("tokens", leading), normed[:, :leading].flatten(1), []
    yield structure("mean"), (mean := normed[:, prefix:].mean(1)), []
    yield structure("raw_mean"), (raw := tokens[:, prefix:].mean(1)), []
    yield structure("mean_then_norm"), body.norm(raw), []
    if prefix:
        yield structure("tokens_and_mean"), torch.cat([normed[:, 0], mean], 1), []
        # The mean of all tokens is a weighted sum of the leading ones and the mean of the rest.
        shares = torch.tensor([[*[1.0] * prefix, whole.patches]]) / tokens.shape[1]
        mixing = _linear(torch.kron(shares, torch.eye(whole.width)), None)
        yield structure("tokens_and_mean", prefix), normed.mean(1), [mixing]


def _layer(call: Call, width: int) -> Layer:
    argument, name = call.argument, call.name
    if name == "linear":
        return _linear(argument(1, "weight"), argument(2, "bias"))
    if name == "batch_norm" and (variance := argument(2, "running_var")) is not None:
        weight, bias = _or_plain(argument(3, "weight"), argument(4, "bias"), width)
        gain = weight / (variance + argument(7, "eps", 1e-5)).sqrt()
        return _linear(gain.diag(), bias - gain * argument(1, "running_mean"))
    if name == "layer_norm":
        shape = NeckLayer(kind="norm", width=width, constant=argument(4, "eps", 1e-5))
        return shape, _or_plain(argument(2, "weight"), argument(3, "bias"), width)
    if name == "leaky_relu":
        slope = argument(1, "negative_slope", 0.01)
        return NeckLayer(kind="leaky_relu", width=width, constant=slope), ()
    if name == "gelu":
        is_tanh = call.options.get("approximate") == "tanh"
        return NeckLayer(kind="gelu_tanh" if is_tanh else "gelu", width=width), ()
    if name in ("div", "truediv", "mul"):
        return _scaling(call, width)
    if name not in PLAIN_CALLS:
        raise UnknownPartError(f"its head calls `{name}`")
    return NeckLayer.model_validate({"kind": PLAIN_CALLS[name], "width": width}), ()


def _scaling(call: Call, width: int) -> Layer:
    """By a temperature, or by each row's own length. The check of the whole catches any other."""
    factor = torch.as_tensor(call.argument(1, "other"), dtype=torch.float32)
    if factor.numel() > 1:
        return NeckLayer(kind="unit", width=width), ()
    return _linear(torch.eye(width) * (factor if call.name == "mul" else 1 / factor).item(), None)


def _linear(weight: Tensor, bias: Tensor | None) -> Layer:
    bias = torch.zeros(len(weight)) if bias is None else bias
    return NeckLayer(kind="linear", width=len(weight)), (weight, bias)


def _or_plain(weight: Tensor | None, bias: Tensor | None, width: int) -> tuple[Tensor, Tensor]:
    weight = torch.ones(width) if weight is None else weight
    return weight, torch.zeros(width) if bias is None else bias


def _assembled(body: ViT, structure: ViTStructure, layers: list[Layer]) -> ViT:
    """Linear layers in a row become one, and the last is the head."""
    joined: list[Layer] = []
    for shape, tensors in layers:
        if joined and shape.kind == joined[-1][0].kind == "linear":
            (weight, bias), (first, its_bias) = tensors, joined.pop()[1]
            tensors = weight @ first, weight @ its_bias + bias
        joined.append((shape, tensors))
    names = [f"neck.{at}" for at in range(len(joined))]
    neck, classes, state = [shape for shape, _ in joined], 0, dict(body.state_dict())
    state = {name: state[name] for name in state if structure.pool or not name.startswith("pool.")}
    if neck and neck[-1].kind == "linear":
        names[-1], classes = "head", neck.pop().width
    for name, (_, tensors) in zip(names, joined, strict=True):
        state |= {
            f"{name}.{part}": x.detach()
            for part, x in zip(("weight", "bias"), tensors, strict=False)
        }
    return assemble(structure.model_copy(update={"neck": tuple(neck), "classes": classes}), state)
