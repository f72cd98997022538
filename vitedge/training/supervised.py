"""Teaching a model the user's classes: its head alone, or all of it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vitedge.data.folders import ImageFile
from vitedge.data.roles import hold_out_to_select
from vitedge.models.card import Card
from vitedge.models.model import Model
from vitedge.support.messages import log
from vitedge.training.augmentation import View
from vitedge.training.distributed import best_device
from vitedge.training.features import head_inputs, logits_of
from vitedge.training.linear_probe import fit_head
from vitedge.training.loop import Objective, train
from vitedge.training.problem import Problem
from vitedge.training.settings import Finetuning, parameter_groups


def default_mode() -> str:
    """On a CPU a probe takes minutes, and training all of a ViT takes hours."""
    return "full" if best_device().type == "cuda" else "probe"


def probe(model: Model, problem: Problem, settings: Finetuning) -> None:
    log.info("Fitting the head on %d images.", len(problem.labelled))
    card, images = model.card, problem.labelled
    if not card.targets(images):
        features, truth = head_inputs(model, images), torch.tensor(card.truth(images))
        method, weight, bias = card.task.head_without_targets(features, truth)
        model.network.set_classifier(weight, bias)
        card.probed_on = sorted({image.digest for image in images})
        card.note_fitted(card.probed_on)
        card.steps.append({method: {"images": len(images)}})
        return
    solution = fit_head(model, problem.labelled, settings.class_weights)
    record = {"images": len(problem.labelled), "class_weights": settings.class_weights}
    found = {"penalty": solution.penalty, "temperature": solution.temperature}
    model.card.steps.append({"probe": record | found})


def train_fully(model: Model, problem: Problem, settings: Finetuning, name: str) -> None:
    """LP-FT (Kumar et al., 2022): a probe first, as an unfitted head would spoil the features."""
    if not model.card.labels:
        kind = model.card.output_kind
        # It learns as a classifier, whose head then goes (Zhai and Wu, 2019).
        model.reset_head(model.card.labels_for(problem.labelled))
        train_fully(model, problem, settings, name)
        model.reset_head([], kind)
        return
    card, fit, held = model.card, problem.labelled, problem.validation
    if not held:
        fit, held = hold_out_to_select(fit)
    start = fit_head(model, fit, settings.class_weights)
    _scale_temperature(model, start.held_out, fit, settings.label_smoothing or None)
    card.trained_on, card.probed_on = sorted({*card.trained_on, *card.probed_on}), []
    best_epoch = train(Supervised(model, settings, fit), fit, held, name, problem.workspace)
    temperature = _scale_temperature(model, logits_of(model, held), held)
    found = {"images": len(fit), "best_epoch": best_epoch, "temperature": temperature}
    card.steps.append({"finetune": found | settings.model_dump(mode="json", exclude_none=True)})


def _scale_temperature(
    model: Model, logits: Tensor, images: Sequence[ImageFile], smoothing: float | None = None
) -> float:
    """The head takes the temperature in, so that the exported logits need no further step."""
    truth, (_, head) = torch.tensor(model.card.truth(images)), model.head
    temperature, _ = model.card.task.fit_temperature(logits, truth, None, smoothing)
    model.network.set_classifier(head.weight / temperature, head.bias / temperature)
    return temperature


def settings_used(card: Card) -> Finetuning | None:
    """Those of the model's last full fine-tuning, if it had one."""
    for step in reversed(card.steps):
        if record := step.get("finetune"):
            keys = record.keys() & Finetuning.model_fields
            return Finetuning(**{key: record[key] for key in keys})
    return None


class Supervised(Objective):
    def __init__(self, model: Model, settings: Finetuning, fit: Sequence[ImageFile]) -> None:
        super().__init__(model, settings)
        truth = torch.tensor(model.card.truth(fit))
        self._indices = dict(zip((image.class_name for image in fit), truth.tolist(), strict=True))
        self._weights = self.task.class_weights(settings.class_weights, truth, model.card.labels)
        self._smoothing = settings.label_smoothing

    def groups(self) -> list[dict[str, Any]]:
        network = self.network.requires_grad_()
        return parameter_groups(network, self.settings, network.finetuning_rate)

    def forward(self, views: Sequence[View], *inputs: Tensor) -> Tensor:
        logits = self.validate(views, *inputs)
        truth = torch.tensor([self._indices[view.image.class_name] for view in views])
        losses = self.task.loss(logits, truth.to(logits.device), self._smoothing)
        return losses * self.task.image_weights(truth, self._weights).to(logits.device)

    def validate(self, views: Sequence[View], *inputs: Tensor) -> Tensor:
        logits: Tensor = self.network(*inputs).float()
        return logits

    def validation_metrics(self, rows: Tensor, images: Sequence[ImageFile]) -> tuple[float, float]:
        """At the best temperature, which the shipped model will have."""
        truth = torch.tensor(self.model.card.truth(images))
        _, loss = self.task.fit_temperature(
            rows, truth, self.task.image_weights(truth, self._weights)
        )
        return loss, self.task.percent_right(rows, truth)
