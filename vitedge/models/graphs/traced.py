"""An ONNX graph that runs in PyTorch, so that each of its values can be seen and changed."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Self

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from torch import Tensor

from vitedge.models.graphs.cleanup import attributes, with_needed_nodes
from vitedge.models.graphs.operators import OPERATORS
from vitedge.quant.rules import OPSET
from vitedge.runtime.manifest import INPUT_NAME, OUTPUT_NAME

# Given a value's name and the value. What it returns, if anything, takes the value's place.
OnValue = Callable[[str, Tensor], Tensor | None]
CLAMPS = ("Relu", "Clip")


class TracedGraph:
    """Nodes that only work with shapes and constants are left to ONNX's reference evaluator.

    So is any operator that `OPERATORS` lacks. No gradient passes those, and `opaque` names them.
    """

    def __init__(
        self, nodes: Iterable[onnx.NodeProto], constants: dict[str, Tensor], ends: onnx.ModelProto
    ) -> None:
        """`ends` is a model with this graph's input and output."""
        self.nodes, self.constants, self.ends = list(nodes), constants, ends
        self.producers = {name: node for node in self.nodes for name in node.output}
        self.readers = defaultdict[str, list[onnx.NodeProto]](list)
        # The values that change with the image, and not only with the batch size.
        self.from_pixels = {INPUT_NAME}
        for node in self.nodes:
            for name in dict.fromkeys(node.input):
                self.readers[name].append(node)
            if node.op_type != "Shape" and self.from_pixels.intersection(node.input):
                self.from_pixels.update(node.output)
        kinds = {node.op_type for node in self.nodes if node.output[0] in self.from_pixels}
        self.opaque = sorted(kinds - OPERATORS.keys())
        self._from_shapes: dict[tuple[torch.Size, torch.device], dict[str, Tensor]] = {}

    @classmethod
    def of(cls, model: onnx.ModelProto) -> Self:
        graph, nodes = model.graph, []
        constants = {tensor.name: _as_tensor(tensor) for tensor in graph.initializer}
        for node in graph.node:
            if node.op_type == "Constant":
                constants[node.output[0]] = _as_tensor(attributes(node)["value"])
            elif node.op_type == "Identity" and node.input[0] in constants:
                constants[node.output[0]] = constants[node.input[0]]
            else:
                nodes.append(onnx.NodeProto.FromString(node.SerializeToString()))
        ends = helper.make_graph([], graph.name, graph.input, graph.output)
        return cls(nodes, constants, helper.make_model(ends, opset_imports=model.opset_import))

    def as_onnx(self) -> onnx.ModelProto:
        model = onnx.ModelProto()
        model.CopyFrom(self.ends)
        model.graph.initializer.extend(
            numpy_helper.from_array(values.detach().numpy(), name)
            for name, values in self.constants.items()
            if name in self.readers
        )
        return with_needed_nodes(model, self.nodes)

    def own_constant(self, node: onnx.NodeProto, place: int) -> str:
        """Give one of a node's constants a name that no other node reads, so that it can change."""
        shared, name = node.input[place], f"{node.output[0]}.{place}"
        self.readers[shared] = [each for each in self.readers[shared] if each is not node]
        self.constants[name], self.readers[name] = self.constants[shared], [node]
        node.input[place] = name
        return name

    def sole_reader(self, name: str) -> onnx.NodeProto | None:
        return self.readers[name][0] if len(self.readers[name]) == 1 else None

    def after_clamp(self, node: onnx.NodeProto) -> str:
        """Its output, or that of a ReLU that follows, which engines fold into a range."""
        reader = self.sole_reader(node.output[0])
        return str((reader if reader and reader.op_type in CLAMPS else node).output[0])

    def __call__(
        self,
        pixels: Tensor,
        on_value: OnValue = lambda *_: None,
        constants: Mapping[str, Tensor] | None = None,
    ) -> Tensor:
        """The logits. `constants` take the place of the graph's own."""
        from_shapes = self._from_shapes.setdefault((pixels.shape, pixels.device), {})
        values = {name: each.to(pixels.device) for name, each in self.constants.items()}
        values |= {**from_shapes, **(constants or {})}

        def put(name: str, value: Tensor) -> None:
            changed = on_value(name, value)
            values[name] = value if changed is None else changed

        # Convolutions are far faster with the channels last.
        put(INPUT_NAME, pixels.contiguous(memory_format=torch.channels_last))
        for node in self.nodes:
            inputs = [values[name] if name else None for name in node.input]
            if node.output[0] in self.from_pixels:
                for name, value in zip(node.output, run_node(node, inputs), strict=True):
                    put(name, value)
            elif node.output[0] not in values:
                found = dict(zip(node.output, _by_reference(node, inputs), strict=True))
                from_shapes |= {name: each.to(pixels.device) for name, each in found.items()}
                values |= {name: from_shapes[name] for name in found}
            for name in node.input:
                if self.readers[name][-1] is node:
                    values.pop(name, None)
        return values[OUTPUT_NAME]


def run_node(node: onnx.NodeProto, inputs: Sequence[Tensor | None]) -> Sequence[Tensor]:
    if node.op_type not in OPERATORS:
        device = next(each.device for each in inputs if each is not None)
        return [each.to(device) for each in _by_reference(node, inputs)]
    found = OPERATORS[node.op_type](*inputs, **attributes(node))
    return [found] if isinstance(found, Tensor) else found


def _by_reference(node: onnx.NodeProto, inputs: Sequence[Tensor | None]) -> list[Tensor]:
    named = zip(node.input, inputs, strict=True)
    given = {name: each.detach().cpu() for name, each in named if each is not None}
    # NumPy has no bfloat16, and the graph itself is in float32.
    arrays = {
        name: (x.float() if x.is_floating_point() else x).numpy() for name, x in given.items()
    }
    outputs = ReferenceEvaluator(node, opsets={"": OPSET}).run(None, arrays)
    return [torch.from_numpy(np.array(output)) for output in outputs]


def _as_tensor(tensor: onnx.TensorProto) -> Tensor:
    return torch.from_numpy(np.array(numpy_helper.to_array(tensor)))
