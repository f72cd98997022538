"""Our ViT as an ONNX graph. It is written directly, so every shape but the batch is a constant.

Token reduction mirrors `models/token_reduction.py`, with no scatter and no loop. It is arranged for
the fewest passes over the wide tensors.
"""

import math
from dataclasses import dataclass
from functools import reduce

import numpy as np
import onnx
from torch import nn

from vitedge.deploy.graph import Graph, write_joined, write_linear, write_linears
from vitedge.models.network import OF_RAW_TOKENS, QUICK_GELU_SLOPE, READOUT_PARTS, ViTStructure
from vitedge.models.token_reduction import MIN_NOVELTY, TINY, prefix_scores, windows
from vitedge.models.vit import SPREAD_EPS, AttentionPool, Block, NeckModule, ViT
from vitedge.runtime.manifest import INPUT_NAME


@dataclass(frozen=True)
class Attention:
    """If the block reduces tokens: the class token's attention by head, and the keys summed."""

    mixed: str
    of_class: str = ""
    keys: str = ""


def attend_tokens_first(
    graph: Graph, block: Block, normed: str, sizes: str | None, wanted: int | None
) -> Attention:
    # With tokens ahead of the batch, ONNX Runtime fuses the transposes below into the two products.
    query, key, value = _project(graph, block, graph.transpose(normed, 1, 0, 2), 0, wanted)
    queries = graph.transpose(query, 1, 2, 0, 3)
    logits = graph.op("MatMul", queries, graph.transpose(key, 1, 2, 3, 0))
    attention = _softmax(graph, graph.op("Mul", logits, float(block.head_width**-0.5)), sizes)
    mixed = _mix(graph, attention, graph.transpose(value, 1, 2, 0, 3))
    if wanted or not block.reduction or block.reduction.columns:
        return Attention(mixed)
    keys = graph.transpose(graph.op("ReduceSum", key, [2], keepdims=0), 1, 0, 2)
    if block.has_class_token:
        return Attention(mixed, graph.slice(attention, 2, 0, 1), keys)
    return Attention(mixed, _of_class_query(graph, block, query, key, sizes, axis=0), keys)


def attend_plainly(
    graph: Graph, block: Block, normed: str, sizes: str | None, wanted: int | None
) -> Attention:
    query, key, value = _project(graph, block, normed, 1, wanted)
    # Scaled first, so that the product stays within half precision.
    queries = graph.op("Mul", graph.transpose(query, 0, 2, 1, 3), float(block.head_width**-0.5))
    logits = graph.op("MatMul", queries, graph.transpose(key, 0, 2, 3, 1))
    attention = _softmax(graph, logits, sizes)
    mixed = _mix(graph, attention, graph.transpose(value, 0, 2, 1, 3))
    if wanted or not block.reduction or block.reduction.columns:
        return Attention(mixed)
    # A fused kernel never writes its attention out, so the class token's row is computed again.
    of_class = _of_class_query(graph, block, query, key, sizes, axis=1)
    return Attention(mixed, of_class, graph.op("ReduceSum", key, [2], keepdims=0))


def _of_class_query(
    graph: Graph, block: Block, query: str, key: str, sizes: str | None, axis: int
) -> str:
    """The attention of the class token, or else of the mean query. The tokens lie along `axis`."""
    if block.has_class_token:
        class_query = graph.slice(query, axis, 0, 1)
    else:
        class_query = graph.op("ReduceMean", query, axes=[axis])
    class_query = graph.op("Mul", class_query, float(block.head_width**-0.5))
    logits = graph.op("ReduceSum", graph.op("Mul", key, class_query), [3])
    return _softmax(graph, graph.transpose(logits, 1 - axis, 2, 3, axis), sizes)


def _project(graph: Graph, block: Block, normed: str, axis: int, wanted: int | None) -> list[str]:
    """Queries, keys and values by head. The tokens lie along `axis`."""
    layers = [block.query, block.key, block.value]
    if not wanted and (joined := write_joined(graph, layers, normed)):
        by_head = graph.op("Reshape", joined, [0, 0, 3 * block.heads, block.head_width])
        return graph.op_with_outputs(3, "Split", by_head, axis=2)
    if wanted:
        query = write_linear(graph, block.query, graph.slice(normed, axis, 0, wanted))
        parts = [query, *write_linears(graph, layers[1:], normed)]
    else:
        parts = write_linears(graph, layers, normed)
    return [graph.op("Reshape", part, [0, 0, block.heads, block.head_width]) for part in parts]


