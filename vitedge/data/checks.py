"""Images that hold less than they seem to: uneven or misnamed classes, blank frames and repeats."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from vitedge.data.copies import thumbnails_of
from vitedge.data.folders import ImageFile, subfolders
from vitedge.data.labels import wrapper_remedy
from vitedge.data.named_files import composed
from vitedge.data.roles import Split, draw
from vitedge.support.messages import InputError, log, suggestion

SAMPLE = 256


def class_names(split: Split) -> list[str]:
    """Sorted, or as masks number them."""
    check_classes(split.labelled, split.score, split.found_in)
    legend = split.labelled[0].legend
    return [*legend.names] if legend else sorted(_labels_of(split.labelled))


def check_classes(
    train: list[ImageFile], test: list[ImageFile], found_in: Mapping[Path, list[ImageFile]]
) -> None:
    """Refuse those that cannot be learned or scored. `found_in` is as a `Split` has it."""
    for folder, images in found_in.items():
        filled = {image.class_name for image in images}
        if empty := [path for path in subfolders(folder) if composed(path.name) not in filled]:
            raise InputError(
                f"The class '{empty[0].name}' is empty: {empty[0]} holds no images. Add some, or "
                "remove the folder."
            )
    names = sorted(_labels_of(train))
    if len(names) < 2:
        raise InputError(_describe_single_class([*train, *test], bool(found_in)))
    # Single letters may well be the characters that a model is to read.
    spellings = {name.casefold() if name[1:] else name: name for name in names}
    if twins := sorted(set(names).difference(spellings.values())):
        raise InputError(
            f"'{twins[0]}' and '{spellings[twins[0].casefold()]}' would be trained as two classes. "
            "If they are one, spell them alike, and otherwise rename one."
        )
    if unseen := sorted(_labels_of(test).difference(names)):
        raise InputError(
            f"The class '{unseen[0]}' has test images but no training images."
            f"{suggestion(unseen[0], names)} Add training images under the same name, or remove "
            "the class."
        )


def _describe_single_class(images: list[ImageFile], has_class_folders: bool) -> str:
    name = images[0].class_name
    fault = f"There is only one class to train on, '{name}'."
    if others := sorted({image.class_name for image in images} - {name}):
        remedy = (
            f"Move some images of '{others[0]}' and of each other class to the training side, or "
            "add more of them."
        )
    elif has_class_folders:
        remedy = wrapper_remedy(images) or "Give a folder of images for each of two or more."
    else:
        remedy = "Add rows of other classes, or name the right column with --label-column."
    return f"{fault} {remedy} If those are good parts, give --output anomaly to find defects."


def warn_of_classes(split: Split) -> None:
    """What training survives, but its figures should be read with."""
    trained = _labels_of(split.labelled)
    if unscored := sorted(trained - _labels_of(split.score)):
        more = f" (as have {len(unscored) - 1} more)" if len(unscored) > 1 else ""
        log.warning(
            f"The class '{unscored[0]}' has training images but no test images{more}, so its "
            "recall is unknown."
        )
    copies = defaultdict[str, dict[str, ImageFile]](dict)
    for image in split.labelled:
        copies[image.digest][image.class_name] = image
    if torn := [list(by_class.values()) for by_class in copies.values() if len(by_class) > 1]:
        log.warning(
            f"{torn[0][0].path} and {torn[0][1].path} are the same image in two classes "
            f"({len(torn)} such). Remove the wrong one."
        )


def _labels_of(images: list[ImageFile]) -> set[str]:
    return {name for image in images for name in image.label_names}


def check_calibration(images: Sequence[ImageFile], real: Sequence[ImageFile]) -> None:
    """Some parts are plain, so they may be as blank as the `real` images are."""
    if images and (fault := _lack_of_variety(images)) and not (real and _lack_of_variety(real)):
        raise InputError(
            f"Of the images that calibrate, {fault}. What is fitted to them would not suit real "
            "ones. Give varied images, like those that the model will see."
        )


def _lack_of_variety(images: Sequence[ImageFile]) -> str | None:
    sample = draw(images, SAMPLE)
    thumbnails = thumbnails_of(sample)
    blank = [at for at, each in enumerate(thumbnails) if each.is_blank]
    different = len({each.levels for each in thumbnails if not each.is_blank})
    if different >= max(len(sample) / 2, 2):
        return None
    if 2 * len(blank) >= len(sample) - different:
        return f"{len(blank)} of {len(sample)} are blank, such as {sample[blank[0]].path}"
    return f"only {different} of {len(sample)} differ from each other"
