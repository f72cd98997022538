"""Token reduction as plain ONNX operators with static shapes: no scatter, no loop.

It mirrors `models/token_reduction.py`, arranged for the fewest passes over the wide tensors.
"""

import numpy as np
from onnx import TensorProto

from vitedge.export.attention import Attention
from vitedge.export.graph import Graph
from vitedge.models.token_reduction import MIN_NOVELTY, TINY, prefix_scores
from vitedge.models.vit import Block


def write_reduction(
    graph: Graph,
    block: Block,
    tokens: str,
    sizes: str | None,
    attended: Attention,
    count: int,
) -> tuple[str, str | None]:
    """`count` tokens come in. `sizes` is (batch, tokens, 1)."""
    reduction, prefix_tokens = block.reduction, block.prefix_tokens
    assert reduction
    attention = graph.op("Reshape", graph.op("ReduceMean", attended.of_class, axes=[1]), [0, -1, 1])
    scores = _scores(graph, attention, attended.keys, sizes, count, prefix_tokens)
    keep = prefix_tokens + reduction.keep
    _, order = graph.op_with_outputs(2, "TopK", scores, [count], axis=1)
    kept = graph.slice(order, 1, 0, keep)
    if reduction.method == "prune":
        return _rows(graph, tokens, kept), sizes and _rows(graph, sizes, kept)
    dropped = graph.slice(order, 1, keep, count)
    return _merge(graph, tokens, sizes, kept, dropped, keep, prefix_tokens)


def _scores(
    graph: Graph, attention: str, keys: str, sizes: str | None, count: int, prefix_tokens: int
) -> str:
    first = prefix_scores(count, prefix_tokens)[:, None]
    weighted = graph.op("Mul", attention, sizes) if sizes else attention
    strength = graph.op("Mul", graph.op("Sqrt", weighted), (first == 0).float())
    directions = graph.op("Div", keys, _norms(graph, keys))
    cosines = graph.op("MatMul", directions, _transposed(graph, directions))
    is_stronger = graph.op("Greater", _transposed(graph, strength), strength)
    masked = graph.op("Mul", cosines, graph.op("Cast", is_stronger, to=TensorProto.FLOAT))
    novelty = graph.op("Sub", 1 + MIN_NOVELTY, graph.op("ReduceMax", masked, axes=[2]))
    return graph.op("Add", graph.op("Mul", strength, novelty), first)


def _merge(
    graph: Graph, tokens: str, sizes: str | None, kept: str, dropped: str, keep: int, prefix: int
) -> tuple[str, str]:
    targets, sources = _rows(graph, tokens, kept), _rows(graph, tokens, dropped)
    target_norms = _norms(graph, targets)
    products = graph.op("MatMul", targets, _transposed(graph, sources))
    similarity = graph.op("Div", products, target_norms)
    chosen = graph.op("ArgMax", graph.slice(similarity, 1, prefix, keep), axis=1)
    is_target = graph.op("Equal", chosen, np.arange(keep, dtype=np.int64)[:, None] - prefix)
    # Shares are relative to the target's own size, which spares a pass over the targets.
    shares = graph.op("Cast", is_target, to=TensorProto.FLOAT)
    target_sizes = sizes and _rows(graph, sizes, kept)
    if sizes and target_sizes:
        source_sizes = _transposed(graph, _rows(graph, sizes, dropped))
        shares = graph.op("Div", graph.op("Mul", shares, source_sizes), target_sizes)
    growth = graph.op("Add", graph.op("ReduceSum", shares, [2]), 1.0)
    merged = graph.op("Add", targets, graph.op("MatMul", shares, sources))
    lengths = graph.op("Add", target_norms, graph.op("MatMul", shares, _norms(graph, sources)))
    stretch = graph.op("Div", lengths, graph.op("Mul", growth, _norms(graph, merged)))
    new_sizes = graph.op("Mul", growth, target_sizes) if target_sizes else growth
    return graph.op("Mul", merged, stretch), new_sizes


def _rows(graph: Graph, values: str, indices: str) -> str:
    return graph.op("GatherND", values, indices, batch_dims=1)


def _norms(graph: Graph, values: str) -> str:
    """ReduceL2 says the same in one operator, but ONNX Runtime does not vectorise it."""
    squares = graph.op("ReduceSum", graph.op("Mul", values, values), [2])
    return graph.op("Add", graph.op("Sqrt", squares), TINY)


def _transposed(graph: Graph, values: str) -> str:
    return graph.transpose(values, 0, 2, 1)