def _softmax(graph: Graph, logits: str, sizes: str | None) -> str:
    if sizes:
        logits = graph.op("Add", logits, graph.op("Reshape", graph.op("Log", sizes), [0, 1, 1, -1]))
    return graph.op("Softmax", logits, axis=-1)


def _mix(graph: Graph, attention: str, values: str) -> str:
    mixed = graph.transpose(graph.op("MatMul", attention, values), 0, 2, 1, 3)
    return graph.op("Reshape", mixed, [0, 0, -1])


def vit_graph(network: ViT, plain_attention: bool = False) -> onnx.ModelProto:
    attend = attend_plainly if plain_attention else attend_tokens_first
    structure = network.structure
    graph = Graph(has_only_4_bits=bool(structure.scheme and structure.scheme.bits == 4))
    tokens, sizes = _embed(graph, network), None
    moves: list[str] | None = [] if structure.readout == "map" else None
    counts, maps = structure.token_counts(), list[str]()
    for index, block in enumerate(network.blocks):
        name, count = f"layers.{index}", counts[index]
        wanted = structure.last_tokens if block is network.blocks[-1] else None
        graph.scope = f"{name}.attention"
        normed = _through(graph, _normalise(graph, block.norm1, tokens), block.qkv_basis)
        attended = attend(graph, block, normed, sizes, wanted)
        tokens = graph.slice(tokens, 1, 0, wanted) if wanted else tokens
        tokens = graph.op("Add", tokens, write_linear(graph, block.proj, attended.mixed))
        if block.reduction and not wanted:
            graph.scope = f"{name}.tokens"
            with graph.in_float32():
                tokens, sizes = write_reduction(graph, block, tokens, sizes, attended, count, moves)
        graph.scope = f"{name}.mlp"
        normed = _normalise(graph, block.norm2, tokens)
        hidden = _through(graph, normed, block.fc1_basis, block.fc1)
        hidden = _gelu(graph, hidden, structure.activation)
        tokens = graph.op("Add", tokens, _through(graph, hidden, block.fc2, block.fc2_basis))
        if reads := structure.tapped_depths.count(index + 1):
            maps += [_patches(graph, network, tokens, moves or [])] * reads
    graph.scope = "head"
    if moves is not None:
        return _with_map(graph, network, [*maps, _patches(graph, network, tokens, moves)])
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


def _patches(graph: Graph, network: ViT, tokens: str, moves: list[str]) -> str:
    """Normalised. Each takes the token that it was merged into."""
    structure, values = network.structure, _normalise(graph, network.norm, tokens)
    if moves:
        values = _rows(graph, values, reduce(lambda owners, x: _rows(graph, x, owners), moves))
    return graph.slice(values, 1, structure.prefix_tokens, structure.token_counts()[0])


def _with_map(graph: Graph, network: ViT, maps: list[str]) -> onnx.ModelProto:
    structure, values = network.structure, graph.op("Concat", *maps, axis=2)
    values = write_linear(graph, network.head, values) if network.head else values
    (rows, columns), cells = structure.grid, structure.cells
    channels = structure.classes or structure.features
    if cells > 1:
        by_cell = graph.op("Reshape", values, [0, rows, columns, channels, cells, cells])
        values = graph.transpose(by_cell, 0, 3, 1, 4, 2, 5)
    shape = channels, cells * rows, cells * columns
    graph.op("Reshape", values if cells > 1 else _transposed(graph, values), [0, *shape])
    return graph.finish(structure.image_size, *shape)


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
        attention = graph.op("Softmax", _transposed(graph, logits), axis=-1)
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


