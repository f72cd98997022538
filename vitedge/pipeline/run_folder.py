"""The folder that a run writes. The same inputs resume it; other inputs first move it aside."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from vitedge.measure.results import RESULTS_FILE, Results, load_results
from vitedge.pipeline.run_entries import (
    CURVES_FOLDER,
    SHARED_FOLDERS,
    VARIANTS_FOLDER,
    check_nothing_is_in_the_way,
    damaged_entries,
    has_finished,
    is_whole_bundle,
    own_entries,
)
from vitedge.runtime.hashing import content_key
from vitedge.runtime.inputs.own_outputs import STATE_FOLDER, is_bundle
from vitedge.runtime.manifest import BUNDLE_FOLDER, find_bundle
from vitedge.support.errors import InputError, first_line, require_utf8
from vitedge.support.files import clear_unfinished, discard, in_the_way, staged, write_text
from vitedge.support.progress import log
from vitedge.support.sources import source_digest
from vitedge.training.task import Workspace

PREVIOUS_FOLDER = "previous"
LOCK_FILE = ".vitedge.lock"
BUILDS, COMMAND, PROMOTED = ".builds", ".command", ".promoted"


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
    """`key` stands for the run's inputs. A newer vitedge redoes it, but resumes its training."""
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
        inputs, source = run.scratch("inputs"), run.scratch("source")
        has_same_inputs = _holds(inputs, key)
        if has_same_inputs and _holds(source, source_digest()):
            _move_damaged_aside(out)
        else:
            earlier = _move_run_aside(out)
            if has_same_inputs and earlier.workspace.scratch.exists():
                os.renames(earlier.workspace.scratch, run.workspace.scratch)
            write_text(inputs, key)
            write_text(source, source_digest())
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


def _move_run_aside(out: Path) -> RunFolder:
    """Give the folder that then holds the earlier run, if there was one."""
    entries, state, destination = own_entries(out), out / STATE_FOLDER, _next_previous(out)
    if entries or state.exists():
        # Without its key, a move that is cut short leaves nothing that could be resumed.
        (state / "inputs").unlink(missing_ok=True)
        _move(out, [*entries, *([state] if state.exists() else [])], destination)
        log.info("The earlier run is now in %s.", destination)
    return RunFolder(destination)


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
