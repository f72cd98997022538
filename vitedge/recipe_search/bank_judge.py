"""The race's judge for anomaly models. No candidate learns: each gets a bank, and then scores.

A trial's bank is made of some of the good parts. The others judge it, beside real defects if there
are enough, and otherwise beside synthetic ones.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from vitedge.data.defects import with_defects
from vitedge.data.folders import ImageFile
from vitedge.data.roles import draw, hold_out, hold_out_alike
from vitedge.deploy.bank import (
    IN_A_TRIAL_BANK,
    Bank,
    Run,
    features_from,
    most_centres,
    painted_inputs,
)
from vitedge.deploy.onnx_file import write_graph
from vitedge.models.model import Answers, Model
from vitedge.passes.cut import LimitBank
from vitedge.recipe_search import proposers
from vitedge.recipe_search.judge import (
    EXPORT_GMACS,
    FEW_WITH_OWN_HEAD,
    FILE_PASS,
    READING_GMACS,
    Judge,
)
from vitedge.recipe_search.race import Backbone, BuiltFile, Candidate, Rung
from vitedge.recipe_search.trials import Roles, Trials
from vitedge.runtime.backends.onnxruntime_backend import CpuSession
from vitedge.support.constraints import Constraints
from vitedge.training.features import running
from vitedge.training.problem import Problem

JUDGING_GOODS, CONFIRMING_GOODS = 240, 120
PAINTED_PER_GOOD, MIN_PAINTED = 1.5, 48
MIN_REAL_DEFECTS, CONFIRMING_SHARE = 30, 0.3
# Of the blocks, the share that must stay. Early blocks find painted defects far better than they
# find real ones, so only real ones may choose a depth.
SHALLOWEST = 0.3
SCOUT_SCALE = 0.8
# Fitting a bank to its patches takes about as long as this work.
BANK_GMACS = 600
# A leader may also run with this share of its bank, whose float work takes so much longer.
SMALLER_BANK, BANK_SLOWNESS = 0.25, 2.5


class BankTrials(Trials):
    def own_answers(self, candidate: Candidate, images: Sequence[ImageFile]) -> Tensor:
        def answer() -> Tensor:
            with running(model := self._cut(candidate), model.network, is_exact=False) as run:
                return self.scores(model, run, images, (candidate.backbone, candidate.name))

        return self._kept(candidate, "bank", images, answer)

    def scores(
        self,
        model: Model,
        run: Run,
        images: Sequence[ImageFile],
        key: object,
    ) -> Tensor:
        """`run` gives the `model`'s features. Its bank is kept under that `key`."""
        framing = model.card.preprocessing
        if key not in self._banks:
            self._banks[key] = Bank.fitted(
                run, self._roles.labelled, framing, model.card.bank_centres
            )
        return self._banks[key].scores_of(run, images, framing)[:, None]

    def bank_size(self, candidate: Candidate) -> tuple[int, float]:
        """Its centres, and the GMACs of searching them."""
        with torch.no_grad():
            [features] = (model := self._cut(candidate)).network(torch.zeros(1, 3, *candidate.size))
        centres = most_centres(features[0].numel(), model.card.bank_centres)
        return centres, centres * features.numel() / 1e9

    @cached_property
    def _banks(self) -> dict[object, Bank]:
        return {}

    def _for_cutting(self) -> Answers:
        return Answers()


