"""`report`: saved runs, side by side, in one file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Unpack

from vitedge.commands.arguments import as_path
from vitedge.commands.options import PathLike, ReportOptions, takes_options
from vitedge.measure.results import RESULTS_FILE, load_results
from vitedge.report.formats import FORMATS, check_out_file, write_out_file
from vitedge.report.groups import Run, as_sent_on
from vitedge.runtime.errors import printable
from vitedge.support.messages import InputError

MAX_RUNS = 50


@takes_options
def write_report(
    runs: PathLike | Sequence[PathLike], out: PathLike, **options: Unpack[ReportOptions]
) -> Path:
    """Write `out` as its ending says: .html, .md, .csv, .json, .png or .svg.

    Each run is a run folder, or its `results.json`. Only with `images` does the file show any
    of them, or name a path.
    """
    out = as_path(out)
    paths = [as_path(run) for run in ([runs] if isinstance(runs, PathLike) else runs)]
    if not 1 <= len(paths) <= MAX_RUNS:
        raise InputError(f"That is {len(paths)} runs. Give 1 to {MAX_RUNS}.")
    files = {_results_file(path).resolve(): path for path in paths}
    check_out_file(out, FORMATS, list(files))
    paths = list(files.values())
    loaded = [Run(str(each), _results_file(each).parent, load_results(each)) for each in paths]
    if not options["images"]:
        loaded = as_sent_on(loaded)
    write_out_file(out, FORMATS[out.suffix.lower()](loaded, options["images"]))
    return out


def _results_file(path: Path) -> Path:
    return path / RESULTS_FILE if path.is_dir() else path


def report_command(**given: Any) -> None:
    print(f"Report: {printable(str(write_report(**given)))}")