def write_reduction(
    graph: Graph,
    block: Block,
    tokens: str,
    sizes: str | None,
    attended: Attention,
    count: int,
    moves: list[str] | None,
) -> tuple[str, str | None]:
    """`count` tokens come in. `sizes` is (batch, tokens, 1), and so is what `moves` gains."""
    reduction, prefix_tokens = block.reduction, block.prefix_tokens
    assert reduction
    if reduction.columns:
        firsts, places, leads = windows(count, reduction, prefix_tokens)
        directions = graph.op("Div", tokens, _norms(graph, tokens))
        products = graph.op("Mul", directions, graph.op("Gather", directions, firsts, axis=1))
        scores = graph.op("Sub", leads[:, None], graph.op("ReduceSum", products, [2]))
    else:
        attention = graph.op("ReduceMean", attended.of_class, axes=[1])
        attention = graph.op("Reshape", attention, [0, -1, 1])
        scores = _scores(graph, attention, attended.keys, sizes, count, prefix_tokens)
    keep = prefix_tokens + reduction.keep
    _, order = graph.op_with_outputs(2, "TopK", scores, [count], axis=1)
    kept = graph.slice(order, 1, 0, keep)
    if reduction.method == "prune":
        return _rows(graph, tokens, kept), sizes and _rows(graph, sizes, kept)
    dropped = graph.slice(order, 1, keep, count)
    chosen = None
    if reduction.columns:
        chosen = _transposed(graph, graph.op("Gather", places - prefix_tokens, dropped))
    tokens, sizes, chosen = _merge(graph, tokens, sizes, kept, dropped, keep, prefix_tokens, chosen)
    if moves is not None:
        new_places = np.arange(keep, dtype=np.int64)[:, None]
        stayed = graph.op("Add", graph.op("Mul", kept, [0]), new_places)
        joined = graph.op("Add", _transposed(graph, chosen), [prefix_tokens])
        # Sorting the order gives each token's place in it, with no scatter.
        _, ranks = graph.op_with_outputs(
            2, "TopK", graph.as_float(order), [count], axis=1, largest=0
        )
        moves.append(_rows(graph, graph.op("Concat", stayed, joined, axis=1), ranks))
    return tokens, sizes


def _scores(
    graph: Graph, attention: str, keys: str, sizes: str | None, count: int, prefix_tokens: int
) -> str:
    first = prefix_scores(count, prefix_tokens)[:, None]
    weighted = graph.op("Mul", attention, sizes) if sizes else attention
    strength = graph.op("Mul", graph.op("Sqrt", weighted), (first == 0).float())
    directions = graph.op("Div", keys, _norms(graph, keys))
    cosines = graph.op("MatMul", directions, _transposed(graph, directions))
    is_stronger = graph.op("Greater", _transposed(graph, strength), strength)
    masked = graph.op("Mul", cosines, graph.as_float(is_stronger))
    novelty = graph.op("Sub", 1 + MIN_NOVELTY, graph.op("ReduceMax", masked, axes=[2]))
    return graph.op("Add", graph.op("Mul", strength, novelty), first)


def _merge(
    graph: Graph,
    tokens: str,
    sizes: str | None,
    kept: str,
    dropped: str,
    keep: int,
    prefix: int,
    chosen: str | None,
) -> tuple[str, str, str]:
    """With the patch token that each dropped one joined: that which is `chosen`, or the likest."""
    targets, sources = _rows(graph, tokens, kept), _rows(graph, tokens, dropped)
    target_norms = _norms(graph, targets)
    if not chosen:
        products = graph.op("MatMul", targets, _transposed(graph, sources))
        similarity = graph.op("Div", products, target_norms)
        chosen = graph.op("ArgMax", graph.slice(similarity, 1, prefix, keep), axis=1)
    is_target = graph.op("Equal", chosen, np.arange(keep, dtype=np.int64)[:, None] - prefix)
    # Shares are relative to the target's own size, which spares a pass over the targets.
    shares = graph.as_float(is_target)
    target_sizes = sizes and _rows(graph, sizes, kept)
    if sizes and target_sizes:
        source_sizes = _transposed(graph, _rows(graph, sizes, dropped))
        shares = graph.op("Div", graph.op("Mul", shares, source_sizes), target_sizes)
    growth = graph.op("Add", graph.op("ReduceSum", shares, [2]), 1.0)
    merged = graph.op("Add", targets, graph.op("MatMul", shares, sources))
    lengths = graph.op("Add", target_norms, graph.op("MatMul", shares, _norms(graph, sources)))
    stretch = graph.op("Div", lengths, graph.op("Mul", growth, _norms(graph, merged)))
    new_sizes = graph.op("Mul", growth, target_sizes) if target_sizes else growth
    return graph.op("Mul", merged, stretch), new_sizes, chosen


def _rows(graph: Graph, values: str, indices: str) -> str:
    return graph.op("GatherND", values, indices, batch_dims=1)


def _norms(graph: Graph, values: str) -> str:
    """ReduceL2 says the same in one operator, but ONNX Runtime does not vectorise it."""
    squares = graph.op("ReduceSum", graph.op("Mul", values, values), [2])
    return graph.op("Add", graph.op("Sqrt", squares), TINY)


def _transposed(graph: Graph, values: str) -> str:
    return graph.transpose(values, 0, 2, 1)
