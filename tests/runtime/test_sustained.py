import json
import mmap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vitedge.runtime.device.timing import CameraLoop, Load


def simulate(milliseconds, seconds=10, rate=20, deadline=50):
    """`milliseconds` gives a frame's work from the time. The clock moves only as it is told to."""
    now = [0.0]

    def sleep(seconds):
        now[0] += seconds

    load = Load(seconds, rate, deadline)
    loop = CameraLoop(lambda: sleep(milliseconds(now[0]) / 1000), load, lambda: now[0], sleep)
    list(loop.run())
    return loop.summarise()


def test_a_model_that_keeps_up_misses_nothing():
    found = simulate(lambda _: 30)
    assert (found["frames"], found["dropped"], found["missed"]) == (200, 0, 0)
    assert found["frame_to_decision_ms"]["max"] == pytest.approx(30) and found["slowdown"] == 1


def test_a_stall_counts_against_the_frames_behind_it():
    # The frame at 5.00 s ends at 5.18. Those of 5.05 and 5.10 are lost; 5.15 is decided at 5.21.
    found = simulate(lambda now: 180 if 4.99 < now < 5.01 else 30)
    assert (found["dropped"], found["missed"]) == (2, 4)
    assert found["frame_to_decision_ms"]["max"] == pytest.approx(180)


def test_a_board_that_heats_up_reads_as_slowing_down():
    assert simulate(lambda now: 20 if now < 5 else 30)["slowdown"] == pytest.approx(1.5)


def test_flat_out_there_is_no_deadline_to_miss():
    found = simulate(lambda _: 125, rate=None, deadline=None)
    assert (found["frames"], found["dropped"], found["missed"]) == (80, 0, None)


@given(work=st.floats(1, 400), rate=st.integers(1, 60))
def test_frames_are_dropped_as_work_outruns_the_rate(work, rate):
    found = simulate(lambda _: work, rate=rate, deadline=1000 / rate)
    assert found["frames"] - found["dropped"] == pytest.approx(min(10 * rate, 1e4 / work), abs=2)
    assert found["frame_to_decision_ms"]["max"] <= work + max(work, 1000 / rate) + 0.01


def test_a_leak_reads_as_growth():
    """It takes fresh pages, as the heap may hand out memory that earlier tests left resident."""
    with mmap.mmap(-1, 101_000_000) as pages:
        found = simulate(lambda _: pages.write(b"x" * 1_000_000) and 30, seconds=5)
    assert found["memory_growth_mb"] == pytest.approx(80, abs=10)


@pytest.mark.slow
def test_the_command_reports_the_loop(run, made_for):
    options = ["--runs", 4, "--duration", 0.5, "--rate", 10, "--deadline", 0.001]
    bundle = made_for("onnxruntime", "fp32")
    found = json.loads(run("benchmark", bundle, *options, "--json").out)[0]["sustained"]
    assert (found["frames"], found["missed"], found["frame_size"]) == (5, 5, [1280, 720])
    assert "5/5" in run("benchmark", bundle, *options, "--frame-size", 64, 48).out


@pytest.mark.parametrize(
    "options",
    [
        "--rate 30",
        "--duration 0",
        "--duration nan",
        "--duration 1e9",
        "--duration 1 --deadline -1",
        "--duration 80000 --rate 1000",
        "--duration 1 --batch-size 2",
        "--duration 1 --frame-size 0 9",
    ],
)
def test_a_load_that_makes_no_sense_is_refused(options, run, made_for):
    done = run("benchmark", made_for("onnxruntime", "fp32"), *options.split())
    assert done.code == 2 and done.err.startswith("error: ")
