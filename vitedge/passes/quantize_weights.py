"""Integer weights with float activations, for a small file and little memory."""

from typing import ClassVar, Literal

import torch
from torch import nn

from vitedge.calibrate.statistics import Covariance
from vitedge.models.model import Model
from vitedge.models.structure import Structure, ViTStructure
from vitedge.passes.base import Context, Pass, PassTarget, require_vit
from vitedge.passes.pruning.obs import input_covariances
from vitedge.passes.quantization import gptq
from vitedge.passes.quantization.bias_correction import bias_shift
from vitedge.passes.quantization.smoothquant import quantization_points
from vitedge.quant.grouped import GroupedLinear
from vitedge.quant.linear import LayerQuantization
from vitedge.quant.scheme import weights_only_scheme
from vitedge.runtime.deployable import CPU_ENGINE
from vitedge.support.errors import InputError
from vitedge.support.progress import log, track

# They are small, and the answers depend on them most.
IN_8_BITS = "embed", "head"


class QuantizeWeights(Pass):
    """`gptq` has each weight make up for the rounding of earlier ones. `rtn` needs no images."""

    name: ClassVar[str] = "quantize_weights"
    only_rounds: ClassVar[bool] = True
    followed_by: ClassVar[tuple[str, ...]] = ("fit_head",)
    spoil: ClassVar[str] = "undo its rounding"
    weights: Literal["int4", "int8"] = "int4"
    method: Literal["gptq", "rtn"] = "gptq"
    group: Literal[16, 32, 64, 128, 256] = 64

    def check(self, structure: Structure) -> ViTStructure:
        structure = require_vit(structure)
        gptq.require()
        return structure

    def check_target(self, target: PassTarget) -> None:
        if target.engine != CPU_ENGINE:
            raise InputError(
                "The recipe has `quantize_weights`, whose files are for ONNX Runtime on a CPU, and "
                f"not {target.name}. Use --target {CPU_ENGINE}, or `int8`."
            )

    def apply(self, model: Model, context: Context) -> list[Pass]:
        if warning := context.target.grouped_weights_warning():
            log.warning(warning)
        network, points = model.vit, quantization_points(model.vit)
        covariances: list[Covariance | None] = [None] * len(points)
        if self.method == "gptq":
            watched = [network.linear(point.consumers[0]) for point in points]
            covariances = [*input_covariances(model, watched, context, "inputs")]
        for point in track(points, "Rounding weights"):
            covariance = covariances.pop(0)
            for name in point.consumers:
                network.set_submodule(name, self._rounded(name, network.linear(name), covariance))
        return [self]

    @torch.no_grad()
    def _rounded(self, name: str, source: nn.Linear, inputs: Covariance | None) -> GroupedLinear:
        scheme = weights_only_scheme("int8" if name in IN_8_BITS else self.weights, self.group)
        layer = GroupedLinear(source, LayerQuantization(scheme=scheme, mode="dynamic"))
        if inputs is None:
            layer.set_weight(*gptq.nearest(source, scheme))
            return layer
        # The bias takes the mean error, so the weights need only answer for the spread.
        layer.set_weight(*gptq.gptq(source, scheme, inputs.ridged().float()))
        layer.bias_shift = bias_shift(source.weight, layer.rounded_weight(), inputs.mean)
        return layer
