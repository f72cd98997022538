"""One logit, several labels and embeddings, against scikit-learn, SciPy and autograd."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, rel_entr
from sklearn import metrics
from sklearn.neighbors import NearestNeighbors

from vitedge import InputError
from vitedge.recipe_search.estimator import drop_and_error
from vitedge.runtime.decoding import log_odds, rank
from vitedge.tasks import choose_metric, task_named
from vitedge.tasks.embedding import nearest_neighbours
from vitedge.tasks.figures import Outcomes
from vitedge.tasks.metrics import BALANCED, COSINE, MACRO_F1, MAP, RECALL_AT_1, metric_named
from vitedge.tasks.multi_label import MultiLabel

CLASSES, BINARY, SEVERAL, EMBEDDING = map(
    task_named, ("classes", "binary", "multi-label", "embedding")
)
seeds = st.integers(0, 999)


def drawn(seed, width, rows=40):
    return 2 * np.random.default_rng(seed).standard_normal((2, rows, width))


@given(logit=st.floats(-30, 30))
def test_one_logit_is_read_by_a_sigmoid(logit):
    [best], score = rank(np.array([logit]))
    assert score == pytest.approx(expit(abs(logit))) and (best == (logit > 0) or score == 0.5)
    assert log_odds(np.array([logit]), 1) == pytest.approx(logit)


@pytest.mark.parametrize(("kind", "width"), [(BINARY, 1), (SEVERAL, 4)])
@given(seed=seeds)
def test_sigmoids_have_binary_cross_entropy_and_its_kl(kind, width, seed):
    logits, other = drawn(seed, width)
    ticks, (p, q) = other > 0, expit([logits, other])
    truth = torch.from_numpy(ticks[:, 0].astype(int) if kind is BINARY else ticks)
    expected = sum(metrics.log_loss(ticks[:, at], p[:, at]) for at in range(width))
    assert float(kind.loss(torch.from_numpy(logits), truth).mean()) == pytest.approx(expected)
    found = kind.divergence(*map(torch.from_numpy, (logits, other)), 1)
    np.testing.assert_allclose(found, (rel_entr(p, q) + rel_entr(1 - p, 1 - q)).sum(1), atol=1e-8)


@pytest.mark.parametrize(("kind", "width"), [(BINARY, 1), (SEVERAL, 4), (EMBEDDING, 4)])
def test_the_fisher_direction_has_the_hessian_as_its_covariance(kind, width):
    logits = torch.from_numpy(drawn(0, width, rows=1)[0])
    hessian = torch.autograd.functional.hessian(
        lambda moved: kind.divergence(logits, moved[None], 1).sum(), logits[0]
    )
    rows = kind.fisher_direction(logits.repeat(50_000, 1), torch.Generator().manual_seed(0))
    torch.testing.assert_close(
        rows.T @ rows / len(rows), hessian, atol=0.02 * hessian.max(), rtol=0
    )


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
@given(seed=seeds)
def test_balanced_accuracy_and_macro_f1_are_those_of_scikit_learn(seed):
    logits, other = drawn(seed, 6)
    truth, said = other[:, :5].argmax(1), logits.argmax(1)
    outcomes = CLASSES.outcomes(logits, truth)
    assert BALANCED.share(outcomes) == pytest.approx(metrics.balanced_accuracy_score(truth, said))
    f1 = metrics.f1_score(truth, said, labels=np.unique(truth), average="macro")
    assert MACRO_F1.share(outcomes) == pytest.approx(f1)


@given(seed=seeds, digits=st.integers(0, 3))
def test_map_and_f1_of_labels_are_those_of_scikit_learn_with_ties_too(seed, digits):
    logits, other = drawn(seed, 5)
    logits, truth, thresholds = logits.round(digits), logits + other > 1, [0.2, 0.4, 0.55, 0.7, 0.9]
    outcomes = task_named("multi-label", thresholds).outcomes(logits, truth)
    assert MAP.share(outcomes) == pytest.approx(metrics.average_precision_score(truth, logits))
    f1 = metrics.f1_score(truth, expit(logits) >= thresholds, average="macro")
    assert MACRO_F1.share(outcomes) == pytest.approx(f1)


@given(seed=seeds)
def test_no_threshold_has_a_better_f1_than_the_chosen(seed):
    logits, other = drawn(seed, 1, rows=15)
    truth = (logits + other > 1) | (logits == logits.max())
    truth[logits.argmin()] = False
    [threshold], chances = MultiLabel().best_thresholds({"values": logits}, truth), expit(logits)
    precision, recall, _ = metrics.precision_recall_curve(truth, chances)
    best = np.max(2 * precision[1:] * recall[1:] / (precision[1:] + recall[1:] + 1e-12))
    assert metrics.f1_score(truth, chances >= threshold) == pytest.approx(best)


@given(seed=seeds)
def test_recall_and_cosine_are_those_of_scikit_learn(seed):
    embeddings, other = drawn(seed, 6)
    truth = embeddings[:, :3].argmax(1)
    nearest = NearestNeighbors(n_neighbors=1, metric="cosine").fit(embeddings).kneighbors()[1][:, 0]
    outcomes = EMBEDDING.outcomes(embeddings, truth, other)
    assert nearest_neighbours(embeddings).tolist() == nearest.tolist()
    assert RECALL_AT_1.share(outcomes) == pytest.approx(np.mean(truth[nearest] == truth))
    cosines = metrics.pairwise.cosine_similarity(embeddings, other).diagonal()
    assert COSINE.share(outcomes) == pytest.approx(cosines.mean())


def with_a_rare_class(random, images, recalls):
    truth = (np.arange(images) % 10 == 0).astype(int)
    luck = random.random(images)
    return [Outcomes(truth, truth ^ (luck > np.take(each, truth)), luck) for each in recalls]


def test_the_interval_of_a_drop_holds_the_true_one(monkeypatch):
    monkeypatch.setattr("vitedge.tasks.metrics.RESAMPLES", 100)
    random, held = np.random.default_rng(0), 0
    for _ in range(60):
        low, high = BALANCED.drop(*with_a_rare_class(random, 400, [(0.95, 0.9), (0.95, 0.8)]))[1]
        held += low <= 5 <= high
        assert high - low < 20
    assert held >= 56


def test_equal_answers_on_few_images_prove_nothing():
    [same] = with_a_rare_class(np.random.default_rng(0), 100, [(0.9, 0.9)])
    drop, (_, high) = BALANCED.drop(same, same)
    assert drop == 0 and high > 5


def test_a_search_sees_what_a_rare_class_loses_with_labels_or_without():
    truth = torch.arange(1000) % 50 == 0
    logits = torch.stack([~truth, truth], 1) * 12.0
    forgetful = logits.where(~truth[:, None], logits.flip(1))
    for labels in (truth.long(), None):
        drop, error = drop_and_error(BALANCED, CLASSES, logits, forgetful, labels)
        assert drop == pytest.approx(50, abs=1) and error < 15


def test_a_metric_is_named_in_any_spelling_or_is_a_function():
    assert metric_named("Balanced_Accuracy") is BALANCED and metric_named("mAP") is MAP
    logits, other = drawn(0, 1)
    truth = (other[:, 0] > 0).astype(int)
    outcomes = BINARY.outcomes(logits, truth)
    for function, read in ((metrics.roc_auc_score, logits), (metrics.f1_score, logits > 0)):
        metric = choose_metric(function, BINARY, truth, 1)
        assert metric.share(outcomes) == pytest.approx(function(truth, read[:, 0]))
    first, second = (
        choose_metric(
            lambda a, b, beta=beta: metrics.fbeta_score(a, b, beta=beta), BINARY, truth, 1
        )
        for beta in (1, 2)
    )
    assert first.key() != second.key()


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ("balanced-acuracy", "Did you mean 'balanced-accuracy'"),
        ("map", "does not suit a model whose output is 'classes'"),
        (metrics.zero_one_loss, "more is better"),
        (lambda a, b: 100 * (a == b).mean(), "1 is the most"),
        (lambda model: 1, "failed"),
    ],
)
def test_a_metric_that_cannot_serve_is_refused(given, said):
    with pytest.raises(InputError, match=said):
        choose_metric(given, CLASSES, np.arange(30) % 3, 3)
