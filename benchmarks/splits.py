"""How often the bound with labels holds, for one model and for a cascade, over many splits.

Whole races are too slow to repeat so often. So each backbone reads Caltech's training images once.
Each split then fits heads on one half, picks by the search's rules, and counts on the other half.
"""

import sys
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import torch
from common import MODEL, data_options, print_markdown, report_goals
from natural_task import CALTECH_GROUPS
from torch import Tensor

from vitedge.data.folders import ImageFile, labelled_images
from vitedge.data.roles import hold_out
from vitedge.models.card import Card
from vitedge.models.framing import Framing
from vitedge.models.loading import load_model
from vitedge.models.model import Answers
from vitedge.recipe_search.cascade import pair
from vitedge.recipe_search.estimator import Estimator
from vitedge.recipe_search.race import allowed_in_float
from vitedge.support.constraints import Constraints
from vitedge.training.features import head_inputs
from vitedge.training.heads import examples_of, solve

STUDENTS = [("facebook/dinov2-small", side) for side in (98, 112, 126, 140, 154, 182)]
ORIGINAL, QUICK = (MODEL, 224), ("mobilenetv3_large_100.ra_in1k", 160)
BUDGETS, SPLITS = (1, 2, 3), 50
HEADINGS = ["Task", "Budget", "Splits with a winner", "One model holds", "Its cascade holds"]


@dataclass(frozen=True)
class Stage:
    """Its `answers` are held out, and its work stands in for its `milliseconds`."""

    answers: Tensor
    new_answers: Tensor
    milliseconds: float


def main() -> int:
    images = labelled_images(data_options(__doc__).parse_args().data / "caltech/train")
    features, gmacs = {}, {}
    for name, side in (*STUDENTS, QUICK, ORIGINAL):
        (model := load_model(name)).reset_head(sorted({image.class_name for image in images}))
        model.take_framing(Framing().for_new_classes())
        model.resize((side, side))
        features[name, side], gmacs[name, side] = head_inputs(model, images), model.gmacs()
    groups = {name: group for group, names in CALTECH_GROUPS.items() for name in names.split()}
    grouped = [
        replace(x, class_name=groups[x.class_name]) for x in images if x.class_name in groups
    ]
    rows, held = {image.path: row for row, image in enumerate(images)}, defaultdict(list)
    tasks = {"caltech": images, "caltech-groups": grouped}
    for (task, own), seed in product(tasks.items(), range(SPLITS)):
        model.reset_head(sorted({image.class_name for image in own}))
        halves, stages = hold_out(own, 0.5, f"seed {seed}"), {}
        examples = examples_of(model.card, halves[0], Answers(), "balanced")
        for key, each in features.items():
            given, new = (each[[rows[image.path] for image in half]] for half in halves)
            head = solve(given, examples)
            stages[key] = Stage(head.held_out, new @ head.weight.T + head.bias, gmacs[key])
        for budget in BUDGETS:
            if drops := real_drops(model.card, stages, halves, budget):
                held[task, budget].append([round(drop, 6) <= budget for drop in drops])
    held["all", ""] = [split for splits in held.values() for split in splits]
    table = [
        [task, str(budget), str(len(splits)), *(f"{x:.0%}" for x in np.mean(splits, 0))]
        for (task, budget), splits in sorted(held.items(), key=lambda x: (x[0][0] == "all", x[0]))
    ]
    print_markdown(HEADINGS, table)
    single, cascade = np.mean(held["all", ""], 0) >= 0.9
    return report_goals({"nine models in ten hold": single, "nine cascades in ten hold": cascade})


def real_drops(
    card: Card, stages: dict, halves: tuple[list[ImageFile], list[ImageFile]], budget: float
) -> list[float]:
    """On the new half: of the fastest student that seems to hold the budget, and of its cascade."""
    truth, new_truth = (torch.tensor(card.truth(half)) for half in halves)
    original, quick, rows = stages[ORIGINAL], stages[QUICK], range(len(truth))
    estimate = Estimator(card, original.answers, truth, len(rows), Constraints(max_drop=budget))
    for single in map(stages.get, STUDENTS):
        if estimate(single.answers, rows).bound <= allowed_in_float(budget):
            both = single.new_answers
            if found := pair(quick, single, estimate, budget):
                new = {
                    role: replace(stage, answers=stage.new_answers)
                    for role, stage in (("quick", quick), ("last", single))
                }
                both = replace(found, **new).answers()
            before, *after = (
                card.task.percent_right(each, new_truth)
                for each in (original.new_answers, single.new_answers, both)
            )
            return [before - each for each in after]
    return []


if __name__ == "__main__":
    sys.exit(main())
