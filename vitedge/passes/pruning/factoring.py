"""Low-rank factoring by a layer's outputs, as in AAFM (Yu and Wu, 2023).

A ViT's weights have full rank, but its early activations do not. So a layer becomes two thinner
ones, which keep only the leading principal components of its outputs. Ours factors the query, key
and value as one layer, and weighs each rank by the Fisher information.
"""

import copy
from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from vitedge.calibrate.hooks import forward_hooks
from vitedge.calibrate.sensitivity import sensitivities
from vitedge.calibrate.statistics import Covariance
from vitedge.models.model import Model
from vitedge.models.structure import FACTORABLE, Factorable, ViTStructure
from vitedge.models.vit import Block, linear_from
from vitedge.passes.base import Context
from vitedge.passes.pruning.obs import GRADIENT_IMAGES, TILE
from vitedge.support.progress import track

# A block's index, and a layer in it.
Place = tuple[int, Factorable]
# A narrow model's ranks go in steps of less than a tile, so that its width has this many.
MIN_STEPS = 6


def rank_choices(structure: ViTStructure) -> dict[Place, list[int]]:
    """For each layer that is not factored yet, the ranks that save work, from the highest down."""
    step = min(TILE, max(structure.width // MIN_STEPS, 1))
    choices = {
        (index, name): [*range(step, block.highest_rank(name, structure.width) + 1, step)][::-1]
        for index, block in enumerate(structure.blocks)
        for name in FACTORABLE
        if name not in block.ranks
    }
    return {place: ranks for place, ranks in choices.items() if ranks}


@torch.no_grad()
def covariances(
    model: Model, places: Collection[Place], context: Context
) -> dict[Place, Covariance]:
    """Of the side that has the model's width: the outputs of `fc2`, and the others' inputs.

    They come from the first half of the images, which leaves the rest to judge the ranks.
    """
    network = model.vit
    names = {f"layers.{at}.{'key' if name == 'qkv' else name}": (at, name) for at, name in places}
    found = {place: Covariance(network.structure.width) for place in places}

    def see(name: str, given: Tensor, output: Tensor) -> None:
        found[names[name]].update((output if name.endswith("fc2") else given).flatten(0, 1))

    count = -(-_image_count(context) // 2)
    with forward_hooks({name: network.linear(name) for name in names}, see):
        for pixels in context.images.batches(count, model.card.preprocessing, "Measuring layers"):
            network(pixels)
    return found


@torch.no_grad()
def factor(block: Block, name: Factorable, rank: int, covariance: Covariance) -> nn.Linear:
    """Replace the layer by its two factors, and give the first."""
    parts = ("query", "key", "value") if name == "qkv" else (name,)
    layers: list[nn.Linear] = [getattr(block, part) for part in parts]
    weight = torch.cat([layer.weight for layer in layers])
    bias = torch.cat([layer.bias for layer in layers])
    if name == "fc2":
        mean, axes = covariance.mean, _principal_axes(covariance.matrix(), rank)
    else:
        # The outputs span no more directions than the inputs, so the small problem is solved.
        span, square = torch.linalg.qr(weight)
        mean = weight @ covariance.mean + bias
        axes = span @ _principal_axes(square @ covariance.matrix() @ square.T, rank)
    first = linear_from(axes.T @ weight, axes.T @ (bias - mean))
    if name == "fc2":
        block.fc2, block.fc2_basis = first, linear_from(axes, mean.clone())
        return first
    setattr(block, f"{name}_basis", first)
    for part, rows, means in zip(parts, *(x.chunk(len(parts)) for x in (axes, mean)), strict=True):
        setattr(block, part, linear_from(rows.clone(), means.clone()))
    return first


def rank_divergences(
    model: Model, measured: Mapping[Place, Covariance], context: Context
) -> dict[Place, Tensor]:
    """For each layer, entry r is the divergence that factoring it alone at rank r causes.

    At full rank the factors change nothing, and their gradients show what each component is worth.
    """
    exact, width, firsts = copy.deepcopy(model), model.vit.structure.width, {}
    for index, name in track(list(measured), "Factoring layers"):
        block = exact.vit.blocks[index]
        firsts[f"{index}.{name}"] = factor(block, name, width, measured[index, name])

    def divergences(name: str, values: Tensor, gradient: Tensor, images: int) -> Tensor:
        components = functional.linear(values, firsts[name].weight, firsts[name].bias)
        return (components * gradient).sum(1).flip(1).cumsum(1).square() / 2

    total = _image_count(context)
    count = min(GRADIENT_IMAGES, max(total // 2, 1))
    preprocessing = model.card.preprocessing
    batches = context.images.batches(count, preprocessing, "Weighing ranks", 2, total - count)
    found = sensitivities(exact, firsts, batches, divergences, context.calibration.seed)
    # A lower rank can seem to lose less only by chance.
    return {(at, name): found[f"{at}.{name}"].cummax(0).values.flip(0) for at, name in measured}


def _principal_axes(covariance: Tensor, count: int) -> Tensor:
    axes: Tensor = torch.linalg.eigh(covariance.double()).eigenvectors
    return axes.flip(1)[:, :count].float()


def _image_count(context: Context) -> int:
    return min(context.calibration.pruning_images, len(context.images))
