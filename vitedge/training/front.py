"""Training only the last layers of a network, on the cached output of those before them."""

from abc import ABC
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vitedge.data.folders import ImageFile
from vitedge.models.model import Model
from vitedge.models.network import Network
from vitedge.training.features import outputs
from vitedge.training.loop import Objective
from vitedge.training.settings import Effort, View

# Past this, the frozen layers run again in each epoch.
MAX_CACHED_BYTES = 2e9


class _Reached(Exception):
    """Ends a forward pass at the layer that is wanted."""


class FrozenFront:
    """The layers of a network up to `last`, whose output is all that the later ones read."""

    def __init__(self, network: Network, last: nn.Module) -> None:
        self._network, self._last = network, last

    @classmethod
    @torch.no_grad()
    def of(cls, network: Network) -> "FrozenFront | None":
        """The longest, found by trial, as any library's layers may be joined in any way."""
        lists = [x for x in network.modules() if isinstance(x, nn.Sequential | nn.ModuleList)]
        stages = {stage for each in lists for stage in each.children()}
        generator = torch.Generator().manual_seed(0)
        pixels = torch.randn(2, 3, *network.structure.image_size, generator=generator)
        expected, _ = network.features_and_logits(pixels)
        for stage in (each for each in reversed([*network.modules()]) if each in stages):
            weights, front = [*stage.parameters()], cls(network, stage)
            if weights and not any(each.requires_grad for each in weights):
                with suppress(RuntimeError, TypeError, ValueError, IndexError, AttributeError):
                    found, _ = front.run_rest(front.run(pixels))
                    if found.shape == expected.shape and torch.allclose(found, expected):
                        return front
        return None

    def run(self, pixels: Tensor) -> Tensor:
        """A block of our ViT also gives its tokens' sizes, which become one more channel."""
        seen = []

        def stop(_: nn.Module, given: object, output: Any) -> None:
            seen.append(output)
            raise _Reached

        with suppress(_Reached), self._last.register_forward_hook(stop):
            self._network(pixels)
        if isinstance(output := seen[0], Tensor):
            return output
        tokens, sizes = output
        return tokens if sizes is None else torch.cat([tokens, sizes[..., None]], dim=2)

    def run_rest(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Features and logits. One blank image goes through the front, and `values` replace it."""

        def replaced(_: nn.Module, given: object, output: Any) -> Any:
            if isinstance(output, Tensor):
                return values
            return (values, None) if output[1] is None else (values[..., :-1], values[..., -1])

        blank = values.new_zeros(1, 3, *self._network.structure.image_size)
        with self._last.register_forward_hook(replaced):
            return self._network.features_and_logits(blank)


class LastLayers(Objective, ABC):
    """The frozen front's output is kept for each view, so an epoch runs only the last blocks."""

    def __init__(self, model: Model, effort: Effort) -> None:
        super().__init__(model, effort)
        self.effort, depths = effort, self.network.parameter_depths()
        for name, parameter in self.network.named_parameters():
            parameter.requires_grad_(effort.blocks is None or depths[name] <= effort.blocks)
        self._front: FrozenFront | None = None
        self._cached: dict[str, np.ndarray] = {}

    def cache_front(self, fit: Sequence[ImageFile], held: Sequence[ImageFile]) -> None:
        effort = self.effort
        if effort.blocks is not None and effort.views and (front := FrozenFront.of(self.network)):
            numbers = range(1, min(effort.views, effort.epochs) + 1)
            self._cache(front, [*(View(*each) for each in product(fit, numbers)), *map(View, held)])

    def view_number(self, epoch: int) -> int:
        return 1 + epoch % (self.effort.views or self.effort.epochs)

    def inputs(self, view: View) -> tuple[np.ndarray, ...]:
        return (self._cached[view.name],) if self._front else super().inputs(view)

    def run(self, given: Tensor) -> tuple[Tensor, Tensor]:
        """Features and logits."""
        run = self._front.run_rest if self._front else self.network.features_and_logits
        # Convolutions are far faster with the channels last.
        order = torch.channels_last if given.ndim == 4 else torch.preserve_format
        features, logits = run(given.to(torch.float32, memory_format=order))
        return features.float(), logits.float()

    def _cache(self, front: FrozenFront, views: Sequence[View]) -> None:
        with torch.no_grad():
            one = front.run(torch.zeros(1, 3, *self.network.structure.image_size))
        if 2 * one.numel() * len(views) > MAX_CACHED_BYTES:
            return
        load = partial(Objective.inputs, self)
        rows = outputs(
            self.model, views, front.run, "Reading activations", False, lambda x: load(x)[0]
        )
        limit = torch.finfo(torch.float16).max
        for row, view in zip(rows, views, strict=True):
            self._cached[view.name] = row.float().clamp(-limit, limit).half().numpy()
        self._front, self.least_at_once = front, self.settings.batch_size
