"""`benchmark`. A bundle's own file is timed; any other model is exported first."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Unpack

from vitedge.api.shared.arguments import as_path, harness_for, model_spec
from vitedge.api.shared.flags import takes_options
from vitedge.api.shared.options import BenchmarkOptions, PathLike
from vitedge.api.shared.running import choose_target, cpu_notice, export_as_is, open_bundles
from vitedge.data.clip_frames import clips_as_frames
from vitedge.data.folders import ImageFile, check_readable, require_folder, unlabelled_images
from vitedge.data.roles import draw
from vitedge.export.artifact import Artifact
from vitedge.measure.cascades import Traffic
from vitedge.measure.latency import sustain, time_models
from vitedge.measure.results import Timing
from vitedge.measure.scoring import answers_of
from vitedge.models.foreign import ForeignModel
from vitedge.models.spec import ModelSpec
from vitedge.runtime.device.sustained import MAX_FRAMES, Load
from vitedge.support.errors import InputError
from vitedge.support.progress import log
from vitedge.targets.harness import Harness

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
    (width, height), each to be decided within `deadline` milliseconds. A cascade is timed on the
    images in `data`.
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
            name: _traffic(name, each, images, harness) for name, each in named if each.quick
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
    """Those that cascades are timed on. No other model's time depends on what it is shown."""
    cascades, data = [each for each in bundles if each and each.quick], as_path(options["data"])
    if cascades and options["batch_size"] != 1:
        raise InputError("A cascade takes one image at a time. Drop --batch-size.")
    if data:
        require_folder(data, "--data")
    if not (cascades and data):
        return []
    images = draw(clips_as_frames(unlabelled_images(data)), MAX_IMAGES)
    check_readable(images, cascades[0].manifest.preprocessing)
    return images


def _traffic(name: str, cascade: Artifact, images: list[ImageFile], harness: Harness) -> Traffic:
    if images:
        return Traffic.of(images, answers_of(name, cascade, images, harness))
    if (share := cascade.manifest.recipe["cascade"].get("passed_on")) is None:
        raise InputError(f"{name} is a cascade, whose time depends on the images. Give --data DIR.")
    log.warning(
        "%s is a cascade. It is timed as passing on %.0f%% of the images, as it did in its search. "
        "Give --data DIR to time it on your own.",
        *(name, 100 * share),
    )
    return Traffic(share)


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
