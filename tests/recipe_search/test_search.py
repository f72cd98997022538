import json
import shutil

import numpy as np
import pytest
from PIL import Image
from tiny import VIT, pass_names, save_timm, timm_vit, write_colours

import vitedge
from vitedge.commands.search import _Cap
from vitedge.data.folders import labelled_images
from vitedge.deploy.artifact import open_artifact
from vitedge.recipe_search.judge import Judge
from vitedge.recipe_search.latency import LatencySampler
from vitedge.recipe_search.race import Deadline, Rung

ALONE = {"baselines": ["none"], "threads": 1}
REAL_TIMES = LatencySampler._medians
pytestmark = pytest.mark.usefixtures("steady_search")


@pytest.fixture(scope="module")
def unlabelled(vit_folder, colours, photos, tmp_path_factory):
    out, given = tmp_path_factory.mktemp("search"), {"calibration": photos, **ALONE}
    return out, vitedge.search(vit_folder, colours / "val", out, max_drop=8, **given)


@pytest.fixture
def search(run, vit_folder, colours, photos, tmp_path):
    def command(*more, model=vit_folder):
        images = "--data", colours / "val", "--calibration", photos
        return run("search", model, *images, "--baseline", "none", "--out", tmp_path / "out", *more)

    return command


@pytest.mark.slow
def test_it_finds_a_smaller_model_within_the_budget(unlabelled):
    out, results = unlabelled
    original, winner = results.variants
    assert results.chosen == winner.name == "search" and results.budget.met
    assert winner.gmacs_exported < 0.6 * original.gmacs_exported
    assert winner.drop <= 8 and results.search.winner.drop_bound <= 8
    assert results.search.judged_by == "answers"
    assert vitedge.load_results(out) == results
    assert results.budget.proved is False and results.budget.images_to_prove > 30
    assert f"would take about {results.budget.images_to_prove} to prove" in results.verdict


@pytest.mark.slow
def test_compress_replays_the_recipe_to_the_same_file(
    unlabelled, vit_folder, colours, photos, tmp_path
):
    out, results = unlabelled
    given = {"calibration": photos, "recipe": out / "recipe.yaml", **ALONE}
    again = vitedge.compress(vit_folder, colours / "val", tmp_path, **given)
    assert again.variant("search").sha256 == results.variant("search").sha256
    # What only judged candidates is recorded by the search, and was read by no pass.
    searched, replayed = (open_artifact(each / "bundle").manifest for each in (out, tmp_path))
    judges = set(searched.fitted_on) - set(replayed.fitted_on)
    assert len(judges) >= results.search.judging_images
    assert set(searched.fitted_on).isdisjoint(i.digest for i in labelled_images(colours / "val"))


@pytest.mark.slow
def test_scoring_images_choose_nothing(unlabelled, vit_folder, photos, tmp_path):
    write_colours(tmp_path / "other", 10, seed=7)
    given = {"calibration": photos, "max_drop": 8, **ALONE}
    other = vitedge.search(vit_folder, tmp_path / "other", tmp_path / "out", **given)
    assert other.variant("search").sha256 == unlabelled[1].variant("search").sha256


@pytest.mark.slow
def test_with_labels_each_candidate_gets_its_own_head(vit_folder, colours, tmp_path):
    results = vitedge.search(vit_folder, colours, tmp_path / "out", max_drop=5, **ALONE)
    original, winner = results.variants
    assert results.search.judged_by == "labels" and results.budget.met
    assert winner.gmacs_exported < 0.2 * original.gmacs_exported
    recipe = tmp_path / "out" / "recipe.yaml"
    assert pass_names(recipe)[-3:] == ["teach", "quantize", "teach"]
    again = vitedge.compress(vit_folder, colours, tmp_path / "again", recipe=recipe, **ALONE)
    assert again.variant("search").sha256 == winner.sha256


@pytest.mark.slow
def test_a_loose_latency_budget_removes_nothing(search, tmp_path):
    done = search("--max-latency", 5000)
    original, winner = vitedge.load_results(tmp_path / "out").variants
    assert done.code == 0 and "within the 5000 ms allowed" in done.said
    assert winner.gmacs_exported == original.gmacs_exported


