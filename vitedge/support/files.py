"""Writing outputs so that a half-written one never carries its final name."""

import json
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vitedge.support.errors import InputError

UNFINISHED = ".partial-"


@contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """A free path beside `destination`. What the block writes there is renamed into place."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    staging = _unfinished_beside(destination)
    try:
        yield staging
        staging.replace(destination)
    finally:
        _remove(staging)


def discard(path: Path) -> None:
    """It loses its name first, so that half of it is never taken for the whole."""
    if path.exists():
        _remove(path.rename(_unfinished_beside(path)))


def clear_unfinished(folder: Path) -> None:
    """What a killed writer left directly in `folder`. No other may be writing there."""
    for path in folder.glob(f"{UNFINISHED}*"):
        _remove(path)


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


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)
