"""Defects, found from good parts alone: a score for each image, and a map of where they are.

The network gives each patch's features, and those are what a pass must keep. The exported file adds
a bank of good patches, and gives the score.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from vitedge.data.defect_masks import read_mask
from vitedge.data.defects import synthetic_size, with_defects
from vitedge.data.folders import ImageFile
from vitedge.data.labels import has_good_name, matching_outputs
from vitedge.data.layouts import OF_GOOD_PARTS
from vitedge.runtime.decoding import Gate
from vitedge.runtime.inputs.preprocessing import Preprocessing
from vitedge.runtime.manifest import MAP_NAME, SCORE_NAME
from vitedge.runtime.maps import Map
from vitedge.support.messages import InputError, log
from vitedge.tasks.embedding import Embedding
from vitedge.tasks.figures import (
    AnomalyFigures,
    Metrics,
    Outcomes,
    Tallies,
    gate_figures,
    label_figures,
)
from vitedge.tasks.metrics import AUROC
from vitedge.tasks.task import ANOMALY, TEMPERATURE, Headed, Task

if TYPE_CHECKING:
    from torch import Generator, Tensor

DEFECT = "defect"
LEVELS, SCORE_BINS = 256, 30
MIN_PAINTED, MAX_PAINTED = 64, 400


class Anomaly(Task):
    """Its labels are the good class, and then one for all that is not good."""

    name, decoder, output = ANOMALY, "anomaly", SCORE_NAME
    title, answer = "anomaly detector", "anomaly"
    metrics = (AUROC,)
    labelling = OF_GOOD_PARTS
    supports = frozenset(("gate",))
    other_outputs, learns, is_dense = (MAP_NAME,), False, True

    def truth(
        self, images: Sequence[ImageFile], labels: Sequence[str], synsets: Sequence[str] | None
    ) -> list[int]:
        """Where no class has the model's own name for good parts, a usual one will do."""
        matches = matching_outputs({image.class_name for image in images}, labels[:1], None)
        own = {
            name for name in matches if matches[name] and name.isdecimal() == labels[0].isdecimal()
        }
        goods = own or set(filter(has_good_name, matches))
        return [int(image.class_name not in goods) for image in images]

    def head_labels(self, names: list[str]) -> list[str]:
        return [names[0], DEFECT]

    def head_width(self, labels: Sequence[str]) -> int:
        return 0

    def give_head(self, network: Headed, width: int) -> None:
        network.keep_patches()

    def reading(self, width: int, model: str) -> Task:
        raise InputError(
            f"{model} has no bank of good parts. Give it one with `vitedge finetune MODEL --data "
            "DIR --output anomaly --out DIR`, then use that bundle."
        )

    def in_words(self, named: Sequence[str], labels: int, what: str = "") -> str:
        return (
            ", N x 1, higher for a more unusual part, and `map`, N x 1 x rows x columns of patches"
        )

    def divergence(
        self, teacher: Tensor, logits: Tensor, temperature: float = TEMPERATURE
    ) -> Tensor:
        """Each patch is held to the teacher's as an embedding is."""
        return Embedding().divergence(*_paired(teacher, logits)).mean(1)

    def agreement(self, logits: Tensor, teacher: Tensor) -> Tensor:
        return Embedding().agreement(*_paired(teacher, logits)).mean(1)

    def percent_agreeing(self, answers: Tensor, teacher: Tensor) -> None:
        """A score is no answer until it has a threshold."""

    def squared_errors(self, teacher: Tensor, logits: Tensor) -> Tensor:
        return Embedding().squared_errors(*_paired(teacher, logits)).mean(1)

    def fisher_direction(self, logits: Tensor, generator: Generator) -> Tensor:
        patches = logits.movedim(1, -1)
        each = Embedding().fisher_direction(patches.flatten(0, 2), generator)
        return each.view(patches.shape).movedim(-1, 1) / math.sqrt(logits[0, 0].numel())

    def noise(self, logits: np.ndarray, random: np.random.Generator) -> np.ndarray:
        return np.zeros(1, np.float32)

    def to_score(
        self, images: list[ImageFile], labels: Sequence[str], framing: Preprocessing
    ) -> list[ImageFile]:
        """Good parts alone get copies with painted defects."""
        if images and all(truth := self.truth(images, labels, None)):
            raise InputError(
                f"None of the test images is of the good class, '{labels[0]}', but of others "
                f"such as '{min(x.class_name for x in images)}'. Add good parts under that name."
            )
        if not images or any(truth):
            return images
        log.info("No test image shows a defect, so synthetic ones are painted on copies.")
        count = min(max(len(images), MIN_PAINTED), MAX_PAINTED)
        return [*images, *with_defects(images, framing, count)]

    def tally_map(
        self, found: Map | None, image: ImageFile, labels: Sequence[str]
    ) -> dict[str, Any]:
        """How many pixels have each level: those outside any mask, and those within it."""
        assert found
        levels = found.levels()
        is_defect = read_mask(image.mask.path) if image.mask else np.zeros(levels.shape, bool)
        counts = [
            np.bincount(levels[x], minlength=LEVELS).tolist() for x in (~is_defect, is_defect)
        ]
        return {"pixels": counts}

    def outcomes(
        self, logits: np.ndarray, truth: np.ndarray, original: np.ndarray | None = None
    ) -> Outcomes:
        """Of scores. With no threshold, nothing is rejected."""
        return Outcomes(truth, np.zeros_like(truth), logits[:, 0])

    def scored(self, tallies: Tallies, truth: np.ndarray, original: Tallies | None) -> Outcomes:
        return Outcomes(truth, (~tallies["passed"]).astype(int), tallies["values"][:, 0])

    def figures(
        self,
        tallies: Tallies,
        outcomes: Outcomes,
        labels: Sequence[str],
        gate: Gate | None = None,
        reference: Outcomes | None = None,
    ) -> Metrics:
        """Each kind of defect is a class, whose recall is the share that was rejected."""
        kinds, truth, groups = outcomes.class_names, outcomes.truth, outcomes.groups
        assert kinds is not None
        found, was_right = Metrics(images=len(outcomes)), reference.right if reference else None
        rows = set(zip(truth.tolist(), kinds.tolist(), strict=True))
        for _, kind in sorted(rows, key=lambda x: (x[0], synthetic_size(x[1]) or 0, x[1])):
            own = label_figures(kind, kinds == kind, outcomes.right, was_right, groups)
            own.precision, own.passed = None, int(tallies["passed"][kinds == kind].sum())
            found.classes.append(own)
        is_real = np.array([synthetic_size(kind) is None for kind in kinds])
        real = {name: column[is_real] for name, column in tallies.items()}
        if gate:
            found.gate = gate_figures(real, truth[is_real], gate, outcomes[is_real].groups)
        edges = np.histogram_bin_edges(outcomes.scores, SCORE_BINS)
        good, defects = (np.histogram(outcomes.scores[truth == x], edges)[0] for x in (0, 1))
        found.anomaly = AnomalyFigures(
            edges=edges.tolist(),
            good=good.tolist(),
            defects=defects.tolist(),
            pixel_ap=pixel_ap(tallies["pixels"], truth),
        )
        return found

    def sureness(self, tallies: Tallies, outcomes: Outcomes, image: int) -> float:
        return float(outcomes.scores[image])


def pixel_ap(pixels: np.ndarray, truth: np.ndarray) -> float | None:
    """The average precision of the maps, over good parts and the defects that have masks."""
    clean, flawed = pixels[(truth == 0) | pixels[:, 1].any(1)].sum(0)[:, ::-1]
    if not flawed.any():
        return None
    precisions = flawed.cumsum() / np.maximum((clean + flawed).cumsum(), 1)
    return 100 * float(precisions @ flawed / flawed.sum())


def _paired(teacher: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """As (images, patches, channels), with the teacher's on the other's grid."""
    from torch.nn.functional import adaptive_avg_pool2d

    if teacher.shape[1] != logits.shape[1]:
        raise InputError("A student's patches are not its teacher's, so it cannot be distilled.")
    rows, columns = logits.shape[2:]
    return adaptive_avg_pool2d(teacher, (rows, columns)).flatten(2).mT, logits.flatten(2).mT
