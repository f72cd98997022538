"""`report`: saved runs, side by side, in one file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from vitedge.api.arguments import as_path
from vitedge.api.flags import takes_options
from vitedge.api.options import PathLike, PrivacyOptions
from vitedge.measure.results import RESULTS_FILE, load_results
from vitedge.report.formats import FORMATS
from vitedge.report.groups import Run
from vitedge.runtime.manifest import MANIFEST_FILE
from vitedge.support.errors import InputError, first_line
from vitedge.support.files import staged

MAX_RUNS = 50


@takes_options
def write_report(
    runs: PathLike | Sequence[PathLike], out: PathLike, **options: Unpack[PrivacyOptions]
) -> Path:
    """Write `out` as its ending says: .html, .md, .csv, .json, .png or .svg.

    Each run is a run folder, or its `results.json`. Without `images`, a page shows none of them.
    """
    out = as_path(out)
    paths = [as_path(run) for run in ([runs] if isinstance(runs, PathLike) else runs)]
    if out.suffix.lower() not in FORMATS:
        raise InputError(f"--out {out} says no format. End it in {', '.join(FORMATS)}.")
    if not 1 <= len(paths) <= MAX_RUNS:
        raise InputError(f"That is {len(paths)} runs. Give 1 to {MAX_RUNS}.")
    files = {_results_file(path).resolve(): path for path in paths}
    _check_out(out, list(files))
    paths = list(files.values())
    loaded = [Run(str(each), _results_file(each).parent, load_results(each)) for each in paths]
    content = FORMATS[out.suffix.lower()](loaded, options["images"])
    try:
        with staged(out) as staging:
            staging.write_bytes(content)
    except OSError as error:
        raise InputError(
            f"--out {out} cannot be written ({first_line(error)}). Choose another."
        ) from error
    return out


def _results_file(path: Path) -> Path:
    return path / RESULTS_FILE if path.is_dir() else path


def _check_out(out: Path, inputs: list[Path]) -> None:
    if out.is_dir():
        raise InputError(f"--out {out} is a folder. Name a file, such as {out / 'runs.html'}.")
    is_in_bundle = any((folder / MANIFEST_FILE).exists() for folder in out.resolve().parents[:2])
    if out.resolve() in inputs or (out.exists() and (out.name == RESULTS_FILE or is_in_bundle)):
        raise InputError(f"--out {out} is part of a run, and would be lost. Choose another.")
