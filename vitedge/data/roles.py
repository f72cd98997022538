"""Giving each image one role, so that an image that scores never chooses anything."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from vitedge.data import folders
from vitedge.data.duplicates import identical_groups, lookalike_groups
from vitedge.data.folders import ImageFile
from vitedge.errors import InputError
from vitedge.files import content_key
from vitedge.progress import log, track

SCORING_SHARE = 0.3


@dataclass(frozen=True)
class Split:
    """`description` says, for the user, how the roles were given."""

    fit: list[ImageFile]
    score: list[ImageFile]
    description: str

    @property
    def roles(self) -> tuple[list[ImageFile], list[ImageFile]]:
        return self.fit, self.score


def split_images(data: Path, calibration: Path | None = None) -> Split:
    folders.require_folder(data, "--data")
    if calibration:
        folders.require_folder(calibration, "--calibration")
    train, val = folders.train_and_val(data)
    scoring = val or train or data
    score = folders.labelled_images(scoring)
    if calibration:
        return _keep_apart(folders.unlabelled_images(calibration), calibration, score, scoring)
    if train and val:
        return _keep_apart(folders.labelled_images(train), train, score, scoring)
    fit, held = hold_out(score, SCORING_SHARE, "score")
    if not fit or not held:
        raise InputError(
            f"{scoring} holds too few different images ({len(score)}) to keep some for scoring. "
            "Add images, or give separate ones with --calibration or as train/ and val/."
        )
    description = (
        f"{scoring} was split by content within each class: {len(fit)} images may fit the model "
        f"and {len(held)} may score it."
    )
    return Split(fit, held, description)


def scoring_images(data: Path) -> list[ImageFile]:
    """What a command that fits nothing scores: `val/`, or else the whole folder."""
    folders.require_folder(data, "--data")
    train, val = folders.train_and_val(data)
    return folders.labelled_images(val or train or data)


def hold_out(
    images: Sequence[ImageFile], share: float, role: str
) -> tuple[list[ImageFile], list[ImageFile]]:
    """The rest, and about `share` of each class. Copies of a picture stay on one side."""
    by_class = defaultdict(list)
    for image in images:
        by_class[image.class_name].append(image)
    held: set[str] = set()
    for name, members in track(by_class.items(), "Splitting classes"):
        groups = lookalike_groups(members)
        if max(map(len, groups)) > max(10, (1 - share) * len(members)):
            # A fixed camera makes all parts look alike; they are different parts nonetheless.
            log.warning("Most images of '%s' look alike; only exact copies stay together.", name)
            groups = identical_groups(members)
        groups.sort(key=lambda group: content_key(role, _least_digest(group)))
        count = _held_count(len(groups), share, content_key(role, _least_digest(members), "round"))
        held.update(image.digest for group in groups[:count] for image in group)
    return (
        [image for image in images if image.digest not in held],
        [image for image in images if image.digest in held],
    )


def draw(images: Sequence[ImageFile], count: int | None, seed: int = 0) -> list[ImageFile]:
    """A random sample that depends on the images' content, not on their names or order."""
    return sorted(images, key=lambda image: content_key(seed, image.digest))[:count]


def overlap_warning(score: Sequence[ImageFile], fitted_on: Collection[str]) -> str | None:
    fitted = set(fitted_on)
    count = sum(image.digest in fitted for image in score)
    if not count:
        return None
    return (
        f"{count} of the {len(score)} scoring images were used to fit this model, so its accuracy "
        "here is too high. Score it on other images."
    )


def _least_digest(images: Sequence[ImageFile]) -> str:
    return min(image.digest for image in images)


def _held_count(groups: int, share: float, key: str) -> int:
    # Rounding at random keeps the share right over many classes of one or two images.
    count = math.floor(groups * share + int(key[:8], 16) / 16**8)
    return count if groups == 1 else min(max(count, groups > 2), groups - 1)


def _keep_apart(
    fit: list[ImageFile], fit_folder: Path, score: list[ImageFile], score_folder: Path
) -> Split:
    scoring = {image.digest for image in score}
    apart = [image for image in fit if image.digest not in scoring]
    if not apart:
        raise InputError(
            f"Every image in {fit_folder} is also scored, in {score_folder}. Give different "
            "images, or a single --data folder, which vitedge then splits."
        )
    description = f"Images in {fit_folder} fit the model; those in {score_folder} score it."
    if len(apart) < len(fit):
        description += f" {len(fit) - len(apart)} that are in both are kept for scoring only."
    return Split(apart, score, description)
