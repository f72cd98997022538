"""What an inspector asks: each class's figures, missed defects and false rejects."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from scipy.special import betaincinv
from scipy.stats import binomtest

from vitedge.measure.accuracy import CONFIDENCE
from vitedge.measure.results import ClassFigures, GateFigures, Rate
from vitedge.measure.scoring import Answers
from vitedge.runtime.gate import Gate

SCORE_BINS = 15


def class_figures(
    answers: Answers, truth: Sequence[int], labels: Sequence[str], lost: np.ndarray | None = None
) -> list[ClassFigures]:
    """For the classes that have images. `lost` is 1 where only the reference was right, or -1."""
    said, true = answers.best[:, 0], np.asarray(truth)
    figures = []
    for index in np.unique(true).tolist():
        is_own, times_said = true == index, int((said == index).sum())
        right, images = int((said[is_own] == index).sum()), int(is_own.sum())
        figures.append(
            ClassFigures(
                label=labels[index],
                images=images,
                recall=100 * right / images,
                recall_ci=_exact_interval(right, images),
                precision=100 * right / times_said if times_said else None,
                drop=None if lost is None else 100 * float(lost[is_own].mean()),
                confusion=dict(Counter(labels[each] for each in np.sort(said[is_own]))),
            )
        )
    return figures


def calibration_error(answers: Answers, truth: Sequence[int]) -> float:
    """The points by which scores differ from the accuracy of the answers that have them."""
    bins = np.minimum(answers.scores * SCORE_BINS, SCORE_BINS - 1).astype(int)
    gaps = np.bincount(bins, answers.scores - (answers.best[:, 0] == truth))
    return 100 * float(np.abs(gaps).sum()) / len(truth)


def gate_figures(answers: Answers, truth: Sequence[int], gate: Gate | None) -> GateFigures | None:
    if not gate:
        return None
    is_good = np.asarray(truth) == gate.index
    return GateFigures(
        ok_class=gate.ok_class,
        threshold=gate.threshold,
        max_escape=gate.max_escape,
        escapes=_rate(answers.passed[~is_good]),
        false_rejects=_rate(~answers.passed[is_good]),
    )


def _rate(happened: np.ndarray) -> Rate:
    count, total = int(happened.sum()), len(happened)
    if not total:
        return Rate(count=0, total=0, rate=None, upper_bound=1)
    bound = binomtest(count, total, alternative="less").proportion_ci(CONFIDENCE).high
    return Rate(count=count, total=total, rate=count / total, upper_bound=bound)


def _exact_interval(count: int, total: int) -> tuple[float, float]:
    """Clopper and Pearson's, which also holds for a class of a few images."""
    tail = (1 - CONFIDENCE) / 2
    low = betaincinv(count, total - count + 1, tail) if count else 0
    high = betaincinv(count + 1, total - count, 1 - tail) if count < total else 1
    return 100 * float(low), 100 * float(high)
