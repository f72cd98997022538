"""A linear probe: logistic regression on a frozen model's features."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from vitedge.data.batches import batches
from vitedge.data.folders import ImageFile
from vitedge.data.roles import hold_out
from vitedge.models.model import Model
from vitedge.progress import log, track

BATCH_SIZE = 8
SELECTING_SHARE = 0.2
PENALTIES = (1.0, 0.3, 0.1, 0.03, 0.01, 0.003, 0.001)
PENALTY_WITHOUT_SELECTION = 0.03
MAX_ITERATIONS = 200


def fit_head(model: Model, head: nn.Linear, images: Sequence[ImageFile]) -> None:
    """Fit `head`, the model's last layer. Its penalty is chosen on a split of `images`."""
    images = sorted(images, key=lambda image: image.digest)
    features = _features(model, head, images)
    numbers = {label: index for index, label in enumerate(model.card.labels)}
    truth = torch.tensor([numbers[image.class_name] for image in images])
    # One scale for all: stretching quiet features would amplify the noise that INT8 adds to them.
    centre = features.mean(0)
    scale = (features - centre).square().mean().sqrt().clamp(min=1e-12)
    features = (features - centre) / scale

    held = set(hold_out(images, SELECTING_SHARE, "select")[1])
    is_held = torch.tensor([image in held for image in images])
    penalty = _best_penalty(features, truth, is_held, len(numbers))
    log.info("Fitting the head on %d images, with an L2 penalty of %g.", len(images), penalty)
    weight, bias = logistic_regression(features, truth, len(numbers), penalty)
    head.weight.data = weight / scale
    head.bias.data = bias - head.weight @ centre
    model.card.fitted_on = sorted({*model.card.fitted_on, *(image.digest for image in images)})
    model.card.steps.append({"probe": {"images": len(images), "penalty": penalty}})


@torch.enable_grad()
def logistic_regression(
    features: Tensor, truth: Tensor, classes: int, penalty: float
) -> tuple[Tensor, Tensor]:
    """The weight and bias that minimise mean cross-entropy + penalty / 2 x |weight|^2."""
    weight = torch.zeros(classes, features.shape[1], requires_grad=True)
    bias = torch.zeros(classes, requires_grad=True)
    optimiser = torch.optim.LBFGS(
        [weight, bias], max_iter=MAX_ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        optimiser.zero_grad()
        total = functional.cross_entropy(functional.linear(features, weight, bias), truth)
        total = total + penalty / 2 * weight.square().sum()
        total.backward()
        return total.detach()

    optimiser.step(loss)
    return weight.detach(), bias.detach()


def _best_penalty(features: Tensor, truth: Tensor, is_held: Tensor, classes: int) -> float:
    if not is_held.any() or len(truth[~is_held].unique()) < classes:
        return PENALTY_WITHOUT_SELECTION

    def held_out_loss(penalty: float) -> float:
        weight, bias = logistic_regression(features[~is_held], truth[~is_held], classes, penalty)
        logits = functional.linear(features[is_held], weight, bias)
        return float(functional.cross_entropy(logits, truth[is_held]))

    return min(track(PENALTIES, "Choosing the penalty"), key=held_out_loss)


@torch.no_grad()
def _features(model: Model, head: nn.Linear, images: Sequence[ImageFile]) -> Tensor:
    log.info("Reading the features of %d images.", len(images))
    rows: list[Tensor] = []
    with head.register_forward_pre_hook(lambda _, given: rows.append(given[0].flatten(1).clone())):
        for pixels in batches(images, model.card.preprocessing, BATCH_SIZE, "Reading features"):
            model.network(torch.from_numpy(pixels))
    return torch.cat(rows)
