"""An --out that is a single file."""

from collections.abc import Collection, Sequence
from pathlib import Path

from vitedge.measure.results import RESULTS_FILE
from vitedge.pipeline.run_entries import REPORT_FILE
from vitedge.runtime.inputs.own_outputs import is_bundle
from vitedge.support.errors import InputError, first_line
from vitedge.support.files import staged


def check_out_file(out: Path, endings: Collection[str], inputs: Sequence[Path]) -> None:
    """`inputs` are files that are read, and folders of models."""
    if out.is_dir():
        raise InputError(f"--out {out} is a folder. Name a file, such as {out / 'report.html'}.")
    if out.suffix.lower() not in endings:
        raise InputError(f"--out {out} says no format. End it in {', '.join(endings)}.")
    existing = next(folder for folder in out.absolute().parents if folder.exists())
    if not existing.is_dir():
        raise InputError(f"--out {out} cannot be written: {existing} is a file. Choose another.")
    real, read = out.resolve(), [path.resolve() for path in inputs]
    is_of_a_model = real.parent in read and (
        real.name == REPORT_FILE or (real.parent / "config.json").exists()
    )
    is_of_a_run = out.name == RESULTS_FILE or any(map(is_bundle, real.parents[:3]))
    if out.exists() and (real in read or is_of_a_model or is_of_a_run):
        raise InputError(
            f"--out {out} is an input or part of a run, and would be lost. Choose another."
        )


def write_out_file(out: Path, content: bytes) -> None:
    try:
        with staged(out) as staging:
            staging.write_bytes(content)
    except OSError as error:
        raise InputError(
            f"--out {out} cannot be written ({first_line(error)}). Choose another."
        ) from error
