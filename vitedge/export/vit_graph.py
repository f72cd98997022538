"""Our ViT as an ONNX graph. It is written directly, so every shape but the batch is a constant."""

import math

import onnx
from torch import nn

from vitedge.export.attention import attend_plainly, attend_tokens_first
from vitedge.export.graph import Graph
from vitedge.export.linear import write_linear
from vitedge.export.token_reduction import write_reduction
from vitedge.models.neck import AttentionPool, NeckModule
from vitedge.models.structure import OF_RAW_TOKENS, QUICK_GELU_SLOPE, READOUT_PARTS, ViTStructure
from vitedge.models.vit import SPREAD_EPS, ViT
from vitedge.runtime.manifest import INPUT_NAME


def vit_graph(network: ViT, plain_attention: bool = False) -> onnx.ModelProto:
    attend = attend_plainly if plain_attention else attend_tokens_first
    structure = network.structure
    graph = Graph(has_only_4_bits=bool(structure.scheme and structure.scheme.bits == 4))
    tokens, sizes = _embed(graph, network), None
    counts = structure.token_counts()
    for index, block in enumerate(network.blocks):
        name, count = f"layers.{index}", counts[index]
        wanted = structure.last_tokens if block is network.blocks[-1] else None
        graph.scope = f"{name}.attention"
        normed = _through(graph, _normalise(graph, block.norm1, tokens), block.qkv_basis)
        attended = attend(graph, block, normed, sizes, wanted)
        tokens = graph.slice(tokens, 1, 0, wanted) if wanted else tokens
        tokens = graph.op("Add", tokens, write_linear(graph, block.proj, attended.mixed))
        if attended.of_class:
            graph.scope = f"{name}.tokens"
            with graph.in_float32():
                tokens, sizes = write_reduction(graph, block, tokens, sizes, attended, count)
        graph.scope = f"{name}.mlp"
        normed = _normalise(graph, block.norm2, tokens)
        hidden = _through(graph, normed, block.fc1_basis, block.fc1)
        hidden = _gelu(graph, hidden, structure.activation)
        tokens = graph.op("Add", tokens, _through(graph, hidden, block.fc2, block.fc2_basis))
    graph.scope = "head"
    if structure.readout not in OF_RAW_TOKENS:
        tokens = _normalise(graph, network.norm, tokens)
    if network.pool:
        tokens = _pool_by_attention(graph, network.pool, structure, tokens, sizes)
    elif structure.readout != "tokens":
        tokens = _pool(graph, structure, tokens, sizes)
    if structure.readout == "mean_then_norm":
        tokens = _normalise(graph, network.norm, tokens)
    features = graph.op("Reshape", tokens, [0, 1, -1])
    with graph.in_float32():
        for layer in network.neck_layers:
            features = _neck_layer(graph, layer, features)
    logits = write_linear(graph, network.head, features) if network.head else features
    graph.op("Reshape", logits, [0, -1])
    return graph.finish(structure.image_size, structure.classes or structure.head_inputs)


def _embed(graph: Graph, network: ViT) -> str:
    graph.scope = "embed"
    structure = network.structure
    (rows, columns), patch = structure.grid, structure.patch_size
    pixels = INPUT_NAME
    if structure.image_size != (rows * patch, columns * patch):
        pixels = graph.op("Slice", pixels, [0, 0], [rows * patch, columns * patch], [2, 3])
    tiles = graph.op("Reshape", pixels, [0, 3, rows, patch, columns, patch])
    tiles = graph.transpose(tiles, 0, 2, 4, 1, 3, 5)
    tiles = graph.op("Reshape", tiles, [0, rows * columns, -1])
    patches = write_linear(graph, network.embed, tiles)
    if structure.prefix_tokens:
        # Zeros make room for them, and they then arrive with the positions.
        patches = graph.op("Pad", patches, [0, structure.prefix_tokens, 0, 0, 0, 0])
    tokens = graph.op("Add", patches, network.starting_tokens())
    return _normalise(graph, network.embed_norm, tokens) if network.embed_norm else tokens


