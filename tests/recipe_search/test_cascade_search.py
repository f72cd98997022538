from types import SimpleNamespace

import numpy as np
import pytest
import torch

import vitedge
from vitedge.deploy.artifact import open_artifact
from vitedge.models.loading import load_model
from vitedge.recipe_search.cascade import pair
from vitedge.recipe_search.driver import Contest
from vitedge.recipe_search.estimator import Estimate, Estimator
from vitedge.recipe_search.latency import Timer
from vitedge.support.constraints import Constraints

ALONE = {"baselines": ["none"], "threads": 1}
pytestmark = pytest.mark.usefixtures("steady_search")


class Errors:
    """Class 0 is always right."""

    judging, truth = 100, None

    def __call__(self, answers, rows, against=None):
        drop = 100 * float((answers.argmax(1) != 0).float().mean())
        return Estimate(drop, drop)


def stage(answers, milliseconds):
    return SimpleNamespace(answers=answers, milliseconds=milliseconds)


def stages(wrong):
    """The quick one is surer of each image than of the one before, and has these wrong."""
    logits = torch.stack([torch.linspace(0.01, 3, 100), torch.zeros(100)], dim=1)
    logits[wrong] *= -1
    return stage(logits, 1.0), stage(torch.eye(2)[[0] * 100], 10.0)


def test_it_passes_on_just_enough_to_hold_the_budget():
    found = pair(*stages(list(range(0, 30, 3))), Errors(), 2.5)
    assert found.passed_on == pytest.approx(0.22)
    assert int(found.answers().argmax(1).sum()) == 2
    assert found.mean_ms == pytest.approx(3.2)


def test_mistakes_that_it_is_sure_of_rule_a_quick_stage_out():
    assert not pair(*stages([97, 98, 99]), Errors(), 2.5)


def test_a_share_that_holds_the_budget_by_chance_is_not_taken():
    """At 10% it is within the budget, until the last stage spoils an answer that was right."""
    quick, last = stages([*range(10), 40])
    last.answers[13] = torch.tensor([0.0, 1])
    assert pair(quick, last, Errors(), 1.5).passed_on == pytest.approx(0.42)


@pytest.mark.parametrize("original_errors", [0, 18])
@pytest.mark.parametrize(("budget", "errors"), [(5, 0), (15, 1)])
def test_a_quick_stage_may_cost_a_third_of_the_budget_whatever_the_last_gains(
    vit_folder, images, original_errors, budget, errors
):
    """Of 72 images, the quick stage has wrong the 18 that it is least sure of.

    With the margin, a third of 15 points allows one of them, and a third of 5 points none.
    """
    model = load_model(vit_folder)
    right = 20 * torch.eye(3)[model.card.truth(images)]

    def with_errors(count):
        return torch.cat([right[:count].roll(1, 1), right[count:]])

    limits = Constraints(max_drop=budget)
    criterion = Estimator(model.card, with_errors(original_errors), right.argmax(1), 72, limits)
    quick = with_errors(18) * torch.linspace(0.2, 0.4, 72)[:, None]
    found = pair(stage(quick, 1.0), stage(right, 10.0), criterion, budget)
    assert int((found.answers().argmax(1) != right.argmax(1)).sum()) <= errors
    assert 18 - errors <= round(72 * found.passed_on) <= 19 - errors


def the_whole(contest):
    """The colours are so easy that any single model would do."""
    contest.race.run()
    contest.judge.build(contest.judge.uncut)
    return contest.judge.uncut


@pytest.mark.slow
def test_a_cut_of_the_same_vit_goes_first(vit_folder, colours, photos, tmp_path, monkeypatch):
    monkeypatch.setattr(Contest, "winner", the_whole)
    data, out, given = colours, tmp_path / "out", {"calibration": photos, **ALONE}
    results = vitedge.search(
        vit_folder, data, out, max_drop=8, max_latency=500, cascade=True, **given
    )
    _, both, single = results.variants
    assert (results.chosen, single.name, single.cascade) == ("search", "search-single", None)
    assert results.budget.met and results.search.winner.drop_bound <= 8
    assert both.gmacs_exported < single.gmacs_exported and "--cascade" in results.command
    again = tmp_path / "again"
    vitedge.compress(vit_folder, data, again, recipe=out / "recipe.yaml", analysis=False, **given)
    for stage in ("bundle", "bundle/quick"):
        assert open_artifact(again / stage).sha256 == open_artifact(out / stage).sha256
    [timing] = vitedge.benchmark(out, runs=4)
    seen = open_artifact(out / "bundle").manifest.recipe["cascade"]["passed_on"]
    assert timing.cascade.passed_on == seen and np.isfinite(timing.latency_ms.mean)


@pytest.mark.slow
def test_where_no_cascade_pays_the_single_model_is_kept(vit_folder, cnn_folder, colours, tmp_path):
    given = {"students": [cnn_folder], "cascade": True, "analysis": False, **ALONE}
    results = vitedge.search(vit_folder, colours, tmp_path, max_drop=5, **given)
    assert [each.cascade for each in results.variants] == [None, None] and results.budget.met
    assert "No cascade beat the best single model" in " ".join(results.warnings)


@pytest.mark.slow
def test_a_cascade_that_is_slower_once_whole_gives_way(vit_folder, colours, tmp_path, monkeypatch):
    def slowed(timer, files):
        return [
            ms + 10 * bool(x.inner) for ms, x in zip(of_files(timer, files), files, strict=True)
        ]

    of_files = Timer.of_files
    monkeypatch.setattr(Timer, "of_files", slowed)
    monkeypatch.setattr(Contest, "winner", the_whole)
    given = {"max_drop": 8, "cascade": True, "analysis": False, **ALONE}
    results = vitedge.search(vit_folder, colours, tmp_path, **given)
    assert [each.cascade for each in results.variants] == [None, None]
