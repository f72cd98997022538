"""Our ViT as an ONNX graph. It is written directly, so every shape but the batch is a constant."""

import math

import onnx
from torch import nn

from vitedge.export.graph import Graph
from vitedge.export.linear import write_linear, write_linears
from vitedge.export.tokens import write_reduction
from vitedge.models.vit import Block, ViT
from vitedge.runtime.engine import INPUT_NAME


def vit_graph(network: ViT) -> onnx.ModelProto:
    structure = network.structure
    graph = Graph()
    tokens, sizes = _embed(graph, network), None
    counts = structure.token_counts()
    for index, block in enumerate(network.blocks):
        name = f"layers.{index}"
        wanted = structure.readout_tokens if block is network.blocks[-1] else None
        tokens, sizes = _attend(graph, name, block, tokens, sizes, counts[index], wanted)
        graph.scope = f"{name}.mlp"
        hidden = write_linear(graph, block.fc1, _normalise(graph, block.norm2, tokens))
        hidden = _gelu(graph, hidden, structure.activation)
        tokens = graph.op("Add", tokens, write_linear(graph, block.fc2, hidden))
    graph.scope = "head"
    features = graph.op("Reshape", _normalise(graph, network.norm, tokens), [0, 1, -1])
    logits = write_linear(graph, network.head, features) if network.head else features
    graph.op("Reshape", logits, [0, -1])
    outputs = structure.classes or structure.readout_tokens * structure.width
    return graph.finish(structure.image_size, outputs)


def _embed(graph: Graph, network: ViT) -> str:
    graph.scope = "embed"
    structure = network.structure
    (rows, columns), patch = structure.grid, structure.patch_size
    pixels = INPUT_NAME
    if structure.image_size != (rows * patch, columns * patch):
        pixels = graph.op("Slice", pixels, [0, 0], [rows * patch, columns * patch], [2, 3])
    tiles = graph.op("Reshape", pixels, [0, 3, rows, patch, columns, patch])
    tiles = graph.op("Transpose", tiles, perm=[0, 2, 4, 1, 3, 5])
    patches = write_linear(
        graph, network.embed, graph.op("Reshape", tiles, [0, rows * columns, -1])
    )
    # Zeros make room for the prefix tokens, which then arrive with the positions.
    padded = graph.op("Pad", patches, [0, structure.prefix_tokens, 0, 0, 0, 0])
    return graph.op("Add", padded, network.starting_tokens())


def _attend(
    graph: Graph,
    name: str,
    block: Block,
    tokens: str,
    sizes: str | None,
    count: int,
    wanted: int | None,
) -> tuple[str, str | None]:
    graph.scope = f"{name}.attention"
    # With tokens ahead of the batch, the transposes below fuse into the two products.
    normed = graph.op("Transpose", _normalise(graph, block.norm1, tokens), perm=[1, 0, 2])
    if wanted:
        query = write_linear(graph, block.query, graph.slice(normed, 0, 0, wanted))
        key, value = write_linears(graph, [block.key, block.value], normed)
        tokens = graph.slice(tokens, 1, 0, wanted)
    else:
        query, key, value = write_linears(graph, [block.query, block.key, block.value], normed)
    query, key, value = (
        graph.op("Reshape", part, [0, 0, block.heads, block.head_width])
        for part in (query, key, value)
    )
    logits = graph.op(
        "MatMul",
        graph.op("Transpose", query, perm=[1, 2, 0, 3]),
        graph.op("Transpose", key, perm=[1, 2, 3, 0]),
    )
    logits = graph.op("Mul", logits, float(block.head_width**-0.5))
    if sizes:
        logits = graph.op("Add", logits, graph.op("Reshape", graph.op("Log", sizes), [0, 1, 1, -1]))
    attention = graph.op("Softmax", logits, axis=-1)
    mixed = graph.op("MatMul", attention, graph.op("Transpose", value, perm=[1, 2, 0, 3]))
    mixed = graph.op("Reshape", graph.op("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, -1])
    tokens = graph.op("Add", tokens, write_linear(graph, block.proj, mixed))
    if wanted or not block.reduction:
        return tokens, sizes
    graph.scope = f"{name}.tokens"
    of_class = graph.op("ReduceMean", graph.slice(attention, 2, 0, 1), axes=[1])
    of_class = graph.op("Reshape", of_class, [0, -1, 1])
    keys = graph.op("Transpose", graph.op("ReduceSum", key, [2], keepdims=0), perm=[1, 0, 2])
    return write_reduction(
        graph, tokens, sizes, of_class, keys, block.reduction, count, block.prefix_tokens
    )


def _normalise(graph: Graph, norm: nn.LayerNorm, tokens: str) -> str:
    return graph.op("LayerNormalization", tokens, norm.weight, norm.bias, epsilon=norm.eps)


def _gelu(graph: Graph, values: str, activation: str) -> str:
    """Opset 17 has no Gelu; engines recognise these two spellings and fuse them."""
    if activation == "gelu":
        curve = graph.op("Erf", graph.op("Div", values, math.sqrt(2)))
    else:
        cubic = graph.op("Add", values, graph.op("Mul", graph.op("Pow", values, 3.0), 0.044715))
        curve = graph.op("Tanh", graph.op("Mul", cubic, math.sqrt(2 / math.pi)))
    return graph.op("Mul", graph.op("Mul", values, graph.op("Add", curve, 1.0)), 0.5)
