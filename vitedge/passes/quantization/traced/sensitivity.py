"""The divergence that errors in a graph's values cause, as in `calibrate/sensitivity.py`."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from vitedge.models.graphs.traced import TracedGraph
from vitedge.outputs.kind import TEMPERATURE, OutputKind

Cause = TypeVar("Cause", bound=Hashable)
# From a value's name and the exact values, the error that each cause would add to that one.
Errors = Callable[[str, dict[str, Tensor]], Iterable[tuple[Cause, Tensor]]]


@dataclass(frozen=True)
class GraphSensitivity:
    """`channels_last` names the values whose channels are not on the second axis."""

    graph: TracedGraph
    output: OutputKind
    channels_last: Collection[str]
    seed: int

    def divergences(
        self,
        batches: Iterable[Tensor],
        names: Collection[str],
        errors: Errors[Cause],
        without_mean: bool,
        see: Callable[[str, Tensor], object] = lambda *_: None,
    ) -> defaultdict[Cause, float]:
        """For each cause of errors in the values `names`, the mean over the images.

        `without_mean` leaves out each channel's mean error, which bias correction will cancel.
        `see` is shown each of the values, which saves the caller a pass.
        """
        generator, exact = torch.Generator().manual_seed(self.seed), dict[str, Tensor]()
        summed_errors: dict[tuple[Cause, str], Tensor] = {}
        effects: dict[Cause, Tensor] = {}
        totals, images = defaultdict[Cause, float](float), 0

        def on_value(name: str, values: Tensor) -> Tensor | None:
            if name not in names:
                return None
            exact[name], values = values.detach(), values.view_as(values).requires_grad_()
            see(name, exact[name])
            values.register_hook(partial(on_gradient, name))
            return values

        def by_image(name: str, values: Tensor) -> Tensor:
            values = values if name in self.channels_last else values.movedim(1, -1)
            return values.reshape(len(pixels), -1, values.shape[-1])

        def on_gradient(name: str, gradient: Tensor) -> None:
            gradient = by_image(name, gradient)
            by_channel = gradient.sum(1)
            for cause, found in errors(name, exact):
                error = by_image(name, found)
                effect = (gradient * error).sum((1, 2))
                if without_mean and images > 1:
                    own = error.mean(1)
                    summed = summed_errors.setdefault((cause, name), torch.zeros(own.shape[1]))
                    # Each image is corrected by the mean of the others that have been met.
                    effect -= (by_channel * (summed.add_(own.sum(0)) - own)).sum(1) / (images - 1)
                effects[cause] = effects.get(cause, 0) + effect

        for pixels in batches:
            images += len(pixels)
            with torch.enable_grad():
                logits = self.graph(pixels, on_value) / TEMPERATURE
                if logits.requires_grad:
                    logits.backward(self.output.fisher_direction(logits.detach(), generator))
            while effects:
                cause, effect = effects.popitem()
                totals[cause] += float(effect.square().sum()) / 2
        return defaultdict(float, {cause: total / images for cause, total in totals.items()})
