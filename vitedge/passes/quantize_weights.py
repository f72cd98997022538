"""Integer weights with float activations, for a small file and little memory."""

from typing import ClassVar, Literal, Self

import torch
from torch import nn

from vitedge.calibrate.statistics import Covariance
from vitedge.models.model import Model
from vitedge.models.structure import ViTStructure
from vitedge.models.vit import ViT
from vitedge.passes import neural_compressor, smoothing
from vitedge.passes.base import Context, ViTPass
from vitedge.passes.surgery import input_covariances
from vitedge.progress import track
from vitedge.quant.grouped import GroupedLinear
from vitedge.quant.linear import LayerQuantization
from vitedge.quant.scheme import weights_only_scheme

# They are small, and the answers depend on them most.
IN_8_BITS = "embed", "head"


class QuantizeWeights(ViTPass):
    """`gptq` has each weight make up for the rounding of earlier ones. `rtn` needs no images."""

    name: ClassVar[str] = "quantize_weights"
    weights: Literal["int4", "int8"] = "int4"
    method: Literal["gptq", "rtn"] = "gptq"
    group: Literal[16, 32, 64, 128, 256] = 64

    def check_vit(self, structure: ViTStructure) -> ViTStructure:
        neural_compressor.require()
        return structure

    def change(self, model: Model, network: ViT, context: Context) -> Self:
        sites = smoothing.sites(network)
        covariances: list[Covariance | None] = [None] * len(sites)
        if self.method == "gptq":
            watched = [network.linear(site.readers[0]) for site in sites]
            covariances = [*input_covariances(model, watched, context, "inputs")]
        for site in track(sites, "Rounding weights"):
            covariance = covariances.pop(0)
            for name in site.readers:
                network.set_submodule(name, self._rounded(name, network.linear(name), covariance))
        return self

    @torch.no_grad()
    def _rounded(self, name: str, source: nn.Linear, inputs: Covariance | None) -> GroupedLinear:
        scheme = weights_only_scheme("int8" if name in IN_8_BITS else self.weights, self.group)
        layer = GroupedLinear(source, LayerQuantization(scheme=scheme, mode="dynamic"))
        if inputs is None:
            layer.set_weight(*neural_compressor.nearest(source, scheme))
            return layer
        # The bias takes the mean error, so the weights need only answer for the spread.
        layer.set_weight(*neural_compressor.gptq(source, scheme, inputs.ridged().float()))
        layer.bias_shift = (source.weight - layer.rounded_weight()) @ inputs.mean
        return layer
