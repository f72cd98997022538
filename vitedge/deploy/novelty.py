"""How unlike the familiar images one is: its features' cosine distance to the nearest prototype.

The prototypes are class means (Mensink et al., 2013), or k-means centres where there are no
classes. The threshold is a conformal quantile, of images that were left out of the prototypes.
"""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx
from scipy.cluster.vq import kmeans2

from vitedge.deploy.graph import Graph
from vitedge.deploy.lowering import float32_layers
from vitedge.models.graphs.files import rename_value
from vitedge.runtime.blank import DIFFERENCES, PAIRS, BlankTest, bar_levels, sample_points
from vitedge.runtime.inputs.preprocessing import Preprocessing
from vitedge.runtime.manifest import INPUT_NAME, NOVELTY_NAME, OUTPUT_NAME

FOLDS = 10
IMAGES_PER_PROTOTYPE = 15
# Each costs time on every frame. A class always gets one, however many there are.
MAX_PROTOTYPES, MAX_BLANK_PROTOTYPES = 96, 32
# Whatever is nearer to a blank than to any familiar prototype has that gap added, this many times.
BLANK_WEIGHT = 10.0
# Added to the novelty of an image whose very pixels are blank, or noise.
BLANK_NOVELTY = 10.0
TINY = 1e-12
LEAST_THRESHOLD = 1e-5
PRODUCTS = "MatMul", "Gemm", "MatMulInteger", "MatMulNBits", "Conv"
# What may lie between a head's product and the logits.
AFTER_PRODUCT = (
    *("Reshape", "Flatten", "Squeeze", "Identity", "Cast"),
    *("Add", "Mul", "Div", "QuantizeLinear", "DequantizeLinear"),
)


@dataclass(frozen=True)
class NoveltyTest:
    """`prototypes` and `blanks` are rows of about unit length. Above 1, an image is unknown."""

    prototypes: np.ndarray
    blanks: np.ndarray
    threshold: float = 1.0

    def __call__(self, features: np.ndarray) -> np.ndarray:
        directions = _unit(features)
        nearest, blank = ((directions @ each.T).max(1) for each in (self.prototypes, self.blanks))
        return np.asarray((1 - nearest + BLANK_WEIGHT * (blank - nearest).clip(0)) / self.threshold)


def fit_novelty(
    features: np.ndarray,
    classes: Sequence[str],
    folds: np.ndarray,
    blanks: np.ndarray,
    rate: float,
    is_blank: np.ndarray,
) -> tuple[NoveltyTest, np.ndarray]:
    """With the held-out novelty of the images that are in one of the `folds`.

    One whose fold is -1 was learned by the model, so that it would look too familiar. `blanks` are
    the features of blank frames and of noise. An image that `is_blank` by its pixels is rejected
    anyway, and so counts towards the `rate`.
    """
    directions, names = _unit(features), np.array(classes)
    groups = _clusters(_unit(blanks), MAX_BLANK_PROTOTYPES)
    of_blanks = _unit(np.stack([rows.sum(0) for rows in groups]))

    def fitted(rows: np.ndarray) -> NoveltyTest:
        return NoveltyTest(_prototypes(directions[rows], names[rows]), of_blanks)

    held_out = np.zeros(len(features))
    for fold in np.unique(folds[folds >= 0]):
        held_out[folds == fold] = fitted(folds != fold)(features[folds == fold])
    scores, is_blank = held_out[folds >= 0], is_blank[folds >= 0]
    others, rank = np.sort(scores[~is_blank]), math.ceil((len(scores) + 1) * (1 - rate))
    threshold = float(others[:rank].max(initial=LEAST_THRESHOLD))
    test = replace(fitted(np.ones(len(folds), bool)), threshold=threshold)
    return test, scores / threshold + BLANK_NOVELTY * is_blank


