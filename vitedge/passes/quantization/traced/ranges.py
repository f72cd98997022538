"""The grids that a tensor of a traced graph might be rounded to."""

import math

import torch
from torch import Tensor

from vitedge.calibrate.images import Calibration
from vitedge.models.graphs.quantized import Rounding
from vitedge.models.graphs.traced import CLAMPS, TracedGraph
from vitedge.quant.ranges import RangeObserver
from vitedge.quant.scheme import ACTIVATION_LEVELS, Scheme

HARD_SWISH_FLOOR = -3.0
# Below this a sigmoid rounds to 0 in 8 bits.
SIGMOID_FLOOR = -6.5
# A late layer's rare, large values decide the answer, which least squared error cannot know.
WIDENINGS = (1.0, 1.4, 2.0, 3.0)
# A larger tensor's histogram counts only every 11th value. That divides no usual width.
SAMPLED_ABOVE, STRIDE = 50_000, 11


def flat_below(graph: TracedGraph, name: str) -> float | None:
    """The value under which all that reads the tensor gives zero, so no range need go lower."""
    readers, producer = graph.readers[name], graph.producers.get(name)
    if producer and producer.op_type in CLAMPS:  # an engine folds it only into a range of its own
        return None
    if all(node.op_type == "HardSwish" for node in readers):
        return HARD_SWISH_FLOOR
    gates = {node.output[0] for node in readers if node.op_type == "Sigmoid"}
    is_gated = (node.op_type == "Mul" and gates.intersection(node.input) for node in readers)
    return SIGMOID_FLOOR if len(gates) + sum(map(bool, is_gated)) == len(readers) else None


class Candidates:
    """The grids for one tensor: plain, or after a `gain` for each channel, at several widths."""

    def __init__(
        self,
        graph: TracedGraph,
        name: str,
        gain: Tensor | None,
        scheme: Scheme,
        calibration: Calibration,
    ) -> None:
        self._scheme = scheme
        self._floor = flat_below(graph, name)
        self._limits = _limits(graph, name)
        self._widenings = WIDENINGS if calibration.range == "mse" else WIDENINGS[:1]
        self._made: dict[Rounding, tuple[Tensor, RangeObserver]] = {}
        gains = [None] if gain is None else [None, gain]
        self._observers = [(each, calibration.observer(scheme)) for each in gains]

    def floored(self, values: Tensor) -> Tensor:
        return values if self._floor is None else values.clamp(min=self._floor)

    def update(self, values: Tensor) -> None:
        values, stride = self.floored(values), STRIDE if values.numel() > SAMPLED_ABOVE else 1
        for gain, observer in self._observers:
            gained = values if gain is None else values * gain
            # In the order that they lie in memory, which saves a copy.
            observer.update(gained.movedim(1, -1) if gained.ndim == 4 else gained, stride)

    def roundings(self) -> list[Rounding]:
        for gain, observer in self._observers:
            for ends in torch.tensor(self._widenings).outer(torch.tensor(observer.range())):
                self._made[self._rounding(gain, ends)] = ends, observer
        return list(self._made)

    def covering(self, chosen: Rounding) -> Rounding:
        """One of `roundings`, and no narrower than the values that have come since call for."""
        ends, observer = self._made[chosen]
        low, high = observer.range()
        return self._rounding(
            chosen.gain, torch.stack([ends[0].clamp(max=low), ends[1].clamp(min=high)])
        )

    def _rounding(self, gain: Tensor | None, ends: Tensor) -> Rounding:
        scheme = self._scheme
        if self._floor == HARD_SWISH_FLOOR and not scheme.symmetric:
            # The floor must be code 0 exactly, for the gate in `models/graphs/qdq.py`.
            steps = ACTIVATION_LEVELS / (1 + ends[1].clamp(min=3) / 3)
            zero_point = steps.floor().clamp(min=1)
            return Rounding(scheme, 3 / zero_point, zero_point, None, is_fixed=True)
        limits = self._limits if gain is None else None
        low, high = self.floored(ends.clamp(*limits) if limits else ends)
        return Rounding(scheme, *scheme.activation_grid(low, high), gain, is_fixed=bool(limits))


def _limits(graph: TracedGraph, name: str) -> tuple[float, float] | None:
    """What the tensor cannot pass. An engine folds a ReLU6 only into a range within its own."""
    node = graph.producers.get(name)
    if node and node.op_type in ("Sigmoid", "HardSigmoid"):
        return 0.0, 1.0
    if node and node.op_type == "Clip":
        low, high = (graph.constants.get(each) for each in [*node.input, "", ""][1:3])
        return -math.inf if low is None else float(low), math.inf if high is None else float(high)
    return None
