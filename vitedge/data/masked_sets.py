"""Where a data set for segmentation keeps its masks: in a folder beside the images, or as COCO."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image
from pydantic import BaseModel, ValidationError

from vitedge.data.class_masks import (
    BINARY_NAMES,
    TABLE_NAMES,
    Table,
    read_class_table,
    with_class_masks,
)
from vitedge.data.folders import ImageFile, indexed, subfolders
from vitedge.data.named_files import composed
from vitedge.data.table_files import (
    HOLDERS,
    MAX_TABLE_BYTES,
    TEST,
    TRAIN,
    VAL,
    side_of,
    sides_among,
)
from vitedge.runtime.cache import keep_in_use
from vitedge.runtime.inputs.files import holds_inputs, inputs_below
from vitedge.runtime.maps import NO_CLASS
from vitedge.support.cache import stored_image
from vitedge.support.files import read_text
from vitedge.support.messages import InputError, first_line, log, silenced, track

MASK_FOLDERS = "masks", "mask", "labels", "label", "annotations", "gt", "segmentations"
MASK_ENDINGS = "", "_mask", "-mask", "_label", "_gt", "_seg", "_l"
# A COCO file names one of these near its start or its end.
COCO_MARKS, MARKED_BYTES = (b'"category_id"', b'"categories"'), 1 << 16
NOT_BOXES = "vitedge does not take boxes. Give each object a mask, or a polygon in COCO's format."


@dataclass(frozen=True)
class Side:
    """`masks` is a folder, or a COCO file."""

    images: Path
    masks: Path


@dataclass(frozen=True)
class MaskedSet:
    """The last of the `sides` scores, or is yet to be split."""

    folder: Path
    sides: tuple[Side, ...]

    @classmethod
    def find(cls, folder: Path) -> Self | None:
        whole = _beside_images(folder)
        if whole and (inner := _used(whole.images)):
            masks = sides_among(subfolders(whole.masks))
            sides = [Side(path, masks[name]) if name in masks else None for name, path in inner]
        else:
            holder = next((x for x in subfolders(folder) if x.name.lower() in HOLDERS), folder)
            parts = _used(folder) or _used(holder) or [("", folder)]
            sides = [_beside_images(path) or _of_coco(folder, path, name) for name, path in parts]
        if not (sides[0] and _are_paired(sides[0])):
            return None
        if None in sides:
            log.warning("Only %s has masks, so it is split.", sides[0].images)
        return cls(folder, tuple(filter(None, sides)))

    def read(self, side: Side) -> list[ImageFile]:
        return [image for image in self._images if image.path.is_relative_to(side.images)]

    @cached_property
    def _images(self) -> list[ImageFile]:
        if self.sides[0].masks.is_file():
            masks, table = _drawn(self.sides)
            origin = self.sides[0].masks
        else:
            masks = {x: mask for side in self.sides for x, mask in _paired(side).items()}
            places = (
                self.folder,
                *(x for side in self.sides for x in (side.masks.parent, side.masks)),
            )
            files = (place / name for place in places for name in TABLE_NAMES)
            origin = next(filter(Path.is_file, files), self.folder / TABLE_NAMES[0])
            table = read_class_table(origin) if origin.is_file() else []
        pairs = [(image, masks[image.path]) for image in indexed(dict.fromkeys(masks, ""))]
        return with_class_masks(pairs, table, str(origin))


def refuse_boxes(folder: Path) -> None:
    """Such as YOLO's, which has a text file for each image."""
    for place in (folder, *subfolders(folder)):
        if (place / "images").is_dir() and (found := next(place.glob("labels/**/*.txt"), None)):
            raise InputError(f"{found} lists objects as text. {NOT_BOXES}")


def _used(folder: Path) -> list[tuple[str, Path]]:
    sides = sides_among([*filter(holds_inputs, subfolders(folder))])
    return [(x, sides[x]) for x in (TRAIN, VAL if VAL in sides else TEST) if x in sides]


