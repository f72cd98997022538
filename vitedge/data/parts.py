"""One side of a data set, whose labels come from its folders or from a table."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from vitedge.data import folders
from vitedge.data.folders import ImageFile
from vitedge.data.named_files import NamedFiles, composed
from vitedge.data.side_names import TEST, TRAIN, UNLABELLED, VAL
from vitedge.data.tables import IN_A_FOLD, Row, read_table
from vitedge.runtime.inputs.files import inputs_below
from vitedge.support.messages import InputError, log

CLASSES_NAMED = 4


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
    return Part(str(images), images, partial(folders.unlabelled_images, images))


@dataclass(frozen=True)
class Labelling:
    """What a task wants of labels. Where it is unknown if an image has `several`, the data says."""

    several: bool | None = None
    is_optional: bool = False


UNKNOWN_LABELLING = Labelling()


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
                f"{self.table} has folds, and nothing says which is to score. Add a column `split` "
                "with train or val in every row. If the folds keep nothing apart, remove them."
            )
        self.warn_of_unlisted(self.base)

        def part(side: str) -> Part | None:
            own = [row for row in self.rows if row.side == side]
            return self.part(f"the {side} rows of {self.table}", own.copy) if own else None

        train, val, test, spare = map(part, (TRAIN, VAL, TEST, UNLABELLED))
        scoring = val or test or train or self.part(self.table, self.rows.copy)
        for unused in filter(None, (val and test, (train or val or test) and spare)):
            log.warning("Only %s score, and %s are not used.", scoring.name, unused.name)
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
