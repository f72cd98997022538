"""The folder that a run writes. The same inputs resume it; other inputs first move it aside."""

import json
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from vitedge.deploy.artifact import open_artifact
from vitedge.measure.results import RESULTS_FILE, Results, load_results
from vitedge.runtime.errors import require_utf8
from vitedge.runtime.inputs.files import (
    PICTURE_NAME,
    PICTURES_FOLDER,
    STATE_FOLDER,
    is_bundle,
    is_run,
)
from vitedge.runtime.manifest import (
    BUNDLE_FOLDER,
    MANIFEST_FILE,
    MODEL_CARD_FILE,
    content_key,
    file_sha256,
    find_bundle,
    verified_file,
)
from vitedge.support.cache import source_digest
from vitedge.support.files import clear_unfinished, discard, in_the_way, staged, write_text
from vitedge.support.messages import InputError, first_line, log
from vitedge.training.loop import holds_curves
from vitedge.training.problem import Workspace

RECIPE_FILE = "recipe.yaml"
REPORT_FILE, PRIVATE_REPORT_FILE = "report.html", "report.private.html"
VARIANTS_FOLDER = "variants"
CURVES_FOLDER = "curves"
FRONT_FOLDER = "front"
RUN_FILES = RESULTS_FILE, REPORT_FILE, PRIVATE_REPORT_FILE, RECIPE_FILE
# The user may keep files of their own in these.
SHARED_FOLDERS = VARIANTS_FOLDER, CURVES_FOLDER, FRONT_FOLDER, PICTURES_FOLDER
CHECKSUMS = f"{STATE_FOLDER}/checksums.json"
PREVIOUS_FOLDER = "previous"
LOCK_FILE = ".vitedge.lock"
BUILDS, COMMAND, PROMOTED = ".builds", ".command", ".promoted"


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


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def bundle(self) -> Path:
        return self.path / BUNDLE_FOLDER

    @property
    def workspace(self) -> Workspace:
        return Workspace(self.path / CURVES_FOLDER, self.scratch(".training"))

    def variant(self, name: str) -> Path:
        folder = self.path / VARIANTS_FOLDER / name
        if folder.exists() and not is_bundle(folder):
            raise in_the_way(folder)
        return folder

    def scratch(self, name: str) -> Path:
        """For what the run needs but a user should not ship."""
        return self.path / STATE_FOLDER / name

    def relative(self, path: Path) -> str:
        return path.relative_to(self.path).as_posix()

    def finished(self) -> Results | None:
        """The results, if this very run has already ended and is still whole."""
        if not has_finished(self.path):
            return None
        log.info("%s already holds this run.", self.path)
        return load_results(self.path / RESULTS_FILE)

    def reuse_bundle(self, destination: Path, *inputs: object) -> None:
        """Take the bundle of an earlier run that differed only in what it measured."""
        stamp = self.scratch(BUILDS) / content_key(source_digest(), inputs)
        write_text(stamp, self.relative(destination))
        for found in (self.path / PREVIOUS_FOLDER).glob(f"*/{self.relative(stamp)}"):
            earlier = found.parents[2] / found.read_text(encoding="utf-8", errors="replace")
            if not destination.exists() and is_whole_bundle(earlier):
                log.info("The model is the same as that in %s.", earlier)
                with staged(destination) as staging:
                    shutil.copytree(earlier, staging)

    def mark_cut_short(self) -> None:
        """The same command will then move this run aside, and go on from what is cached."""
        self.scratch("inputs").unlink()

    def promote(self, variant: Path) -> None:
        """Make it the run's `bundle/`. That comes last, so no unfinished model is ever there."""
        write_text(self.scratch(PROMOTED), variant.name)
        self._rename(variant, self.bundle)

    def demote(self) -> None:
        """For a run that is to be finished again."""
        if self.bundle.exists() and (name := self.scratch(PROMOTED)).is_file():
            self._rename(self.bundle, self.variant(name.read_text(encoding="utf-8")))

    def _rename(self, bundle: Path, destination: Path) -> None:
        discard(destination)
        os.renames(bundle, destination)
        for stamp in self.scratch(BUILDS).glob("*"):
            if _holds(stamp, self.relative(bundle)):
                write_text(stamp, self.relative(destination))


