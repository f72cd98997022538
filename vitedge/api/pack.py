"""`pack`: what to copy to the device."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Unpack

from vitedge.api.shared.arguments import as_path
from vitedge.api.shared.flags import takes_options
from vitedge.api.shared.options import PackOptions, PathLike
from vitedge.api.shared.running import require_bundle
from vitedge.export.artifact import Artifact, open_artifact
from vitedge.measure.results import RESULTS_FILE, load_results
from vitedge.packs.contents import Pack, Packed, pack_for_python
from vitedge.packs.cpp import pack_for_cpp
from vitedge.packs.deepstream import pack_for_deepstream
from vitedge.pipeline.run_folder import check_out
from vitedge.support.errors import InputError, suggestion
from vitedge.support.files import staged
from vitedge.support.progress import log

MAX_FRAME_SIDE = 16_384


@takes_options
def pack(bundle: PathLike, kind: str, out: PathLike, **options: Unpack[PackOptions]) -> Pack:
    """Write `out` for one `kind` of program: "python", "cpp" or "deepstream".

    Of a run folder, it takes the model that the verdict recommends. `out` must be new, or empty.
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
    source = _recommended(as_path(bundle))
    _check_out(out, source)
    artifact = open_artifact(source)
    with staged(out.resolve()) as folder:
        folder.mkdir()
        packed = writers[kind](artifact, folder)
        size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
        if out.exists():
            out.resolve().rmdir()
    for warning in packed.warnings:
        log.warning(warning)
    return Pack(kind=kind, bundle=str(source), folder=str(out), size_mb=size / 1e6, **vars(packed))


def _recommended(given: Path) -> Path:
    if not (given / RESULTS_FILE).is_file():
        return require_bundle(given)
    results = load_results(given)
    best = results.variant(results.recommended)
    if best.bundle and best.name != results.chosen:
        log.info("The run recommends %s. For %s, give its bundle/.", best.name, results.chosen)
    return require_bundle(given / (best.bundle or ""))


def _check_out(out: Path, bundle: Path) -> None:
    """A pack is there to be edited, so none is ever written over."""
    check_out(out)
    if out.exists() and (any(out.iterdir()) or out.samefile(".")):
        raise InputError(f"--out {out} is in use. Give a new folder, or remove that one.")
    if out.resolve().is_relative_to(bundle.resolve()):
        raise InputError(f"--out {out} is inside the bundle. Choose another.")
