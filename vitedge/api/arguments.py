"""What the public functions do with their arguments before anything else."""

from pathlib import Path
from typing import overload

from vitedge.errors import InputError

PathLike = str | Path
MAX_COUNTS = {"threads": 1024, "batch_size": 1024, "runs": 1_000_000}


@overload
def as_path(given: PathLike) -> Path: ...
@overload
def as_path(given: None) -> None: ...
def as_path(given: PathLike | None) -> Path | None:
    return None if given is None else Path(given).expanduser()


def check_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        most = MAX_COUNTS.get(name)
        if count is not None and not 1 <= count <= (most or count):
            wanted = f"1 to {most:,}" if most else "1 or more"
            raise InputError(f"--{name.replace('_', '-')} is {count}. Give {wanted}.")
