"""Training a compressed model to answer as the original does. `qat` also learns its scales."""

from typing import ClassVar

from vitedge.data.roles import SELECTING_SHARE, draw, hold_out_to_select
from vitedge.models.model import Model
from vitedge.models.structure import Structure
from vitedge.models.wrapped import Wrapped
from vitedge.passes.base import Context, Pass
from vitedge.passes.quantize import Quantize
from vitedge.support.messages import InputError
from vitedge.training.distillation import Distillation, DistillConfig, GraphQat
from vitedge.training.loop import train
from vitedge.training.problem import Problem

# The teacher's answers are a steady measure, so few images need to be held out.
MAX_HELD_OUT = 96


class Distill(Pass, DistillConfig):
    name: ClassVar[str] = "distill"
    needs_teacher: ClassVar[bool] = True

    @property
    def reads_labels(self) -> bool:
        return self.labels > 0

    def check(self, structure: Structure) -> Structure:
        return structure

    def check_problem(self, model: Model, problem: Problem) -> None:
        if self.labels and not model.card.labels:
            raise InputError(f"`{self.name}` reads no labels for an embedding. Set `labels: 0`.")
        if self.labels and not problem.labelled:
            raise InputError(
                f"`{self.name}` with `labels` needs labelled images that do not score. Give "
                "--data a train/ folder, or set `labels: 0`."
            )
        if self.labels:
            model.card.truth(problem.labelled)  # refuses unknown classes

    def apply(self, model: Model, context: Context) -> list[Pass]:
        teacher, problem, card = context.teacher, context.problem, model.card
        assert teacher
        if self.by == "blocks" and not teacher.shares_blocks_with(model):
            reason = f"{card.source.name} has no tokens to match with its teacher's"
            return self.without("by", "logits", reason).apply(model, context)
        pool = draw(problem.labelled, None, self.seed) if self.labels else context.images.order
        pool = pool[: self.images]
        fit, held = hold_out_to_select(pool, min(SELECTING_SHARE, MAX_HELD_OUT / max(len(pool), 1)))
        is_graph = isinstance(model.network, Wrapped) and model.scheme
        objective = (GraphQat if is_graph else Distillation)(model, teacher, self, pool)
        earlier = sum(self.name in step for step in card.steps)
        name = f"{self.name}-{earlier + 1}" if earlier else self.name
        with teacher.caching(objective.blocks, self.augment, self.seed, card.preprocessing.roi):
            train(objective, fit, held, name, problem.workspace)
        # A teacher passes on the labels that it learned.
        learned = {image.digest for image in fit}
        learned &= learned if self.labels else set(card.probed_on)
        card.trained_on = sorted(learned.union(card.trained_on))
        return [self]


class Qat(Distill):
    name: ClassVar[str] = "qat"

    def prerequisite(self) -> Pass:
        return Quantize(mode="auto")
