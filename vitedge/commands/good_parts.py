"""Posing the task of finding defects from good parts alone: inferring it, and making its model."""

from dataclasses import replace

from vitedge.commands.arguments import Inputs
from vitedge.data.labels import has_good_name, ok_index
from vitedge.data.layouts import trains_on_one_class
from vitedge.data.roles import Split
from vitedge.models.framing import Framing
from vitedge.models.model import Model
from vitedge.passes.cut import Resize
from vitedge.pipeline.anomaly_step import no_good_parts
from vitedge.support.messages import InputError, log
from vitedge.tasks.anomaly import DEFECT
from vitedge.tasks.task import ANOMALY

# Defects are small, so a ViT that has a small input gets a larger one.
SMALL_INPUT, ENLARGED = 256, 1.25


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
    card, own, size = model.card, model.network.structure, framing.size
    if card.output_kind == ANOMALY:
        card.labels = [_good_class(split, ok_class, card.labels[0]), DEFECT]
        model.take_framing(framing)
    else:
        if model.knows_its_size and max(own.image_size) <= SMALL_INPUT:
            size = size or Resize.model_construct(scale=ENLARGED).image_size(own)
        card.preprocessing = Framing(resize="squash").applied_to(card.preprocessing)
        model.take_framing(replace(framing, size=size))
        model.reset_head([_good_class(split, ok_class, None), DEFECT], ANOMALY)
    card.framing_is_assumed, card.is_regression = False, False


def _good_class(split: Split, given: str | None, earlier: str | None) -> str:
    if not (names := sorted({image.class_name for image in split.labelled})):
        raise no_good_parts()
    if given is not None:
        return names[ok_index(given, names, None)]
    usual = [earlier] if earlier in names else [*filter(has_good_name, names)] or names
    if usual[1:]:
        raise InputError(
            f"The good parts could be those of '{usual[0]}' or of '{usual[1]}'. Name their class "
            "with --ok-class."
        )
    return str(usual[0])
