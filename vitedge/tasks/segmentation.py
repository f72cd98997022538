"""A class for every pixel. The logits are (images, classes, rows, columns), at any resolution.

All figures come from each image's counts, by class, of the pixels that are true, said and both.
Summed, those are the margins and the diagonal of one confusion matrix.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from scipy.special import softmax

from vitedge.data.class_masks import read_classes
from vitedge.data.folders import ImageFile, Legend
from vitedge.data.labels import is_nameless, matching_outputs
from vitedge.data.layouts import Labelling
from vitedge.data.sizes import usual_size
from vitedge.runtime.decoding import Gate, sigmoid
from vitedge.runtime.inputs.preprocessing import Preprocessing
from vitedge.runtime.maps import NO_CLASS, ClassMap, Map
from vitedge.support.messages import InputError, suggestion
from vitedge.tasks.classes import Classes, check_class_weights
from vitedge.tasks.figures import (
    ClassFigures,
    Metrics,
    Outcomes,
    Tallies,
    effective_images,
    finds_one_class,
)
from vitedge.tasks.metrics import MIOU, ious, resampled_weights
from vitedge.tasks.task import SEGMENTATION, TEMPERATURE, ClassWeights, Headed, Size, Task

if TYPE_CHECKING:
    from torch import Generator, Tensor

# Of each side. Two models' agreement is told from a grid of so many pixels.
SAMPLED = 16
# With `balanced`, a class weighs its area to this power. At -1, rare ones would spill over.
RARITY = -0.25
DESCRIBED = 3
# By default. A ViT's time grows faster than its input's area.
MAX_INPUT_PIXELS = 180_000


class Segmentation(Task):
    """`truth` has each class's area. A loss takes, for each cell of the logits, their shares."""

    name, decoder, title, answer = SEGMENTATION, "segments", "segmenter", "map"
    metrics = (MIOU,)
    labelling = Labelling(several=False, is_masks=True)
    supports = frozenset(("class weights", "deepstream"))
    is_dense = True
    # Each trains for minutes, and LR-ASPP was made for the first.
    baselines = Task.baselines[:1]
    # Each image holds thousands of labels, so a step takes few.
    training: ClassVar[dict[str, Any]] = {
        "batch_size": 4,
        "augment": ("flip", "light", "zoom"),
        "layer_decay": 0.8,
        "learning_rate": None,
        "label_smoothing": 0.0,
        "patience": 0,
    }

    def truth(
        self, images: Sequence[ImageFile], labels: Sequence[str], synsets: Sequence[str] | None
    ) -> list[list[int]]:
        found = np.zeros((len(images), NO_CLASS + 1), int)
        for row, image in zip(found, images, strict=True):
            places = _places(image, labels)
            assert image.mask
            np.add.at(row, places[: len(image.mask.areas)], image.mask.areas)
        return list(found[:, : len(labels)].tolist())

    def ticks(self, truth: np.ndarray, labels: int) -> np.ndarray:
        return np.asarray(truth.reshape(-1, labels) > 0)

    def describe(self, answer: Any, labels: Sequence[str]) -> str:
        shares = np.divide(answer, max(sum(answer), 1))
        largest = [at for at in np.argsort(-shares)[:DESCRIBED].tolist() if shares[at]]
        return ", ".join(f"{shares[at]:.0%} {labels[at]}" for at in largest)

    def input_for(self, images: Sequence[ImageFile], framing: Preprocessing) -> Size:
        """The shape of the frames, or of a tile, within the area that is worth its time."""
        width, height = (framing.tile,) * 2 if framing.tile else usual_size(images, framing)
        area = max(min(width * height, MAX_INPUT_PIXELS), math.prod(framing.size))
        scale = math.sqrt(area / (width * height))
        return scale * height, scale * width

    def input_beside(self, original: Preprocessing) -> Size:
        return original.size

    def check_takes_own_metric(self) -> None:
        raise InputError("A segmenter is scored by its mIoU, and takes no function as its metric.")

    def give_head(self, network: Headed, width: int) -> None:
        network.read_pixels(width)

    def reading(self, width: int, model: str) -> Task:
        raise InputError(
            f"{model} gives no class for each pixel. Teach it with `vitedge finetune MODEL --data "
            "DIR --out DIR`, then use that bundle."
        )

    def in_words(self, named: Sequence[str], labels: int, what: str = "") -> str:
        listed = super().in_words(named, labels)
        return (
            f", N x classes x rows x columns, to be enlarged bilinearly before the argmax,{listed}"
        )

    def class_weights(self, wanted: ClassWeights, truth: Tensor, labels: Sequence[str]) -> Tensor:
        """Scaled so that the pixels' weights average 1."""
        shares = (truth.sum(0) / truth.sum()).float()
        if wanted == "balanced":
            weights = shares.clamp(min=1e-4) ** RARITY
        else:
            check_class_weights(given := {} if wanted == "none" else wanted, labels)
            weights = shares.new_tensor([given.get(label, 1.0) for label in labels])
        return weights / (weights @ shares)

    def chances(self, outputs: np.ndarray, are_chances: bool = False) -> np.ndarray:
        """The mean of each row and of each column, as single pixels on an edge flip too easily."""
        if outputs.shape[1] == 1:
            second = outputs if are_chances else sigmoid(outputs)
            outputs, are_chances = np.concatenate([1 - second, second], 1), True
        found = outputs if are_chances else softmax(outputs, 1)
        return np.concatenate([found.mean(2), found.mean(3)], 2).reshape(len(found), -1)

    def decode(self, logits: Tensor) -> Tensor:
        return logits.argmax(1)

    def loss(self, logits: Tensor, truth: Tensor, smoothing: float = 0) -> Tensor:
        """Cross-entropy. An ignored pixel has no share in any class."""
        wanted = truth.lerp(truth.mean(1, keepdim=True), smoothing)
        return -(wanted * logits.log_softmax(1)).sum(1).flatten(1).mean(1)

    def divergence(
        self, teacher: Tensor, logits: Tensor, temperature: float = TEMPERATURE
    ) -> Tensor:
        return Classes().divergence(_like(teacher, logits), logits, temperature).mean((1, 2))

    def agreement(self, logits: Tensor, teacher: Tensor) -> Tensor:
        return (logits.argmax(1) == _like(teacher, logits).argmax(1)).float().mean((1, 2))

    def percent_agreeing(self, answers: Tensor, teacher: Tensor) -> None:
        """A search keeps only counts."""

    def squared_errors(self, teacher: Tensor, logits: Tensor) -> Tensor:
        return (logits - _like(teacher, logits)).var(1, correction=0).mean((1, 2))

    def fisher_direction(self, logits: Tensor, generator: Generator) -> Tensor:
        return Classes().fisher_direction(logits, generator) / math.sqrt(logits[0, 0].numel())

    def expected_losses(self, teacher: np.ndarray, logits: np.ndarray) -> np.ndarray:
        from torch import from_numpy

        return (1 - self.agreement(from_numpy(logits), from_numpy(teacher))).numpy()

    def noise(self, logits: np.ndarray, random: np.random.Generator) -> np.ndarray:
        return np.zeros(1, np.float32)

    def tally(self, values: np.ndarray, image: ImageFile) -> dict[str, Any]:
        return {}

    def tally_map(
        self, found: Map | None, image: ImageFile, labels: Sequence[str]
    ) -> dict[str, Any]:
        """At the mask's own size, within the region of interest."""
        assert isinstance(found, ClassMap)
        left, top, right, bottom = found.geometry.region
        said, true = (
            x[top:bottom, left:right] for x in (found.levels(), classes_of(image, labels))
        )
        counted = true[true == said], true.ravel(), said[true != NO_CLASS]
        counts = [np.bincount(x, minlength=len(labels))[: len(labels)] for x in counted]
        rows, columns = ((2 * np.arange(SAMPLED) + 1) * x // (2 * SAMPLED) for x in said.shape)
        samples = said[rows][:, columns].tobytes().hex()
        return {"values": np.concatenate(counts).tolist(), "samples": samples}

    def outcomes(
        self, logits: np.ndarray, truth: np.ndarray, original: np.ndarray | None = None
    ) -> Outcomes:
        """Of the `values` that `tally_map` gives. The `scores` are the pixels that are right."""
        right, true, said = np.split(logits, 3, axis=1)
        return Outcomes(true, said, right)

    def scored(self, tallies: Tallies, truth: np.ndarray, original: Tallies | None) -> Outcomes:
        right, true, said = np.split(tallies["values"], 3, axis=1)
        samples = np.frombuffer(bytes.fromhex("".join(tallies["samples"])), np.uint8)
        return Outcomes(true, said, right, samples=samples.reshape(len(true), -1))

    def sureness(self, tallies: Tallies, outcomes: Outcomes, image: int) -> float:
        """The share of its pixels that are right."""
        return float(outcomes.scores[image].sum() / max(outcomes.truth[image].sum(), 1))

    def figures(
        self,
        tallies: Tallies,
        outcomes: Outcomes,
        labels: Sequence[str],
        gate: Gate | None = None,
        reference: Outcomes | None = None,
    ) -> Metrics:
        """Of the classes that the masks show. Recall and precision count pixels."""
        # The first row counts each image once, and the others are a bootstrap.
        weights = np.stack([np.ones(len(outcomes)), *resampled_weights(outcomes)])
        right, true, said = (
            weights @ x for x in (outcomes.scores, outcomes.truth, outcomes.predicted)
        )
        found, own = Metrics(images=len(outcomes)), 100 * ious(outcomes, weights)
        drops = 100 * ious(reference, weights) - own if reference else None
        for at in np.flatnonzero(true[0]).tolist():
            is_shown, drawn = outcomes.truth[:, at] > 0, true[:, at] > 0
            effective = effective_images(outcomes.groups, is_shown)
            recalls = 100 * right[drawn, at] / true[drawn, at]
            figures = ClassFigures(
                label=labels[at],
                images=int(is_shown.sum()),
                effective_images=effective,
                iou=own[0, at],
                recall=recalls[0],
                recall_ci=np.clip(MIOU.around(recalls[0], recalls, effective), 0, 100).tolist(),
                precision=100 * right[0, at] / said[0, at] if said[0, at] else None,
                drop=None if drops is None else drops[0, at],
                confusion={},
            )
            if drops is not None:
                figures.drop_ci = MIOU.around(float(drops[0, at]), drops[drawn, at], effective)
            found.classes.append(figures)
        return found

    def weakness(self, name: str, measured: Metrics) -> str | None:
        if not finds_one_class(measured.classes):
            return None
        return (
            f"{name} finds hardly more than one class. Check that the masks number the classes as "
            "the model does, and that --mean and --std are its own."
        )


def classes_of(image: ImageFile, labels: Sequence[str]) -> np.ndarray:
    """Its mask, in a model's own numbering."""
    places = _places(image, labels)
    assert image.mask
    return np.asarray(places[read_classes(image.mask)])


def _places(image: ImageFile, labels: Sequence[str]) -> np.ndarray:
    """For each class of its mask, the model's. Any that it shows and the model lacks is refused."""
    if not ((mask := image.mask) and mask.legend):
        raise InputError(f"{image.path} has no mask, which a segmenter is scored by. Give it one.")
    places = _matched(mask.legend, tuple(labels))
    for at in (at for at, area in enumerate(mask.areas) if area and places[at] == NO_CLASS):
        name = mask.legend.names[at]
        raise InputError(
            f"The mask {mask.path} has '{name}', which is not one of the model's {len(labels)} "
            f"classes.{suggestion(name, labels)} Mend classes.txt, or give the model your classes "
            "with `vitedge finetune`."
        )
    return places


@lru_cache(maxsize=8)
def _matched(legend: Legend, labels: tuple[str, ...]) -> np.ndarray:
    """By name if both have names, and otherwise by number."""
    places, names = np.full(NO_CLASS + 1, NO_CLASS, np.uint8), legend.names
    if legend.is_named and not is_nameless(labels):
        matches = matching_outputs(names, labels, None)
        places[: len(names)] = [min(matches[name], default=NO_CLASS) for name in names]
    else:
        places[: len(labels)] = range(len(labels))
    return places


def _like(teacher: Tensor, logits: Tensor) -> Tensor:
    from torch.nn.functional import interpolate

    size = logits.shape[2:]
    return teacher if teacher.shape[2:] == size else interpolate(teacher, size, mode="bilinear")
