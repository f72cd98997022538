"""A search's measurements of the model and of the target, and the fronts that follow from them."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from vitedge.data.folders import ImageFile
from vitedge.models.model import Model
from vitedge.models.structure import ViTStructure
from vitedge.pipeline import context_for
from vitedge.searching import harm
from vitedge.searching.aiming import Aim
from vitedge.searching.judges import Estimate
from vitedge.searching.latency import LatencyTable
from vitedge.searching.memory import remembered
from vitedge.searching.optimiser import Optimiser
from vitedge.searching.plans import Plan, space_of
from vitedge.searching.probes import Prober
from vitedge.searching.setting import Setting
from vitedge.searching.trials import steady_divergences, trial_logits
from vitedge.searching.variations import Variations

# A probe of the very shape that is wanted counts for this many others.
NEAR_PROBE_WEIGHT = 4


class Surveyor:
    """Making one times the probes, and tries each choice alone."""

    def __init__(self, setting: Setting) -> None:
        start, target = setting.start, setting.bench.target
        whole = start.model.network.structure
        assert isinstance(whole, ViTStructure)
        self._setting, space = setting, space_of(whole, target.on_gpu)
        self.key = setting.key, setting.effort, [step.record() for step in start.steps], space
        self._prober = Prober(start.model.card, setting.bench)
        table = LatencyTable.fitted(self._prober.survey(space))
        gains = table.of(whole, whole.linear_names()) < table.of(whole, ())
        ranking = setting.recipe(setting.effort.ranking)
        context = context_for(start.model, ranking, setting.pool, target, setting.task)
        self.variations = Variations(start.model, space, context, self.key)
        # From the end, as the images that fitted a repair would flatter it.
        self._images = context.images.order[: start.fitting][::-1][: 2 * setting.effort.survey]
        first = harm.survey(
            space, self.variations.rankings, partial(self._added, self._images[::2])
        )
        self.optimiser = Optimiser(first, table, gains and "int8" in target.precisions)

    def look_closer(self, plan: Plan, with_trials: bool) -> None:
        """Mend both tables around a plan that is about right."""
        known = self.optimiser
        measure = partial(self._added, self._images[1::2] or self._images)
        closer = harm.refine(known.harm, plan, measure) if with_trials else known.harm
        shape = self.variations.space.structure(plan)
        shape = self._prober.in_int8(shape) if known.in_int8 else shape
        probes = self._prober.time([shape], NEAR_PROBE_WEIGHT)
        self.optimiser = Optimiser(closer, LatencyTable.fitted(probes), known.in_int8)

    def aim(self, stage: object = None, trial: Callable[[Plan], Model] | None = None) -> Aim:
        """`trial` makes a plan's model in some other way, which `stage` names."""
        start, demands = self._setting.start, self._setting.task.demands

        def judge(plan: Plan) -> Estimate:
            return start.estimator.of_trial(trial(plan) if trial else self.variations.model(plan))

        def estimate(plan: Plan) -> Estimate:
            inputs = self.key, stage, plan, demands if start.steps else None
            return remembered("estimate", inputs, Estimate, partial(judge, plan))

        return Aim(demands, estimate, self._setting.has_time)

    def _added(
        self, images: Sequence[ImageFile], centre: Plan, plans: Sequence[Plan]
    ) -> np.ndarray:
        def measure() -> list[list[float]]:
            models = self.variations.models([self.variations.space.untouched, centre, *plans])
            [original] = trial_logits(models[:1], images, "Reading the original")
            logits = trial_logits(models[1:], images, f"Trying {len(plans)} changes")
            first, *rest = steady_divergences(original, logits)
            return [(each - first).tolist() for each in rest]

        inputs = self.key, [image.digest for image in images], centre, plans
        return np.array(remembered("trials", inputs, list[list[float]], measure))
