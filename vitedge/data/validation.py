"""Setting aside the images that set thresholds and choose among models."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from vitedge.data.copies import apart_from
from vitedge.data.folders import ImageFile
from vitedge.data.history import History
from vitedge.data.roles import SELECTING_SHARE, Split, hold_out, never_seen
from vitedge.support.errors import InputError
from vitedge.support.progress import silenced

# Of the training images, where a threshold rests on them, and of the scoring images.
THRESHOLD_SHARE, BORROWED_SHARE = 0.3, 0.5
# Unless something needs them, none are taken from fewer images. That leaves ten of each to learn.
MIN_IMAGES, MIN_IMAGES_PER_CLASS = 50, 13
# So many times the share is still taken whole, if that is all that the model has not learned.
SLACK = 1.6


@dataclass(frozen=True)
class Need:
    """`what` cannot do without validation images. It wants `such` ones, and can tell if it has."""

    what: str
    such: str = "labelled images"
    is_met: Callable[[Sequence[ImageFile]], bool] = bool
    must_be_unseen: bool = True


def with_validation(split: Split, history: History, need: Need | None, learns: bool) -> Split:
    """Nothing that the model has seen then scores, and nothing that it has learned validates.

    If anything `learns` the classes from these images, each keeps some to train on.
    """
    score = never_seen(split.score, [history])
    seen = _without(split.score, score)
    split, spare = replace(split, score=score), _without(seen, history.learned_among(seen))
    if seen and not split.was_set_apart:  # an earlier run trained on this very folder
        labelled = [image for image in seen if image.class_name]
        fit = split.fit + seen if split.fit == split.labelled else split.fit
        split, spare = replace(split, fit=fit, labelled=split.labelled + labelled), []
    own = _of_training_side(split.labelled, history, need, learns)
    if not need or (need.is_met(own) and (history.is_whole or not need.must_be_unseen)):
        return _with_these(split, own, is_borrowed=False)
    if need.must_be_unseen and not (history.is_whole or split.was_set_apart):
        raise InputError(
            f"{need.what} needs {need.such} that the model has never seen, and nothing says which "
            "images it was trained on. In --data, put those in train/, and images that it has "
            "never seen in val/."
        )
    if need.is_met(spare):  # an earlier run took them from the scoring side
        return _with_these(split, spare, is_borrowed=True)
    share = BORROWED_SHARE if need.must_be_unseen else SELECTING_SHARE
    score, taken = hold_out(score, share, "select")
    if not (score and need.is_met(taken)):
        raise InputError(
            f"{need.what} needs {need.such} that neither trained the model nor score it, and there "
            "are too few. Add new ones to --data."
        )
    return _with_these(replace(split, score=score), taken + spare, is_borrowed=True)


def _of_training_side(
    labelled: list[ImageFile], history: History, need: Need | None, learns: bool
) -> list[ImageFile]:
    classes = {name for image in labelled for name in image.label_names}
    if not need and len(labelled) < max(MIN_IMAGES, learns * MIN_IMAGES_PER_CLASS * len(classes)):
        return []
    wanted = len(labelled) * (THRESHOLD_SHARE if need else SELECTING_SHARE)
    held = _without(labelled, history.learned_among(labelled))
    if len(held) > SLACK * wanted:
        _, held = hold_out(held, wanted / len(held), "select")
    elif len(held) < wanted / 3:
        return []
    left = Counter(name for image in _without(labelled, held) for name in image.label_names)
    scarce = [x for x in held if learns and any(left[name] < 2 for name in x.label_names)]
    groups = {image.group for image in scarce} - {""}
    return [image for image in _without(held, scarce) if image.group not in groups]


def _with_these(split: Split, validation: list[ImageFile], is_borrowed: bool) -> Split:
    if not validation:
        return split
    fit, labelled = (_without(side, validation) for side in (split.fit, split.labelled))
    if fit != labelled:  # --calibration may hold them too
        with silenced():
            fit = apart_from(validation, fit) or fit
    whence = "the scoring side" if is_borrowed else "those that fit"
    description = f"{split.description} {len(validation)} of {whence} are kept for validation."
    split = replace(split, validation=validation, validation_is_borrowed=is_borrowed)
    return replace(split, fit=fit, labelled=labelled, description=description)


def _without(
    images: Sequence[ImageFile], others: Sequence[ImageFile] | set[ImageFile]
) -> list[ImageFile]:
    others = set(others)
    return [image for image in images if image not in others]
