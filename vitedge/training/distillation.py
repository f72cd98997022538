"""The loss by which the original teaches a compressed model."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from vitedge.calibrate.watching import divergence
from vitedge.data.folders import ImageFile
from vitedge.models.model import Model
from vitedge.models.vit import Stage, ViT
from vitedge.training.objective import Objective
from vitedge.training.optimiser import parameter_groups
from vitedge.training.scores import truth_of
from vitedge.training.settings import Augmentation, BatchSize, Epochs, NonNegative, Share, Training
from vitedge.training.step_sizes import StepSizes
from vitedge.training.teacher import Teacher, normalised
from vitedge.training.views import View

RATE = 3e-5
# A scale may change by about this share in each step.
STEP_SIZE_RATE = 1e-3
BLOCK_WEIGHT = 3.0


class Teaching(Training):
    """`labels` is the share of the loss that the images' labels get.

    Each of `images` is seen in as many `views`, in turn, so the teacher answers only that often.
    """

    by: Literal["logits", "blocks"] = "blocks"
    labels: Share = 0.0
    temperature: float = Field(2.0, gt=0, le=100, strict=True)
    images: int | None = Field(None, ge=2, strict=True)
    views: int = Field(2, ge=1, strict=True)
    epochs: Epochs = 4
    batch_size: BatchSize = 4
    weight_decay: NonNegative = 0.0
    warmup: Share = 0.05
    augment: tuple[Augmentation, ...] = ("flip", "crop")


class Distillation(Objective):
    """A quantized student also learns its scales."""

    def __init__(
        self, model: Model, teacher: Teacher, settings: Teaching, images: Sequence[ImageFile]
    ) -> None:
        super().__init__(model, settings)
        assert isinstance(model.network, ViT)
        self._teacher, self._teaching = teacher, settings
        self.step_sizes = StepSizes(model.network)
        ours, theirs = model.network.structure, teacher.network.structure
        self._grids, self._prefix_tokens = (theirs.grid, ours.grid), ours.prefix_tokens
        origins = [block.origin for block in model.network.blocks]
        is_cut_short = ours.readout != theirs.readout
        # A block also stands in for those that were dropped after it.
        ends = [later - 1 for _, later in pairwise(origins)]
        self._blocks = ends + origins[-1:] * (ours.readout != "tokens")
        self._blocks = self._blocks if settings.by == "blocks" else []
        self._has_same_features = not is_cut_short and _same_head(model.network, teacher.network)
        truth = truth_of(images, model.card).tolist() if settings.labels else []
        self._indices = dict(zip((image.class_name for image in images), truth, strict=False))

    @property
    def blocks_asked(self) -> list[int]:
        return self._blocks

    def groups(self) -> list[dict[str, Any]]:
        network = self._student.requires_grad_()
        # While the features are to match, the head that reads them is right as it is.
        if self._has_same_features and not self._teaching.labels and network.head:
            network.head.requires_grad_(False)
        steps = {"params": list(self.step_sizes.parameters()), "weight_decay": 0}
        groups = parameter_groups(network, self.settings, RATE)
        return groups + [steps | {"lr": STEP_SIZE_RATE}] * bool(steps["params"])

    def view_number(self, epoch: int) -> int:
        return epoch % self._teaching.views

    def inputs(self, view: View) -> tuple[np.ndarray, ...]:
        ours = self.model.card.preprocessing
        picture = view.picture(ours, self.settings)
        return ours.normalised(picture), self._teacher.preprocessing.normalised(picture)

    def forward(self, views: Sequence[View], *inputs: Tensor) -> Tensor:
        teaching, network = self._teaching, self._student
        is_met_again = views[0].number + teaching.views < teaching.epochs
        lesson = self._teacher.lesson(views, inputs[1], self._blocks, is_met_again)
        self.step_sizes.install()
        features, losses = self._features_and_block_losses(inputs[0], lesson)
        assert network.head
        logits = network.head(features).float()
        losses = losses + divergence(lesson["logits"], logits, teaching.temperature)
        if self._has_same_features:
            wanted = lesson["features"]
            losses = losses + (features - wanted).square().mean(1) / wanted.square().mean(1)
        return self._with_labels(losses, logits, views)

    def measure(self, views: Sequence[View], *inputs: Tensor) -> Tensor:
        said = self._teacher.lesson(views, inputs[1], self._blocks, True)["logits"]
        self.step_sizes.install()
        logits = self.network(inputs[0])
        losses = divergence(said, logits, self._teaching.temperature)
        agrees = logits.argmax(1) == said.argmax(1)
        return torch.stack([self._with_labels(losses, logits, views), 100.0 * agrees], dim=1)

    def judge(self, rows: Tensor, images: Sequence[ImageFile]) -> tuple[float, float]:
        """An answer is right if it is the teacher's."""
        loss, agreement = rows.mean(0).tolist()
        return loss, agreement

    def settle(self) -> None:
        super().settle()
        self.step_sizes.install()
        self._teacher.network.cpu()

    @property
    def _student(self) -> ViT:
        assert isinstance(self.network, ViT)
        return self.network

    def _features_and_block_losses(
        self, pixels: Tensor, lesson: dict[str, Tensor]
    ) -> tuple[Tensor, Tensor]:
        network, losses = self._student, pixels.new_zeros(len(pixels))
        if not self._blocks:
            return network.features(pixels), losses
        stages = list(network.stages(pixels, trimmed=True))
        for stage, block in zip(stages, self._blocks, strict=False):
            errors = normalised(stage.tokens) - self._as_student_holds(lesson[str(block)], stage)
            losses = losses + BLOCK_WEIGHT * errors.square().mean((1, 2)) / len(self._blocks)
        return network.read_out(stages[-1].tokens, stages[-1].sizes, network.readout), losses

    def _as_student_holds(self, tokens: Tensor, stage: Stage) -> Tensor:
        """The teacher's tokens on the student's grid, and merged as the student merged its own."""
        theirs, ours = self._grids
        if theirs != ours:
            prefix, patches = tokens[:, : self._prefix_tokens], tokens[:, self._prefix_tokens :]
            plane = functional.adaptive_avg_pool2d(patches.mT.unflatten(2, theirs), ours)
            tokens = torch.cat([prefix, plane.flatten(2).mT], dim=1)
        return normalised(tokens if stage.holds is None else stage.holds @ tokens)

    def _with_labels(self, losses: Tensor, logits: Tensor, views: Sequence[View]) -> Tensor:
        if not (share := self._teaching.labels):
            return losses
        indices = [self._indices[view.image.class_name] for view in views]
        truth = torch.tensor(indices, device=logits.device)
        return losses.lerp(functional.cross_entropy(logits, truth, reduction="none"), share)


def _same_head(student: ViT, teacher: ViT) -> bool:
    """One that was fitted anew reads features that are no longer meant to be the teacher's."""
    assert student.head and teacher.head
    return torch.equal(student.head.weight, teacher.head.weight)
