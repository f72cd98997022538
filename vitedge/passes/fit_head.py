"""A new linear head, solved for the model as it now is."""

from typing import ClassVar, Literal

from pydantic import Field

from vitedge.models.model import Model
from vitedge.models.structure import Structure
from vitedge.passes.base import Context, Pass
from vitedge.support.errors import InputError
from vitedge.training.class_weights import check_class_weights
from vitedge.training.linear_probe import fit_head, last_class_weights, require_labels
from vitedge.training.ridge import Solution
from vitedge.training.settings import ClassWeights
from vitedge.training.task import Task

NewReadout = Literal["tokens", "pooled"]


class FitHead(Pass):
    """Whatever is not given stays as the model has it, but for `penalty`, which is chosen.

    An embedding's head is fitted to give the original's embeddings, and so needs no labels.
    """

    name: ClassVar[str] = "fit_head"
    fits_head: ClassVar[bool] = True
    readout: NewReadout | None = None
    class_weights: ClassWeights | None = None
    penalty: float | None = Field(None, gt=0, strict=True)

    def check(self, structure: Structure) -> Structure:
        if structure.has_tokens:
            if self.readout == "tokens" and not structure.readout_tokens:
                raise InputError("it has no class token to read. Give `readout: pooled`.")
            return structure.model_copy(update={"readout": self.readout or structure.readout})
        if self.readout or structure.scheme:
            raise InputError(
                f"{structure.architecture} is not a plain Vision Transformer, so it takes no "
                "`readout`, and `fit_head` goes before `quantize`."
            )
        return structure

    def check_task(self, model: Model, task: Task) -> None:
        check_class_weights(self.class_weights, model.card.labels)
        if not model.card.is_embedding:
            require_labels(task.labelled, model.card, "`fit_head`")

    def apply(self, model: Model, context: Context) -> list[Pass]:
        return [self.fit(model, context)[0]]

    def fit(self, model: Model, context: Context) -> tuple["FitHead", Solution]:
        if self.readout:
            model.vit.change_readout(self.readout)
        weights = self.class_weights or last_class_weights(model.card)
        solution = fit_head(model, context.task.labelled, weights, self.penalty)
        found = {"class_weights": weights, "penalty": solution.penalty}
        return self.model_copy(update=found), solution
