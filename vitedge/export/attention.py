"""A block's attention, in the pattern that each kind of engine fuses."""

from dataclasses import dataclass

from vitedge.export.graph import Graph
from vitedge.export.linear import write_linear, write_linears
from vitedge.models.vit import Block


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
    if wanted or not block.reduction:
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
    if wanted or not block.reduction:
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
    if wanted:
        query = write_linear(graph, block.query, graph.slice(normed, axis, 0, wanted))
        parts = [query, *write_linears(graph, [block.key, block.value], normed)]
    else:
        parts = write_linears(graph, [block.query, block.key, block.value], normed)
    return [graph.op("Reshape", part, [0, 0, block.heads, block.head_width]) for part in parts]


def _softmax(graph: Graph, logits: str, sizes: str | None) -> str:
    if sizes:
        logits = graph.op("Add", logits, graph.op("Reshape", graph.op("Log", sizes), [0, 1, 1, -1]))
    return graph.op("Softmax", logits, axis=-1)


def _mix(graph: Graph, attention: str, values: str) -> str:
    mixed = graph.transpose(graph.op("MatMul", attention, values), 0, 2, 1, 3)
    return graph.op("Reshape", mixed, [0, 0, -1])
