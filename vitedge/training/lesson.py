"""How a model learns from a label for each image: from a head in closed form to all of it.

It learns from labels, and from a teacher's answers and features on any images. Training starts from
a fitted head, as an unfitted one would spoil the features: LP-FT (Kumar et al., 2022).
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from vitedge.data.folders import ImageFile
from vitedge.models.card import Card
from vitedge.models.model import Answers, Model
from vitedge.models.network import linear_from
from vitedge.support.messages import InputError
from vitedge.tasks.task import ClassWeights
from vitedge.training.features import answers_of, head_inputs, logits_of
from vitedge.training.front import LastLayers
from vitedge.training.heads import Examples, examples_of, fit_head
from vitedge.training.loop import train
from vitedge.training.problem import Problem
from vitedge.training.settings import Effort, Training, View, parameter_groups

# For the map from a student's features to its teacher's, which is first solved for.
HINT_PENALTY, HINT_RATE = 0.3, 3e-4
# From a view of an image, and the rows and columns of any map of logits, to what a loss takes.
TruthOf = Callable[[View, Sequence[int]], Tensor]


class Lesson:
    """All of training that depends on what a label is. `teach.lesson_for` gives a task's own."""

    def __init__(self, model: Model) -> None:
        self.model = model

    def teach(
        self, problem: Problem, effort: Effort, name: str, stops_early: bool
    ) -> dict[str, Any]:
        model, card, fit, held = self.model, self.model.card, problem.labelled, list[ImageFile]()
        if not (card.targets(fit) or model.teacher_answers):
            return self._teach_without_targets(problem, effort, name, stops_early)
        if effort.blocks == 0:
            solution = fit_head(model, fit, effort.class_weights, None, effort.temperature)
            return {
                "images": len(fit),
                "penalty": solution.penalty,
                "temperature": solution.temperature,
            }
        if stops_early:
            fit, held = problem.to_stop_early()
        start = fit_head(model, fit, effort.class_weights)
        examples = examples_of(card, fit, model.teacher_answers, effort.class_weights)
        smoothing = effort.label_smoothing or None
        _divide_logits(
            model, card.task.fit_temperature(start.held_out, examples.truth, None, smoothing)[0]
        )
        card.trained_on, card.probed_on = sorted({*card.trained_on, *card.probed_on}), []
        objective = Teaching(model, effort, examples, held)
        found: dict[str, Any] = {"images": len(fit)}
        found["best_epoch"] = train(objective, examples.images, held, name, problem.workspace)
        if held:
            truth = torch.tensor(card.truth(held))
            found["temperature"] = card.task.fit_temperature(logits_of(model, held), truth)[0]
            _divide_logits(model, found["temperature"])
        else:  # so few steps leave the head behind the features
            fit_head(model, fit, effort.class_weights, None, effort.temperature)
        return found

    def fit_head(
        self, problem: Problem, weights: ClassWeights, penalty: float | None
    ) -> float | None:
        """Give the penalty that it used, if it has one."""
        return fit_head(self.model, problem.labelled, weights, penalty).penalty

    def learn_from(
        self, teacher: Model, labelled: Sequence[ImageFile], asked: Sequence[ImageFile]
    ) -> list[ImageFile]:
        model = self.model
        model.teacher_answers = answers_of(teacher, asked)
        if unseen := classes_not_shown(model.card, labelled, model.teacher_answers):
            raise InputError(
                f"No image shows the student '{unseen[0]}' ({len(unseen)} such classes), so it "
                "could never answer that. Give images of every class."
            )
        return [*labelled]

    def truth_of(self, images: Sequence[ImageFile], settings: Training) -> TruthOf:
        rows = dict(zip(images, self.model.card.truth(images), strict=True))
        return lambda view, grid: torch.tensor(rows[view.image])

    def small_classes(self, images: Sequence[ImageFile]) -> list[str]:
        """Those that labelled images do not show, or that a head could not be fitted without."""
        card = self.model.card
        if not (targets := card.targets(images)):
            return []
        counts = examples_of(card, images, Answers(), "none").sets_of_each_class
        enough = {at for at in card.labels_shown(targets.values()) if counts[at] > 1}
        return [label for at, label in enumerate(card.labels) if at not in enough]

    def usual_effort(self, images: int, given: Effort) -> Effort | None:
        """For `finetune`, where a head alone is seldom enough. What is `given` stays."""
        return None

    def _teach_without_targets(
        self, problem: Problem, effort: Effort, name: str, stops_early: bool
    ) -> dict[str, Any]:
        """An embedding's labels say only which images belong together."""
        model, card, images = self.model, self.model.card, problem.labelled
        if effort.blocks == 0:
            features, truth = head_inputs(model, images), torch.tensor(card.truth(images))
            method, weight, bias = card.task.head_without_targets(features, truth)
            model.network.set_classifier(weight, bias)
            card.probed_on = sorted({image.digest for image in images})
            card.note_fitted(card.probed_on)
            return {"method": method, "images": len(images)}
        # It learns as a classifier, whose head then goes (Zhai and Wu, 2019).
        kind = card.output_kind
        model.reset_head(card.labels_for(images))
        found = self.teach(problem, effort, name, stops_early)
        model.reset_head([], kind)
        return found


