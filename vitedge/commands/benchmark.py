"""`benchmark`. A bundle's own file is timed; any other model is exported first."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, Unpack

from vitedge.commands.arguments import (
    as_path,
    choose_target,
    cpu_notice,
    export_as_is,
    harness_for,
    model_spec,
    open_bundles,
)
from vitedge.commands.options import BenchmarkOptions, PathLike, takes_options
from vitedge.data.folders import (
    ImageFile,
    check_readable,
    clips_as_frames,
    require_folder,
    unlabelled_images,
)
from vitedge.data.roles import draw
from vitedge.deploy.artifact import Artifact
from vitedge.measure.results import Timing
from vitedge.measure.timing import sustain, time_models, traffic_of
from vitedge.models.foreign import ForeignModel
from vitedge.models.spec import ModelSpec
from vitedge.report.terminal import print_json, print_timings
from vitedge.runtime.device.timing import MAX_FRAMES, Load
from vitedge.support.messages import InputError, log

if TYPE_CHECKING:
    from vitedge.models.model import Model

MAX_LOAD = {"duration": 86_400, "rate": 10_000, "deadline": 3_600_000}
MAX_FRAME_SIDE, MAX_IMAGES = 8192, 1000


@takes_options
def benchmark(
    models: PathLike | Sequence[PathLike], **options: Unpack[BenchmarkOptions]
) -> list[Timing]:
    """Time `models` in turns. A timm model whose weights cannot be had is timed without them.

    With `duration` seconds, each then runs a camera loop: `rate` frames a second of `frame_size`
    (width, height), each to be decided within `deadline` milliseconds. A model of several stages
    is timed on the images in `data`.
    """
    load, batch_size, weights = _sustained_load(options), options["batch_size"], options["weights"]
    names = [str(models)] if isinstance(models, PathLike) else [str(model) for model in models]
    if not names or (weights is not None and len(names) > 1):
        raise InputError("Name at least one model to time, and exactly one with --weights.")
    specs = [model_spec(name, options) for name in names]
    bundles: list[Artifact | None]
    bundles = [None] * len(names) if specs[0].is_changed else open_bundles(names)
    target, images = choose_target(options, bundles), _images(options, bundles)
    with harness_for(target, options) as harness, TemporaryDirectory() as scratch:
        named = []
        for number, (name, artifact) in enumerate(zip(names, bundles, strict=True)):
            if not artifact:
                folder = Path(scratch, str(number))
                artifact = export_as_is(_load(specs[number]), harness.target, folder)
            if artifact.manifest.deployment.fixed_batch and batch_size != 1:
                raise InputError(f"{name} takes one image at a time. Drop --batch-size.")
            if notice := cpu_notice(name, artifact, harness.engine):
                log.warning(notice)
            named.append((name, artifact))
        engines = [harness.prepare(name, artifact, batch_size) for name, artifact in named]
        traffic = {
            name: traffic_of(name, each, images, harness) for name, each in named if each.inner
        }
        timings = time_models(named, harness, batch_size, options["runs"], traffic)
        for warning in timings[0].warnings:
            log.warning(warning)
        for timing, engine, (name, artifact) in zip(timings, engines, named, strict=True):
            timing.built_engine = engine
            if load:
                timing.sustained = sustain(name, artifact, harness, load, options["frame_size"])
    return timings


def _load(spec: ModelSpec) -> "Model | ForeignModel":
    return spec.load_onnx() if spec.is_onnx else spec.load(or_architecture=True)


def _images(options: BenchmarkOptions, bundles: Sequence[Artifact | None]) -> list[ImageFile]:
    """Only a model of several stages takes a time that depends on what it is shown."""
    staged, data = [each for each in bundles if each and each.inner], as_path(options["data"])
    if staged and options["batch_size"] != 1:
        raise InputError(f"A {staged[0].composition} takes one image at a time. Drop --batch-size.")
    if data:
        require_folder(data, "--data")
    if not (staged and data):
        return []
    images = draw(clips_as_frames(unlabelled_images(data)), MAX_IMAGES)
    check_readable(images, staged[0].manifest.preprocessing)
    return images


def _sustained_load(options: BenchmarkOptions) -> Load | None:
    """A frame's deadline is by default the arrival of the next."""
    duration, rate, deadline = options["duration"], options["rate"], options["deadline"]
    for name, value in {"duration": duration, "rate": rate, "deadline": deadline}.items():
        if value is not None and not 0 < value <= MAX_LOAD[name]:
            raise InputError(f"--{name} is {value:g}. Give above 0, and up to {MAX_LOAD[name]:,}.")
    if duration is None:
        if rate or deadline:
            raise InputError("--rate and --deadline describe a sustained load. Give --duration.")
        return None
    if options["batch_size"] != 1:
        raise InputError("A sustained load takes one frame at a time. Drop --batch-size.")
    if duration * (rate or 0) > MAX_FRAMES:
        raise InputError(f"That is over {MAX_FRAMES:,} frames. Lower --duration or --rate.")
    if not all(1 <= side <= MAX_FRAME_SIDE for side in options["frame_size"]):
        raise InputError(f"--frame-size is out of range. Give sides of 1 to {MAX_FRAME_SIDE}.")
    return Load(duration, rate, deadline or (rate and 1000 / rate))


def benchmark_command(as_json: bool, **given: Any) -> None:
    (print_json if as_json else print_timings)(benchmark(**given))
