from itertools import chain, groupby

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vitedge.runtime.device.timing import Workload, round_count, time_in_turns


class Machine:
    """A clock that moves only when work is done."""

    def __init__(self):
        self.seconds = 0.0
        self.history = []

    def clock(self):
        return self.seconds

    def workload(self, name, milliseconds):
        def run():
            self.seconds += milliseconds() / 1000
            self.history.append(name)

        return Workload(run)

    def samples(self, workloads, runs):
        rounds = time_in_turns(workloads, runs, self.clock)
        return [list(chain(*turns)) for turns in zip(*rounds, strict=True)]


def test_a_slow_first_run_reads_as_the_steady_time():
    machine = Machine()
    durations = chain([200], [10] * 100)
    workload = machine.workload("a", lambda: next(durations))
    assert machine.samples([workload], 10) == [pytest.approx([10] * 10)]


def test_a_slow_spell_falls_on_both_models_alike():
    machine = Machine()

    def milliseconds():
        return 30 if 60 < len(machine.history) < 140 else 10

    first, second = machine.samples([machine.workload(name, milliseconds) for name in "ab"], 80)
    assert max(first) == pytest.approx(30)
    assert sum(first) == pytest.approx(sum(second), rel=0.05)


def test_the_cold_run_after_another_model_is_not_timed():
    machine = Machine()

    def cached(name):
        return machine.workload(name, lambda: 10 if machine.history[-1:] == [name] else 50)

    assert machine.samples([cached("a"), cached("b")], 9) == [pytest.approx([10] * 9)] * 2


@given(runs=st.integers(1, 40))
def test_models_take_turns_until_each_has_its_samples(runs):
    machine = Machine()
    workloads = [machine.workload("a", lambda: 2), machine.workload("b", lambda: 5)]
    assert machine.samples(workloads, runs) == [
        pytest.approx([2] * runs),
        pytest.approx([5] * runs),
    ]
    turns_after_warm_up = [name for name, _ in groupby(machine.history)][2:]
    assert turns_after_warm_up == ["a", "b"] * round_count(runs)
