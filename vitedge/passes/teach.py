"""The passes that teach: new heads, distillation, and smaller pretrained students."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal

from pydantic import Field

from vitedge.data.folders import ImageFile
from vitedge.data.roles import SELECTING_SHARE, balanced_draw, draw, hold_out_to_select
from vitedge.models.loading import load_model
from vitedge.models.model import Model
from vitedge.models.network import Structure
from vitedge.models.wrapped import Wrapped
from vitedge.passes.base import Context, Pass
from vitedge.passes.calibration import CalibrationImages
from vitedge.passes.cut import Resize, Side
from vitedge.passes.quantize import Quantize
from vitedge.support.messages import InputError, log
from vitedge.tasks.classes import check_class_weights
from vitedge.tasks.task import ClassWeights
from vitedge.training.distillation import Distillation, DistillConfig, GraphQat, Teacher
from vitedge.training.heads import last_class_weights
from vitedge.training.loop import train
from vitedge.training.problem import Problem
from vitedge.training.settings import Effort, Epochs
from vitedge.training.teach import learn_from, lesson_for, require_labels, teach

# The teacher's answers are a steady measure, so few images need to be held out.
MAX_HELD_OUT = 96
NewReadout = Literal["tokens", "pooled"]
MAX_UNLABELLED = 2000
JUDGING_IMAGES = 3000


class Distill(Pass, DistillConfig):
    name: ClassVar[str] = "distill"
    needs_teacher: ClassVar[bool] = True

    @property
    def reads_labels(self) -> bool:
        return self.labels > 0

    def check(self, structure: Structure) -> Structure:
        return structure

    def check_problem(self, model: Model, problem: Problem) -> None:
        if self.labels:
            model.card.task.require_learning(f"`labels` in `{self.name}`")
        if self.labels and not model.card.labels:
            raise InputError(f"`{self.name}` reads no labels for an embedding. Set `labels: 0`.")
        if self.labels and not problem.labelled:
            raise InputError(
                f"`{self.name}` with `labels` needs labelled training images. Give "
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
        return structure.with_readout(self.readout)

    def check_problem(self, model: Model, problem: Problem) -> None:
        model.card.task.require_learning("`fit_head`")
        check_class_weights(self.class_weights, model.card.labels)
        if model.card.labels:
            require_labels(problem.labelled, model, "`fit_head`")

    def apply(self, model: Model, context: Context) -> list[Pass]:
        if self.readout:
            model.vit.change_readout(self.readout)
        weights = self.class_weights or last_class_weights(model.card)
        penalty = lesson_for(model).fit_head(context.problem, weights, self.penalty)
        return [self.model_copy(update={"class_weights": weights, "penalty": penalty})]


class Taught(Pass):
    """It learns from labels, and from the teacher's answers on at most `unlabelled` other images.

    Only the first `images` of the calibration images may teach it, by label or not, and only so
    many `labelled` ones, drawn evenly from the classes.
    """

    fits_head: ClassVar[bool] = True
    images: int | None = Field(None, ge=0, strict=True)
    labelled: int | None = Field(None, ge=0, strict=True)
    unlabelled: int = Field(MAX_UNLABELLED, ge=0, strict=True)

    def check(self, structure: Structure) -> Structure:
        return structure

    def teaching_images(self, context: Context) -> tuple[list[ImageFile], list[ImageFile]]:
        """The labelled, and the unlabelled."""
        order, labelled = context.images.order, context.problem.labelled
        labelled = labelled if self.labelled is None else balanced_draw(labelled, self.labelled)
        allowed, known = order[: self.images], {image.digest for image in labelled}
        barred = {image.digest for image in order[len(allowed) :]}
        unlabelled = [image for image in allowed if image.digest not in known][: self.unlabelled]
        return [image for image in labelled if image.digest not in barred], unlabelled


class Teach(Taught, Effort):
    """By default it takes about a minute: the last blocks train on cached activations."""

    name: ClassVar[str] = "teach"
    needs_teacher: ClassVar[bool] = True
    readout: NewReadout | None = None
    blocks: int | None = Field(4, ge=0, strict=True)
    views: int | None = Field(2, ge=1, strict=True)
    epochs: Epochs = 4
    learning_rate: float | None = Field(5e-4, gt=0, strict=True)
    layer_decay: float = Field(1.0, gt=0, le=1, strict=True)

    @property
    def acts_as(self) -> str:
        return FitHead.name if self.blocks == 0 else self.name

    def check(self, structure: Structure) -> Structure:
        return structure.with_readout(self.readout)

    def check_problem(self, model: Model, problem: Problem) -> None:
        model.card.task.require_learning("`teach`")
        model.card.truth(problem.labelled)  # refuses unknown classes
        check_class_weights(self.class_weights, model.card.labels)

    def record(self) -> dict[str, Any]:
        """None is no default here, but says that all blocks train, or in any number of views."""
        if self.blocks == 0:  # a head is solved for, and has no settings of training
            own = {*Taught.model_fields, "blocks", "readout", "class_weights", "temperature"}
            return {self.name: self.model_dump(mode="json", include=own, exclude_none=True)}
        return {
            self.name: super().record()[self.name] | {"blocks": self.blocks, "views": self.views}
        }

    def apply(self, model: Model, context: Context) -> list[Pass]:
        assert context.teacher
        labelled, unlabelled = self.teaching_images(context)
        labelled = learn_from(context.teacher.model, model, labelled, [*labelled, *unlabelled])
        if self.readout:
            model.vit.change_readout(self.readout)
        effort = self.by_default(model.card.task.training)
        teach(model, replace(context.problem, labelled=labelled), effort)
        return [effort.model_copy(update={"unlabelled": len(unlabelled)})]


class Student(Taught):
    """One that lacks the classes gets a head in closed form.

    `sha256` is that of its weights, so that a replay cannot get others under the same name.
    """

    name: ClassVar[str] = "student"
    comes_first: ClassVar[bool] = True
    model: str = Field(min_length=1)
    sha256: str | None = None
    size: Side | tuple[Side, Side] | None = None
    class_weights: ClassWeights | None = None
    distill: Distill | None = None
    becomes_teacher: bool | None = None

    @property
    def trains(self) -> bool:
        return self.distill is not None

    @property
    def renews_teacher(self) -> bool:
        return bool(self.becomes_teacher)

    def replacement(self, model: Model) -> Model:
        """With the classes of `model`, and its region. A new head is yet to be fitted."""
        return self.load(model)[0]

    def check_problem(self, model: Model, problem: Problem) -> None:
        model.card.truth(problem.labelled)  # refuses unknown classes
        check_class_weights(self.class_weights, model.card.labels)
        if self.distill:
            model.card.task.require_learning("The `distill` inside `student`")
        if self.distill and self.distill.labels:
            raise InputError(
                "The `distill` inside `student` reads no labels. For those, add a `distill` pass."
            )

    def apply(self, model: Model, context: Context) -> list[Pass]:
        student, knows_classes = self.load(model)
        card, (labelled, unlabelled) = student.card, self.teaching_images(context)
        if not card.labels and self.images is not None:  # the other labelled images judge it
            allowed = {image.digest for image in context.images.order[: self.images]}
            labelled = [image for image in labelled if image.digest in allowed]
        card.note_fitted(model.card.fitted_on)
        card.marks = card.marks | model.card.marks
        weights = self.class_weights or last_class_weights(model.card)
        problem, head = (
            replace(context.problem, labelled=labelled),
            Effort(blocks=0, class_weights=weights),
        )
        if not knows_classes:
            unanswered = [] if card.targets(labelled) else labelled
            taught = learn_from(model, student, labelled, [*unanswered, *unlabelled])
            problem = replace(problem, labelled=taught)
            log.info(
                "Teaching %s from %d labels, and from the teacher's answers on %d other images.",
                *(self.model, len(labelled), len(unlabelled)),
            )
            teach(student, problem, head)
        if self.distill:
            self.distill.apply(student, _distilling(context, model, unlabelled))
            if (labelled or not card.labels) and not knows_classes:
                teach(student, problem, head)
        model.become(student)
        found = {"sha256": card.source.sha256, "class_weights": weights}
        used = unlabelled if self.distill or not knows_classes else []
        return [self.model_copy(update=found | {"unlabelled": len(used)})]

    def load(self, original: Model) -> tuple[Model, bool]:
        """The student, and whether it has the teacher's classes already, or needs no head."""
        student, teacher = load_model(self.model), original.card
        card = student.card
        if self.sha256 not in (None, card.source.sha256):
            raise InputError(
                f"{self.model} no longer has the weights that this recipe was made with. Remove "
                "`sha256` to use them all the same."
            )
        if card.source.sha256 == teacher.source.sha256:
            raise InputError(f"{self.model} has the model's own weights. Name another student.")
        if student.scheme:
            raise InputError(f"{self.model} is already quantized. Name the model before that.")
        if not (knows_classes := bool(teacher.labels) and card.has_classes_of(teacher)):
            student.take_task_of(original, teacher.labels)
        card.labels, card.synsets = teacher.labels, teacher.synsets
        if self.size is not None:
            student.resize(Resize(size=self.size).image_size(student.network.structure))
        (card.take_region if knows_classes else card.frame_like)(teacher)
        return student, knows_classes or not teacher.task.learns


