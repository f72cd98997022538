"""What each way of cutting a ViT costs, on top of the token merging of the recipe `balanced`.

The cost is the divergence from the original, in float, on calibration photos that no pass read.
"""

import copy
import time

from common import options, print_markdown

from vitedge.commands.flow import keep_freed_memory
from vitedge.data.folders import unlabelled_images
from vitedge.deploy.targets import find_target
from vitedge.models.loading import load_model
from vitedge.models.model import Model
from vitedge.models.network import linear_from
from vitedge.passes.base import Pass
from vitedge.passes.calibration import Calibration, CalibrationImages
from vitedge.passes.cut import ReduceTokens
from vitedge.passes.low_rank import LowRank
from vitedge.passes.prune import PruneHeads, PruneMlp, input_covariances
from vitedge.passes.teach import Distill
from vitedge.pipeline.build import apply_recipe, context_for
from vitedge.pipeline.recipe import Recipe, load_recipe
from vitedge.training.features import logits_of
from vitedge.training.problem import Problem

HELD_OUT, RANKING_IMAGES = 160, 16
FEWER_TOKENS = ReduceTokens(keep=[1, 1, 0.76, 0.76, 0.58, 0.58, 0.36, 0.36, 0.21, 0.21, 0.12])
CUTS: dict[str, list[Pass]] = {
    "Nothing more": [],
    "Fewer tokens": [FEWER_TOKENS],
    "Fewer heads and units": [PruneHeads(ratio=0.1), PruneMlp(ratio=0.1)],
    "`low_rank`": [LowRank(ratio=0.15)],
}
DISTILLATIONS = Distill(images=400, epochs=1), Distill(epochs=3)


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("--distill", action="store_true", help="also train after `low_rank`")
    given = parser.parse_args()
    keep_freed_memory()
    order = CalibrationImages(unlabelled_images(given.calibration), Calibration()).order
    problem, held = Problem(order[HELD_OUT:], find_target("onnxruntime")), order[:HELD_OUT]
    original, merging = load_model(given.model), load_recipe("balanced").passes[0]
    reference, rows = logits_of(original, held), []
    whole = original.vit.structure.macs(trimmed=True)

    def add(name: str, model: Model, macs: int, started: float) -> None:
        minutes = (time.perf_counter() - started) / 60
        divergence = original.card.task.divergence(reference, logits_of(model, held)).mean()
        rows.append([name, f"{macs / whole:.1%}", f"{divergence:.4f}", f"{minutes:.1f}"])

    cuts = dict(CUTS)
    for each in DISTILLATIONS if given.distill else ():
        name = f"`low_rank`, then {each.epochs} x {each.images or len(problem.images)} images"
        cuts[name] = [*CUTS["`low_rank`"], each]
    for name, steps in cuts.items():
        model, started = copy.deepcopy(original), time.perf_counter()
        apply_recipe(problem, model, Recipe("cut", (merging, *steps)))
        add(name, model, model.vit.structure.macs(trimmed=True), started)
    started = time.perf_counter()
    apply_recipe(problem, merged := copy.deepcopy(original), Recipe("merged", (merging,)))
    add("One block's attention", *without_attention(merged, problem), started)
    print_markdown(["Cut", "Multiplications left", "Divergence", "Minutes"], rows)


def without_attention(model: Model, problem: Problem) -> tuple[Model, int]:
    """The attention that is missed least gives only its mean. Also the work that is then left."""
    context = context_for(problem, model, Recipe("means", (), Calibration(pruning_images=32)))
    blocks, shape = model.vit.blocks, model.vit.structure
    covariances = input_covariances(model, [block.proj for block in blocks], context, "heads")
    trials = {}
    # A block that merges tokens needs its attention to choose them.
    for index in (at for at, block in enumerate(blocks[:-1]) if not block.reduction):
        trials[index], layer = copy.deepcopy(model), blocks[index].proj
        mean = layer(covariances[index].mean)
        trials[index].vit.blocks[index].proj = linear_from(0 * layer.weight, mean)
    few = context.images.order[-RANKING_IMAGES:]
    answers, divergence = logits_of(model, few), model.card.task.divergence
    best = min(trials, key=lambda at: float(divergence(answers, logits_of(trials[at], few)).mean()))
    left = list(shape.blocks)
    left[best] = left[best].model_copy(update={"heads": 0})
    return trials[best], shape.model_copy(update={"blocks": tuple(left)}).macs(trimmed=True)


if __name__ == "__main__":
    main()
