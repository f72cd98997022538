"""`pack`: what to copy to the device."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from vitedge.commands.arguments import as_path, require_bundle
from vitedge.commands.options import PackOptions, PathLike, takes_options
from vitedge.deploy.artifact import Artifact, open_artifact
from vitedge.deploy.packs import Pack, Packed, pack_for_python
from vitedge.deploy.packs.cpp import pack_for_cpp
from vitedge.deploy.packs.deepstream import pack_for_deepstream
from vitedge.measure.recommendation import obstacle
from vitedge.measure.results import RESULTS_FILE, load_results
from vitedge.pipeline.run_folder import check_out
from vitedge.report.terminal import print_json
from vitedge.runtime.errors import printable
from vitedge.runtime.manifest import BUNDLE_FOLDER
from vitedge.support.files import contents_of, filling
from vitedge.support.messages import InputError, log, suggestion

MAX_FRAME_SIDE = 16_384


@takes_options
def pack(bundle: PathLike, kind: str, out: PathLike, **options: Unpack[PackOptions]) -> Pack:
    """Write `out` for one `kind` of program: "python", "cpp" or "deepstream".

    A run folder stands for its `bundle/`, unless that must not be shipped. `out` must be new, or
    empty.
    """
    frame_size, out = options["frame_size"], as_path(out)
    for_deepstream = partial(pack_for_deepstream, frame_size=frame_size)
    writers: dict[str, Callable[[Artifact, Path], Packed]] = {
        "python": pack_for_python,
        "cpp": pack_for_cpp,
        "deepstream": for_deepstream,
    }
    if kind not in writers:
        raise InputError(
            f"--for is '{kind}'.{suggestion(kind, writers)} Give one of {', '.join(writers)}."
        )
    if frame_size and kind != "deepstream":
        raise InputError(f"--for {kind} takes frames of any size. Drop --frame-size.")
    if frame_size and not 1 <= min(frame_size) <= max(frame_size) <= MAX_FRAME_SIDE:
        raise InputError(f"--frame-size is out of range. Give sides of 1 to {MAX_FRAME_SIDE} px.")
    source, doubts = require_bundle(as_path(bundle)), _doubts_of_run(as_path(bundle))
    _check_out(out, source)
    artifact = open_artifact(source)
    if artifact.inner and kind != "python":
        raise InputError(
            f"{source} is a {artifact.composition}, and only --for python carries both of its "
            f"stages. For {kind}, pack a single model, such as the run's variants/search-single."
        )
    with filling(out.resolve()) as folder:
        packed = writers[kind](artifact, folder)
        packed.warnings.extend(doubts)
        size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    for warning in packed.warnings:
        log.warning(warning)
    return Pack(kind=kind, bundle=str(source), folder=str(out), size_mb=size / 1e6, **vars(packed))


def _doubts_of_run(given: Path) -> list[str]:
    """Refuse a run whose verdict is against its model. Naming the bundle overrules that."""
    if not (given / RESULTS_FILE).is_file():
        return []
    results = load_results(given)
    chosen, best = results.variant(results.chosen), results.variant(results.recommended)
    why = obstacle(chosen, results.budget) if chosen.accuracy is not None else None
    is_other = best is not chosen and results.decision not in ("ship-nothing", "unproved")
    is_other = is_other and not obstacle(best, results.budget)
    other = [f"The run recommends {given / best.bundle}."] if is_other and best.bundle else []
    if why or results.decision == "ship-nothing":
        fault = f"its model {why}" if why else "it says to ship nothing yet"
        way_out = f"To pack its model all the same, give {given / BUNDLE_FOLDER}."
        raise InputError(" ".join([f"{given} is not to be shipped, as {fault}.", *other, way_out]))
    if results.decision == "unproved":
        return [f"The test images of {given} were too few to tell whether to ship it.", *other]
    return other


def _check_out(out: Path, bundle: Path) -> None:
    """A pack is there to be edited, so none is ever written over."""
    check_out(out)
    if out.exists() and contents_of(out):
        raise InputError(f"--out {out} is in use. Give a new folder, or remove that one.")
    if out.resolve().is_relative_to(bundle.resolve()):
        raise InputError(f"--out {out} is inside the bundle. Choose another.")


def pack_command(as_json: bool, **given: Any) -> None:
    made = pack(**given)
    if as_json:
        print_json(made)
    else:
        print(printable(f"Packed {made.bundle} into {made.folder}: {made.size_mb:.1f} MB."))
        print(made.next_step)