def _pool(graph: Graph, structure: ViTStructure, tokens: str, sizes: str | None) -> str:
    """Any leading tokens, then the patch tokens' mean and any spread, counting each by its size."""
    reads_leading, moments = READOUT_PARTS[structure.readout]
    span = structure.prefix_tokens, structure.token_counts()[-1]
    with graph.in_float32():
        patches, shares = graph.slice(tokens, 1, *span), None
        if sizes:
            counts = graph.slice(sizes, 1, *span)
            shares = graph.op("Div", counts, graph.op("ReduceSum", counts, [1]))

        def average(values: str) -> str:
            if shares:
                return graph.op("ReduceSum", graph.op("Mul", values, shares), [1])
            return graph.op("ReduceMean", values, axes=[1])

        parts = [average(patches)]
        if moments > 1:
            centred = graph.op("Sub", patches, parts[0])
            variance = average(graph.op("Mul", centred, centred))
            parts.append(graph.op("Sqrt", graph.op("Add", variance, SPREAD_EPS)))
        if reads_leading and structure.readout_tokens:
            parts.insert(0, graph.slice(tokens, 1, 0, structure.readout_tokens))
        return graph.op("Concat", *parts, axis=1) if len(parts) > 1 else parts[0]


def _pool_by_attention(
    graph: Graph, pool: AttentionPool, structure: ViTStructure, tokens: str, sizes: str | None
) -> str:
    with graph.in_float32():
        logits = graph.op("MatMul", tokens, pool.scorers.T.contiguous())
        logits = graph.op("Add", logits, graph.op("Log", sizes)) if sizes else logits
        attention = graph.op("Softmax", graph.transpose(logits, 0, 2, 1), axis=-1)
        means = graph.op("Reshape", graph.op("MatMul", attention, tokens), [0, 0, 1, -1])
        mixed = graph.op("Reshape", graph.op("MatMul", means, pool.values), [0, 1, -1])
        pooled = _neck_layer(graph, pool.proj, mixed)
        hidden = _neck_layer(graph, pool.fc1, _neck_layer(graph, pool.norm, pooled))
        hidden = _gelu(graph, hidden, structure.activation)
        return graph.op("Add", pooled, _neck_layer(graph, pool.fc2, hidden))


def _neck_layer(graph: Graph, layer: NeckModule, values: str) -> str:
    kind, constant = layer.shape.kind, layer.shape.constant
    if kind == "linear":
        return graph.op("Add", graph.op("MatMul", values, layer.weight.T.contiguous()), layer.bias)
    if kind == "norm":
        return graph.op("LayerNormalization", values, layer.weight, layer.bias, epsilon=constant)
    if kind == "unit":
        squares = graph.op("ReduceSum", graph.op("Mul", values, values), [2])
        return graph.op("Div", values, graph.op("Sqrt", graph.op("Add", squares, 1e-24)))
    if kind == "silu":
        return graph.op("Mul", values, graph.op("Sigmoid", values))
    if kind == "hardswish":
        return graph.op("Mul", values, graph.op("HardSigmoid", values, alpha=1 / 6))
    if kind == "leaky_relu":
        return graph.op("LeakyRelu", values, alpha=constant)
    if kind.startswith("gelu"):
        return _gelu(graph, values, kind)
    return graph.op(kind.capitalize(), values)


def _through(graph: Graph, values: str, *layers: nn.Module) -> str:
    """The basis of a layer that is not factored is the identity."""
    for layer in layers:
        values = write_linear(graph, layer, values) if isinstance(layer, nn.Linear) else values
    return values


def _normalise(graph: Graph, norm: nn.LayerNorm, tokens: str) -> str:
    return graph.op("LayerNormalization", tokens, norm.weight, norm.bias, epsilon=norm.eps)


def _gelu(graph: Graph, values: str, activation: str) -> str:
    """Opset 17 has no Gelu; engines recognise these spellings and fuse them."""
    if activation == "quick_gelu":
        gate = graph.op("Sigmoid", graph.op("Mul", values, QUICK_GELU_SLOPE))
        return graph.op("Mul", values, gate)
    if activation == "gelu":
        curve = graph.op("Erf", graph.op("Div", values, math.sqrt(2)))
    else:
        cubic = graph.op("Add", values, graph.op("Mul", graph.op("Pow", values, 3.0), 0.044715))
        curve = graph.op("Tanh", graph.op("Mul", cubic, math.sqrt(2 / math.pi)))
    return graph.op("Mul", graph.op("Mul", values, graph.op("Add", curve, 1.0)), 0.5)
