import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from vitedge.models.importers.weights import WeightsUnavailableError
from vitedge.recipe_search import by_teacher
from vitedge.recipe_search.by_teacher import JudgedStudent, TeacherEstimator
from vitedge.recipe_search.estimator import Estimate
from vitedge.recipe_search.pareto import BudgetBisection, ParetoPoint
from vitedge.support.constraints import Constraints
from vitedge.tasks.classes import Classes

IMAGES, CLASSES = 20_000, 10


def world(seed, *noises):
    """The labels, and for each noise the calibrated logits of a model with mistakes of its own."""
    generator = torch.Generator().manual_seed(seed)
    truth = torch.randint(CLASSES, (IMAGES,), generator=generator)
    signal = torch.eye(CLASSES)[truth]
    seen = [signal + noise * torch.randn(signal.shape, generator=generator) for noise in noises]
    return truth, [each / noise**2 for each, noise in zip(seen, noises, strict=True)]


def estimator_with(vit, original, *students):
    found = TeacherEstimator(vit, range(len(original)), 1, None)
    found.reference = original
    for student in students:
        found.add_student(JudgedStudent(*student))
    return found


@given(st.integers(0, 100), st.floats(0.34, 0.37))
def test_judges_find_about_what_the_labels_do(seed, noise):
    truth, (original, student, *panel) = world(seed, 0.35, noise, 0.3, 0.3)
    right = [100 * float((each.argmax(1) == truth).float().mean()) for each in (original, student)]
    by_labels = by_teacher.loss_by_labels(Classes(), truth, original, student)
    by_judges = by_teacher.loss_by_judges(Classes(), panel, original, student)
    assert by_labels.drop == pytest.approx(right[0] - right[1], abs=1e-3)
    assert by_judges.drop == pytest.approx(by_labels.drop, abs=0.5, rel=0.35)
    assert by_judges.bound > by_judges.drop


@pytest.mark.slow
def test_an_equal_student_is_refused_by_the_teacher_and_mostly_accepted_once_judged(vit):
    accepted = 0
    for seed in range(5):
        _, (original, student, *panel) = world(seed, 0.35, 0.35, 0.3, 0.3)
        loss = by_teacher.loss_by_judges(Classes(), panel, original, student)
        assert estimator_with(vit, original).estimate(student).drop > 10
        accepted += estimator_with(vit, original, (student, loss)).excess(student) < 0
    assert accepted >= 4


@pytest.mark.slow
def test_a_student_s_gain_is_not_spent_on_its_cuts(vit):
    _, (original, student, other) = world(0, 0.35, 0.35, 0.35)
    cut, alone = student + 0.3 * other, estimator_with(vit, student)
    gains = estimator_with(vit, original, (student, Estimate(-3, -2, 90))).estimate(cut)
    loses = estimator_with(vit, original, (student, Estimate(0.2, 0.5, 90))).estimate(cut)
    assert gains.bound == alone.estimate(cut).bound == pytest.approx(loses.bound - 0.5)
    assert gains.agreement == Classes().percent_right(cut, original.argmax(1))


@pytest.mark.slow
def test_a_model_that_memorised_the_images_gets_no_credit_from_another_s_judges(vit):
    truth, (original, student) = world(0, 0.35, 0.35)
    estimator = estimator_with(vit, original, (student, Estimate(0, 0.5, 90)))
    assert estimator.is_hopeless(10 * torch.eye(CLASSES)[truth])


@given(st.floats(0, 0.8), st.floats(1, 100))
def test_a_student_s_own_loss_does_not_slow_the_way_to_the_budget(floor, slope):
    front = [ParetoPoint(at, 1000 - at, at / 500 / slope, 0) for at in range(1000)]

    def estimate(subnet):
        return Estimate(0, floor + slope * front[subnet].divergence, 0)

    bisection = BudgetBisection(Constraints(max_drop=1), estimate, lambda: True, floor)
    found = estimate(bisection.along(front, front[150].divergence))
    assert found.bound <= 1 and len(bisection.judged) <= 3
    assert found.bound - floor >= (1 - floor) / 2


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

    monkeypatch.setattr(by_teacher, "JUDGES", "abcd")
    monkeypatch.setattr(by_teacher, "load_model", load)
    found = by_teacher.load_judges(load(original), load(student))
    assert "".join(each.card.source.sha256 for each in found) == expected
