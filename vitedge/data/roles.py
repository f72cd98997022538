"""Giving each image one role, so that an image that scores never chooses anything."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import chain
from pathlib import Path

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from vitedge.data.copies import (
    Grouping,
    History,
    apart_from,
    identical_groups,
    lookalike_groups,
    nearest_pairs,
    with_groups,
)
from vitedge.data.folders import ImageFile, clips_as_frames
from vitedge.data.layouts import UNKNOWN_LABELLING, Data, Labelling, Part, parts_of, unlabelled_part
from vitedge.data.table_files import TEST, VAL, side_of
from vitedge.runtime.inputs.files import is_clip
from vitedge.runtime.manifest import content_key
from vitedge.support.messages import InputError, log, silenced, track

SCORING_SHARE = 0.3
SELECTING_SHARE = 0.2
UNGROUPED = Grouping()
# Of the training images, where a threshold rests on them, and of the test images.
THRESHOLD_SHARE, BORROWED_SHARE = 0.3, 0.5
# Unless something needs them, none are taken from fewer images. That leaves ten of each to learn.
MIN_IMAGES, MIN_IMAGES_PER_CLASS = 50, 13
# So many times the share is still taken whole, if that is all that the model has not learned.
SLACK = 1.6
MAX_ALIKE, MIN_CLUSTERS = 8, 20


@dataclass(frozen=True)
class Split:
    """`fit` calibrates, and `labelled` trains: the same images, unless `--calibration` is given.

    `validation` sets thresholds and chooses among models. `description` says, for the user, how the
    roles were given, and `understood` what was read in each part. `found_in` has all that each
    folder of classes holds. If the test side `was_set_apart`, the user did so. If the
    `validation_is_borrowed`, it came from that side. `source` is the path of the data. The
    `misfiled_share` of the good parts looked like defects, and has no role.
    """

    fit: list[ImageFile]
    labelled: list[ImageFile]
    score: list[ImageFile]
    description: str
    found_in: dict[Path, list[ImageFile]]
    was_set_apart: bool = False
    validation: list[ImageFile] = field(default_factory=list)
    validation_is_borrowed: bool = False
    group_by: str | None = None
    understood: Sequence[str] = ()
    source: Path | None = None
    misfiled_share: float = 0

    def key(self) -> list[object]:
        """All that a model takes from the images that do not score."""
        parts = self.fit, self.labelled, self.validation
        return [sorted(each.key() for each in part) for part in parts]


def split_images(
    data: Data,
    calibration: Path | Part | None = None,
    grouping: Grouping = UNGROUPED,
    needs_labels: bool = False,
    label_column: str | None = None,
    labelling: Labelling = UNKNOWN_LABELLING,
) -> Split:
    """Beside `calibration`, a train/ folder may be huge, and is read only if it `needs_labels`."""
    parts = parts_of(data, label_column, labelling)
    extra = unlabelled_part(calibration, "--calibration") if calibration else None
    split = _split(*parts, extra, grouping, needs_labels)
    labelled = [image for image in split.labelled if image.class_name]
    source = data.absolute() if isinstance(data, Path) and label_column is None else None
    split = replace(split, labelled=labelled, group_by=grouping.pattern, source=source)
    if not any(is_clip(image.path) for image in (*split.score[:1], *split.fit[:1])):
        return split
    frames = " Frames stand for clips, and a test clip gives only its middle one."
    fit, labelled = clips_as_frames(split.fit), clips_as_frames(split.labelled)
    score = clips_as_frames(split.score, 1)
    description = split.description + frames
    return replace(split, fit=fit, labelled=labelled, score=score, description=description)


def _split(
    train: Part | None,
    scored: Part,
    calibration: Part | None,
    grouping: Grouping,
    needs_labels: bool,
) -> Split:
    found_in, understood = dict[Path, list[ImageFile]](), list[str]()

    def read(part: Part) -> list[ImageFile]:
        images = with_groups(part.read(), part.folder, grouping)
        understood.append(part.describe(images))
        found_in.update({part.folder: images} if part.has_class_folders else {})
        return images

    score, scoring = read(scored), scored.name
    is_grouped = any(image.group for image in score)
    pool = read(train) if train and (needs_labels or not calibration) else []
    fit = labelled = apart_from(score, pool)
    fitting = (calibration and calibration.name) or (train and train.name)
    if calibration:
        pool = read(calibration)
        fit = apart_from(score, pool)
    if fitting and not fit:
        raise InputError(
            f"Every image in {fitting} is also a test image, in {scoring}"
            f"{', or shows a part that is' if is_grouped else ''}. Give different images, or a "
            "single --data folder, which vitedge then splits."
        )
    if fitting:
        description = f"The training images are in {fitting}, and the test images in {scoring}."
        if both := len(pool) - len(fit):
            description += f" {both} that are in both serve only as test images."
        was_set_apart = bool(train) or side_of(scored.folder.name) in (VAL, TEST)
        return Split(
            fit, labelled, score, description, found_in, was_set_apart, understood=understood
        )
    fit, held = hold_out(score, SCORING_SHARE, "score")
    fit = apart_from(held, fit) if held else fit
    if not fit or not held:
        raise InputError(
            f"{scoring} holds too few different {'parts' if is_grouped else 'images'} "
            f"({len({image.group for image in score}) if is_grouped else len(score)}) to keep some "
            "for testing. Add images, or give separate ones with --calibration or as train/ and "
            "val/."
        )
    description = (
        f"{scoring} was split by {'part' if is_grouped else 'content'}: "
        f"{len(fit)} training images and {len(held)} test images."
    )
    return Split(fit, fit, held, description, found_in, understood=understood)


def scoring_images(
    data: Data,
    label_column: str | None = None,
    labelling: Labelling = UNKNOWN_LABELLING,
    grouping: Grouping = UNGROUPED,
) -> list[ImageFile]:
    """What a command that fits nothing scores: `val/`, or else the whole folder."""
    part = parts_of(data, label_column, labelling)[1]
    log.info(part.describe(images := part.read()))
    return with_groups(images, part.folder, grouping)


def never_seen(images: Sequence[ImageFile], histories: Sequence[History]) -> list[ImageFile]:
    """Those that may score all of the models."""
    side = next((image.training_side for image in images if image.training_side), None)
    if side and not all(history.is_whole for history in histories):
        raise InputError(
            f"Every labelled image is on the training side, in {side}, and may have trained this "
            "model. Put labelled images that it has never seen in val/. If it has seen none of "
            "these, give that itself as --data, with no column that splits it."
        )
    seen = {image for history in histories for image in history.fitted_among(images)}
    if not (rest := [image for image in images if image not in seen]):
        raise InputError(
            f"The model was made with all {len(images)} of the test images, such as "
            f"{images[0].path}, or with copies or other photos of the same parts. Give --data "
            "images that it has never seen."
            + " If their groups only share their names with earlier ones, give --group-by none."
            * any(image.group and not image.clip for image in images)
        )
    if seen:
        log.warning(
            "%d of the %d test images are left out, as the model was made with them, or with "
            "copies or other photos of the same parts.",
            *(len(seen), len(images)),
        )
    return rest


def hold_out(
    images: Sequence[ImageFile], share: float, role: str
) -> tuple[list[ImageFile], list[ImageFile]]:
    """The rest, and about `share` of each class. Each of `inseparable` stays on one side."""
    if any(image.group for image in images):
        held = _held_parts(inseparable(images), share, role)
    else:
        held = set()
        for groups in _lookalikes_by_class(images):
            groups.sort(key=lambda group: content_key(role, _least_digest(group)))
            key = content_key(role, min(map(_least_digest, groups)), "round")
            count = _held_count(len(groups), share, key)
            held.update(image.digest for group in groups[:count] for image in group)
    rest = [image for image in images if image.digest not in held]
    return rest, [image for image in images if image.digest in held]


def hold_out_alike(
    images: Sequence[ImageFile], count: int, scores: Mapping[ImageFile, float] | None = None
) -> tuple[list[ImageFile], list[ImageFile]]:
    """The rest, and at least so many of one class, for which the rest must be no spoiler.

    Photos of one part in another light are no copies, but are each other's nearest. So unless the
    parts are named, the nearest stay together too, in small clusters. These are drawn evenly from
    the highest of any `scores` to the lowest.
    """
    with silenced():
        sets = sorted(inseparable(images), key=_least_digest)
    linked, most = DisjointSet(range(len(sets))), min(MAX_ALIKE, len(images) // MIN_CLUSTERS)
    is_named = any(image.group for image in images)
    for one, other in [] if is_named else nearest_pairs([some[0] for some in sets]):
        if sum(len(sets[at]) for at in linked.subset(one) | linked.subset(other)) <= most:
            linked.merge(one, other)
    clusters = [[image for at in subset for image in sets[at]] for subset in linked.subsets()]
    clusters.sort(key=lambda some: content_key("select", _least_digest(some)))
    if scores:
        clusters.sort(key=lambda some: max(scores[image] for image in some), reverse=True)
    held, seen = set[ImageFile](), 0
    for some in clusters:
        seen += len(some)
        held.update(some if len(held) + len(some) / 2 <= seen * count / len(images) else ())
    for some in reversed(clusters):
        held.update(some if len(held) < count else ())
    return _without(images, held), [image for image in images if image in held]


def hold_out_to_select(
    images: Sequence[ImageFile], share: float = SELECTING_SHARE
) -> tuple[list[ImageFile], list[ImageFile]]:
    """Images to train on, and others that say when to stop. The same in every command."""
    fit, held = hold_out(images, share, "select")
    if not fit or not held:
        raise InputError(
            f"There are too few different images or parts to train on ({len(images)} images): "
            "some must be held out to tell when to stop. Give at least three of each class."
        )
    return fit, held


def inseparable(images: Sequence[ImageFile]) -> list[list[ImageFile]]:
    """Sets that no split may cut: copies of a picture, and all photos of one part or lot."""
    linked = DisjointSet(image.digest for image in images)
    parts = defaultdict(list)
    for image in images:
        parts[image.group or (image.painted_on or image.digest,)].append(image)
    # Parts under a fixed camera look alike, so where they are named, looks link nothing.
    is_named = any(image.group for image in images)
    lookalikes = [] if is_named else chain.from_iterable(_lookalikes_by_class(images))
    for group in [*parts.values(), *lookalikes]:
        for image in group:
            linked.merge(group[0].digest, image.digest)
    sets = defaultdict(list)
    for image in images:
        sets[linked[image.digest]].append(image)
    return list(sets.values())


@lru_cache(maxsize=4)  # each model of a run is scored on the same images
def group_numbers(images: tuple[ImageFile, ...]) -> np.ndarray:
    """For each image, which of `inseparable` it is in."""
    with silenced():
        numbers = {image: at for at, some in enumerate(inseparable(images)) for image in some}
    return np.array([numbers[image] for image in images])


def draw(images: Sequence[ImageFile], count: int | None, seed: int = 0) -> list[ImageFile]:
    """A random sample that depends on the images' content, not on their names or order."""
    return sorted(images, key=lambda image: content_key(seed, image.digest))[:count]


