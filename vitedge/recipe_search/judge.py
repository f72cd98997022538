"""The race's judge: it enters the field, estimates candidates at each rung, and builds files."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import count
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from vitedge.deploy.artifact import open_artifact
from vitedge.deploy.harness import Harness
from vitedge.models.model import Model
from vitedge.models.vit import ViT
from vitedge.passes.base import Pass
from vitedge.passes.quantize import Quantize
from vitedge.passes.teach import classes_not_shown
from vitedge.pipeline.build import apply_recipe, export_bundle
from vitedge.pipeline.recipe import Recipe
from vitedge.recipe_search import estimator, proposers
from vitedge.recipe_search.estimator import MARGIN, Anchor, Estimate, Estimator
from vitedge.recipe_search.latency import Timer
from vitedge.recipe_search.profiler import solved_candidates
from vitedge.recipe_search.race import Backbone, BuiltFile, Candidate, Rung
from vitedge.recipe_search.trials import FEW_CLASSES, FEW_IMAGES, FOLDS, SHALLOW, Roles, Trials
from vitedge.support.files import discard
from vitedge.support.messages import log, track
from vitedge.training.features import answers_of
from vitedge.training.heads import Examples, solve
from vitedge.training.problem import Problem

FEW_WITH_OWN_HEAD = 150
# Reading an image takes about as long as this work. Quantizing is in passes over an image.
READING_GMACS, EXPORT_GMACS, QUANTIZING_PASSES = 0.15, 300, 500
# What running a file costs, against a trial.
FILE_PASS = 0.7
# Of its backbone's time. Only a leader that is so mildly cut can be beaten by the solver.
SOLVER_REACH = 0.5
SHARE_OF_LATENCY, FLOAT_SLOWDOWN = 0.98, 2


class Judge:
    """The first of the `backbones` is the original. Files are built in `scratch`."""

    def __init__(
        self,
        backbones: Sequence[Backbone],
        problem: Problem,
        roles: Roles,
        harness: Harness,
        scratch: Path,
        key: object,
    ) -> None:
        self._original, self._problem = backbones[0].model, replace(problem, workspace=None)
        self._roles, self._harness, self._scratch, self._key = roles, harness, scratch, key
        self._images, self._rows = [*roles.judging, *roles.confirming], range(len(roles.judging))
        self._builds, self._solved = count(), set[Backbone]()
        self.timer = Timer([each.model for each in backbones], harness)
        self.trials = Trials(self._original, self._problem, roles, key)
        self.field, self.judges = list[Candidate](), list[str]()
        card, reference = self._original.card, self.trials.teacher.of(self._images).logits
        # Its own answers would flatter a head on the images that it was fitted on.
        self._is_probed = bool(
            card.labels and set(card.probed_on) & {x.digest for x in roles.labelled}
        )
        if self._is_probed:
            reference[self._rows] = self._original_head(self.trials.examples(roles.labelled, []))
        truth = torch.tensor(card.truth(self._images)) if roles.labelled else None
        self.estimate = Estimator(
            card, reference, truth, len(self._rows), problem.constraints, problem.metric
        )
        self.allowed, self.errors = self.estimate.allowed, self.estimate.errors
        self._enter(backbones)

    def _enter(self, backbones: Sequence[Backbone]) -> None:
        labelled, card = self._roles.labelled, self._original.card
        unseen = classes_not_shown(
            card, labelled, self.trials.teacher.of([*labelled, *self._roles.unlabelled])
        )
        if (
            unseen
            and not any(each.student and each.knows_classes for each in backbones)
            and backbones[1:]
        ):
            log.warning(
                "No student gets a new head, as no image that may teach shows '%s' (%d such "
                "classes). Add a few images of each to --calibration, for a much faster model.",
                *(unseen[0], len(unseen)),
            )
        for each in backbones:
            has_head = not card.labels or each.model.network.classifier()
            if has_head and not unseen and (labelled or not each.knows_classes):
                self.field += proposers.shapes_of(each, self.timer, is_taught=True)
            if not each.student or (each.knows_classes and not labelled):
                kept = proposers.shapes_of(each, self.timer, is_taught=False)
                self.field += [x for x in kept if x.is_original or not self._is_probed]
        self.uncut = next(each for each in self.field if each.is_original)
        self._record(self.uncut, self.estimate.reference[self._rows], self._rows)
        self.uncut.rung = Rung.ALL_IMAGES
        # A small network can beat the original on images that it was trained on, and no judge or
        # label shows that. So of those that came with the classes, only the largest is judged.
        knowing = [x for x in self.field if x.is_scout and x.backbone.student and not x.is_taught]
        self._to_anchor = max(knowing, key=lambda each: each.gmacs, default=None)
        self.field.sort(key=lambda each: each is not self._to_anchor)

    def advance(self, candidate: Candidate, rung: Rung) -> None:
        if rung == Rung.BUILT:
            self.build(candidate)
            return
        if candidate is self._to_anchor and rung == Rung.FEW_IMAGES:
            self._set_anchor(candidate.backbone.model)
        judging, rows, handicap = self._roles.judging, list(self._rows), 0.0
        if rung >= Rung.ONE_FOLD:
            rows, answers = self._cross_fitted(candidate, FOLDS if rung == Rung.ALL_FOLDS else 1)
        elif candidate.is_taught:
            whole = rows, self.trials.all_examples, handicap
            rows, examples, handicap = self._few if rung == Rung.FEW_IMAGES else whole
            deepest = proposers.family_of(candidate, self.field)[-1]
            answers = self.trials.head_answers(
                candidate, deepest, examples, [judging[x] for x in rows]
            )
        else:
            parts = (
                judging[:FEW_WITH_OWN_HEAD],
                judging[FEW_WITH_OWN_HEAD:] * (rung > Rung.FEW_IMAGES),
            )
            answers = torch.cat(
                [self.trials.own_answers(candidate, part) for part in parts if part]
            )
            rows = rows[: len(answers)]
        self._record(candidate, answers, rows, handicap)
        how = "Trained, " if candidate.is_trained else "With a new head, " * candidate.is_taught
        facts = how, candidate.name, candidate.milliseconds, candidate.drop, len(rows)
        say = log.info if rung > Rung.FEW_IMAGES or candidate.is_scout else log.debug
        say("%s%s (%.3g ms) loses about %.1f points on %d images.", *facts)
        if (
            candidate.is_scout
            and candidate.is_taught
            and candidate.family
            and rung == Rung.FEW_IMAGES
        ):
            # Their features were read with its own, and tell what depth is worth at any size.
            for each in proposers.family_of(candidate, self.field)[:-1]:
                self.advance(each, rung)
                each.rung = rung

    def work(self, candidate: Candidate, rung: Rung, is_trained: bool) -> float:
        each, judging = candidate.gmacs + READING_GMACS, len(self._rows)
        examples = len(self._roles.labelled) + len(self._roles.unlabelled)
        if rung == Rung.FEW_IMAGES:
            return each * min(judging, FEW_IMAGES if candidate.is_taught else FEW_WITH_OWN_HEAD)
        if rung == Rung.ALL_IMAGES:
            return each * (len(self.trials.all_examples.images) if candidate.is_taught else judging)
        effort = self.trials.training(candidate)
        share = (effort["blocks"] or candidate.depth) / candidate.depth
        # The front is read in two views, and a step takes three passes.
        training: float = each * (2 * (1 - share) + 3 * share * effort["epochs"]) * is_trained
        if rung < Rung.BUILT:
            return training * (examples - judging / FOLDS) + 1.5 * each * examples
        teaching = (training + 2 * each * candidate.is_taught) * examples
        return teaching + each * (FILE_PASS * len(self._images) + QUANTIZING_PASSES) + EXPORT_GMACS

    def propose(self, leader: Candidate, gmacs: float) -> None:
        backbone = leader.backbone
        if leader.family and leader.is_taught and not leader.is_float:
            self.field += proposers.narrower(leader, self.timer, self.errors)
        whole = (x for x in self.field if x.backbone is backbone and not (x.cuts or x.is_taught))
        if (
            not (leader.family and (uncut := next(whole, None)))
            or self._is_probed
            or backbone in self._solved
        ):
            return
        if (
            self._problem.constraints.max_latency
            or leader.milliseconds > SOLVER_REACH * uncut.milliseconds
        ):
            self._solved.add(backbone)
            fitting = (self._roles.labelled or self._roles.unlabelled)[: self._roles.fitting]
            problem, key = (
                replace(self._problem, images=fitting),
                (self._key, backbone.model.card.source.sha256),
            )
            self.field += solved_candidates(uncut, problem, self.allowed, self.timer, gmacs, key)

    def made(self, candidate: Candidate) -> tuple[Model, Recipe]:
        """By the ordinary passes, so that `compress` can replay it."""
        # The pass for a student leaves the original's network as it is.
        model = (copy.copy if candidate.backbone.student else copy.deepcopy)(self._original)
        recipe = apply_recipe(self._problem, model, self.trials.recipe(candidate))
        model.card.note_fitted(image.digest for image in self._images)
        return model, recipe

    def build(self, candidate: Candidate, must_hold: bool = True) -> None:
        """It is held to the budget as it was exported, on the confirming images too."""
        log.info("Building %s.", candidate.name)
        model, recipe = self.made(candidate)
        moved, found = torch.zeros_like(self.estimate.reference), []
        # Where it has learned the images, only what exporting changes is taken from its file.
        if candidate.answers is not None and (candidate.is_taught or self._is_probed):
            moved[self._rows] = candidate.answers - answers_of(model, self._roles.judging).logits
        for rounding in self.roundings(candidate):
            rounded = copy.deepcopy(model)
            done = apply_recipe(
                self._problem, rounded, replace(recipe, passes=rounding), original=self._original
            )
            file = self.export(rounded, replace(recipe, passes=recipe.passes + done.passes))
            answers = (
                moved + self._file_logits(file) if file.recipe.passes else self.estimate.reference
            )
            estimate = self._estimated(candidate, answers, range(len(answers)))
            milliseconds = self.timer.of_file(file.artifact)
            is_out = must_hold and not self._holds(candidate, estimate, answers, milliseconds)
            log.info(
                "As built in %s, it takes %.3g ms and loses about %.2f points (at most %.2f)%s.",
                *(
                    file.artifact.manifest.precision.upper(),
                    milliseconds,
                    estimate.drop,
                    estimate.bound,
                ),
                ", which is not safely within the budget" * is_out,
            )
            found.append((is_out, milliseconds, file, answers, estimate))
        self._learn_from(candidate, *found[0][:2], found[0][4])
        best = min(found, key=lambda each: each[:2])
        (
            candidate.is_out,
            candidate.milliseconds,
            candidate.file,
            candidate.answers,
            candidate.estimate,
        ) = best

    def roundings(self, candidate: Candidate) -> list[tuple[Pass, ...]]:
        """INT8 does not always pay for other networks than our ViT, so they are built both ways."""
        if candidate.is_float or not self.timer.has_int8:
            return [()]
        if isinstance(candidate.backbone.model.network, ViT):
            # Rounding shifts the tokens' mean and spread, so a head on those is fitted again.
            head = (
                [self.trials.head(candidate.readout, candidate.temperature)]
                if candidate.readout == "pooled"
                else []
            )
            return [(candidate.rounding or Quantize(mode="auto"), *head)]
        return [(), (Quantize(),)]

    def _learn_from(self, built: Candidate, is_out: bool, ms: float, estimate: Estimate) -> None:
        """Its kin will miss their predictions as it did. If INT8 failed, it may try in float."""
        slower, worse = (
            ms / built.milliseconds,
            min(max(estimate.drop - built.drop, 0), self.allowed / 2),
        )
        kin = [
            x for x in self.field if x.backbone is built.backbone and x is not built and not x.file
        ]
        built.backbone.slowness *= slower
        for each in kin:
            each.milliseconds *= slower
            if is_out and each.estimate and not each.is_original:
                each.estimate = each.estimate.moved(worse)
        if is_out and self.roundings(built)[0]:
            self.field.append(replace(built, is_float=True, milliseconds=FLOAT_SLOWDOWN * ms))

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
            return ms <= SHARE_OF_LATENCY * limit
        # The original needs no margin, or few images could not even allow its INT8 form.
        loss = estimate.drop if candidate.is_original else estimate.bound
        return loss <= self.allowed and self.is_confirmed(answers)

    def _file_logits(self, file: BuiltFile) -> Tensor:
        self._harness.prepare("the candidate", file.artifact)
        rows = self._harness.logits("the candidate", file.artifact, self._images)
        return torch.from_numpy(np.stack([*track(rows, "Judging the file", len(self._images))]))

    def _record(
        self, tried: Candidate, answers: Tensor, rows: Sequence[int], handicap: float = 0
    ) -> None:
        tried.answers, tried.estimate = (
            answers,
            self._estimated(tried, answers, rows).moved(-handicap),
        )
        proposers.guess_from(tried, self.field, self.errors)

    def _estimated(self, candidate: Candidate, answers: Tensor, rows: Sequence[int]) -> Estimate:
        """Blocks that learned half of the images understate the model, which is margin enough."""
        found = self.estimate(answers, rows)
        spared = (found.margin - MARGIN) * candidate.is_trained
        return replace(
            found, bound=found.bound - spared * found.error, margin=found.margin - spared
        )

    def _cross_fitted(self, candidate: Candidate, folds: int) -> tuple[list[int], Tensor]:
        """At the temperature that suits them, which the built model then gets."""
        if not candidate.is_trained and candidate.depth > SHALLOW:
            proposers.read_class_token(candidate, self.timer)
        rows, answers = self.trials.trained_answers(candidate, folds)
        card, truth = self._original.card, self.estimate.truth
        truth = (
            truth
            if card.labels and truth is not None
            else card.task.decode(self.estimate.reference)
        )
        candidate.temperature, _ = card.task.fit_temperature(answers, truth[rows])
        candidate.is_trained = True
        return rows, answers / candidate.temperature

    def _set_anchor(self, student: Model) -> None:
        original, metric, name = self._original, self._problem.metric, student.card.source.name
        has_labels = set(self._images) <= set(self._problem.labelled)
        panel = [] if has_labels else estimator.load_judges(original, student)
        if student.card.history.fitted_among(self._images):
            return
        if not (has_labels or panel):
            log.warning(
                f"There are neither labels nor independent judges for the student {name}, so "
                "every answer that it changes counts against it. Give --data a train/ folder."
            )
            return
        # It has learned nothing from the images that fit, so they help to judge it.
        images, task = self._roles.unlabelled, original.card.task
        ours, theirs = answers_of(student, images).logits, self.trials.teacher.of(images).logits
        self.judges = [each.card.source.name for each in panel]
        if panel:
            verdicts = [answers_of(each, images).logits for each in panel]
            drop, error = estimator.loss_by_judges(metric, task, verdicts, theirs, ours)
        else:
            truth = torch.tensor(original.card.truth(images))
            drop, error = estimator.loss_and_error(metric, task, theirs, ours, truth)
        loss, by = Estimate(drop, drop + MARGIN * error), " and ".join(self.judges) or "the labels"
        log.info("By %s, %s loses %.2f points (at most %.2f).", by, name, loss.drop, loss.bound)
        self.estimate.anchor = Anchor(answers_of(student, self._images).logits, loss)

    @cached_property
    def _few(self) -> tuple[list[int], Examples, float]:
        """Rows, and what the original's features lose or gain by having only those to learn."""
        judging, task = self._roles.judging, self._original.card.task
        names: Sequence[object] = [image.class_name for image in judging]
        if not self._roles.labelled and "other classes" in task.supports:
            names = task.decode(self.estimate.reference[self._rows]).tolist()
        kept = [*dict.fromkeys(names)][: FEW_CLASSES if len(judging) > FEW_IMAGES else None]
        rows = [row for row, name in enumerate(names) if name in kept][:FEW_IMAGES]
        images = [judging[row] for row in rows]
        examples = self.trials.examples(*((images, []) if self._roles.labelled else ([], images)))
        return rows, examples, self.estimate(self._original_head(examples), rows).drop

    def _original_head(self, examples: Examples) -> Tensor:
        return solve(self.trials.teacher.of(examples.images).features, examples).held_out
