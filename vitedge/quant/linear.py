"""A linear layer that computes, in float, what its integer form will compute."""

from typing import Literal

from pydantic import BaseModel, ConfigDict
from torch import Tensor, nn
from torch.nn import functional

from vitedge.quant.scheme import Scheme

ActivationMode = Literal["static", "dynamic"]


class LayerQuantization(BaseModel):
    """`gain` says that the input's channels are rescaled before rounding, at run time."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    scheme: Scheme
    mode: ActivationMode
    gain: bool = False


class QuantLinear(nn.Linear):
    """It keeps the float weight and bias untouched, with the scales and corrections beside them."""

    weight_scale: Tensor
    bias_shift: Tensor
    input_scale: Tensor
    input_zero_point: Tensor
    input_gain: Tensor

    def __init__(self, source: nn.Linear, quantization: LayerQuantization) -> None:
        super().__init__(source.in_features, source.out_features, device="meta")
        self.weight, self.bias = source.weight, source.bias
        self.quantization = quantization
        like = source.weight.detach()
        self.register_buffer("weight_scale", like.new_ones(self.out_features))
        self.register_buffer("bias_shift", like.new_zeros(self.out_features))
        if quantization.mode == "static":
            self.register_buffer("input_scale", like.new_ones(()))
            self.register_buffer("input_zero_point", like.new_zeros(()))
        if quantization.gain:
            self.register_buffer("input_gain", like.new_ones(self.in_features))

    def forward(self, input: Tensor) -> Tensor:
        bias = self.bias + self.bias_shift
        return functional.linear(self.round_input(input), self.rounded_weight(), bias)

    def rounding_error(self, values: Tensor) -> Tensor:
        return self.forward(values) - functional.linear(values, self.weight, self.bias)

    def rounded_weight(self) -> Tensor:
        return self.quantization.scheme.round_weight(self.gained_weight(), self.weight_scale)

    def gained_input(self, values: Tensor) -> Tensor:
        return values * self.input_gain if self.quantization.gain else values

    def gained_weight(self) -> Tensor:
        return self.weight / self.input_gain if self.quantization.gain else self.weight

    def weight_codes(self) -> Tensor:
        return self.quantization.scheme.weight_codes(self.gained_weight(), self.weight_scale)

    def round_input(self, values: Tensor) -> Tensor:
        values, scheme = self.gained_input(values), self.quantization.scheme
        if self.quantization.mode == "static":
            return scheme.round_activation(values, self.input_scale, self.input_zero_point)
        # Each image has a range of its own, as it has at batch 1.
        within = tuple(range(1, values.ndim))
        low, high = values.detach().amin(within, True), values.detach().amax(within, True)
        return scheme.round_activation(values, *scheme.activation_grid(low, high))
