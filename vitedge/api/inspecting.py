"""`inspect`: what a model holds, and what goes on inside it."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from vitedge import defaults
from vitedge.analysis.attention import attention_distance, looks, patch_shares, rolled_on
from vitedge.analysis.blocks import block_summaries
from vitedge.analysis.changes import short_name
from vitedge.analysis.embeddings import filter_components, position_similarity
from vitedge.analysis.outliers import find_outliers
from vitedge.analysis.pictures import as_seen
from vitedge.analysis.sensitivity import head_importances
from vitedge.api.arguments import PathLike, as_path, check_counts
from vitedge.data.batches import batches
from vitedge.data.folders import (
    ImageFile,
    check_readable,
)
from vitedge.data.layouts import unscored_side
from vitedge.data.roles import draw
from vitedge.data.stills import as_stills
from vitedge.errors import VitedgeError
from vitedge.files import write_text
from vitedge.measure.anatomy import INSPECTION_FILE, INSPECTION_PAGE, Inspection, Rollout
from vitedge.models.loading import load_model, load_model_or_architecture
from vitedge.models.model import Model
from vitedge.models.vit import ViT
from vitedge.report.inside import render_inspection
from vitedge.run_folder import check_out

ROLLOUTS = 8
BATCH_SIZE = 2


def inspect_model(
    model: PathLike,
    *,
    weights: PathLike | None = None,
    data: PathLike | None = None,
    out: PathLike | None = None,
    limit: int = defaults.INSPECTED_IMAGES,
    images: bool = True,
) -> Inspection:
    """With `data`, also run it on `limit` of those images. With `out`, write a page and JSON there.

    Without `images`, neither shows or names any of them.
    """
    data, out = as_path(data), as_path(out)
    check_counts(limit=limit)
    if out:
        check_out(out)
    drawn = _drawn(data, limit) if data else []
    # Counts need only the architecture; all the rest would mean nothing on random weights.
    loaded = (load_model if data or out else load_model_or_architecture)(model, as_path(weights))
    check_readable(drawn, loaded.card.preprocessing)
    found, network = _counted(loaded), loaded.network
    if not (data or out):
        return found
    if not all(parameter.isfinite().all() for parameter in network.parameters()):
        raise VitedgeError(f"{found.source.name} has NaN or infinite weights. Check its file.")
    loaded.dequantize()
    filters = None
    if isinstance(network, ViT):
        found.position_similarity = position_similarity(network)
        filters, found.filter_variance = filter_components(network)
    if drawn:
        _watch(loaded, drawn, found)
    found.rollouts = found.rollouts if images else []
    if out:
        seen = [as_seen(image.path, found.preprocessing) for image in drawn[: len(found.rollouts)]]
        page = render_inspection(found, None if filters is None else filters.numpy(), seen)
        write_text(out / INSPECTION_PAGE, page)
        write_text(out / INSPECTION_FILE, found.model_dump_json() + "\n")
    return found


def _drawn(data: Path, limit: int) -> list[ImageFile]:
    """Of a split folder only the training side, as a reader will choose settings by this."""
    return draw(as_stills(draw(unscored_side(data), limit)), limit)


def _counted(model: Model) -> Inspection:
    card, network = model.card, model.network
    found = Inspection(
        parameters=model.parameters,
        gmacs=model.gmacs(),
        gmacs_exported=model.gmacs(trimmed=True),
        precision=model.precision,
        classes=len(card.labels),
        preprocessing=card.preprocessing,
        source=card.source,
        steps=[name for step in card.steps for name in step],
        blocks=block_summaries(model, card.steps),
    )
    if isinstance(network, ViT) and (quantized := network.structure.quantized):
        found.float_layers = [name for name, _ in network.linears() if name not in quantized]
    return found


def _watch(model: Model, images: Sequence[ImageFile], found: Inspection) -> None:
    def pixels(description: str) -> Iterator[Tensor]:
        loaded = batches(images, model.card.preprocessing, BATCH_SIZE, description)
        return map(torch.from_numpy, loaded)

    network, found.images = model.network, len(images)
    found.outliers = find_outliers(network, pixels("Seeking outliers"))
    if not isinstance(network, ViT):
        return
    structure = network.structure
    totals, shares = [torch.zeros(block.heads) for block in structure.blocks], list[Tensor]()
    for batch in pixels("Following attention"):
        flow = None
        for total, look in zip(totals, looks(network, batch), strict=True):
            total += attention_distance(look, structure).sum(0)
            flow = rolled_on(flow, look) if len(shares) < ROLLOUTS else None
        shares += [] if flow is None else list(patch_shares(flow, structure))
    found.attention_distance_px = [(total / len(images)).tolist() for total in totals]
    found.rollouts = [
        Rollout(file=short_name(image), shares=grid.double().round(decimals=6).tolist())
        for image, grid in zip(images, shares, strict=False)
    ]
    if network.head:  # importance is to an answer
        found.head_importance = head_importances(network, pixels("Weighing heads"))
