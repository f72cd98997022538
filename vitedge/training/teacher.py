"""The model that a student learns from. Any network can teach any other of the same classes."""

import copy
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import torch
from safetensors.torch import load, save
from torch import Tensor
from torch.nn import functional

from vitedge.models.model import Model
from vitedge.models.vit import BlockOutput
from vitedge.runtime.cache import existing_root
from vitedge.support.cache import Cache
from vitedge.training.augmentation import View

MAX_CACHED_BYTES = 16e9


class Teacher:
    """It keeps a copy of `model`, so the passes may go on to change that into the student."""

    def __init__(self, model: Model) -> None:
        self.model = copy.deepcopy(model)
        # Passes change blocks in place, so each student block can be traced to its origin.
        for index, block in enumerate(model.network.blocks if model.network.has_tokens else ()):
            block.origin = index
        self._cache: Cache | None = None
        self._room = 0.0

    def shares_blocks_with(self, student: Model) -> bool:
        """Whether the student's tokens are meant to be the teacher's, block by block."""
        return student.network.has_tokens and student.card.source == self.model.card.source

    @contextmanager
    def caching(self, *inputs: object) -> Iterator[None]:
        """`inputs` decide what it is shown and asked. A training that is cut short keeps them."""
        self._cache = cache = Cache("teacher", self.model.identity(), inputs)
        with suppress(OSError):
            self._room = min(MAX_CACHED_BYTES, shutil.disk_usage(existing_root()).free / 2)
        yield
        self._cache = None
        shutil.rmtree(cache.folder, ignore_errors=True)

    @torch.no_grad()
    def outputs(
        self, views: Sequence[View], pixels: Tensor, blocks: Sequence[int], is_met_again: bool
    ) -> dict[str, Tensor]:
        """`logits`, `features`, and the tokens after each of `blocks`, under its number.

        They are in half precision whether or not they were cached, so the cache changes no result.
        """
        cache = self._cache
        rows = [load(entry) for view in views if cache and (entry := cache.get(view.name))]
        if len(rows) == len(views):
            found = {key: torch.stack([row[key].float() for row in rows]) for key in rows[0]}
        else:
            found = {key: value.half() for key, value in self._run(pixels, blocks).items()}
            if cache and is_met_again and self._room > 0:
                self._room -= sum(value.nbytes for value in found.values())
                for at, view in enumerate(views):
                    cache.put(view.name, save({key: found[key][at].cpu() for key in found}))
        return {key: value.to(pixels.device).float() for key, value in found.items()}

    def _run(self, pixels: Tensor, blocks: Sequence[int]) -> dict[str, Tensor]:
        self.model.network.to(pixels.device)
        if not blocks:
            features, logits = self.model.network.features_and_logits(pixels)
            return {"features": features.contiguous(), "logits": logits}
        network, found = self.model.vit, {}
        for index, output in enumerate(network.block_outputs(pixels)):
            if index in blocks:
                found[str(index)] = _unmerged(output).contiguous()
        features = network.read_out(output.tokens, output.sizes, network.readout)
        return found | {"features": features, "logits": network.logits(features)}


def normalised(tokens: Tensor) -> Tensor:
    """As the next block reads them. The few huge tokens then count no more than the rest."""
    return functional.layer_norm(tokens.float(), tokens.shape[-1:])


def _unmerged(output: BlockOutput) -> Tensor:
    """A token for every patch, even if the teacher itself merges."""
    tokens = normalised(output.tokens)
    return tokens if output.members is None else output.members.mT @ tokens
