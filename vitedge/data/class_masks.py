"""Masks that give each pixel a class, and the table that says which value or colour is which.

What could be read in two ways is refused, above all whether 255 is the object or is ignored.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from vitedge.data.folders import DIGEST_LENGTH, ImageFile, Legend, Mask, image_file
from vitedge.runtime.inputs.images import DECODING_ERRORS
from vitedge.runtime.machine import prefetch
from vitedge.runtime.manifest import content_key
from vitedge.runtime.maps import NO_CLASS
from vitedge.support.files import read_text
from vitedge.support.messages import InputError, first_line, track

# The class that an image with such a mask is filed under.
MASKED = "masked"
TABLE_NAMES = "classes.txt", "classes.csv", "class_dict.csv", "labelmap.txt", "label_colors.txt"
MAX_TABLE_BYTES = 1_000_000
BINARY_NAMES = "background", "object"
# In a table that gives each class its value.
IGNORED_NAMES = "ignore", "ignored", "void"
# A colour is stored as one number, which this sets apart from a level of grey.
COLOUR = 1 << 24
_APART, _RGB = r"\s*[\s:=,;]\s*", r"\d{1,3}(?:[\s,;]+\d{1,3}){2}|#[0-9a-fA-F]{6}"
# The first that fits every line is the table's. In "type 2", the number is part of the name.
LINE_FORMS = (
    rf"(?P<name>.+?){_APART}\(?(?P<value>{_RGB})\)?:*",
    rf"(?P<value>{_RGB}){_APART}(?P<name>.+)",
    rf"(?P<value>\d+){_APART}(?P<name>.*[^\d\s].*)",
    r"(?P<name>.+?)\s*[\t:=,;]\s*(?P<value>\d+)",
)
# Without a table, so many indices may be unused.
SPARE_INDICES = 32
MIN_INSTANCES = 5
# Each class's name and, unless they go by their order, its value.
Table = Sequence[tuple[str, int | None]]
Areas = dict[int, int]


def read_class_table(path: Path) -> Table:
    lines = [line.strip() for line in read_text(path, MAX_TABLE_BYTES).strip().splitlines()]
    filled = [line for line in lines if line and not line.startswith("# ")]
    has_heading = path.suffix == ".csv" and bool(filled) and not re.search(r"\d", filled[0])
    table: Table = [(line, None) for line in lines]
    for form in LINE_FORMS:
        found = [re.fullmatch(form, line) for line in filled[has_heading:]]
        if found and all(found):
            table = [(x["name"].strip(' "'), _parsed(x["value"], path)) for x in found if x]
            break
    names, values = [name for name, _ in table], [x for _, x in table if x is not None]
    if not names or "" in names or len({*(values or names)}) < len(names):
        raise InputError(
            f"{path} is empty, has a gap or repeats itself. Give each class a line of its own."
        )
    return table


def _parsed(value: str, table: Path) -> int:
    if value.startswith("#"):
        return COLOUR | int(value[1:], 16)
    parts = [int(each) for each in re.findall(r"\d+", value)]
    if parts[1:] and max(parts) > 255:
        raise InputError(f"{table} has the colour {value}. Give levels of 0 to 255.")
    return COLOUR | int.from_bytes(bytes(parts)) if parts[1:] else parts[0]


def with_class_masks(
    pairs: Sequence[tuple[ImageFile, Path]], table: Table, origin: str = "classes.txt"
) -> list[ImageFile]:
    """All of a data set at once, as its sides share one legend. `origin` is the table's name."""
    by_colour = any(value and value >= COLOUR for _, value in table)

    def measure(pair: tuple[ImageFile, Path]) -> tuple[ImageFile, Areas]:
        stored = stored_values(pair[1], by_colour)
        require_size_of(pair[0], pair[1], stored.shape[::-1])
        values, counts = np.unique(stored, return_counts=True)
        return image_file(pair[1]), dict(zip(values.tolist(), counts.tolist(), strict=True))

    measured = list(track(prefetch(measure, pairs), "Reading masks", "masks", len(pairs)))
    legend = _legend({file.path: areas for file, areas in measured}, table, origin)
    key, found = content_key(legend.names, legend.classes), []
    for (image, _), (file, areas) in zip(pairs, measured, strict=True):
        by_class = np.zeros(NO_CLASS + 1, int)
        np.add.at(by_class, legend.classes_of(np.array([*areas])), [*areas.values()])
        digest, counts = content_key(file.digest, key), by_class[: len(legend.names)].tolist()
        mask = Mask(file.path, digest[:DIGEST_LENGTH], legend, tuple(counts))
        found.append(replace(image, class_name=MASKED, mask=mask))
    return found


def read_classes(mask: Mask) -> np.ndarray:
    """For each pixel, its place in the legend's names, or `NO_CLASS` if it is ignored."""
    assert mask.legend
    by_colour = mask.legend.classes[0][0] >= COLOUR
    return mask.legend.classes_of(stored_values(mask.path, by_colour))


