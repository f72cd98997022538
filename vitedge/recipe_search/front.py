"""The strategy for a plain ViT: find where the budget falls on the Pareto front.

It profiles, finds a subnet near the budget, profiles again around that, distils if there is time,
and builds and checks the winner.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from vitedge.models.model import Model
from vitedge.passes.base import Pass
from vitedge.passes.quantize import Quantize
from vitedge.passes.teach import MAX_HELD_OUT, Distill
from vitedge.pipeline.recipe import Recipe
from vitedge.recipe_search.context import (
    BuiltFile,
    CandidateFiles,
    Forecast,
    Outcome,
    SearchContext,
)
from vitedge.recipe_search.pareto import (
    COARSE,
    FINE,
    SHARE_FOR_TRIALS,
    BudgetBisection,
    ParetoPoint,
    ParetoSolver,
    nearest_divergence,
)
from vitedge.recipe_search.profiler import Profiler, shallow_copy, token_schedule
from vitedge.recipe_search.space import Subnet
from vitedge.support.cache import cached
from vitedge.support.messages import log
from vitedge.training.distillation import RATE

# Below this divergence, a layer's own figure is too uncertain to keep it in float for.
NEGLIGIBLE = 1e-3
MAX_BUILDS = 4
# With fewer, it wins back less than the time would in judging.
MIN_IMAGES, MIN_STEPS = 200, 600
MAX_EPOCHS = 4
# A search's cuts are mild. At the default rate, the optimiser's own noise loses more than training
# wins back, and the more so in a wider model.
RATE_TIMES_WIDTH = 5e-6 * 768
# A step on one image, in trials of the original: the teacher's answer, and the student both ways.
STEP_COST = 3.6
# What is left of a subnet's divergence after it, as a first guess. The tokens are tuned afterwards.
DIVERGENCE_LEFT = 0.8
# The front is written up to this many times the winner's speed.
FRONT_REACH = 2.5
# Time that is left goes on judging the subnets of these multiples of the winner's divergence.
ALSO_JUDGED = 3, 1 / 3, 9
DECODING_MS = 5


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


def affordable_distillation(search: SearchContext, key: object) -> Distill | None:
    """A candidate that gets a head of its own is not trained any further.

    Nor is one whose starting point was already cut, as a replay would have another teacher.
    """
    is_cut = any(step.only_reshapes for step in search.start.steps)

    def choose() -> Distill | None:
        spare = search.time_budget.left - 2 * (search.seconds_to_build + search.seconds_to_judge)
        steps = int(spare / (STEP_COST * search.speed.in_trial)) - MAX_HELD_OUT // 2
        # More images teach more than more epochs do.
        count = min(search.start.fitting, steps)
        if count < MIN_IMAGES or steps < MIN_STEPS or search.start.estimator.last_steps or is_cut:
            return None
        rate = min(RATE_TIMES_WIDTH / search.start.model.vit.structure.width, RATE)
        return Distill(images=count, epochs=min(steps // count, MAX_EPOCHS), learning_rate=rate)

    inputs = key, search.constraints, search.time_budget.seconds
    return cached("distillation", inputs, Distill | None, choose)


def build_distilled(
    distill: Distill,
    undistilled: ParetoPoint,
    plain: BaseCandidate,
    profiler: Profiler,
    builder: CandidateBuilder,
) -> BuiltCandidate | None:
    """None if it proves slower than `undistilled`, the point that meets the budget without."""
    point, bisection = undistilled, profiler.bisection()
    if bisection.constraints.max_drop is not None:
        front = profiler.solver.front(FINE)
        point = front[nearest_divergence(front, undistilled.divergence / DIVERGENCE_LEFT)]
    log.info("Distilling the candidate for %.3g ms.", point.milliseconds)
    model, steps = builder.files.applied(plain.model, [*plain.passes(point.subnet), distill])

    def with_tokens(subnet: Subnet) -> Model:
        trial = shallow_copy(model)
        token_schedule(subnet).schedule(trial.vit)
        return trial

    # Tokens have no weights, so their schedule can still move either way.
    base = BaseCandidate(model, [*plain.steps, *steps], lambda subnet: [token_schedule(subnet)])
    front = profiler.solver.front(FINE, like=point.subnet)
    place = profiler.bisection((point.subnet, distill), with_tokens).along(front, point.divergence)
    is_slower = front[place].milliseconds > undistilled.milliseconds
    if bisection.constraints.max_drop is not None and is_slower:
        log.info("Distillation won back too little, so the candidate is built without it.")
        return None
    return builder.build(base, front, place)


def run_search(search: SearchContext) -> Outcome:
    profiler, start = Profiler(search), search.start
    bisection, front = profiler.bisection(), profiler.solver.front(FINE)
    # The sweep's token schedule is within the budget, which makes it a good first guess.
    known = profiler.solver.table.of(profiler.supernet.space.with_tokens(start.tokens))
    rough = front[bisection.along(front, known, tries=2)]
    search.time_budget.each = (rough.milliseconds + DECODING_MS) / 1000
    profiler.refine(rough.subnet, with_trials=search.has_time())
    front, divergence = profiler.solver.front(FINE), profiler.solver.table.of(rough.subnet)
    plain = BaseCandidate(start.model, start.steps, profiler.supernet.passes)
    builder, winner = CandidateBuilder(search, profiler.solver), None
    if distill := affordable_distillation(search, profiler.key):
        profiler.supernet.free_trials()
        undistilled = front[bisection.along(front, divergence, tries=0)]
        winner = build_distilled(distill, undistilled, plain, profiler, builder)
        if winner and search.constraints.max_drop is not None:
            front = front[: max(nearest_divergence(front, winner.point.divergence), 1)]
    if not winner or (not winner.file.meets_budget and search.has_time()):
        winner = builder.build(plain, front, bisection.along(front, divergence))
    point, judged = winner.point, bisection.judged
    reported = [
        Forecast(builder.recipe(plain, at), at.milliseconds, at.divergence, judged.get(at.subnet))
        for at in _reported_front(search, profiler, bisection, point)
    ]
    samples = len(profiler.solver.latency.samples)
    return Outcome(winner.file, point.milliseconds, point.divergence, reported, samples, start)


def _reported_front(
    search: SearchContext, profiler: Profiler, bisection: BudgetBisection, winner: ParetoPoint
) -> list[ParetoPoint]:
    solver = profiler.solver
    front = solver.front(COARSE)
    front = [each for each in front if FRONT_REACH * each.milliseconds >= winner.milliseconds]
    for multiple in ALSO_JUDGED:
        if search.time_budget.left > 3 * search.seconds_to_judge:
            bisection.judge(front[nearest_divergence(front, multiple * winner.divergence)])
    fine = [point for point in solver.front(FINE) if point.subnet in bisection.judged]
    by_subnet = {point.subnet: point for point in (*fine, *front)}
    return sorted(by_subnet.values(), key=lambda point: -point.milliseconds)
