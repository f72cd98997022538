"""How often the estimate that needs no labels holds for students and cascades, by the labels.

ViT-B is the original. The estimate is made from draws of the scoring photos with their labels
hidden, and from the calibration photos, which the models were trained on. --out keeps answers.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from common import MODEL, data_options, print_markdown
from torch import Tensor

from vitedge.data.folders import ImageFile, labelled_images, unlabelled_images
from vitedge.models.loading import load_model
from vitedge.models.model import Model
from vitedge.recipe_search.estimator import (
    JUDGE_COUNT,
    JUDGES,
    MARGIN,
    Anchor,
    Estimate,
    Estimator,
    loss_by_judges,
)
from vitedge.runtime.decoding import confidence
from vitedge.support.constraints import Constraints
from vitedge.tasks.metrics import TOP_1
from vitedge.training.features import logits_of

SMALL = "vit_small_patch16_224.augreg_in21k_ft_in1k"
ORIGINAL, JUDGED, QUICK = "ViT-B", "ViT-S", "MobileNetV3"
STUDENTS = {
    JUDGED: (SMALL, 224),
    "ViT-S at 192 px": (SMALL, 192),
    "ViT-Ti": ("vit_tiny_patch16_224.augreg_in21k_ft_in1k", 224),
    "EfficientNet-B0": ("efficientnet_b0.ra_in1k", 224),
    QUICK: ("mobilenetv3_large_100.ra_in1k", 224),
}
MODELS = {
    ORIGINAL: (MODEL, 224),
    **STUDENTS,
    **{name: (name, 224) for name in JUDGES[:JUDGE_COUNT]},
}
CASCADES = (JUDGED, 0.2), (JUDGED, 0.4), (JUDGED, 0.6), (ORIGINAL, 0.4)
DRAWS, IMAGES_PER_DRAW = 50, 1000
HEADINGS = ["Candidate", "Loss by labels", "By the original alone", "Our estimate", "Our bound"]
HEADINGS += ["Bound holds", "Bound from training photos"]


def main() -> None:
    given = data_options(__doc__).parse_args()
    original, images = load_model(MODEL), labelled_images(given.data / "imagenet-val")
    unseen = answers(images, given.out / "val")
    seen = answers(
        unlabelled_images(given.data / "imagenet-calibration"), given.out / "calibration"
    )
    truth, output = torch.tensor(original.card.truth(images)), original.card.task
    draws = np.random.default_rng(0).integers(len(images), size=(DRAWS, IMAGES_PER_DRAW))
    drawn = [estimates(original, {name: unseen[name][at] for name in unseen}) for at in draws]
    alone, misled = estimates(original, unseen, with_judges=False), estimates(original, seen)
    top1, rows = output.percent_right(unseen[ORIGINAL], truth), []
    for name, logits in candidates(unseen).items():
        loss = top1 - output.percent_right(logits, truth)
        drops, bounds = np.array([(each[name].drop, each[name].bound) for each in drawn]).T
        figures = [f"{each:.2f}" for each in (loss, alone[name].drop, drops.mean(), bounds.mean())]
        rows.append([name, *figures, f"{(bounds >= loss).mean():.0%}", f"{misled[name].bound:.2f}"])
    print_markdown(HEADINGS, rows)


def answers(images: Sequence[ImageFile], folder: Path) -> dict[str, Tensor]:
    folder.mkdir(parents=True, exist_ok=True)
    for name, (source, side) in MODELS.items():
        if not (file := folder / f"{name}.pt").exists():
            (model := load_model(source)).resize((side, side))
            torch.save(logits_of(model, images), file)
    return {name: torch.load(folder / f"{name}.pt") for name in MODELS}


def candidates(logits: dict[str, Tensor]) -> dict[str, Tensor]:
    found, sureness = {name: logits[name] for name in STUDENTS}, confidence(logits[QUICK].numpy())
    for last, threshold in CASCADES:
        is_unsure = torch.from_numpy(sureness < threshold)[:, None]
        name = f"{QUICK}, then {last} below {threshold}"
        found[name] = logits[last].where(is_unsure, logits[QUICK])
    return found


def estimates(
    original: Model, logits: dict[str, Tensor], with_judges: bool = True
) -> dict[str, Estimate]:
    rows, student = range(len(logits[ORIGINAL])), logits[JUDGED]
    estimate = Estimator(original.card, logits[ORIGINAL], None, len(rows), Constraints(max_drop=1))
    if with_judges:
        panel = [logits[name] for name in JUDGES[:JUDGE_COUNT]]
        drop, error = loss_by_judges(TOP_1, original.card.task, panel, logits[ORIGINAL], student)
        estimate.anchor = Anchor(student, Estimate(drop, drop + MARGIN * error))
    return {name: estimate(each, rows) for name, each in candidates(logits).items()}


if __name__ == "__main__":
    main()
