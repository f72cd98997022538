"""Knowledge distillation (Hinton et al., 2015), with the hints of FitNets (Romero et al., 2015).

Our hints need no adapter: the teacher's tokens are merged just as the student merged its own.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from vitedge.data.folders import ImageFile
from vitedge.models.model import Model
from vitedge.models.network import Network
from vitedge.models.structure import ViTStructure
from vitedge.models.vit import BlockOutput, ViT
from vitedge.support.errors import InputError
from vitedge.training.augmentation import View
from vitedge.training.lsq import StepSizes, linear_scales
from vitedge.training.objective import Objective
from vitedge.training.optimiser import parameter_groups
from vitedge.training.settings import Augmentation, BatchSize, Epochs, NonNegative, Share, Training
from vitedge.training.teacher import Teacher, normalised

RATE = 3e-5
# A scale may change by about this share in each step.
STEP_SIZE_RATE = 1e-3
BLOCK_WEIGHT = 3.0


class DistillConfig(Training):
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
    """A quantized student also learns its scales. `blocks` are the teacher's that it matches."""

    def __init__(
        self, model: Model, teacher: Teacher, settings: DistillConfig, images: Sequence[ImageFile]
    ) -> None:
        super().__init__(model, settings)
        ours, theirs = model.card, teacher.model.card
        if not ours.has_classes_of(theirs):
            raise InputError(
                f"{theirs.source.name} has other classes than {ours.source.name}, so it cannot "
                "teach it. Fine-tune both on the same classes."
            )
        self._teacher, self._config = teacher, settings
        self.step_sizes = StepSizes(linear_scales(model.network))
        by_blocks = settings.by == "blocks" and teacher.shares_blocks_with(model)
        self.blocks = _matching_blocks(model.vit) if by_blocks else []
        self._has_same_features = _same_head(model.network, teacher.model.network)
        truth = ours.truth(images) if settings.labels else []
        self._indices = dict(zip((image.class_name for image in images), truth, strict=False))

    def groups(self) -> list[dict[str, Any]]:
        groups = self._weight_groups()
        if scales := list(self.step_sizes.parameters()):
            groups.append({"params": scales, "weight_decay": 0, "lr": STEP_SIZE_RATE})
        return groups

    def view_number(self, epoch: int) -> int:
        return epoch % self._config.views

    def inputs(self, view: View) -> tuple[np.ndarray, ...]:
        ours, theirs = self.model.card.preprocessing, self._teacher.model.card.preprocessing
        picture = view.picture(ours, self.settings)
        return ours.normalised(picture), theirs.normalised(picture)

    def forward(self, views: Sequence[View], *inputs: Tensor) -> Tensor:
        config = self._config
        is_met_again = views[0].number + config.views < config.epochs
        wanted = self._teacher.outputs(views, inputs[1], self.blocks, is_met_again)
        self._install()
        features, logits, losses = self._run_student(inputs[0], wanted)
        logits = logits.float()
        losses = losses + self.output.divergence(wanted["logits"], logits, config.temperature)
        if self._has_same_features:
            theirs = wanted["features"]
            losses = losses + (features - theirs).square().mean(1) / theirs.square().mean(1)
        return self._with_labels(losses, logits, views)

    def validate(self, views: Sequence[View], *inputs: Tensor) -> Tensor:
        wanted = self._teacher.outputs(views, inputs[1], self.blocks, True)["logits"]
        self._install()
        logits = self._logits(inputs[0])
        losses = self.output.divergence(wanted, logits, self._config.temperature)
        agrees = self.output.agreement(logits, wanted)
        return torch.stack([self._with_labels(losses, logits, views), 100.0 * agrees], dim=1)

    def validation_metrics(self, rows: Tensor, images: Sequence[ImageFile]) -> tuple[float, float]:
        """An answer is right if it is the teacher's."""
        loss, agreement = rows.mean(0).tolist()
        return loss, agreement

    def finish(self) -> None:
        super().finish()
        self._install()
        self._teacher.model.network.cpu()

    def _weight_groups(self) -> list[dict[str, Any]]:
        network = self.network.requires_grad_()
        # While the features are to match, the head that reads them is right as it is.
        if self._has_same_features and not self._config.labels:
            self.model.head[1].requires_grad_(False)
        return parameter_groups(network, self.settings, RATE)

    def _install(self) -> None:
        """Write what has been learned into the student's layers."""
        self.step_sizes.install()

    def _logits(self, pixels: Tensor) -> Tensor:
        logits: Tensor = self.network(pixels)
        return logits

    def _run_student(self, pixels: Tensor, wanted: dict[str, Tensor]) -> tuple[Tensor, ...]:
        """Its features, its logits, and the losses of its blocks."""
        losses = pixels.new_zeros(len(pixels))
        if not self.blocks:
            return *self.network.features_and_logits(pixels), losses
        network = self.model.vit
        outputs = list(network.block_outputs(pixels, trimmed=True))
        for output, block in zip(outputs, self.blocks, strict=False):
            errors = normalised(output.tokens) - self._aligned(wanted[str(block)], output)
            losses = losses + BLOCK_WEIGHT * errors.square().mean((1, 2)) / len(self.blocks)
        features = network.read_out(outputs[-1].tokens, outputs[-1].sizes, network.readout)
        return features, network.logits(features), losses

    @cached_property
    def _structures(self) -> tuple[ViTStructure, ViTStructure]:
        return self._teacher.model.vit.structure, self.model.vit.structure

    def _aligned(self, tokens: Tensor, output: BlockOutput) -> Tensor:
        """The teacher's tokens on the student's grid, and merged as the student merged its own."""
        theirs, ours = self._structures
        if theirs.grid != ours.grid:
            prefix, patches = tokens[:, : ours.prefix_tokens], tokens[:, ours.prefix_tokens :]
            plane = functional.adaptive_avg_pool2d(patches.mT.unflatten(2, theirs.grid), ours.grid)
            tokens = torch.cat([prefix, plane.flatten(2).mT], dim=1)
        return normalised(tokens if output.members is None else output.members @ tokens)

    def _with_labels(self, losses: Tensor, logits: Tensor, views: Sequence[View]) -> Tensor:
        if not (share := self._config.labels):
            return losses
        indices = [self._indices[view.image.class_name] for view in views]
        truth = torch.tensor(indices, device=logits.device)
        return losses.lerp(self.output.loss(logits, truth), share)


def _same_head(student: Network, teacher: Network) -> bool:
    """One that was fitted anew reads features that are no longer meant to be the teacher's."""
    ours, theirs = student.classifier(), teacher.classifier()
    return bool(ours and theirs and torch.equal(ours[1].weight, theirs[1].weight))


def _matching_blocks(student: ViT) -> list[int]:
    """The teacher's block for each of the student's, which also replaces any dropped after it."""
    origins = [block.origin for block in student.blocks]
    ends = [later - 1 for later in origins[1:]]
    return ends if student.readout == "tokens" else [*ends, origins[-1]]
