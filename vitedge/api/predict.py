"""`predict`: what the bundle's own script does, from Python."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import groupby
from pathlib import Path
from typing import Unpack

import numpy as np

from vitedge.api.shared.arguments import harness_for, input_files
from vitedge.api.shared.flags import takes_options
from vitedge.api.shared.options import PathLike, PredictOptions
from vitedge.api.shared.running import choose_target, cpu_notice, require_bundle
from vitedge.data.folders import ImageFile, check_readable, image_file
from vitedge.export.artifact import Artifact, open_artifact
from vitedge.runtime.inference.clips import check_sampling
from vitedge.runtime.inference.predictions import Prediction, decode, prediction_from, with_novelty
from vitedge.runtime.inference.stages import Outputs
from vitedge.runtime.inputs.files import is_clip
from vitedge.support.progress import log
from vitedge.targets.harness import Harness


@takes_options
def predict(
    bundle: PathLike, images: PathLike | Sequence[PathLike], **options: Unpack[PredictOptions]
) -> Iterator[Prediction]:
    """Classify images, clips, and those in folders, one at a time.

    A clip gives a `FramePrediction` for every `stride`-th frame, averaged over the last `smooth`
    of them, and then a `ClipPrediction`.
    """
    stride, smooth = options["stride"], options["smooth"]
    check_sampling(stride, smooth)
    artifact = open_artifact(require_bundle(bundle))
    where = choose_target(options, [artifact])
    paths = input_files(images)
    if notice := cpu_notice(str(bundle), artifact, where.engine):
        log.warning(notice)
    return _predictions(artifact, paths, harness_for(where, options), stride, smooth)


def _predictions(
    artifact: Artifact,
    paths: list[Path],
    opening: AbstractContextManager[Harness],
    stride: int,
    smooth: int,
) -> Iterator[Prediction]:
    name, labels = str(artifact.folder), artifact.manifest.labels
    model = artifact.deployable(name, with_self_test=False)
    with opening as harness:
        # Only what is copied needs a hash. A damaged file is met here, where it has its name.
        is_copied = harness.host.name is not None
        inputs = [image_file(path) if is_copied else ImageFile(path, str(path)) for path in paths]
        check_readable(inputs if is_copied else [])
        harness.prepare(name, artifact)
        for are_clips, group in groupby(inputs, lambda each: is_clip(each.path)):
            some = list(group)
            if are_clips:
                done = 0
                for record in harness.classify_clips(name, artifact, some, stride, smooth):
                    yield prediction_from(str(some[done].path), record, labels)
                    done += "frames" in record
            else:
                answers = harness.classify(name, artifact, some)
                for image, row in zip(some, answers, strict=True):
                    best, score, passed, _, logits, novelty, *_ = row
                    outputs = Outputs(np.array(logits, np.float32), novelty)
                    if artifact.manifest.output.gives_one_class:
                        record = {"best": best, "score": score, "passed": passed}
                        record = with_novelty(record, outputs)
                    else:
                        record = decode(model, outputs)
                    yield prediction_from(str(image.path), record, labels)
