"""A model as one ONNX file, proved by running it.

A CPU computes half precision in float32, which hides an overflow, so PyTorch is watched for that.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from vitedge.data.synthetic import pictures
from vitedge.deploy.graph import pack_weights
from vitedge.deploy.lowering import HALF_LIMIT, float32_layers, lower, rewrite_nodes
from vitedge.deploy.presets import CPU_RULES, GraphRules
from vitedge.deploy.vit_graph import vit_graph
from vitedge.models.graphs.files import rename_value, save_graph
from vitedge.models.model import Model
from vitedge.models.vit import ViT
from vitedge.models.wrapped import Wrapped
from vitedge.runtime.backends.onnxruntime_backend import CpuSession
from vitedge.runtime.manifest import OUTPUT_NAME
from vitedge.runtime.self_test import TOLERANCES, logit_distance
from vitedge.support.messages import VitedgeError

CHECK_IMAGES = 3
FLOAT_TOLERANCE = 1e-3
# The file also rounds its biases, which can move a layer by a step. A fault moves it by tens.
MAX_STEPS_APART = 4
NUDGES, NUDGE = 32, 1e-6
PRODUCTS = torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.bmm, torch.einsum


@dataclass(frozen=True)
class VerifiedFile:
    """`distance` is that of the file's logits from PyTorch's, where those mean anything."""

    engine: CpuSession
    distance: float | None
    float32_layers: list[str]


def write_onnx(
    model: Model, path: Path, sample: np.ndarray | None = None, rules: GraphRules = CPU_RULES
) -> VerifiedFile:
    """Write and verify the file, on a `sample` of a few real images if there are any."""
    pinned = write_graph(model, path, rules)
    engine = CpuSession(path, for_gpu=rules.for_gpu, full_range=model.has_full_range)
    preprocessing = model.card.preprocessing
    if rules.half and not model.card.source.pretrained:
        # Such a model is only timed, and its values may fade or grow past half precision's range.
        return VerifiedFile(engine, None, pinned)
    if sample is None:
        sample = np.stack([preprocessing.apply(picture) for picture in pictures(preprocessing)])
    tolerance = TOLERANCES["fp16"] if rules.half else FLOAT_TOLERANCE
    tolerance = TOLERANCES[model.precision] if model.scheme else tolerance
    expected = _logits_in_pytorch(model, sample, rules.half)
    alone = np.concatenate([engine(image[None]) for image in sample])
    _require_close(model, engine(sample), alone, tolerance, "in a batch than one at a time")
    if model.scheme and isinstance(model.network, Wrapped):
        _require_simulated(model.card.source.name, model.network, sample)
        return VerifiedFile(engine, None, pinned)
    if model.scheme and logit_distance(alone, expected) > tolerance:
        tolerance = max(tolerance, _rounding_noise(model, sample, expected))
    distance = _require_close(model, alone, expected, tolerance, "in ONNX Runtime than in PyTorch")
    return VerifiedFile(engine, distance, pinned)


def write_graph(model: Model, path: Path, rules: GraphRules) -> list[str]:
    """With no check. Give the layers that a builder must keep in float32."""
    match network := model.network:
        case ViT():
            graph = vit_graph(network, rules.plain_attention)
        case Wrapped():
            graph = network.graph()
            if model.scheme and model.scheme.weights == "int4" and not rules.for_gpu:
                rewrite_nodes(graph.graph, pack_weights)
    if rules.for_gpu:
        lower(graph, rules)
    rename_value(graph.graph, OUTPUT_NAME, model.card.task.output)
    save_graph(graph, path)
    return float32_layers(graph.graph.node) if rules.half and rules.weakly_typed else []


@torch.no_grad()
def _logits_in_pytorch(model: Model, sample: np.ndarray, in_half: bool) -> np.ndarray:
    with refusing_overflow(model) if in_half else nullcontext():
        return torch.cat([model.network(image[None]) for image in torch.from_numpy(sample)]).numpy()


def _rounding_noise(model: Model, sample: np.ndarray, expected: np.ndarray) -> float:
    """How far PyTorch parts from itself, once the pixels change by a millionth.

    Some values then round the other way, and on a plain background other tokens merge. A file that
    is no further off than that shows no fault.
    """
    noises = np.random.default_rng(0).standard_normal((NUDGES, *sample.shape), np.float32)
    nudged = (_logits_in_pytorch(model, sample * (1 + NUDGE * each), False) for each in noises)
    return max(logit_distance(each, expected) for each in nudged)


@torch.no_grad()
def _require_simulated(name: str, network: Wrapped, sample: np.ndarray) -> None:
    """Its modules stay in float, so a quantized graph is held to its simulation."""
    gap = max(network.gaps_from_simulation(torch.from_numpy(sample[:1])), default=0)
    if not gap <= MAX_STEPS_APART:
        raise VitedgeError(
            f"The export of {name} rounds differently in ONNX Runtime than in PyTorch: a layer is "
            f"{gap:.1f} steps off. Try a recipe that does not quantize."
        )


def _require_close(
    model: Model, found: np.ndarray, expected: np.ndarray, tolerance: float, where: str
) -> float:
    name, distance = model.card.source.name, logit_distance(found, expected)
    if not np.isfinite(distance):
        raise VitedgeError(
            f"The export of {name} gives logits of the wrong shape, or ones that are not finite. "
            "Check the model's weights."
        )
    if distance > tolerance:
        raise VitedgeError(
            f"The export of {name} answers differently {where}: its logits are {distance:.1%} "
            "apart. Try a milder recipe."
        )
    return distance


class _Products(TorchFunctionMode):
    """Attention's scores never cross a module's border."""

    def __init__(self, check: Callable[..., None], products: Collection[object]) -> None:
        super().__init__()
        self._check, self._products = check, products

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        found = func(*args, **(kwargs or {}))
        if func in self._products:
            self._check(found)
        elif func is functional.scaled_dot_product_attention and len(args) > 1:
            # Unscaled, as a fused kernel may apply the scale after the product.
            self._check(args[0] @ args[1].mT)
        return found


@contextmanager
def refusing_overflow(model: Model) -> Iterator[None]:
    """Within this block, the network raises an error that names the layer."""
    names = {layer: name for name, layer in model.network.named_modules()}
    entered: list[nn.Module] = []

    def check(*values: object) -> None:
        tensors = (each for each in values if isinstance(each, Tensor))
        if (reach := max((float(each.abs().max()) for each in tensors), default=0)) > HALF_LIMIT:
            raise VitedgeError(
                f"{model.card.source.name} cannot run in FP16: at "
                f"{names[entered[-1]] or 'its output'} values reach {reach:.3g}, past "
                f"{HALF_LIMIT:.0f}. Give --precision fp32."
            )

    def leave(layer: nn.Module, inputs: tuple[object, ...], output: object) -> None:
        check(*inputs, output)
        entered.pop()

    # Attention aside, our ViT's bare products reduce or pool tokens: the graph does so in float32.
    products = () if isinstance(model.network, ViT) else PRODUCTS
    with ExitStack() as hooks, _Products(check, products):
        for layer in names:
            hooks.enter_context(layer.register_forward_pre_hook(lambda x, _: entered.append(x)))
            hooks.enter_context(layer.register_forward_hook(leave))
        yield
