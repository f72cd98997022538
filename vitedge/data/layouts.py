"""The one reader of a data set's layout: what is a side of its split, a class, or a table.

It gives a part that may train and one that scores. What could be read in two ways is refused.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from vitedge.data import folders
from vitedge.data.defect_masks import MASKS_FOLDER, with_masks
from vitedge.data.folders import ImageFile, subfolders
from vitedge.data.labels import has_good_name
from vitedge.data.masked_sets import MaskedSet, refuse_boxes
from vitedge.data.named_files import NamedFiles, composed
from vitedge.data.table_files import (
    CSV_SUFFIXES,
    HOLDERS,
    JSON_SUFFIXES,
    TABLE_SUFFIXES,
    TEST,
    TRAIN,
    UNLABELLED,
    VAL,
    is_table,
    side_name,
    side_of,
    sides_among,
    words_of,
)
from vitedge.data.tables import (
    IN_A_FOLD,
    Row,
    has_label_heading,
    headings_of,
    lacks_labels,
    one_to_one,
    read_table,
)
from vitedge.runtime.inputs.files import holds_inputs, inputs_below, is_hidden, is_input_name
from vitedge.support.messages import InputError, log, silenced

CLASSES_NAMED = 4
# In a Hugging Face image folder this table gives the labels, whatever folders there are.
METADATA = "metadata"
# Names of sides that are as often those of classes.
ALSO_CLASSES = ("train", "training", "valid", "dev")
# Numbered, they are the pieces that images came in.
PIECES = {
    *("part", "batch", "shard", "archive", "fold", "set", "day", "lot", "camera", "cam"),
    *("line", "station", *HOLDERS),
}
# They sort the images of one class by how those were taken.
VIEWS = {
    *("front", "back", "side", "top", "bottom", "left", "right", "near", "far", "light", "dark"),
    *("bright", "day", "night", "morning", "evening", "indoor", "outdoor", "raw", "original"),
    *("augmented", "old", "new", "masks", *PIECES),
}
MAX_SIDES = 3
# Tables are also sought in these, beside a folder of images.
OF_TABLES = "annotations", "annotation", "labels", "metadata", "meta", "csv"
VERDICTS = {"ok", "good", "pass", "normal", "ng", "nok", "bad", "fail", "defect", "defective"}


@dataclass(frozen=True)
class Part:
    """`name` is for messages. `read` gives its labelled images, which are sought in `folder`."""

    name: str
    folder: Path
    read: Callable[[], list[ImageFile]]
    has_class_folders: bool = False
    table: Path | None = None
    labelled_by: str = ""

    def standing_in(self) -> "Part":
        """A training side, which is to score too as no other has labels."""
        side = self.table or self.folder
        return replace(self, read=lambda: [replace(x, training_side=side) for x in self.read()])

    def describe(self, images: Sequence[ImageFile]) -> str:
        """What was understood of it, in one line."""
        names = sorted({name for image in images for name in image.label_names} - {""})
        if not names:
            return f"Read {len(images):,} images in {self.name}, with no labels."
        has_sets = any(image.labels is not None for image in images)
        kind = (("class", "classes"), ("label", "labels"))[has_sets][len(names) > 1]
        more = f" and {len(names) - CLASSES_NAMED} more" * (len(names) > CLASSES_NAMED)
        return (
            f"Read {len(images):,} images in {self.name}, with {len(names)} {kind}"
            f"{self.labelled_by and f' from {self.labelled_by}'}: "
            f"{', '.join(names[:CLASSES_NAMED])}{more}."
        )


Sides = tuple[Part | None, Part]


def unlabelled_part(images: Path | Part, flag: str) -> Part:
    if isinstance(images, Part):
        return images
    folders.require_folder(images, flag)
    if masked := MaskedSet.find(images):  # whose masks are no images
        images = masked.sides[0].images
    return Part(str(images), images, partial(folders.unlabelled_images, images))


@dataclass(frozen=True)
class Labelling:
    """What a task wants of labels. Where it is unknown if an image has `several`, the data says.

    Where there is a `plain_class`, a plain folder is of that, and defects may have masks. Where it
    `is_masks`, those are the labels, and they are also taken wherever the data may say.
    """

    several: bool | None = None
    is_optional: bool = False
    plain_class: str = ""
    is_masks: bool = False


UNKNOWN_LABELLING, OF_GOOD_PARTS = Labelling(), Labelling(several=False, plain_class="good")


@dataclass(frozen=True)
class Listing:
    """A table, and the folder below which its images are sought.

    If the labels are `by_folder`, the table says only which images there are, and on which side.
    """

    table: Path
    base: Path
    label_column: str | None
    labelling: Labelling
    by_folder: bool = False

    @cached_property
    def rows(self) -> list[Row]:
        files = NamedFiles(self.base, lambda: self._files)
        multi_label = self.labelling.several
        rows = read_table(self.table, files, self.label_column, multi_label, not self.by_folder)
        return [replace(x, label=self.folder_of(x)) for x in rows] if self.by_folder else rows

    def folder_of(self, row: Row) -> str:
        is_inside = row.path.is_relative_to(self.base)
        return composed(row.path.relative_to(self.base).parts[0] if is_inside else "")

    def part(self, name: object, rows: Callable[[], list[Row]], folder: Path | None = None) -> Part:
        def read() -> list[ImageFile]:
            return folders.indexed({row.path: row.label for row in rows()})

        source = "their folders" if self.by_folder else self.table.name
        return Part(str(name), folder or self.base, read, table=self.table, labelled_by=source)

    def covering(self, folder: Path) -> Part:
        """Its rows are meant to label all of that folder."""

        def rows() -> list[Row]:
            self.warn_of_unlisted(folder)
            return self.rows

        return self.part(folder, rows)

    def sides(self) -> Sides:
        """Those that its own columns give, or else all of it."""
        if any(row.side == IN_A_FOLD for row in self.rows):
            raise InputError(
                f"{self.table} has folds, and nothing says which is the test set. Add a column "
                "`split` with train or val in every row. If the folds keep nothing apart, remove "
                "them."
            )
        self.warn_of_unlisted(self.base)

        def part(side: str) -> Part | None:
            own = [row for row in self.rows if row.side == side]
            return self.part(f"the {side} rows of {self.table}", own.copy) if own else None

        train, val, test, spare = map(part, (TRAIN, VAL, TEST, UNLABELLED))
        scoring = val or test or train or self.part(self.table, self.rows.copy)
        for unused in filter(None, (val and test, (train or val or test) and spare)):
            log.warning("The test images are %s, and %s are not used.", scoring.name, unused.name)
        return (None, scoring.standing_in()) if scoring is train else (train, scoring)

    def warn_of_unlisted(self, folder: Path, *others: "Listing") -> None:
        listed = {row.path for listing in (self, *others) for row in listing.rows}
        if not any(path.is_relative_to(folder) for path in listed):
            return  # the table is kept apart from its images
        if left := [x for x in self._files if x not in listed and x.is_relative_to(folder)]:
            tables = " or ".join(str(listing.table) for listing in (self, *others))
            log.warning(
                "%s has no row in %s, and is left out (%d such).", left[0], tables, len(left)
            )

    @cached_property
    def _files(self) -> list[Path]:
        return inputs_below(self.base)


# Where the images are. Those of a user's data sets are already in parts.
Data = Path | Sides


def parts_of(
    data: Data, label_column: str | None = None, labelling: Labelling = UNKNOWN_LABELLING
) -> Sides:
    """The training part, if it is set apart, and the part that scores or is yet to be split."""
    if not isinstance(data, Path):
        return data
    train, rest = _Layout(label_column, labelling).parts(data)
    if label_column is not None and not rest.table:
        raise InputError(
            f"--label-column names a column of a label table, and {rest.folder} has none. Give the "
            "table as --data, or drop --label-column."
        )
    return train, rest


def trains_on_one_class(data: Path) -> bool:
    """As MVTec's layout does. One class of several is more likely a slip, unless it is good."""
    with suppress(InputError), silenced():
        if data.is_dir() and MaskedSet.find(_unwrapped(data)):
            return False
        train, rest = parts_of(data, None, OF_GOOD_PARTS)
        taught, scored = (_image_folders(each.folder) for each in (train or rest, rest))
        if rest.table or taught[1:]:
            return False
        if any(has_good_name(x.name) for x in scored):
            return all(has_good_name(x.name) for x in taught)
        is_one_class = [x.name for x in taught] == [x.name for x in scored]
        return is_one_class and (not _image_folders(taught[0]) if taught else not train)
    return False


