"""A model as one ONNX file, proved by running it."""

from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import torch

from vitedge.export.half import float32_layers
from vitedge.export.int4 import pack_weights
from vitedge.export.lowering import lower, rewrite_nodes
from vitedge.export.overflow import refusing_overflow
from vitedge.export.self_test import pictures
from vitedge.export.vit_graph import vit_graph
from vitedge.models.graphs.cleanup import rename_value
from vitedge.models.graphs.files import MAX_FILE_BYTES, save_graph
from vitedge.models.model import Model
from vitedge.quant.rules import CPU_RULES, GraphRules
from vitedge.runtime.backends.onnxruntime_backend import CpuSession
from vitedge.runtime.inference.self_test import TOLERANCES, logit_distance
from vitedge.runtime.manifest import OUTPUT_NAME, output_name
from vitedge.support.errors import InputError, VitedgeError

CHECK_IMAGES = 3
FLOAT_TOLERANCE = 1e-3


@dataclass(frozen=True)
class VerifiedFile:
    """`distance` is that of the file's logits from PyTorch's, where they can be compared."""

    engine: CpuSession
    distance: float | None
    float32_layers: list[str]


def check_exportable(model: Model) -> None:
    if model.network.is_traced and 4 * model.parameters > MAX_FILE_BYTES:
        raise InputError(
            f"{model.card.source.name} has {model.parameters / 1e6:.0f} million parameters, and "
            "only a plain ViT can be written past 2 GiB. Choose a model below 530 million."
        )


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
    if model.scheme and model.network.is_traced:
        return VerifiedFile(engine, None, pinned)  # PyTorch has no quantized form to compare
    distance = _require_close(model, alone, expected, tolerance, "in ONNX Runtime than in PyTorch")
    return VerifiedFile(engine, distance, pinned)


def write_graph(model: Model, path: Path, rules: GraphRules) -> list[str]:
    """With no check. Give the layers that a builder must keep in float32."""
    network = model.network
    if not network.is_traced:
        graph = vit_graph(network, rules.plain_attention)
    elif network.quantized_graph:
        graph = onnx.load_from_string(network.quantized_graph)
        if model.scheme and model.scheme.weights == "int4" and not rules.for_gpu:
            rewrite_nodes(graph.graph, pack_weights)
    else:
        graph = network.float_graph()
    if rules.for_gpu:
        lower(graph, rules)
    rename_value(graph.graph, OUTPUT_NAME, output_name(model.card.output_kind))
    save_graph(graph, path)
    return float32_layers(graph.graph.node) if rules.half and rules.weakly_typed else []


def _logits_in_pytorch(model: Model, sample: np.ndarray, in_half: bool) -> np.ndarray:
    with torch.no_grad(), refusing_overflow(model) if in_half else nullcontext():
        return torch.cat([model.network(image[None]) for image in torch.from_numpy(sample)]).numpy()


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
