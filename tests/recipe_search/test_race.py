"""The race alone, against a made-up judge and a clock that only its work moves."""

import math
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vitedge.recipe_search.estimator import LABELLED_MARGIN, Estimate
from vitedge.recipe_search.race import MAX_TRAINED, Backbone, Candidate, Deadline, Race, Rung

SHARES = {Rung.FEW_IMAGES: 0.3, Rung.ALL_IMAGES: 1, Rung.ONE_FOLD: 1 / 3, Rung.ALL_FOLDS: 1}
COSTS = {Rung.FEW_IMAGES: 0.3, Rung.ALL_IMAGES: 1, Rung.ONE_FOLD: 5, Rung.ALL_FOLDS: 10}
STUDENT = Backbone(SimpleNamespace(network=None), student="a student")
TIMES, ERRORS = np.geomspace(1, 30, 24), 8


class MadeUp:
    """With a head, a model has 40 / sqrt(ms) points of errors. Training has `left` a share."""

    allowed, errors_left = 1, 0.68

    def __init__(self, seed=0, left=0.7, noise=0.0, times=TIMES):
        self.now, self.steps, self.left, self.noise = 0.0, [], left, noise
        self.fails_as_built, self.interrupts_at = set(), None
        random = np.random.default_rng(seed)
        self.field = [self.candidate(ms) for ms in times]
        self.luck = {each: random.normal(size=4) for each in self.field}

    def candidate(self, ms):
        guess = Estimate(*[self.truth(ms, False)] * 2, doubt=3)
        return Candidate(f"{ms:.2f}", STUDENT, (), ms, ms, (8, 8), 1, None, True, estimate=guess)

    def truth(self, ms, is_trained):
        return 40 / math.sqrt(ms) * (self.left if is_trained else 1) - ERRORS

    def errors(self, drop):
        return max(ERRORS + drop, 0) + 1

    def work(self, candidate, rung, is_trained):
        return candidate.gmacs * COSTS.get(rung, 9 if is_trained else 2)

    def advance(self, candidate, rung):
        if len(self.steps) == self.interrupts_at:
            self.interrupts_at = None
            raise KeyboardInterrupt
        self.now += self.work(candidate, rung, candidate.is_trained or rung == Rung.ONE_FOLD)
        self.steps.append((candidate, rung))
        if rung == Rung.BUILT:
            candidate.file, candidate.is_out = "a file", candidate in self.fails_as_built
            return
        candidate.is_trained = rung >= Rung.ONE_FOLD
        share, (whole, *part) = SHARES[rung], self.luck.get(candidate, [0] * 4)
        luck = self.noise * (whole + part[candidate.is_trained] * math.sqrt(1 / share - 1))
        drop, error = (
            self.truth(candidate.gmacs, candidate.is_trained) + luck,
            self.noise / math.sqrt(share),
        )
        candidate.estimate = Estimate(
            drop, drop + LABELLED_MARGIN * error, error, 0, LABELLED_MARGIN, share
        )

    def propose(self, leader, gmacs):
        pass

    def race(self, seconds=math.inf, **settings):
        return Race(self, Deadline(seconds, clock=lambda: self.now), pace=1, **settings)


def fastest_within(judge, is_trained):
    return min(ms for ms in TIMES if judge.truth(ms, is_trained) <= 0.8)


def test_training_wins_a_much_faster_model_than_a_head_could():
    winner = (judge := MadeUp()).race().run()
    assert winner.is_trained and winner.milliseconds == fastest_within(judge, True)
    assert winner.milliseconds < 0.6 * fastest_within(judge, False)


def test_each_rung_takes_fewer_and_only_the_winner_is_built():
    (judge := MadeUp(noise=0.3)).race().run()
    counts = Counter(rung for _, rung in judge.steps)
    assert all(judge.truth(each.milliseconds, True) < 6 for each, _ in judge.steps)
    assert counts[Rung.FEW_IMAGES] >= 2 * counts[Rung.ALL_IMAGES] > 2 * counts[Rung.ONE_FOLD]
    assert counts[Rung.ONE_FOLD] >= counts[Rung.ALL_FOLDS] >= counts[Rung.BUILT] == 1


def test_it_stops_when_it_knows_however_long_it_may_take():
    short, long = MadeUp(), MadeUp()
    assert short.race(5_000).run().name == long.race(5_000_000).run().name
    assert short.now == long.now < 2_000


def test_a_head_that_is_enough_is_not_trained():
    judge = MadeUp(times=[40, 60])
    assert judge.race().run().milliseconds == 40 and Rung.ONE_FOLD not in dict(judge.steps).values()


def test_where_training_gains_nothing_the_race_learns_that():
    winner = (judge := MadeUp(left=1)).race().run()
    assert winner.milliseconds == fastest_within(judge, False)
    assert sum(rung == Rung.ONE_FOLD for _, rung in judge.steps) < MAX_TRAINED


@given(st.integers(0, 999), st.floats(1, 2000))
def test_the_cap_is_kept(seed, seconds):
    (judge := MadeUp(seed, noise=0.4)).race(seconds).run()
    assert judge.now <= seconds


def test_a_cap_too_short_to_train_still_gives_a_winner():
    winner = MadeUp().race(160).run()
    assert winner.file and not winner.is_trained


