"""Integer weights with float activations, for a small file and little memory.

GPTQ (Frantar et al., 2023) and round-to-nearest are those of Intel's Neural Compressor. Given a
whole model, it would hold every image's activations. So it gets one layer at a time, with rows that
have the covariance of that layer's centred inputs, and the bias takes the mean error.
"""

import gc
import importlib.util
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from tempfile import gettempdir
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from vitedge.deploy.targets import Target
from vitedge.models.model import Model
from vitedge.models.network import Structure, ViTStructure, linear_from
from vitedge.models.quantization import (
    SMALLEST_SCALE,
    GroupedLinear,
    LayerQuantization,
    Scheme,
    weights_only_scheme,
)
from vitedge.passes.base import Context, Pass
from vitedge.passes.calibration import Covariance
from vitedge.passes.prune import input_covariances
from vitedge.passes.quantization import bias_shift
from vitedge.passes.quantization.vit import quantization_points
from vitedge.runtime.engines import ONNXRUNTIME
from vitedge.support.messages import InputError, log, track

# They are small, and the answers depend on them most.
IN_8_BITS = "embed", "head"
# The covariance already has its ridge, and the solver wants some of its own.
DAMPING = 1e-3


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
        structure = structure.as_vit()
        if not importlib.util.find_spec("neural_compressor"):
            raise InputError("it needs Neural Compressor. Run `pip install 'vitedge[small]'`.")
        return structure

    def check_target(self, target: Target) -> None:
        if not target.engine.is_reference:
            raise InputError(
                "The recipe has `quantize_weights`, whose files are for ONNX Runtime on a CPU, and "
                f"not {target.name}. Use --target {ONNXRUNTIME.name}, or `int8`."
            )

    def apply(self, model: Model, context: Context) -> list[Pass]:
        if warning := context.target.grouped_weights_warning():
            log.warning(warning)
        network, points = model.vit, quantization_points(model.vit)
        covariances: list[Covariance | None] = [None] * len(points)
        if self.method == "gptq":
            watched = [network.linear(point.consumers[0]) for point in points]
            covariances = [*input_covariances(model, watched, context, "inputs")]
        with _quick_collections():
            for point in track(points, "Rounding weights", "layers"):
                inputs = covariances.pop(0)
                for name in point.consumers:
                    network.set_submodule(name, self._rounded(name, network.linear(name), inputs))
        return [self]

    @torch.no_grad()
    def _rounded(self, name: str, source: nn.Linear, inputs: Covariance | None) -> GroupedLinear:
        scheme = weights_only_scheme("int8" if name in IN_8_BITS else self.weights, self.group)
        layer = GroupedLinear(source, LayerQuantization(scheme=scheme, mode="dynamic"))
        if inputs is None:
            layer.set_codes(*_codes(source.weight, scheme, None))
            return layer
        # The bias takes the mean error, so the weights need only answer for the spread.
        layer.set_codes(*_codes(source.weight, scheme, inputs.ridged().float()))
        layer.bias_shift = bias_shift(source.weight, layer.rounded_weight(), inputs.mean)
        return layer


@cache
def _neural_compressor() -> Any:
    """As it loads, it warns of accelerators that it does not find."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        import_module("transformers")  # its GPTQ fails if that is first imported later
        # It would otherwise make an empty nc_workspace/ in the working directory.
        import_module("neural_compressor.common").set_workspace(gettempdir())
        return import_module("neural_compressor.torch.quantization")
    finally:
        logging.disable(before)
        logging.getLogger("neural_compressor").setLevel(logging.ERROR)


@contextmanager
def _quick_collections() -> Iterator[None]:
    """It collects garbage after each layer, and walking all of torch takes longer than GPTQ."""
    was_frozen = gc.get_freeze_count()
    _neural_compressor()  # first, so that its own objects are frozen too
    gc.freeze()
    try:
        yield
    finally:
        if not was_frozen:
            gc.unfreeze()


def _codes(weight: Tensor, scheme: Scheme, covariance: Tensor | None) -> tuple[Tensor, ...]:
    """With their scales and zero points: by GPTQ, or with no `covariance` to the nearest."""
    library = _neural_compressor()
    # It keeps scales in half precision. Where a group's step is its unit, the scale is exactly 1.
    # GPTQ moves error between groups, so a row has one unit, which keeps tiny scales above zero.
    units = _steps(weight, scheme) if covariance is None else weight.abs().amax(1, keepdim=True)
    units = units.clamp(min=SMALLEST_SCALE)
    spread = scheme.group if covariance is None else weight.shape[1]
    in_units = weight / units.repeat_interleave(spread, dim=1)[:, : weight.shape[1]]
    block = _Wrapper(linear_from(in_units, None))
    model = _Wrapper(nn.Sequential(block))
    grid = {"bits": scheme.bits, "group_size": scheme.group, "use_sym": False}
    if covariance is None:
        model = library.prepare(model, library.RTNConfig(**grid))
    else:
        order = {"block_size": scheme.group, "hybrid_order": weight.shape[1] % scheme.group == 0}
        # Without a folder as its `model_path`, it would look for the model on the hub.
        config = library.GPTQConfig(**grid, **order, percdamp=DAMPING, model_path=gettempdir())
        model = library.prepare(model, config)
        model(torch.linalg.cholesky(covariance).T[None])
    found = library.convert(model).inner[0].inner.unpack()
    return found.get("int_weight"), found.get("scales").float() * units, found.get("zp")


def _steps(weight: Tensor, scheme: Scheme) -> Tensor:
    """Between the levels of each group, whose grid spans its weights and zero."""
    groups = functional.pad(weight, (0, -weight.shape[1] % scheme.group))
    low, high = groups.unflatten(1, (-1, scheme.group)).aminmax(dim=2)
    span: Tensor = high.clamp(min=0) - low.clamp(max=0)
    return span.div(2**scheme.bits - 1)


class _Wrapper(nn.Module):
    """Neural Compressor takes only a list of blocks, with layers in those."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, rows: Tensor) -> Any:
        return self.inner(rows)
