"""SmoothQuant (Xiao et al., 2023): evening out a layer's input channels, so one range suits all.

Each channel is divided by a factor that the layer's weights take on. Where a LayerNorm or a linear
layer makes the input, that is folded into it. Ours also centres each channel, and chooses the
strength for each layer by its predicted error.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from vitedge.calibrate.statistics import ChannelStatistics
from vitedge.models.vit import Block, ViT
from vitedge.quant.scheme import Scheme

STRENGTHS = (0.0, 0.3, 0.4, 0.5, 0.6, 0.7, 0.85)
# A gain applied at run time costs a pass over the values, so it must cut the error to this share.
GAIN_PAYOFF = 0.5
# On new images a smoothed tensor loses far more to clipping than to rounding. An MLP's hidden
# values have little precision to spare.
SMOOTHED_HEADROOM = 2.0
HIDDEN_HEADROOM = 1.3


@dataclass(frozen=True)
class QuantizationPoint:
    """A tensor that is rounded: the layers that read it, and the one that can rescale it.

    After the last attention there is only a row or two for each image. Such a `sparse` one shows
    too little of each channel to trust. `headroom` widens a static range once it is smoothed.
    """

    consumers: tuple[str, ...]
    producer: nn.LayerNorm | nn.Linear | None = None
    sparse: bool = False
    headroom: float = SMOOTHED_HEADROOM


def quantization_points(network: ViT) -> list[QuantizationPoint]:
    """Only linear layers' inputs. The residual stream, LayerNorm and softmax stay in float."""
    found = [QuantizationPoint(("embed",), headroom=1)]
    for index, block in enumerate(network.blocks):
        is_last = block is network.blocks[-1] and network.readout == "tokens"
        found += _block_points(block, f"layers.{index}", is_last)
    if network.head:
        found.append(QuantizationPoint(("head",), sparse=True))
    return found


def _block_points(block: Block, name: str, is_last: bool) -> Iterator[QuantizationPoint]:
    before_qkv: nn.LayerNorm | nn.Linear = block.norm1
    if isinstance(block.qkv_basis, nn.Linear):
        yield QuantizationPoint((f"{name}.qkv_basis",), block.norm1)
        before_qkv = block.qkv_basis
    yield QuantizationPoint((f"{name}.key", f"{name}.value", f"{name}.query"), before_qkv)
    # Attention rows sum to one, so a shift or factor on the values passes straight through.
    yield QuantizationPoint((f"{name}.proj",), block.value, is_last)
    before_fc1: nn.LayerNorm | nn.Linear = block.norm2
    if isinstance(block.fc1_basis, nn.Linear):
        yield QuantizationPoint((f"{name}.fc1_basis",), block.norm2, is_last)
        before_fc1 = block.fc1_basis
    yield QuantizationPoint((f"{name}.fc1",), before_fc1, is_last)
    yield QuantizationPoint((f"{name}.fc2",), None, is_last, HIDDEN_HEADROOM)
    if isinstance(block.fc2_basis, nn.Linear):
        yield QuantizationPoint((f"{name}.fc2_basis",), block.fc2, is_last)


def smooth(
    network: ViT, point: QuantizationPoint, statistics: ChannelStatistics, scheme: Scheme
) -> Tensor | None:
    """Smooth it as strongly as gives least error. Give the gain if it cannot be folded."""
    consumers = [network.linear(name) for name in point.consumers]
    weight = torch.cat([consumer.weight for consumer in consumers])
    shift = statistics.mean if point.producer else torch.zeros(weight.shape[1])
    low, high = statistics.low - shift, statistics.high - shift
    reach, weight_reach = _floored(torch.maximum(high, -low)), _floored(weight.norm(dim=0))
    choices = [torch.ones_like(reach)]
    choices += [reach**strength / weight_reach ** (1 - strength) for strength in STRENGTHS]
    errors = torch.stack(
        [_output_error(weight, low, high, statistics.variance, each, scheme) for each in choices]
    )
    factors = choices[int(errors.argmin())]
    factors = factors / factors.median()
    if point.producer is None:
        return 1 / factors if errors.min() < GAIN_PAYOFF * errors[0] else None
    point.producer.bias.data = (point.producer.bias - shift) / factors
    point.producer.weight.data = (point.producer.weight.t() / factors).t().contiguous()
    for consumer in consumers:
        consumer.bias.data = consumer.bias + consumer.weight @ shift
        consumer.weight.data = consumer.weight * factors
    return None


def _output_error(
    weight: Tensor, low: Tensor, high: Tensor, variance: Tensor, factors: Tensor, scheme: Scheme
) -> Tensor:
    """The expected squared error of the outputs. Rounding to a step adds step^2 / 12 of noise."""
    step = scheme.activation_step((low / factors).min(), (high / factors).max())
    input_noise = torch.minimum((step * factors) ** 2 / 12, variance)
    weight_noise = scheme.weight_scale(weight * factors).square().sum() / 12
    return input_noise @ weight.square().sum(0) + weight_noise * (variance / factors**2).sum()


def _floored(sizes: Tensor) -> Tensor:
    """A channel that calibration saw silent must not be amplified without bound."""
    return sizes.clamp(min=float(sizes.median()) / 8 + 1e-8)