def unscored_side(data: Path, label_column: str | None = None) -> list[ImageFile]:
    """The training part if there is one, and else all. They need no labels."""
    if data.is_dir() and not side_folders(_unwrapped(data)) and not _tables_in(data):
        return unlabelled_part(data, "--data").read()
    train, rest = parts_of(data, label_column)
    part = train or rest
    return folders.unlabelled_images(part.folder) if part.has_class_folders else part.read()


def side_folders(data: Path) -> dict[str, Path]:
    """Those of a data set that is already split. `train` alone among others may be a class."""
    inner = [x for x in subfolders(data) if holds_inputs(x) or _is_bare_side(x.name)]
    sides = sides_among(inner)
    has_both = TRAIN in sides and (VAL in sides or TEST in sides)
    has_only_sides = all(side_name(each.name) for each in inner) and sides.keys() - {UNLABELLED}
    return sides if has_both or (has_only_sides and not _has_loose_images(data)) else {}


@dataclass(frozen=True)
class _Layout:
    label_column: str | None
    labelling: Labelling

    def parts(self, data: Path) -> Sides:
        if data.is_file() and data.suffix.lower() in TABLE_SUFFIXES:
            return self._listing(data, data.parent).sides()
        folders.require_folder(data, "--data")
        data = _unwrapped(data)
        if found := self._of_masks(data):
            return found
        if sides := side_folders(data):
            train, scored = self._of_side_folders(data, sides)
            return train, self._masked(scored, data)
        tables = _tables_in(data) or _tables_kept_apart(data)
        if found := self._of_side_tables(data, tables) or _of_split_classes(data):
            return found
        listing = self._table_for(data, tables)
        return listing.sides() if listing else (None, self._masked(self._of_folders(data), data))

    def _of_masks(self, data: Path) -> Sides | None:
        may_have_them = self.labelling.several is None and self.label_column is None
        if not (self.labelling.is_masks or may_have_them):
            return None
        if found := MaskedSet.find(data):
            *train, scored = (
                Part(str(x.images), x.images, partial(found.read, x), labelled_by="their masks")
                for x in found.sides
            )
            return next(iter(train), None), scored
        refuse_boxes(data)
        if self.labelling.is_masks:
            raise InputError(
                f"{data} holds no images with masks. Put those in images/ and masks/, each mask "
                "under its image's name, or give the images a file in COCO's format."
            )
        return None

    def _masks_in(self, data: Path) -> list[Path]:
        masks = data / MASKS_FOLDER
        return [masks] if self.labelling.plain_class and masks.is_dir() else []

    def _masked(self, part: Part, data: Path) -> Part:
        if not self._masks_in(data):
            return part
        return replace(part, read=lambda: with_masks(part.read(), data))

    def _listing(self, table: Path, base: Path) -> Listing:
        return Listing(table, base, self.label_column, self.labelling)

    def _of_side_folders(self, data: Path, sides: dict[str, Path]) -> Sides:
        train, scoring = sides.get(TRAIN), sides.get(VAL) or sides.get(TEST)
        used = [side for side in (train, scoring) if side]
        listings = {side: self._listing_of_side(side) for side in used}
        inner = [x for x in _image_folders(data) if x not in self._masks_in(data)]
        others = [x for x in inner if not side_name(x.name)]
        if train and others and not listings[train] and _is_flat(_unwrapped(train)):
            raise _side_or_class(used[-1], others[0])
        if loose := [path for path in data.iterdir() if is_input_name(path.name)]:
            log.warning("%s is on no side, and is left out (%d such).", min(loose), len(loose))
        if train and scoring and VAL not in sides and self._is_blind(scoring, train, listings):
            _name_unused([x for x in inner if x != scoring], [train])
            return _without_test(scoring, train, self._of_used_sides([train], listings))
        _name_unused(inner, used)
        return self._of_used_sides(used, listings)

    def _of_used_sides(self, used: list[Path], listings: dict[Path, Listing | None]) -> Sides:
        if len(used) == 1 and (listing := listings[used[0]]) and any(x.side for x in listing.rows):
            return listing.sides()
        *fitting, scored = (self._of_side(side, listings[side], used) for side in used)
        return next(iter(fitting), None), scored

    def _listing_of_side(self, side: Path) -> Listing | None:
        """Its table is inside it, or beside it under the name of the same side, or is shared."""
        folder, beside = _unwrapped(side), _tables_in(side.parent)
        own = [table for table in beside if side_of(table.stem) == side_of(side.name)]
        if not _is_flat(folder):
            return self._table_for(folder, _tables_in(folder) or own)
        if table := _only(_tables_in(folder) or own):
            return self._listing(table, folder)
        table = _only([table for table in beside if not side_name(table.stem)])
        return self._listing(table, side.parent) if table else None

    def _is_blind(self, test: Path, train: Path, listings: dict[Path, Listing | None]) -> bool:
        """A contest keeps the labels of its test set to itself."""
        own, theirs, folder = listings[test], listings[train], _unwrapped(test)
        if own and not own.base.is_relative_to(test):
            return not any(row.path.is_relative_to(test) for row in own.rows)
        if own:
            return bool(theirs and lacks_labels(own.table, theirs.table, self.label_column))
        if not theirs and _is_flat(_unwrapped(train)):
            return False
        names = {each.name.lower() for each in subfolders(folder)}
        return not names or names <= {*HOLDERS, "unknown", "unlabeled", "unlabelled"}

    def _of_side(self, side: Path, listing: Listing | None, sides: list[Path]) -> Part:
        folder = _unwrapped(side)
        if not listing:
            return self._of_folders(folder, [each for each in sides if each != side])
        if listing.base.is_relative_to(side):
            return listing.covering(folder)
        return listing.part(folder, partial(_rows_within, listing, folder, sides), folder)

    def _of_side_tables(self, data: Path, tables: list[Path]) -> Sides | None:
        """A `train.csv` beside a `val.csv`."""
        sides = sides_among(tables)
        if not (train := sides.get(TRAIN)) or not (scoring := sides.get(VAL) or sides.get(TEST)):
            return None
        if not (fitting := self._table_for(data, [train], is_a_side=True)):
            return None
        _name_unused([each for each in tables if side_name(each.stem)], [train, scoring])
        is_blind = not fitting.by_folder and lacks_labels(scoring, train, self.label_column)
        if is_blind and VAL not in sides:
            return _without_test(scoring, train, fitting.sides())
        scored = self._table_for(data, [scoring], is_a_side=True) if fitting.by_folder else None
        scored = scored or replace(fitting, table=scoring)
        fitting.warn_of_unlisted(data, scored)
        return fitting.part(train, fitting.rows.copy), scored.part(scoring, scored.rows.copy)

    def _of_folders(self, folder: Path, other_sides: Sequence[Path] = ()) -> Part:
        """With no table. Only an embedding can be scored without labels."""
        if self.labelling.is_optional and not subfolders(folder):
            return unlabelled_part(folder, "--data")
        if (name := self.labelling.plain_class) and not _image_folders(folder):
            log.info("%s has no class folders, so all of its parts are taken to be good.", folder)
            return Part(str(folder), folder, partial(folders.images_of_classes, {name: folder}))

        def read() -> list[ImageFile]:
            _check_are_classes(folder)
            return folders.labelled_images(folder, other_sides)

        return Part(str(folder), folder, read, has_class_folders=True, labelled_by="their folders")

    def _table_for(
        self, folder: Path, tables: list[Path], is_a_side: bool = False
    ) -> Listing | None:
        """Class folders give the labels, unless a table is meant to. It may still split them."""
        if _is_flat(folder) or self.label_column is not None:
            return self._listing(table, folder) if (table := _only(tables)) else None
        found = (self._beside_classes(self._listing(x, folder), is_a_side) for x in tables)
        return next(filter(None, found), None)

    def _beside_classes(self, listing: Listing, is_a_side: bool) -> Listing | None:
        table, by_folder = listing.table, replace(listing, label_column=None, by_folder=True)
        is_headed, is_listed = has_label_heading(table), _is_readable(by_folder)
        leads = is_headed and table.stem.lower() == METADATA
        leads = leads or (is_listed and _are_pieces(_image_folders(listing.base)))
        if leads or _is_readable(listing):
            pairs = [(listing.folder_of(row), row.label) for row in listing.rows]
            has_classes = is_headed or 2 * len({label for _, label in pairs}) <= len(pairs)
            is_one_folder = len(dict(pairs)) == 1
            if leads and (is_one_folder or not one_to_one(pairs)):
                return listing
            if has_classes and not one_to_one(pairs):
                raise InputError(
                    f"{table} labels these images otherwise than their folders do. To use the "
                    "table, give it as --data, or give --label-column. To use the folders, move "
                    "the table away."
                )
        elif is_headed:
            log.warning(
                "The labels are the folders' names, and not those in %s. To use the table, give it "
                "as --data.",
                table,
            )
        has_sides = is_listed and (is_a_side or any(row.side for row in by_folder.rows))
        return by_folder if has_sides or "split" in headings_of(table) else None


