"""The user's own module as the oracle: the same real files must get the same answers from ours.

Each export then proves that the bundle's file answers as our model does.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from scipy.special import expit, softmax

from vitedge.data.folders import ImageFile
from vitedge.data.labels import matching_outputs
from vitedge.models.importers.from_module import OnPixels, plain_copy
from vitedge.models.model import Model
from vitedge.models.spec import ModelSpec
from vitedge.objects.reading import trials_of
from vitedge.objects.transforms import Trial
from vitedge.runtime.output_kinds import CLASSES
from vitedge.support.errors import InputError, first_line

# Of a chance, or of a unit vector. From the same pixels, and from those that each side prepares.
MAX_APART, MAX_APART_FROM_FILES = 0.01, 0.1
NEARLY_ALL = 0.85


def check_answers(
    spec: ModelSpec,
    model: Model,
    trials: list[Trial] | None,
    images: Sequence[ImageFile],
    target_names: Sequence[str],
) -> None:
    """Without `trials` of the user's own preparing, both get our pixels."""
    card = model.card
    framing = replace(card.preprocessing, roi=None) if trials else card.preprocessing
    trials = trials or trials_of(framing.apply, images, framing)
    if trials[0].pixels.shape[1:] != framing.size:
        return  # the user has asked for a model of another size
    theirs = _run_theirs(spec, pixels := np.stack([each.pixels for each in trials]))
    same, own = (
        _run(model.network, each)
        for each in (
            pixels.repeat(3 // pixels.shape[1], 1),
            np.stack([framing.apply(x.picture) for x in trials]),
        )
    )
    if theirs is None or (card.is_embedding and spec.output):
        return  # its classifier may have been dropped
    expected = _scores(theirs, model, may_be_chances=True)
    apart, from_files = (abs(_scores(x, model) - expected).max(1) for x in (same, own))
    if apart.max() > MAX_APART:
        raise InputError(
            f"On {trials[apart.argmax()].name}, a score of {spec.name} is {apart.max():.2f} from "
            "that of our copy of it, from the same pixels. What it does must not depend on the "
            "pixels' values or on chance, and it must end in logits or in chances."
        )
    if np.median(from_files) > MAX_APART_FROM_FILES:
        raise InputError(
            f"On {trials[from_files.argmax()].name}, a score of {spec.name} is "
            f"{from_files.max():.2f} from the bundle's. They part in the preprocessing, whose "
            "small differences this model magnifies. Resize with Pillow, as the bundle does."
        )
    if card.output_kind == CLASSES:
        _check_class_order(spec, model, trials, expected.argmax(1), target_names)


def _run_theirs(spec: ModelSpec, pixels: np.ndarray) -> np.ndarray | None:
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        module, errors = plain_copy(spec.module, spec.weights), []
        for takes_grey in (False, True):
            try:
                return _run(OnPixels(module, takes_grey), pixels)
            except Exception as error:  # it is the user's code
                errors.append(error)
    if spec.framing.size:
        return None  # it runs only at its own size, and ours has been resized
    raise InputError(f"{spec.name} does not run on real images ({first_line(errors[0])}).")


@torch.no_grad()
def _run(module: torch.nn.Module, pixels: np.ndarray) -> np.ndarray:
    return np.asarray(module(torch.tensor(pixels, dtype=torch.float32)), np.float64)


def _scores(outputs: np.ndarray, model: Model, may_be_chances: bool = False) -> np.ndarray:
    """As the bundle gives them. A module's own outputs may be those already."""
    card = model.card
    if card.is_embedding:
        return np.asarray(outputs / np.linalg.norm(outputs, axis=1, keepdims=True).clip(1e-12))
    are_chances = may_be_chances and card.ended_in_activation and outputs.min() >= 0
    if card.output_kind != CLASSES:
        return outputs if are_chances else expit(outputs)
    shares = outputs / outputs.sum(1, keepdims=True) if are_chances else softmax(outputs, 1)
    return np.asarray(shares)


def _check_class_order(
    spec: ModelSpec, model: Model, trials: list[Trial], outputs: np.ndarray, names: Sequence[str]
) -> None:
    """A module that gives its data set's own targets must have those targets' names."""
    labels, pairs = model.card.labels, zip(trials, outputs.tolist(), strict=True)
    hits = [(x, at) for x, at in pairs if isinstance(x.target, int) and x.target == at < len(names)]
    known = matching_outputs(names, labels, model.card.synsets)
    misnamed = [(x, at) for x, at in hits if known[names[at]] and at not in known[names[at]]]
    if len(trials) > 3 and len(hits) >= NEARLY_ALL * len(trials) and len(misnamed) > 1:
        trial, at = misnamed[0]
        raise InputError(
            f"{spec.name} rightly gives {trial.name} the output {at}, which the data set calls "
            f"'{names[at]}' and the bundle would call '{labels[at]}'. Give `labels` in the order "
            "of the data set's targets."
        )
