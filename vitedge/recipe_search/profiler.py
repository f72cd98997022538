"""A search's measurements of the model and of the target, and the fronts that follow from them."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from vitedge.data.folders import ImageFile
from vitedge.models.model import Model
from vitedge.recipe_search.accuracy import sensitivity
from vitedge.recipe_search.accuracy.estimator import Estimate
from vitedge.recipe_search.accuracy.trials import steady_divergences, trial_logits
from vitedge.recipe_search.context import SearchContext
from vitedge.recipe_search.latency.model import LatencyModel
from vitedge.recipe_search.latency.sampling import LatencySampler
from vitedge.recipe_search.pareto import ParetoSolver
from vitedge.recipe_search.space import Subnet, search_space
from vitedge.recipe_search.strategies.bisection import BudgetBisection
from vitedge.recipe_search.supernet import Supernet
from vitedge.support.cache import cached

# A sample of the very shape that is wanted counts for this many others.
NEAR_SAMPLE_WEIGHT = 4


class Profiler:
    """Making one times the samples, and tries each choice alone."""

    def __init__(self, search: SearchContext) -> None:
        start, target = search.start, search.harness.target
        original = start.model.vit.structure
        self._search, space = search, search_space(original, target.on_gpu)
        self.key = search.key, search.counts, [step.record() for step in start.steps], space
        self._sampler = LatencySampler(start.model.card, search.harness)
        latency = LatencyModel.fitted(self._sampler.sample(space))
        gains = latency.of(original, original.layer_names) < latency.of(original, ())
        ranking = search.recipe(search.counts.ranking)
        context = search.pipeline.context(start.model, ranking)
        self.supernet = Supernet(start.model, space, context, self.key)
        # From the end, as the images that fitted a repair would flatter it.
        self._images = context.images.order[: start.fitting][::-1][: 2 * search.counts.sensitivity]
        measure = partial(self._added, self._images[::2])
        first = sensitivity.measure_table(space, self.supernet.rankings, measure)
        self.solver = ParetoSolver(first, latency, gains and "int8" in target.precisions)

    def refine(self, subnet: Subnet, with_trials: bool) -> None:
        """Refine the sensitivities and the latency model around a subnet that is about right."""
        known = self.solver
        measure = partial(self._added, self._images[1::2] or self._images)
        closer = sensitivity.refine(known.table, subnet, measure) if with_trials else known.table
        shape = self.supernet.space.structure(subnet)
        shape = self._sampler.in_int8(shape) if known.in_int8 else shape
        samples = self._sampler.time([shape], NEAR_SAMPLE_WEIGHT)
        self.solver = ParetoSolver(closer, LatencyModel.fitted(samples), known.in_int8)

    def bisection(
        self, stage: object = None, trial: Callable[[Subnet], Model] | None = None
    ) -> BudgetBisection:
        """`trial` makes a subnet's model in some other way, which `stage` names."""
        start, constraints = self._search.start, self._search.constraints
        make, judge = trial or self.supernet.model, start.estimator.of_trial

        def estimate(subnet: Subnet) -> Estimate:
            budget = constraints if start.estimator.last_steps else None
            inputs = self.key, stage, subnet, budget, start.estimator.key
            return cached("estimate", inputs, Estimate, lambda: judge(make(subnet)))

        return BudgetBisection(constraints, estimate, self._search.has_time, start.floor)

    def _added(
        self, images: Sequence[ImageFile], centre: Subnet, subnets: Sequence[Subnet]
    ) -> np.ndarray:
        def measure() -> list[list[float]]:
            models = self.supernet.models([self.supernet.space.full_subnet, centre, *subnets])
            [original] = trial_logits(models[:1], images, "Reading the original")
            logits = trial_logits(models[1:], images, f"Trying {len(subnets)} changes")
            first, *rest = steady_divergences(models[0].card.output, original, logits)
            return [(each - first).tolist() for each in rest]

        inputs = self.key, [image.digest for image in images], centre, subnets
        return np.array(cached("trials", inputs, list[list[float]], measure))
