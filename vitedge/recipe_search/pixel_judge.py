"""The race's judge for segmenters.

A candidate keeps its head wherever that still fits, and trains once, on all of the masks. The
validation images judge it, so the model that was tried is the one that is built.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vitedge.data.folders import ImageFile
from vitedge.data.roles import SELECTING_SHARE, draw
from vitedge.measure.scoring import tallies_of
from vitedge.models.model import Model
from vitedge.passes.cut import DropBlocks, ReduceTokens
from vitedge.passes.teach import MAX_UNLABELLED
from vitedge.pipeline.build import apply_recipe
from vitedge.pipeline.recipe import Recipe
from vitedge.recipe_search import proposers
from vitedge.recipe_search.estimator import Estimate, Estimator
from vitedge.recipe_search.judge import EXPORT_GMACS, FILE_PASS, READING_GMACS, Judge
from vitedge.recipe_search.race import Backbone, BuiltFile, Candidate, Rung
from vitedge.recipe_search.trials import NAME, SHALLOW, Roles, Trials
from vitedge.support.messages import InputError, log
from vitedge.training.distributed import has_usable_gpu
from vitedge.training.pixels import HEAD_IMAGES, class_maps
from vitedge.training.problem import Problem

JUDGING = 150
# A candidate trains on at most so many images and so many views in all, on a CPU and on a GPU.
TRAINED_ON, VIEWS_IN_ALL, MAX_EPOCHS = (400, MAX_UNLABELLED), (1200, 12_000), 24
# Shares of a backbone's blocks and of its side. The first of its own sizes to be tried is this.
SHALLOWEST, SMALLEST, SCOUT_SCALE = 0.75, 0.3, 0.75
# A faultless mIoU is out of reach, so errors count from this many points above the original's.
HEADROOM, ERRORS_LEFT = 3.0, 0.7
HEAD_GMACS = 500


class PixelEstimator(Estimator):
    def _other_losses(
        self, ours: Tensor, theirs: Tensor, truth: Tensor
    ) -> list[tuple[Tensor, float]]:
        if (most := self.constraints.max_class_drop) is None:
            return []
        lost = _shares_of_iou(theirs) - _shares_of_iou(ours)
        return [(each, most) for each in lost.T[truth.any(0)]]


def _shares_of_iou(counts: Tensor) -> Tensor:
    """(images, classes). Their mean is the IoU, and their spread its error: the delta method."""
    right, true, said = counts.double().chunk(3, dim=1)
    unions = true + said - right
    iou = right.sum(0) / unions.sum(0).clamp(min=1)
    return iou + (right - iou * unions) / unions.mean(0).clamp(min=1e-9)


class PixelTrials(Trials):
    def own_answers(self, candidate: Candidate, images: Sequence[ImageFile]) -> Tensor:
        def answer() -> Tensor:
            model, _ = self.made(candidate)
            maps, card = class_maps(model, images, "Comparing"), model.card
            pairs = zip(maps, images, strict=True)
            rows = [card.task.tally_map(*pair, card.labels)["values"] for pair in pairs]
            return torch.tensor(rows).double()

        return self._kept(candidate, self.recipe(candidate).record(), images, answer)

    def made(self, candidate: Candidate) -> tuple[Model, Recipe]:
        """Those that were trained are kept."""
        if (key := str((recipe := self.recipe(candidate)).record())) in self._trained:
            return self._trained[key]
        model = (copy.copy if candidate.backbone.student else copy.deepcopy)(self._original)
        found = model, apply_recipe(self._problem, model, recipe, original=self._original)
        self._trained.update({key: found} if candidate.is_trained else {})
        return found

    def has_trained(self, candidate: Candidate) -> bool:
        return str(self.recipe(replace(candidate, is_trained=True)).record()) in self._trained

    @cached_property
    def _trained(self) -> dict[str, tuple[Model, Recipe]]:
        return {}

    def training(self, candidate: Candidate) -> dict[str, Any]:
        images, has_gpu = len(self._roles.labelled) + len(self._roles.unlabelled), has_usable_gpu()
        epochs = min(max(VIEWS_IN_ALL[has_gpu] // images, 1), MAX_EPOCHS)
        whole = {"blocks": None, "views": None}
        return {"epochs": epochs} | (whole if has_gpu else {"blocks": SHALLOW, "views": 2})

    def recipe(self, candidate: Candidate) -> Recipe:
        steps = self._cutting_passes(candidate)
        if any(isinstance(step, DropBlocks) for step in steps):
            steps.append(self.head(None))
        steps += [self.effort(candidate)] * candidate.is_trained
        return Recipe(NAME, tuple(steps))


class PixelJudge(Judge):
    trials: PixelTrials
    kind_of_trials, kind_of_estimator = PixelTrials, PixelEstimator
    errors_left = ERRORS_LEFT

    @staticmethod
    def roles_for(model: Model, problem: Problem, most: int = JUDGING) -> Roles:
        """With no validation images, those that a pass would draw last judge."""
        labelled, judging = (
            draw(problem.labelled, None),
            draw(problem.validation, min(most, JUDGING)),
        )
        if not judging:
            kept = len(labelled) - min(round(SELECTING_SHARE * len(labelled)), JUDGING)
            labelled, judging = labelled[:kept], labelled[kept:]
        if not (labelled and judging):
            raise InputError(
                "A search of a segmenter needs training images with masks. Give --data a train/ "
                "folder, or drop --calibration, so that --data is split."
            )
        known, room = {image.digest for image in problem.labelled}, TRAINED_ON[has_usable_gpu()]
        # A pass takes the images that it has no label for from all that calibrate.
        has_others = problem.validation and len(labelled) < room
        others = [x for x in problem.images if has_others and x.digest not in known]
        unlabelled = others[: room - len(labelled)]
        return Roles(judging, [], labelled[:room], unlabelled, len(problem.images))

    def errors(self, drop: float) -> float:
        return max(HEADROOM + drop, 0) + 1

    def advance(self, candidate: Candidate, rung: Rung) -> None:
        """Its first rung has all of the images, and its first training all of the masks."""
        if rung == Rung.BUILT:
            self.build(candidate)
        elif rung == Rung.ONE_FOLD or candidate.answers is None:
            candidate.is_trained = rung == Rung.ONE_FOLD
            self._record(candidate, self.trials.own_answers(candidate, self._images), self._rows)
            facts = candidate.name, candidate.milliseconds, candidate.drop
            log.info(
                "%s%s (%.3g ms) loses about %.1f points.",
                "Trained, " * candidate.is_trained,
                *facts,
            )

    def work(self, candidate: Candidate, rung: Rung, is_trained: bool) -> float:
        each, roles = candidate.gmacs + READING_GMACS, self._roles
        judging = each * self.timer.tiles * len(self._images)
        steps = self.trials.recipe(replace(candidate, is_trained=False)).passes
        heads = sum(step.fits_head for step in steps)
        making = heads * (HEAD_GMACS + each * min(len(roles.labelled), HEAD_IMAGES))
        if is_trained and not self.trials.has_trained(candidate):
            effort = self.trials.training(candidate)
            blocks = effort["blocks"] if candidate.backbone.is_vit else None
            share = min((blocks or candidate.depth) / candidate.depth, 1)
            # The front is read in two views, and a step takes three passes.
            passes = 2 * (1 - share) + 3 * share * effort["epochs"]
            making += each * passes * (len(roles.labelled) + len(roles.unlabelled))
        if rung == Rung.BUILT:
            was_tried = is_trained and candidate.rung < Rung.ONE_FOLD and not candidate.is_trained
            building = self._rounding_work(candidate) + EXPORT_GMACS + FILE_PASS * judging
            return building + making * (not was_tried)
        return making + judging if rung in (Rung.FEW_IMAGES, Rung.ONE_FOLD) else 1

    def propose(self, leader: Candidate, gmacs: float) -> None:
        """Every shape is in the field from the start."""

    def _reference(self, original: Backbone) -> Tensor:
        whole = Candidate("the original", original, (), 0, 0, (0, 0), 0)
        return self.trials.own_answers(whole, self._images)

    def _entrants(self, backbones: Sequence[Backbone]) -> Iterator[Candidate]:
        """One that `is_taught` may be trained."""
        for backbone in backbones:
            shapes = proposers.shapes_of(backbone, self.timer, False, SHALLOWEST, SMALLEST)
            scale = proposers.SCOUT_SCALE if backbone.student else SCOUT_SCALE
            depth, side = max(x.depth for x in shapes), scale * max(x.size for x in shapes)[0]
            size = min((x.size for x in shapes), key=lambda each: abs(each[0] - side))
            for each in shapes:
                merges = any(isinstance(step, ReduceTokens) for step in each.cuts)
                is_first = (each.size, each.depth) == (size, depth)
                each.is_scout = is_first and not (merges and backbone.student)
                each.is_taught = not each.is_original
            yield from shapes

    def _if_unlearned(self, candidate: Candidate, in_float: Model, rounded: Model) -> int:
        return 0

    def _credited(self, candidate: Candidate, found: Estimate) -> Estimate:
        return found

    def _file_logits(self, file: BuiltFile) -> Tensor:
        self.timer.harness.prepare("the candidate", file.artifact)
        found = tallies_of(
            "the candidate", file.artifact, self._images, self.timer.harness, "Comparing"
        )
        return torch.from_numpy(found["values"].astype(np.float64))
