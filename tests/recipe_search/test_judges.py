import copy
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from vitedge.models.importers.weights import WeightsUnavailableError
from vitedge.models.model import Answers
from vitedge.recipe_search import estimator
from vitedge.recipe_search.estimator import MARGIN, Anchor, Estimate, Estimator
from vitedge.support.constraints import Constraints
from vitedge.tasks.classes import Classes
from vitedge.tasks.metrics import TOP_1
from vitedge.training.problem import Problem

IMAGES, CLASSES = 20_000, 10


def world(seed, *noises):
    """The labels, and for each noise the calibrated logits of a model with mistakes of its own."""
    generator = torch.Generator().manual_seed(seed)
    truth = torch.randint(CLASSES, (IMAGES,), generator=generator)
    signal = torch.eye(CLASSES)[truth]
    seen = [signal + noise * torch.randn(signal.shape, generator=generator) for noise in noises]
    return truth, [each / noise**2 for each, noise in zip(seen, noises, strict=True)]


def estimator_with(vit, original, student=None):
    found = Estimator(vit.card, original, None, IMAGES, Constraints(max_drop=1))
    found.anchor = student and Anchor(*student)
    return lambda answers: found(answers, range(IMAGES))


@given(st.integers(0, 100), st.floats(0.34, 0.37))
def test_judges_find_about_what_the_labels_do(seed, noise):
    truth, (original, student, *panel) = world(seed, 0.35, noise, 0.3, 0.3)
    right = [100 * float((each.argmax(1) == truth).float().mean()) for each in (original, student)]
    drop, error = estimator.loss_by_judges(TOP_1, Classes(), panel, original, student)
    assert drop == pytest.approx(right[0] - right[1], abs=0.5, rel=0.35) and error > 0


def anchored(vit, monkeypatch, logits, labelled, truth=None):
    """Images are their own rows. `logits` are the original's, the student's and any judges'."""
    models, asked = [SimpleNamespace(card=copy.copy(vit.card), logits=x) for x in logits], []

    def answers_of(model, rows):
        asked.append(len(rows))
        return Answers(rows, model.logits[rows], model.logits[rows])

    monkeypatch.setattr(estimator, "answers_of", answers_of)
    monkeypatch.setattr(estimator, "load_judges", lambda *_: models[2:])
    monkeypatch.setattr(type(vit.card), "truth", lambda _, rows: truth[rows].tolist())
    monkeypatch.setattr(type(vit.card.history), "fitted_among", lambda *_: [])
    rows = [*range(IMAGES)]
    return estimator.anchor_at(*models[:2], Problem(labelled=labelled), rows, rows).loss, asked


def test_judges_see_only_disputed_images_and_say_the_same(vit, monkeypatch):
    _, (original, student, *panel) = world(0, 0.35, 0.36, 0.3, 0.3)
    loss, asked = anchored(vit, monkeypatch, [original, student, *panel], [])
    assert loss.drop == estimator.loss_by_judges(TOP_1, Classes(), panel, original, student)[0]
    assert asked[2:4] == [int((original.argmax(1) != student.argmax(1)).sum())] * 2


def test_by_labels_a_sure_student_loses_just_what_they_count(vit, monkeypatch):
    """Only an answer near a tie counts in part."""
    truth, both = world(0, 0.35, 0.37)
    right = [100 * float((each.argmax(1) == truth).float().mean()) for each in both]
    sure, _ = anchored(vit, monkeypatch, [1e6 * x for x in both], range(IMAGES), truth)
    calibrated, _ = anchored(vit, monkeypatch, both, range(IMAGES), truth)
    assert sure.drop == pytest.approx(right[0] - right[1], abs=1e-3)
    assert calibrated.drop == pytest.approx(sure.drop, abs=0.3)


@pytest.mark.slow
def test_an_equal_student_is_refused_by_the_teacher_and_mostly_accepted_once_judged(vit):
    accepted = 0
    for seed in range(5):
        _, (original, student, *panel) = world(seed, 0.35, 0.35, 0.3, 0.3)
        drop, error = estimator.loss_by_judges(TOP_1, Classes(), panel, original, student)
        loss = Estimate(drop, drop + MARGIN * error)
        assert estimator_with(vit, original)(student).drop > 10
        accepted += estimator_with(vit, original, (student, loss))(student).bound < 1
    assert accepted >= 4


@pytest.mark.slow
def test_a_student_s_gain_is_not_spent_on_its_cuts(vit):
    _, (original, student, other) = world(0, 0.35, 0.35, 0.35)
    cut, alone = student + 0.3 * other, estimator_with(vit, student)
    gains = estimator_with(vit, original, (student, Estimate(-3, -2)))(cut)
    loses = estimator_with(vit, original, (student, Estimate(0.2, 0.5)))(cut)
    assert gains.bound == alone(cut).bound == pytest.approx(loses.bound - 0.5)
    assert gains.agreement == Classes().percent_right(cut, original.argmax(1))


@pytest.mark.slow
def test_a_model_that_memorised_the_images_gets_no_credit_from_another_s_judges(vit):
    truth, (original, student) = world(0, 0.35, 0.35)
    estimate = estimator_with(vit, original, (student, Estimate(0, 0.5)))
    assert estimate(10 * torch.eye(CLASSES)[truth]).drop > 5


@pytest.mark.parametrize(
    ("original", "student", "missing", "expected"),
    [
        ("x", "y", "", "ab"),
        ("a", "y", "", "bc"),
        ("x", "b", "a", "cd"),
        ("a", "b", "c", ""),
    ],
)
def test_no_judge_is_a_party(vit, monkeypatch, original, student, missing, expected):
    def load(name):
        if name == missing:
            raise WeightsUnavailableError(name)
        model = copy.deepcopy(vit)
        model.card.source.sha256, model.card.synsets = name, model.card.labels
        return model

    monkeypatch.setattr(estimator, "JUDGES", "abcd")
    monkeypatch.setattr(estimator, "load_model", load)
    found = estimator.load_judges(load(original), load(student))
    assert "".join(each.card.source.sha256 for each in found) == expected
