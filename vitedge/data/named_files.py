"""Finding the image that a cell of a label table names, in Label Studio's exports too."""

import filecmp
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from vitedge.runtime.inputs.files import INPUT_SUFFIXES
from vitedge.support.messages import InputError

# As `tables.py` spells headings. They say who labelled an image and when, and never what it shows.
BOOKKEEPING = {"id", "annotationid", "annotator", "createdat", "updatedat", "leadtime", "agreement"}
# Both are empty for a task that nobody submitted.
OF_AN_ANNOTATION = "annotationid", "annotator"
# An upload is renamed: eight hex digits go before its name, and its punctuation is dropped.
UPLOAD = re.compile(r"(?:^|/)upload/\d+/(?:[\da-f]{8}-)?([^/]+)$")
_Folder = tuple[str, ...]


def is_export(headings: Collection[str]) -> bool:
    return set(OF_AN_ANNOTATION) <= set(headings)


def is_task(record: dict[str, Any]) -> bool:
    return isinstance(record.get("data"), dict) and "annotations" in record


def flattened(task: dict[str, Any]) -> list[dict[str, Any]]:
    """A record for each annotation, as JSON-MIN has them. A model's predictions are no labels."""
    kept = [each for each in task["annotations"] if not each.get("was_cancelled")]
    records = []
    for number, annotation in enumerate(kept, start=1):
        results = (each for each in annotation["result"] if each["type"] == "choices")
        choices = {each["from_name"]: each["value"]["choices"] for each in results}
        records.append({**task["data"], "annotation_id": number, "annotator": None, **choices})
    return records or [{**task["data"], "annotation_id": None, "annotator": None}]


def as_uploaded(name: str) -> str:
    return re.sub(r"[^-\w.]", "", name.strip().replace(" ", "_"))


class NamedFiles:
    """A cell may hold a name, one with no ending, a path from this or any machine, or a URL.

    A relative path starts in `folder`. `list_files` is called only if the paths do not settle it.
    """

    def __init__(self, folder: Path, list_files: Callable[[], Sequence[Path]]) -> None:
        self._folder, self._list_files = folder, list_files
        self._named_in_full = set[_Folder]()

    def matches(self, cell: str) -> list[Path]:
        text = _as_path(cell)
        path = self._folder / text
        if has_ending(cell) and os.path.isfile(path):
            return [self._own_copy(path, text)]
        if upload := UPLOAD.search(text):
            return self._by_name(text.rpartition("/")[2]) or self._uploaded.get(upload[1], [])
        *_, name = text.split("/")
        found, folders = self._by_name(name), _folded(text.split("/")[:-1])
        if fitting := [each for each in found if _ends_with(_folder_of(each), folders)]:
            return fitting
        # Had it been there, it would have been found above, and a namesake is another image.
        return [] if os.path.isdir(path.parent) else self._moved(found, folders)

    def one(self, cell: str, where: str) -> Path:
        found = self.matches(cell)
        if len(found) > 1:
            raise InputError(
                f"{where}: '{cell}' could be {found[0]} or {found[1]}. Give its whole path."
            )
        if not found:
            raise InputError(f"{where}: there is no image '{cell}'. Mend or remove that row.")
        return found[0]

    def note_folders(self, cells: Iterable[str]) -> None:
        """A folder that the table knows by its real name cannot also be one that it calls else."""
        named = {_folded(_as_path(cell).split("/")[:-1]) for cell in cells} - {()}
        if any(not os.path.isfile(self._folder / _as_path(cell)) for cell in cells):
            own = {_folder_of(path) for path in self._files}
            tails = ((each, each[start:]) for each in own for start in range(len(each)))
            self._named_in_full = {each for each, tail in tails if tail in named}

    def _moved(self, found: list[Path], folders: _Folder) -> list[Path]:
        """The data set may have been moved or renamed, but the folders within it must agree."""
        depth = len(self._common_folder)
        free = (each for each in found if _folder_of(each) not in self._named_in_full)
        fitting = [each for each in free if _ends_with(folders, _folder_of(each)[depth:])]
        deepest = max((len(each.parts) for each in fitting), default=0)
        return [each for each in fitting if len(each.parts) == deepest]

    def _own_copy(self, path: Path, text: str) -> Path:
        """A copied data set's table still names the originals, which may lie outside its splits."""
        real = os.path.realpath(path)
        if not (os.path.isabs(text) or ".." in Path(text).parts):
            return path
        if not os.path.isabs(text) and not Path(real).is_relative_to(self._folder.resolve()):
            return Path(real)
        namesakes = self._by_name(path.name)
        same = [each for each in namesakes if os.path.realpath(each) == real]
        moved = self._moved(namesakes, _folder_of(path))
        copies = (each for each in moved if filecmp.cmp(each, path, shallow=False))
        return next(iter(same), None) or next(copies, path)

    def _by_name(self, name: str) -> list[Path]:
        """Case counts only where it tells two files apart."""
        name = composed(re.sub(r"^(\d+)\.0$", r"\1", name))  # a column of numbers, saved as floats
        found = self._names.get(name.casefold(), [])
        exact = [each for each in found if name in (composed(each.name), composed(each.stem))]
        settled = {each.parent for each in exact}
        return [each for each in found if each in exact or each.parent not in settled]

    @cached_property
    def _files(self) -> Sequence[Path]:
        return self._list_files()

    @cached_property
    def _common_folder(self) -> _Folder:
        folders = {path.absolute().parent for path in self._files} or {self._folder.absolute()}
        return _folded(Path(os.path.commonpath(folders)).parts)

    @cached_property
    def _names(self) -> dict[str, list[Path]]:
        by_name = defaultdict[str, list[Path]](list)
        for path in self._files:
            # A spreadsheet takes 007 for a number, and saves 7.
            for name in {path.name, path.stem, path.stem.lstrip("0") or "0"}:
                by_name[composed(name).casefold()].append(path)
        return by_name

    @cached_property
    def _uploaded(self) -> dict[str, list[Path]]:
        by_name = defaultdict[str, list[Path]](list)
        for path in self._files:
            by_name[as_uploaded(composed(path.name))].append(path)
        return by_name


def has_ending(cell: str) -> bool:
    return _as_path(cell).lower().endswith(INPUT_SUFFIXES)


def composed(text: str) -> str:
    """macOS stores an accent apart from its letter, and a keyboard types them as one."""
    return unicodedata.normalize("NFC", text)


def _as_path(cell: str) -> str:
    if re.match(r"\w{2,}://[^\[\]]*$|/data/(upload/|local-files/?\?)", cell):
        address = urlsplit(cell)
        cell = parse_qs(address.query).get("d", [unquote(address.path)])[0]
    return cell.replace("\\", "/")


def _folded(parts: Iterable[str]) -> _Folder:
    return tuple(composed(part).casefold() for part in parts if part not in ("", ".", "..", "/"))


def _folder_of(path: Path) -> _Folder:
    return _folded(path.absolute().parts[:-1])


def _ends_with(whole: _Folder, end: _Folder) -> bool:
    return not end or whole[-len(end) :] == end
