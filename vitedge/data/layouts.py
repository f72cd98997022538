"""The ways that people keep a data set, each read as a part that may train and one that scores."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from vitedge.data import folders
from vitedge.data.folders import ImageFile, subfolders
from vitedge.data.tables import TABLE_SUFFIXES, Row, read_table
from vitedge.runtime.inputs.files import INPUT_SUFFIXES, find_inputs, is_hidden
from vitedge.support.errors import InputError
from vitedge.support.progress import log

TRAINING_NAMES = ("train", "training")
SCORING_NAMES = ("val", "valid", "validation", "test", "testing")
# A lone folder of such a name is not a class.
HOLDERS = ("images", "image", "imgs", "img", "photos", "clips", "videos", "data", "dataset")


@dataclass(frozen=True)
class Part:
    """`name` is for messages. `read` gives its labelled images, which lie below `folder`."""

    name: str
    folder: Path
    read: Callable[[], list[ImageFile]]
    has_class_folders: bool = False


def parts_of(data: Path) -> tuple[Part | None, Part]:
    """The training part, if it is set apart, and the part that scores or is yet to be split."""
    if data.is_file() and data.suffix.lower() in TABLE_SUFFIXES:
        return _of_table(data, data.parent)
    folders.require_folder(data, "--data")
    data = _unwrapped(data)
    train, val = train_and_val(data)
    if scoring := val or train:
        return _of_side(train) if train and val else None, _of_side(scoring)
    if not _is_flat(data):
        return None, _of_class_folders(data)
    tables = {table.stem.lower(): table for table in _tables_in(data)}
    train, val = _first(tables, TRAINING_NAMES), _first(tables, SCORING_NAMES)
    if train and val:
        return _listed(train, data, data, is_whole=False), _listed(val, data, data, is_whole=False)
    table = _only([*tables.values()])
    return _of_table(table, data) if table else (None, _of_class_folders(data))


def unscored_side(data: Path) -> list[ImageFile]:
    """The training part if there is one, and else all. They need no labels."""
    if data.is_dir() and not any(train_and_val(_unwrapped(data))) and not _tables_in(data):
        return folders.unlabelled_images(data)
    train, rest = parts_of(data)
    part = train or rest
    return folders.unlabelled_images(part.folder) if part.has_class_folders else part.read()


def train_and_val(data: Path) -> tuple[Path | None, Path | None]:
    """The training and scoring folders of a data set that is already split."""
    named = {path.name.lower(): path for path in subfolders(data)}
    train, val = _first(named, TRAINING_NAMES), _first(named, SCORING_NAMES)
    if not train and not set(named) <= set(SCORING_NAMES):
        return None, None
    if not val and len(named) > 1:
        return None, None  # "train" is one class among others, such as "car" and "boat"
    return train, val


def _first(named: dict[str, Path], names: tuple[str, ...]) -> Path | None:
    return next((named[name] for name in names if name in named), None)


def _unwrapped(folder: Path) -> Path:
    """Unpacking an archive often leaves a folder that holds nothing but another."""
    while len(inner := subfolders(folder)) == 1 and not _has_loose_images(folder):
        name, is_split = inner[0].name.lower(), all(train_and_val(inner[0]))
        is_wrapper = is_split or name == folder.name.lower() or name in HOLDERS
        has_table = _tables_in(folder) and not is_split
        if not is_wrapper or has_table or folder.resolve().is_relative_to(inner[0].resolve()):
            break
        folder = inner[0]
    return folder


def _has_loose_images(folder: Path) -> bool:
    names = (path.name.lower() for path in folder.iterdir())
    return any(name.endswith(INPUT_SUFFIXES) and not is_hidden(name) for name in names)


def _is_flat(folder: Path) -> bool:
    names = [path.name.lower() for path in subfolders(folder)]
    return _has_loose_images(folder) or (len(names) == 1 and names[0] in HOLDERS)


def _tables_in(folder: Path) -> list[Path]:
    shown = (path for path in folder.iterdir() if not is_hidden(path.name))
    # Excel marks an open file with another, whose name starts with ~$.
    return sorted(p for p in shown if p.suffix.lower() in TABLE_SUFFIXES and p.name[:2] != "~$")


def _only(tables: list[Path]) -> Path | None:
    tables = [table for table in tables if "label" in table.stem.lower()] or tables
    if len(tables) > 1:
        raise InputError(
            f"Both {tables[0]} and {tables[1]} could hold the labels. Give the right one as "
            "--data, or move the other."
        )
    return tables[0] if tables else None


def _of_class_folders(folder: Path) -> Part:
    read = partial(folders.labelled_images, folder)
    return Part(str(folder), folder, read, has_class_folders=True)


def _of_side(side: Path) -> Part:
    """A flat one has its table inside, or beside it under its name, or shares one."""
    folder = _unwrapped(side)
    if not _is_flat(folder):
        return _of_class_folders(folder)
    beside = _tables_in(side.parent)
    own = [table for table in beside if table.stem.lower().startswith(side.name.lower())]
    if table := _only(_tables_in(folder) or own):
        return _listed(table, folder, folder)
    if table := _only(beside):
        return _listed(table, side.parent, folder)
    return _of_class_folders(folder)


def _listed(table: Path, base: Path, folder: Path, is_whole: bool = True) -> Part:
    """The table names files below `base`. Those in `folder` count: all, if it `is_whole`."""

    def read() -> list[ImageFile]:
        files = find_inputs(base)
        rows = [row for row in read_table(table, files) if row.path.is_relative_to(folder)]
        if not rows:
            raise InputError(f"{table} labels no image in {folder}. Add their rows.")
        if is_whole:
            _warn_of_unlisted(table, [path for path in files if path.is_relative_to(folder)], rows)
        return _images_of(rows)

    return Part(str(folder if is_whole else table), folder, read)


def _of_table(table: Path, folder: Path) -> tuple[Part | None, Part]:
    """Its `split` column, if it has one, gives the roles."""
    rows = read_table(table, files := find_inputs(folder))
    _warn_of_unlisted(table, files, rows)
    roles = {row.role for row in rows}
    if roles != {""} and (odd := roles.difference(TRAINING_NAMES, SCORING_NAMES)):
        raise InputError(
            f"{table} has '{min(odd)}' in the column that splits it. Give train, val or test in "
            "every row, or rename that column."
        )

    def part(names: tuple[str, ...]) -> Part | None:
        role = next((name for name in names if name in roles), None)
        own = partial(_images_of, [row for row in rows if row.role == role])
        return Part(f"the {role} rows of {table}", folder, own) if role else None

    train, val = part(TRAINING_NAMES), part(SCORING_NAMES)
    return (train, val) if val else (None, Part(str(table), folder, partial(_images_of, rows)))


def _images_of(rows: list[Row]) -> list[ImageFile]:
    return folders.indexed({row.path: row.label for row in rows})


def _warn_of_unlisted(table: Path, files: list[Path], rows: list[Row]) -> None:
    if unlisted := sorted(set(files).difference(row.path for row in rows)):
        first, count = unlisted[0], len(unlisted)
        log.warning("%s has no row in %s, and is left out (%d such).", first, table, count)
