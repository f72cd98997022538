"""The few huge values in a layer's input, which leave little of an INT8 range for the rest."""

from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from vitedge.measure.anatomy import Outliers

OUTLYING = 6
TINY = 1e-12


@torch.no_grad()
def find_outliers(network: nn.Module, batches: Iterable[Tensor]) -> list[Outliers]:
    """For each linear layer and convolution, in the order in which they run."""
    peaks: dict[str, Tensor] = {}
    totals: dict[str, Tensor] = {}

    def see(name: str, layer: nn.Module, inputs: tuple[Tensor]) -> None:
        values = inputs[0].movedim(1, -1) if isinstance(layer, nn.Conv2d) else inputs[0]
        rows = values.flatten(0, -2).abs()
        peaks[name] = rows.amax(0).maximum(peaks.get(name, torch.zeros(())))
        totals[name] = totals.get(name, 0) + torch.tensor([rows.square().sum(), rows.numel()])

    with ExitStack() as hooks:
        for name, layer in network.named_modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                hooks.enter_context(layer.register_forward_pre_hook(partial(see, name)))
        for pixels in batches:
            network(pixels)
    return [
        Outliers(
            layer=name,
            peak=float(peak.max()),
            ratio=float(peak.max() / ((totals[name][0] / totals[name][1]).sqrt() + TINY)),
            channel=int(peak.argmax()),
            channels=int((peak > OUTLYING * peak.median()).sum()),
        )
        for name, peak in peaks.items()
    ]
