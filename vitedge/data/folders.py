"""Finding images, and the classes that their folders name."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from vitedge.errors import InputError, first_line
from vitedge.progress import track
from vitedge.runtime.hashing import file_sha256
from vitedge.runtime.images import IMAGE_SUFFIXES, decode, find_images, is_hidden
from vitedge.runtime.preprocessing import Preprocessing

SCORING_FOLDERS = ("val", "valid", "validation", "test")
DIGEST_LENGTH = 16


@dataclass(frozen=True)
class ImageFile:
    """`digest` identifies the content, so a renamed copy is still the same image.

    `group` names the part or lot that it shows, if the user said how to tell.
    """

    path: Path
    digest: str
    class_name: str = ""
    group: str = ""


def require_folder(folder: Path, flag: str) -> None:
    if not folder.is_dir():
        problem = "is not a folder" if folder.exists() else "does not exist"
        raise InputError(f"{flag} {folder} {problem}. Give a folder of images.")


def subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and not is_hidden(path.name))


def train_and_val(data: Path) -> tuple[Path | None, Path | None]:
    """The training and scoring folders of a data set that is already split."""
    named = {path.name.lower(): path for path in subfolders(data)}
    if "train" not in named and not set(named) <= set(SCORING_FOLDERS):
        return None, None
    val = next((named[name] for name in SCORING_FOLDERS if name in named), None)
    if val is None and len(named) > 1:
        return None, None  # "train" is one class among others, such as "car" and "boat"
    return named.get("train"), val


def labelled_images(folder: Path) -> list[ImageFile]:
    """The images in a folder of class folders."""
    classes = {path: path.relative_to(folder).parts for path in _images_in(folder)}
    loose = [path for path, parts in classes.items() if len(parts) == 1]
    if loose:
        raise InputError(
            f"{loose[0]} is not in a class folder ({len(loose)} such images). Put each image in a "
            f"folder named after its class, such as {folder / 'CLASS' / loose[0].name}."
        )
    return [ImageFile(path, _digest(path), classes[path][0]) for path in track(classes, "Indexing")]


def unlabelled_images(folder: Path) -> list[ImageFile]:
    return [image_file(path) for path in track(_images_in(folder), "Indexing")]


def image_file(path: Path) -> ImageFile:
    return ImageFile(path, _digest(path))


def check_readable(images: Sequence[ImageFile], preprocessing: Preprocessing | None = None) -> None:
    """Meet a damaged file, or one too small for the region of interest, before minutes of work."""
    for image in track(images, "Checking images"):
        if preprocessing and preprocessing.least_width_height > (1, 1):
            preprocessing.region(decode(image.path), str(image.path))
        else:
            decode(image.path, at_least=1)


def _images_in(folder: Path) -> list[Path]:
    paths = find_images(folder)
    if not paths:
        raise InputError(f"{folder} holds no images. Use {', '.join(IMAGE_SUFFIXES)} files.")
    return paths


def _digest(path: Path) -> str:
    try:
        return file_sha256(path)[:DIGEST_LENGTH]
    except OSError as error:
        raise InputError(f"{path} cannot be read ({first_line(error)}). Remove it.") from error
