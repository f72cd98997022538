"""Telling when a score shows nothing, and what the likely cause is."""

from collections.abc import Sequence
from statistics import fmean, median

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.stats import binomtest

from vitedge.data.folders import ImageFile, first_picture
from vitedge.models.card import Card
from vitedge.support.messages import log
from vitedge.tasks.figures import (
    CONFIDENCE,
    REJECTED,
    TOP1,
    Metrics,
    commonest_share,
    is_near_chance,
)
from vitedge.tasks.metrics import BALANCED

# From here on, a feature of a few pixels is lost.
MUCH_SHRUNK = 4
SIZED_IMAGES = 9
# Classes count as even while the commonest has at most this many times an equal share.
EVEN_SHARES = 1.2
# The share of images that must be right once the classes are renamed, and the images of a class.
RENAMED_SHARE, RENAMED_IMAGES = 0.8, 2


def warn_of_weak_score(
    name: str, measured: Metrics, card: Card, images: Sequence[ImageFile], is_derived: bool = False
) -> bool:
    """It `is_derived` if the original does well on these images, which are then not at fault."""
    if weakness := _weakness(name, measured, card, images, is_derived):
        log.warning(weakness)
    return bool(weakness)


def _weakness(
    name: str, measured: Metrics, card: Card, images: Sequence[ImageFile], is_derived: bool
) -> str | None:
    top1, classes = measured.top1, measured.classes
    if top1 is None:
        return card.task.weakness(name, measured)
    commonest = max(classes, key=lambda each: each.images)
    if is_near_chance(top1, len(card.labels)):
        fault = f"about what guessing among {len(card.labels)} classes gives"
    elif len(classes) == 1:
        return (
            f"All test images are of the class '{commonest.label}', so a model that always gave "
            "that would score 100%. Add images of the other classes."
        )
    elif _beats_the_commonest_class(measured, top1) or _is_judged_by_class(measured):
        return None
    else:
        fault = (
            f"no better than always giving the commonest class, '{commonest.label}'"
            f"{'' if top1 <= commonest_share(classes) else ', as far as these images show'}. That "
            f"scores {commonest_share(classes):.1f}%"
        )
    remedy = _remedy(measured, card, images, is_derived)
    return f"{name} scores {top1:.1f}%, {fault}. {remedy}"


def _is_judged_by_class(measured: Metrics) -> bool:
    """Top-1 may then well be below the share of the commonest class."""
    recall = measured.metrics.get(BALANCED.name, 0)
    return measured.metric != TOP1 and not is_near_chance(recall, len(measured.classes))


def _beats_the_commonest_class(measured: Metrics, top1: float) -> bool:
    """By halving its errors, or by a binomial test against that no-information rate."""
    share, right = commonest_share(measured.classes), round(top1 * measured.images / 100)
    test = binomtest(right, measured.images, share / 100, alternative="greater")
    return bool(2 * (100 - top1) < 100 - share or test.pvalue < 1 - CONFIDENCE)


def _remedy(measured: Metrics, card: Card, images: Sequence[ImageFile], is_derived: bool) -> str:
    classes, was_taught = measured.classes, bool(card.probed_on or card.trained_on)
    if len(classes) > 1 and not is_near_chance(fmean(c.recall for c in classes), len(classes)):
        if commonest_share(classes) <= EVEN_SHARES * 100 / len(classes):
            return "The test images are too few to tell. Add more."
        return (
            "The classes are too uneven for top-1 to tell. Judge it by each class's recall, or "
            "give --metric balanced-accuracy."
        )
    if is_derived:
        return "The original does better, so the images and their labels are not at fault."
    if renamed := _renamed_class(measured):
        return (
            "It tells the classes apart, but under other names: it calls '{}' '{}'. Mend the "
            "labels, or give the model's classes in the order of its outputs with --labels."
        ).format(*renamed)
    check = "Check that the labels are this model's classes, and that --mean and --std are its own."
    if (factor := _shrinking(card, images)) >= MUCH_SHRUNK:
        return (
            f"The images are shrunk {factor:.0f} times to fit its input, which loses small "
            "features. Give --roi for the part that matters, or fine-tune at a larger --size."
            f"{'' if was_taught else f' {check}'}"
        )
    if was_taught:
        return (
            "Check the labels, and that these images are like those that it was trained on. If so, "
            "train on more images, or with --mode full."
        )
    return check


def _renamed_class(measured: Metrics) -> tuple[str, str] | None:
    """A class and the name that the model gives it, if renaming would make most answers right."""
    classes = measured.classes
    answers = sorted({answer for each in classes for answer in each.confusion} - {REJECTED})
    if len(classes) < 2 or measured.images < RENAMED_IMAGES * len(classes):
        return None
    counts = np.array([[each.confusion.get(answer, 0) for answer in answers] for each in classes])
    shares = counts / counts.sum(1, keepdims=True)
    rows, columns = linear_sum_assignment(shares, maximize=True)
    if shares[rows, columns].sum() < RENAMED_SHARE * len(classes):
        return None
    pairs = ((classes[row].label, answers[at]) for row, at in zip(rows, columns, strict=True))
    return next((pair for pair in pairs if pair[0] != pair[1]), None)


def _shrinking(card: Card, images: Sequence[ImageFile]) -> float:
    """How many times a typical image is larger than the input, along its more shrunken side."""
    framing, factors = card.preprocessing, []
    for image in images[:SIZED_IMAGES]:
        region = framing.region(first_picture(image), str(image.path))
        ratios = region.height / framing.resize[0], region.width / framing.resize[1]
        factors.append(min(ratios) if framing.mode == "cover" else max(ratios))
    return median(factors)
