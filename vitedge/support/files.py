"""Writing outputs so that a half-written one never carries its final name."""

import json
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from vitedge.support.messages import InputError

UNFINISHED = ".partial-"
FILLING = f"{UNFINISHED}contents"
OF_FILE_SYSTEMS = "lost+found", "System Volume Information", "$RECYCLE.BIN"


@contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """A free path beside `destination`. What the block writes there is renamed into place."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    staging = _unfinished_beside(destination)
    try:
        yield staging
        staging.replace(destination)
    finally:
        remove(staging)


@contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """An empty place inside `folder`, whose files move up once the block has written them all.

    The folder itself stays, as it may be a mount point or have permissions of its own.
    """
    is_new, work = not folder.exists(), folder / FILLING
    work.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(work / "lock", blocking=False).acquire()
    except Timeout as error:
        raise InputError(f"Another command is writing to {folder}. Choose another.") from error
    try:
        with lock:
            for path in (*_moved_up(folder), work / "files"):
                remove(path)
            (staging := work / "files").mkdir()
            yield staging
            names = sorted(path.name for path in staging.iterdir())
            write_text(work / "moving", json.dumps(names))
            for name in names:
                (staging / name).rename(folder / name)
            (work / "moving").unlink()
    finally:
        for path in (*_moved_up(folder), work):
            remove(path)
        if is_new and not any(folder.iterdir()):
            folder.rmdir()


def contents_of(folder: Path) -> list[Path]:
    """Without what a file system keeps for itself, or a killed `filling` has left."""
    left = _moved_up(folder)
    shown = (path for path in folder.iterdir() if not path.name.startswith("."))
    return [path for path in shown if path not in left and path.name not in OF_FILE_SYSTEMS]


def _moved_up(folder: Path) -> list[Path]:
    """By a `filling` that has not moved them all."""
    work = folder / FILLING
    names = json.loads((work / "moving").read_bytes()) if (work / "moving").is_file() else []
    moved = (path for path in folder.iterdir() if path.name in names)
    return [path for path in moved if not (work / "files" / path.name).exists()]


def discard(path: Path) -> None:
    """It loses its name first, so that half of it is never taken for the whole."""
    if path.exists():
        remove(path.rename(_unfinished_beside(path)))


def clear_unfinished(folder: Path) -> None:
    """What a killed writer left directly in `folder`. No other may be writing there."""
    for path in folder.glob(f"{UNFINISHED}*"):
        remove(path)


def in_the_way(path: Path) -> InputError:
    return InputError(
        f"{path} is not from a run of vitedge, and one would write there. Move it, or choose "
        "another --out."
    )


def read_text(path: Path, most_bytes: int) -> str:
    """A file that a user saved: UTF-8, or UTF-16 as Windows also writes it."""
    if path.stat().st_size > most_bytes:
        raise InputError(f"{path} is over {most_bytes // 10**6} MB. Is it the right file?")
    content = path.read_bytes()
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeError as error:
        raise InputError(
            f"{path} is not UTF-8 text. Save it as UTF-8, which a spreadsheet calls CSV UTF-8."
        ) from error


def write_text(destination: Path, text: str) -> None:
    with staged(destination) as staging:
        staging.write_text(text, encoding="utf-8")


def _unfinished_beside(path: Path) -> Path:
    return path.with_name(UNFINISHED + uuid.uuid4().hex)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)
