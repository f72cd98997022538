"""Post-training quantization to INT8, 4-bit weights or FP8."""

from typing import ClassVar, Literal, Self

from pydantic import model_validator

from vitedge.errors import InputError, suggestion
from vitedge.models.model import Model
from vitedge.models.structure import ViTStructure
from vitedge.models.vit import ViT
from vitedge.passes.base import Context, Pass, Structure
from vitedge.passes.quantize_graph import quantize_graph
from vitedge.passes.quantize_vit import ViTQuantizer
from vitedge.progress import log
from vitedge.quant.linear import ActivationMode
from vitedge.quant.scheme import CPU_SCHEME
from vitedge.training.settings import NonNegative

FLOAT_ABOVE = 0.01


class Quantize(Pass):
    """`static` ranges are fixed by calibration; `dynamic` ones are found for each batch; `auto`
    takes whichever serves this model best on the target.

    `float_layers` stay in float. Without that list, a layer stays if quantizing it alone would
    move the answers by a KL divergence above `float_above`: one figure, or one for each layer.
    """

    name: ClassVar[str] = "quantize"
    weights: Literal["int8", "int4", "fp8"] = "int8"
    activations: Literal["int8", "fp8"] = "int8"
    mode: ActivationMode | Literal["auto"] = "static"
    smoothing: bool = True
    bias_correction: bool = True
    float_above: NonNegative | dict[str, NonNegative] = FLOAT_ABOVE
    float_layers: list[str] | None = None

    @model_validator(mode="after")
    def _one_precision(self) -> Self:
        if (self.weights == "fp8") != (self.activations == "fp8"):
            raise ValueError(
                "`weights` and `activations` differ. Give both as integers, or both fp8"
            )
        return self

    def check(self, structure: Structure) -> Structure:
        if not isinstance(structure, ViTStructure):
            if self.mode == "dynamic" or self.float_layers or self.weights != "int8":
                raise InputError(
                    f"{structure.architecture} is not a plain Vision Transformer, so it takes "
                    "no `mode: dynamic`, `float_layers`, INT4 or FP8. Use the recipe `int8`."
                )
            # The target has yet to choose the scheme; later passes need only know of one.
            return structure.model_copy(update={"scheme": CPU_SCHEME})
        known = structure.linear_names()
        for name in [*(self.float_layers or []), *self._own_limits]:
            if name not in known:
                raise InputError(
                    f"the model has no layer '{name}'.{suggestion(name, known)} "
                    f"Layers have names such as {', '.join(known[:7])}."
                )
        return structure

    def apply(self, model: Model, context: Context) -> list[Pass]:
        scheme, preprocessing = context.scheme_for(self.weights), model.card.preprocessing
        if not isinstance(model.network, ViT):
            quantize_graph(model.network, preprocessing, context, scheme, self.bias_correction)
            return [self.model_copy(update={"mode": "static"})]
        mode = context.best_mode if self.mode == "auto" else self.mode
        quantizer = ViTQuantizer(model.network, preprocessing, context, scheme)
        if self.smoothing and scheme.precision == "int8":
            quantizer.smooth()
        quantizer.round_weights(mode)
        if self.weights == "int4":
            quantizer.clip_weights()
        if mode == "static":
            quantizer.set_ranges()
        if self.bias_correction:
            quantizer.correct_biases()
        float_layers = self.float_layers
        if float_layers is None:
            harm = quantizer.sensitivities()
            float_layers = [name for name in harm if harm[name] > self._limit(name)]
            if float_layers:
                log.info("Too sensitive to quantize, so kept in float: %s", ", ".join(float_layers))
        quantizer.install(float_layers)
        resolved = {"mode": mode, "float_layers": float_layers, "float_above": self._limit("")}
        return [self.model_copy(update=resolved)]

    @property
    def _own_limits(self) -> dict[str, float]:
        return self.float_above if isinstance(self.float_above, dict) else {}

    def _limit(self, name: str) -> float:
        usual = FLOAT_ABOVE if isinstance(self.float_above, dict) else self.float_above
        return self._own_limits.get(name, usual)
