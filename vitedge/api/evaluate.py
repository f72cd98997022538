"""`evaluate`. A bundle's own file is run; any other model is exported first."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Unpack

from vitedge.api.shared.arguments import Inputs, harness_for, take_output_of
from vitedge.api.shared.flags import takes_options
from vitedge.api.shared.options import DataLike, EvaluateOptions, ModelLike
from vitedge.api.shared.running import (
    choose_target,
    cpu_notice,
    export_as_is,
    knows_its_size,
    load_runnable,
    open_bundles,
)
from vitedge.data.clip_frames import clips_as_frames
from vitedge.data.folders import ImageFile, check_readable
from vitedge.data.labels import is_nameless
from vitedge.data.roles import draw, overlap_warning, scoring_images
from vitedge.data.variety import scoring_warnings
from vitedge.measure.accuracy import Scored, metric_for
from vitedge.measure.results import Evaluation
from vitedge.measure.scoring import answers_of, score_clips
from vitedge.measure.unknown_rate import unknown_rate_warning
from vitedge.measure.weak_scores import weak_score_warning
from vitedge.models.card import Card
from vitedge.outputs.metrics import METRICS, Metric
from vitedge.runtime.inference.clips import check_sampling
from vitedge.runtime.inputs.files import is_clip
from vitedge.support.errors import InputError
from vitedge.support.progress import log, recorded_warnings


@takes_options
def evaluate(model: ModelLike, data: DataLike, **options: Unpack[EvaluateOptions]) -> Evaluation:
    """Score on `data/val`, or on the whole of `data` if it is not split.

    A clip is one answer, from every `stride`-th frame.
    """
    check_sampling(options["stride"])
    given = Inputs.of(model, data, options)
    spec, name = given.spec, given.spec.name
    # A bundle's own file is scored with another filter, as a port would run it.
    unfiltered = replace(spec, framing=replace(spec.framing, filter=None))
    [artifact] = [None] if unfiltered.is_changed else open_bundles([name])
    if (
        artifact
        and len(spec.classes) == len(labels := artifact.manifest.labels)
        and is_nameless(labels)
    ):
        given = replace(given, spec=replace(spec, classes=()))  # so targets go by their numbers
    opening = harness_for(choose_target(options, [artifact]), options, allow_accuracy_only=True)
    with opening as harness, TemporaryDirectory() as scratch:
        if artifact:
            images, metric, of_data = _checked_images(given, artifact.manifest, options, True)
        else:
            loaded = load_runnable(spec)
            images, metric, of_data = _checked_images(
                given, loaded.card, options, knows_its_size(loaded)
            )
            with recorded_warnings() as of_export:
                artifact = export_as_is(loaded, harness.target, Path(scratch, "bundle"))
            of_data += of_export
            del loaded
        card = artifact.manifest
        notice = " ".join(harness.warnings) or cpu_notice(name, artifact, harness.engine)
        known = [overlap_warning(images, card.fitted_on), *scoring_warnings(images), notice]
        for warning in filter(None, known):
            log.warning(warning)
        harness.prepare(name, artifact)
        if spec.framing.filter:
            artifact = artifact.with_filter(spec.framing.filter)
        if is_clip(images[0].path):
            truth, stride = card.truth(images), options["stride"]
            answers, video = score_clips(name, artifact, images, truth, harness, stride)
        else:
            answers, video = answers_of(name, artifact, images, harness), None
    measured = Scored(card, images, answers).figures(metric)
    weak = weak_score_warning(name, measured, card, images)
    of_scores = list(filter(None, [weak, unknown_rate_warning(name, card, measured.unknown)]))
    for warning in of_scores:
        log.warning(warning)
    where, warnings = harness.conditions, list(filter(None, [*of_data, *known, *of_scores]))
    passed_on = float(answers.passed_on.mean()) if artifact.quick and not video else None
    return Evaluation(
        **dict(measured), conditions=where, warnings=warnings, video=video, passed_on=passed_on
    )


def _checked_images(
    given: Inputs, card: Card, options: EvaluateOptions, size_is_known: bool
) -> tuple[list[ImageFile], Metric, list[str]]:
    """With the metric, and the warnings that were logged."""
    with recorded_warnings() as warnings:
        found = scoring_images(given.data(card), options["label_column"], card.stated_output)
    take_output_of(images := draw(found, options["limit"]), card)
    metric = metric_for(card, images, options["metric"])
    if not metric.needs_labels:
        raise InputError(
            "A cosine is to another model's embeddings, and `evaluate` has only one. Give labelled "
            "images for recall@1, or run `vitedge compare ORIGINAL MODEL`."
        )
    # Whole clips keep only their likeliest classes.
    if not card.output.gives_one_class or metric.name not in METRICS:
        images = clips_as_frames(images, 1)
    check_readable(images, card.preprocessing)
    return images, metric, warnings + given.check_framing(card, images, size_is_known)
