"""Building chosen subnets for real, until an exported file holds to the budget."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from vitedge.models.model import Model
from vitedge.passes import Pass
from vitedge.passes.quantize import Quantize
from vitedge.pipeline.recipe import Recipe
from vitedge.recipe_search.candidate_files import BuiltFile, CandidateFiles
from vitedge.recipe_search.context import SearchContext
from vitedge.recipe_search.pareto import ParetoPoint, ParetoSolver
from vitedge.recipe_search.space import Subnet
from vitedge.recipe_search.strategies.bisection import SHARE_FOR_TRIALS, nearest_divergence
from vitedge.support.progress import log

# Below this divergence, a layer's own figure is too uncertain to keep it in float for.
NEGLIGIBLE = 1e-3
MAX_BUILDS = 4


@dataclass(frozen=True)
class BuiltCandidate:
    """`point` has the latency model's latency for the file, from before the file was timed."""

    file: BuiltFile
    point: ParetoPoint


@dataclass(frozen=True)
class BaseCandidate:
    """A model, the passes that made it from the original, and what a subnet then adds to those."""

    model: Model
    steps: list[Pass]
    passes: Callable[[Subnet], list[Pass]]


class CandidateBuilder:
    def __init__(self, search: SearchContext, solver: ParetoSolver) -> None:
        self._search, self._solver, self.files = search, solver, CandidateFiles(search)

    def recipe(self, base: BaseCandidate, point: ParetoPoint) -> Recipe:
        return replace(self.files.empty_recipe, passes=(*base.steps, *self._passes(base, point)))

    def build(
        self, base: BaseCandidate, front: Sequence[ParetoPoint], place: int
    ) -> BuiltCandidate:
        """Each miss takes a step towards the budget's safe side, while there is time."""
        time_budget, constraints = self._search.time_budget, self._search.constraints
        for attempt in range(MAX_BUILDS):
            started, built = time_budget.spent, self._build(base, front[place])
            if constraints.max_drop is None:
                safer = min(place + 2 ** (attempt + 1), len(front) - 1)
            else:
                floor = self._search.start.floor
                added = max(built.file.estimate.bound - floor, 1e-9)
                share = (SHARE_FOR_TRIALS * constraints.max_drop - floor) / added
                aim = share * front[place].divergence
                safer = place and nearest_divergence(front, aim, range(place))
            is_out_of_time = time_budget.left < time_budget.spent - started
            if built.file.meets_budget or safer == place or is_out_of_time:
                break
            place = safer
        return built

    def _passes(self, base: BaseCandidate, point: ParetoPoint) -> list[Pass]:
        rounding = [self._rounding(point)] if self._solver.in_int8 else []
        return [*base.passes(point.subnet), *rounding, *self._search.start.estimator.last_steps]

    def _rounding(self, point: ParetoPoint) -> Quantize:
        """A layer stays in float if rounding it loses more than the time saved is worth."""
        shape = self._solver.table.space.structure(point.subnet)
        limits = {
            name: max(point.multiplier * saved, NEGLIGIBLE) if saved > 0 else 0.0
            for name, saved in self._solver.latency.saved_by_int8(shape).items()
        }
        return Quantize(mode="auto", float_above=limits)

    def _build(self, base: BaseCandidate, point: ParetoPoint) -> BuiltCandidate:
        log.info("Building the candidate for %.3g ms.", point.milliseconds)
        built = self.files.build(base.model, base.steps, self._passes(base, point))
        shape = built.model.vit.structure
        point = replace(point, milliseconds=self._solver.latency.of(shape, shape.quantized))
        return BuiltCandidate(built, point)
