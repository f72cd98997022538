"""Which part or lot a photo shows, read from its path."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from vitedge.data.folders import ImageFile
from vitedge.support.errors import InputError

BY_FOLDER = "folder"


def with_groups(images: Sequence[ImageFile], root: Path, group_by: str | None) -> list[ImageFile]:
    """`group_by` is `folder`, or a pattern to find in the path below the class folder."""
    if group_by is None:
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
        below = "/".join(parts[parts[0] == image.class_name :])
        found = pattern.search(below)
        group = found and found[min(1, pattern.groups)]
        if not group and image.class_name:
            raise InputError(
                f"--group-by '{group_by}' finds no part or lot in {image.path}. Give a pattern "
                "that every file's name has, or `folder` if each has a subfolder in its class."
            )
        grouped.append(replace(image, group=group or ""))
    return grouped
