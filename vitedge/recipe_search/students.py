"""Which students a search tries, teaching each one once, and which may be believed."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from vitedge.data.folders import ImageFile
from vitedge.deploy.targets import Target
from vitedge.models.importers.weights import WeightsUnavailableError
from vitedge.models.model import Model
from vitedge.models.vit import ViT
from vitedge.passes.base import Context
from vitedge.passes.teach import Distill, Student, classes_not_shown, pseudo_labels
from vitedge.pipeline.build import apply_recipe, check_model_and_recipe, context_for
from vitedge.pipeline.recipe import Recipe
from vitedge.recipe_search import by_teacher
from vitedge.recipe_search.by_teacher import JudgedStudent, TeacherEstimator
from vitedge.recipe_search.context import MIN_IMAGES_PER_CLASS, NAME, SearchSetup, StartingPoint
from vitedge.recipe_search.estimator import Estimate, trial_logits
from vitedge.support.cache import cached
from vitedge.support.messages import InputError, log
from vitedge.support.settings import read_yaml

AUTO, NONE = "auto", "none"
LIST_FILE = Path(__file__).with_name("students.yaml")
# A listed student is tried only if it takes at most this share of the model's work.
MAX_SHARE = 0.6
# The most fitting images that also judge a whole student.
MAX_SPARE = 200
# Of the time that is left.
DISTILLING_SHARE = 0.3
MIN_DISTILLING_IMAGES = 200
MIN_EPOCHS, MAX_EPOCHS = 4, 30
# A step on one image, in passes of the student. The teacher answers a view for every other step.
STEP_COST, EPOCHS_PER_VIEW = 3, 2


@dataclass(frozen=True)
class Backbone:
    """A student that has been loaded once, and so is known to be there and to suit the target."""

    step: Student
    is_vit: bool
    knows_classes: bool
    gmacs: float


def _named(given: Sequence[str]) -> list[str]:
    return [name for name in dict.fromkeys(given) if name not in (AUTO, NONE)]


def check_students(given: Sequence[str]) -> None:
    if {AUTO, NONE} <= set(given):
        raise InputError("--student auto cannot go with --student none. Give one or the other.")
    if "" in given:
        raise InputError("--student is empty. Give auto, none, or the name of a model.")


def load_students(given: Sequence[str], teacher: Model, target: Target) -> list[Backbone]:
    """From the least work to the most."""
    most = MAX_SHARE * teacher.gmacs() if given and NONE not in given else 0
    listed = [each["model"] for each in read_yaml(LIST_FILE) if each["gmacs"] <= most]
    named, found = _named(given), dict[str, Backbone]()
    for name in dict.fromkeys([*named, *listed]):
        try:
            student, knows_classes = Student(model=name).load(teacher)
            check_model_and_recipe(student, Recipe(name), target)
            _check_uncut(student)
        except WeightsUnavailableError:
            log.warning("The student %s was skipped, as it could not be downloaded.", name)
        except InputError as error:
            if name in named:
                raise InputError(f"--student {name} cannot be used. {error}") from error
            log.info("The student %s was skipped. %s", name, error)
        else:
            sha256 = student.card.source.sha256
            step = Student(model=name, sha256=sha256)
            backbone = Backbone(
                step, isinstance(student.network, ViT), knows_classes, student.gmacs()
            )
            found.setdefault(sha256, backbone)
    return sorted(found.values(), key=lambda each: each.gmacs)


def _check_uncut(student: Model) -> None:
    if any(block.reduction for block in student.network.structure.blocks):
        raise InputError("Its tokens are already reduced. Name the model before that.")


@dataclass
class StudentPool:
    """`own` is the original. `judged_by` gathers the names of any judges that were asked."""

    setup: SearchSetup
    own: StartingPoint
    students: list[Backbone]
    judged_by: list[str] = field(default_factory=list)
    _taught: dict[str, StartingPoint] = field(default_factory=dict)

    def taught(self, student: Backbone, size: tuple[int, int] | None = None) -> StartingPoint:
        """In the place of the original."""
        step = self._step(student).model_copy(update={"size": size})
        if (key := step.model_dump_json()) not in self._taught:
            # The pass swaps the network, and leaves the teacher's as it is.
            model = copy.copy(self.own.model)
            steps = list(apply_recipe(self.setup.problem, model, Recipe(step.name, (step,))).passes)
            self._taught[key] = replace(self.own, model=model, steps=steps)
        return self._taught[key]

    def untaught(self, student: Backbone) -> Model:
        """With its pseudo-labels, and so with all that fitting it a head takes."""
        step, teacher = self._step(student), self.own.model
        model = step.replacement(teacher)
        if not student.knows_classes:
            labelled, unlabelled = step.teaching_images(self._context)
            model.card.pseudo_labels = pseudo_labels(teacher, unlabelled, labelled)
        return model

    def distilled(self, student: Backbone) -> Backbone | None:
        """The same with distillation, if there are the images and the time."""
        setup = self.setup
        count = len(self._step(student).teaching_images(self._context)[1])

        def choose() -> Distill | None:
            teacher = setup.speed(self.own.model).in_trial
            per_image = teacher / EPOCHS_PER_VIEW
            per_image += STEP_COST * teacher * student.gmacs / self.own.model.gmacs()
            epochs = int(DISTILLING_SHARE * setup.time_budget.left / (count * per_image))
            if (epochs := min(epochs, MAX_EPOCHS)) < MIN_EPOCHS:
                return None
            return Distill(by="logits", epochs=epochs, views=epochs // EPOCHS_PER_VIEW)

        # With fewer, it forgets more of its classes than it learns.
        if count < max(
            MIN_DISTILLING_IMAGES, MIN_IMAGES_PER_CLASS * len(self.own.model.card.labels)
        ):
            return None
        inputs = setup.key, student.step.sha256, setup.time_budget.seconds, count
        if not (distill := cached("distillation", inputs, Distill | None, choose)):
            return None
        return replace(student, step=student.step.model_copy(update={"distill": distill}))

    def prepare_without_refits(self, estimator: TeacherEstimator) -> None:
        """Leave out those that cannot learn every class, and judge those that can be judged."""
        if not self.own.model.card.labels:
            return
        learners = [each for each in self.students if not each.knows_classes]
        knowing = [each for each in self.students if each.knows_classes]
        if learners and (unseen := self._classes_not_shown(learners[0])):
            log.info("No student gets a new head, as no image that may teach shows '%s'.", unseen)
            self.students, learners = knowing, []
        has_labels = set(estimator.images) <= set(self.setup.problem.labelled)
        # A small network can beat the original on images that it was trained on, and no judge or
        # label shows that. So of those that came with the classes, only the largest is judged.
        for student in [*(learners if has_labels else []), *knowing[-1:]]:
            self._judge(student, estimator, has_labels)

    def _judge(self, student: Backbone, estimator: TeacherEstimator, has_labels: bool) -> None:
        original, model, name = self.own.model, self.taught(student).model, student.step.model
        # One that came with the classes has learned nothing from these.
        count = min(self.own.fitting, MAX_SPARE) if student.knows_classes else 0
        spare = self._context.images.order[:count]
        images, as_loaded = [*estimator.images, *spare], student.step.replacement(original)
        if not {image.digest for image in images}.isdisjoint(as_loaded.card.fitted_on):
            return
        panel = [] if has_labels else by_teacher.load_judges(original, model)
        if not (has_labels or panel):
            log.warning(
                f"There are neither labels nor independent judges for the student {name}, so "
                "every answer that it changes counts against it. Give --data a train/ folder."
            )
            return
        answers = estimator.answers(model)
        card = original.card
        metric = self.setup.problem.metric
        self.judged_by = [each.card.source.name for each in panel]

        def loss() -> Estimate:
            theirs = _with_spare(original, estimator.reference, spare)
            ours = _with_spare(model, answers, spare)
            if has_labels:
                truth = torch.tensor(card.truth(images))
                return by_teacher.loss_by_labels(card.task, truth, theirs, ours, metric)
            verdicts = [trial_logits([each], images, "Asking a judge")[0] for each in panel]
            return by_teacher.loss_by_judges(card.task, verdicts, theirs, ours, metric)

        inputs = self.setup.key, model.identity(), len(images), self.judged_by
        found = cached("judged", inputs, Estimate, loss)
        by = " and ".join(self.judged_by) or "the labels"
        log.info("By %s, %s loses %.2f points (at most %.2f).", by, name, found.drop, found.bound)
        estimator.add_student(JudgedStudent(answers, found))

    @cached_property
    def _context(self) -> Context:
        return context_for(self.setup.problem, self.own.model, Recipe(NAME))

    def _classes_not_shown(self, student: Backbone) -> str | None:
        """The first. The teacher is not asked if the images are too few whatever they show."""
        labelled, unlabelled = self._step(student).teaching_images(self._context)
        card = self.own.model.card
        if len(labelled) + len(unlabelled) >= len(card.labels):
            card = self.untaught(student).card
        return next(iter(classes_not_shown(card, labelled)), None)

    def _step(self, student: Backbone) -> Student:
        settings: dict[str, object] = {"unlabelled": self.setup.counts(self.own.model).unlabelled}
        if not self.own.estimator.last_steps:
            # Its cuts are measured from it, so it is also what they should learn from.
            settings |= {"images": self.own.fitting, "becomes_teacher": True}
        return student.step.model_copy(update=settings)


def _with_spare(model: Model, answers: Tensor, spare: Sequence[ImageFile]) -> Tensor:
    if not spare:
        return answers
    return torch.cat([answers, trial_logits([model], spare, "Reading more answers")[0]])
