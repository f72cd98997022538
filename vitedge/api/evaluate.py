"""`evaluate`. A bundle's own file is run; any other model is exported first."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Unpack

from vitedge.api.arguments import as_path, harness_for, model_spec
from vitedge.api.flags import takes_options
from vitedge.api.options import EvaluateOptions, PathLike
from vitedge.api.running import choose_target, cpu_notice, export_as_is, open_bundles
from vitedge.data.folders import check_readable
from vitedge.data.roles import draw, overlap_warning, scoring_images
from vitedge.data.variety import scoring_warnings
from vitedge.measure.results import Evaluation
from vitedge.measure.scoring import answers_of, score_clips
from vitedge.measure.weak_scores import weak_score_warning
from vitedge.runtime.inference.clips import check_sampling
from vitedge.runtime.inputs.files import is_clip
from vitedge.support.progress import log, recorded_warnings


@takes_options
def evaluate(model: PathLike, data: PathLike, **options: Unpack[EvaluateOptions]) -> Evaluation:
    """Top-1 and top-5 on `data/val`, or on the whole of `data` if it is not split.

    A clip is one answer, from every `stride`-th frame.
    """
    check_sampling(options["stride"])
    name, spec = str(model), model_spec(model, options)
    [artifact] = [None] if spec.is_changed else open_bundles([model])
    target = choose_target(options, [artifact])
    with recorded_warnings() as of_data:
        images = draw(scoring_images(as_path(data), options["label_column"]), options["limit"])
    opening = harness_for(target, options, allow_accuracy_only=True)
    with opening as harness, TemporaryDirectory() as scratch:
        if not artifact:
            loaded = spec.load()
            loaded.card.truth(images)  # refuses unknown classes
            artifact = export_as_is(loaded, harness.target, Path(scratch, "bundle"))
            del loaded
        card = artifact.manifest
        truth = card.truth(images)
        check_readable(images, card.preprocessing)
        notice = " ".join(harness.warnings) or cpu_notice(name, artifact, harness.engine)
        known = [overlap_warning(images, card.fitted_on), *scoring_warnings(images), notice]
        for warning in filter(None, known):
            log.warning(warning)
        harness.prepare(name, artifact)
        if is_clip(images[0].path):
            answers, video = score_clips(name, artifact, images, truth, harness, options["stride"])
        else:
            answers, video = answers_of(name, artifact, images, harness), None
    measured = card.output.metrics(answers, truth, card.labels, card.deployed_gate)
    if weak := weak_score_warning(name, measured, card, images):
        log.warning(weak)
    where, warnings = harness.conditions, list(filter(None, [*of_data, *known, weak]))
    passed_on = float(answers.passed_on.mean()) if artifact.quick and not video else None
    return Evaluation(
        **dict(measured), conditions=where, warnings=warnings, video=video, passed_on=passed_on
    )