def scoring_digest(score: Sequence[ImageFile]) -> str:
    labels = (x.mask.digest if x.mask and x.legend else x.class_name for x in score)
    return content_key(sorted(zip((x.digest for x in score), labels, strict=True)))[:16]


def _lookalikes_by_class(images: Sequence[ImageFile]) -> Iterator[list[list[ImageFile]]]:
    by_class = defaultdict(list)
    for image in images:
        by_class[image.class_name].append(image)
    for name, members in track(by_class.items(), "Splitting classes", "classes"):
        groups = lookalike_groups(members)
        if max(map(len, groups)) > max(10, (1 - SCORING_SHARE) * len(members)):
            # A fixed camera makes all parts look alike; they are different parts nonetheless.
            log.warning("Most images of '%s' look alike; only exact copies stay together.", name)
            groups = identical_groups(members)
        yield groups


def _held_parts(parts: list[list[ImageFile]], share: float, role: str) -> set[str]:
    """A lot may hold several classes. Each is taken if that brings them nearer to their share."""
    totals = Counter(image.class_name for part in parts for image in part)
    taken, held = Counter[str](), set[str]()

    def miss(name: str, count: int) -> float:
        return abs(count / totals[name] - share) + (count == 0)

    for part in sorted(parts, key=lambda part: content_key(role, _least_digest(part))):
        after = {n: taken[n] + c for n, c in Counter(image.class_name for image in part).items()}
        gain = sum(miss(name, taken[name]) - miss(name, after[name]) for name in after)
        if gain > 0 and all(after[name] < totals[name] for name in after):
            taken.update(image.class_name for image in part)
            held.update(image.digest for image in part)
    return held


