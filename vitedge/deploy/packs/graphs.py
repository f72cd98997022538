"""A bundle's graph with other ends: levels of 0 to 255 in and, for DeepStream, chances out."""

import json
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from vitedge.deploy.artifact import Artifact, Manifest
from vitedge.deploy.graph import Graph
from vitedge.deploy.lowering import float32_layers
from vitedge.deploy.novelty import BLANK_NOVELTY, add_blank_novelty
from vitedge.models.graphs.files import batch_of, rename_value, replace_nodes, save_graph
from vitedge.runtime.backends.onnxruntime_backend import CpuSession
from vitedge.runtime.blank import measure
from vitedge.runtime.decoding import MAX_KNOWN_NOVELTY, Gate
from vitedge.runtime.engines import TENSORRT
from vitedge.runtime.inputs.preprocessing import Preprocessing
from vitedge.runtime.manifest import INPUT_NAME, NOVELTY_NAME, external_weights
from vitedge.runtime.self_test import TOLERANCES, logit_distance, tested
from vitedge.support.messages import VitedgeError
from vitedge.version import __version__

PROBABILITIES = "probabilities"


@dataclass(frozen=True)
class Window:
    """The graph takes `size`, keeps `box` of that, resizes it, and pads it by `padding`.

    The size is a height and a width. The others are left, top, right and bottom. `across` and
    `down` are the weights of a resize, as (old, new) pixels.
    """

    size: tuple[int, int]
    box: tuple[int, int, int, int]
    padding: tuple[int, int, int, int] = (0, 0, 0, 0)
    across: np.ndarray | None = None
    down: np.ndarray | None = None


def reject_blanks(model: onnx.ModelProto, manifest: Manifest) -> list[str]:
    """A bundle's runtime does that, so a pack's graph must. Give the layers to keep in float32."""
    gate = manifest.gate
    return add_blank_novelty(model, gate.blank, manifest.preprocessing) if gate else []


def has_novelty(manifest: Manifest) -> bool:
    return bool(manifest.familiar or manifest.gate)


def bundle_outputs(
    session: CpuSession, manifest: Manifest, pixels: np.ndarray
) -> tuple[np.ndarray, float]:
    """What a packed graph is held to: the `tested` output, and any novelty, as of a blank frame."""
    found, gate = session.outputs(pixels[None]), manifest.gate
    novelty = float(np.sum(found.get(NOVELTY_NAME, 0)))
    if gate and gate.blank.is_blank(measure(pixels, manifest.preprocessing)):
        novelty += BLANK_NOVELTY
    return tested(found)[0], novelty


def take_bytes(model: onnx.ModelProto, framing: Preprocessing) -> None:
    """It then takes uint8 RGB with the channels last, as a camera or a decoder gives it."""
    graph = Graph.extending(model, "packed_input")
    levels = graph.transpose(graph.as_float(INPUT_NAME), 0, 3, 1, 2)
    pixels = _normalised(graph, levels, framing)
    _prepend(model, graph, pixels, TensorProto.UINT8, [*framing.size, 3])


def take_levels(model: onnx.ModelProto, framing: Preprocessing, window: Window) -> None:
    """It then takes float32 RGB from 0 to 255, with the channels first."""
    graph, levels = Graph.extending(model, "packed_input"), INPUT_NAME
    left, top, right, bottom = window.box
    if window.box != (0, 0, *window.size[::-1]):
        levels = graph.op("Slice", levels, [top, left], [bottom, right], [2, 3])
    if window.across is not None:
        levels = _whole_levels(graph, graph.op("MatMul", levels, window.across))
    if window.down is not None:
        levels = _whole_levels(graph, graph.op("MatMul", window.down.T.copy(), levels))
    if any(window.padding):
        left, top, right, bottom = window.padding
        colour = _by_channel(framing.padding)
        amounts = [0, 0, top, left, 0, 0, bottom, right]
        levels = graph.op("Add", graph.op("Pad", graph.op("Sub", levels, colour), amounts), colour)
    pixels = _normalised(graph, levels, framing)
    _prepend(model, graph, pixels, TensorProto.FLOAT, [3, *window.size])


def give_probabilities(model: onnx.ModelProto, manifest: Manifest) -> list[str]:
    """Its one output. Give the layers to keep in float32.

    A part that only the threshold stops gets all of one further class. So does an unknown or blank
    frame, of the last.
    """
    graph, logits = Graph.extending(model, "packed_output"), model.graph.output[0].name
    with graph.in_float32():
        if manifest.task.head_width(manifest.labels) == 1:
            logits = graph.op("Mul", logits, np.array([[-0.5, 0.5]], np.float32))
        chances = graph.op("Softmax", logits, axis=1)
        if gate := manifest.gate:
            chances = _overruled(graph, chances, _is_stopped(graph, logits, gate, manifest))
        if has_novelty(manifest):
            _overruled(graph, chances, _is_above(graph, NOVELTY_NAME, MAX_KNOWN_NOVELTY))
    del model.graph.output[:]
    width = len(manifest.labels) + bool(gate) + has_novelty(manifest)
    graph.append_to(model, PROBABILITIES, width)
    return float32_layers(graph.nodes)


