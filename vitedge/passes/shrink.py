"""Making a model as small as the user's task allows."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar

from pydantic import Field

from vitedge.calibrate.images import classes_in_turn
from vitedge.data.roles import draw
from vitedge.errors import InputError
from vitedge.models.model import Model
from vitedge.models.structure import ViTStructure
from vitedge.models.vit import ViT
from vitedge.passes.base import Context, Pass, Structure
from vitedge.passes.fit_head import FitHead
from vitedge.passes.ladder import climb, cost_of, smallest_size
from vitedge.passes.prune_heads import PruneHeads
from vitedge.passes.prune_mlp import PruneMlp
from vitedge.passes.pruning import Pruning
from vitedge.passes.quantize import Quantize
from vitedge.passes.resize import Resize
from vitedge.progress import log
from vitedge.training.judging import Judge
from vitedge.training.probe import require_labels
from vitedge.training.task import Task

PRUNING_RATIOS = 0.5, 0.25
MOST_PRUNING_TRIALS = 8
# A trial on a model that kept more of its cost takes minutes, and such a task has little to spare.
PRUNE_BELOW_COST = 0.25


class Shrink(Pass):
    """It resolves into the plain passes that it chose. At most `images` judge each candidate."""

    name: ClassVar[str] = "shrink"
    images: int = Field(3000, ge=4, strict=True)

    def check(self, structure: Structure) -> Structure:
        if isinstance(structure, ViTStructure) and any(b.reduction for b in structure.blocks):
            raise InputError("the tokens are already reduced. Start from the model before that.")
        return structure

    def check_task(self, model: Model, task: Task) -> None:
        require_labels(self._judging(task).labelled, model.card, "`shrink`")

    def judge(self, model: Model, task: Task) -> Judge:
        return Judge(model, self._judging(task).labelled, task.demands)

    def apply(self, model: Model, context: Context) -> list[Pass]:
        judge = self.judge(model, context.task)
        log.info(
            "On held-out training images the model scores %.1f%%, and may lose %.2g points.",
            *(judge.reference_top1, judge.allowed),
        )
        if not isinstance(model.network, ViT):
            steps = [Resize(size=smallest_size(model, judge)), FitHead()]
            return [done for step in steps for done in step.apply(model, context)]
        search = _Search(model, judge, replace(context, task=self._judging(context.task)))
        search.run()
        # What was judged on a sample is fitted on all of the images.
        *steps, head = search.steps
        return [*steps, *head.model_copy(update={"penalty": None}).apply(model, context)]

    def _judging(self, task: Task) -> Task:
        return replace(task, labelled=classes_in_turn(draw(task.labelled, None))[: self.images])


class _Search:
    """Each change is tried on a copy, with a new head, and kept if the judge accepts it."""

    def __init__(self, model: Model, judge: Judge, context: Context) -> None:
        self._model, self._judge, self._context = model, judge, context
        self.steps: list[Pass] = []

    def run(self) -> None:
        whole = cost_of(self._model.network.structure)
        for step in climb(self._model, self._judge, self._context):
            self.steps += step.apply(self._model, self._context)
        if cost_of(self._model.network.structure) <= PRUNE_BELOW_COST * whole:
            self._prune()
        if "int8" in self._context.precisions:
            # Rounding is one try and not a search, so it needs no margin against a lucky draw.
            self._try(Quantize(mode="auto"), "INT8", caution=0)

    def _prune(self) -> None:
        """MLPs and heads in turn, in smaller steps once a larger one has failed."""
        waiting: list[tuple[Callable[..., Pruning], tuple[float, ...]]] = [
            (PruneMlp, PRUNING_RATIOS),
            (PruneHeads, PRUNING_RATIOS),
        ]
        for _ in range(MOST_PRUNING_TRIALS):
            if not waiting:
                return
            kind, ratios = waiting.pop(0)
            step = kind(ratio=ratios[0])
            if not (
                self._can_prune(step) and self._try(step, f"{step.ratio:.0%} fewer {step.what}")
            ):
                ratios = ratios[1:]
            waiting += [(kind, ratios)] * bool(ratios)

    def _can_prune(self, step: Pruning) -> bool:
        structure = self._model.network.structure
        assert isinstance(structure, ViTStructure)
        return 0 < step.count(structure) <= step.most(structure)

    def _try(self, step: Pass, what: str, caution: float = 1) -> bool:
        trial = copy.deepcopy(self._model)
        done = step.apply(trial, self._context)
        head, solution = FitHead().fit(trial, self._context)
        is_accepted = self._judge.excess(solution.held_out, caution) <= 0
        top1 = self._judge.top1(solution.held_out)
        log.info("With %s: %.1f%%, %s.", what, top1, "kept" if is_accepted else "not kept")
        if is_accepted:
            self._model.network, self._model.card = trial.network, trial.card
            self.steps += [*done, head]
        return is_accepted
