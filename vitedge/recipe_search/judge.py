"""The race's judge: it enters the field, estimates candidates at each rung, and builds files."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from vitedge.deploy.artifact import open_artifact
from vitedge.models.model import Model
from vitedge.passes.base import Pass
from vitedge.passes.prune import Pruning
from vitedge.passes.quantize import Quantize
from vitedge.pipeline.build import apply_recipe, export_bundle
from vitedge.pipeline.recipe import Recipe
from vitedge.recipe_search import proposers
from vitedge.recipe_search.estimator import MARGIN, Estimate, Estimator, anchor_at
from vitedge.recipe_search.latency import Timer
from vitedge.recipe_search.profiler import solved_candidates
from vitedge.recipe_search.race import MEASURED_SHARE, Backbone, BuiltFile, Candidate, Rung
from vitedge.recipe_search.trials import (
    FEW_IMAGES,
    FOLDS,
    SHALLOW,
    Roles,
    Trials,
    few_rows,
    roles_for,
)
from vitedge.support.constraints import Constraints
from vitedge.support.files import discard
from vitedge.support.messages import log, track
from vitedge.training.features import answers_of
from vitedge.training.heads import Examples, solve
from vitedge.training.lesson import classes_not_shown
from vitedge.training.problem import Problem

FEW_WITH_OWN_HEAD = 150
# Each takes about as long as this work: reading an image, exporting, and quantizing a small CNN.
READING_GMACS, EXPORT_GMACS, CNN_INT8_GMACS = 0.15, 300, 4000
# In trials on one image: quantizing a ViT, pruning it, and running its file on one.
QUANTIZING_PASSES, PRUNING_PASSES, FILE_PASS = 500, 1000, 0.7
# Of its backbone's time. Only a leader that is so mildly cut can be beaten by the solver.
SOLVER_REACH = 0.5
FLOAT_SLOWDOWN = 2
# With so many images of each class, training is expected to leave these shares of a head's errors.
IMAGES_OF_A_CLASS, ERRORS_LEFT = (10, 100), (0.9, 0.65)
# If one half of the images leaves a share s of a head's errors, the other leaves s to this power.
SECOND_HALF = 0.25
# Of what all images show that the first few hid, the share that is taken to hold for others too.
SHARED_SURPRISE = 0.6


@dataclass(frozen=True)
class _Checked:
    """A candidate in one precision, as it was exported."""

    file: BuiltFile
    milliseconds: float
    answers: Tensor
    estimate: Estimate
    is_out: bool


class Judge:
    """The first of the `backbones` is the original. Files are built in `scratch`."""

    kind_of_trials: ClassVar[type[Trials]] = Trials
    kind_of_estimator: ClassVar[type[Estimator]] = Estimator
    roles_for = staticmethod(roles_for)
    # Of the usual cap on a search's time.
    patience: ClassVar[int] = 1

    def __init__(
        self,
        backbones: Sequence[Backbone],
        problem: Problem,
        roles: Roles,
        timer: Timer,
        scratch: Path,
        key: object,
    ) -> None:
        self._original, self._problem = backbones[0].model, replace(problem, workspace=None)
        self._roles, self.timer, self._scratch, self._key = roles, timer, scratch, key
        self._images, self._rows = [*roles.judging, *roles.confirming], range(len(roles.judging))
        self._builds, self._solved = count(), set[Backbone]()
        self.trials = self.kind_of_trials(self._original, self._problem, roles, key)
        # Its own answers would flatter a head on the images that it was fitted on.
        card = self._original.card
        probed = set(card.probed_on) & {image.digest for image in roles.labelled}
        self._is_probed = bool(card.labels and probed)
        truth = torch.tensor(card.truth(self._images)) if roles.labelled else None
        self.estimate = self.kind_of_estimator(
            card,
            self._reference(backbones[0]),
            truth,
            len(self._rows),
            self._limits(),
            problem.metric,
        )
        self.allowed, self._surprises = self.estimate.allowed, 0.0
        self._enter(backbones)

    @cached_property
    def errors_left(self) -> float:
        return float(np.interp(self.trials.of_a_class, IMAGES_OF_A_CLASS, ERRORS_LEFT))

    def errors(self, drop: float) -> float:
        return max(self.estimate.errors + drop, 0) + 1

    def _reference(self, original: Backbone) -> Tensor:
        """Its answers for all of the images."""
        reference = self.trials.teacher.of(self._images).logits
        if self._is_probed:
            examples = self.trials.examples(self._roles.labelled, [])
            reference[self._rows] = self._original_head(examples)
        return reference

    def _limits(self) -> Constraints:
        return self._problem.constraints

    def _entrants(self, backbones: Sequence[Backbone]) -> Iterator[Candidate]:
        labelled, card = self._roles.labelled, self._original.card
        answers = self.trials.teacher.of([*labelled, *self._roles.unlabelled])
        unseen = classes_not_shown(card, labelled, answers)
        if unseen and backbones[1:] and not any(each.knows_classes for each in backbones[1:]):
            log.warning(
                "No student gets a new head, as no image that may teach shows '%s' (%d such "
                "classes). Add a few images of each to --calibration, for a much faster model.",
                *(unseen[0], len(unseen)),
            )
        for each in backbones:
            has_head = not card.labels or each.model.network.classifier()
            if has_head and not unseen and (labelled or not each.knows_classes):
                yield from proposers.shapes_of(each, self.timer, is_taught=True, shallowest=0)
            if not each.student or (each.knows_classes and not labelled):
                kept = proposers.shapes_of(each, self.timer, is_taught=False)
                yield from (x for x in kept if x.is_original or not self._is_probed)

    def _enter(self, backbones: Sequence[Backbone]) -> None:
        self.field = list(self._entrants(backbones))
        # A new head on the uncut original gains no speed, and would only keep others from leading.
        for same in (x for x in self.field if x.is_taught and not (x.backbone.student or x.cuts)):
            same.is_out = self._problem.constraints.max_latency is None
        self.uncut = next(each for each in self.field if each.is_original)
        self._record(self.uncut, self.estimate.reference[self._rows], self._rows)
        self.uncut.rung = Rung.ALL_IMAGES
        # A small network can beat the original on images that it was trained on, and no judge or
        # label shows that. So of those that came with the classes, only the largest is judged.
        knowing = [x for x in self.field if x.is_scout and x.backbone.student and not x.is_taught]
        knowing *= not self._roles.labelled
        self._to_anchor = max(knowing, key=lambda each: each.gmacs, default=None)
        self.field.sort(key=lambda each: each is not self._to_anchor)

    def advance(self, candidate: Candidate, rung: Rung) -> None:
        if rung == Rung.BUILT:
            self.build(candidate)
            return
        if candidate is self._to_anchor and rung == Rung.FEW_IMAGES:
            parties, unfitted = (self._original, candidate.backbone.model), self._roles.unlabelled
            self.estimate.anchor = anchor_at(*parties, self._problem, unfitted, self._images)
        if rung >= Rung.ONE_FOLD:
            self._cross_fit(candidate, FOLDS if rung == Rung.ALL_FOLDS else 1)
        elif candidate.is_taught:
            self._try_head(candidate, rung)
        else:
            self._try_as_it_is(candidate, rung)
        how = "Trained, " if candidate.is_trained else "With a new head, " * candidate.is_taught
        say = log.info if rung > Rung.FEW_IMAGES or candidate.is_scout else log.debug
        assert candidate.answers is not None
        facts = candidate.name, candidate.milliseconds, candidate.drop, len(candidate.answers)
        say("%s%s (%.3g ms) loses about %.1f points on %d images.", how, *facts)
        is_first = candidate.is_scout and rung == Rung.FEW_IMAGES
        if is_first and candidate.is_taught and candidate.family:
            # Their features were read with its own, and tell what depth is worth at any size.
            for each in proposers.family_of(candidate, self.field)[:-1]:
                self.advance(each, rung)
                each.rung = rung

    def _try_as_it_is(self, candidate: Candidate, rung: Rung) -> None:
        images = self._roles.judging
        first, rest = images[:FEW_WITH_OWN_HEAD], images[FEW_WITH_OWN_HEAD:]
        parts = [first, rest] if rest and rung > Rung.FEW_IMAGES else [first]
        answers = torch.cat([self.trials.own_answers(candidate, part) for part in parts])
        self._record(candidate, answers, range(len(answers)))

    def _try_head(self, candidate: Candidate, rung: Rung) -> None:
        rows, examples, offset = list(self._rows), self.trials.all_examples, 0.0
        if rung == Rung.FEW_IMAGES:
            rows, examples, handicap = self._few
            offset = self._surprises - handicap
        deepest, before = proposers.family_of(candidate, self.field)[-1], candidate.drop
        images = [self._roles.judging[row] for row in rows]
        answers = self.trials.head_answers(candidate, deepest, examples, images)
        self._record(candidate, answers, rows, offset)
        if candidate.rung == Rung.FEW_IMAGES:
            # All met the same few images, and so had much the same luck. But one that errs far
            # more than is allowed is surprised in proportion.
            weight = min(self.errors(self.allowed) / self.errors(before), 1)
            shift = SHARED_SURPRISE * weight * (candidate.drop - before)
            self._surprises += shift
            for each in (x for x in self.field if x.rung == Rung.FEW_IMAGES and x.is_taught):
                if each.estimate and each is not candidate:
                    each.estimate = each.estimate.moved(shift)
                    proposers.guess_from(each, self.field, self.errors)

    def _cross_fit(self, candidate: Candidate, folds: int) -> None:
        """At the temperature that suits its answers, which the built model then gets."""
        if not candidate.is_trained and candidate.depth > SHALLOW:
            proposers.read_class_token(candidate, self.timer)
        rows, answers = self.trials.trained_answers(candidate, folds)
        card, truth, untrained = self._original.card, self.estimate.truth, candidate.untrained
        if truth is None or not card.labels:
            truth = card.task.decode(self.estimate.reference)
        candidate.temperature, _ = card.task.fit_temperature(answers, truth[rows])
        candidate.is_trained = True
        # One fold may be easier than the other, as the untrained form's answers show.
        assert untrained and untrained.answers is not None
        luck = untrained.drop - self.estimate(untrained.answers[rows], rows).drop
        self._record(candidate, answers / candidate.temperature, rows, luck)

    def work(self, candidate: Candidate, rung: Rung, is_trained: bool) -> float:
        prunes = not candidate.shortcut and any(isinstance(x, Pruning) for x in candidate.cuts)
        cutting = prunes * PRUNING_PASSES * candidate.gmacs
        each, judging = candidate.gmacs + READING_GMACS, len(self._rows)
        if rung == Rung.FEW_IMAGES:
            few = FEW_IMAGES if candidate.is_taught else FEW_WITH_OWN_HEAD
            return cutting + each * min(judging, few)
        if rung == Rung.ALL_IMAGES:
            read = len(self.trials.all_examples.images) if candidate.is_taught else judging
            return cutting + each * read
        effort = self.trials.training(candidate)
        examples = len(self._roles.labelled) + len(self._roles.unlabelled)
        share = (effort["blocks"] or candidate.depth) / candidate.depth
        # The front is read in two views, and a step takes three passes.
        training: float = each * (2 * (1 - share) + 3 * share * effort["epochs"]) * is_trained
        if rung < Rung.BUILT:
            return cutting + training * (examples - judging / FOLDS) + 1.5 * each * examples
        # The class token's features are kept from the trial.
        is_read = is_trained or (candidate.is_taught and candidate.readout != "tokens")
        teaching = (training + 2 * each * is_read) * examples
        exporting = self._rounding_work(candidate) + EXPORT_GMACS
        return cutting + teaching + exporting + each * FILE_PASS * len(self._images)

    def _rounding_work(self, candidate: Candidate) -> float:
        each = candidate.gmacs + READING_GMACS
        work = each * QUANTIZING_PASSES if candidate.backbone.is_vit else CNN_INT8_GMACS
        return work * (self.timer.has_int8 and not candidate.is_float)

    def propose(self, leader: Candidate, gmacs: float) -> None:
        backbone = leader.backbone
        if leader.family and leader.is_taught and not leader.is_float:
            self.field += proposers.narrower(leader, self.timer, self.errors)
        whole = (x for x in self.field if x.backbone is backbone and not (x.cuts or x.is_taught))
        uncut = next(whole, None)
        if not (uncut and leader.family) or self._is_probed or backbone in self._solved:
            return
        is_mild = leader.milliseconds > SOLVER_REACH * uncut.milliseconds
        if is_mild or self._problem.constraints.max_latency:
            self._solved.add(backbone)
            problem = replace(self._problem, images=self._roles.labelled or self._roles.unlabelled)
            key = self._key, backbone.model.card.source.sha256
            self.field += solved_candidates(
                uncut, problem, self.timer, key, self.allowed, gmacs, fitting=self._roles.fitting
            )

    def made(self, candidate: Candidate) -> tuple[Model, Recipe]:
        model, recipe = self.trials.made(candidate)
        model.card.note_fitted(image.digest for image in self._images)
        return model, recipe

    def build(self, candidate: Candidate, must_hold: bool = True) -> None:
        """It is held to the budget as it was exported, on the confirming images too."""
        log.info("Building %s.", candidate.name)
        model, recipe = self.made(candidate)
        files = (self._rounded(model, recipe, each) for each in self.roundings(candidate))
        found = [self._checked(candidate, model, file, must_hold) for file in files]
        self._learn_from(candidate, found[0])
        best = min(found, key=lambda each: (each.is_out, each.milliseconds))
        candidate.file, candidate.milliseconds = best.file, best.milliseconds
        candidate.answers, candidate.estimate = best.answers, best.estimate
        candidate.is_out = best.is_out

    def roundings(self, candidate: Candidate) -> list[tuple[Pass, ...]]:
        """INT8 does not always pay for other networks than our ViT, so they are built both ways."""
        if candidate.is_float or not self.timer.has_int8:
            return [()]
        if not candidate.backbone.is_vit:
            return [(), (Quantize(),)]
        rounding = candidate.rounding or Quantize(mode="auto")
        if candidate.readout == "pooled":  # rounding shifts the tokens' mean and spread
            return [(rounding, self.trials.head(candidate.readout, candidate.temperature))]
        return [(rounding,)]

    def _rounded(self, model: Model, recipe: Recipe, rounding: tuple[Pass, ...]) -> BuiltFile:
        model, rest = copy.deepcopy(model), replace(recipe, passes=rounding)
        done = apply_recipe(self._problem, model, rest, original=self._original)
        return self.export(model, replace(recipe, passes=recipe.passes + done.passes))

    def _checked(
        self, candidate: Candidate, in_float: Model, file: BuiltFile, must_hold: bool
    ) -> _Checked:
        answers = self.estimate.reference
        if file.recipe.passes:
            answers = self._file_logits(file)
            answers[self._rows] += self._if_unlearned(candidate, in_float, file.model)
        estimate = self._credited(candidate, self.estimate(answers, range(len(answers))))
        [milliseconds] = self.timer.of_files([file.artifact])
        is_out = must_hold and not self._holds(candidate, estimate, answers, milliseconds)
        log.info(
            "As built in %s, it takes %.3g ms and loses about %.2f points (at most %.2f)%s.",
            *(file.artifact.manifest.precision.upper(), milliseconds),
            *(estimate.drop, estimate.bound, ", which is not safely within the budget" * is_out),
        )
        return _Checked(file, milliseconds, answers, estimate, is_out)

    def _if_unlearned(self, candidate: Candidate, in_float: Model, rounded: Model) -> Tensor | int:
        """What to add to a file's answers for the judging images, if it has learned those."""
        if candidate.answers is None or not (candidate.is_taught or self._is_probed):
            return 0
        held_out, model = candidate.answers, in_float
        was_refitted = rounded.scheme and candidate.readout == "pooled"
        if was_refitted and not candidate.is_trained:
            held_out, model = self.trials.refitted_answers(candidate, rounded), rounded
        return held_out - answers_of(model, self._roles.judging).logits

    def _learn_from(self, built: Candidate, found: _Checked) -> None:
        """Its kin will miss their predictions as it did. If INT8 failed, it may try in float."""
        if built.is_float:
            return
        slower = found.milliseconds / built.milliseconds
        worse = min(max(found.estimate.drop - built.drop, 0), self.allowed / 2)
        built.backbone.slowness *= slower
        for each in (x for x in self.field if x.backbone is built.backbone and not x.file):
            if each is not built:
                each.milliseconds *= slower
                if found.is_out and each.estimate and not (each.is_original or each.is_float):
                    each.estimate = each.estimate.moved(worse)
        if found.is_out and self.roundings(built)[0]:
            in_float = FLOAT_SLOWDOWN * found.milliseconds
            self.field.append(replace(built, is_float=True, milliseconds=in_float))

    def export(self, model: Model, recipe: Recipe, quick: Model | None = None) -> BuiltFile:
        discard(folder := self._scratch / str(next(self._builds)))
        export_bundle(self._problem, model, recipe, folder, quick)
        return BuiltFile(open_artifact(folder), recipe, model)

    def is_confirmed(self, answers: Tensor) -> bool:
        """Alone, the confirming images are too few to prove a budget, but they can refute it."""
        if not (rows := range(len(self._rows), len(answers))):
            return True
        found = self.estimate(answers[rows], rows)
        return found.drop - MARGIN * found.error <= self.allowed

    def _holds(self, candidate: Candidate, estimate: Estimate, answers: Tensor, ms: float) -> bool:
        if limit := self._problem.constraints.max_latency:
            return ms <= MEASURED_SHARE * limit
        # The original needs no margin, or few images could not even allow its INT8 form.
        loss = estimate.drop if candidate.is_original else estimate.bound
        return loss <= self.allowed and self.is_confirmed(answers)

    def _file_logits(self, file: BuiltFile) -> Tensor:
        self.timer.harness.prepare("the candidate", file.artifact)
        rows = self.timer.harness.logits("the candidate", file.artifact, self._images)
        return torch.from_numpy(
            np.stack([*track(rows, "Checking the file", "images", len(self._images))])
        )

    def _record(
        self, tried: Candidate, answers: Tensor, rows: Sequence[int], offset: float = 0
    ) -> None:
        tried.answers = answers
        tried.estimate = self._credited(tried, self.estimate(answers, rows).moved(offset))
        proposers.guess_from(tried, self.field, self.errors)

    def _credited(self, candidate: Candidate, found: Estimate) -> Estimate:
        """Its blocks were judged after half of the images, and are to learn all of them."""
        if not candidate.untrained:
            return found
        before, after = self.errors(candidate.untrained.drop), self.errors(found.drop)
        return found.moved(-(after - 1) * (1 - min(after / before, 1) ** SECOND_HALF))

    @cached_property
    def _few(self) -> tuple[list[int], Examples, float]:
        """Rows, and what the original's features lose or gain by having only those to learn."""
        judging, task = self._roles.judging, self._original.card.task
        names: Sequence[object] = [image.class_name for image in judging]
        if not self._roles.labelled and "other classes" in task.supports:
            names = task.decode(self.estimate.reference[self._rows]).tolist()
        rows = few_rows(names)
        images = [judging[row] for row in rows]
        examples = self.trials.examples(*((images, []) if self._roles.labelled else ([], images)))
        return rows, examples, self.estimate(self._original_head(examples), rows).drop

    def _original_head(self, examples: Examples) -> Tensor:
        return solve(self.trials.teacher.of(examples.images).features, examples).held_out