def stored_values(path: Path, by_colour: bool) -> np.ndarray:
    """A palette's indices are the values, unless the classes go `by_colour`."""
    try:
        with Image.open(path) as file:
            is_lossy, picture = file.format in ("JPEG", "MPO"), ImageOps.exif_transpose(file)
    except (*DECODING_ERRORS, Image.DecompressionBombError) as error:
        raise InputError(f"The mask {path} cannot be read ({first_line(error)}).") from error
    if is_lossy:
        raise InputError(
            f"The mask {path} is a JPEG, which changes values along every edge. Save the masks "
            "again as PNG, from their source."
        )
    if len(picture.getbands()) == 1 and not by_colour:
        return np.asarray(picture).astype(np.int32)
    red, green, blue = np.asarray(picture.convert("RGB")).astype(np.int32).transpose(2, 0, 1)
    colours = COLOUR | red << 16 | green << 8 | blue
    return np.asarray(np.where((red == green) & (red == blue) & (not by_colour), red, colours))


def require_size_of(image: ImageFile, mask: Path, size: Sequence[int]) -> None:
    if (*size,) != (own := image.size):
        raise InputError(
            f"The mask {mask} is {size[0]} x {size[1]} px, and its image {image.path} is "
            f"{own[0]} x {own[1]}. Give them the same size."
        )


def _legend(masks: Mapping[Path, Areas], table: Table, origin: str) -> Legend:
    values = {value for areas in masks.values() for value in areas}
    names = [name for name, _ in table]
    if table and table[0][1] is not None:
        names = [name for name in dict.fromkeys(names) if name.lower() not in IGNORED_NAMES]
        classes = {x or 0: names.index(name) if name in names else NO_CLASS for name, x in table}
        classes = classes if min(classes) >= COLOUR else {NO_CLASS: NO_CLASS} | classes
    elif len(names) <= 2 and (mark := _object_of(values)):
        names, classes = [*BINARY_NAMES[: 2 - len(names)], *names], {0: 0, mark: 1}
    else:
        _refuse_doubts(masks, values, names)
        names = [BINARY_NAMES[0], *names] if len(names) == 1 else names
        count = len(names) or max(values - {NO_CLASS}, default=0) + 1
        names = names or [str(at) for at in range(min(count, NO_CLASS))]
        classes = {at: at for at in range(len(names))} | {NO_CLASS: NO_CLASS}
    if not 2 <= len(names) <= NO_CLASS:
        raise InputError(f"The masks have {len(names)} classes. Give 2 to {NO_CLASS}.")
    for value in sorted(values - classes.keys())[:1]:
        raise InputError(
            f"{_having(value, masks)}, which no class in {origin} has. If it is a class, add it "
            "there. If the mask was smoothed or resized, save it again with hard edges."
        )
    return Legend(tuple(names), tuple(sorted(classes.items())), bool(table))


def _object_of(values: set[int]) -> int | None:
    """If there is only that, on a background of 0."""
    marks = values - {0}
    is_mark = len(marks) == 1 and (max(marks) == 1 or max(marks) >= NO_CLASS)
    return max(marks) if is_mark else None


def _refuse_doubts(masks: Mapping[Path, Areas], values: set[int], names: Sequence[str]) -> None:
    """Of masks that are about to be read as indices, with 255 ignored."""
    indices = values - {NO_CLASS}
    if max(indices, default=0) >= COLOUR and (not names or min(indices - {0}) >= len(names)):
        raise InputError(
            f"{_having(max(indices), masks)}, and nothing says which class that is. Give "
            "classes.txt a line such as `road 128 64 128` for each colour."
        )
    if not names and (max(indices, default=0) > NO_CLASS or _count_objects(masks)):
        raise InputError(
            f"{_having(max(indices), masks)}, so the masks seem to number objects. vitedge does "
            "not take instance masks. Give each pixel its class, and name those in classes.txt."
        )
    is_smoothed = not names and NO_CLASS in values and len(indices) > NO_CLASS - SPARE_INDICES
    if is_smoothed or (not names and max(indices, default=0) >= len(indices) + SPARE_INDICES):
        raise InputError(
            f"{_having(max(indices), masks)}, which is no index of a class. If the mask was "
            "smoothed, save it again with hard edges. Otherwise give classes.txt a line such as "
            "`road: 128` for each value."
        )
    beside = any(NO_CLASS in areas and areas.keys() - {0, NO_CLASS} for areas in masks.values())
    if NO_CLASS in values and not beside and (len(names) <= 2 or indices <= {0}):
        raise InputError(
            f"{_having(NO_CLASS, masks)}, which could be an object, or pixels to ignore. Say which "
            "in classes.txt, with a line for each value: `background: 0`, and then such as "
            "`scratch: 255` or `ignore: 255`."
        )


def _count_objects(masks: Mapping[Path, Areas]) -> bool:
    """Each has the values from 0 up with no gap, and they end at many different ones."""
    own = [sorted(areas.keys() - {0, NO_CLASS}) for areas in masks.values()]
    have_no_gaps = all(each == [*range(1, len(each) + 1)] for each in own)
    return have_no_gaps and len({len(each) for each in own}) >= MIN_INSTANCES


def _having(value: int, masks: Mapping[Path, Areas]) -> str:
    file = next(path for path, areas in masks.items() if value in areas)
    colour = ", ".join(map(str, (value % COLOUR).to_bytes(3)))
    return f"The mask {file} has the {f'colour {colour}' if value >= COLOUR else f'value {value}'}"
