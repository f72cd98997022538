"""What the public functions do with their arguments before anything else."""

from pathlib import Path
from typing import overload

from vitedge.errors import InputError
from vitedge.runtime.sustained import MOST_FRAMES, Load

PathLike = str | Path
MAX_COUNTS = {"threads": 1024, "batch_size": 1024, "runs": 1_000_000}
MAX_LOAD = {"duration": 86_400, "rate": 10_000, "deadline": 3_600_000}
MAX_FRAME_SIDE = 8192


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


def sustained_load(
    duration: float | None,
    rate: float | None,
    deadline: float | None,
    frame_size: tuple[int, int],
    batch_size: int,
) -> Load | None:
    """A frame's deadline is by default the arrival of the next."""
    for name, value in {"duration": duration, "rate": rate, "deadline": deadline}.items():
        if value is not None and not 0 < value <= MAX_LOAD[name]:
            raise InputError(f"--{name} is {value:g}. Give above 0, and up to {MAX_LOAD[name]:,}.")
    if duration is None:
        if rate or deadline:
            raise InputError("--rate and --deadline describe a sustained load. Give --duration.")
        return None
    if batch_size != 1:
        raise InputError("A sustained load takes one frame at a time. Drop --batch-size.")
    if duration * (rate or 0) > MOST_FRAMES:
        raise InputError(f"That is over {MOST_FRAMES:,} frames. Lower --duration or --rate.")
    if not all(1 <= side <= MAX_FRAME_SIDE for side in frame_size):
        raise InputError(f"--frame-size is out of range. Give sides of 1 to {MAX_FRAME_SIDE}.")
    return Load(duration, rate, deadline or (rate and 1000 / rate))
