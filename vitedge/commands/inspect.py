"""`inspect`: what a model holds, and what goes on inside it."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Unpack

import torch
from torch import Tensor

from vitedge.commands.arguments import as_path, model_spec
from vitedge.commands.options import InspectOptions, PathLike, takes_options
from vitedge.data.folders import ImageFile, batches, check_readable, clips_as_frames, with_bit_depth
from vitedge.data.layouts import unscored_side
from vitedge.data.roles import draw
from vitedge.measure.results import INSPECTION_FILE, INSPECTION_PAGE, Inspection, Rollout
from vitedge.models.card import public_name
from vitedge.models.model import Model
from vitedge.models.vit import ViT
from vitedge.pipeline import inspection
from vitedge.pipeline.analysis import as_seen, short_name
from vitedge.pipeline.inspection import (
    block_summaries,
    filter_components,
    find_outliers,
    head_importances,
    position_similarity,
)
from vitedge.pipeline.run_folder import check_out
from vitedge.report.inspection_page import render_inspection
from vitedge.report.privacy import private_twin
from vitedge.report.terminal import print_inspection, print_json
from vitedge.support.files import write_text
from vitedge.support.messages import VitedgeError

ROLLOUTS = 8
BATCH_SIZE = 2


@takes_options
def inspect_model(model: PathLike, **options: Unpack[InspectOptions]) -> Inspection:
    """With `data`, also run it on `limit` of those images. With `out`, write a page and JSON there.

    A private twin of the page shows some of them. Without `images`, no file does.
    """
    data, out = as_path(options["data"]), as_path(options["out"])
    if out:
        check_out(out)
    drawn = _drawn(data, options["label_column"], options["limit"]) if data else []
    # Counts need only the architecture; all the rest would mean nothing on random weights.
    loaded = (spec := model_spec(model, options)).load(or_architecture=not (data or out))
    if drawn:
        spec.warn_of_assumed(loaded.card, loaded.knows_its_size)
    loaded.card.preprocessing = with_bit_depth(loaded.card.preprocessing, drawn)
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
        _add_activations(loaded, drawn, found)
    found.rollouts = found.rollouts if options["images"] else []
    if out:
        seen = [as_seen(image.path, found.preprocessing) for image in drawn[: len(found.rollouts)]]
        render = partial(render_inspection, filters=None if filters is None else filters.numpy())
        source = found.source.model_copy(update={"name": public_name(found.source.name)})
        shared = found.model_copy(update={"rollouts": [], "source": source})
        write_text(out / INSPECTION_PAGE, render(shared, seen=[]))
        private_twin(out / INSPECTION_PAGE).unlink(missing_ok=True)
        if seen:
            write_text(private_twin(out / INSPECTION_PAGE), render(found, seen=seen))
        write_text(out / INSPECTION_FILE, found.model_dump_json() + "\n")
    return found


def _drawn(data: Path, label_column: str | None, limit: int) -> list[ImageFile]:
    """Of a split folder only the training side, as a reader will choose settings by this."""
    return draw(clips_as_frames(draw(unscored_side(data, label_column), limit)), limit)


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


def _add_activations(model: Model, images: Sequence[ImageFile], found: Inspection) -> None:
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
        for total, block in zip(totals, inspection.block_attentions(network, batch), strict=True):
            total += inspection.attention_distance(block, structure).sum(0)
            flow = inspection.extend_rollout(flow, block) if len(shares) < ROLLOUTS else None
        shares += [] if flow is None else list(inspection.patch_shares(flow, structure))
    found.attention_distance_px = [(total / len(images)).tolist() for total in totals]
    found.rollouts = [
        Rollout(file=short_name(image), shares=grid.double().round(decimals=6).tolist())
        for image, grid in zip(images, shares, strict=False)
    ]
    if model.card.labels:  # importance is to an answer
        found.head_importance = head_importances(model, pixels("Weighing heads"))


def inspect_command(as_json: bool, **given: Any) -> None:
    found = inspect_model(**given)
    if as_json:
        print_json(found)
    else:
        print_inspection(found, given["out"])
