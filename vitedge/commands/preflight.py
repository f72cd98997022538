"""The command line's first look at the folders and limits, before torch takes seconds to load.

It refuses only what no model could take. Each command checks its input again, with its model.
"""

from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from vitedge.data.checks import check_classes
from vitedge.data.folders import require_folder
from vitedge.data.layouts import (
    OF_GOOD_PARTS,
    UNKNOWN_LABELLING,
    Labelling,
    parts_of,
    trains_on_one_class,
    unlabelled_part,
)
from vitedge.runtime.inputs.files import holds_inputs
from vitedge.runtime.manifest import find_bundle
from vitedge.support.constraints import Constraints
from vitedge.support.messages import InputError, silenced

WITH_LABELS = "compress", "search", "finetune", "export", "evaluate"
ANY_LABELLING = (
    UNKNOWN_LABELLING,
    Labelling(several=False, is_optional=True),
    Labelling(several=True),
    OF_GOOD_PARTS,
)
# Of a larger folder only the layout is checked, as its images would be read twice.
MAX_FILES = 5000


def refuse_early(command: str, given: Mapping[str, Any]) -> None:
    Constraints.among(given)
    data, calibration = (given.get(x) and given[x].expanduser() for x in ("data", "calibration"))
    with silenced():
        if calibration and not (calibration.is_dir() and holds_inputs(calibration)):
            unlabelled_part(calibration, "--calibration").read()
        if data and not data.exists():
            require_folder(data, "--data")
        # A bundle is evaluated without torch, so its images need not be read twice.
        is_quick = command == "evaluate" and find_bundle(given["model"])
        if data and command in WITH_LABELS and not is_quick:
            _check_labels(data, command == "finetune", given)


def _check_labels(data: Path, learns: bool, given: Mapping[str, Any]) -> None:
    errors = []
    for labelling in _labellings(data, learns, given):
        try:
            return _read(data, given["label_column"], labelling, learns)
        except InputError as error:
            errors.append(error)
    raise errors[0]


def _labellings(data: Path, learns: bool, given: Mapping[str, Any]) -> Iterator[Labelling]:
    """Each way in which the model might read the data."""
    if given["output"]:
        from vitedge.tasks import labelling_of  # late, as it takes half a second

        yield labelling_of(given["output"])
    elif not learns:
        yield from ANY_LABELLING
    elif given["label_column"] is None and trains_on_one_class(data):
        yield OF_GOOD_PARTS
    else:
        yield UNKNOWN_LABELLING


def _read(data: Path, label_column: str | None, labelling: Labelling, learns: bool) -> None:
    train, rest = parts_of(data, label_column, labelling)
    if any(islice((data if data.is_dir() else data.parent).rglob("*"), MAX_FILES, None)):
        return
    read = {part: part.read() for part in (rest, learns and train) if part}
    if learns and not (labelling.plain_class or labelling.is_optional):
        found_in = {part.folder: images for part, images in read.items() if part.has_class_folders}
        check_classes(read[train or rest], read[rest], found_in)
