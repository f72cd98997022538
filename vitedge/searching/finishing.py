"""Building chosen plans for real, until an exported file holds to the budget."""

import copy
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from vitedge.export.artifact import Artifact, open_artifact
from vitedge.models.model import Model
from vitedge.models.structure import ViTStructure
from vitedge.passes import Pass
from vitedge.passes.quantize import Quantize
from vitedge.pipeline import apply_recipe, export
from vitedge.progress import log
from vitedge.recipe import Recipe
from vitedge.searching.aiming import SHARE_FOR_TRIALS, nearest_in_harm
from vitedge.searching.judges import Estimate
from vitedge.searching.optimiser import Optimiser, Option
from vitedge.searching.plans import Plan
from vitedge.searching.probes import Prober
from vitedge.searching.setting import Setting

# Below this divergence, a layer's own figure is too uncertain to keep it in float for.
NEGLIGIBLE = 1e-3
SHARE_OF_LATENCY = 0.98
MOST_BUILDS = 4


@dataclass(frozen=True)
class Built:
    """`option` has the table's latency for the file, from before the file was timed."""

    artifact: Artifact
    option: Option
    estimate: Estimate
    holds: bool


@dataclass(frozen=True)
class Trunk:
    """A model, the passes that made it from the original, and what a plan then adds to those."""

    model: Model
    steps: list[Pass]
    passes: Callable[[Plan], list[Pass]]


class Finisher:
    def __init__(self, setting: Setting, optimiser: Optimiser) -> None:
        self._setting, self._optimiser, self._builds = setting, optimiser, 0
        self._recipe = setting.recipe(pruning_images=2 * setting.effort.calibration)
        shutil.rmtree(setting.scratch, ignore_errors=True)

    def applied(self, model: Model, steps: Sequence[Pass]) -> tuple[Model, list[Pass]]:
        """On a copy."""
        given, recipe = self._setting, replace(self._recipe, passes=tuple(steps))
        where = given.pool, given.bench.target, given.task
        changed, resolved = apply_recipe(copy.deepcopy(model), recipe, *where)
        return changed, list(resolved.passes)

    def recipe(self, trunk: Trunk, option: Option) -> Recipe:
        return replace(self._recipe, passes=(*trunk.steps, *self._passes(trunk, option)))

    def build(self, trunk: Trunk, options: Sequence[Option], place: int) -> Built:
        """Each miss takes a step towards the budget's safe side, while there is time."""
        clock, demands = self._setting.clock, self._setting.task.demands
        for attempt in range(MOST_BUILDS):
            started, built = clock.spent, self._build(trunk, options[place])
            if demands.max_drop is None:
                safer = min(place + 2 ** (attempt + 1), len(options) - 1)
            else:
                share = SHARE_FOR_TRIALS * demands.max_drop / max(built.estimate.bound, 1e-9)
                safer = place and nearest_in_harm(
                    options, share * options[place].harm, range(place)
                )
            if built.holds or safer == place or clock.left < clock.spent - started:
                break
            place = safer
        return built

    def _passes(self, trunk: Trunk, option: Option) -> list[Pass]:
        rounding = [self._rounding(option)] * self._optimiser.in_int8
        return [*trunk.passes(option.plan), *rounding, *self._setting.start.estimator.last_steps]

    def _rounding(self, option: Option) -> Quantize:
        """A layer stays in float if rounding it harms more than the time saved is worth."""
        shape = self._optimiser.harm.space.structure(option.plan)
        limits = {
            name: max(option.price * saved, NEGLIGIBLE) if saved > 0 else 0.0
            for name, saved in self._optimiser.table.saved_by_int8(shape).items()
        }
        return Quantize(mode="auto", float_above=limits)

    def _build(self, trunk: Trunk, option: Option) -> Built:
        log.info("Building the plan for %.3g ms.", option.milliseconds)
        given, estimator = self._setting, self._setting.start.estimator
        model, done = self.applied(trunk.model, self._passes(trunk, option))
        judges = (image.digest for image in estimator.images)
        model.card.fitted_on = sorted({*model.card.fitted_on, *judges})
        self._builds += 1
        folder = given.scratch / str(self._builds)
        resolved = replace(self._recipe, passes=(*trunk.steps, *done))
        export(model, resolved, given.pool, given.bench.target, folder)
        artifact, shape = open_artifact(folder), model.network.structure
        assert isinstance(shape, ViTStructure)
        estimate = estimator.of_bundle(model, artifact)
        holds = self._holds(estimate, artifact)
        log.info(
            "As built, it loses about %.2f points (at most %.2f), and is %s the budget.",
            *(estimate.drop, estimate.bound, "within" if holds else "not safely within"),
        )
        option = replace(option, milliseconds=self._optimiser.table.of(shape, shape.quantized))
        return Built(artifact, option, estimate, holds)

    def _holds(self, estimate: Estimate, artifact: Artifact) -> bool:
        demands = self._setting.task.demands
        if demands.max_drop is not None:
            return estimate.bound <= demands.max_drop
        assert demands.max_latency is not None
        measured = Prober(artifact.manifest, self._setting.bench).time_bundle(artifact)
        return measured <= SHARE_OF_LATENCY * demands.max_latency