@pytest.mark.slow
def test_a_budget_that_nothing_meets_exits_3_and_keeps_the_closest(search, tmp_path):
    done = search("--max-latency", 0.0001)
    results = json.loads((tmp_path / "out" / "results.json").read_text())
    assert done.code == 3 and "over the 0.0001 ms allowed" in done.said
    assert results["budget"]["met"] is False and results["search"]["front"]
    assert results["variants"][1]["gmacs_exported"] < results["variants"][0]["gmacs_exported"]


@pytest.mark.slow
def test_the_latency_table_is_measured_on_the_device(search, board, tmp_path, monkeypatch):
    monkeypatch.setattr(LatencySampler, "_medians", REAL_TIMES)
    assert search("--max-drop", 8, "--device", "board").code == 0
    results = vitedge.load_results(tmp_path / "out")
    assert results.conditions.host == "board"
    assert len([*board.folder.rglob("files/vitedge/*")]) > results.search.probes


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ([], "needs a budget"),
        (["--max-drop", -1], "--max-drop is -1"),
        (["--max-drop", "nan"], "--max-drop is nan"),
        (["--max-latency", 0], "--max-latency is 0"),
        (["--max-latency", "inf"], "--max-latency is inf"),
        (["--max-drop", 1, "--max-latency", 5], "Give one"),
        (["--max-drop", 1, "--time-budget", -5], "--time-budget is -5"),
    ],
)
def test_bad_budgets_exit_2_before_the_model_is_looked_for(search, tmp_path, options, cause):
    done = search(*options, model="no-such-model")
    assert done.code == 2 and cause in done.err and not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_cnn_is_searched_by_its_size_and_precision(search, cnn_folder, tmp_path):
    assert search("--max-drop", 8, "--no-analysis", model=cnn_folder).code == 0
    results = vitedge.load_results(tmp_path / "out")
    assert results.search.judged_by == "answers" and results.search.winner.drop_bound <= 8
    assert set(pass_names(tmp_path / "out/recipe.yaml")) <= {"resize", "quantize"}
    assert results.search.front and results.search.winner.divergence is None


@pytest.mark.slow
def test_a_model_that_lacks_the_classes_is_first_given_a_head(run, colours, tmp_path):
    backbone = save_timm(tmp_path / "backbone", timm_vit(num_classes=0), [], VIT)
    given = "--data", colours, "--baseline", "none", "--no-analysis", "--out", tmp_path / "out"
    done = run("search", backbone, "--max-drop", 5, *given)
    assert done.code == 0 and "did not know these classes, so it was given a head" in done.said
    results, tuned = vitedge.load_results(tmp_path / "out"), tmp_path / "tuned"
    [probe] = vitedge.finetune(backbone, colours, tuned, mode="probe").variants
    assert results.search.fitted_head and results.variant("original").sha256 == probe.sha256
    recipe, original = tmp_path / "out/recipe.yaml", tmp_path / "out/variants/original"
    again = vitedge.compress(original, colours, tmp_path / "again", recipe=recipe, **ALONE)
    assert again.variant("search").sha256 == results.variant("search").sha256


def test_one_stray_class_among_known_ones_is_an_error(run, vit_folder, colours, tmp_path):
    data = shutil.copytree(colours / "train", tmp_path / "data")
    (data / "green").rename(data / "geren")
    done = run("search", vit_folder, "--data", data, "--max-drop", 1, "--out", tmp_path / "out")
    assert done.code == 2 and "'geren' is not one of the model's 3 classes" in done.err


def test_new_classes_with_no_labels_to_learn_from_are_refused(search, blind_folder, tmp_path):
    done = search("--max-drop", 1, model=blind_folder)
    assert done.code == 2 and "no labelled images to teach it with" in done.err
    assert not (tmp_path / "out").exists()


def test_a_quantized_model_is_refused_by_name(search, made_for):
    assert "already quantized" in search("--max-drop", 1, model=made_for("onnxruntime", "int8")).err


@pytest.mark.slow
def test_no_candidate_on_the_front_beats_another_and_each_has_a_recipe(
    vit_folder, colours, tmp_path
):
    """On pictures of no clear tint, every cut changes some answers."""
    (photos := tmp_path / "photos").mkdir()
    for number, levels in enumerate(np.random.default_rng(0).integers(256, size=(120, 8, 8, 3))):
        Image.fromarray(levels.astype(np.uint8)).resize((40, 40)).save(photos / f"{number}.png")
    out, given = tmp_path / "out", {"calibration": photos, "analysis": False, **ALONE}
    front = vitedge.search(vit_folder, colours / "val", out, max_drop=20, **given).search.front
    assert len(front) >= 2
    assert [x.latency_ms for x in front] == sorted((x.latency_ms for x in front), reverse=True)
    assert [x.drop for x in front] == sorted(x.drop for x in front)
    given |= {"recipe": out / front[-1].recipe}
    original, fastest = vitedge.compress(
        vit_folder, colours / "val", tmp_path / "again", **given
    ).variants
    assert fastest.gmacs_exported < original.gmacs_exported


