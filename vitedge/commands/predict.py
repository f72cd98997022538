"""`predict`: what a bundle's own script does, from Python."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, Unpack

from vitedge.commands.arguments import (
    as_path,
    choose_target,
    cpu_notice,
    harness_for,
    input_files,
    require_bundle,
)
from vitedge.commands.options import PathLike, PredictOptions, takes_options
from vitedge.data.folders import ImageFile, check_readable, image_file
from vitedge.deploy.artifact import Artifact, open_artifact
from vitedge.deploy.harness import Harness
from vitedge.runtime.composition import check_sampling
from vitedge.runtime.decoding import Prediction
from vitedge.runtime.inputs.files import is_clip
from vitedge.runtime.predictor import map_folder
from vitedge.support.messages import log


@takes_options
def predict(
    bundle: PathLike, images: PathLike | Sequence[PathLike], **options: Unpack[PredictOptions]
) -> Iterator[Prediction]:
    """Classify images, clips, and those in folders, one at a time.

    A clip gives a `FramePrediction` for every `stride`-th frame, averaged over the last `smooth`
    of them, and then a `ClipPrediction`. Any maps are written in `maps`, if that is
    given, and each prediction's `map` is then the path of its file.
    """
    stride, smooth = options["stride"], options["smooth"]
    check_sampling(stride, smooth)
    artifact = open_artifact(require_bundle(bundle))
    where = choose_target(options, [artifact])
    paths = input_files(images)
    if notice := cpu_notice(str(bundle), artifact, where.engine):
        log.warning(notice)
    maps = map_folder(as_path(options["maps"]), artifact.deployable(str(bundle)))
    found = _predictions(artifact, paths, harness_for(where, options), stride, smooth)
    return (each.with_map_saved(maps) for each in found)


def _predictions(
    artifact: Artifact,
    paths: list[Path],
    opening: AbstractContextManager[Harness],
    stride: int,
    smooth: int,
) -> Iterator[Prediction]:
    decoder = artifact.deployable(name := str(artifact.folder)).decoder
    with opening as harness:
        # Only what is copied needs a hash. A damaged file is met here, where it has its name.
        is_copied = harness.host.name is not None
        inputs = [image_file(path) if is_copied else ImageFile(path, str(path)) for path in paths]
        check_readable(inputs if is_copied else [])
        harness.prepare(name, artifact)
        for are_clips, group in groupby(inputs, lambda each: is_clip(each.path)):
            some, done = list(group), 0
            of_clips = partial(harness.answer_clips, stride=stride, smooth=smooth)
            for outputs in (of_clips if are_clips else harness.answer)(name, artifact, some):
                yield decoder.predict(str(some[done].path), outputs)
                done += "frame" not in outputs


def predict_command(as_json: bool, **given: Any) -> None:
    for prediction in predict(**given):
        print(prediction.as_line(as_json), flush=True)
