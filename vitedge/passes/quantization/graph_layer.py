"""A convolution or matrix product of a traced graph, and the PyTorch module that it came from."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from torch import Tensor, nn

from vitedge.models.onnx_cleanup import attributes
from vitedge.quant.scheme import Scheme

# A scale and a zero point.
Grid = tuple[Tensor, Tensor]


class GraphLayer:
    """`weight` has its output channels first, and any batch normalisation folded in.

    `grids` gains the grids of its input and, if that is rounded, of `output`.
    """

    def __init__(
        self,
        node: onnx.NodeProto,
        constants: Mapping[str, onnx.TensorProto],
        scheme: Scheme,
        grids: Mapping[str, Grid],
        output: str,
    ) -> None:
        self.node, self._scheme, self._grids, self._output = node, scheme, grids, output
        arrays = (numpy_helper.to_array(constants[name]) for name in node.input[1:])
        weight, *bias = (torch.from_numpy(np.array(array)) for array in arrays)
        self.outputs_first = node.op_type == "Conv" or bool(attributes(node).get("transB"))
        self.weight = weight if self.outputs_first else weight.T
        self.bias = bias[0] if bias else None
        self.bias_shift = torch.zeros(len(self.weight))
        self.module: nn.Module | None = None

    def match(self, modules: dict[str, nn.Linear | nn.Conv2d]) -> str:
        """Take its own out of `modules`, and give that one's name, or else the node's.

        The tracer keeps no names, but folding only multiplies each row of weights by a gain.
        """
        ours = self.weight.flatten(1)
        for name, module in modules.items():
            if module.weight.shape != self.weight.shape:
                continue
            theirs = module.weight.flatten(1)
            gain = ((ours * theirs).sum(1) / theirs.square().sum(1)).nan_to_num(0, 0, 0)
            if (gain[:, None] * theirs - ours).norm() <= 1e-4 * ours.norm():
                self.module, self._gain = modules.pop(name), gain
                return name
        return str(self.node.output[0])

    def weight_scale(self) -> Tensor:
        scale = self._scheme.weight_scale(self.weight)
        if self.bias is None or self._scheme.symmetric:
            return scale
        # A nearly dead channel's scale is so small that its bias would overflow 32 bits.
        return torch.maximum(scale, self.bias.abs() / self._grids[self.node.input[0]][0] / 2**30)

    def rounded_weight(self) -> Tensor:
        return self._scheme.round_weight(self.weight, self.weight_scale())

    def rounding_error(self, values: Tensor) -> Tensor:
        """At the module's output, and so ahead of the batch normalisation."""
        bias = torch.zeros_like(self.bias_shift) if self.bias is None else self.bias
        given = self._scheme.round_activation(values, *self._grids[self.node.input[0]])
        rounded = self._run(given, self.rounded_weight(), bias + self.bias_shift)
        is_conv = self.node.op_type == "Conv"
        if is_conv and not self._scheme.symmetric:
            rounded = self._scheme.round_activation(rounded, *self._grids[self._output])
        gain = self._gain[:, None, None] if is_conv else self._gain
        return ((rounded - self._run(values, self.weight, bias)) / gain).nan_to_num(0, 0, 0)

    def _run(self, values: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """The module's own strides and padding, without its hooks."""
        twin: Any = copy.copy(self.module)
        twin._parameters = {"weight": weight, "bias": bias}
        output: Tensor = twin.forward(values)
        return output
