"""Looking inside a model: its blocks, embeddings, attention, outliers and sensitivities."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from vitedge.measure.results import BlockSummary, LayerSensitivity, Outliers, PositionSimilarity
from vitedge.models.model import Model
from vitedge.models.network import ViTStructure
from vitedge.models.quantization import CPU_SCHEME, LayerQuantization, QuantLinear
from vitedge.models.vit import ViT
from vitedge.passes.cut import DropBlocks
from vitedge.passes.sensitivity import (
    effect_of,
    forward_hooks,
    layer_outputs,
    observe_inputs,
    sensitivities,
)

ANCHORS_A_SIDE = 7
COMPONENTS = 28
OUTLYING = 6
TINY = 1e-12
# The noise's spread, as a share of that of the layer's output.
NOISE = 0.1


def block_summaries(model: Model, passes: Sequence[dict[str, Any]] = ()) -> list[BlockSummary]:
    """`passes` are the resolved ones that made it."""
    if not isinstance(model.network, ViT):
        return []
    structure, blocks = model.network.structure, model.network.blocks
    counts, macs = structure.token_counts(), structure.block_macs(trimmed=True)
    return [
        BlockSummary(
            heads=block.heads,
            mlp_width=block.fc1.out_features,
            tokens_in=counts[index],
            tokens_out=counts[index + 1],
            origin=origin,
            parameters=sum(parameter.numel() for parameter in block.parameters()),
            gmacs=macs[index] / 1e9,
            ranks=dict(block.structure.ranks.items()),
        )
        for index, (block, origin) in enumerate(
            zip(blocks, _origins(len(blocks), passes), strict=True)
        )
    ]


def _origins(depth: int, passes: Sequence[dict[str, Any]]) -> list[int]:
    removals = [set(step[DropBlocks.name]["remove"]) for step in passes if DropBlocks.name in step]
    origins = list(range(depth + sum(map(len, removals))))
    for gone in removals:
        origins = [origin for place, origin in enumerate(origins) if place not in gone]
    return origins


def position_similarity(network: ViT) -> list[PositionSimilarity]:
    """For patches that are spread evenly over the grid, row by row."""
    grid = network.structure.grid
    directions = functional.normalize(network.positions, dim=1).reshape(*grid, -1)
    spaced = (torch.linspace(0, side - 1, min(side, ANCHORS_A_SIDE)) for side in grid)
    rows, columns = (places.round().int().tolist() for places in spaced)
    return [
        PositionSimilarity(
            row=row,
            column=column,
            cosines=(directions @ directions[row, column]).double().round(decimals=3).tolist(),
        )
        for row in rows
        for column in columns
    ]


def filter_components(network: ViT) -> tuple[Tensor, list[float]]:
    """The leading ones as (components, 3, patch, patch), and each one's share of the variance."""
    filters, patch = network.embed.weight, network.structure.patch_size
    _, spreads, components = torch.linalg.svd(filters - filters.mean(0), full_matrices=False)
    shares = functional.normalize(spreads.square(), p=1, dim=0)
    return components[:COMPONENTS].reshape(-1, 3, patch, patch), shares[:COMPONENTS].tolist()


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


def layer_sensitivities(model: Model, batches: Iterable[Tensor]) -> list[LayerSensitivity]:
    """A float layer is rounded to plain dynamic INT8. `model` is left in float."""
    network = model.vit
    quantized = network.structure.quantized
    rounded = dict(network.linears())
    rounded |= {name: _in_plain_int8(rounded[name]) for name in rounded if name not in quantized}
    model.dequantize()
    exact = dict(network.linears())

    def effects(
        name: str, values: Tensor, gradient: Tensor, images: int
    ) -> list[tuple[str, Tensor]]:
        output = functional.linear(values, exact[name].weight, exact[name].bias)
        rounding = effect_of(rounded[name](values) - output, gradient, images)
        variance = output.flatten(1).var(1, correction=0)  # a pruned layer may have one output
        noise = gradient.flatten(1).square().sum(1) * NOISE**2 * variance
        return [(name, torch.stack([rounding, noise.sqrt()], dim=1))]

    found = sensitivities(layer_outputs(network, exact), model.card.task, batches, effects)

    return [
        LayerSensitivity(name=name, quantized=name in quantized, rounding=rounding, noise=noise)
        for name in exact
        for rounding, noise in [found[name].tolist()]
    ]


def head_importances(model: Model, batches: Iterable[Tensor]) -> list[list[float]]:
    """For silencing each head with no repair: Michel et al. (2019), but squared and unlabelled."""
    blocks = {str(index): block for index, block in enumerate(model.vit.blocks)}

    def effects(
        name: str, values: Tensor, gradient: Tensor, images: int
    ) -> list[tuple[str, Tensor]]:
        block = blocks[name]
        by_channel = (gradient @ block.proj.weight * values).sum(1)
        return [(name, by_channel.reshape(images, block.heads, -1).sum(2))]

    layers = {name: block.proj for name, block in blocks.items()}
    found = sensitivities(layer_outputs(model.network, layers), model.card.task, batches, effects)
    return [found[name].tolist() for name in layers]


def _in_plain_int8(source: nn.Linear) -> QuantLinear:
    layer = QuantLinear(source, LayerQuantization(scheme=CPU_SCHEME, mode="dynamic"))
    layer.weight_scale = CPU_SCHEME.weight_scale(layer.weight)
    return layer
