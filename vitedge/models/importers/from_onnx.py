"""A segmenter's ONNX file from another tool, as a graph that can be quantized and trained."""

from contextlib import suppress
from pathlib import Path

import torch
from onnx import version_converter
from torch import nn

from vitedge.models.foreign import load_foreign
from vitedge.models.graphs.feature_maps import channels_last
from vitedge.models.graphs.files import OPSET, set_ends
from vitedge.models.importers.own_heads import is_close
from vitedge.models.model import Model
from vitedge.models.wrapped import Wrapped
from vitedge.runtime.backends.onnxruntime_backend import CpuSession
from vitedge.support.messages import InputError

TRIAL_IMAGES = 2


def load(path: Path, size: tuple[int, int] | None, has_other_weights: bool) -> Model:
    """Our copy must give what ONNX Runtime gives of the file itself."""
    file = load_foreign(path, size)
    card, size, graph = file.card, file.card.preprocessing.size, file.graph
    if card.task.is_dense and file.precision == "fp32" and not has_other_weights:
        pixels = torch.randn(TRIAL_IMAGES, 3, *size, generator=torch.Generator().manual_seed(0))
        session = CpuSession(graph.SerializeToString())
        expected = torch.stack([torch.from_numpy(session.run_one(x)) for x in pixels.numpy()])
        set_ends(graph.graph, size, expected.shape[1:])
        with suppress(RuntimeError, TypeError, ValueError, LookupError), torch.no_grad():
            body = channels_last(version_converter.convert_version(graph, OPSET))
            network = Wrapped.of_graph(body, nn.Identity(), path.stem, len(card.labels), size)
            if is_close(network(pixels), expected):
                return Model(network, card)
    also = f" A segmenter's file will do if it is in FP32, takes any batch and suits opset {OPSET}."
    also *= card.task.is_dense
    raise InputError(
        f"{path} is an ONNX file, which can only be timed, scored, compared, exported as it is, or "
        f"used as a --baseline. For more, give the model that it was made from.{also}"
    )
