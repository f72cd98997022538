import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from vitedge.models.quantization import CPU_SCHEME
from vitedge.passes.quantization.rounding import compensated

SCHEME = CPU_SCHEME.with_4_bit_weights()


def layer(seed, inputs):
    torch.manual_seed(seed)
    rows = torch.randn(400, inputs) @ (torch.eye(inputs) + torch.randn(inputs, inputs))
    weight = torch.randn(4, inputs)
    return weight, SCHEME.weight_scale(weight), rows.T.cov().double() + torch.eye(inputs)


@given(seed=st.integers(0, 1000), inputs=st.integers(2, 80))
def test_the_codes_are_those_of_solving_for_the_rest_after_each_rounding(seed, inputs):
    weight, scale, covariance = layer(seed, inputs)
    found = SCHEME.weight_codes(compensated(weight, scale, covariance, SCHEME), scale)
    steps, matrix = (weight / scale[:, None]).double().numpy(), covariance.numpy()
    order, codes = np.argsort(-matrix.diagonal()), np.zeros_like(steps)
    for count, column in enumerate(order):
        done, rest = order[:count], order[count:]
        pull = matrix[np.ix_(rest, done)] @ (steps - codes)[:, done].T
        best = steps[:, column] + np.linalg.solve(matrix[np.ix_(rest, rest)], pull)[0]
        codes[:, column] = best.round().clip(-7, 7)
    # A tie that float32 breaks the other way changes the rest of that row.
    assert (found.numpy() == codes).all(1).sum() >= 3


def test_it_leaves_less_error_in_the_outputs_than_the_nearest_steps():
    weight, scale, covariance = layer(0, 100)
    ours, nearest = (
        ((wrong := SCHEME.round_weight(each, scale) - weight) @ covariance.float() * wrong).sum()
        for each in (compensated(weight, scale, covariance, SCHEME), weight)
    )
    assert ours < 0.6 * nearest
