"""Against SciPy, scikit-learn and autograd."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from scipy.stats import entropy
from sklearn.metrics import log_loss, recall_score, top_k_accuracy_score
from tiny import tallies_for

from vitedge.tasks.classes import Classes

CLASSES = 8
seeds = st.integers(0, 999)


def drawn(seed, rows=40):
    random = np.random.default_rng(seed)
    logits, other = torch.from_numpy(2 * random.standard_normal((2, rows, CLASSES)))
    return logits, other, torch.arange(rows) % CLASSES


@given(seed=seeds, temperature=st.floats(0.5, 4))
def test_the_loss_is_cross_entropy_and_the_divergence_is_kl(seed, temperature):
    logits, other, truth = drawn(seed)
    loss = Classes().loss(logits, truth).mean()
    assert float(loss) == pytest.approx(log_loss(truth, softmax(logits.numpy(), 1)))
    sides = (softmax(side.numpy() / temperature, 1) for side in (logits, other))
    found = Classes().divergence(logits, other, temperature)
    np.testing.assert_allclose(found, entropy(*sides, axis=1), atol=1e-9)


def test_the_fisher_direction_has_the_hessian_of_the_divergence_as_its_covariance():
    logits = drawn(0, rows=1)[0]
    hessian = torch.autograd.functional.hessian(
        lambda moved: Classes().divergence(logits, moved[None], 1).sum(), logits[0]
    )
    rows = Classes().fisher_direction(logits.repeat(50_000, 1), torch.Generator().manual_seed(0))
    torch.testing.assert_close(rows.T @ rows / len(rows), hessian, atol=3e-3, rtol=0)


@given(seed=seeds)
def test_a_device_decodes_as_training_does_and_the_metrics_follow(seed):
    logits, _, truth = drawn(seed)
    answers = tallies_for(Classes(), logits)
    assert answers["best"][:, 0].tolist() == Classes().decode(logits).tolist()
    found = Classes().figures(
        answers, Classes().scored(answers, truth.numpy(), None), list("abcdefgh")
    )
    assert found.top1 == pytest.approx(Classes().percent_right(logits, truth))
    assert found.top5 == pytest.approx(100 * top_k_accuracy_score(truth, logits, k=5))
    recalls = 100 * recall_score(truth, answers["best"][:, 0], average=None)
    assert [each.recall for each in found.classes] == pytest.approx(recalls)


def test_it_loads_no_torch():
    program = "import sys, vitedge.tasks; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
