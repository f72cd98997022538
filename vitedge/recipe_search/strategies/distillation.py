"""Spending the time that is left on distillation, so that a faster subnet meets the budget."""

from vitedge.models.model import Model
from vitedge.passes.distill import MAX_HELD_OUT, Distill
from vitedge.recipe_search.builder import BaseCandidate, BuiltCandidate, CandidateBuilder
from vitedge.recipe_search.context import SearchContext
from vitedge.recipe_search.pareto import FINE, ParetoPoint
from vitedge.recipe_search.profiler import Profiler
from vitedge.recipe_search.space import Subnet
from vitedge.recipe_search.strategies.bisection import nearest_divergence
from vitedge.recipe_search.supernet import shallow_copy, token_schedule
from vitedge.support.cache import cached
from vitedge.support.progress import log
from vitedge.training.distillation import RATE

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