def free_name(wanted: str, taken: Sequence[str]) -> str:
    """A name that is safe as a variant's folder, and leaves room for its INT8 form."""
    stem = re.sub(r"[^\w.-]+", "-", wanted).strip(".-")[-80:] or "model"
    used = {each.casefold() for name in taken for each in (name, f"{name}-int8")}
    names = (stem if number == 1 else f"{stem}-{number}" for number in range(1, 2 * len(used) + 2))
    return next(each for each in names if not used & {each.casefold(), f"{each}-int8".casefold()})


def check_out(out: Path, *inputs: Path | None) -> None:
    """Refuse an --out that cannot be a folder, or that would mix with the images."""
    require_utf8(out)
    existing = next(path for path in (out, *out.absolute().parents) if path.exists())
    if not existing.is_dir():
        raise InputError(f"--out {out} cannot be a folder: {existing} is a file. Choose another.")
    names = STATE_FOLDER, BUNDLE_FOLDER, *SHARED_FOLDERS
    for folder in filter(None, inputs):
        if any(folder.resolve().is_relative_to(out.resolve() / name) for name in names):
            raise InputError(f"{folder} is where the run in --out goes. Choose another --out.")


def check_run_can_start(out: Path, model: str, command: str, *inputs: Path | None) -> None:
    """A run may start from the bundle that it replaces, but only once: then that is its output."""
    check_out(out, *inputs)
    check_nothing_is_in_the_way(out)
    bundle, last = find_bundle(model), RunFolder(out).scratch(COMMAND)
    is_own = bundle and bundle.resolve() == (out / BUNDLE_FOLDER).resolve()
    if is_own and _holds(last, command):
        raise InputError(
            f"{bundle} is what this same command made, and would be changed a second time. The "
            f"model that it started from is in {out / PREVIOUS_FOLDER}. Give that as MODEL."
        )


@contextmanager
def open_run(out: Path, key: str, command: str) -> Iterator[RunFolder]:
    """`key` stands for the run's inputs. Another build of vitedge does it again."""
    lock = FileLock(out / LOCK_FILE, blocking=False)
    try:
        out.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout as error:
        raise InputError(f"Another run is writing to {out}. Wait, or choose another.") from error
    except OSError as error:
        raise InputError(
            f"--out {out} cannot be written ({first_line(error)}). Choose another."
        ) from error
    try:
        run = RunFolder(out)
        inputs, key = run.scratch("inputs"), content_key(key, source_digest())
        if _holds(inputs, key):
            _move_damaged_aside(out)
        else:
            _move_run_aside(out)
            write_text(inputs, key)
        write_text(run.scratch(COMMAND), command)
        # The lock is what makes this safe, so folders that are not the run's own are left alone.
        inner = (out / name for name in (STATE_FOLDER, BUNDLE_FOLDER, *SHARED_FOLDERS))
        for folder in (out, *inner, *(out / VARIANTS_FOLDER).glob("*")):
            clear_unfinished(folder)
        yield run
    finally:
        lock.release()


def _holds(file: Path, text: str) -> bool:
    return file.is_file() and file.read_bytes() == text.encode()


def _move_run_aside(out: Path) -> None:
    entries, state, destination = own_entries(out), out / STATE_FOLDER, _next_previous(out)
    if entries or state.exists():
        # Without its key, a move that is cut short leaves nothing that could be resumed.
        (state / "inputs").unlink(missing_ok=True)
        _move(out, [*entries, *([state] if state.exists() else [])], destination)
        log.info("The earlier run is now in %s.", destination)


def _move_damaged_aside(out: Path) -> None:
    """They are kept, as the change may be the user's own."""
    if damaged := damaged_entries(out):
        destination = _next_previous(out)
        (destination / STATE_FOLDER).mkdir(parents=True)
        _move(out, damaged, destination)
        log.warning(
            "%s is not as the run wrote it (%d such). It is now in %s, and is made again.",
            *(damaged[0], len(damaged), destination),
        )


def _next_previous(out: Path) -> Path:
    taken = [int(path.name) for path in (out / PREVIOUS_FOLDER).glob("*") if path.name.isdecimal()]
    return out / PREVIOUS_FOLDER / str(max(taken, default=0) + 1)


def _move(out: Path, entries: Sequence[Path], destination: Path) -> None:
    """Folders that this leaves empty go too."""
    for entry in entries:
        os.renames(entry, destination / entry.relative_to(out))
