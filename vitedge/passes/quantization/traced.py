"""Quantizing a traced network, on its graph.

The first half of the images gives each tensor's statistics, and so its candidate grids. The second
half chooses among those, by what each does to the answers.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

import torch
from torch import Size, Tensor
from torch.nn import functional

from vitedge.models.graphs.quantized import LayerWeights, QuantizedGraph, Rounding
from vitedge.models.graphs.traced import GraphLayer, TracedGraph, named_layers
from vitedge.models.model import Model
from vitedge.models.quantization import Scheme
from vitedge.models.wrapped import Wrapped
from vitedge.passes.base import Context
from vitedge.passes.calibration import Covariance
from vitedge.passes.quantization import Quantizer, SeeTensor
from vitedge.passes.quantization.placement import PLACEMENTS, Placement
from vitedge.passes.quantization.rounding import (
    Candidates,
    channel_factors,
    compensated,
    correct_outputs,
    flat_below,
    fold_factors,
    pad_channels,
)
from vitedge.passes.sensitivity import Cause, graph_values, sensitivities
from vitedge.runtime.manifest import INPUT_NAME
from vitedge.support.messages import log
from vitedge.training.features import images_at_once

# A layer that saves little time may cost only this share of the limit on sensitivity.
SAVES_LITTLE_SHARE = 0.005
# A wider layer's covariance would be large, and would need more images than there are.
MAX_COMPENSATED_INPUTS = 2048
COVARIANCE_ROWS_PER_IMAGE = 256
# From a value's name and the exact values, the error that each cause would add to that one.
Errors = Callable[[str, dict[str, Tensor]], Iterable[tuple[Cause, Tensor]]]


class GraphQuantizer(Quantizer):
    """Each rounded tensor goes by its name in the graph, and each layer by its module's."""

    def __init__(
        self,
        model: Model,
        network: Wrapped,
        context: Context,
        scheme: Scheme,
        every_layer: bool = False,
    ) -> None:
        super().__init__(model, context, scheme)
        self._network, self._graph = network, TracedGraph.of(network.float_graph())
        if unknown := ", ".join(self._graph.opaque):
            log.warning("No gradient passes %s, so no layer before that is weighed.", unknown)
        self._batch_size = max(2, images_at_once(model.card.preprocessing) // 2)
        self._layers = named_layers(self._graph, network.weight_layers())
        self._shapes: dict[str, Size] = {}
        blank = torch.zeros(1, 3, *model.card.preprocessing.size)
        self._graph(blank, lambda name, values: self._shapes.update({name: values.shape}))
        self._engine = PLACEMENTS[context.target.engine.placement]
        layers = list(self._layers.values())
        faster = self._engine.faster_layers(self._graph, layers, self._shapes)
        self._chosen = {name: x for name, x in self._layers.items() if every_layer or x in faster}
        if slower := len(layers) - len(self._chosen):
            log.info("%d of the %d layers are as fast in float, and stay so.", slower, len(layers))
        self._readers: dict[str, list[GraphLayer]] = {}
        for layer in self._chosen.values():
            self._readers.setdefault(layer.input, []).append(layer)
        self._candidates: dict[str, Candidates] = {}
        self._factors: dict[str, Tensor] = {}
        self._roundings: dict[str, Rounding] = {}
        self._weights: dict[str, LayerWeights] = {}
        self._corrects_outputs = False
        self._placement = self._place()
        self.tensors = self._placement.tensors
        self._by_rows = {name for x in layers if not x.is_conv for name in (x.input, x.output)}

    def smooth(self) -> bool:
        def as_rows(name: str, values: Tensor) -> Tensor | None:
            if name == INPUT_NAME or name not in self._readers:
                return None
            rows = self._readers[name][0].as_rows(values)
            # One row for each image shows too little of a channel to trust.
            return rows if len(rows) > len(values) else None

        for name, statistics in self._channel_statistics("Smoothing", as_rows).items():
            factors = channel_factors(self._readers[name], statistics, self._scheme)
            is_folded = fold_factors(self._graph, list(self._layers.values()), name, factors)
            if not is_folded and self._placement.can_gain(name) and (factors != 1).any():
                self._factors[name] = factors
        return True

    def set_ranges(self) -> None:
        if self._engine.pads_channels:
            pad_channels(self._graph, list(self._layers.values()))
        calibration = self._context.calibration
        self._candidates = candidates = {
            name: Candidates(self._graph, name, self._gain(name), self._scheme, calibration)
            for name in self.tensors
        }

        def see(name: str, values: Tensor) -> None:
            candidates[name].update(values)

        self._observe("Finding ranges", self._first_half, see)
        choices = {name: each.roundings() for name, each in candidates.items()}

        def errors(name: str, exact: dict[str, Tensor]) -> Iterator[tuple[Rounding, Tensor]]:
            values = candidates[name].floored(exact[name])
            return ((rounding, rounding.error(values)) for rounding in choices[name])

        second_half = range(self._count // 2, self._count)
        batches = self._batches("Choosing ranges", second_half, self._batch_size)
        lost = self._divergences(batches, choices, errors, without_mean=True, see=see)
        for name, roundings in choices.items():
            price = self._placement.gain_price(self._shapes[name].numel())
            costs = {each: lost[each] + price * (each.gain is not None) for each in roundings}
            self._roundings[name] = candidates[name].covering(min(roundings, key=costs.__getitem__))
        self._placement = self._place()
        # A MaxPool runs on integers only if it passes its input's codes on as they are.
        for name, node in self._placement.integer_nodes.items():
            if node.op_type == "MaxPool" and flat_below(self._graph, name) is None:
                self._roundings[name] = self._roundings[node.input[0]]

    def round_weights(self) -> None:
        covariances: dict[LayerWeights, Covariance] = {}
        for name, layer in self._chosen.items():
            weights = LayerWeights(layer, self._scheme_of(layer), self._roundings[layer.input])
            self._weights[name] = weights
            if layer.groups == 1 and (inputs := layer.weight[0].numel()) <= MAX_COMPENSATED_INPUTS:
                covariances[weights] = Covariance(inputs)

        def see(name: str, values: Tensor) -> None:
            for weights in (each for each in covariances if each.layer.input == name):
                rows = weights.layer.windows(self._roundings[name].gained(values))
                # An odd stride meets every column of a map.
                stride = len(rows) // len(values) // COVARIANCE_ROWS_PER_IMAGE | 1
                covariances[weights].update(rows[::stride])

        self._observe("Rounding weights", self._first_half, see)
        for each, covariance in covariances.items():
            matrix, scheme = covariance.ridged(), each.scheme
            if scheme.weights == "int4":
                each.weight_scale = scheme.clipped_weight_scale(each.weight, matrix.diag().float())
            each.weight = compensated(each.weight, each.weight_scale, matrix, scheme)

    def correct_biases(self) -> None:
        """It waits for `install`, as it needs to know which layers stay in float."""
        self._corrects_outputs = True

    def sensitivities(self) -> dict[str, float]:
        """A layer answers for its weights, its input, and the maps that are rounded after it."""
        names = {layer.output: name for name, layer in self._chosen.items()}
        rounded = {name: weights.rounded_weight() for name, weights in self._weights.items()}
        # A layer's input counts against the layer before only if that one has to round it.
        owners = {
            name: names[layer.output]
            for name, layer in self._placement.stored.items()
            if name not in self._readers or not self._placement.can_gain(name)
        }

        def errors(name: str, exact: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
            parts = []
            if owner := names.get(name):
                layer, bias = self._weights[owner].layer, self._weights[owner].bias
                given = self._roundings[layer.input](exact[layer.input])
                parts.append(layer.run(given, rounded[owner], bias) - exact[name])
            if name in owners:
                parts.append(
                    self._roundings[name].error(self._candidates[name].floored(exact[name]))
                )
            if parts:
                yield owner or owners[name], sum(parts[1:], parts[0])

        batches = self._batches("Weighing layers", self._last_quarter, self._batch_size)
        seen = {*names, *owners, *self._readers}
        found = self._divergences(batches, seen, errors, self._corrects_outputs)
        return {name: found[name] for name in self._chosen}

    def too_sensitive(self, limit: float, own_limits: Mapping[str, float]) -> list[str]:
        """Here `limit` also bounds the sum over all layers that have no limit of their own."""
        found, in_float, total = self.sensitivities(), set(), 0.0
        for name in sorted(found, key=found.__getitem__):
            share = SAVES_LITTLE_SHARE if self._placement.saves_little(self._chosen[name]) else 1
            total += found[name] * (name not in own_limits)
            is_over_total = total > limit and name not in own_limits
            if is_over_total or found[name] > own_limits.get(name, share * limit):
                in_float.add(name)
        # One that no module matched has no name that a recipe could repeat.
        return [name for name in found if name in in_float and name != self._layers[name].output]

    def install(self, float_layers: list[str]) -> None:
        graph, scheme, placement = self._graph, self._scheme, self._place(float_layers)
        rounded = {name: each for name, each in self._weights.items() if name not in float_layers}
        layers = [
            rounded.get(name) or LayerWeights(x, scheme, None) for name, x in self._layers.items()
        ]
        quantized = QuantizedGraph(
            graph,
            scheme,
            layers,
            self._roundings,
            placement.rounded_inputs,
            placement.integer_nodes,
        )
        if self._corrects_outputs:
            batches = self._batches("Correcting biases", range(self._count), self._batch_size)
            correct_outputs(graph, quantized, batches)
        self._network.set_quantized(quantized)

    def _divergences(
        self,
        batches: Iterable[Tensor],
        names: Collection[str],
        errors: Errors[Cause],
        without_mean: bool,
        see: SeeTensor = lambda *_: None,
    ) -> defaultdict[Cause, float]:
        """`without_mean` leaves out each channel's mean error, which bias correction will cancel.

        `see` is shown each of the values `names`, which saves the caller a pass.
        """
        exact, met, summed = dict[str, Tensor](), Counter[str](), dict[tuple[Cause, str], Tensor]()

        def keep(name: str, values: Tensor) -> None:
            exact[name] = values
            see(name, values)

        def effects(
            name: str, _: Tensor, gradient: Tensor, images: int
        ) -> Iterator[tuple[Cause, Tensor]]:
            def by_image(values: Tensor) -> Tensor:
                values = values if name in self._by_rows else values.movedim(1, -1)
                return values.reshape(images, -1, values.shape[-1])

            met[name] += images
            by_channel = (gradient := by_image(gradient)).sum(1)
            for cause, found in errors(name, exact):
                effect = (gradient * (error := by_image(found))).sum((1, 2))
                if without_mean and met[name] > 1:
                    own = error.mean(1)
                    total = summed.setdefault((cause, name), torch.zeros(own.shape[1]))
                    # Each image is corrected by the mean of the others that have been met.
                    effect -= (by_channel * (total.add_(own.sum(0)) - own)).sum(1) / (met[name] - 1)
                yield cause, effect

        run, seed = graph_values(self._graph, names, keep), self._context.calibration.seed
        found = sensitivities(run, self._model.card.task, batches, effects, seed)
        return defaultdict(float, {cause: float(each) for cause, each in found.items()})

    def _place(self, in_float: Collection[str] = ()) -> Placement:
        layers = [layer for name, layer in self._chosen.items() if name not in in_float]
        gained = [name for name, each in self._roundings.items() if each.gain is not None]
        return self._engine(self._graph, layers, gained)

    def _scheme_of(self, layer: GraphLayer) -> Scheme:
        """Depthwise layers and the first have few weights, which are worth all of their bits."""
        if layer.is_depthwise:
            return self._scheme.with_full_range()
        is_first = layer.input == INPUT_NAME and self._scheme.weights == "int4"
        return self._context.target.scheme_for("int8") if is_first else self._scheme

    def _gain(self, name: str) -> Tensor | None:
        if name not in self._factors:
            return None
        layer, factors = self._readers[name][0], self._factors[name]
        padding = layer.groups * layer.weight.shape[1] - len(factors)
        return layer.along_channels(1 / functional.pad(factors, (0, padding), value=1))

    def _observe(self, description: str, images: range, see: SeeTensor) -> None:
        wanted = set(self.tensors)

        def on_value(name: str, values: Tensor) -> None:
            if name in wanted:
                see(name, values)

        for pixels in self._batches(description, images, self._batch_size):
            self._graph(pixels, on_value)
