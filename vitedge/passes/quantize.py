"""Post-training quantization to INT8, 4-bit weights or FP8."""

from typing import ClassVar, Literal, Self

from pydantic import model_validator

from vitedge.models.model import Model
from vitedge.models.structure import Structure
from vitedge.passes.base import Context, Pass, PassTarget
from vitedge.passes.quantization.quantizer import Quantizer
from vitedge.passes.quantization.traced.quantizer import GraphQuantizer
from vitedge.passes.quantization.vit import ViTQuantizer
from vitedge.quant.linear import ActivationMode
from vitedge.quant.scheme import CPU_SCHEME
from vitedge.support.errors import InputError, suggestion
from vitedge.support.progress import log
from vitedge.training.settings import NonNegative

FLOAT_ABOVE = 0.01


class Quantize(Pass):
    """`static` ranges are fixed by calibration; `dynamic` ones are found for each batch; `auto`
    takes whichever serves this model best on the target.

    `float_layers` stay in float. Without that list, a layer stays if quantizing it alone would
    move the answers by a KL divergence above `float_above`: one figure, or one for each layer.
    Layers that integers would not speed up stay in float too, unless it is to `prefer` size.
    """

    name: ClassVar[str] = "quantize"
    only_rounds: ClassVar[bool] = True
    followed_by: ClassVar[tuple[str, ...]] = ("qat", "fit_head")
    spoil: ClassVar[str] = "leave its ranges out of date"
    weights: Literal["int8", "int4", "fp8"] = "int8"
    activations: Literal["int8", "fp8"] = "int8"
    mode: ActivationMode | Literal["auto"] = "static"
    smoothing: bool = True
    bias_correction: bool = True
    float_above: NonNegative | dict[str, NonNegative] = FLOAT_ABOVE
    float_layers: list[str] | None = None
    prefer: Literal["speed", "size"] | None = None

    @model_validator(mode="after")
    def _one_precision(self) -> Self:
        if (self.weights == "fp8") != (self.activations == "fp8"):
            raise ValueError(
                "`weights` and `activations` differ. Give both as integers, or both fp8"
            )
        return self

    def check(self, structure: Structure) -> Structure:
        known = structure.layer_names
        for name in [*(self.float_layers or []), *self._own_limits]:
            if name not in known:
                raise InputError(
                    f"the model has no layer '{name}'.{suggestion(name, known)} "
                    f"Layers have names such as {', '.join(known[:7])}."
                )
        if not structure.is_traced:
            return structure
        if self.mode == "dynamic" or self.weights == "fp8":
            raise InputError(
                f"{structure.architecture} is not a plain Vision Transformer, so it takes "
                "neither `mode: dynamic` nor FP8. Use the recipe `int8`."
            )
        # The target has yet to choose the scheme; later passes need only know of one.
        return structure.model_copy(update={"scheme": CPU_SCHEME})

    def check_target(self, target: PassTarget) -> None:
        if self.mode == "dynamic" and target.best_mode != "dynamic":
            raise InputError(
                f"`quantize` has dynamic ranges, which {target.name} cannot run. Give `mode: auto`."
            )
        target.require(self.activations)

    def apply(self, model: Model, context: Context) -> list[Pass]:
        network, scheme = model.network, context.target.scheme_for(self.weights)
        quantizer: Quantizer
        if network.is_traced:
            quantizer = GraphQuantizer(model, network, context, scheme, self.prefer == "size")
        else:
            mode = context.target.best_mode if self.mode == "auto" else self.mode
            quantizer = ViTQuantizer(model, context, scheme, mode)
        used = self
        if self.smoothing and not quantizer.smooth():
            used = self.without("smoothing", False, "it applies only to integers")
        if quantizer.mode == "static":
            quantizer.set_ranges()
        quantizer.round_weights()
        if self.bias_correction:
            quantizer.correct_biases()
        float_layers = self.float_layers
        if float_layers is None:
            float_layers = quantizer.too_sensitive(self._limit(), self._own_limits)
            if float_layers:
                log.info("Too sensitive to quantize, so kept in float: %s", ", ".join(float_layers))
            slower = [] if self.prefer == "size" else quantizer.slower_in_integers()
            float_layers = list(dict.fromkeys([*float_layers, *slower]))
        quantizer.install(float_layers)
        chosen = {"mode": quantizer.mode, "float_layers": float_layers}
        return [used.model_copy(update=chosen | {"float_above": self._limit()})]

    @property
    def _own_limits(self) -> dict[str, float]:
        return self.float_above if isinstance(self.float_above, dict) else {}

    def _limit(self) -> float:
        return FLOAT_ABOVE if isinstance(self.float_above, dict) else self.float_above
