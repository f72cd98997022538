"""GPTQ (Frantar et al., 2023) and round-to-nearest, by Intel's Neural Compressor.

Its whole-model GPTQ holds every image's activations, so ours gives its solver one layer's centred
covariance, and leaves the mean error to the bias. Each gives (weight, scales, zero points).
"""

import importlib.util
import logging
from importlib import import_module
from typing import Any

from torch import Tensor, nn

from vitedge.quant.scheme import Scheme
from vitedge.support.errors import InputError

Rounded = tuple[Tensor, Tensor, Tensor]
# The covariance already has its ridge, and the solver wants some of its own.
DAMPING = 1e-3


def require() -> None:
    if not importlib.util.find_spec("neural_compressor"):
        raise InputError("it needs Neural Compressor. Run `pip install 'vitedge[small]'`.")


def nearest(layer: nn.Linear, scheme: Scheme) -> Rounded:
    weight = layer.weight.detach()
    _, scales, zero_points = _module("utility").quant_tensor(
        weight.clone(), scheme.bits, scheme.group, "asym", return_int=True
    )
    return weight, scales, zero_points


def gptq(layer: nn.Linear, scheme: Scheme, covariance: Tensor) -> Rounded:
    solver = _module("gptq").GPTQ(layer, layer.weight)
    solver.H = covariance
    off = ("sym", "mse", "use_double_quant", "double_quant_sym")
    settings = {"dtype": "int", "bits": scheme.bits, "perchannel": True}
    solver.quantizer.configure(settings | dict.fromkeys(off, False))
    scales, _, zero_points, weight = solver.fasterquant(
        layer.weight.detach().clone(),
        blocksize=scheme.group,
        percdamp=DAMPING,
        groupsize=scheme.group,
        hybrid_order=layer.in_features % scheme.group == 0,
    )
    return weight, scales, zero_points


def _module(name: str) -> Any:
    module = import_module(f"neural_compressor.torch.algorithms.weight_only.{name}")
    logging.getLogger("neural_compressor").setLevel(logging.ERROR)
    return module
