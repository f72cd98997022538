import numpy as np
import pytest
import torch

import vitedge
from vitedge.deploy.artifact import open_artifact
from vitedge.models.loading import load_model
from vitedge.passes.cut import ReduceTokens, Resize
from vitedge.passes.quantize import Quantize
from vitedge.passes.teach import FitHead
from vitedge.pipeline.recipe import Recipe
from vitedge.recipe_search import sweep
from vitedge.recipe_search.cascade import Limits, Stage, pair
from vitedge.recipe_search.context import Forecast, Outcome, StartingPoint
from vitedge.recipe_search.estimator import AccuracyCriterion, Estimate
from vitedge.recipe_search.forms import front_forms, milder_form
from vitedge.recipe_search.pareto import MULTIPLIERS
from vitedge.support.constraints import Constraints

ALONE = {"baselines": ["none"], "threads": 1}
pytestmark = pytest.mark.usefixtures("steady_search")


class Errors:
    """Class 0 is always right."""

    def estimate(self, answers):
        drop = 100 * float((answers.argmax(1) != 0).float().mean())
        return Estimate(drop, drop, 0)

    def spends_gain(self, cascade, last_stage):
        return False


def stages(wrong):
    """The quick one is surer of each image than of the one before, and has these wrong."""
    logits = torch.stack([torch.linspace(0.01, 3, 100), torch.zeros(100)], dim=1)
    logits[wrong] *= -1
    return Stage("quick", logits, 1.0), Stage("last", torch.eye(2)[[0] * 100], 10.0)


def test_it_passes_on_just_enough_to_hold_the_budget():
    found = pair(*stages(list(range(0, 30, 3))), Errors(), Limits(drop=2.5))
    assert found.passed_on == pytest.approx(0.22) and found.estimate.drop == pytest.approx(2)
    assert found.mean_ms == pytest.approx(3.2)


def test_mistakes_that_it_is_sure_of_rule_a_quick_stage_out():
    assert not pair(*stages([97, 98, 99]), Errors(), Limits(drop=2.5))


def test_the_latency_budget_bounds_both_stages_together():
    assert pair(*stages([0]), Errors(), Limits(2.5, worst_ms=11))
    assert not pair(*stages([0]), Errors(), Limits(2.5, worst_ms=10.9))


def test_a_share_that_holds_the_budget_by_chance_is_not_taken():
    """At 10% it is within the budget, until the last stage spoils an answer that was right."""
    quick, last = stages([*range(10), 40])
    last.answers[13] = torch.tensor([0.0, 1])
    assert pair(quick, last, Errors(), Limits(drop=1.5)).passed_on == pytest.approx(0.42)


@pytest.mark.parametrize("original_errors", [0, 18])
def test_what_the_last_stage_gains_is_not_spent_on_the_quick_one(
    vit_folder, images, monkeypatch, original_errors
):
    """Of 72 images, the quick stage has wrong the 18 that it is least sure of. 5 points allow 1."""
    model = load_model(vit_folder)
    right = 20 * torch.eye(3)[model.card.truth(images)]

    def with_errors(count):
        return torch.cat([right[:count].roll(1, 1), right[count:]])

    monkeypatch.setattr(AccuracyCriterion, "answers", lambda *_: with_errors(original_errors))
    criterion = AccuracyCriterion(model, images, Constraints(max_drop=5), None)
    quick = with_errors(18) * torch.linspace(0.2, 0.4, 72)[:, None]
    found = pair(Stage("quick", quick, 1.0), Stage("last", right, 10.0), criterion, Limits(5))
    assert found.passed_on in (pytest.approx(17 / 72), pytest.approx(18 / 72))


@pytest.fixture
def by_work(monkeypatch):
    def milliseconds(artifacts, _):
        return [1e3 * each.manifest.gmacs_exported for each in artifacts]

    monkeypatch.setattr("vitedge.recipe_search.cascade.median_ms", milliseconds)


@pytest.mark.slow
def test_a_cut_of_the_same_vit_goes_first(
    vit_folder, colours, photos, tmp_path, by_work, monkeypatch
):
    monkeypatch.setenv("VITEDGE_CACHE", str(tmp_path / "cache"))
    # The colours are so easy that any single model would do, unless it is kept nearly whole.
    monkeypatch.setattr("vitedge.recipe_search.pareto.MULTIPLIERS", MULTIPLIERS[:1])
    monkeypatch.setattr(sweep, "predicted_ms", lambda shape, *_: 1e-7 * shape.macs(True))
    data, out, given = colours / "val", tmp_path / "out", {"calibration": photos, **ALONE}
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


def test_both_stages_may_come_from_the_front_of_the_single_model(vit):
    def forecast(keep, milliseconds, divergence):
        passes = Resize(size=24), ReduceTokens(keep=[keep] * 4), Quantize(), FitHead()
        return Forecast(Recipe("test", passes), milliseconds, divergence, None)

    vit.resize((24, 24))
    front = [forecast(8, 9.0, 0.01), forecast(6, 7.0, 0.1), forecast(2, 4.0, 0.3)]
    single = Outcome(None, 4.0, 0.3, front, start=StartingPoint(vit, [Resize(size=24)], None, 0))
    form = milder_form(single, None)
    assert (form.cuts, form.milliseconds) == ([ReduceTokens(keep=[6] * 4)], 7.0)
    quick = [(form.cuts[0].keep[0], form.milliseconds) for form in front_forms(single, None)]
    assert quick == [(8, 9.0), (6, 7.0), (2, 4.0)]


@pytest.mark.slow
def test_where_no_cascade_pays_the_single_model_is_kept(
    vit_folder, cnn_folder, colours, tmp_path, by_work
):
    given = {"students": [cnn_folder], "cascade": True, "analysis": False, **ALONE}
    results = vitedge.search(vit_folder, colours, tmp_path, max_drop=5, **given)
    assert [each.cascade for each in results.variants] == [None, None] and results.budget.met
    assert "No cascade beat the best single model" in " ".join(results.warnings)