def _least_digest(images: Sequence[ImageFile]) -> str:
    return min(image.digest for image in images)


def _held_count(groups: int, share: float, key: str) -> int:
    # Rounding at random keeps the share right over many classes of one or two images.
    count = math.floor(groups * share + int(key[:8], 16) / 16**8)
    return count if groups == 1 else min(max(count, groups > 2), groups - 1)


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
    if need.is_met(spare):  # an earlier run took them from the test side
        return _with_these(split, spare, is_borrowed=True)
    share = BORROWED_SHARE if need.must_be_unseen else SELECTING_SHARE
    score, taken = hold_out(score, share, "select")
    if not (score and need.is_met(taken)):
        raise InputError(
            f"{need.what} needs {need.such} for validation, which the model has not learned. There "
            "are too few. Add new ones to --data."
        )
    return _with_these(replace(split, score=score), taken + spare, is_borrowed=True)


def _of_training_side(
    labelled: list[ImageFile], history: History, need: Need | None, learns: bool
) -> list[ImageFile]:
    classes = {name for image in labelled if not image.legend for name in image.label_names}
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
    whence = "the test images" if is_borrowed else "the training images"
    description = f"{split.description} {len(validation)} of {whence} are kept for validation."
    split = replace(split, validation=validation, validation_is_borrowed=is_borrowed)
    return replace(split, fit=fit, labelled=labelled, description=description)


def _without(images: Sequence[ImageFile], others: Iterable[ImageFile]) -> list[ImageFile]:
    others = set(others)
    return [image for image in images if image not in others]


def classes_in_turn(images: list[ImageFile]) -> list[ImageFile]:
    """One of each class, then a second of each, so that a small draw still meets rare classes."""
    seen = Counter[str]()

    def turn(image: ImageFile) -> int:
        seen[image.class_name] += 1
        return seen[image.class_name]

    return sorted(images, key=turn)


def balanced_draw(images: Sequence[ImageFile], count: int) -> list[ImageFile]:
    return classes_in_turn(draw(images, None))[:count]
