"""The tasks by name, and the metric of a run: named, the user's own, or the task's default.

Other code asks `card.task`. Importing this package loads no torch, so that a bundle can be scored
without it.
"""

import inspect
import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from vitedge.data.folders import ImageFile
from vitedge.data.layouts import UNKNOWN_LABELLING, Labelling
from vitedge.support.messages import InputError, first_line, suggestion
from vitedge.tasks.anomaly import Anomaly
from vitedge.tasks.classes import MAX_CLASSES_KEPT, Binary, Classes
from vitedge.tasks.embedding import Embedding
from vitedge.tasks.figures import UNLABELLED, Outcomes
from vitedge.tasks.metrics import METRICS, Metric, metric_named
from vitedge.tasks.multi_label import MultiLabel
from vitedge.tasks.segmentation import Segmentation
from vitedge.tasks.task import CLASSES, EMBEDDING, MULTI_LABEL, SEGMENTATION, Task

MetricFunction = Callable[..., Any]
# What scikit-learn calls the second argument of a metric that reads probabilities.
SCORE_ARGUMENTS = "y_score", "y_prob", "y_proba", "scores", "probabilities"
TRIAL_WIDTH = 16


TASKS: dict[str, type[Task]] = {
    each.name: each for each in (Classes, Binary, MultiLabel, Embedding, Anomaly, Segmentation)
}


def task_named(name: str, thresholds: Sequence[float] | None = None) -> Task:
    if name not in TASKS:
        raise InputError(
            f"vitedge does not support the output '{name}'.{suggestion(name, TASKS)} It has "
            f"these: {', '.join(TASKS)}."
        )
    return TASKS[name](thresholds)


def labelling_of(name: str | None) -> Labelling:
    return task_named(name).labelling if name else UNKNOWN_LABELLING


def task_for(images: Sequence[ImageFile]) -> str:
    """The one that their labels call for."""
    if any(image.legend for image in images):
        return SEGMENTATION
    return MULTI_LABEL if any(image.labels is not None for image in images) else CLASSES


def check_metric_name(given: str | MetricFunction | None) -> None:
    """Before a model is loaded."""
    if isinstance(given, str) and not metric_named(given):
        raise InputError(
            f"--metric {given} is not known.{suggestion(given, METRICS)} Give one of "
            f"{', '.join(METRICS)}; from Python, a function will do too."
        )


def choose_metric(
    given: str | MetricFunction | None, task: Task, truth: np.ndarray, outputs: int
) -> Metric:
    """`truth` is that of the test images, and `outputs` how many the model has."""
    check_metric_name(given)
    is_labelled = bool((truth != UNLABELLED).all())
    if given is None:
        return next(each for each in task.metrics if is_labelled or not each.needs_labels)
    metric = metric_named(given) if isinstance(given, str) else None
    if metric and metric not in task.metrics:
        raise InputError(
            f"--metric {metric.name} does not suit a model whose output is '{task.name}'. Give "
            f"{' or '.join(each.name for each in task.metrics)}, or another --output."
        )
    if not metric:
        task.check_takes_own_metric()
    if not is_labelled and (not metric or metric.needs_labels):
        raise InputError("That --metric needs labels, and the images have none. Give cosine.")
    return metric or _from_function(given, task, truth, outputs)


def _from_function(function: Any, task: Task, truth: np.ndarray, outputs: int) -> Metric:
    """It is tried on made-up answers, so that a fault shows before any long work."""
    name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
    name = "your metric" if name == "<lambda>" else name
    name = f"your {name}" if metric_named(name) else name
    reads_scores = task.name == EMBEDDING or _second_argument(function) in SCORE_ARGUMENTS
    if reads_scores and task.name == CLASSES and outputs > MAX_CLASSES_KEPT:
        raise InputError(
            f"The metric {name} reads probabilities, which are kept for up to {MAX_CLASSES_KEPT} "
            "classes. Give one that reads the predicted classes, as `y_pred`."
        )

    def share(outcomes: Outcomes) -> float:
        given = outcomes.scores if reads_scores else outcomes.predicted.astype(int)
        return float(function(outcomes.truth.astype(int), given))

    made_up = np.random.default_rng(0).standard_normal((len(truth), outputs or TRIAL_WIDTH))
    chance = task.outcomes(made_up, truth)
    try:
        found = [share(each) for each in (chance, _faultless(chance, outputs))]
    except Exception as error:  # it is the user's code
        raise InputError(
            f"The metric {name} failed ({first_line(error)}). Give a function of `y_true` and "
            "`y_pred`, or of `y_true` and `y_score`, that returns one number."
        ) from error
    if not (math.isfinite(found[0]) and found[0] < found[1] <= 1 + 1e-6):
        raise InputError(
            f"The metric {name} gives {found[0]:g} for guesses and {found[1]:g} for right answers. "
            "Give one where more is better, and 1 is the most."
        )
    return Metric(name, name, _or_nan(share), weighs_classes=True, fingerprint=found)


def _faultless(chance: Outcomes, outputs: int) -> Outcomes:
    truth = chance.truth
    if truth.ndim == 2 or chance.scores.ndim == 1:
        return replace(chance, predicted=truth, scores=truth.astype(float))
    one_hot = truth[:, None] == np.arange(outputs or truth.max() + 1)
    return replace(chance, predicted=truth, scores=one_hot.astype(float))


def _second_argument(function: MetricFunction) -> str | None:
    with suppress(TypeError, ValueError, IndexError):
        return list(inspect.signature(function).parameters)[1]
    return None


def _or_nan(share: Callable[[Outcomes], float]) -> Callable[[Outcomes], float]:
    """A resample may lack a class, which many metrics refuse. It then counts for nothing."""

    def tolerant(outcomes: Outcomes) -> float:
        with warnings.catch_warnings(action="ignore"), suppress(ValueError):
            return share(outcomes)
        return math.nan

    return tolerant
