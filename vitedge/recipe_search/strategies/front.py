"""The strategy for a plain ViT: find where the budget falls on the Pareto front.

It profiles, finds a subnet near the budget, profiles again around that, distils if there is time,
and builds and checks the winner.
"""

from vitedge.recipe_search.builder import BaseCandidate, CandidateBuilder
from vitedge.recipe_search.context import SearchContext
from vitedge.recipe_search.outcome import Forecast, Outcome
from vitedge.recipe_search.pareto import COARSE, FINE, ParetoPoint
from vitedge.recipe_search.profiler import Profiler
from vitedge.recipe_search.strategies.bisection import BudgetBisection, nearest_divergence
from vitedge.recipe_search.strategies.distillation import affordable_distillation, build_distilled

# The front is written up to this many times the winner's speed.
FRONT_REACH = 2.5
# Time that is left goes on judging the subnets of these multiples of the winner's divergence.
ALSO_JUDGED = 3, 1 / 3, 9
DECODING_MS = 5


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
