"""What a user could assemble: plain token merging, or a lower resolution, ahead of dynamic INT8.

Each is tuned on the calibration images, by the search's estimate with no margin, which favours it.
"""

import copy
from bisect import bisect_left
from collections.abc import Sequence
from functools import cache

import torch
from torch.nn import functional

from vitedge.data.folders import ImageFile
from vitedge.models.model import Model
from vitedge.recipe_search.estimator import loss_and_error
from vitedge.tasks.metrics import TOP_1
from vitedge.training.distributed import has_fast_bf16
from vitedge.training.features import outputs


class PlainMerging(torch.nn.Module):
    """Token Merging as Bolya et al. describe it: each block merges its `pairs` best matches."""

    def __init__(self, network, pairs: int):
        super().__init__()
        self.network, self.pairs = network, pairs

    def forward(self, pixels):
        network = self.network
        tokens = network.embedded(pixels)
        count, sizes = len(network.starting_tokens()), torch.ones_like(tokens[..., :1])
        for block in network.blocks:
            normed = block.norm1(tokens)
            query, key, value = (
                layer(normed).reshape(-1, count, block.heads, block.head_width).transpose(1, 2)
                for layer in (block.query, block.key, block.value)
            )
            bias = sizes.log()[:, None, None, :, 0].to(query.dtype) if self.pairs else None
            mixed = functional.scaled_dot_product_attention(query, key, value, bias)
            tokens = tokens + block.proj(mixed.transpose(1, 2).flatten(2))
            if pairs := min(self.pairs, (count - 1) // 2):
                tokens, sizes = _merged(tokens, sizes, key.mean(1), pairs)
                count -= pairs
            tokens = tokens + block.fc2(block.activation(block.fc1(block.norm2(tokens))))
        return network.head(network.norm(tokens[:, 0]))


def _merged(tokens, sizes, keys, pairs):
    """The class token stays first, and apart."""
    directions = functional.normalize(keys[:, 1:].float(), dim=2)
    best, partners = (directions[:, ::2] @ directions[:, 1::2].transpose(1, 2)).max(2)
    order = best.argsort(dim=1, descending=True)[..., None]
    going, staying = order[:, :pairs], order[:, pairs:]
    destinations = partners[..., None].gather(1, going)

    def summed(values):
        width, ours, theirs = values.shape[2], values[:, 1::2], values[:, 2::2]
        moved = ours.gather(1, going.expand(-1, -1, width))
        theirs = theirs.scatter_add(1, destinations.expand(-1, -1, width), moved)
        return torch.cat([values[:, :1], ours.gather(1, staying.expand(-1, -1, width)), theirs], 1)

    new_sizes = summed(sizes)
    return summed(tokens * sizes) / new_sizes, new_sizes


def assembled(model: Model, method: str, steps: int) -> Model:
    """`steps` are the pairs merged in each block, or the patches cut from each side."""
    model = copy.deepcopy(model)
    if method == "resolution":
        shape = model.network.structure
        model.resize(tuple(side - steps * shape.patch_size for side in shape.image_size))
    return Model(PlainMerging(model.network, steps * (method == "merging")), model.card)


def tuned(model: Model, method: str, budgets: Sequence[float], images: Sequence[ImageFile]):
    """For each budget, the most steps that stay within it. One step is always taken."""

    @cache
    def logits(steps: int) -> torch.Tensor:
        trial = assembled(model, method, steps)
        with torch.autocast("cpu", torch.bfloat16, has_fast_bf16()):
            return torch.stack(list(outputs(trial, images, trial.network, method))).float()

    def drop(steps: int) -> float:
        return loss_and_error(TOP_1, model.card.task, logits(0), logits(steps))[0]

    shape = model.network.structure
    most = shape.patches // len(shape.blocks) if method == "merging" else shape.grid[0] // 3
    return [
        bisect_left(range(most + 1), True, lo=2, key=lambda n, most=budget: drop(n) > most) - 1
        for budget in budgets
    ]
