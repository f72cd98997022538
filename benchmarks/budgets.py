"""How often a race's winner and its cascade hold their budget on new images.

Each seed splits a task's images anew, half to race on and half to score. The original is ViT-S with
a new head, as ViT-B would take four times as long. It exits 1 if fewer than nine in ten hold.
"""

import sys
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from common import THREADS, data_options, print_markdown, report_goals
from natural_task import PARTS, write_caltech_groups, write_natural_task, write_street_crops

from vitedge.commands.flow import keep_freed_memory
from vitedge.data.folders import ImageFile, labelled_images
from vitedge.data.roles import hold_out, hold_out_to_select
from vitedge.deploy.harness import cpu_harness
from vitedge.models.framing import Framing
from vitedge.models.loading import load_model
from vitedge.recipe_search.cascade import search_cascade
from vitedge.recipe_search.driver import Contest, seconds_per_pass
from vitedge.recipe_search.proposers import load_students
from vitedge.recipe_search.race import Candidate, Deadline
from vitedge.support.constraints import Constraints
from vitedge.training.features import head_inputs
from vitedge.training.heads import fit_head
from vitedge.training.problem import Problem

ORIGINAL, STUDENTS = "vit_small_patch16_224.augreg_in21k_ft_in1k", ["facebook/dinov2-small"]
# Each with its budget, which is wide enough that some cut can hold it.
TASKS = {
    "street-crops": (write_street_crops, 1),
    "steel": (lambda data, _: data / "steel-defects", 1),
    "caltech": (lambda data, _: data / "caltech", 1),
    "caltech-groups": (write_caltech_groups, 3),
    "imagenet-groups": (write_natural_task, 8),
}
SECONDS, SECONDS_FOR_A_CASCADE = 120, 45
HEADINGS = ["Task", "Budget", "Seed", "Model", "Trained", "Estimate", "Bound", "Real drop"]


def main() -> int:
    parser = data_options(__doc__)
    parser.add_argument("--seeds", type=int, default=2)
    given, rows, holds = parser.parse_args(), [], []
    keep_freed_memory()
    for seed, (task, (write, budget)) in product(range(given.seeds), TASKS.items()):
        folder = write(given.data, given.out / task)
        images = [image for part in PARTS for image in labelled_images(folder / part)]
        for name, (found, drop) in raced(*hold_out(images, 0.5, f"seed {seed}"), budget).items():
            figures = (f"{x:.2f}" for x in (found.drop, found.estimate.bound, drop))
            rows.append([task, str(budget), str(seed), name, "Yes" * found.is_trained, *figures])
            holds.append(round(drop, 6) <= budget)
            print(*rows[-1], sep=" | ", flush=True)
    print_markdown(HEADINGS, rows)
    held = np.mean(holds)
    return report_goals({f"nine in ten hold, where {held:.0%} do": held >= 0.9})


def raced(
    given: list[ImageFile], new: list[ImageFile], budget: float
) -> dict[str, tuple[Candidate, float]]:
    """The winner and any cascade, by name, with the points that each loses on the `new` images."""
    (labelled, validation), harness = hold_out_to_select(given), cpu_harness(THREADS)
    original = load_model(ORIGINAL)
    original.reset_head(sorted({image.class_name for image in given}))
    original.take_framing(Framing().for_new_classes())
    fit_head(original, labelled, "balanced")
    truth = torch.tensor(original.card.truth(new))
    before = original.card.task.percent_right(original.head[1](head_inputs(original, new)), truth)
    limits = Constraints(max_drop=budget)
    problem = Problem(labelled, harness.target, labelled, limits, validation=validation)
    with TemporaryDirectory() as scratch:
        contest = Contest(original, problem, harness, Path(scratch))
        contest.one_pass = seconds_per_pass(original, labelled)
        contest.enter(load_students(STUDENTS, original, harness.target), [], False)
        contest.deadline = contest.race.deadline = Deadline(SECONDS)
        single = contest.winner()
        contest.deadline.seconds = contest.deadline.spent + SECONDS_FOR_A_CASCADE
        cascade, drops = search_cascade(contest.race, contest.judge, single, limits), {}
        for name, found in ((single.name, single), ("Its cascade", cascade)):
            if found:
                logits = np.stack([*harness.logits(name, found.file.artifact, new)])
                after = original.card.task.percent_right(torch.from_numpy(logits), truth)
                drops[name] = found, before - after
    return drops


if __name__ == "__main__":
    sys.exit(main())
