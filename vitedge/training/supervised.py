"""Teaching a model the user's classes: its head alone, or all of it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from vitedge.data.folders import ImageFile
from vitedge.data.roles import hold_out_to_select
from vitedge.models.card import Card
from vitedge.models.model import Model
from vitedge.models.vit import ViT
from vitedge.progress import log
from vitedge.training.features import logits_of
from vitedge.training.heads import divide_logits
from vitedge.training.loop import train
from vitedge.training.objective import Objective
from vitedge.training.optimiser import parameter_groups
from vitedge.training.probe import fit_head
from vitedge.training.scores import fit_temperature, truth_of, weight_by_class
from vitedge.training.settings import Finetuning
from vitedge.training.task import Task
from vitedge.training.team import best_device
from vitedge.training.views import View

VIT_RATE, CNN_RATE = 1e-4, 3e-4


def default_mode() -> str:
    """On a CPU a probe takes minutes, and training all of a ViT takes hours."""
    return "full" if best_device().type == "cuda" else "probe"


def probe(model: Model, task: Task, settings: Finetuning) -> None:
    log.info("Fitting the head on %d images.", len(task.labelled))
    solution = fit_head(model, task.labelled, settings.class_weights)
    record = {"images": len(task.labelled), "class_weights": settings.class_weights}
    found = {"penalty": solution.penalty, "temperature": solution.temperature}
    model.card.steps.append({"probe": record | found})


def train_fully(model: Model, task: Task, settings: Finetuning, name: str) -> None:
    """It starts from a probe, as the gradients of an unfitted head would spoil the features."""
    card, (fit, held) = model.card, hold_out_to_select(task.labelled)
    start = fit_head(model, fit, settings.class_weights)
    smoothing = settings.label_smoothing or None
    divide_logits(model, fit_temperature(start.held_out, truth_of(fit, card), None, smoothing)[0])
    card.trained_on, card.probed_on = sorted({*card.trained_on, *card.probed_on}), []
    best_epoch = train(Supervised(model, settings, fit), fit, held, name, task.workspace)
    temperature, _ = fit_temperature(logits_of(model, held), truth_of(held, card))
    divide_logits(model, temperature)
    found = {"images": len(fit), "best_epoch": best_epoch, "temperature": temperature}
    card.steps.append({"finetune": found | settings.model_dump(mode="json", exclude_none=True)})


def settings_used(card: Card) -> Finetuning | None:
    """Those of the model's last full fine-tuning, if it had one."""
    for step in reversed(card.steps):
        if record := step.get("finetune"):
            return Finetuning(
                **{key: record[key] for key in record.keys() & Finetuning.model_fields}
            )
    return None


class Supervised(Objective):
    def __init__(self, model: Model, settings: Finetuning, fit: Sequence[ImageFile]) -> None:
        super().__init__(model, settings)
        truth = truth_of(fit, model.card)
        self._indices = dict(zip((image.class_name for image in fit), truth.tolist(), strict=True))
        self._weights = weight_by_class(settings.class_weights, truth, model.card.labels)
        self._smoothing = settings.label_smoothing

    def groups(self) -> list[dict[str, Any]]:
        rate = VIT_RATE if isinstance(self.network, ViT) else CNN_RATE
        return parameter_groups(self.network.requires_grad_(), self.settings, rate)

    def forward(self, views: Sequence[View], *inputs: Tensor) -> Tensor:
        logits = self.measure(views, *inputs)
        truth = torch.tensor([self._indices[view.image.class_name] for view in views])
        losses = functional.cross_entropy(
            logits, truth.to(logits.device), reduction="none", label_smoothing=self._smoothing
        )
        return losses * self._weights[truth].to(logits.device)

    def measure(self, views: Sequence[View], *inputs: Tensor) -> Tensor:
        logits: Tensor = self.network(*inputs).float()
        return logits

    def judge(self, rows: Tensor, images: Sequence[ImageFile]) -> tuple[float, float]:
        """At the best temperature, which the shipped model will have."""
        truth = truth_of(images, self.model.card)
        _, loss = fit_temperature(rows, truth, self._weights[truth])
        return loss, 100 * float((rows.argmax(1) == truth).float().mean())
