"""Which files in a run folder a run wrote, and whether they are still as it wrote them."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from vitedge.export.artifact import open_artifact
from vitedge.measure.results import RESULTS_FILE
from vitedge.runtime.hashing import file_sha256
from vitedge.runtime.inputs.own_outputs import (
    PICTURE_NAME,
    PICTURES_FOLDER,
    STATE_FOLDER,
    is_bundle,
    is_run,
)
from vitedge.runtime.manifest import BUNDLE_FOLDER, MANIFEST_FILE, verified_file
from vitedge.support.errors import InputError
from vitedge.support.files import in_the_way, write_text
from vitedge.training.state import holds_curves

RECIPE_FILE = "recipe.yaml"
REPORT_FILE, PRIVATE_REPORT_FILE = "report.html", "report.private.html"
MODEL_CARD_FILE = "MODEL_CARD.md"
VARIANTS_FOLDER = "variants"
CURVES_FOLDER = "curves"
FRONT_FOLDER = "front"
RUN_FILES = RESULTS_FILE, REPORT_FILE, PRIVATE_REPORT_FILE, RECIPE_FILE
# The user may keep files of their own in these.
SHARED_FOLDERS = VARIANTS_FOLDER, CURVES_FOLDER, FRONT_FOLDER, PICTURES_FOLDER
CHECKSUMS = f"{STATE_FOLDER}/checksums.json"


def own_entries(out: Path) -> list[Path]:
    """The files and bundles that a run wrote, its state apart."""
    if not is_run(out):
        return [path for path in _reserved(out) if is_bundle(path)]
    return [path for path in _reserved(out) if _is_own(out, path)]


def check_nothing_is_in_the_way(out: Path) -> None:
    """Refuse a file of the user's that has a name which a run writes."""
    folders = (out / name for name in SHARED_FOLDERS)
    found = [path for path in folders if path.exists() and not path.is_dir()]
    if not is_run(out):
        found += [path for path in _reserved(out) if _is_own(out, path) and not is_bundle(path)]
    if found:
        raise in_the_way(found[0])


def record_checksums(out: Path) -> None:
    """A bundle's manifest holds the hashes of the rest of it."""
    files = [file for entry in own_entries(out) for file in _stands_for(entry)]
    hashes = {file.relative_to(out).as_posix(): file_sha256(file) for file in files}
    write_text(out / CHECKSUMS, json.dumps(hashes, indent=1))


def has_finished(out: Path) -> bool:
    """True if the run ended, and has lost none of its files since."""
    checksums = _checksums(out)
    return bool(checksums) and all((out / name).is_file() for name in checksums)


def damaged_entries(out: Path) -> list[Path]:
    checksums = _checksums(out)
    untrained = filter(is_bundle, (out / STATE_FOLDER).glob("[!.]*"))

    def has_changed(file: Path) -> bool:
        expected = checksums.get(file.relative_to(out).as_posix())
        return bool(expected) and file.is_file() and file_sha256(file) != expected

    damaged = []
    for entry in (*own_entries(out), *untrained):
        changed = [*filter(has_changed, _stands_for(entry))]
        if entry.is_dir() and (entry / MANIFEST_FILE in changed or not is_whole_bundle(entry)):
            changed = [entry]
        damaged += changed
    return damaged


def is_whole_bundle(folder: Path) -> bool:
    try:
        hashes = open_artifact(folder).manifest.hashes
        for name in hashes:
            verified_file(folder, {"hashes": hashes}, name)
    except (InputError, KeyError):
        return False
    return True


def _reserved(out: Path) -> Iterator[Path]:
    """What is there under a name that a run may write."""
    yield from (out / name for name in (*RUN_FILES, BUNDLE_FOLDER) if (out / name).exists())
    yield from (path for path in (out / VARIANTS_FOLDER).glob("[!.]*") if path.is_dir())
    yield from (out / CURVES_FOLDER).rglob("*.csv")
    yield from (p for p in (out / FRONT_FOLDER).glob("*") if re.fullmatch(r"\d+\.yaml", p.name))
    yield from (p for p in (out / PICTURES_FOLDER).glob("*") if PICTURE_NAME.fullmatch(p.name))


def _is_own(out: Path, path: Path) -> bool:
    """Curves and variants may have any name, so they are known by their content or checksum."""
    top, name = path.relative_to(out).parts[0], path.relative_to(out).as_posix()
    if top == VARIANTS_FOLDER:
        return is_bundle(path) or f"{name}/{MANIFEST_FILE}" in _checksums(out)
    if top == CURVES_FOLDER:
        return holds_curves(path) or name in _checksums(out)
    return True


def _stands_for(entry: Path) -> list[Path]:
    files = [entry / MANIFEST_FILE, entry / MODEL_CARD_FILE] if entry.is_dir() else [entry]
    return [file for file in files if file.is_file()]


def _checksums(out: Path) -> dict[str, str]:
    try:
        return dict(json.loads((out / CHECKSUMS).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