def _without_test(test: Path, train: Path, within_train: Sides) -> Sides:
    """Unless its table splits it, all of the training side is left to score."""
    log.warning("%s has no labels, so it is left out, and only %s is used.", test, train)
    fitting, scored = within_train
    return fitting, scored if fitting else scored.standing_in()


def _of_split_classes(data: Path) -> Sides | None:
    """Each class has a `train/` and a `val/` of its own."""
    classes = {each: side_folders(each) for each in _image_folders(data)}
    scoring = VAL if all(VAL in sides for sides in classes.values()) else TEST
    if not classes or not all({TRAIN, scoring} <= sides.keys() for sides in classes.values()):
        return None
    for folder, sides in classes.items():
        if not _is_flat(sides[TRAIN]) or _tables_in(folder) or _has_loose_images(data):
            raise InputError(
                f"{folder} is split. It could be a data set of its own, or one class of {data}. "
                "Give it as --data, or else put the classes inside one train/ and one val/."
            )
        _name_unused(_image_folders(folder), [sides[TRAIN], sides[scoring]])

    def part(side: str) -> Part:
        own = {folder.name: sides[side] for folder, sides in classes.items()}
        read = partial(folders.images_of_classes, own)
        return Part(str(data / "*" / side), data, read, labelled_by="their folders")

    return part(TRAIN), part(scoring)


