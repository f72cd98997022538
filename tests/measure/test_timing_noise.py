import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import vitedge
from vitedge.measure import timing as timing_noise
from vitedge.measure.timing import Samples, latency_interval, speedup, timing_warnings
from vitedge.runtime.device import sensors
from vitedge.runtime.machine import available_cores

LIMITS = {name: getattr(timing_noise, name) for name in ("BUSY_SHARE", "UNSTEADY")}
ROUNDS, PER_TURN = 25, 4


@pytest.fixture
def real_limits(monkeypatch):
    for name, value in LIMITS.items():
        monkeypatch.setattr(timing_noise, name, value)


def timed(random, milliseconds, drift, of_turns):
    """Noise that a round's models share, noise of one turn, and that of one run."""
    shared = random.normal(0, drift, (ROUNDS, 1))
    noises = (
        shared
        + random.normal(0, of_turns, (ROUNDS, 1))
        + random.normal(0, 0.02, (ROUNDS, PER_TURN))
        for _ in milliseconds
    )
    pairs = zip(milliseconds, noises, strict=True)
    return [Samples((each * np.exp(noise)).ravel(), PER_TURN) for each, noise in pairs]


@pytest.mark.slow
@pytest.mark.parametrize(("drift", "of_turns"), [(0, 0), (0, 0.3), (0.3, 0.05)])
def test_the_interval_holds_the_true_speedup_and_is_not_idly_wide(drift, of_turns):
    random = np.random.default_rng(0)
    found = [speedup(*timed(random, (20, 10), drift, of_turns)) for _ in range(200)]
    assert np.mean([low <= 2 <= high for _, (low, high) in found]) >= 0.93
    reach = np.mean([np.log(high / low) / 2 for _, (low, high) in found])
    assert reach < 3 * np.std([np.log(ratio) for ratio, _ in found])


@given(st.integers(0, 1000))
def test_the_interval_of_the_reverse_is_the_reciprocal(seed):
    slow, fast = timed(np.random.default_rng(seed), (20, 10), 0.1, 0.1)
    ratio, (low, high) = speedup(slow, fast)
    assert ratio == np.median(slow.milliseconds) / np.median(fast.milliseconds)
    assert speedup(fast, slow)[1] == pytest.approx((1 / high, 1 / low))


def test_one_round_gives_no_interval():
    one, other = (Samples(np.full(4, each), PER_TURN) for each in (20.0, 10.0))
    assert speedup(one, other) == (2, None) and latency_interval(one) is None


def test_only_a_busy_or_unsteady_timing_is_warned_of(real_limits):
    assert not timing_warnings(0.05, [(1, 1), (1.9, 2.1), None])
    assert "used 50% of its CPU" in timing_warnings(0.5, [(1.9, 2.1)])[0]
    assert "may be 50% off" in timing_warnings(None, [(1, 2.25)])[0]


def test_the_cpu_of_others_leaves_out_our_own_and_other_cores(monkeypatch):
    stat = "cpu 9 9 9 9 9 9 9 9 9 9\ncpu0 300 0 100 500 50 0 0 50 7 0\ncpu1 999 0 0 1 0 0 0 0 0 0\n"
    monkeypatch.setattr(sensors, "read_system_file", lambda _: stat)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0}, raising=False)
    monkeypatch.setattr("os.sysconf", lambda _: 100)
    monkeypatch.setattr("os.times", lambda: (1, 0.5, 0, 0, 99))
    assert sensors.cpu_seconds() == [3, 10]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells the use of its cores")
def test_a_busy_machine_is_warned_of(made_for, real_limits, run):
    bundle = made_for("onnxruntime")
    loop = [sys.executable, "-c", "while True: pass"]
    loops = [subprocess.Popen(loop) for _ in range(available_cores())]
    try:
        [timing] = vitedge.benchmark(bundle, threads=1, runs=20)
    finally:
        for each in loops:
            each.kill()
            each.wait()
    assert "The machine was busy" in timing.warnings[0]
