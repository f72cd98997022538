"""What a student loses against the original: by labels, or else by models that are neither.

A judge has to know the classes from labels of its own. One that learned them from the original
would lack the same examples as the student does, and vouch for its mistakes.
"""

from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from vitedge.models.importers.weights import WeightsUnavailableError
from vitedge.models.loading import load_model
from vitedge.models.model import Model
from vitedge.outputs.kind import OutputKind
from vitedge.outputs.metrics import TOP_1, Metric
from vitedge.outputs.single_label import SINGLE_LABEL
from vitedge.recipe_search.accuracy.by_teacher import estimate_by_metric, estimate_from_losses
from vitedge.recipe_search.accuracy.estimator import Estimate

# For ImageNet's classes, in order of preference. The first two are of no listed student's family.
JUDGES = (
    "convnext_tiny.fb_in1k",
    "swin_tiny_patch4_window7_224.ms_in1k",
    "deit_small_patch16_224.fb_in1k",
    "microsoft/resnet-50",
)
JUDGE_COUNT = 2


def load_judges(original: Model, student: Model) -> list[Model]:
    """None, unless enough can be had that know the classes."""
    parties, judges = {original.card.source.sha256, student.card.source.sha256}, []
    for name in JUDGES if original.card.synsets else ():
        with suppress(WeightsUnavailableError):
            card = (judge := load_model(name)).card
            if not card.has_classes_of(original.card):
                break
            card.take_region(original.card)
            judges += [] if card.source.sha256 in parties else [judge]
        if len(judges) == JUDGE_COUNT:
            return judges
    return []


def loss_by_judges(
    output: OutputKind,
    judges: Sequence[Tensor],
    original: Tensor,
    student: Tensor,
    metric: Metric = TOP_1,
) -> Estimate:
    """All are logits. The mean of the judges' probabilities stands in for the labels."""
    if not metric.counts_right:
        mean = torch.stack([judge.log_softmax(1) for judge in judges]).logsumexp(0)
        return estimate_by_metric(metric, output, original, student, judge=mean)
    lost = [
        SINGLE_LABEL.chance_right(judge, original) - SINGLE_LABEL.chance_right(judge, student)
        for judge in judges
    ]
    return estimate_from_losses(output, torch.stack(lost).mean(0).numpy(), original, student)


def loss_by_labels(
    output: OutputKind, truth: Tensor, original: Tensor, student: Tensor, metric: Metric = TOP_1
) -> Estimate:
    if not metric.counts_right:
        return estimate_by_metric(metric, output, original, student, truth)
    theirs, ours = (output.is_right(each, truth).float() for each in (original, student))
    return estimate_from_losses(output, (theirs - ours).numpy(), original, student)
