"""Post-training quantization to INT8, 4-bit weights or FP8."""

from typing import ClassVar, Literal, Self

from pydantic import model_validator

from vitedge.deploy.targets import Target
from vitedge.models.model import Model
from vitedge.models.network import Structure
from vitedge.models.quantization import ActivationMode
from vitedge.models.vit import ViT
from vitedge.models.wrapped import Wrapped
from vitedge.passes.base import Context, Pass
from vitedge.passes.quantization import Quantizer
from vitedge.passes.quantization.traced import GraphQuantizer
from vitedge.passes.quantization.vit import ViTQuantizer
from vitedge.support.messages import InputError, log, suggestion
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
        return structure.once_quantized(self.mode != "dynamic" and self.weights != "fp8")

    def check_target(self, target: Target) -> None:
        if self.mode == "dynamic" and target.engine.activation_mode != "dynamic":
            raise InputError(
                f"`quantize` has dynamic ranges, which {target.name} cannot run. Give `mode: auto`."
            )
        target.require(self.activations)

    def apply(self, model: Model, context: Context) -> list[Pass]:
        used, quantizer = self, self._quantizer(model, context)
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

    def _quantizer(self, model: Model, context: Context) -> Quantizer:
        scheme = context.target.scheme_for(self.weights)
        match network := model.network:
            case ViT():
                mode = context.target.engine.activation_mode if self.mode == "auto" else self.mode
                return ViTQuantizer(model, context, scheme, mode)
            case Wrapped():
                return GraphQuantizer(model, network, context, scheme, self.prefer == "size")

    @property
    def _own_limits(self) -> dict[str, float]:
        return self.float_above if isinstance(self.float_above, dict) else {}

    def _limit(self) -> float:
        return FLOAT_ABOVE if isinstance(self.float_above, dict) else self.float_above