def _check_are_classes(folder: Path) -> None:
    """Refuse folders that may as well be the sides of a split, or lie around the real classes."""
    outer = _image_folders(folder)
    inner = {each: {x.name for x in _image_folders(each)} for each in outer}
    for each in outer if outer[1:] else ():
        name, others = side_name(each.name), [x for x in outer if x != each]
        shared = {x for other in others for x in (other.name, *inner[other])} & inner[each]
        holds_classes = len(shared) > 1 and not _are_numbered(shared)
        is_common = name and name.is_bare and name.word in ALSO_CLASSES and not holds_classes
        if name and not name.rest and not is_common:
            raise _side_or_class(each, others[0])
    shared = set.intersection(*inner.values()) if outer[1:] else set()
    if len(shared) > 1 and not _are_numbered(shared) and _may_wrap(outer, shared):
        raise InputError(
            f"The classes in {folder} could be the outer folders, such as '{outer[0].name}', or "
            f"the inner ones, such as '{min(shared)}'. Give one outer folder as --data, or put the "
            "classes outermost, or add a table of labels."
        )


def _may_wrap(outer: list[Path], shared: set[str]) -> bool:
    """Whether the folders that each of the `outer` ones holds may be the real classes."""
    if _are_pieces(outer) or any(VERDICTS.intersection(words_of(x.name)) for x in outer):
        return _are_pieces(outer)
    words = [set(words_of(name)) for name in shared]
    are_views = bool(set.intersection(*words)) or all(VIEWS & each for each in words)
    has_verdicts = not VERDICTS.isdisjoint(map(str.lower, shared))
    return has_verdicts or (len(outer) <= MAX_SIDES and not are_views)


