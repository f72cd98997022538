"""A backbone at each of a few sizes, to rank it by, or as the stages of a cascade."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from vitedge.calibrate.images import Calibration
from vitedge.export.artifact import open_artifact
from vitedge.models.model import Model
from vitedge.passes import Pass
from vitedge.passes.reduce_tokens import ReduceTokens
from vitedge.passes.resize import Resize
from vitedge.pipeline.recipe import Recipe
from vitedge.recipe_search.candidate_files import median_ms
from vitedge.recipe_search.context import SearchSetup, StartingPoint
from vitedge.recipe_search.outcome import Forecast, Outcome
from vitedge.recipe_search.strategies import sweep
from vitedge.support.files import discard

# Below this share of its own side, a pretrained model is sure of too little.
MIN_SCALE = 0.35
MILDER_SHARE = 1 / 3
# A form is only tried, so it reads fewer than a build does.
PRUNING_IMAGES = 96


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
    if model.network.has_tokens:
        shapes = sweep.sizes_and_tokens(model.vit.structure)
        latency = sweep.fit_latency_model(model, setup.harness)
    else:
        shapes = [(size, ()) for size in sweep.input_sizes(model)]
    for size, tokens in reversed(shapes):
        if size[0] < MIN_SCALE * own[0]:
            return
        cuts: list[Pass] = [Resize(size=size)] if size != own else []
        cuts += [ReduceTokens(keep=list(tokens))] if tokens else []
        if model.network.has_tokens:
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
    context = setup.pipeline.context(model, Recipe("form", (), drawn))
    for step in cuts:
        step.apply(model, context)
    return model


def _timed(model: Model, setup: SearchSetup) -> float:
    discard(folder := setup.scratch / "form")
    setup.pipeline.export(model, Recipe(model.card.source.name), folder)
    return median_ms([open_artifact(folder)], setup.harness)[0]