@pytest.mark.slow
def test_ctrl_c_ends_with_the_best_so_far_and_a_rerun_goes_on(
    vit_folder, colours, tmp_path, monkeypatch
):
    monkeypatch.setenv("VITEDGE_CACHE", str(tmp_path / "cache"))
    advance, pressed = Judge.advance, []

    def interrupted(judge, candidate, rung):
        if rung == Rung.BUILT and not pressed:
            pressed.append(candidate)
            raise KeyboardInterrupt
        advance(judge, candidate, rung)

    monkeypatch.setattr(Judge, "advance", interrupted)
    given = vit_folder, colours, tmp_path / "out"
    first = vitedge.search(*given, max_drop=5, analysis=False, **ALONE)
    assert first.search.was_interrupted and first.budget.met
    assert first.variant("search").gmacs_exported == pytest.approx(pressed[0].gmacs)
    monkeypatch.setattr("vitedge.recipe_search.trials.Trials._cut", None)
    monkeypatch.setattr("vitedge.recipe_search.trials.solve", None)
    monkeypatch.setattr(LatencySampler, "_medians", None)
    again = vitedge.search(*given, max_drop=5, analysis=False, **ALONE)
    assert not again.search.was_interrupted
    assert again.variant("search").sha256 == first.variant("search").sha256


@pytest.mark.slow
def test_a_file_that_fails_only_on_the_confirming_images_gives_way(search, tmp_path, monkeypatch):
    file_logits, built = Judge._file_logits, []

    def spoilt(judge, file):
        built.append(file.artifact.manifest.gmacs_exported)
        logits = file_logits(judge, file)
        logits[-4:] *= -1 if built[-1] == built[0] else 1
        return logits

    monkeypatch.setattr(Judge, "_file_logits", spoilt)
    assert "not safely within the budget" in search("--max-drop", 15, "--no-analysis").err
    assert open_artifact(tmp_path / "out/bundle").manifest.gmacs_exported == built[-1] > built[0]
    results = vitedge.load_results(tmp_path / "out")
    assert results.search.winner.drop_bound <= 15 and results.budget.met


def test_a_cap_too_short_to_measure_the_original_is_refused_at_the_start(search, tmp_path):
    done = search("--max-drop", 1, "--time-budget", 0.0001)
    assert done.code == 2 and "Give at least" in done.err and not (tmp_path / "out").exists()


@pytest.mark.parametrize(("minutes", "seconds", "overtime"), [(None, 500, 125), (5, 300, 0)])
def test_a_cap_that_the_user_gave_has_no_overtime(minutes, seconds, overtime):
    _Cap(deadline := Deadline(), minutes, passes=5000, one_pass=0.2).settle(0.1)
    assert (deadline.seconds, deadline.overtime) == pytest.approx((seconds, overtime))


def test_a_small_original_leaves_its_students_time():
    _Cap(deadline := Deadline(), None, passes=7000, one_pass=0.02).settle(0.02)
    assert deadline.seconds == pytest.approx(490)


@pytest.mark.slow
def test_a_default_cap_that_runs_out_still_gives_int8(search, tmp_path, monkeypatch):
    for name in ("USUAL_PASSES", "MIN_SECONDS_OF_A_PASS", "MIN_SECONDS_TO_RACE"):
        monkeypatch.setattr(f"vitedge.commands.search.{name}", 0)
    search("--max-drop", 20, "--no-analysis")
    original, winner = vitedge.load_results(tmp_path / "out").variants
    assert (winner.gmacs_exported, winner.precision) == (original.gmacs_exported, "int8")


@pytest.mark.slow
def test_with_too_few_images_nothing_is_cut_and_it_says_how_many_would_help(search, tmp_path):
    done = search("--max-drop", 0.5, "--no-analysis")
    original, winner = vitedge.load_results(tmp_path / "out").variants
    assert winner.gmacs_exported == original.gmacs_exported
    assert "compared on 51 images" in done.err and "About 549 more" in " ".join(done.err.split())
