"""A backbone at each of a few sizes: to rank it by, or as all that a CNN's search varies.

A CNN has so few candidates that each one which matters is built and timed.
"""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import Tensor

from vitedge.deploy.artifact import open_artifact
from vitedge.models.model import Model
from vitedge.models.vit import ViT
from vitedge.passes.base import Pass
from vitedge.passes.calibration import Calibration
from vitedge.passes.cut import ReduceTokens, Resize
from vitedge.passes.quantize import Quantize
from vitedge.pipeline.build import context_for, export_bundle
from vitedge.pipeline.recipe import Recipe
from vitedge.recipe_search import sweep
from vitedge.recipe_search.context import (
    CandidateFiles,
    Forecast,
    Outcome,
    SearchContext,
    SearchSetup,
    StartingPoint,
    best_outcome,
    median_ms,
    timed_outcome,
)
from vitedge.recipe_search.sweep import input_sizes, sweep_sizes
from vitedge.support.files import discard

# Below this share of its own side, a pretrained model is sure of too little.
MIN_SCALE = 0.35
MILDER_SHARE = 1 / 3
# A form is only tried, so it reads fewer than a build does.
PRUNING_IMAGES = 96
# Quantizing takes minutes, so it is left out where even this gain would not be enough.
BEST_INT8_GAIN = 2.5


@dataclass(frozen=True)
class Form:
    """A ViT's latency is predicted, in INT8. Any other network's is timed, in float."""

    start: StartingPoint
    size: tuple[int, int]
    cuts: list[Pass]
    milliseconds: float
    setup: SearchSetup

    @property
    def name(self) -> str:
        height, width = self.size
        merged = " with merged tokens" * any(isinstance(step, ReduceTokens) for step in self.cuts)
        return f"{self.start.model.card.source.name} at {height}x{width} px{merged}"

    def model(self) -> Model:
        return _cut(self.start, self.cuts, self.setup)

    def answers(self) -> Tensor:
        return self.start.estimator.answers(self.model())


def forms_of(start: StartingPoint, setup: SearchSetup) -> Iterator[Form]:
    """From the whole model down."""
    model, own = start.model, start.model.card.preprocessing.size
    if isinstance(model.network, ViT):
        shapes = sweep.sizes_and_tokens(model.vit.structure)
        latency = sweep.fit_latency_model(model, setup.harness)
    else:
        shapes = [(size, ()) for size in sweep.input_sizes(model)]
    for size, tokens in reversed(shapes):
        if size[0] < MIN_SCALE * own[0]:
            return
        cuts: list[Pass] = [Resize(size=size)] if size != own else []
        cuts += [ReduceTokens(keep=list(tokens))] if tokens else []
        if isinstance(model.network, ViT):
            shape = sweep.shape_after(model.vit.structure, cuts)
            milliseconds = sweep.predicted_ms(shape, latency, setup.harness.target)
        else:
            milliseconds = _timed(_cut(start, cuts, setup), setup)
        yield Form(start, size, cuts, milliseconds, setup)


def front_forms(outcome: Outcome, setup: SearchSetup) -> list[Form]:
    """The candidates on a plain ViT's front, from the slowest down."""
    front = outcome.front if outcome.divergence else []
    return [_from_front(each, outcome, setup) for each in front]


def milder_form(outcome: Outcome, setup: SearchSetup) -> Form:
    """One on its front with a share of its divergence, or else the whole of its starting point."""
    assert outcome.start
    if not (outcome.divergence and outcome.front):
        return next(forms_of(outcome.start, setup))
    wanted = MILDER_SHARE * outcome.divergence
    near = min(outcome.front, key=lambda each: abs((each.divergence or 0) - wanted))
    return _from_front(near, outcome, setup)


def _from_front(forecast: Forecast, outcome: Outcome, setup: SearchSetup) -> Form:
    start = outcome.start
    assert start
    added = forecast.recipe.passes[len(start.steps) :]
    cuts = [step for step in added if not (step.only_rounds or step.fits_head)]
    size = sweep.shape_after(start.model.vit.structure, cuts).image_size
    return Form(start, size, cuts, forecast.milliseconds, setup)


def _cut(start: StartingPoint, cuts: list[Pass], setup: SearchSetup) -> Model:
    """No cut reads the images that judge."""
    model = copy.deepcopy(start.model)
    drawn = Calibration(pruning_images=min(start.fitting, PRUNING_IMAGES))
    context = context_for(setup.problem, model, Recipe("form", (), drawn))
    for step in cuts:
        step.apply(model, context)
    return model


def _timed(model: Model, setup: SearchSetup) -> float:
    discard(folder := setup.scratch / "form")
    export_bundle(setup.problem, model, Recipe(model.card.source.name), folder)
    return median_ms([open_artifact(folder)], setup.harness)[0]


def search_sizes(search: SearchContext, to_beat_ms: float = math.inf) -> Outcome:
    """The fastest within `max_drop`, or the largest within `max_latency`, or else the closest."""
    start, constraints, built = search.start, search.constraints, list[Outcome]()
    sizes = input_sizes(start.model)[::-1]
    if constraints.max_drop is not None:
        sizes = list(sweep_sizes(start.model, start.estimator, constraints.max_drop))[-1:]
    files, limit = CandidateFiles(search), constraints.max_latency or to_beat_ms
    for size in sizes:
        resize = [Resize(size=size)] if size != start.model.card.preprocessing.size else []
        steps: list[Pass] = [*resize, *start.estimator.last_steps]
        built.append(in_float := timed_outcome(search, files, steps))
        is_final = in_float.file.meets_budget and constraints.max_latency is not None
        may_pay = in_float.milliseconds < BEST_INT8_GAIN * limit
        if may_pay and not is_final and "int8" in search.harness.target.precisions:
            built.append(timed_outcome(search, files, [*steps, Quantize()]))
        if any(each.file.meets_budget for each in built):
            break
    return replace(best_outcome(built, search.constraints, search.harness), front=_front(built))


def _front(built: list[Outcome]) -> list[Forecast]:
    front: list[Outcome] = []
    for each in sorted(built, key=lambda each: each.milliseconds):
        if not front or each.file.estimate.drop < front[-1].file.estimate.drop:
            front.append(each)
    return [each.forecast for each in reversed(front)]