def _side_or_class(folder: Path, other: Path) -> InputError:
    return InputError(
        f"{folder} could be one side of a split, or a class like '{other.name}'. If it is a class, "
        "rename it. If not, keep only train/ and val/ there, each with its class folders."
    )


def _are_numbered(names: Sequence[str] | set[str]) -> bool:
    return all(re.search(r"\d", name) for name in names)


def _are_pieces(inner: list[Path]) -> bool:
    """Whether these folders only hold images, and say nothing of what those show."""
    words = {tuple(words_of(each.name)) for each in inner}
    is_series = _are_numbered([each.name for each in inner]) and len(words) == 1
    only_hold = all(x.name.lower() in HOLDERS or side_of(x.name) for x in inner)
    return only_hold or (is_series and not PIECES.isdisjoint(*words))


def _is_readable(listing: Listing) -> bool:
    with suppress(InputError), silenced():
        return bool(replace(listing).rows)
    return False


def _is_bare_side(name: str) -> bool:
    return bool((found := side_name(name)) and found.is_bare)


def _rows_within(listing: Listing, folder: Path, sides: Sequence[Path]) -> list[Row]:
    """Of a table that the `sides` share."""
    if not (rows := [row for row in listing.rows if row.path.is_relative_to(folder)]):
        raise InputError(f"{listing.table} labels no image in {folder}. Add their rows.")
    listing.warn_of_unlisted(folder)
    if left := [row for row in listing.rows if not any(map(row.path.is_relative_to, sides))]:
        log.warning(
            "The row for %s in %s is not used, as that is not in %s (%d such).",
            *(left[0].path, listing.table, " or ".join(map(str, sides)), len(left)),
        )
    return rows


