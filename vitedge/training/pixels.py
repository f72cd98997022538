"""Teaching a segmenter: its head on a sample of patches, and then its blocks on whole masks.

An image with no mask gets its teacher's, as a pseudo-label (Lee, 2013). Those are model-labelled.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from vitedge.data.class_masks import with_class_masks
from vitedge.data.folders import ImageFile
from vitedge.data.roles import draw
from vitedge.models.card import Card
from vitedge.models.model import Model
from vitedge.models.vit import ViT
from vitedge.runtime.cache import keep_in_use
from vitedge.runtime.inputs.tiles import Tiles
from vitedge.runtime.machine import prefetch
from vitedge.runtime.maps import NO_CLASS, ClassMap
from vitedge.support.cache import stored_image
from vitedge.support.messages import track
from vitedge.tasks.metrics import MIOU
from vitedge.tasks.segmentation import classes_of
from vitedge.tasks.task import ClassWeights
from vitedge.training.distributed import has_fast_bf16, has_usable_gpu
from vitedge.training.features import outputs, running
from vitedge.training.front import LastLayers
from vitedge.training.lesson import Lesson, TruthOf
from vitedge.training.loop import train
from vitedge.training.problem import Problem
from vitedge.training.settings import Effort, Training, View, parameter_groups

# A head is fitted on so many images, and on patches of them that hold so many values in all.
HEAD_IMAGES, HEAD_VALUES = 64, 60_000_000
HEAD_STEPS, HEAD_ROWS, HEAD_RATE, HEAD_DECAY = 200, 1024, 0.15, 0.1
VIT_RATE, CNN_RATE = 4e-4, 1e-3
# `finetune` trains on so many views in all: on a GPU, a CPU with bfloat16, and another.
VIEWS_IN_ALL, EPOCHS = (20_000, 3200, 1600), (1, 60)
BLOCKS_ON_A_CPU, VIEWS_ON_A_CPU = 4, 4


class PixelLesson(Lesson):
    def teach(
        self, problem: Problem, effort: Effort, name: str, stops_early: bool
    ) -> dict[str, Any]:
        """A user's own segmenter may have no linear head. It trains as it is."""
        model, card, fit, held = self.model, self.model.card, problem.labelled, list[ImageFile]()
        if stops_early and effort.blocks != 0:
            fit, held = problem.to_stop_early()
        weights = card.task.class_weights(
            effort.class_weights, torch.tensor(card.truth(fit)), card.labels
        )
        head = model.network.classifier()
        if effort.blocks == 0 or (head and not head[1].weight.any()):
            fit_pixel_head(model, draw(fit, HEAD_IMAGES), weights, effort)
        if effort.blocks == 0:
            return {"images": min(len(fit), HEAD_IMAGES)}
        card.trained_on = sorted({*card.trained_on, *card.probed_on, *(x.digest for x in fit)})
        card.probed_on, objective = [], PixelTeaching(model, effort, weights, fit, held)
        best = train(objective, fit, held, name, problem.workspace)
        return {"images": len(fit), "best_epoch": best}

    def fit_head(self, problem: Problem, weights: ClassWeights, penalty: float | None) -> None:
        """It has no closed form, and so no penalty."""
        self.teach(problem, Effort(blocks=0, class_weights=weights), "teach", stops_early=False)

    def learn_from(
        self, teacher: Model, labelled: Sequence[ImageFile], asked: Sequence[ImageFile]
    ) -> list[ImageFile]:
        """The teacher's logits would be too large to keep."""
        known = set(labelled)
        return [*labelled, *masked_by(teacher, [image for image in asked if image not in known])]

    def truth_of(self, images: Sequence[ImageFile], settings: Training) -> TruthOf:
        return lambda view, grid: class_shares(view, self.model.card, settings, grid)

    def small_classes(self, images: Sequence[ImageFile]) -> list[str]:
        """One image holds many patches of a class."""
        return []

    def usual_effort(self, images: int, given: Effort) -> Effort:
        has_gpu = has_usable_gpu()
        views = VIEWS_IN_ALL[0 if has_gpu else 1 if has_fast_bf16() else 2]
        usual = {"epochs": min(max(round(views / images), EPOCHS[0]), EPOCHS[1])}
        return given.by_default(
            usual | ({} if has_gpu else {"blocks": BLOCKS_ON_A_CPU, "views": VIEWS_ON_A_CPU})
        )