def _prototypes(directions: np.ndarray, names: np.ndarray) -> np.ndarray:
    """One whose images lie far apart is made longer, so that it accepts more."""
    share = max(IMAGES_PER_PROTOTYPE, len(directions) / MAX_PROTOTYPES)
    classes = (directions[names == name] for name in np.unique(names))
    groups = [each for rows in classes for each in _clusters(rows, int(len(rows) / share))]
    own = np.array([_tightness(rows) for rows in groups])
    usual = np.nanmean(own) if np.isfinite(own).any() else 1.0
    # Halfway, as a few images say little of how far apart a class lies.
    lengths = 2 * usual / (usual + np.nan_to_num(own, nan=usual))
    return np.asarray(_unit(np.stack([rows.sum(0) for rows in groups])) * lengths[:, None])


def _tightness(rows: np.ndarray) -> float:
    """The mean cosine of each image to the mean of the others."""
    cosines = (rows * _unit(rows.sum(0) - rows)).sum(1)
    return max(float(cosines.mean()), TINY) if len(rows) > 1 else math.nan


def _clusters(directions: np.ndarray, count: int) -> list[np.ndarray]:
    """By k-means. Empty ones are left out."""
    if count <= 1:
        return [directions]
    with warnings.catch_warnings(action="ignore"):
        _, nearest = kmeans2(directions, _far_apart(directions, count), minit="matrix")
    return [directions[nearest == each] for each in np.unique(nearest)]


def _far_apart(directions: np.ndarray, count: int) -> np.ndarray:
    """The seeding of k-means++ (Arthur and Vassilvitskii, 2007). SciPy's own takes seconds."""
    random, chosen = np.random.default_rng(0), list[np.ndarray]()
    gaps = np.full(len(directions), 2.0)
    for _ in range(count):
        chosen.append(directions[random.choice(len(gaps), p=gaps / gaps.sum())])
        gaps = np.minimum(gaps, (1 - directions @ chosen[-1]).clip(TINY))
    return np.stack(chosen)


def _unit(rows: np.ndarray) -> np.ndarray:
    return np.asarray(rows / np.sqrt(np.square(rows).sum(1, keepdims=True) + TINY))


def features_in(graph: onnx.GraphProto) -> str:
    """The name of what the last layer reads. With no logits, or no such layer, its output."""
    output: str = graph.output[0].name
    producers = {name: node for node in graph.node for name in node.output}
    node = producers[output]
    while node.op_type in AFTER_PRODUCT and (made := [x for x in node.input if x in producers]):
        node = producers[made[0]]
    if output != OUTPUT_NAME or node.op_type not in PRODUCTS:
        return output
    # That one reads codes, so take the floats that they were rounded from.
    reader = producers[node.input[0]] if node.op_type == "MatMulInteger" else node
    return str(reader.input[0])


def add_features_output(model: onnx.ModelProto) -> None:
    graph = Graph.extending(model, NOVELTY_NAME)
    _features(model, graph)
    graph.append_to(model, NOVELTY_NAME, None)


def add_novelty_output(
    model: onnx.ModelProto,
    test: NoveltyTest,
    blank: BlankTest,
    framing: Preprocessing,
    float_precision: str,
) -> list[str]:
    """Give the new layers, which a builder must keep in float32."""
    graph = Graph.extending(model, NOVELTY_NAME)
    # OpenVINO narrows every layer to bfloat16, whatever the file says.
    nearest = _nearest_by_differences if float_precision == "bf16" else _nearest_by_products
    with graph.in_float32():
        features = _features(model, graph)
        squares = graph.reduce("ReduceSum", graph.op("Mul", features, features), 1)
        direction = graph.op("Div", features, graph.op("Sqrt", graph.op("Add", squares, TINY)))
        familiar = nearest(graph, direction, test.prototypes)
        gap = graph.op("Relu", graph.op("Sub", familiar, nearest(graph, direction, test.blanks)))
        distance = graph.op("Add", familiar, graph.op("Mul", gap, BLANK_WEIGHT))
        of_pixels = graph.op("Mul", _is_blank(graph, blank, framing), BLANK_NOVELTY)
        graph.op("Add", graph.op("Div", distance, test.threshold), of_pixels)
    graph.append_to(model, NOVELTY_NAME, 1)
    return float32_layers(graph.nodes)


