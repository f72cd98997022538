"""The ways that people keep a data set, each read as a part that may train and one that scores."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from vitedge.data import folders
from vitedge.data.folders import ImageFile, subfolders
from vitedge.data.named_files import NamedFiles
from vitedge.data.table_files import CSV_SUFFIXES, TABLE_SUFFIXES, is_table
from vitedge.data.tables import Row, has_label_heading, one_to_one, read_table
from vitedge.runtime.inputs.files import INPUT_SUFFIXES, inputs_below, is_hidden
from vitedge.runtime.output_kinds import EMBEDDING, MULTI_LABEL
from vitedge.support.errors import InputError
from vitedge.support.progress import log

TRAINING_NAMES = ("train", "training")
VALIDATION_NAMES, TEST_NAMES = ("val", "valid", "validation"), ("test", "testing")
SCORING_NAMES = VALIDATION_NAMES + TEST_NAMES
# A lone folder of such a name is not a class.
HOLDERS = ("images", "image", "imgs", "img", "photos", "clips", "videos", "data", "dataset")
# In a Hugging Face image folder this table gives the labels, whatever folders there are.
METADATA = "metadata"


@dataclass(frozen=True)
class Part:
    """`name` is for messages. `read` gives its labelled images, which are sought in `folder`."""

    name: str
    folder: Path
    read: Callable[[], list[ImageFile]]
    has_class_folders: bool = False
    table: Path | None = None


# Where the images are. Those of a user's data sets are already in parts.
Data = Path | tuple[Part | None, Part]


def parts_of(
    data: Data, label_column: str | None = None, output: str | None = None
) -> tuple[Part | None, Part]:
    """The training part, if it is set apart, and the part that scores or is yet to be split.

    `output` is the model's kind, where that is known. It says how many labels an image may have.
    """
    if not isinstance(data, Path):
        return data
    train, rest = _Layout(label_column, output).parts(data)
    if label_column is not None and rest.has_class_folders:
        raise InputError(
            f"--label-column names a column of a label table, and {rest.folder} has none. Give the "
            "table as --data, or drop --label-column."
        )
    return train, rest


def unlabelled_part(images: Path | Part, flag: str) -> Part:
    if isinstance(images, Part):
        return images
    folders.require_folder(images, flag)
    return Part(str(images), images, partial(folders.unlabelled_images, images))


def unscored_side(data: Path, label_column: str | None = None) -> list[ImageFile]:
    """The training part if there is one, and else all. They need no labels."""
    if data.is_dir() and not any(train_and_val(_unwrapped(data))) and not _tables_in(data):
        return folders.unlabelled_images(data)
    train, rest = parts_of(data, label_column)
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


@dataclass(frozen=True)
class _Listing:
    """A table, and the folder below which its images are sought."""

    table: Path
    base: Path
    label_column: str | None
    output: str | None

    @cached_property
    def rows(self) -> list[Row]:
        files = NamedFiles(self.base, lambda: self.files)
        multi_label = None if self.output in (None, EMBEDDING) else self.output == MULTI_LABEL
        return read_table(self.table, files, self.label_column, multi_label)

    @cached_property
    def files(self) -> list[Path]:
        return inputs_below(self.base)

    def warn_of_unlisted(self, folder: Path) -> None:
        listed = {row.path for row in self.rows}
        if not any(path.is_relative_to(folder) for path in listed):
            return  # the table is kept apart from its images
        unlisted = [
            each for each in self.files if each not in listed and each.is_relative_to(folder)
        ]
        if unlisted:
            first, count = unlisted[0], len(unlisted)
            log.warning("%s has no row in %s, and is left out (%d such).", first, self.table, count)


@dataclass(frozen=True)
class _Layout:
    label_column: str | None
    output: str | None

    def parts(self, data: Path) -> tuple[Part | None, Part]:
        if data.is_file() and data.suffix.lower() in TABLE_SUFFIXES:
            return _of_table(self._listing(data, data.parent))
        folders.require_folder(data, "--data")
        data = _unwrapped(data)
        train, val = train_and_val(data)
        if scoring := val or train:
            sides = [side for side in (train, val) if side]
            _name_unused(subfolders(data), sides)
            set_apart = self._of_side(train, sides) if train and val else None
            return set_apart, self._of_side(scoring, sides)
        if not _is_flat(data):
            listing = self._beside_class_folders(data)
            return _of_table(listing) if listing else (None, _of_class_folders(data))
        tables = {table.stem.lower(): table for table in _tables_in(data)}
        train, val = _first(tables, TRAINING_NAMES), _first(tables, SCORING_NAMES)
        if train and val:
            _name_unused([*tables.values()], [train, val])
            return _of_rows(self._listing(train, data)), _of_rows(self._listing(val, data))
        table = _only([*tables.values()])
        return _of_table(self._listing(table, data)) if table else (None, self._of_flat(data))

    def _listing(self, table: Path, base: Path) -> _Listing:
        return _Listing(table, base, self.label_column, self.output)

    def _of_side(self, side: Path, sides: list[Path]) -> Part:
        """A flat one has its table inside, or beside it under its name, or shares one."""
        folder, others = _unwrapped(side), [each for each in sides if each != side]
        if not _is_flat(folder):
            listing = self._beside_class_folders(folder)
            return _of_rows(listing, folder) if listing else _of_class_folders(folder, others)
        beside = _tables_in(side.parent)
        own = [table for table in beside if table.stem.lower().startswith(side.name.lower())]
        if table := _only(_tables_in(folder) or own):
            return _of_rows(self._listing(table, folder), folder)
        if table := _only(beside):
            return _of_shared_table(self._listing(table, side.parent), folder, sides)
        return self._of_flat(folder, others)

    def _of_flat(self, folder: Path, other_sides: Sequence[Path] = ()) -> Part:
        """With no table. Only an embedding can be scored without labels."""
        if self.output == EMBEDDING and not subfolders(folder):
            return unlabelled_part(folder, "--data")
        return _of_class_folders(folder, other_sides)

    def _beside_class_folders(self, folder: Path) -> _Listing | None:
        """The folders give the labels, unless a table is meant to. One that differs is refused."""
        tables = _tables_in(folder)
        if self.label_column is not None and (table := _only(tables)):
            return self._listing(table, folder)
        for table in filter(has_label_heading, tables):
            listing, is_metadata = self._listing(table, folder), table.stem.lower() == METADATA
            try:
                pairs = [(_top_folder(row.path, folder), row.label) for row in listing.rows]
            except InputError:
                if is_metadata:
                    raise
                pairs = []
            if pairs and one_to_one(pairs):
                continue
            if is_metadata:
                return listing
            if pairs:
                raise InputError(
                    f"{table} labels these images otherwise than their folders do. To use the "
                    "table, give it as --data, or give --label-column. To use the folders, move "
                    "the table away."
                )
            log.warning(
                "The labels are the folders' names, and not those in %s. To use the table, give it "
                "as --data.",
                table,
            )
        return None


def _top_folder(image: Path, folder: Path) -> str:
    return image.relative_to(folder).parts[0] if image.is_relative_to(folder) else ""


def _first(named: dict[str, Path], names: tuple[str, ...]) -> Path | None:
    return next((named[name] for name in names if name in named), None)


def _name_unused(paths: Sequence[Path], used: Sequence[Path]) -> None:
    """A test set beside a validation set is usual. Two of one kind are not."""
    for path in (each for each in paths if each not in used):
        name, is_test_set = path.stem.lower(), used[-1].stem.lower() not in TEST_NAMES
        if name in TRAINING_NAMES + SCORING_NAMES:
            say = log.info if is_test_set and name in TEST_NAMES else log.warning
            say("%s is not used, but only %s.", path, " and ".join(map(str, used)))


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
    return not names or _has_loose_images(folder) or (len(names) == 1 and names[0] in HOLDERS)


def _tables_in(folder: Path) -> list[Path]:
    """JSON counts only where there is no CSV file."""
    tables = sorted(p for p in folder.iterdir() if not is_hidden(p.name) and is_table(p))
    return [table for table in tables if table.suffix.lower() in CSV_SUFFIXES] or tables


def _only(tables: list[Path]) -> Path | None:
    tables = [table for table in tables if "label" in table.stem.lower()] or tables
    if len(tables) > 1:
        raise InputError(
            f"Both {tables[0]} and {tables[1]} could hold the labels. Give the right one as "
            "--data, or move the other."
        )
    return tables[0] if tables else None


def _of_class_folders(folder: Path, other_sides: Sequence[Path] = ()) -> Part:
    read = partial(folders.labelled_images, folder, other_sides)
    return Part(str(folder), folder, read, has_class_folders=True)


def _of_rows(listing: _Listing, whole_of: Path | None = None) -> Part:
    """All of a table's rows. They may be meant to cover the `whole_of` a folder."""

    def read() -> list[ImageFile]:
        if whole_of:
            listing.warn_of_unlisted(whole_of)
        return _images_of(listing.rows)

    return Part(str(whole_of or listing.table), listing.base, read, table=listing.table)


