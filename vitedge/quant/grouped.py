"""A linear layer with integer weights and float inputs. Each group of inputs has its own grid."""

from torch import Tensor, nn, uint8
from torch.nn import functional

from vitedge.quant.linear import LayerQuantization


class GroupedLinear(nn.Linear):
    """It keeps the float weight and bias untouched. The codes are not just their rounding."""

    codes: Tensor
    scales: Tensor
    zero_points: Tensor
    bias_shift: Tensor

    def __init__(self, source: nn.Linear, quantization: LayerQuantization) -> None:
        super().__init__(source.in_features, source.out_features, device="meta")
        self.weight, self.bias = source.weight, source.bias
        self.quantization, self.group = quantization, quantization.scheme.group
        like, groups = source.weight.detach(), -(-self.in_features // self.group)
        self.register_buffer("codes", like.new_zeros(like.shape, dtype=uint8))
        self.register_buffer("scales", like.new_ones(self.out_features, groups))
        self.register_buffer("zero_points", like.new_zeros(self.out_features, groups, dtype=uint8))
        self.register_buffer("bias_shift", like.new_zeros(self.out_features))

    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(input, self.rounded_weight(), self.bias + self.bias_shift)

    def rounded_weight(self) -> Tensor:
        return (self.codes - self._spread(self.zero_points.float())) * self._spread(self.scales)

    def set_weight(self, weight: Tensor, scales: Tensor, zero_points: Tensor) -> None:
        self.scales, self.zero_points = scales.contiguous(), zero_points.to(uint8).contiguous()
        codes = (weight / self._spread(scales)).round() + self._spread(zero_points)
        self.codes = codes.clamp(0, 2**self.quantization.scheme.bits - 1).to(uint8).contiguous()

    def _spread(self, by_group: Tensor) -> Tensor:
        return by_group.repeat_interleave(self.group, dim=1)[:, : self.in_features]
