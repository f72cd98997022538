"""A search from end to end: planning its time, running it, and recording what it found."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from timeit import timeit

from vitedge.data.folders import ImageFile
from vitedge.measure.results import SearchRecord
from vitedge.models.model import Model
from vitedge.pipeline.build import Pipeline
from vitedge.pipeline.run_folder import RECIPE_FILE, RunFolder
from vitedge.recipe_search.accuracy.trials import trial_logits
from vitedge.recipe_search.context import SearchContext, can_refit, with_labels, without_labels
from vitedge.recipe_search.space import search_space
from vitedge.recipe_search.strategies.front import as_candidate, run_search
from vitedge.recipe_search.time_budget import ImageCounts, SecondsPerImage, TimeBudget, image_counts
from vitedge.support.cache import cached
from vitedge.support.constraints import Constraints
from vitedge.support.errors import InputError
from vitedge.support.progress import log
from vitedge.targets.harness import Harness
from vitedge.training.features import images_at_once, logits_of

# Images times points. A loss of 1 point changes about 3 answers in 100, so that it takes this many
# images for the 95% interval to be no wider than the loss.
TO_SCORE = 1200
# With fewer, the margin takes over half of the budget.
TO_JUDGE = 300
# A first guess at the winner's time, and the cost of timing all, in passes of the original.
SCORING_COST, TIMING_COST = 0.4, 260
# What follows the search runs one image at a time, which is slower than the speed of a batch.
ONE_AT_A_TIME = 1.3


def check_searchable(model: Model) -> None:
    structure, name = model.network.structure, model.card.source.name
    if not structure.has_tokens:
        raise InputError(
            f"A search needs a plain Vision Transformer, and {name} is not one. Use `vitedge "
            "compress` with the recipe `int8` or `inspection`."
        )
    if model.scheme or any(block.reduction for block in structure.blocks):
        raise InputError(
            f"This bundle of {name} is already quantized, or has its tokens reduced. Search from "
            "the model before that."
        )


def too_few_to_score(images: int, constraints: Constraints) -> list[str]:
    return _too_few(images, TO_SCORE, constraints, "score", "Add images to --data")


def find_winner(
    model: Model,
    pipeline: Pipeline,
    harness: Harness,
    run: RunFolder,
    time_budget: TimeBudget,
    passes_after: float,
    key: str,
) -> tuple[Path, SearchRecord, list[str]]:
    """The winner's bundle, which is among the run's scratch files; the record; and warnings.

    Time is kept back to measure it, and for `passes_after` passes of the original over an image.
    """
    pool, task, inputs = pipeline.images, pipeline.task, (key, harness.conditions.key())
    space = search_space(model.vit.structure, harness.target.on_gpu)

    # Both are cached, so that a stopped search goes on with the same numbers of images.
    def speed_of(model: Model) -> SecondsPerImage:
        shape = inputs, model.card.steps, time_budget.seconds
        return cached("speed", shape, SecondsPerImage, lambda: _measure_speed(model, pool))

    def counts_at(speed: SecondsPerImage) -> ImageCounts:
        count = partial(image_counts, time_budget.left, speed, space)
        return cached("counts", (inputs, speed, time_budget.seconds), ImageCounts, count)

    speed = speed_of(model)
    time_budget.kept = ONE_AT_A_TIME * (TIMING_COST + passes_after) * speed.in_float
    time_budget.each = SCORING_COST * speed.in_float
    if by_labels := can_refit(model, task):
        start = with_labels(model, pipeline, counts_at(speed), harness, key)
        speed = speed_of(start.model)
    else:
        start = without_labels(model, pool, counts_at(speed), harness)
    counts = counts_at(speed)
    count = len(start.estimator.images)
    minutes = max(time_budget.left, 0) / 60
    log.info("Searching, with %d images to judge by and %.1f minutes.", count, minutes)
    remedy = "Give more that do not score, and the --time-budget to use them"
    warnings = _too_few(count, TO_JUDGE, task.constraints, "judge candidates", remedy)
    scratch, images = run.workspace.scratch / "candidates", (key, count)
    search = SearchContext(start, pipeline, harness, counts, speed, time_budget, scratch, images)
    winner, front, samples = run_search(search, run.path)
    if not winner.meets_budget and task.constraints.max_drop is not None:
        warnings.append(
            "No candidate was shown to be safely within the budget. The closest may lose up to "
            f"{winner.estimate.bound:.2f} points on new images."
        )
    record = SearchRecord(
        winner=as_candidate(RECIPE_FILE, winner.point, winner.estimate),
        front=front,
        judged_by="labels" if by_labels else "answers",
        judging_images=count,
        probes=samples,
        time_budget_s=time_budget.seconds,
        seconds=time_budget.spent,
    )
    return winner.artifact.folder, record, warnings


def _measure_speed(model: Model, pool: Sequence[ImageFile]) -> SecondsPerImage:
    def per_image(run: Callable[[Sequence[ImageFile]], object], batches: int) -> float:
        run(pool[:1])
        some = pool[: batches * images_at_once(model.card.preprocessing)]
        return timeit(partial(run, some), number=1) / len(some)

    in_float = per_image(partial(logits_of, model), 1)
    return SecondsPerImage(in_float, per_image(lambda some: trial_logits([model], some, ""), 2))


def _too_few(
    images: int, enough: int, constraints: Constraints, role: str, remedy: str
) -> list[str]:
    if constraints.max_drop == 0:
        return [f"No number of images that {role} can show a drop of exactly 0. Allow a little."]
    needed = math.ceil(enough / (constraints.max_drop or math.inf))
    if images >= needed:
        return []
    return [
        f"{images} images {role}, and it takes about {needed} to resolve a budget of "
        f"{constraints.max_drop:g} points. {remedy}."
    ]
