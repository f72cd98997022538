"""The element type of each value in a graph."""

import math

import onnx
from onnx import helper

# Shapes, axes and the like are smaller than this, and inference needs their values.
LARGEST_KEPT = 64


def element_types(model: onnx.ModelProto) -> dict[str, int]:
    """It raises `InferenceError`, naming the node, where types or shapes do not fit together."""
    graph = model.graph
    weights = [tensor for tensor in graph.initializer if math.prod(tensor.dims) > LARGEST_KEPT]
    small = [tensor for tensor in graph.initializer if math.prod(tensor.dims) <= LARGEST_KEPT]
    # As inputs, the weights are not copied.
    given = [helper.make_tensor_value_info(w.name, w.data_type, w.dims) for w in weights]
    outline = helper.make_graph(graph.node, graph.name, [*graph.input, *given], graph.output, small)
    small_model = helper.make_model(outline, opset_imports=model.opset_import)
    found = onnx.shape_inference.infer_shapes(small_model, check_type=True, strict_mode=True).graph
    values = [*found.input, *found.value_info, *found.output]
    types = {value.name: value.type.tensor_type.elem_type for value in values}
    return types | {tensor.name: tensor.data_type for tensor in small}
