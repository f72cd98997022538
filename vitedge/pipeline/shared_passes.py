"""Doing only once the passes that several recipes begin with."""

import copy
from collections import Counter
from collections.abc import Sequence

from vitedge.calibrate.images import Calibration
from vitedge.models.model import Model
from vitedge.passes import Context, Pass
from vitedge.pipeline.recipe import Recipe
from vitedge.runtime.hashing import content_key
from vitedge.support.progress import log


class SharedPasses:
    """All of the recipes must start from the same model, images, target and task."""

    def __init__(self, recipes: Sequence[Recipe] = ()) -> None:
        self._wanted = Counter(
            _key(recipe.passes[: index + 1], recipe.calibration)
            for recipe in recipes
            for index in range(len(recipe.passes))
        )
        self._kept: dict[str, tuple[Model, list[Pass], set[str]]] = {}

    def apply(self, passes: Sequence[Pass], model: Model, context: Context) -> list[Pass]:
        """Apply the last of `passes` to a model that has had the others."""
        key = _key(passes, context.calibration)
        if key in self._kept:
            log.info("An earlier recipe has done this.")
            made, done, used = self._kept.pop(key)
            model.network, model.card = made.network, made.card
            context.images.used |= used
        else:
            done = passes[-1].apply(model, context)
        self._wanted[key] -= 1
        if self._wanted[key] > 0:
            self._kept[key] = copy.deepcopy(model), done, set(context.images.used)
        return done


def _key(passes: Sequence[Pass], calibration: Calibration) -> str:
    return content_key([step.record() for step in passes], calibration.model_dump())
