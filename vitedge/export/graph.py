"""Writing an ONNX graph node by node. Values are passed around by name."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
import onnx
from onnx import helper, numpy_helper
from torch import Tensor

from vitedge.models.graphs.ends import batch_of, opset_of
from vitedge.quant.rules import OPSET
from vitedge.runtime.manifest import INPUT_NAME, OUTPUT_NAME
from vitedge.version import __version__

Operand = str | Tensor | np.ndarray | float | Sequence[int]
# In the doc string of a node that must not be computed in half precision.
FLOAT32_MARK = "float32"
ORT_DOMAIN = "com.microsoft"


class Graph:
    """`scope` starts the names of new nodes, so that a profile or an error shows the layer.

    If it `has_only_4_bits`, grouped weights of 8 are written as two halves, which older engines
    run.
    """

    def __init__(self, opset: int = OPSET, has_only_4_bits: bool = False) -> None:
        self.scope, self._opset, self.has_only_4_bits = "", opset, has_only_4_bits
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []
        self._uses = Counter[str]()
        self._mark: str | None = None

    @contextmanager
    def in_float32(self) -> Iterator[None]:
        self._mark = FLOAT32_MARK
        yield
        self._mark = None

    def op(self, kind: str, *operands: Operand, **attributes: Any) -> str:
        return self.op_with_outputs(1, kind, *operands, **attributes)[0]

    def op_with_outputs(
        self, count: int, kind: str, *operands: Operand, **attributes: Any
    ) -> list[str]:
        name = self._free_name(kind)
        inputs = [self.value(operand) for operand in operands]
        outputs = [f"{name}:{index}" for index in range(count)]
        self.nodes.append(helper.make_node(kind, inputs, outputs, name, self._mark, **attributes))
        return outputs

    def value(self, operand: Operand) -> str:
        """A name as it is; anything else as a new constant. Floats are float32, lists int64."""
        if isinstance(operand, str):
            return operand
        if isinstance(operand, Tensor):
            array = operand.detach().numpy()
        elif isinstance(operand, np.ndarray):
            array = operand
        else:
            array = np.array(operand, np.float32 if isinstance(operand, float) else np.int64)
        self.initializers.append(numpy_helper.from_array(array, self._free_name("constant")))
        return self.initializers[-1].name

    def slice(self, values: str, axis: int, start: int, end: int) -> str:
        return self.op("Slice", values, [start], [end], [axis])

    def transpose(self, values: str, *order: int) -> str:
        return self.op("Transpose", values, perm=order)

    def reduce(self, kind: str, values: str, axis: int) -> str:
        """Opset 13 made the axes an input of ReduceSum, and opset 18 of the others."""
        if self._opset >= (13 if kind == "ReduceSum" else 18):
            return self.op(kind, values, [axis])
        return self.op(kind, values, axes=[axis])

    @classmethod
    def extending(cls, model: onnx.ModelProto, scope: str) -> Self:
        """For nodes that are to be added to a finished `model`."""
        graph = cls(opset_of(model))
        graph.scope = scope
        return graph

    def append_to(self, model: onnx.ModelProto, output: str, width: int | None) -> None:
        """The last node's value becomes one more `output` of the `model`."""
        self.nodes[-1].output[0] = output
        model.graph.node.extend(self.nodes)
        model.graph.initializer.extend(self.initializers)
        real, shape = onnx.TensorProto.FLOAT, [batch_of(model), width]
        model.graph.output.append(helper.make_tensor_value_info(output, real, shape))

    def finish(self, image_size: tuple[int, int], classes: int) -> onnx.ModelProto:
        """The model whose logits are the last node's output."""
        self.nodes[-1].output[0] = OUTPUT_NAME
        real = onnx.TensorProto.FLOAT
        graph = helper.make_graph(
            self.nodes,
            "vitedge",
            [helper.make_tensor_value_info(INPUT_NAME, real, ["batch", 3, *image_size])],
            [helper.make_tensor_value_info(OUTPUT_NAME, real, ["batch", classes])],
        )
        model = helper.make_model_gen_version(
            graph,
            opset_imports=[helper.make_opsetid("", OPSET)],
            producer_name="vitedge",
            producer_version=__version__,
        )
        if any(node.domain == ORT_DOMAIN for node in self.nodes):
            model.opset_import.append(helper.make_opsetid(ORT_DOMAIN, 1))
        # Moved one by one and last, so that the weights are never held three times over.
        while self.initializers:
            model.graph.initializer.append(self.initializers.pop())
        return model

    def _free_name(self, kind: str) -> str:
        name = f"{self.scope}/{kind}"
        self._uses[name] += 1
        return f"{name}_{self._uses[name]}"
