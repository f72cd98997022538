"""Finding images and the classes that their folders name. Frames stand for their clips."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import compress, islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from vitedge.data.named_files import composed
from vitedge.runtime.cache import keep_in_use, marked
from vitedge.runtime.errors import require_utf8
from vitedge.runtime.inputs.files import (
    INPUT_SUFFIXES,
    find_inputs,
    holds_own_images,
    is_clip,
    is_hidden,
    is_run,
    is_run_picture,
)
from vitedge.runtime.inputs.images import (
    DECODING_ERRORS,
    as_stored,
    bits_needed,
    count_frames,
    decode,
    frames,
    has_16_bits,
)
from vitedge.runtime.inputs.preprocessing import Preprocessing
from vitedge.runtime.machine import prefetch
from vitedge.runtime.manifest import content_key, file_sha256
from vitedge.support.cache import Cache
from vitedge.support.files import discard, staged
from vitedge.support.messages import InputError, first_line, log, track

DIGEST_LENGTH = 16
NO_LABELS = "(none)"
DEEP_SUFFIXES = ".png", ".tif", ".tiff", ".pgm", ".ppm", ".pnm"
# More than any shipped calibration draws.
FRAMES_IN_ALL = 256


@dataclass(frozen=True)
class Legend:
    """For each value that masks store, in rising order, `classes` has its place among the `names`.

    Unless it `is_named`, the names are made up, and the classes go by their numbers.
    """

    names: tuple[str, ...]
    classes: tuple[tuple[int, int], ...] = field(hash=False)
    is_named: bool

    def classes_of(self, stored: np.ndarray) -> np.ndarray:
        values, places = np.array(self.classes).T
        return np.asarray(places.astype(np.uint8)[np.searchsorted(values, stored)])


@dataclass(frozen=True)
class Mask:
    """It shows where defects are or, with a `legend`, each pixel's class. Those have `areas`."""

    path: Path
    digest: str
    legend: Legend | None = field(default=None, hash=False)
    areas: tuple[int, ...] = field(default=(), hash=False)


@dataclass(frozen=True)
class ImageFile:
    """`digest` identifies the content, so a renamed copy is still the same image.

    `group` names the part or lot that it shows, if the user said how to tell. `clip` is the digest
    of the clip that it is a frame of. Until `clips_as_frames`, it may also be a whole clip. An
    image that may have any number of `labels` has all of them in its `class_name`. One that is
    to score for want of a labelled test side has the table or folder of its `training_side`.

    A synthetic defect was `painted_on` the image of that digest.
    """

    path: Path
    digest: str
    class_name: str = ""
    group: str = ""
    clip: str = ""
    labels: tuple[str, ...] | None = None
    training_side: Path | None = None
    mask: Mask | None = None
    painted_on: str = ""

    @property
    def legend(self) -> Legend | None:
        return self.mask.legend if self.mask else None

    @property
    def size(self) -> tuple[int, int]:
        """Its width and height. It is decoded."""
        return first_picture(self).size

    @property
    def label_names(self) -> tuple[str, ...]:
        if self.mask and self.legend:
            return tuple(compress(self.legend.names, self.mask.areas))
        return (self.class_name,) if self.labels is None else self.labels

    def key(self) -> tuple[str, ...]:
        """All that a model could learn of it."""
        return self.digest, self.class_name, self.group, self.mask.digest if self.mask else ""

    def labelled(self, label: "Label") -> "ImageFile":
        if isinstance(label, str):
            return replace(self, class_name=label)
        return replace(self, class_name=" + ".join(sorted(label)) or NO_LABELS, labels=label)


# One class, or any number of labels.
Label = str | tuple[str, ...]


def require_folder(folder: Path, flag: str) -> None:
    if not folder.is_dir():
        problem = "is not a folder" if folder.exists() else "does not exist"
        raise InputError(f"{flag} {folder} {problem}. Give a folder of images.")


def subfolders(folder: Path) -> list[Path]:
    """Those of the user's, and none that only holds what vitedge wrote."""
    shown = (path for path in folder.iterdir() if path.is_dir() and not is_hidden(path.name))
    return sorted(path for path in shown if not _holds_only_outputs(path))


def _holds_only_outputs(folder: Path) -> bool:
    has_outputs = False
    for parent, inner, files in os.walk(folder):
        place = Path(parent)
        if holds_own_images(place):
            has_outputs, inner[:] = True, []
            continue
        inputs = (place / name for name in files if name.lower().endswith(INPUT_SUFFIXES))
        if not all(map(is_run_picture, inputs)) or any((place / d).is_symlink() for d in inner):
            return False
        inner[:] = [name for name in inner if not is_hidden(name)]
        is_part_of_run = bool(files) and is_run(folder.parent)
        has_outputs = has_outputs or is_part_of_run or is_run(place) or "inspection.json" in files
    return has_outputs


def labelled_images(folder: Path, other_sides: Sequence[Path] = ()) -> list[ImageFile]:
    """The images in a folder of class folders."""
    classes = {path: path.relative_to(folder).parts for path in find_inputs(folder, other_sides)}
    loose = [path for path, parts in classes.items() if len(parts) == 1]
    if len(loose) == len(classes):
        raise InputError(
            f"{loose[0]} is not in a class folder, and no table labels it. If {folder} is one "
            "class, give the folder above it as --data. If not, put each image in a folder named "
            "after its class, or add a table of file names and labels."
        )
    if loose:
        raise InputError(
            f"{loose[0]} is not in a class folder ({len(loose)} such images). Put each image in a "
            f"folder named after its class, such as {folder / 'CLASS' / loose[0].name}, or add a "
            "CSV of file names and labels."
        )
    for name in {parts[0] for parts in classes.values()}:
        require_utf8(name, folder / name)
    return indexed({path: composed(parts[0]) for path, parts in classes.items()})


