"""Posing the task of finding defects from good parts alone: its model, and its images' roles."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

from vitedge.commands.arguments import Inputs
from vitedge.data.folders import ImageFile
from vitedge.data.labels import has_good_name, ok_index
from vitedge.data.layouts import trains_on_one_class
from vitedge.data.roles import THRESHOLD_SHARE, Split, hold_out_alike, never_seen
from vitedge.models.card import Card
from vitedge.models.framing import Framing
from vitedge.models.model import Model
from vitedge.passes.cut import Resize
from vitedge.pipeline.anomaly_step import goods_needed
from vitedge.support.constraints import Constraints
from vitedge.support.messages import InputError, log
from vitedge.tasks.anomaly import DEFECT
from vitedge.tasks.task import ANOMALY

# Defects are small, so a ViT that has a small input gets a larger one.
SMALL_INPUT, ENLARGED = 256, 1.25
MIN_BANKED = 5


def with_inferred_output(inputs: Inputs) -> Inputs:
    """For a model that is to learn the task in the data."""
    is_open = inputs.path and not (inputs.spec.output or inputs.label_column)
    if not (is_open and inputs.path and trains_on_one_class(inputs.path)):
        return inputs
    log.info(
        "The images to train on are all of one class, so they are taken to be good parts, and the "
        "task is to find defects: --output anomaly."
    )
    return replace(inputs, spec=replace(inputs.spec, output=ANOMALY))


def make_detector(model: Model, split: Split, ok_class: str | None, framing: Framing) -> None:
    """It gets its bank when it is exported."""
    own, size = model.network.structure, framing.size
    is_small = model.knows_its_size and max(own.image_size) <= SMALL_INPUT
    if is_small and not (size or model.card.task.has_bank):
        size = Resize.model_construct(scale=ENLARGED).image_size(own)
    name = model.card.labels[0] if model.card.task.has_bank and not ok_class else None
    if not model.card.task.has_bank:
        model.card.preprocessing = Framing(resize="squash").applied_to(model.card.preprocessing)
    model.take_framing(replace(framing, size=size))
    labels = [_good_class(split, ok_class, name), DEFECT]
    if model.card.task.has_bank:
        model.card.labels = labels
    else:
        model.reset_head(labels, ANOMALY)
    model.card.framing_is_assumed, model.card.is_regression = False, False


def _good_class(split: Split, given: str | None, earlier: str | None) -> str:
    if not (names := sorted({image.class_name for image in split.labelled})):
        raise _no_good_parts()
    if given is not None:
        return names[ok_index(given, names, None)]
    usual = [earlier] if earlier in names else [*filter(has_good_name, names)] or names
    if usual[1:]:
        raise InputError(
            f"The good parts could be those of '{usual[0]}' or of '{usual[1]}'. Name their class "
            "with --ok-class."
        )
    return str(usual[0])


def with_roles(split: Split, card: Card, limits: Constraints) -> Split:
    """Only good parts fit. Some are kept to set the threshold, beside any defects."""
    assert limits.max_false_rejects
    goods, defects = _goods_and_defects(split.labelled, card)
    if not goods:
        raise _no_good_parts()
    if limits.max_escape and not defects:
        raise InputError(
            "--max-escape needs labelled defects that do not score, and the training images are "
            "all good. Add a folder of defects beside them, or leave it out."
        )
    needed = goods_needed(limits.max_false_rejects)
    banked, held = hold_out_alike(goods, max(needed, round(THRESHOLD_SHARE * len(goods))))
    if len(held) < needed or len(banked) < MIN_BANKED:
        raise InputError(
            f"It takes {needed} good parts to set a false-reject rate of "
            f"{limits.max_false_rejects:g}, and {MIN_BANKED} others to compare with. Only "
            f"{len(goods)} do not score. Add at least "
            f"{max(needed + MIN_BANKED - len(goods), MIN_BANKED - len(banked), 1)} different "
            "ones to those, or raise --max-false-rejects."
        )
    barred = {image.digest for image in (*held, *defects)}
    return replace(
        split,
        fit=[image for image in split.fit if image.digest not in barred] or banked,
        labelled=banked,
        validation=[*held, *defects],
        score=never_seen(split.score, [card.history]),
        description=f"{split.description} {len(held)} good parts are kept out of the bank, to set "
        "the threshold.",
    )


def _goods_and_defects(images: Sequence[ImageFile], card: Card) -> list[list[ImageFile]]:
    truth = card.truth(images)
    return [[*compress(images, (each == side for each in truth))] for side in (0, 1)]


def _no_good_parts() -> InputError:
    return InputError(
        "An anomaly model needs good parts that do not score. Put them in train/good/ of --data, "
        "or drop --calibration, so that --data is split."
    )
