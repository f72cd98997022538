"""The folder that a run writes. The same inputs resume it; other inputs first move it aside."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from vitedge.measure.analysis_schema import PICTURES_FOLDER
from vitedge.measure.results import RESULTS_FILE, Results, load_results
from vitedge.runtime.hashing import content_key
from vitedge.runtime.manifest import BUNDLE_FOLDER
from vitedge.support.errors import InputError, first_line
from vitedge.support.files import clear_unfinished, discard, staged, write_text
from vitedge.support.progress import log
from vitedge.support.sources import source_digest
from vitedge.training.task import Workspace

RECIPE_FILE = "recipe.yaml"
REPORT_FILE = "report.html"
VARIANTS_FOLDER = "variants"
CURVES_FOLDER = "curves"
FRONT_FOLDER = "front"
PREVIOUS_FOLDER = "previous"
STATE_FOLDER = ".vitedge"
LOCK_FILE = ".vitedge.lock"
RUN_FILES = RESULTS_FILE, REPORT_FILE, RECIPE_FILE
RUN_FOLDERS = BUNDLE_FOLDER, VARIANTS_FOLDER, CURVES_FOLDER, FRONT_FOLDER, PICTURES_FOLDER
# The state goes first: a move that is cut short then leaves nothing that could be resumed.
RUN_ENTRIES = STATE_FOLDER, *RUN_FILES, *RUN_FOLDERS
BUILDS = ".builds"
# Part of the stored form of a run's key. It does not follow the release.
KEY_VERSION = "0.1.0"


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
        return self.path / VARIANTS_FOLDER / name

    def scratch(self, name: str) -> Path:
        """For what the run needs but a user should not ship."""
        return self.path / STATE_FOLDER / name

    def relative(self, path: Path) -> str:
        return path.relative_to(self.path).as_posix()

    def finished(self) -> Results | None:
        """The results, if this very run has already ended and is still whole."""
        if not all((self.path / name).is_file() for name in RUN_FILES):
            return None
        results = load_results(self.path / RESULTS_FILE)
        bundles = [self.path / variant.bundle for variant in results.variants if variant.bundle]
        if not all(bundle.is_dir() for bundle in bundles):
            return None
        log.info("%s already holds this run.", self.path)
        return results

    def reuse_bundle(self, destination: Path, *inputs: object) -> None:
        """Take the bundle of an earlier run that differed only in what it measured."""
        stamp = self.scratch(BUILDS) / content_key(source_digest(), inputs)
        write_text(stamp, self.relative(destination))
        for found in (self.path / PREVIOUS_FOLDER).glob(f"*/{self.relative(stamp)}"):
            earlier = found.parents[2] / found.read_text(encoding="utf-8")
            if not destination.exists() and earlier.is_dir():
                log.info("The model is the same as that in %s.", earlier)
                with staged(destination) as staging:
                    shutil.copytree(earlier, staging)

    def promote(self, bundle: Path) -> None:
        """Make one of the run's bundles its `bundle/`."""
        if bundle == self.bundle:
            return
        discard(self.bundle)
        bundle.rename(self.bundle)
        for stamp in self.scratch(BUILDS).glob("*"):
            if stamp.read_text(encoding="utf-8") == self.relative(bundle):
                write_text(stamp, BUNDLE_FOLDER)


def free_name(wanted: str, taken: Sequence[str]) -> str:
    """A name that is safe as a variant's folder, and leaves room for its INT8 form."""
    stem = re.sub(r"[^\w.-]+", "-", wanted).strip(".-")[-80:] or "model"
    used = {each.casefold() for name in taken for each in (name, f"{name}-int8")}
    names = (stem if number == 1 else f"{stem}-{number}" for number in range(1, 2 * len(used) + 2))
    return next(each for each in names if not used & {each.casefold(), f"{each}-int8".casefold()})


def check_out(out: Path, *inputs: Path | None) -> None:
    """Refuse an --out that cannot be a folder, or that would mix with the images."""
    existing = next(path for path in (out, *out.absolute().parents) if path.exists())
    if not existing.is_dir():
        raise InputError(f"--out {out} cannot be a folder: {existing} is a file. Choose another.")
    for folder in filter(None, inputs):
        if any(folder.resolve().is_relative_to(out.resolve() / name) for name in RUN_ENTRIES):
            raise InputError(f"{folder} is where the run in --out goes. Choose another --out.")


@contextmanager
def open_run(out: Path, key: str) -> Iterator[RunFolder]:
    """`key` stands for the run's inputs. Another vitedge redoes the run, but resumes its training.

    So the key of a run that can train must keep its form from release to release.
    """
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
        has_same_inputs = inputs.is_file() and inputs.read_text() == key
        if not (has_same_inputs and source.is_file() and source.read_text() == source_digest()):
            earlier = _move_aside(out)
            if has_same_inputs and earlier.workspace.scratch.exists():
                os.renames(earlier.workspace.scratch, run.workspace.scratch)
            write_text(inputs, key)
            write_text(source, source_digest())
        # The lock is what makes this safe, so folders that are not the run's own are left alone.
        for folder in (out, *(out / name for name in RUN_ENTRIES), *run.variant("").glob("*")):
            clear_unfinished(folder)
        yield run
    finally:
        lock.release()


def _move_aside(out: Path) -> RunFolder:
    """Give the folder that then holds the earlier run, if there was one."""
    found = [name for name in RUN_ENTRIES if (out / name).exists() or (out / name).is_symlink()]
    taken = [int(path.name) for path in (out / PREVIOUS_FOLDER).glob("*") if path.name.isdecimal()]
    destination = out / PREVIOUS_FOLDER / str(max(taken, default=0) + 1)
    if found:
        destination.mkdir(parents=True)
        for name in found:
            (out / name).rename(destination / name)
        log.info("The earlier run is now in %s.", destination)
    return RunFolder(destination)