def _beside_images(folder: Path) -> Side | None:
    inner = {each.name.lower(): each for each in subfolders(folder) if holds_inputs(each)}
    images, masks = ([inner[x] for x in names if x in inner] for names in (HOLDERS, MASK_FOLDERS))
    return Side(images[0], masks[0]) if images and masks else None


def _of_coco(data: Path, folder: Path, side: str) -> Side | None:
    shared = sorted([*data.glob("*.json"), *data.glob("annotations/*.json")])
    own = [*sorted(folder.glob("*.json")), *(x for x in shared if (side_of(x.stem) or "") == side)]
    # Those of captions and key points lie beside that of the outlines.
    own.sort(key=lambda file: "instances" not in file.name)
    return next((Side(folder, file) for file in own if _is_coco(file)), None)


def _is_coco(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(MARKED_BYTES)
        file.seek(max(path.stat().st_size - MARKED_BYTES, 0))
        ends = start + file.read()
    has_places = b'"segmentation"' in ends or b'"bbox"' in ends
    return has_places and any(mark in ends for mark in COCO_MARKS)


def _are_paired(side: Side) -> bool:
    """Or else `masks` may be a class like any other."""
    if side.masks.is_file():
        return True
    with silenced():
        stems = {_stem(path, side.images) for path in inputs_below(side.images)}
        masks = (_stem(path, side.masks) for path in inputs_below(side.masks))
        return any(mask.removesuffix(ending) in stems for mask in masks for ending in MASK_ENDINGS)


def _stem(path: Path, folder: Path) -> str:
    return composed(str(path.relative_to(folder).with_suffix(""))).lower()


def _paired(side: Side) -> dict[Path, Path]:
    """The mask of each image."""
    images, found = defaultdict(list), dict[Path, Path]()
    for path in inputs_below(side.images):
        images[_stem(path, side.images)].append(path)
    for mask in inputs_below(side.masks):
        stems = (_stem(mask, side.masks).removesuffix(ending) for ending in MASK_ENDINGS)
        if not (own := next(filter(None, map(images.get, stems)), None)):
            raise InputError(
                f"The mask {mask} has no image. Name it after one in {side.images}, or remove it."
            )
        if own[1:] or own[0] in found:
            twins = own if own[1:] else [found[own[0]], mask]
            raise InputError(
                f"{twins[0]} and {twins[1]} go by one name, and an image has only one mask. "
                "Remove or rename one of them."
            )
        found[own[0]] = mask
    _refuse_bare(images.values(), found, "has no mask", "give it a mask of zeros")
    return found


def _refuse_bare(
    images: Iterable[list[Path]], masks: Container[Path], fault: str, remedy: str
) -> None:
    """Those are often the good parts. Left out, they would hide every false alarm."""
    if bare := [path for alike in images for path in alike if path not in masks]:
        raise InputError(
            f"{bare[0]} {fault} ({len(bare)} such). If it shows only background, {remedy}. If it "
            "is yet to be labelled, move it to another folder, and give that as --calibration."
        )


class _Rle(BaseModel):
    size: tuple[int, int]
    counts: str | list[int]


class _Outline(BaseModel):
    image_id: int | str
    category_id: int
    segmentation: _Rle | list[list[float]] | None = None
    iscrowd: bool = False


class _Listed(BaseModel):
    id: int | str
    file_name: str
    width: int
    height: int


class _Category(BaseModel):
    id: int
    name: str


class _Coco(BaseModel):
    images: list[_Listed]
    annotations: list[_Outline]
    categories: list[_Category]

    def outlines_by_image(self) -> Iterator[tuple[_Listed, list[tuple[str, _Outline]]]]:
        """Each with the name of its class."""
        names, found = {each.id: each.name for each in self.categories}, defaultdict(list)
        for each in self.annotations:
            found[each.image_id].append((names[each.category_id], each))
        return ((image, found[image.id]) for image in self.images)


def _read_coco(path: Path) -> _Coco:
    try:
        coco = _Coco.model_validate_json(read_text(path, MAX_TABLE_BYTES))
    except ValidationError as error:
        place, why = (error.errors()[0][key] for key in ("loc", "msg"))
        raise InputError(f"{path} is not in COCO's format, at {place}: {why}.") from error
    known = {each.id for each in coco.categories}
    for each in coco.annotations:
        if not each.segmentation:
            raise InputError(f"In {path}, image {each.image_id} has only a box. {NOT_BOXES}")
        if each.category_id not in known:
            raise InputError(f"{path} uses the category {each.category_id}, and does not name it.")
    return coco


def _drawn(sides: tuple[Side, ...]) -> tuple[dict[Path, Path], Table]:
    """Each image's mask, as a file in the cache. Whatever has no outline is the background."""
    keep_in_use("datasets")
    cocos, found = [_read_coco(side.masks) for side in sides], {}
    outlines = [each for x in cocos for _, own in x.outlines_by_image() for each in own]
    ordered = (name for name, _ in sorted(outlines, key=lambda each: each[1].category_id))
    names = list(dict.fromkeys([BINARY_NAMES[0], *ordered]))
    # A crowd is ignored. But some tools mark every outline in RLE as one.
    has_others = {name for name, outline in outlines if not outline.iscrowd}
    for side, coco in zip(sides, cocos, strict=True):
        files = defaultdict(list)
        for path in inputs_below(side.images):
            files[path.name].append(path)
        for image, own in track(list(coco.outlines_by_image()), "Drawing masks", "images"):
            ending = Path(image.file_name.replace("\\", "/"))
            alike = files[ending.name]
            alike = alike if len(alike) == 1 else [x for x in alike if x.match(str(ending))]
            if len(alike) != 1:
                raise InputError(f"{side.masks} lists {ending}, which is no one image there.")
            layers = [
                (NO_CLASS if x.iscrowd and name in has_others else names.index(name), x)
                for name, x in own
            ]
            found[alike[0]] = _mask_file(image, layers, alike[0], side.masks)
        _refuse_bare(files.values(), found, f"is not in {side.masks}", "list it with no outline")
    return found, [(name, at) for at, name in enumerate(names)]


def _mask_file(image: _Listed, layers: list[tuple[int, _Outline]], path: Path, coco: Path) -> Path:
    """Where outlines overlap, the smaller lies on top."""
    if (size := (image.width, image.height)) != ImageFile(path, "").size:
        raise InputError(f"{coco} says that {path} is {size[0]} x {size[1]} px, and it is not.")
    mask = np.zeros(size[::-1], np.uint8)
    try:
        covers = [(value, _cover(outline, *mask.shape)) for value, outline in layers]
        for value, cover in sorted(covers, key=lambda each: -each[1].sum()):
            mask[cover] = min(value, NO_CLASS)
    except (IndexError, TypeError, ValueError) as error:
        raise InputError(
            f"{coco} has a faulty outline for {path} ({first_line(error)})."
        ) from error
    return stored_image(Image.fromarray(mask))


def _cover(outline: _Outline, height: int, width: int) -> np.ndarray:
    from pycocotools import mask as coco

    if isinstance(given := outline.segmentation, list):
        # With under three corners, it would be taken for a box.
        polygons = [each for each in given if len(each) >= 6]
        runs = coco.frPyObjects(polygons, height, width) if polygons else []
    else:
        assert given
        if given.size != (height, width):
            raise ValueError("it has another size than the image")
        stored: Any = given.model_dump(mode="json")
        runs = (
            [stored] if isinstance(given.counts, str) else coco.frPyObjects([stored], *given.size)
        )
    return np.asarray(coco.decode(runs).any(2) if runs else np.zeros((height, width), bool))