def classes_not_shown(card: Card, labelled: Sequence[ImageFile], answers: Answers) -> list[str]:
    shown = card.labels_shown(examples_of(card, labelled, answers, "none").truth.tolist())
    return [label for index, label in enumerate(card.labels) if index not in shown]


def _divide_logits(model: Model, temperature: float) -> None:
    """The head takes the temperature in, so that the exported logits need no further step."""
    _, head = model.head
    model.network.set_classifier(head.weight / temperature, head.bias / temperature)


class Teaching(LastLayers):
    """A teacher answers each image as it is, and its answer stands for every view of that image."""

    def __init__(
        self, model: Model, effort: Effort, examples: Examples, held: Sequence[ImageFile] = ()
    ) -> None:
        super().__init__(model, effort)
        self._examples, self._answers = examples, model.teacher_answers
        self._rows = {image: row for row, image in enumerate(examples.images)}
        self.hint = Hint(model, examples.images) if self._answers and effort.features else None
        self.cache_front(examples.images, held)

    def groups(self) -> list[dict[str, Any]]:
        groups = parameter_groups(self.network, self.settings, self.network.finetuning_rate)
        if self.hint:
            groups.append({"params": [*self.hint.parameters()], "lr": HINT_RATE})
        return groups

    def forward(self, views: Sequence[View], *inputs: Tensor) -> Tensor:
        features, logits = self.run(*inputs)
        images, examples, device = [view.image for view in views], self._examples, logits.device
        truth = examples.truth[[self._rows[image] for image in images]]
        losses = self.task.loss(logits, truth.to(device), self.effort.label_smoothing)
        losses = losses * self.task.image_weights(truth, examples.weights).to(device)
        if self.hint:
            theirs = self._answers.of(images).features.to(device)
            losses = losses + self.effort.features * self.hint(features, theirs)
        return losses

    def validate(self, views: Sequence[View], *inputs: Tensor) -> Tensor:
        return self.run(*inputs)[1]

    def validation_metrics(self, rows: Tensor, images: Sequence[ImageFile]) -> tuple[float, float]:
        """At the best temperature, which the shipped model will have."""
        truth = torch.tensor(self.model.card.truth(images))
        weights = self.task.image_weights(truth, self._examples.weights)
        return self.task.fit_temperature(rows, truth, weights)[1], self.task.percent_right(
            rows, truth
        )


class Hint(nn.Module):
    """How far a linear map of a student's features is from its teacher's: FitNets' hint (Romero et
    al., 2015), by cosine. The features tell far more of each image than its class does."""

    def __init__(self, model: Model, images: Sequence[ImageFile]) -> None:
        super().__init__()
        ours, theirs = head_inputs(model, images), model.teacher_answers.of(images).features
        self.ours, self.theirs = nn.Buffer(ours.mean(0)), nn.Buffer(theirs.mean(0))
        self._spread = float(ours.std(0).mean()) + 1e-12
        ours, theirs = (ours - self.ours) / self._spread, theirs - self.theirs
        ridged = ours.T @ ours + HINT_PENALTY * len(ours) * torch.eye(ours.shape[1])
        weight = torch.linalg.solve(ridged, ours.T @ theirs / (theirs.std(0).mean() + 1e-12))
        self.map = linear_from(weight.T, None).requires_grad_()

    def forward(self, ours: Tensor, theirs: Tensor) -> Tensor:
        mapped = self.map((ours - self.ours) / self._spread).float()
        return 1 - functional.cosine_similarity(mapped, theirs - self.theirs)
