"""Training a compressed model to answer as the original does: in float, or quantized."""

from typing import ClassVar, Self

from vitedge.data.roles import SELECTING_SHARE, draw, hold_out_to_select
from vitedge.errors import InputError
from vitedge.files import content_key
from vitedge.models.model import Model
from vitedge.models.structure import ViTStructure
from vitedge.models.vit import ViT
from vitedge.passes.base import Context, ViTPass
from vitedge.training.distillation import Distillation, Teaching
from vitedge.training.loop import train
from vitedge.training.scores import truth_of
from vitedge.training.task import Task

# The teacher's answers are a steady measure, so few images need to be held out.
MOST_HELD_OUT = 96


class Distill(ViTPass, Teaching):
    name: ClassVar[str] = "distill"
    needs_teacher: ClassVar[bool] = True

    def check_vit(self, structure: ViTStructure) -> ViTStructure:
        return structure

    def check_task(self, model: Model, task: Task) -> None:
        if self.labels and not task.labelled:
            raise InputError(
                f"`{self.name}` with `labels` needs labelled images that do not score. Give "
                "--data a train/ folder, or set `labels: 0`."
            )
        if self.labels:
            truth_of(task.labelled, model.card)

    def change(self, model: Model, network: ViT, context: Context) -> Self:
        teacher, task, card = context.teacher, context.task, model.card
        assert teacher
        pool = draw(task.labelled, None, self.seed) if self.labels else context.images.order
        pool = pool[: self.images]
        # A pass/reject threshold will need all the images that can be spared.
        most = len(pool) if task.demands.ok_class else MOST_HELD_OUT
        fit, held = hold_out_to_select(pool, min(SELECTING_SHARE, most / max(len(pool), 1)))
        objective = Distillation(model, teacher, self, pool)
        lessons = content_key(objective.blocks_asked, self.augment, self.seed)[:12]
        teacher.keep_in(task.workspace.scratch / f"teacher-{lessons}" if task.workspace else None)
        earlier = sum(self.name in step for step in card.steps)
        train(objective, fit, held, self.name + f"-{earlier + 1}" * bool(earlier), task.workspace)
        # A teacher passes on the labels that it learned.
        learned = {image.digest for image in fit}
        learned &= learned if self.labels else set(card.probed_on)
        card.trained_on = sorted(learned.union(card.trained_on))
        return self


class Qat(Distill):
    """It follows `quantize`, whose scales it starts from and goes on to learn."""

    name: ClassVar[str] = "qat"