def class_shares(view: View, card: Card, settings: Training, grid: Sequence[int]) -> Tensor:
    """(classes, rows, columns): how much of each cell of the view each class covers."""
    framing, count = card.preprocessing, len(card.labels)
    whole = Image.fromarray(classes_of(view.image, card.labels))
    mask = view.moved(framing.region(whole, str(view.image.path)), framing, settings)
    seen = replace(framing, roi=None, tile=None).geometry(mask.size).seen
    height, width = framing.size
    framed = np.array(
        mask.transform((width, height), Image.Transform.EXTENT, seen, fillcolor=NO_CLASS)
    )
    rows, columns = np.arange(height) * grid[0] // height, np.arange(width) * grid[1] // width
    cells = (rows[:, None] * grid[1] + columns) * (count + 1) + np.minimum(framed, count)
    counts = np.bincount(cells.ravel(), minlength=math.prod(grid) * (count + 1)).reshape(*grid, -1)
    shares = counts[..., :count] / counts.sum(2, keepdims=True).clip(1)
    return torch.from_numpy(shares.astype(np.float32)).movedim(2, 0)


def fit_pixel_head(
    model: Model, images: Sequence[ImageFile], weights: Tensor, settings: Training
) -> None:
    """By logistic regression, from the head that it has. Least squares would lose rare classes."""
    (_, head), card, random = model.head, model.card, torch.Generator().manual_seed(settings.seed)
    features, truth = _sampled_patches(model, images, settings, random)
    mean, spread = features[::8].float().mean(0), features[::8].float().std(0, correction=0)
    # So scaled, one rate suits any backbone.
    spread = (spread + spread.mean() / 5 + 1e-6) * len(spread) ** 0.5
    weight = (head.weight * spread).requires_grad_()
    bias = (head.bias + head.weight @ mean).requires_grad_()
    rate = HEAD_RATE / (10 if head.weight.any() else 1)
    optimiser = torch.optim.Adam([weight, bias], rate)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, HEAD_STEPS)
    for _ in track(range(HEAD_STEPS), "Fitting the head", "steps"):
        rows = torch.randint(len(features), [HEAD_ROWS], generator=random)
        wanted = truth[rows].float() * weights[:, None]
        with torch.enable_grad():
            logits = functional.linear((features[rows] - mean) / spread, weight, bias)
            optimiser.zero_grad()
            torch.autograd.backward(card.task.loss(logits.view(wanted.shape), wanted).mean())
        optimiser.step()
        schedule.step()
    weight = weight.detach() / spread
    model.network.set_classifier(weight, bias.detach() - weight @ mean)
    card.probed_on = sorted({image.digest for image in images})
    card.note_fitted(card.probed_on)


