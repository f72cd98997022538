"""Which part or lot a photo shows, read from its path."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from vitedge.data.folders import ImageFile
from vitedge.data.named_files import composed
from vitedge.support.errors import InputError

BY_FOLDER, NONE = "folder", "none"


@dataclass(frozen=True)
class Grouping:
    """`pattern` is `folder`, or one to find in the path below the class folder.

    One that `is_remembered` came with a bundle, and newer images need not be named by it.
    """

    pattern: str | None = None
    is_remembered: bool = False

    @classmethod
    def of(cls, given: str | None, remembered: str | None) -> Self:
        if given is None:
            return cls(remembered, True)
        return cls(None if given == NONE else given)


def with_groups(images: Sequence[ImageFile], root: Path, grouping: Grouping) -> list[ImageFile]:
    if (group_by := grouping.pattern) is None:
        return list(images)
    try:
        pattern = re.compile("^([^/]+)/" if group_by == BY_FOLDER else group_by)
    except re.error as error:
        raise InputError(
            f"--group-by '{group_by}' is no regular expression ({error}). Give `folder`, or a "
            "pattern such as 'lot[0-9]+'."
        ) from error
    if not all(image.path.is_relative_to(root) for image in images):  # a table kept apart
        images = [replace(image, path=image.path.absolute()) for image in images]
        root = Path(os.path.commonpath([image.path.parent for image in images]))
    grouped = []
    for image in images:
        parts = image.path.relative_to(root).parts
        below = "/".join(parts[composed(parts[0]) == image.class_name :])
        found = pattern.search(below)
        group = found and found[min(1, pattern.groups)]
        if not group and image.class_name and not grouping.is_remembered:
            raise InputError(
                f"--group-by '{group_by}' finds no part or lot in {image.path}. Give a pattern "
                "that every file's name has, or `folder` if each has a subfolder in its class."
            )
        grouped.append(replace(image, group=group or ""))
    return grouped