def images_of_classes(classes: Mapping[str, Path]) -> list[ImageFile]:
    for name, folder in classes.items():
        require_utf8(name, folder)
    return indexed({x: composed(name) for name in classes for x in find_inputs(classes[name])})


def unlabelled_images(folder: Path) -> list[ImageFile]:
    return indexed(dict.fromkeys(find_inputs(folder), ""))


def indexed(labels: Mapping[Path, Label]) -> list[ImageFile]:
    return [image_file(path).labelled(labels[path]) for path in track(labels, "Indexing", "files")]


def image_file(path: Path) -> ImageFile:
    return ImageFile(path, _digest(path))


def first_picture(image: ImageFile, at_least: int | None = None) -> Image.Image:
    """The image, or the first frame of a clip."""
    return next(frames(image.path)).image() if is_clip(image.path) else decode(image.path, at_least)


def check_readable(images: Sequence[ImageFile], preprocessing: Preprocessing | None = None) -> None:
    """Meet a damaged file, or one too small for the region of interest, before minutes of work."""
    needs_size = preprocessing and (preprocessing.tile or preprocessing.least_width_height > (1, 1))

    def check(image: ImageFile) -> None:
        read = preprocessing.decode if preprocessing else decode
        at_least = None if needs_size else 1
        picture = first_picture(image) if is_clip(image.path) else read(image.path, at_least)
        if preprocessing:
            preprocessing.region(picture, str(image.path))

    for _ in track(prefetch(check, images), "Checking images", "images", len(images)):
        pass


def with_bit_depth(preprocessing: Preprocessing, images: Sequence[ImageFile]) -> Preprocessing:
    """Unless it has one: the least depth that holds all of the 16-bit files among these."""
    deep = [image.path for image in images if image.path.suffix.lower() in DEEP_SUFFIXES]
    if preprocessing.bits or not (bits := max(filter(None, prefetch(_bits, deep)), default=None)):
        return preprocessing
    if bits < 16:
        log.info("The 16-bit files fill only %d bits, and are read so. --bits changes that.", bits)
    return replace(preprocessing, bits=bits)


def _bits(path: Path) -> int | None:
    """An 8-bit file is not decoded. `check_readable` names one that cannot be."""
    with suppress(*DECODING_ERRORS, Image.DecompressionBombError), Image.open(path) as header:
        return bits_needed(as_stored(path)) if has_16_bits(header) else None
    return None


def _digest(path: Path) -> str:
    try:
        return file_sha256(path)[:DIGEST_LENGTH]
    except OSError as error:
        raise InputError(f"{path} cannot be read ({first_line(error)}). Remove it.") from error


def batches(
    images: Sequence[Any],
    preprocessing: Preprocessing,
    batch_size: int,
    description: str,
    load: Callable[[Any], np.ndarray] | None = None,
) -> Iterator[np.ndarray]:
    """Batches in order, the last one short. The next decodes while the caller works on this one."""
    loaded = prefetch(
        load or (lambda image: preprocessing.load(image.path)), images, spare=batch_size
    )
    for _ in track(
        range(0, len(images), batch_size), description, "images", len(images), batch_size
    ):
        yield np.stack(list(islice(loaded, batch_size)))


def clips_as_frames(inputs: Sequence[ImageFile], each: int | None = None) -> list[ImageFile]:
    """Images as they are, and `each` clip as that many evenly spaced frames, which form a group."""
    if not inputs or not is_clip(inputs[0].path):
        return list(inputs)
    count = each or -(-FRAMES_IN_ALL // len(inputs))
    return [
        replace(
            frame,
            class_name=clip.class_name,
            group=clip.group or clip.digest,
            clip=clip.digest,
            labels=clip.labels,
            training_side=clip.training_side,
        )
        for clip in track(inputs, "Taking frames", "clips")
        for frame in _frame_files(clip, count)
    ]


def _frame_files(clip: ImageFile, count: int) -> list[ImageFile]:
    """They are cached, in a folder with the clip's name for a report to show."""
    keep_in_use("frames")
    cache = Cache("frames", clip.digest, clip.path.name, count)
    folder = marked(cache.folder) / clip.path.name

    def listed() -> tuple[list[ImageFile], bytes]:
        paths = sorted(folder.glob("[0-9]*.png"), key=lambda path: int(path.stem))
        files = [image_file(path) for path in paths]
        return files, content_key([file.digest for file in files]).encode()

    files, digest = listed()
    if cache.get("digest") != digest:
        discard(folder)
        with staged(folder) as staging:
            staging.mkdir()
            _write_frames(clip.path, count, staging)
        files, digest = listed()
        cache.put("digest", digest)
    return files


def _write_frames(clip: Path, count: int, folder: Path) -> None:
    length = count_frames(clip)
    wanted = {(2 * part + 1) * length // (2 * count) for part in range(count)}
    for frame in frames(clip):
        if frame.number in wanted:
            wanted.remove(frame.number)
            frame.image().save(folder / f"{frame.number}.png", compress_level=1)
            if not wanted:
                return
    frame.image().save(folder / f"{frame.number}.png", compress_level=1)