def _sampled_patches(
    model: Model, images: Sequence[ImageFile], settings: Training, random: torch.Generator
) -> tuple[Tensor, Tensor]:
    """What the head reads of each, and (patches, classes, cells) the shares that it should give."""
    views, framing, (_, head) = [*map(View, images)], model.card.preprocessing, model.head
    most = max(HEAD_VALUES // (head.in_features + head.out_features) // len(views), 1)
    cells, features, truth = math.isqrt(head.out_features // len(model.card.labels)), [], []

    def load(view: View) -> np.ndarray:
        return framing.normalised(view.picture(framing, settings))

    maps = outputs(
        model, views, model.network.features, "Reading features", bool(model.scheme), load
    )
    for found, view in zip(maps, views, strict=True):
        shares = class_shares(view, model.card, settings, [cells * x for x in found.shape[:2]])
        by_patch = functional.pixel_unshuffle(shares, cells).flatten(1).T
        drawn = torch.randperm(len(by_patch), generator=random)[:most]
        features.append(found.flatten(0, 1)[drawn].bfloat16())
        truth.append(torch.unflatten(by_patch[drawn].half(), 1, (len(shares), -1)))
    return torch.cat(features), torch.cat(truth)


class PixelTeaching(LastLayers):
    """Only our ViT can keep its first blocks frozen. A CNN needs all of its layers to adapt."""

    def __init__(
        self,
        model: Model,
        effort: Effort,
        weights: Tensor,
        fit: Sequence[ImageFile],
        held: Sequence[ImageFile],
    ) -> None:
        is_vit = isinstance(model.network, ViT)
        whole = {
            "blocks": None,
            "views": None,
            "precision": "fp32" if not has_usable_gpu() else effort.precision,
        }
        super().__init__(model, effort if is_vit else effort.model_copy(update=whole))
        self._weights, self._rate = weights[:, None, None], VIT_RATE if is_vit else CNN_RATE
        with torch.no_grad():
            grid = self.network(torch.zeros(1, 3, *model.card.preprocessing.size)).shape[2:]
        self._shares = partial(class_shares, card=model.card, settings=effort, grid=tuple(grid))
        self.measure = MIOU.title
        self.cache_front(fit, held)

    def groups(self) -> list[dict[str, Any]]:
        return parameter_groups(self.network, self.settings, self._rate)

    def inputs(self, view: View) -> tuple[np.ndarray, ...]:
        return *super().inputs(view), self._shares(view).numpy()

    def forward(self, views: Sequence[View], *inputs: Tensor) -> Tensor:
        truth = inputs[1] * self._weights.to(inputs[1].device)
        return self.task.loss(self.run(inputs[0])[1], truth, self.effort.label_smoothing)

    def validate(self, views: Sequence[View], *inputs: Tensor) -> Tensor:
        """The areas that a tally has, but in cells."""
        logits, true = self.run(inputs[0])[1], inputs[1]
        said = torch.zeros_like(true).scatter_(1, logits.argmax(1, keepdim=True), 1)
        return torch.cat([said * true, true, said * true.sum(1, keepdim=True)], 1).sum((2, 3))

    def validation_metrics(self, rows: Tensor, images: Sequence[ImageFile]) -> tuple[float, float]:
        """Its loss is the mIoU that is missing, as cross-entropy rises long before that does."""
        points = MIOU.points(self.task.outcomes(rows.numpy(), rows.numpy()))
        return 1 - points / 100, points


def class_maps(model: Model, images: Sequence[ImageFile], doing: str) -> Iterator[ClassMap]:
    """As its bundle would give them."""
    framing = model.card.preprocessing

    def load(image: ImageFile) -> tuple[Tiles, tuple[int, int]]:
        picture = framing.decode(image.path)
        return Tiles.of(framing.region(picture, str(image.path)), framing), picture.size

    with running(model, model.network, model.scheme is not None) as run:
        for tiles, size in track(prefetch(load, images), doing, "images", len(images)):
            logits = [run(pixels[None])[0].numpy() for pixels in tiles]
            whole = tiles.blended(logits) if framing.tile else logits[0]
            yield ClassMap(whole, framing.geometry(size))


def masked_by(teacher: Model, images: Sequence[ImageFile]) -> list[ImageFile]:
    keep_in_use("datasets")
    maps = class_maps(teacher, images, "Labelling images")
    pairs = [(image, stored_image(x.picture())) for x, image in zip(maps, images, strict=True)]
    table = [(name, at) for at, name in enumerate(teacher.card.labels)]
    return with_class_masks(pairs, table) if pairs else []