class BankJudge(Judge):
    trials: BankTrials
    kind_of_trials = BankTrials
    patience = 2  # as each trial makes a bank

    @staticmethod
    def roles_for(model: Model, problem: Problem, most: int = JUDGING_GOODS) -> Roles:
        """The `labelled` ones make a trial's bank."""
        goods, card = problem.labelled, model.card
        banked, judging = hold_out_alike(goods, min(most, JUDGING_GOODS, 3 * len(goods) // 5))
        truth = card.truth(problem.validation)
        real = [*compress(problem.validation, truth)]
        confirming = draw([*compress(problem.validation, np.equal(truth, 0))], CONFIRMING_GOODS)
        defects: Iterable[list[ImageFile]] = (
            hold_out(draw(real, 2 * JUDGING_GOODS), CONFIRMING_SHARE, "confirm")
            if len(real) >= MIN_REAL_DEFECTS
            else (_painted_on(each, model) for each in (judging, confirming))
        )
        sides = zip((judging, confirming), defects, strict=True)
        judging, confirming = (draw([*good, *flawed], None) for good, flawed in sides)
        return Roles(judging, confirming, draw(banked, IN_A_TRIAL_BANK), [], len(problem.images))

    def work(self, candidate: Candidate, rung: Rung, is_trained: bool) -> float:
        each, tiles = candidate.gmacs + READING_GMACS, self.timer.tiles
        bank, whole = (
            BANK_GMACS + each * (len(x) + painted_inputs(len(x)))
            for x in (self._roles.labelled, self._problem.labelled)
        )
        if rung == Rung.FEW_IMAGES:
            return bank + each * tiles * min(len(self._rows), FEW_WITH_OWN_HEAD)
        if rung < Rung.BUILT:
            return each * tiles * len(self._rows)
        in_files = bank + whole + each * tiles * len(self._images)
        return self._rounding_work(candidate) + EXPORT_GMACS + FILE_PASS * in_files

    def propose(self, leader: Candidate, gmacs: float) -> None:
        """A smaller bank. Every shape of the network is in the field from the start."""
        if not leader.estimate or any(isinstance(step, LimitBank) for step in leader.cuts):
            return
        centres, work = self.trials.bank_size(leader)
        step = LimitBank(centres=max(round(SMALLER_BANK * centres), 1))
        saved = (1 - SMALLER_BANK) * work / (work + leader.gmacs / BANK_SLOWNESS)
        name, cuts = f"{leader.name}, with a bank of {step.centres}", (*leader.cuts, step)
        costs = (1 - saved) * leader.milliseconds, leader.gmacs
        smaller = Candidate(name, leader.backbone, cuts, *costs, leader.size, leader.depth)
        smaller.estimate = replace(leader.estimate, doubt=leader.estimate.error)
        self.field.append(smaller)

    def _reference(self, original: Backbone) -> Tensor:
        whole = Candidate("the original", original, (), 0, 0, (0, 0), 0)
        return self.trials.own_answers(whole, self._images)

    def _limits(self) -> Constraints:
        """The threshold is set anew for the winner, and painted defects have no real kinds."""
        return Constraints(self._problem.constraints.max_drop)

    def _entrants(self, backbones: Sequence[Backbone]) -> Iterator[Candidate]:
        is_painted = any(image.painted_on for image in self._images)
        shallowest = 1 if is_painted else SHALLOWEST
        for backbone in backbones:
            shapes = proposers.shapes_of(backbone, self.timer, False, shallowest)
            depth, side = max(x.depth for x in shapes), max(x.size for x in shapes)[0]
            for each in shapes:
                each.is_scout &= each.depth == depth and not (backbone.student and each.cuts)
            if not backbone.student:
                whole = [x for x in shapes if x.depth == depth and len(x.cuts) < 2]
                min(whole, key=lambda x: abs(x.size[0] - SCOUT_SCALE * side)).is_scout = True
            yield from shapes

    def _file_logits(self, file: BuiltFile) -> Tensor:
        """Its own bank holds the judging images, so its features get a trial's."""
        model, rules, path = file.model, self._problem.target.rules, self._scratch / "features.onnx"
        write_graph(model, path, rules)
        engine = CpuSession(path, for_gpu=rules.for_gpu, full_range=model.has_full_range)
        run = partial(features_from, engine)
        return self.trials.scores(model, run, self._images, file.artifact.sha256)


def _painted_on(goods: Sequence[ImageFile], model: Model) -> list[ImageFile]:
    count = max(round(PAINTED_PER_GOOD * len(goods)), MIN_PAINTED)
    return with_defects(goods, model.card.preprocessing, count)
