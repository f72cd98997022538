"""Where a ViT's attention goes: how far each head looks, and which patches reach the answer."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from vitedge.calibrate.hooks import forward_hooks
from vitedge.models.structure import ViTStructure
from vitedge.models.vit import ViT


@dataclass(frozen=True)
class BlockAttention:
    """One block's attention, as `scores` (batch, heads, tokens, tokens) before the softmax.

    `entering` and `leaving` (batch, tokens, first tokens) are 1 for each token's members.
    """

    scores: Tensor
    entering: Tensor
    leaving: Tensor


@torch.no_grad()
def block_attentions(network: ViT, pixels: Tensor) -> Iterator[BlockAttention]:
    made: dict[str, Tensor] = {}
    count = network.structure.token_counts()[0]
    members, sizes = torch.eye(count).expand(len(pixels), -1, -1), None
    layers = {name: layer for name, layer in network.linears() if name.endswith(("query", "key"))}
    with forward_hooks(layers, lambda name, _, out: made.update({name.rpartition(".")[2]: out})):
        for block, stage in zip(network.blocks, network.block_outputs(pixels), strict=True):
            query, key = block.by_head(made["query"]), block.by_head(made["key"])
            scores = query @ key.mT * block.head_width**-0.5
            scores += 0 if sizes is None else sizes.log()[:, None, None]
            leaving = members if stage.members is None else stage.members
            yield BlockAttention(scores, members, leaving)
            members, sizes = leaving, stage.sizes


def attention_distance(attention: BlockAttention, structure: ViTStructure) -> Tensor:
    """Mean attention distance (Dosovitskiy et al., 2021): (batch, heads), in pixels.

    Two merged tokens are as far apart as their patches are on average.
    """
    prefix = structure.prefix_tokens
    places = torch.cartesian_prod(*map(torch.arange, structure.grid)) * float(structure.patch_size)
    members = attention.entering[:, prefix:, prefix:]
    shares = functional.normalize(members, p=1, dim=2)
    apart = shares @ (places[:, None] - places).norm(dim=2) @ shares.mT
    reach: Tensor = (attention.scores[:, :, prefix:, prefix:].softmax(3) * apart[:, None]).sum(3)
    return (reach * functional.normalize(members.sum(2), p=1, dim=1)[:, None]).sum(2)


def extend_rollout(flow: Tensor | None, attention: BlockAttention) -> Tensor:
    """(batch, tokens, first tokens): what each token draws on after one more block.

    This is attention rollout (Abnar and Zuidema, 2020), which here also follows merged tokens.
    """
    flow = attention.entering if flow is None else flow
    flow = (flow + attention.scores.softmax(3).mean(1) @ flow) / 2
    return functional.normalize(attention.leaving @ attention.entering.mT, p=1, dim=2) @ flow


def patch_shares(flow: Tensor, structure: ViTStructure) -> Tensor:
    """(batch, rows, columns): each patch's part in the tokens that the classifier reads."""
    read = flow[:, : structure.last_tokens, structure.prefix_tokens :].mean(1)
    return functional.normalize(read, p=1, dim=1).reshape(-1, *structure.grid)