def give_class_maps(model: onnx.ModelProto, manifest: Manifest) -> list[str]:
    """A segmenter's chances at the size of its input, as nvinfer does not enlarge logits."""
    graph, [output] = Graph.extending(model, "packed_output"), model.graph.output
    grid = [side.dim_value for side in output.type.tensor_type.shape.dim[2:]]
    size = manifest.preprocessing.size
    # A little more, or the engine's rounding down could lose a row.
    factors = np.array([1, 1, *np.divide(size, grid) * (1 + 1e-6)], np.float32)
    enlarged = graph.op("Resize", output.name, np.zeros(0, np.float32), factors, mode="linear")
    # Before opset 13, a softmax is only over the last axes.
    chances = graph.op("Softmax", graph.transpose(enlarged, 0, 2, 3, 1), axis=3)
    graph.transpose(chances, 0, 3, 1, 2)
    del model.graph.output[:]
    graph.append_to(model, PROBABILITIES, len(manifest.labels), *size)
    return float32_layers(graph.nodes)


def _is_stopped(graph: Graph, logits: str, gate: Gate, manifest: Manifest) -> str:
    """1 where the good class is the likeliest, and its log-odds are not above the threshold."""
    others = np.delete(np.arange(len(manifest.labels)), gate.index)
    own = graph.slice(logits, 1, gate.index, gate.index + 1)
    gaps = graph.op("Sub", graph.op("Gather", logits, others, axis=1), own)
    is_outranked = _is_above(graph, graph.reduce("ReduceMax", gaps, 1), 0.0)
    odds = graph.op("Neg", graph.op("Log", graph.reduce("ReduceSum", graph.op("Exp", gaps), 1)))
    is_clear = _is_above(graph, odds, gate.threshold)
    return graph.op("Sub", 1.0, graph.op("Max", is_outranked, is_clear))


def _is_above(graph: Graph, values: str, limit: float) -> str:
    return graph.as_float(graph.op("Greater", values, float(limit)))


def _overruled(graph: Graph, chances: str, by: str) -> str:
    return graph.op("Concat", graph.op("Mul", chances, graph.op("Sub", 1.0, by)), by, axis=1)


def _whole_levels(graph: Graph, levels: str) -> str:
    """As Pillow leaves them after each side."""
    return graph.op("Clip", graph.op("Floor", graph.op("Add", levels, 0.5)), 0.0, 255.0)


def save_packed(
    model: onnx.ModelProto,
    artifact: Artifact,
    folder: Path,
    labels: list[str],
    framing: Preprocessing,
) -> Path:
    """With what a reader needs as metadata, so that the file is of use by itself."""
    manifest = artifact.manifest
    # The graph has taken these over.
    preprocessing = asdict(framing) | {"mean": [0, 0, 0], "std": [1, 1, 1], "levels": [0, 255]}
    facts = {
        "labels": labels,
        "preprocessing": preprocessing,
        "output_kind": manifest.output_kind,
        "thresholds": manifest.thresholds,
        "gate": manifest.gate and asdict(manifest.gate),
        "made_for": manifest.target,
        "source_sha256": artifact.sha256,
        "vitedge_version": __version__,
    }
    helper.set_model_props(model, {key: json.dumps(value) for key, value in facts.items()})
    save_graph(model, folder / TENSORRT.model_file)
    for weights in external_weights(artifact.model_file):
        shutil.copyfile(weights, folder / weights.name)
    return folder / TENSORRT.model_file


def require_same_answers(found: np.ndarray, expected: np.ndarray, artifact: Artifact) -> None:
    if logit_distance(found, expected) > TOLERANCES[artifact.manifest.precision]:
        raise VitedgeError(
            f"The packed graph of {artifact.folder} answers differently from the bundle's own. "
            "Use --for python."
        )


def _by_channel(values: tuple[float, ...]) -> np.ndarray:
    return np.array(values, np.float32).reshape(1, 3, 1, 1)


def _normalised(graph: Graph, levels: str, framing: Preprocessing) -> str:
    """In the bundle's own steps, as INT8 would magnify any difference in the last bit."""
    centred = graph.op("Sub", graph.op("Div", levels, 255.0), _by_channel(framing.mean))
    return graph.op("Div", centred, _by_channel(framing.std))


def _prepend(
    model: onnx.ModelProto, graph: Graph, pixels: str, kind: int, shape: list[int]
) -> None:
    given = helper.make_tensor_value_info(INPUT_NAME, kind, [batch_of(model), *shape])
    rename_value(model.graph, INPUT_NAME, pixels)
    model.graph.initializer.extend(graph.initializers)
    replace_nodes(model.graph, [*graph.nodes, *model.graph.node])
    model.graph.input[0].CopyFrom(given)
