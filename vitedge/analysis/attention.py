"""Where a ViT's attention goes: how far each head looks, and which patches reach the answer."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from vitedge.models.structure import ViTStructure
from vitedge.models.vit import ViT


@dataclass(frozen=True)
class Look:
    """One block's attention, as `scores` (batch, heads, tokens, tokens) before the softmax.

    `entering` and `leaving` (batch, tokens, first tokens) are 1 where one holds another.
    """

    scores: Tensor
    entering: Tensor
    leaving: Tensor


@torch.no_grad()
def looks(network: ViT, pixels: Tensor) -> Iterator[Look]:
    made: dict[nn.Module, Tensor] = {}
    count = network.structure.token_counts()[0]
    holds, sizes = torch.eye(count).expand(len(pixels), -1, -1), None
    with ExitStack() as hooks:
        for layer in (each for block in network.blocks for each in (block.query, block.key)):
            hooks.enter_context(
                layer.register_forward_hook(lambda at, _, out: made.update({at: out}))
            )
        for block, stage in zip(network.blocks, network.stages(pixels), strict=True):
            query, key = (block.by_head(made.pop(layer)) for layer in (block.query, block.key))
            scores = query @ key.mT * block.head_width**-0.5
            scores += 0 if sizes is None else sizes.log()[:, None, None]
            leaving = holds if stage.holds is None else stage.holds
            yield Look(scores, holds, leaving)
            holds, sizes = leaving, stage.sizes


def attention_distance(look: Look, structure: ViTStructure) -> Tensor:
    """(batch, heads), in pixels, among the patch tokens alone.

    Two merged tokens are as far apart as their patches are on average.
    """
    prefix = structure.prefix_tokens
    places = torch.cartesian_prod(*map(torch.arange, structure.grid)) * float(structure.patch_size)
    holds = look.entering[:, prefix:, prefix:]
    shares = functional.normalize(holds, p=1, dim=2)
    apart = shares @ (places[:, None] - places).norm(dim=2) @ shares.mT
    reach: Tensor = (look.scores[:, :, prefix:, prefix:].softmax(3) * apart[:, None]).sum(3)
    return (reach * functional.normalize(holds.sum(2), p=1, dim=1)[:, None]).sum(2)


def rolled_on(flow: Tensor | None, look: Look) -> Tensor:
    """(batch, tokens, first tokens): what each token draws on after one more block.

    This is Abnar and Zuidema's rollout, with half for the residual path.
    """
    flow = look.entering if flow is None else flow
    flow = (flow + look.scores.softmax(3).mean(1) @ flow) / 2
    return functional.normalize(look.leaving @ look.entering.mT, p=1, dim=2) @ flow


def patch_shares(flow: Tensor, structure: ViTStructure) -> Tensor:
    """(batch, rows, columns): each patch's part in the tokens that the classifier reads."""
    read = flow[:, : structure.last_tokens, structure.prefix_tokens :].mean(1)
    return functional.normalize(read, p=1, dim=1).reshape(-1, *structure.grid)
