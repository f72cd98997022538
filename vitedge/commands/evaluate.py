"""`evaluate`. A bundle's own file is run; any other model is exported first."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, Unpack

from vitedge.commands.arguments import (
    Inputs,
    choose_target,
    cpu_notice,
    export_as_is,
    harness_for,
    load_runnable,
    open_bundles,
    take_output_of,
)
from vitedge.commands.options import DataLike, EvaluateOptions, ModelLike, takes_options
from vitedge.data.copies import Grouping
from vitedge.data.folders import ImageFile, check_readable, clips_as_frames, with_bit_depth
from vitedge.data.labels import is_nameless
from vitedge.data.layouts import parts_of
from vitedge.data.roles import draw, never_seen, scoring_images
from vitedge.measure.results import Evaluation
from vitedge.measure.scoring import (
    Scored,
    metric_for,
    score_clips,
    tallies_of,
    warn_of_unknown,
)
from vitedge.measure.weak_scores import warn_of_weak_score
from vitedge.models.card import Card
from vitedge.models.foreign import ForeignModel
from vitedge.report.terminal import print_evaluation, print_json
from vitedge.runtime.composition import check_sampling
from vitedge.runtime.decoding import PASSED_ON
from vitedge.runtime.inputs.files import is_clip
from vitedge.runtime.inputs.preprocessing import Preprocessing
from vitedge.support.messages import InputError, log, recorded_warnings, silenced
from vitedge.tasks import labelling_of
from vitedge.tasks.metrics import METRICS, Metric

if TYPE_CHECKING:
    from vitedge.models.model import Model


@takes_options
def evaluate(model: ModelLike, data: DataLike, **options: Unpack[EvaluateOptions]) -> Evaluation:
    """Score on `data/val`, or on the whole of `data` if it is not split.

    Whatever the model was fitted on is left out. A clip is one answer, from every `stride`-th
    frame.
    """
    check_sampling(options["stride"])
    given = Inputs.of(model, data, options)
    spec, name = given.spec, given.spec.name
    # A bundle's own file is scored with another filter or depth, as a port would run it.
    unfiltered = replace(spec, framing=replace(spec.framing, filter=None, bits=None))
    [artifact] = [None] if unfiltered.is_changed else open_bundles([name])
    if (
        artifact
        and len(spec.classes) == len(labels := artifact.manifest.labels)
        and is_nameless(labels)
    ):
        given = replace(given, spec=replace(spec, classes=()))  # so targets go by their numbers
    opening = harness_for(choose_target(options, [artifact]), options, allow_accuracy_only=True)
    with recorded_warnings() as warnings, opening as harness, TemporaryDirectory() as scratch:
        if artifact:
            images, metric, framing = _checked_images(given, artifact.manifest, options)
        else:
            loaded = load_runnable(spec)
            if own := None if isinstance(loaded, ForeignModel) else loaded:
                _settle_framing(given, own, options)
            images, metric, framing = _checked_images(given, loaded.card, options, own)
            artifact = export_as_is(loaded, harness.target, Path(scratch, "bundle"))
            del loaded, own
        if notice := " ".join(harness.warnings) or cpu_notice(name, artifact, harness.engine):
            log.warning(notice)
        harness.prepare(name, artifact)
        filtered = {"interpolation": spec.framing.filter} if spec.framing.filter else {}
        card = (artifact := artifact.reading(bits=framing.bits, **filtered)).manifest
        if is_clip(images[0].path):
            tallies, video = score_clips(name, artifact, images, harness, options["stride"])
        else:
            tallies, video = tallies_of(name, artifact, images, harness), None
        measured = Scored(card, images, tallies).figures(metric)
        warn_of_weak_score(name, measured, card, images)
        warn_of_unknown(name, card, measured)
    return Evaluation(
        **dict(measured),
        conditions=harness.conditions,
        warnings=given.warnings + warnings,
        video=video,
        passed_on=float(tallies[PASSED_ON].mean()) if artifact.inner and not video else None,
    )


def _settle_framing(given: Inputs, model: "Model", options: EvaluateOptions) -> None:
    """On the training side, if there is one."""
    from vitedge.training.features import (
        is_open,
        settle_framing,  # it needs torch
    )

    card, framing = model.card, given.spec.framing
    if not is_open(model, framing):
        return
    with silenced(), suppress(InputError):
        train, _ = parts_of(
            given.data(card), options["label_column"], labelling_of(card.stated_output)
        )
        if train and (images := clips_as_frames(train.read())):
            take_output_of(images, card)
            card.preprocessing = with_bit_depth(card.preprocessing, images)
            settle_framing(model, framing, images)


def _checked_images(
    given: Inputs, card: Card, options: EvaluateOptions, model: "Model | None" = None
) -> tuple[list[ImageFile], Metric, Preprocessing]:
    """With the metric, and how they are to be read."""
    grouping = Grouping.of(options["group_by"], card.group_by)
    found = scoring_images(
        given.data(card), options["label_column"], labelling_of(card.stated_output), grouping
    )
    take_output_of(images := draw(never_seen(found, [card.history]), options["limit"]), card)
    metric = metric_for(card, images := card.to_score(images), options["metric"])
    if not metric.needs_labels:
        raise InputError(
            "A cosine is to another model's embeddings, and `evaluate` has only one. Give labelled "
            "images for recall@1, or run `vitedge compare ORIGINAL MODEL`."
        )
    # Whole clips keep only their likeliest classes.
    if "clips" not in card.task.supports or metric.name not in METRICS:
        images = clips_as_frames(images, 1)
    framing = replace(card.preprocessing, bits=given.spec.framing.bits or card.preprocessing.bits)
    check_readable(images, framing := with_bit_depth(framing, images))
    given.check_against_own_code(card, images, model)
    return images, metric, framing


def evaluate_command(as_json: bool, **given: Any) -> None:
    (print_json if as_json else print_evaluation)(evaluate(**given))