def _name_unused(paths: Sequence[Path], used: Sequence[Path]) -> None:
    """A test set beside a validation set is usual. Anything else is not."""
    for path in (each for each in paths if each not in used):
        is_usual = side_of(path.stem) == TEST and side_of(used[-1].stem) == VAL
        say = log.info if is_usual else log.warning
        say("%s is not used, but only %s.", path, " and ".join(map(str, used)))


def _unwrapped(folder: Path) -> Path:
    """Unpacking an archive often leaves a folder that holds nothing but another."""
    while len(inner := subfolders(folder)) == 1 and not _has_loose_images(folder):
        if folder.resolve().is_relative_to(inner[0].resolve()):
            break
        name, is_split = inner[0].name.lower(), len(side_folders(inner[0])) > 1
        is_holder = name in (folder.name.lower(), *HOLDERS) or bool(_tables_in(inner[0]))
        if not (is_split or (is_holder and not side_name(name)) or name == folder.name.lower()):
            break
        if _tables_in(folder) and not is_split:
            break
        folder = inner[0]
    return folder


def _image_folders(folder: Path) -> list[Path]:
    return list(filter(holds_inputs, subfolders(folder)))


def _has_loose_images(folder: Path) -> bool:
    return any(is_input_name(path.name) for path in folder.iterdir())


def _is_flat(folder: Path) -> bool:
    names = [path.name.lower() for path in _image_folders(folder)]
    return not names or _has_loose_images(folder) or (len(names) == 1 and names[0] in HOLDERS)


def _tables_in(folder: Path) -> list[Path]:
    """CSV comes before JSON, and that before lists. A contest's sample answers are no labels."""
    shown = (path for path in sorted(folder.iterdir()) if not is_hidden(path.name))
    tables = [path for path in shown if is_table(path) and "submission" not in path.stem.lower()]
    by_kind = (
        [x for x in tables if x.suffix.lower() in kind] for kind in (CSV_SUFFIXES, JSON_SUFFIXES)
    )
    return next(filter(None, by_kind), tables)


def _tables_kept_apart(folder: Path) -> list[Path]:
    apart = [x for x in subfolders(folder) if x.name.lower() in OF_TABLES and not holds_inputs(x)]
    return [table for each in apart for table in _tables_in(each) if _is_flat(folder)]


def _only(tables: list[Path]) -> Path | None:
    tables = [table for table in tables if "label" in table.stem.lower()] or tables
    if len(tables) > 1:
        raise InputError(
            f"Both {tables[0]} and {tables[1]} could hold the labels. Give the right one as "
            "--data, or move the other."
        )
    return tables[0] if tables else None
