"""Running a frozen model over images: for features, answers, or the framing that suits it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from safetensors.torch import load, save
from torch import Tensor

from vitedge.data.folders import ImageFile, batches
from vitedge.data.roles import balanced_draw
from vitedge.models.framing import USUAL_LEVELS, Framing, flag_values
from vitedge.models.model import Answers, Model, weights_sha256
from vitedge.runtime.inputs.preprocessing import Preprocessing
from vitedge.support.cache import Cache
from vitedge.support.messages import VitedgeError, log
from vitedge.training.distributed import FastProducts, best_device, has_fast_bf16, within_gpu_memory

# Small images go in larger batches, as each batch has to load all of the weights.
PIXELS_AT_ONCE = 6 * 224**2
MAX_AT_ONCE = 64
IMAGES = 128
USUAL_RESIZES = "squash", "crop", "crop:0.875"
# Another framing must lower the loss by so many standard errors.
CLEARLY = 2.0


def images_at_once(preprocessing: Preprocessing) -> int:
    height, width = preprocessing.size
    return min(max(PIXELS_AT_ONCE // height // width, 1), MAX_AT_ONCE)


@contextmanager
def running(
    model: Model, run: Callable[[Tensor], Tensor], is_exact: bool
) -> Iterator[Callable[[np.ndarray], Tensor]]:
    """`run`, which uses the model's network, as a function of a batch and on the best device.

    Unless it `is_exact`, it runs in bfloat16 where that is fast.
    """
    device, is_half = best_device(), not is_exact and has_fast_bf16()

    @torch.no_grad()
    def on_device(pixels: np.ndarray) -> Tensor:
        with (
            within_gpu_memory(),
            FastProducts(),
            torch.autocast(device.type, torch.bfloat16, is_half),
        ):
            # Convolutions are far faster with the channels last.
            given = torch.from_numpy(pixels).to(device, memory_format=torch.channels_last)
            rows = run(given).float().cpu()
        if not rows.isfinite().all():
            raise VitedgeError(
                f"{model.card.source.name} gives NaN or infinite values. Check its weights."
            )
        return rows

    try:
        with within_gpu_memory():
            model.network.to(device)
        yield on_device
    finally:
        model.network.cpu()


def outputs(
    model: Model,
    items: Sequence[Any],
    run: Callable[[Tensor], Tensor],
    description: str,
    is_exact: bool = True,
    load: Callable[[Any], np.ndarray] | None = None,
) -> Iterator[Tensor]:
    """What `run` gives for each image, or for what `load` takes."""
    preprocessing = model.card.preprocessing
    with running(model, run, is_exact) as on_device:
        for pixels in batches(
            items, preprocessing, images_at_once(preprocessing), description, load
        ):
            yield from on_device(pixels)


def logits_of(model: Model, images: Sequence[ImageFile], is_exact: bool = True) -> Tensor:
    return torch.stack([*outputs(model, images, model.network, "Reading answers", is_exact)])


def head_inputs(model: Model, images: Sequence[ImageFile]) -> Tensor:
    """What the classifier reads. It is cached for each image, whatever the classifier is.

    Only a quantized model runs exactly. bfloat16 moves the features too little to change a head.
    """
    network, is_exact = model.network, model.scheme is not None
    name = "head" if not model.card.labels and not network.classifier() else model.head[0]
    shape = network.structure.model_dump(exclude={"classes": True, "quantized": {name}})
    body = shape, weights_sha256(network, without=f"{name}.")
    return _cached_outputs(model, images, network.features, body, is_exact)


def answers_of(teacher: Model, images: Sequence[ImageFile]) -> Answers:
    """The features of the images that its own head was fitted on are at hand already."""
    network, probed = teacher.network, set(teacher.card.probed_on)
    known = [image for image in images if image.digest in probed]
    others, parts = [image for image in images if image.digest not in probed], []
    if known:
        features = head_inputs(teacher, known)
        parts.append(torch.cat([teacher.head[1](features), features], dim=1))
    if others:

        def run(pixels: Tensor) -> Tensor:
            features, logits = network.features_and_logits(pixels)
            return torch.cat([logits.float(), features.float()], dim=1)

        whole = network.structure.model_dump(), weights_sha256(network)
        parts.append(_cached_outputs(teacher, others, run, whole, False))
    if not parts:
        return Answers()
    rows, width = torch.cat(parts), teacher.width
    return Answers([*known, *others], rows[:, :width], rows[:, width:]).of(images)


def _cached_outputs(
    model: Model,
    images: Sequence[ImageFile],
    run: Callable[[Tensor], Tensor],
    key: object,
    is_exact: bool,
) -> Tensor:
    cache = Cache("features", key, model.card.preprocessing, is_exact)
    found = {image.digest: cache.get(image.digest) for image in images}
    rows = {digest: load(entry)["features"] for digest, entry in found.items() if entry}
    missing = [image for image in images if image.digest not in rows]
    computed = outputs(model, missing, run, "Reading features", is_exact)
    for row, image in zip(computed, missing, strict=True):
        rows[image.digest] = row
        cache.put(image.digest, save({"features": row.contiguous()}))
    return torch.stack([rows[image.digest] for image in images])


def is_open(model: Model, given: Framing) -> bool:
    """Whether its normalisation is a guess, which labelled images could settle."""
    card, is_given = model.card, given.mean is not None or given.std is not None
    return card.framing_is_assumed and bool(card.labels) and not is_given


def settle_framing(model: Model, given: Framing, labelled: Sequence[ImageFile]) -> None:
    """Try the usual normalisations, and then the usual resizes, on images that do not score."""
    card, images = model.card, balanced_draw(labelled, IMAGES)
    truth, guess = torch.tensor(card.truth(images)), card.preprocessing

    def losses(preprocessing: Preprocessing) -> Tensor:
        card.preprocessing = preprocessing
        return card.task.loss(logits_of(model, images), truth)

    best, least = guess, losses(guess)
    levels = [Framing(mean=mean, std=std) for mean, std in USUAL_LEVELS]
    for change in (*levels, *(Framing(resize=each) for each in USUAL_RESIZES if not given.resize)):
        if (other := change.applied_to(best)) != best:
            saved = least - (found := losses(other))
            if saved.mean() > CLEARLY * saved.std() / len(saved) ** 0.5:
                best, least = other, found
    card.preprocessing = best
    if best != guess:
        before, after = flag_values(guess), flag_values(best)
        changed = " ".join(f"--{x} {after[x]}" for x in after if after[x] != before[x])
        log.info(
            "On %d labelled images, the weights do clearly better with %s.", len(images), changed
        )
