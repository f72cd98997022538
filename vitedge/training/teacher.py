"""The original model, and a cache of what it says."""

import copy
import shutil
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from vitedge.models.model import Model
from vitedge.models.vit import Stage, ViT
from vitedge.training.caching import TensorCache
from vitedge.training.views import View

MOST_CACHED_BYTES = 16e9


class Teacher:
    """A copy of a model, made before the passes change it."""

    def __init__(self, model: Model) -> None:
        assert isinstance(model.network, ViT)
        self.network = copy.deepcopy(model.network)
        self.preprocessing = model.card.preprocessing
        # Passes change blocks in place, so each student block can be traced to its origin.
        for index, block in enumerate(model.network.blocks):
            block.origin = index
        self._cache, self._room = TensorCache(None), 0.0

    def keep_in(self, folder: Path | None) -> None:
        self._cache, self._room = TensorCache(folder), 0
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
            self._room = min(MOST_CACHED_BYTES, shutil.disk_usage(folder).free / 2)

    @torch.no_grad()
    def lesson(
        self, views: Sequence[View], pixels: Tensor, blocks: Sequence[int], is_met_again: bool
    ) -> dict[str, Tensor]:
        """`logits`, `features`, and the tokens after each of `blocks`, under its number.

        They are in half precision whether or not they were cached, so the cache changes no result.
        """
        cached = [entry for view in views if (entry := self._cache.get(view.name))]
        if len(cached) == len(views):
            said = {key: torch.stack([entry[key].float() for entry in cached]) for key in cached[0]}
        else:
            said = {key: value.half() for key, value in self._ask(pixels, blocks).items()}
            if is_met_again and self._room > 0:
                self._room -= sum(value.nbytes for value in said.values())
                for row, view in enumerate(views):
                    self._cache.put(view.name, {key: said[key][row].cpu() for key in said})
        return {key: value.to(pixels.device).float() for key, value in said.items()}

    def _ask(self, pixels: Tensor, blocks: Sequence[int]) -> dict[str, Tensor]:
        network = self.network.to(pixels.device)
        said: dict[str, Tensor] = {}
        assert network.head
        if blocks:
            for index, stage in enumerate(network.stages(pixels)):
                said |= {str(index): _spread_out(stage)} if index in blocks else {}
            features = network.read_out(stage.tokens, stage.sizes, network.readout)
        else:
            features = network.features(pixels)
        return said | {"features": features, "logits": network.head(features)}


def normalised(tokens: Tensor) -> Tensor:
    """As the next block reads them. The few huge tokens then count no more than the rest."""
    return functional.layer_norm(tokens.float(), tokens.shape[-1:])


def _spread_out(stage: Stage) -> Tensor:
    """A token for every patch, even if the teacher itself merges."""
    tokens = normalised(stage.tokens)
    return tokens if stage.holds is None else stage.holds.mT @ tokens
