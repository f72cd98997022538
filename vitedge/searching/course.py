"""A search from end to end: planning its effort, running it, and recording what it found."""

import math
import time
from collections.abc import Sequence
from pathlib import Path

from vitedge.data.folders import ImageFile
from vitedge.demands import Demands
from vitedge.errors import InputError
from vitedge.files import write_text
from vitedge.measure.results import Candidate, SearchRecord
from vitedge.models.model import Model
from vitedge.models.structure import ViTStructure
from vitedge.progress import log
from vitedge.recipe import as_yaml
from vitedge.run_folder import FRONT_FOLDER, RECIPE_FILE, RunFolder
from vitedge.searching.clock import Clock
from vitedge.searching.effort import Effort, Pace, effort_for
from vitedge.searching.judges import Estimate
from vitedge.searching.memory import remembered
from vitedge.searching.optimiser import Option
from vitedge.searching.plans import space_of
from vitedge.searching.searcher import Found, run_search
from vitedge.searching.setting import Setting
from vitedge.searching.start import can_refit, with_labels, without_labels
from vitedge.searching.trials import seconds_per_image
from vitedge.targets.bench import Bench
from vitedge.training.features import images_at_once, logits_of
from vitedge.training.task import Task

# Images times points. A loss of 1 point changes about 3 answers in 100, so that it takes this many
# images for the 95% interval to be no wider than the loss.
TO_SCORE = 1200
# With fewer, the margin takes over half of the budget.
TO_JUDGE = 300
# A first guess at the winner's time, and the cost of timing all, in passes of the original.
SCORING_COST, TIMING_COST = 0.4, 260
# What follows the search runs one image at a time, which is slower than the pace of a batch.
ONE_AT_A_TIME = 1.3


def check_searchable(model: Model) -> None:
    structure, name = model.network.structure, model.card.source.name
    if not isinstance(structure, ViTStructure):
        raise InputError(
            f"A search needs a plain Vision Transformer, and {name} is not one. Use `vitedge "
            "compress` with the recipe `int8` or `inspection`."
        )
    if model.scheme or any(block.reduction for block in structure.blocks):
        raise InputError(
            f"This bundle of {name} is already quantized, or has its tokens reduced. Search from "
            "the model before that."
        )


def too_few_to_score(images: int, demands: Demands) -> list[str]:
    return _too_few(images, TO_SCORE, demands, "score", "Add images to --data")


def find_winner(
    model: Model,
    pool: Sequence[ImageFile],
    task: Task,
    bench: Bench,
    run: RunFolder,
    clock: Clock,
    passes_after: float,
    key: str,
) -> tuple[Path, SearchRecord, list[str]]:
    """The winner's bundle, which is among the run's scratch files; the record; and warnings.

    Time is kept back to measure it, and for `passes_after` passes of the original over an image.
    """
    whole = model.network.structure
    assert isinstance(whole, ViTStructure)
    where = key, bench.conditions.key(), clock.seconds
    pace = remembered("pace", where, Pace, lambda: _pace_of(model, pool))
    clock.kept = ONE_AT_A_TIME * (TIMING_COST + passes_after) * pace.in_float
    clock.each = SCORING_COST * pace.in_float
    space = space_of(whole, bench.target.on_gpu)
    effort = remembered("effort", where, Effort, lambda: effort_for(clock.left, pace, space))
    if by_labels := can_refit(model, task):
        start = with_labels(model, pool, task, effort, bench, key)
        pace = remembered("pace", (where, start.steps), Pace, lambda: _pace_of(start.model, pool))
        inputs = where, start.steps
        effort = remembered("effort", inputs, Effort, lambda: effort_for(clock.left, pace, space))
    else:
        start = without_labels(model, pool, effort, bench)
    count = len(start.estimator.images)
    log.info(
        "Searching, with %d images to judge by and %.1f minutes.", count, max(clock.left, 0) / 60
    )
    remedy = "Give more that do not score, and the --time-budget to use them"
    warnings = _too_few(count, TO_JUDGE, task.demands, "judge candidates", remedy)
    scratch = run.workspace.scratch / "candidates"
    found = run_search(
        Setting(start, pool, task, bench, effort, pace, clock, scratch, (key, count))
    )
    if not found.winner.holds and task.demands.max_drop is not None:
        warnings.append(
            "No candidate was shown to be safely within the budget. The closest may lose up to "
            f"{found.winner.estimate.bound:.2f} points on new images."
        )
    record = SearchRecord(
        winner=_candidate(RECIPE_FILE, found.winner.option, found.winner.estimate),
        front=_write_front(found, run),
        judged_by="labels" if by_labels else "answers",
        judging_images=count,
        probes=found.probes,
        time_budget_s=clock.seconds,
        seconds=clock.spent,
    )
    return found.winner.artifact.folder, record, warnings


def _pace_of(model: Model, pool: Sequence[ImageFile]) -> Pace:
    some = pool[: images_at_once(model.card.preprocessing)]
    logits_of(model, some[:1])
    started = time.perf_counter()
    logits_of(model, some)
    return Pace((time.perf_counter() - started) / len(some), seconds_per_image(model, pool))


def _too_few(images: int, enough: int, demands: Demands, role: str, remedy: str) -> list[str]:
    if demands.max_drop == 0:
        return [f"No number of images that {role} can show a drop of exactly 0. Allow a little."]
    needed = math.ceil(enough / (demands.max_drop or math.inf))
    if images >= needed:
        return []
    return [
        f"{images} images {role}, and it takes about {needed} to resolve a budget of "
        f"{demands.max_drop:g} points. {remedy}."
    ]


def _write_front(found: Found, run: RunFolder) -> list[Candidate]:
    front = []
    for number, (option, estimate, recipe) in enumerate(found.front, start=1):
        name = f"{FRONT_FOLDER}/{number}.yaml"
        write_text(run.path / name, as_yaml(recipe.record() | {"name": f"front-{number}"}))
        front.append(_candidate(name, option, estimate))
    return front


def _candidate(recipe: str, option: Option, estimate: Estimate | None) -> Candidate:
    found = Candidate(recipe=recipe, latency_ms=option.milliseconds, divergence=option.harm)
    if estimate:
        found.drop, found.drop_bound = estimate.drop, estimate.bound
        found.agreement = estimate.agreement
    return found
