"""A candidate's answers for the images that judge it, which it must never have learned.

Few images must go far. So a head gives its leave-one-out answers, and a trained candidate is
cross-fitted: each fold of the images is answered by a copy whose blocks learned only the other.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from safetensors.torch import load, save
from torch import Tensor

from vitedge.data.folders import ImageFile
from vitedge.data.roles import balanced_draw, draw, inseparable
from vitedge.models.model import Answers, Model, weights_sha256
from vitedge.passes.base import Pass
from vitedge.passes.calibration import Calibration, CalibrationImages
from vitedge.passes.cut import Resize
from vitedge.passes.teach import JUDGING_IMAGES, MAX_UNLABELLED, NewReadout, Teach
from vitedge.pipeline.build import apply_recipe, context_for
from vitedge.pipeline.recipe import Recipe
from vitedge.recipe_search.race import Candidate
from vitedge.support.cache import Cache
from vitedge.support.messages import InputError
from vitedge.training.distributed import has_usable_gpu
from vitedge.training.features import answers_of, head_inputs, logits_of, outputs
from vitedge.training.heads import Examples, examples_of, last_class_weights, solve
from vitedge.training.problem import Problem
from vitedge.training.teach import require_labels, teach

NAME = "search"
FOLDS = 2
# A head needs several images of a class, so of many classes the first rung has only some.
FEW_IMAGES, FEW_CLASSES = 400, 40
MIN_IMAGES_PER_CLASS = 5
CONFIRMING_SHARE = 0.15
# Unlabelled images make up so many. More would leave a CPU no time to train at all.
TRAINED_ON_A_CPU = 1200
# A shallow candidate trains whole, for as many epochs as this work for each image allows.
SHALLOW, SHALLOW_GMACS, MAX_EPOCHS = 4, 1.0, 12
EPOCHS, CNN_RATE = 4, 1e-3
# With so many images of each class, matching the teacher's features only wastes a small model.
ENOUGH_WITHOUT_HINTS = 50
# The features of so many passes over the images are kept.
PASSES_KEPT = 8


@dataclass(frozen=True)
class Roles:
    """`confirming` images meet only built files. The `labelled` and `unlabelled` ones teach.

    Of the calibration images, only the first `teaching` do, and other passes read only the first
    `fitting`.
    """

    judging: list[ImageFile]
    confirming: list[ImageFile]
    labelled: list[ImageFile]
    unlabelled: list[ImageFile]
    fitting: int
    teaching: int | None = None


def roles_for(model: Model, problem: Problem, most: int = JUDGING_IMAGES) -> Roles:
    """At most so many labelled images judge, if there are enough to give each candidate a head."""
    order, labelled = CalibrationImages(problem.images, Calibration()).order, problem.labelled
    known, labelled = {image.digest for image in labelled}, balanced_draw(labelled, most)
    if problem.metric.needs_labels and _can_judge_by(labelled, model):
        others = [image for image in order if image.digest not in known][
            : MAX_UNLABELLED if has_usable_gpu() else max(TRAINED_ON_A_CPU - len(labelled), 0)
        ]
        return Roles(labelled, draw(problem.validation, most // 3), labelled, others, len(order))
    order = order[:MAX_UNLABELLED]
    fitting = min(Calibration().pruning_images, -(-len(order) // 2))
    teaching = len(order) - round(CONFIRMING_SHARE * (len(order) - fitting))
    places = {image: at for at, image in enumerate(order)}
    first = {
        image: min(map(places.__getitem__, some)) for some in inseparable(order) for image in some
    }
    if not (judging := [image for image in order[:teaching] if first[image] >= fitting]):
        raise InputError(
            f"A search needs spare images to compare candidates on, and the {len(order)} training "
            "images leave none. Give more different images with --calibration."
        )
    confirming = [image for image in order if first[image] >= teaching]
    return Roles(judging, confirming, [], order[:teaching], fitting, teaching)


def _can_judge_by(labelled: Sequence[ImageFile], model: Model) -> bool:
    try:
        require_labels(labelled, model, "A search")
    except InputError:
        return False
    return len(labelled) >= MIN_IMAGES_PER_CLASS * len(model.card.labels)


def few_rows(classes: Sequence[object]) -> list[int]:
    """Of images with these classes, those of the first rung."""
    kept = [*dict.fromkeys(classes)][: FEW_CLASSES if len(classes) > FEW_IMAGES else None]
    return [row for row, name in enumerate(classes) if name in kept][:FEW_IMAGES]


class Trials:
    """`key` stands for the `original` and the images. Answers are cached, so a rerun continues."""

    def __init__(self, original: Model, problem: Problem, roles: Roles, key: object) -> None:
        self._original, self._problem, self._roles, self._key = original, problem, roles, key
        # The original learned the labels, and its answers would leak them into held-out ones.
        self.for_heads = [] if roles.labelled and original.card.labels else roles.unlabelled
        teaching = len(roles.labelled) + len(self.for_heads)
        self.of_a_class = teaching / max(len(original.card.labels), 1)
        self._weights = last_class_weights(original.card)
        self._features: dict[object, Tensor] = {}
        self._answered: dict[object, Tensor] = {}

    @cached_property
    def teacher(self) -> Answers:
        roles = self._roles
        return answers_of(self._original, [*roles.labelled, *roles.unlabelled, *roles.confirming])

    def examples(self, labelled: Sequence[ImageFile], others: Sequence[ImageFile]) -> Examples:
        answers = self.teacher.of([*labelled, *others])
        return examples_of(self._original.card, labelled, answers, self._weights)

    @cached_property
    def all_examples(self) -> Examples:
        return self.examples(self._roles.labelled, self.for_heads)

    def own_answers(self, candidate: Candidate, images: Sequence[ImageFile]) -> Tensor:
        if not candidate.cuts:
            return answers_of(candidate.backbone.model, images).logits
        return self._kept(
            candidate, "own", images, lambda: logits_of(self._cut(candidate), images, False)
        )

    def head_answers(
        self,
        candidate: Candidate,
        deepest: Candidate,
        examples: Examples,
        images: Sequence[ImageFile],
    ) -> Tensor:
        """Its features are read together with those of each depth up to the `deepest`."""

        def answer() -> Tensor:
            features = self._head_inputs(candidate, deepest, examples.images)
            return _held_out(features, examples, images)

        return self._kept(candidate, ("head", len(examples.images)), images, answer)

    def refitted_answers(self, candidate: Candidate, model: Model) -> Tensor:
        """For the judging images, of its built `model` with a head that has not learned each."""
        images, how = self._roles.judging, ("refitted", weights_sha256(model.network))
        return self._kept(candidate, how, images, lambda: self._held_out_answers(model, images))

    def trained_answers(self, candidate: Candidate, folds: int) -> tuple[list[int], Tensor]:
        """For the judging images in so many folds, and their rows."""
        rows, parts = [row for fold in self._folds[:folds] for row in fold], []
        for fold in filter(None, self._folds[:folds]):
            held = [self._roles.judging[row] for row in fold]
            answer = partial(self._trained_without, candidate, held)
            parts.append(self._kept(candidate, self.effort(candidate).record(), held, answer))
        return sorted(rows), torch.cat(parts)[np.argsort(rows)]

    def effort(self, candidate: Candidate) -> Teach:
        return self._teach(**self.training(candidate))

    def head(self, readout: NewReadout | None, temperature: float | None = None) -> Teach:
        step = self._teach(blocks=0, readout=readout, temperature=temperature)
        return step.model_copy(update={"unlabelled": len(self.for_heads)})

    def training(self, candidate: Candidate) -> dict[str, Any]:
        """A CPU trains the last blocks, and a GPU all of them."""
        settings: dict[str, Any] = {"blocks": SHALLOW, "epochs": EPOCHS}
        settings |= {"readout": candidate.readout}
        if self._original.card.labels and self.of_a_class >= ENOUGH_WITHOUT_HINTS:
            settings |= {"features": 0}
        is_vit = candidate.backbone.is_vit
        settings |= {} if is_vit else {"learning_rate": CNN_RATE}
        if has_usable_gpu():
            settings |= {"blocks": None, "views": None, "epochs": MAX_EPOCHS, "layer_decay": 0.75}
        elif not is_vit:  # whose depthwise convolutions learn slower in bfloat16
            settings |= {"blocks": SHALLOW - 1, "precision": "fp32"}
        elif candidate.depth <= SHALLOW:
            epochs = min(max(int(SHALLOW_GMACS / candidate.gmacs), EPOCHS), MAX_EPOCHS)
            settings |= {"blocks": None, "views": None, "epochs": epochs}
        return settings

    def recipe(self, candidate: Candidate) -> Recipe:
        """In float. None of its passes can reach the images that only confirm, or only judge."""
        steps = self._cutting_passes(candidate)
        steps += [self.effort(candidate)] if candidate.is_trained else []
        if candidate.is_taught:
            steps.append(self.head(candidate.readout, candidate.temperature))
        usual, most = Calibration(), self._roles.fitting
        counts = {name: min(getattr(usual, name), most) for name in ("images", "pruning_images")}
        return Recipe(NAME, tuple(steps), usual.model_copy(update=counts))

    def made(self, candidate: Candidate) -> tuple[Model, Recipe]:
        """By the ordinary passes, so that `compress` can replay it."""
        # The pass for a student leaves the original's network as it is.
        model = (copy.copy if candidate.backbone.student else copy.deepcopy)(self._original)
        return model, apply_recipe(self._problem, model, self.recipe(candidate))

    def _cutting_passes(self, candidate: Candidate) -> list[Pass]:
        steps = [self.head(x.readout) if isinstance(x, Teach) else x for x in candidate.cuts]
        if not (student := candidate.backbone.student):
            return steps
        # It gets its first head at the size that it will have, which takes far less time.
        own = {"size": candidate.size, "unlabelled": len(self.for_heads)}
        student = student.model_copy(update=self._teaching | own)
        return [student, *(step for step in steps if not isinstance(step, Resize))]

    def _head_inputs(
        self, candidate: Candidate, deepest: Candidate, images: Sequence[ImageFile]
    ) -> Tensor:
        # Training and building will read these again, and then find them cached.
        is_whole = candidate.readout == "tokens" and len(images) > FEW_IMAGES
        if is_whole or not candidate.family:
            return head_inputs(self._cut(candidate), images)
        key = candidate.backbone, candidate.family, len(images)
        if (found := self._features.pop(key, None)) is None or found.shape[1] < candidate.depth:
            network = (model := self._cut(deepest)).vit

            def read(pixels: Tensor) -> Tensor:
                blocks = network.block_outputs(pixels, with_owners=False)
                return torch.stack([network.read_out(each, "pooled") for each in blocks], dim=1)

            rows = outputs(model, images, read, "Reading every depth", False)
            found = torch.stack([row.half() for row in rows])
        self._features = dict([*self._features.items(), (key, found)][-PASSES_KEPT:])
        # The pooled readout begins with the other one.
        width = candidate.backbone.model.vit.structure.with_readout(candidate.readout).features
        return found[:, candidate.depth - 1, :width].float()

    def _trained_without(self, candidate: Candidate, held: Sequence[ImageFile]) -> Tensor:
        model, roles, barred = self._cut(candidate), self._roles, set(held)
        labelled, others = (
            [x for x in part if x not in barred] for part in (roles.labelled, roles.unlabelled)
        )
        model.teacher_answers = self.teacher.of([*labelled, *others])
        teach(model, replace(self._problem, labelled=labelled), self.effort(candidate))
        return self._held_out_answers(model, held, temperature=1)

    def _held_out_answers(
        self, model: Model, images: Sequence[ImageFile], temperature: float | None = None
    ) -> Tensor:
        """Those of a head on its features, which is fitted on all other examples."""
        examples = self.all_examples
        return _held_out(head_inputs(model, examples.images), examples, images, temperature)

    @cached_property
    def _folds(self) -> list[list[int]]:
        """Each has its share of every class. Copies, and photos of one part, stay together."""
        rows = {image: row for row, image in enumerate(self._roles.judging)}
        folds: list[list[int]] = [[] for _ in range(FOLDS)]
        for some in sorted(inseparable(self._roles.judging), key=lambda some: some[0].class_name):
            min(folds, key=len).extend(rows[image] for image in some)
        return folds

    def _cut(self, candidate: Candidate) -> Model:
        """With any new head yet to be fitted."""
        if candidate.shortcut:
            return candidate.shortcut()
        model, roles = copy.deepcopy(candidate.backbone.model), self._roles
        model.teacher_answers = self._for_cutting()
        context = context_for(self._problem, model, replace(self.recipe(candidate), passes=()))
        if candidate.readout:
            model.vit.change_readout(candidate.readout)
        for step in candidate.cuts:
            if isinstance(step, Teach):
                teach(model, replace(self._problem, labelled=roles.labelled), step)
            else:
                step.apply(model, context)
        return model

    def _for_cutting(self) -> Answers:
        """What a head that is fitted between two cuts learns from."""
        return self.teacher.of([*self._roles.labelled, *self.for_heads])

    def _kept(
        self,
        candidate: Candidate,
        how: object,
        images: Sequence[ImageFile],
        answer: Callable[[], Tensor],
    ) -> Tensor:
        made = candidate.backbone.model.card.source.sha256, [x.record() for x in candidate.cuts]
        cache = Cache("search", self._key, made, candidate.readout, how, [x.digest for x in images])
        if cache.folder not in self._answered:
            entry = cache.get("answers")
            self._answered[cache.folder] = (
                load(entry)["answers"] if entry else answer().contiguous()
            )
            cache.put("answers", entry or save({"answers": self._answered[cache.folder]}))
        return self._answered[cache.folder]

    def _teach(self, **settings: Any) -> Teach:
        return Teach(class_weights=self._weights, **settings, **self._teaching)

    @property
    def _teaching(self) -> dict[str, Any]:
        counts = {"labelled": len(self._roles.labelled), "unlabelled": len(self._roles.unlabelled)}
        return counts | {"images": self._roles.teaching}


def _held_out(
    features: Tensor,
    examples: Examples,
    images: Sequence[ImageFile],
    temperature: float | None = None,
) -> Tensor:
    rows = {image: row for row, image in enumerate(examples.images)}
    return solve(features, examples, None, temperature).held_out[[rows[image] for image in images]]
