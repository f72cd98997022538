"""The few huge values in a layer's input, which leave little of an INT8 range for the rest."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from vitedge.calibrate.hooks import observe_inputs
from vitedge.measure.inspection_schema import Outliers

OUTLYING = 6
TINY = 1e-12


def find_outliers(network: nn.Module, batches: Iterable[Tensor]) -> list[Outliers]:
    """For each linear layer and convolution, in the order in which they run."""
    peaks: dict[str, Tensor] = {}
    totals: dict[str, Tensor] = {}

    def see(name: str, values: Tensor) -> None:
        rows = values.abs()
        peaks[name] = rows.amax(0).maximum(peaks.get(name, torch.zeros(())))
        totals[name] = totals.get(name, 0) + torch.tensor([rows.square().sum(), rows.numel()])

    modules = network.named_modules()
    layers = {name: each for name, each in modules if isinstance(each, nn.Linear | nn.Conv2d)}
    observe_inputs(network, layers, batches, see)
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
