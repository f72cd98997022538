import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from vitedge.models.quantization import CPU_SCHEME
from vitedge.passes.calibration import BINS, RangeObserver
from vitedge.support.messages import VitedgeError

METHODS = ["minmax", "percentile", "mse"]


def observe(method, batches, percentile=99.0):
    observer = RangeObserver(method, percentile)
    for batch in batches:
        observer.update(torch.as_tensor(batch, dtype=torch.float32))
    return observer


def grid_of(observer):
    return CPU_SCHEME.activation_grid(*torch.tensor(observer.range()))


def rounding_error(values, scale, zero_point):
    rounded = torch.fake_quantize_per_tensor_affine(values, float(scale), int(zero_point), 0, 255)
    return float((rounded - values).square().mean())


@pytest.mark.parametrize(
    ("batches", "expected"),
    [([[1, -2], [5, 0.5]], (-2, 5)), ([[3, 4]], (0, 4)), ([[-3], [-1]], (-3, 0))],
)
def test_minmax_spans_every_batch_and_zero(batches, expected):
    assert observe("minmax", batches).range() == expected


@given(
    scales=st.lists(st.floats(0.01, 100), min_size=1, max_size=5),
    percentile=st.sampled_from([90, 99, 99.9, 100]),
)
def test_streamed_percentiles_equal_numpys_within_a_bin(scales, percentile):
    random = np.random.default_rng(0)
    batches = [scale * random.normal(0.3, 1, 4001) for scale in scales]
    values = np.concatenate(batches)
    expected = np.percentile(values, [100 - percentile, percentile], method="inverted_cdf")
    widest_bin = 4 * np.abs(values).max() / BINS
    found = observe("percentile", batches, percentile).range()
    assert found == pytest.approx(tuple(expected), abs=widest_bin)


def test_leading_batches_of_zeros_count_towards_a_percentile():
    batches = [np.zeros(9000), np.linspace(0, 1, 1000)]
    expected = np.percentile(np.concatenate(batches), 95)
    assert observe("percentile", batches, 95).range()[1] == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("one_sided", [False, True])
def test_mse_is_as_good_as_a_search_on_the_values_and_beats_minmax(one_sided):
    values = torch.tensor(np.random.default_rng(0).laplace(size=400_000), dtype=torch.float32)
    values = values.relu() if one_sided else values
    widest, zero_point = grid_of(observe("minmax", [values]))
    errors = [
        rounding_error(values, share * widest, zero_point) for share in np.arange(1, 0, -0.05)
    ]
    found = rounding_error(values, *grid_of(observe("mse", values.chunk(8))))
    assert found < errors[0]
    assert found < 1.05 * min(errors)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("level", [0, 2.5, -2.5])
def test_a_constant_tensor_gets_a_grid_that_holds_it(method, level):
    values = torch.full((100,), float(level))
    scale, zero_point = grid_of(observe(method, [values]))
    assert scale > 0
    assert rounding_error(values, scale, zero_point) < 1e-4


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_values_that_are_not_finite_are_refused(method, value):
    with pytest.raises(VitedgeError, match="not finite"):
        observe(method, [[1.0], [0.5, value]])
