"""The steps that quantize our ViT. Each is one pass over images, on float inputs.

Smoothing makes every channel just fit the images that it saw, so other images overshoot. It
therefore sees only the first half; ranges see three quarters; and the last quarter, new to both,
shows what each layer really loses.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

from vitedge.calibrate.statistics import ChannelStatistics
from vitedge.calibrate.watching import watch_gradients, watch_inputs
from vitedge.models.vit import ViT
from vitedge.passes import smoothing
from vitedge.passes.base import Context
from vitedge.quant.linear import ActivationMode, LayerQuantization, QuantLinear
from vitedge.quant.scheme import Scheme
from vitedge.runtime.preprocessing import Preprocessing

SPARSE_HEADROOM = 1.5


class ViTQuantizer:
    """The network stays in float until `install`; the quantized layers wait in `layers`."""

    def __init__(
        self, network: ViT, preprocessing: Preprocessing, context: Context, scheme: Scheme
    ) -> None:
        self._scheme = scheme
        self._network, self._preprocessing, self._context = network, preprocessing, context
        self._sites = {site.readers[0]: site for site in smoothing.sites(network)}
        self._gains: dict[str, Tensor | None] = {}
        self._layers: dict[str, QuantLinear] = {}
        total = max(1, min(context.calibration.images, len(context.images)))
        self._half = range(-(-total // 2))
        self._most = range(total - total // 4)
        self._rest = range(total - max(1, total // 4), total)

    def smooth(self) -> None:
        statistics = self._channel_statistics("Smoothing")
        # Backwards, so that the value weights have their final rows when their columns are judged.
        for name, site in reversed(self._sites.items()):
            if not site.sparse:
                self._gains[name] = smoothing.smooth(
                    self._network, site, statistics[name], self._scheme
                )

    def round_weights(self, mode: ActivationMode) -> None:
        scheme = self._scheme
        for name, source in self._network.linears():
            gain = self._gains.get(name)
            quantization = LayerQuantization(scheme=scheme, mode=mode, gain=gain is not None)
            layer = self._layers[name] = QuantLinear(source, quantization)
            if gain is not None:
                layer.input_gain = gain
            layer.weight_scale = scheme.weight_scale(layer.gained_weight())

    def clip_weights(self) -> None:
        statistics = self._channel_statistics("Clipping weights")
        for name, site in self._sites.items():
            for layer in (self._layers[reader] for reader in site.readers):
                spread = layer.gained_input(statistics[name].variance.sqrt())
                layer.weight_scale = self._scheme.clipped_weight_scale(
                    layer.gained_weight(), spread.square()
                )

    def set_ranges(self) -> None:
        observers = {name: self._context.calibration.observer(self._scheme) for name in self._sites}
        self._watch_sites(
            "Finding ranges",
            self._most,
            lambda name, rows: observers[name].update(self._layers[name].gained_input(rows)),
        )
        for name, site in self._sites.items():
            headroom = self._headroom(name, site)
            grid = self._scheme.activation_grid(*headroom * torch.tensor(observers[name].range()))
            for reader in site.readers:
                layer = self._layers[reader]
                layer.input_scale, layer.input_zero_point = (part.clone() for part in grid)

    def correct_biases(self) -> None:
        """Cancel the mean error that rounding the inputs and the weights adds to each output."""
        sums: dict[str, Tensor] = {}
        counts = dict.fromkeys(self._sites, 0)

        def see(name: str, rows: Tensor) -> None:
            both = torch.stack([rows.sum(0), self._layers[name].round_input(rows[None])[0].sum(0)])
            sums[name] = sums.get(name, 0) + both
            counts[name] += len(rows)

        self._watch_sites("Correcting biases", self._half, see)
        for name, site in self._sites.items():
            exact, rounded = sums[name] / counts[name]
            for reader in site.readers:
                layer = self._layers[reader]
                layer.bias_shift = layer.weight @ exact - layer.rounded_weight() @ rounded

    def sensitivities(self) -> dict[str, float]:
        """The KL divergence that quantizing each layer alone causes, to second order."""
        count = len(self._rest)
        totals = dict.fromkeys(self._layers, 0.0)

        def see(name: str, values: Tensor, gradient: Tensor) -> None:
            layer = self._layers[name]
            error = layer(values) - functional.linear(values, layer.weight, layer.bias)
            totals[name] += float((gradient * error).flatten(1).sum(1).square().sum()) / 2 / count

        batches = self._batches("Weighing layers", self._rest, size=2)
        layers = dict(self._network.linears())
        watch_gradients(self._network, layers, batches, see, self._context.calibration.seed)
        return totals

    def install(self, float_layers: list[str]) -> None:
        for name, layer in self._layers.items():
            if name not in float_layers:
                self._network.set_submodule(name, layer)

    def _headroom(self, name: str, site: smoothing.Site) -> float:
        if site.sparse or self._scheme.precision == "fp8":
            return SPARSE_HEADROOM
        return site.headroom if name in self._gains else 1

    def _channel_statistics(self, description: str) -> dict[str, ChannelStatistics]:
        statistics = {
            name: ChannelStatistics(self._network.linear(name).in_features) for name in self._sites
        }
        self._watch_sites(description, self._half, lambda name, rows: statistics[name].update(rows))
        return statistics

    def _watch_sites(
        self, description: str, part: range, see: Callable[[str, Tensor], object]
    ) -> None:
        layers: dict[str, nn.Module] = {name: self._network.linear(name) for name in self._sites}
        batches = self._batches(description, part, size=4)
        watch_inputs(self._network, layers, batches, see)

    def _batches(self, description: str, part: range, size: int) -> Iterator[Tensor]:
        images = self._context.images
        return images.batches(len(part), self._preprocessing, description, size, part.start)
