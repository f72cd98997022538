"""Running many subnets over the same images, as cheaply as can be."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from vitedge.data.batches import batches
from vitedge.data.folders import ImageFile
from vitedge.models.model import Model
from vitedge.models.vit import Block, ViT
from vitedge.outputs.kind import OutputKind
from vitedge.training.distributed import best_device, has_fast_bf16
from vitedge.training.features import images_at_once, logits_of

_Flow = tuple[Tensor, Tensor | None]


def trial_logits(models: Sequence[Model], images: Sequence[ImageFile], description: str) -> Tensor:
    """(models, images, classes). Each model starts where it parts from the first of its size."""
    if not models[0].network.has_tokens:
        return torch.stack([logits_of(model, images) for model in models])
    found: dict[int, Tensor] = {}
    for preprocessing in dict.fromkeys(model.card.preprocessing for model in models):
        places = [at for at, each in enumerate(models) if each.card.preprocessing == preprocessing]
        with _running([models[at] for at in places]) as networks:
            size = 2 * images_at_once(preprocessing)
            loaded = map(torch.from_numpy, batches(images, preprocessing, size, description))
            parts = [_logits(networks, pixels.to(best_device())) for pixels in loaded]
        found |= zip(places, torch.cat(parts, dim=1), strict=True)
    return torch.stack([found[at] for at in range(len(models))])


def steady_divergences(output: OutputKind, original: Tensor, logits: Tensor) -> Tensor:
    """(models, images), on the scale of the KL divergence, but with far less noise.

    One image near a decision boundary can be most of a divergence, so each is blended with the
    squared error of the logits, which no image dominates.
    """
    exact = torch.stack([output.divergence(original, each) for each in logits]).clamp(min=0)
    blended = (exact * output.squared_errors(original, logits)).sqrt()
    ratios = exact.sum(1) / blended.sum(1)
    return blended * ratios.nanmedian().nan_to_num(1, 1)


@contextmanager
def _running(models: Sequence[Model]) -> Iterator[list[ViT]]:
    device = best_device()
    networks = [model.vit.to(device) for model in models]
    try:
        with torch.no_grad(), torch.autocast(device.type, torch.bfloat16, has_fast_bf16()):
            yield networks
    finally:
        for network in networks:
            network.cpu()


def _logits(networks: Sequence[ViT], pixels: Tensor) -> Tensor:
    start: _Flow = networks[0].embedded(pixels), None
    shared: dict[tuple[Block, ...], _Flow] = {}
    found = []
    for network in networks:
        flow, blocks = start, tuple(network.blocks)
        for depth, block in enumerate(blocks[:-1], start=1):
            flow = shared.get(blocks[:depth]) or block(*flow)
            if network is networks[0]:
                shared[blocks[:depth]] = flow
        tokens, sizes = blocks[-1](*flow, network.last_tokens)
        with torch.autocast(pixels.device.type, enabled=False):
            found.append(network.logits(network.read_out(tokens, sizes, network.readout)))
    return torch.stack(found).cpu()