def _of_shared_table(listing: _Listing, folder: Path, sides: Sequence[Path]) -> Part:
    def read() -> list[ImageFile]:
        rows = [row for row in listing.rows if row.path.is_relative_to(folder)]
        if not rows:
            raise InputError(f"{listing.table} labels no image in {folder}. Add their rows.")
        listing.warn_of_unlisted(folder)
        if left := [row for row in listing.rows if not any(map(row.path.is_relative_to, sides))]:
            log.warning(
                "The row for %s in %s is not used, as that is not in %s (%d such).",
                *(left[0].path, listing.table, " or ".join(map(str, sides)), len(left)),
            )
        return _images_of(rows)

    return Part(str(folder), folder, read, table=listing.table)


def _of_table(listing: _Listing) -> tuple[Part | None, Part]:
    """Its `split` column, if it has one, gives the roles."""
    table, rows = listing.table, listing.rows
    listing.warn_of_unlisted(listing.base)
    roles = {row.role for row in rows}
    if roles != {""} and (odd := roles.difference(TRAINING_NAMES, SCORING_NAMES)):
        raise InputError(
            f"{table} has '{min(odd)}' in the column that splits it. Give train, val or test in "
            "every row, or rename that column."
        )

    def part(names: tuple[str, ...]) -> Part | None:
        own, spellings = [row for row in rows if row.role in names], sorted(roles & set(names))
        name = f"the {' and '.join(spellings)} rows of {table}"
        return Part(name, listing.base, partial(_images_of, own), table=table) if own else None

    train, val, test = map(part, (TRAINING_NAMES, VALIDATION_NAMES, TEST_NAMES))
    if val and test:
        log.warning("Only %s score, and %s are not used.", val.name, test.name)
    if scoring := val or test:
        return train, scoring
    return None, Part(str(table), listing.base, partial(_images_of, rows), table=table)


def _images_of(rows: list[Row]) -> list[ImageFile]:
    return folders.indexed({row.path: row.label for row in rows})
