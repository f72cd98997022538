"""Token merging and pruning, after ToMe (Bolya et al., 2023) and EViT (Liang et al., 2022).

As in EViT, the class token's attention ranks the tokens, but ours discounts any that a stronger
one resembles. As in ToMe, tokens merge by size, but ours go to their nearest kept token, with no
bipartite matching, and keep their length. `deploy/vit_graph.py` writes the same steps as
ONNX; change the two together.

A first cut may instead merge within local windows, as ALGM (Norouzi et al., 2024) does. Ours keeps
a fixed count, and merges single tokens where that merges whole windows.
"""

import torch
from torch import Tensor
from torch.nn import functional

from vitedge.models.network import TokenReduction

# Keeps exact copies ranked by their attention, where they would otherwise all score zero.
MIN_NOVELTY = 1e-3
TINY = 1e-12
# Far above any patch's score, and still exact in half precision.
PREFIX_SCORE = 1024.0


def reduce_tokens(
    tokens: Tensor,
    sizes: Tensor | None,
    attention: Tensor,
    keys: Tensor,
    reduction: TokenReduction,
    prefix_tokens: int,
    moves: list[Tensor] | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The tokens that remain, prefix first, and how many patches each stands for.

    `attention` (batch, tokens) is the class token's, and `keys` are summed over heads. `moves`
    gains (batch, tokens before) the place that each token went to, or -1 if it was pruned.
    """
    if tokens.dtype in (torch.float16, torch.bfloat16):
        # Norms and similarities square the tokens, which overflows in half precision.
        wide = tokens.float(), sizes, attention.float(), keys.float()
        reduced, sizes = reduce_tokens(*wide, reduction, prefix_tokens, moves)
        return reduced.to(tokens.dtype), sizes
    weights = torch.ones_like(attention) if sizes is None else sizes
    with torch.no_grad():
        scores = _scores(attention, keys, weights, prefix_tokens)
        order = scores.argsort(dim=1, descending=True, stable=True)
    count = prefix_tokens + reduction.keep
    kept, dropped = order[:, :count], order[:, count:]
    if reduction.method == "prune":
        _note_moves(moves, order, torch.full_like(dropped, -1))
        return _rows(tokens, kept), None if sizes is None else sizes.gather(1, kept)
    joined = _likest(_rows(tokens, kept), _rows(tokens, dropped), prefix_tokens)
    _note_moves(moves, order, joined)
    return merge_tokens(tokens, weights, kept, dropped, joined)


def merge_in_windows(
    tokens: Tensor, reduction: TokenReduction, prefix_tokens: int, moves: list[Tensor] | None
) -> tuple[Tensor, Tensor]:
    """Those that are most like the first of their window join that one."""
    firsts, places, leads = (
        each.to(tokens.device) for each in windows(tokens.shape[1], reduction, prefix_tokens)
    )
    with torch.no_grad():
        directions = functional.normalize(tokens.float(), dim=2, eps=TINY)
        scores = leads - (directions * directions[:, firsts]).sum(2)
        order = scores.argsort(dim=1, descending=True, stable=True)
    kept, dropped = order.tensor_split([prefix_tokens + reduction.keep], dim=1)
    _note_moves(moves, order, places[dropped])
    weights = torch.ones_like(scores)
    merged, sizes = merge_tokens(tokens.float(), weights, kept, dropped, places[dropped])
    return merged.to(tokens.dtype), sizes


def windows(tokens: int, reduction: TokenReduction, prefix_tokens: int) -> tuple[Tensor, ...]:
    """For each token: the first of its window, where that will stand, and a score that puts it so.

    Each prefix token is a window of its own.
    """
    assert reduction.columns
    patch = (own := torch.arange(tokens)) - prefix_tokens
    row, column = patch // reduction.columns, patch % reduction.columns
    firsts = own.where(own < prefix_tokens, own - row % 2 * reduction.columns - column % 2)
    is_first = firsts == own
    return firsts, (is_first.cumsum(0) - 1)[firsts], is_first * (tokens + 2.0 - own)


def _note_moves(moves: list[Tensor] | None, order: Tensor, joined: Tensor) -> None:
    if moves is not None:
        stayed = torch.arange(order.shape[1] - joined.shape[1], device=order.device)
        places = torch.cat([stayed.expand(len(order), -1), joined], dim=1)
        moves.append(places.gather(1, order.argsort(1)))


def prefix_scores(tokens: int, prefix_tokens: int, device: torch.device | None = None) -> Tensor:
    """Added to the scores, it ranks the prefix tokens first and in their order."""
    return PREFIX_SCORE * (prefix_tokens - torch.arange(tokens, device=device)).clamp(min=0)


def merge_tokens(
    tokens: Tensor, sizes: Tensor, kept: Tensor, dropped: Tensor, joined: Tensor
) -> tuple[Tensor, Tensor]:
    """Average each dropped token, by size, into the kept one that it has `joined`."""
    targets, sources = _rows(tokens, kept), _rows(tokens, dropped)
    target_sizes, source_sizes = sizes.gather(1, kept)[..., None], sizes.gather(1, dropped)[:, None]
    target_norms = targets.norm(dim=2, keepdim=True)
    places = torch.arange(kept.shape[1], device=kept.device)[:, None]
    inflow = (joined[:, None] == places) * source_sizes
    new_sizes = target_sizes + inflow.sum(2, keepdim=True)
    merged = target_sizes * targets + inflow @ sources
    # An average is shorter than its parts, which later blocks would take for a weaker signal.
    lengths = (target_sizes * target_norms + inflow @ sources.norm(dim=2, keepdim=True)) / new_sizes
    return functional.normalize(merged, dim=2, eps=TINY) * lengths, new_sizes[..., 0]


@torch.no_grad()
def _likest(targets: Tensor, sources: Tensor, prefix_tokens: int) -> Tensor:
    """(batch, sources): the patch token among the targets that each is most like."""
    similarity = targets @ sources.mT / (targets.norm(dim=2, keepdim=True) + TINY)
    chosen: Tensor = similarity[:, prefix_tokens:].argmax(1) + prefix_tokens
    return chosen


def _scores(attention: Tensor, keys: Tensor, sizes: Tensor, prefix_tokens: int) -> Tensor:
    """A token is worth keeping if it draws attention and no stronger token resembles it."""
    first = prefix_scores(attention.shape[1], prefix_tokens, attention.device)
    strength = (attention * sizes).sqrt() * (first == 0)
    directions = functional.normalize(keys, dim=2, eps=TINY)
    is_stronger = strength[:, None, :] > strength[:, :, None]
    resemblance = (directions @ directions.mT * is_stronger).amax(2)
    return strength * (1 + MIN_NOVELTY - resemblance) + first


def _rows(tokens: Tensor, indices: Tensor) -> Tensor:
    return tokens.take_along_dim(indices[..., None], dim=1)