def _distilling(context: Context, teacher: Model, images: Sequence[ImageFile]) -> Context:
    """Labelled images stay out of it, so that their held-out answers still say what it can do."""
    if not images:
        raise InputError("To be distilled, a student needs unlabelled images in --calibration DIR.")
    problem = replace(context.problem.within(Student.name), images=images, labelled=())
    drawn = CalibrationImages(images, context.calibration)
    return replace(context, problem=problem, images=drawn, teacher=Teacher(teacher))


class Shrink(Pass):
    """It resolves into the plain passes that it chose. At most `images` judge each candidate."""

    name: ClassVar[str] = "shrink"
    fits_head: ClassVar[bool] = True
    followed_by: ClassVar[tuple[str, ...]] = ()
    spoil: ClassVar[str] = "change the model that it chose"
    images: int = Field(JUDGING_IMAGES, ge=4, strict=True)

    @property
    def judging_images(self) -> int:
        return self.images

    def check(self, structure: Structure) -> Structure:
        if any(block.reduction for block in structure.blocks):
            raise InputError("the tokens are already reduced. Start from the model before that.")
        return structure

    def check_problem(self, model: Model, problem: Problem) -> None:
        if model.card.task.learns:
            require_labels(balanced_draw(problem.labelled, self.images), model, "`shrink`")

    def apply(self, model: Model, context: Context) -> list[Pass]:
        raise AssertionError("`compress` puts the passes that it chooses in its place.")
