"""What a candidate loses by a metric that is no mean over images, such as macro F1 or mAP."""

import numpy as np
from torch import Tensor

from vitedge.outputs.kind import OutputKind
from vitedge.outputs.metrics import Metric

DRAWS_WITH_LABELS, DRAWS_WITHOUT = 4, 24
GROUPS = 10
# So that a few images on which nothing changed do not pass for proof.
UNSEEN_LOSS = 0.5


def drop_and_error(
    metric: Metric,
    output: OutputKind,
    reference: Tensor,
    logits: Tensor,
    truth: Tensor | None = None,
    judge: Tensor | None = None,
) -> tuple[float, float]:
    """In points. The standard error is that of a delete-a-group jackknife (Kott, 2001).

    Without `truth`, labels are drawn from the probabilities of the `judge`, or else the
    `reference`.
    """
    random, count = np.random.default_rng(0), len(logits)
    before, after, judged = (
        x.numpy() for x in (reference, logits, reference if judge is None else judge)
    )
    places, groups = np.arange(count), min(GROUPS, count)
    own = random.permutation(count) % groups
    subsets = [places, *(places[own != at] for at in range(groups) if groups > 1)]
    drops = []
    for _ in range(DRAWS_WITHOUT if truth is None else DRAWS_WITH_LABELS):
        noise = output.noise(before, random)
        labels = output.draw_truth(judged + noise, random) if truth is None else truth.numpy()
        theirs, ours = (output.outcomes(each + noise, labels, before) for each in (before, after))
        drops.append([metric.points(theirs[rows]) - metric.points(ours[rows]) for rows in subsets])
        if not noise.any():
            break
    drop, *without_each = np.nan_to_num(drops).mean(0)
    error = np.sqrt((groups - 1) * np.var(without_each or [0]))
    unseen = 100 * UNSEEN_LOSS / metric.effective_images(ours) if metric.needs_labels else 0
    return float(drop), float(np.hypot(error, unseen))
