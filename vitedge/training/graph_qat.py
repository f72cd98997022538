"""Quantization-aware training of a traced network, on the very graph that is exported."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from vitedge.data.folders import ImageFile
from vitedge.models.graphs.quantized import QuantizedGraph
from vitedge.models.model import Model
from vitedge.models.wrapped import LEVELS
from vitedge.quant.scheme import per_channel
from vitedge.support.errors import InputError
from vitedge.training.distillation import RATE, Distillation, DistillConfig
from vitedge.training.lsq import StepSizes, graph_scales
from vitedge.training.optimiser import groups_by_depth
from vitedge.training.teacher import Teacher

# Folded norms and equalisation leave rows of any size. Each learns as if its largest weight were
# this, as a ViT's roughly are, so that one rate suits both.
ORDINARY_REACH = 0.2


class WeightChanges(nn.Module):
    """What is added to each layer's weight and bias."""

    def __init__(self, graph: QuantizedGraph) -> None:
        super().__init__()
        self._starts = [(layer, layer.weight, layer.bias) for layer in graph.layers]
        self.weights = nn.ParameterList(torch.zeros_like(each.weight) for each in graph.layers)
        self.biases = nn.ParameterList(torch.zeros_like(each.bias) for each in graph.layers)

    def install(self) -> None:
        for at, (layer, weight, bias) in enumerate(self._starts):
            weight, bias = (each.to(self.weights[at].device) for each in (weight, bias))
            unit = per_channel(weight.flatten(1).abs().amax(1), weight) / ORDINARY_REACH
            layer.weight, layer.bias = weight + unit * self.weights[at], bias + self.biases[at]


class GraphQat(Distillation):
    """The float module is left as it was. Only the graph's layers and scales learn."""

    def __init__(
        self, model: Model, teacher: Teacher, settings: DistillConfig, images: Sequence[ImageFile]
    ) -> None:
        super().__init__(model, teacher, settings, images)
        assert model.network.is_traced
        self.student, self._set_quantized = model.network.simulation, model.network.set_quantized
        if unknown := ", ".join(self.student.graph.opaque):
            raise InputError(
                f"`qat` cannot train {model.card.source.name}, as no gradient passes its operator "
                f"{unknown}. Use `distill` before `quantize`."
            )
        self.step_sizes = StepSizes(graph_scales(self.student))
        self.changes = WeightChanges(self.student)
        self._has_same_features = False

    def _weight_groups(self) -> list[dict[str, Any]]:
        count, found = len(self.student.layers), []
        for at, each in enumerate(self.student.layers):
            depth = (count - 1 - at) * LEVELS // count
            bias = self.changes.biases[at].requires_grad_(bool(each.layer.bias_name))
            found += [(self.changes.weights[at], depth, True), (bias, depth, False)]
        return groups_by_depth(found, self.settings, RATE)

    def _install(self) -> None:
        super()._install()
        self.changes.install()

    def _logits(self, pixels: Tensor) -> Tensor:
        return self.student.forward(pixels)

    def _run_student(self, pixels: Tensor, wanted: dict[str, Tensor]) -> tuple[Tensor, ...]:
        return (logits := self._logits(pixels)), logits, pixels.new_zeros(len(pixels))

    def finish(self) -> None:
        super().finish()
        self._set_quantized(self.student)