def _nearest_by_products(graph: Graph, direction: str, prototypes: np.ndarray) -> str:
    """The least of 1 - d.p, for the direction d and each prototype p."""
    products = graph.op("MatMul", direction, np.ascontiguousarray(prototypes.T, np.float32))
    return graph.op("Sub", 1.0, graph.reduce("ReduceMax", products, 1))


def _nearest_by_differences(graph: Graph, direction: str, prototypes: np.ndarray) -> str:
    """The same, as (|d - p|^2 + 1 - |p|^2) / 2, which is slower but keeps small distances.

    Just below 1, bfloat16 has steps of 0.004, and a tight class has a threshold of less.
    """
    apart = graph.op("Sub", graph.op("Unsqueeze", direction, [1]), prototypes.astype(np.float32))
    # With a ReduceSum here, OpenVINO would choose other types for the model's own last layers.
    ones = np.ones((prototypes.shape[1], 1), np.float32)
    squares = graph.op("Flatten", graph.op("MatMul", graph.op("Mul", apart, apart), ones))
    offsets = (1 - np.square(prototypes).sum(1)).astype(np.float32)
    return graph.op("Mul", graph.reduce("ReduceMin", graph.op("Add", squares, offsets), 1), 0.5)


def add_blank_novelty(
    model: onnx.ModelProto, blank: BlankTest, framing: Preprocessing
) -> list[str]:
    """A blank frame then has a novelty above 1. Give the layers to keep in float32."""
    graph, earlier = Graph.extending(model, "blank"), f"{NOVELTY_NAME}/of_features"
    with graph.in_float32():
        novelty = graph.op("Mul", _is_blank(graph, blank, framing), BLANK_NOVELTY)
        if model.graph.output[-1].name == NOVELTY_NAME:
            del model.graph.output[-1]
            rename_value(model.graph, NOVELTY_NAME, earlier)
            graph.op("Add", earlier, novelty)
    graph.append_to(model, NOVELTY_NAME, 1)
    return float32_layers(graph.nodes)


def _is_blank(graph: Graph, blank: BlankTest, framing: Preprocessing) -> str:
    """1 or 0, as `runtime/blank.py` has it. Products take the means, and weigh them."""
    points, steps = sample_points(framing.size), 255 * np.repeat(framing.std, PAIRS)
    values = graph.op("Gather", graph.op("Flatten", INPUT_NAME), points, axis=1)
    values = graph.op("Mul", values, steps.astype(np.float32))
    apart = graph.op("Abs", graph.op("MatMul", DIFFERENCES, values))
    if framing.mode == "contain":
        from_bars = graph.op("Abs", graph.op("Sub", values, bar_levels(framing)))
        least = graph.reduce("ReduceMin", from_bars, 1)
        apart = graph.op("Mul", apart, graph.as_float(graph.op("Greater", least, 1.0)))
    samples = graph.op("Flatten", graph.op("Concat", apart, graph.slice(values, 1, 0, 1), axis=1))
    counts = np.array([3, 3, 1, 1, 1]) * PAIRS
    means = graph.op("MatMul", samples, np.repeat(np.eye(5) / counts, counts, 0).astype(np.float32))
    offsets = np.concatenate([[0, 0], 255 * np.array(framing.mean)])

    def holds_any(weights: np.ndarray, limits: np.ndarray) -> str:
        sides = graph.op("MatMul", means, np.ascontiguousarray(weights.T, np.float32))
        is_below = graph.op("Less", sides, (limits - weights @ offsets).astype(np.float32))
        return graph.reduce("ReduceMax", graph.as_float(is_below), 1)

    is_void, is_plain, is_off_colour = (holds_any(*each) for each in blank.inequalities())
    return graph.op("Max", is_void, graph.op("Mul", is_plain, is_off_colour))


def _features(model: onnx.ModelProto, graph: Graph) -> str:
    return graph.op("Flatten", graph.as_float(features_in(model.graph)))
