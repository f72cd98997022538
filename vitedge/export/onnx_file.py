"""A model as one ONNX file, proved by running it."""

from pathlib import Path

import numpy as np
import torch

from vitedge.errors import InputError, VitedgeError
from vitedge.export.vit_graph import vit_graph
from vitedge.models.model import Model
from vitedge.models.vit import ViT
from vitedge.runtime.engine import Engine

MAX_FILE_BYTES = 2**31 - 2**24
CHECK_IMAGES = 3
FLOAT_TOLERANCE = 1e-3
# Two engines that round a value to different sides drift apart by as much as rounding itself costs.
INTEGER_TOLERANCE = 0.25


def check_exportable(model: Model) -> None:
    if model.parameters * (1 if model.scheme else 4) > MAX_FILE_BYTES:
        raise InputError(
            f"{model.card.source.name} has {model.parameters / 1e6:.0f} million parameters, and "
            "an ONNX file holds at most 2 GiB. Choose a model below 530 million."
        )


def write_onnx(model: Model, path: Path, sample: np.ndarray | None = None) -> float | None:
    """Write and verify the file. Give its logits' relative distance from PyTorch's.

    `sample` is a few real images; noise can fall outside every calibrated range.
    """
    network = model.network
    if isinstance(network, ViT):
        path.write_bytes(vit_graph(network).SerializeToString())
    else:
        path.write_bytes(network.quantized_graph or network.float_graph().SerializeToString())
    engine = Engine(path)
    pixels = engine.sample_input(CHECK_IMAGES) if sample is None else sample
    alone = np.concatenate([engine(image[None]) for image in pixels])
    _require_close(model, engine(pixels), alone, "in a batch than one at a time")
    if model.scheme and not isinstance(network, ViT):
        return None  # the graph is the only form of this model, so there is nothing to compare
    with torch.no_grad():
        expected = torch.cat([network(image[None]) for image in torch.from_numpy(pixels)])
    return _require_close(model, alone, expected.numpy(), "in ONNX Runtime than in PyTorch")


def _require_close(model: Model, found: np.ndarray, expected: np.ndarray, where: str) -> float:
    name = model.card.source.name
    if found.shape != expected.shape or not np.isfinite(found).all():
        raise VitedgeError(
            f"The export of {name} gives logits of the wrong shape, or ones that are not finite. "
            "Check the model's weights."
        )
    distances = np.linalg.norm(found - expected, axis=1) / (np.linalg.norm(expected, axis=1) + 1e-9)
    # A near tie between two tokens can fall either way on one image; a fault shows on them all.
    distance = float(np.sort(distances)[(len(distances) - 1) // 2])
    if distance > (INTEGER_TOLERANCE if model.scheme else FLOAT_TOLERANCE):
        raise VitedgeError(
            f"The export of {name} answers differently {where}: its logits are {distance:.1%} "
            "apart. Try a milder recipe."
        )
    return distance