def test_time_that_was_lent_goes_to_the_race_before_it_ends_with_nothing():
    (race := (judge := MadeUp()).race(400)).deadline.lent = 390
    assert race.run().file and judge.now <= 400


def test_with_time_for_one_a_fair_chance_of_speed_beats_a_sure_slow_model():
    judge = MadeUp(times=[20, 38, 200])
    judge.field[0].estimate = Estimate(0.1, 0.1, doubt=1)
    judge.field[1].estimate = Estimate(-2, -2, doubt=0.1)
    judge.race(130).run()
    assert judge.steps[0][0] is judge.field[0]


def test_the_budget_holds_in_nine_races_of_ten():
    judges = [MadeUp(seed, noise=0.6) for seed in range(100)]
    winners = [judge.race().run() for judge in judges]
    losses = [judges[0].truth(each.milliseconds, each.is_trained) for each in winners]
    assert np.mean(np.array(losses) <= 1) >= 0.9
    assert np.median([each.milliseconds for each in winners]) < fastest_within(judges[0], False)


def test_training_takes_no_time_that_was_lent_while_a_head_would_do():
    (race := (judge := MadeUp()).race(2_000)).deadline.lent = 1_840
    assert not race.run().is_trained and judge.now <= 160


def test_a_likely_rival_that_keeps_its_head_is_judged_even_in_time_that_was_lent():
    judge = MadeUp(times=[22, 30])
    (race := judge.race()).deadline.seconds = 170
    for each, rung in zip(judge.field, (Rung.FEW_IMAGES, Rung.ALL_IMAGES), strict=True):
        each.is_taught = False
        race.advance(each, rung)
    judge.field[0].estimate = Estimate(0.7, 0.7, doubt=0.2)  # too unsure to be the favourite
    race.deadline.lent = 70
    assert race.run() is judge.field[0]


def test_with_no_time_to_try_it_on_all_images_one_that_keeps_its_head_is_built():
    judge = MadeUp(times=[30])
    judge.field[0].is_taught, judge.field[0].estimate = False, Estimate(-1, -1, doubt=0.1)
    assert judge.race(80).run().file
    assert [rung for _, rung in judge.steps] == [Rung.FEW_IMAGES, Rung.BUILT]


@pytest.mark.parametrize("overtime", [0, 150])
def test_a_race_whose_favourite_fails_as_the_time_ends_takes_its_overtime(overtime):
    judge = MadeUp(times=[25, 30])
    judge.fails_as_built = {judge.field[0]}
    (race := judge.race(110)).deadline.overtime = overtime
    assert race.run() is (judge.field[1] if overtime else None)
    assert judge.field[0].is_out and judge.now <= race.deadline.seconds == 110 + overtime


def test_a_race_with_a_winner_takes_no_overtime():
    (race := MadeUp(times=[25, 30]).race(110)).deadline.overtime = 150
    assert race.run() and race.deadline.seconds == 110


def test_a_model_that_training_spoils_still_wins_untrained():
    winner = (judge := MadeUp(left=1.3)).race(max_ms=10).run()
    assert any(each.is_trained for each in judge.field) and not winner.is_trained
    assert winner.milliseconds == TIMES[TIMES <= 9.5][-1]


def test_a_file_that_fails_gives_way_to_the_next():
    judge = MadeUp()
    first = next(x for x in judge.field if x.milliseconds == fastest_within(judge, True))
    judge.fails_as_built = {first}
    assert judge.race().run() is judge.field[judge.field.index(first) + 1] and first.is_out


def test_a_cascade_s_stage_does_not_lead_for_having_a_file():
    winner = (race := (judge := MadeUp()).race()).run()
    race.advance(stage := judge.field[0], Rung.ALL_IMAGES)
    stage.file = "a file that was not held to the budget"
    assert race.leader is winner


def test_ctrl_c_builds_the_best_so_far_and_tries_nothing_else():
    (calm := MadeUp()).race().run()
    (judge := MadeUp()).interrupts_at = len(calm.steps) - 1
    winner = (race := judge.race()).run()
    assert race.was_interrupted and judge.steps[-1] == (winner, Rung.BUILT)
    assert len(judge.steps) == len(calm.steps) and winner.estimate.bound <= 1


def test_ctrl_c_while_the_leader_trains_builds_its_untrained_form():
    leader = (calm := MadeUp()).race(max_ms=10).run()
    (judge := MadeUp()).interrupts_at = calm.steps.index((leader, Rung.ONE_FOLD))
    winner = judge.race(max_ms=10).run()
    assert winner.file and any(each.untrained is winner for each in judge.field)


def test_under_a_latency_budget_the_most_accurate_that_fits_wins():
    winner = MadeUp().race(max_ms=10).run()
    assert winner.is_trained and winner.milliseconds == TIMES[TIMES <= 9.5][-1]


def test_what_the_leader_proposes_races_too():
    judge = MadeUp()
    narrow = judge.candidate(20)
    narrow.milliseconds = 5
    judge.propose = lambda *_: narrow in judge.field or judge.field.append(narrow)
    assert judge.race().run() is narrow


@pytest.mark.parametrize("may_win", [True, False])
def test_a_baseline_wins_only_if_it_may(may_win):
    judge = MadeUp()
    judge.field.append(cnn := judge.candidate(30))
    cnn.milliseconds, cnn.backbone = 0.5, Backbone(STUDENT.model, "a CNN", may_win=may_win)
    assert (judge.race().run() is cnn) == may_win
