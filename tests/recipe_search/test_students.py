import math
import shutil
from dataclasses import replace
from itertools import cycle

import numpy as np
import pytest
import timm
from tiny import TARGET, VIT, pass_names, save_timm, timm_vit

import vitedge
from vitedge.data.folders import unlabelled_images
from vitedge.deploy.harness import cpu_harness
from vitedge.models.importers import from_timm
from vitedge.models.loading import load_model
from vitedge.models.model import Model
from vitedge.recipe_search import estimator, proposers
from vitedge.recipe_search.driver import ROW_GMACS, Contest
from vitedge.recipe_search.judge import Judge
from vitedge.recipe_search.latency import Timer
from vitedge.recipe_search.race import Rung
from vitedge.recipe_search.trials import Trials
from vitedge.support.constraints import Constraints
from vitedge.support.settings import read_yaml
from vitedge.training.problem import Problem
from vitedge.training.teach import teach

ALONE = {"baselines": ["none"], "threads": 1}
QUICK = {"max_drop": 5, "analysis": False, **ALONE}
pytestmark = pytest.mark.usefixtures("steady_search")


@pytest.fixture(scope="module")
def wide(tmp_path_factory, colours):
    """Knows the colours, and is slower than `vit_folder` however it is cut."""
    arguments, folder = VIT | {"embed_dim": 128, "depth": 2}, tmp_path_factory.mktemp("wide")
    backbone = save_timm(folder / "backbone", timm_vit(num_classes=0, **arguments), [], arguments)
    vitedge.finetune(backbone, colours, folder / "tuned", mode="probe")
    return folder / "tuned"


@pytest.fixture(scope="module")
def small_backbone(tmp_path_factory):
    return save_timm(tmp_path_factory.mktemp("small"), timm_vit(num_classes=0), [], VIT)


@pytest.fixture(scope="module")
def taught(wide, vit_folder, colours, photos, tmp_path_factory):
    out, given = tmp_path_factory.mktemp("taught"), {"calibration": photos, **ALONE}
    return out, vitedge.search(wide, colours, out, max_drop=5, students=[vit_folder], **given)


@pytest.mark.slow
def test_a_faster_student_wins_and_is_said_to_be_one(taught, vit_folder):
    out, results = taught
    original, winner = results.variants
    assert results.budget.met and winner.is_student and not original.is_student
    assert (winner.source, winner.licence) == (vit_folder.name, "mit")
    assert load_model(out).vit.structure.width == VIT["embed_dim"]
    for file in ("report.html", "bundle/MODEL_CARD.md"):
        assert f"those of {vit_folder.name} (licence: mit)" in (out / file).read_text()
    assert "What each block keeps" not in (out / "report.html").read_text()
    assert winner.analysis.steps[1].passes == ["student"]
    assert all(pass_names(out / each.recipe)[0] == "student" for each in results.search.front)


def test_its_recipe_replays_to_the_same_file(taught, wide, colours, photos, tmp_path):
    out, results = taught
    given = {"calibration": photos, "recipe": out / "recipe.yaml", "analysis": False, **ALONE}
    again = vitedge.compress(wide, colours, tmp_path, **given)
    assert again.variant("search").sha256 == results.variant("search").sha256
    # The original's answers carry the labels that are held out, so no head is fitted on them.
    steps = [settings for step in load_model(out).card.steps for settings in step.values()]
    assert {each["unlabelled"] for each in steps if "unlabelled" in each} == {0}


@pytest.mark.slow
def test_with_no_labels_a_student_learns_from_the_teacher_and_wins(
    wide, small_backbone, colours, photos, tmp_path
):
    data, given = colours / "val", {"calibration": photos, "analysis": False, **ALONE}
    out = tmp_path / "out"
    results = vitedge.search(wide, data, out, max_drop=8, students=[small_backbone], **given)
    winner = results.variant("search")
    assert results.search.judged_by == "answers" and results.budget.met and winner.is_student
    again = vitedge.compress(wide, data, tmp_path / "again", recipe=out / "recipe.yaml", **given)
    assert again.variant("search").sha256 == winner.sha256
    searched, replayed = (load_model(tmp_path / each).card.fitted_on for each in ("out", "again"))
    assert set(replayed) < set(searched)  # the rest confirmed it


@pytest.mark.slow
def test_no_student_gets_a_head_from_images_that_lack_a_class(
    wide, small_backbone, colours, photos, tmp_path
):
    """Those that judge lack it too, so no estimate would show the loss."""
    some = shutil.copytree(photos, tmp_path / "some", ignore=shutil.ignore_patterns("blue"))
    given = {"calibration": some, "students": [small_backbone], **QUICK}
    results = vitedge.search(wide, colours / "val", tmp_path / "out", **given)
    assert not results.variant("search").is_student


@pytest.mark.slow
@pytest.mark.parametrize("has_judges", [True, False])
def test_the_results_say_who_judged_a_student(
    wide, vit_folder, colours, photos, tmp_path, monkeypatch, has_judges
):
    same_order = tmp_path / "student"
    vitedge.finetune(vit_folder, colours, same_order, mode="probe")
    monkeypatch.setattr(estimator, "load_judges", lambda *_: [load_model(wide)] * has_judges)
    monkeypatch.setenv("VITEDGE_CACHE", str(tmp_path / "cache"))
    given = {"calibration": photos, "students": [same_order], **QUICK}
    results = vitedge.search(wide, colours / "val", tmp_path / "out", **given)
    page = (tmp_path / "out/report.html").read_text()
    assert len(results.search.judges) == has_judges == ("checked the student" in page)
    assert has_judges != any("nor independent models" in each for each in results.warnings)


@pytest.mark.slow
def test_a_model_that_meets_a_latency_budget_whole_needs_no_student(
    wide, small_backbone, colours, photos, tmp_path
):
    given = {"calibration": photos, "students": [small_backbone], "analysis": False, **ALONE}
    original, winner = vitedge.search(
        wide, colours / "val", tmp_path, max_latency=5000, **given
    ).variants
    assert not winner.is_student and winner.gmacs_exported == original.gmacs_exported


def test_listed_students_are_tried_only_if_they_are_smaller(vit_folder, monkeypatch, caplog):
    """Nothing can be downloaded here, so each that is tried is skipped by name."""
    teacher = load_model(vit_folder)
    assert not proposers.load_students(["auto"], teacher, TARGET) and not caplog.messages
    monkeypatch.setattr(Model, "gmacs", lambda *_: 0.4)
    skipped = (
        "The student mobilenetv3_large_100.ra_in1k was skipped, as it could not be downloaded."
    )
    for name in ("auto", "none"):
        assert not proposers.load_students([name], teacher, TARGET) and caplog.messages == [skipped]


LISTED = {entry["model"]: entry for entry in read_yaml(proposers.LIST_FILE)}
DINO = LISTED.pop("facebook/dinov2-small")


@pytest.mark.slow
@pytest.mark.parametrize("entry", LISTED.values(), ids=LISTED)
def test_the_list_agrees_with_timm(entry):
    assert timm.get_pretrained_cfg(entry["model"]).license == entry["licence"]
    assert from_timm.untrained(entry["model"]).gmacs() == pytest.approx(entry["gmacs"], rel=0.05)


@pytest.mark.slow
def test_dinov2_agrees_with_timm_s_copy_at_the_size_of_its_own_processor():
    name = "vit_small_patch14_dinov2.lvd142m"
    assert timm.get_pretrained_cfg(name).license == DINO["licence"]
    (model := from_timm.untrained(name)).resize((224, 224))
    assert model.gmacs() == pytest.approx(DINO["gmacs"], rel=0.05)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--student", "mobilenetv3_larg_100"], "--student mobilenetv3_larg_100 cannot be used"),
        (["--student", "auto", "--student", "none"], "Give one or the other"),
        (["--student", ""], "--student is empty"),
    ],
)
def test_a_bad_student_exits_2_before_any_work(run, vit_folder, colours, tmp_path, options, cause):
    given = "--data", colours, "--max-drop", 1, "--out", tmp_path / "out"
    done = run("search", vit_folder, *given, *options)
    assert done.code == 2 and cause in done.err and not (tmp_path / "out").exists()


@pytest.fixture(scope="module")
def nearly_blind(tmp_path_factory):
    """It sees only a faint grey, so no head can tell the colours. A little training mends that."""
    arguments = VIT | {"depth": 1}
    module = timm_vit(num_classes=0, **arguments)
    module.patch_embed.proj.weight[:] = 0.01 * module.patch_embed.proj.weight.mean(1, keepdim=True)
    return save_timm(tmp_path_factory.mktemp("nearly-blind"), module, [], arguments)


@pytest.mark.slow
def test_where_a_probe_fails_a_trained_student_wins_and_replays(
    wide, nearly_blind, colours, tmp_path, monkeypatch
):
    # A real student's errors are not halved by training, so none that guesses would get any.
    monkeypatch.setattr("vitedge.recipe_search.judge.ERRORS_LEFT", (0, 0))
    [probe] = vitedge.finetune(nearly_blind, colours, tmp_path / "probe", mode="probe").variants
    folds = []

    def watched(model, problem, effort):
        folds.append({image.digest for image in problem.labelled})
        return teach(model, problem, effort)

    def answered(trials, candidate, held):
        found = trained_without(trials, candidate, held)
        assert (
            folds[-1].isdisjoint(image.digest for image in held)
            and len(folds[-1]) + len(held) == 58
        )
        return found

    trained_without = Trials._trained_without
    monkeypatch.setattr("vitedge.recipe_search.trials.teach", watched)
    monkeypatch.setattr(Trials, "_trained_without", answered)
    out = tmp_path / "out"
    winner = vitedge.search(wide, colours, out, students=[nearly_blind], **QUICK).variant("search")
    assert probe.top1 < 60 and winner.top1 > 95 and winner.is_student and len(folds) >= 3
    assert load_model(out).card.trained_on
    again = vitedge.compress(wide, colours, tmp_path / "again", recipe=out / "recipe.yaml", **QUICK)
    assert again.variant("search").sha256 == winner.sha256


@pytest.mark.slow
@pytest.mark.parametrize("fails_in", [{"int8"}, {"int8", "fp32"}])
def test_a_student_that_fails_as_built_is_kept_in_float_or_gives_way(
    wide, vit_folder, colours, tmp_path, monkeypatch, fails_in
):
    file_logits = Judge._file_logits

    def spoilt(judge, file):
        is_student = file.model.card.source.name == str(vit_folder)
        return file_logits(judge, file) * (
            -1 if is_student and file.model.precision in fails_in else 1
        )

    monkeypatch.setattr(Judge, "_file_logits", spoilt)
    results = vitedge.search(wide, colours, tmp_path, students=[vit_folder], **QUICK)
    winner = results.variant("search")
    assert results.budget.met and results.search.winner.drop_bound <= 5
    assert winner.is_student == ("fp32" not in fails_in)
    assert winner.precision == ("fp32" if winner.is_student else "int8")


@pytest.mark.slow
@pytest.mark.parametrize(("students", "wins"), [("auto", True), ("none", False)])
def test_a_baseline_runs_in_the_race_and_may_win_it(
    wide, cnn_folder, colours, tmp_path, monkeypatch, students, wins
):
    monkeypatch.setattr(Timer, "of_models", lambda _, models: [1e-3] * len(models))
    cnn = load_model(cnn_folder).network.module
    cnn = save_timm(tmp_path / "cnn", cnn, ["a", "b", "c"], {})
    options = QUICK | {"baselines": [str(cnn)], "students": [students]}

    def of_files(_, files):
        return [1e-3 if "cnn" in each.manifest.source.name else 1 for each in files]

    monkeypatch.setattr(Timer, "of_files", of_files)
    results = vitedge.search(wide, colours, tmp_path / "out", **options)
    assert (results.variant("search").source == "cnn") == wins and results.budget.met
    rows = [each for each in results.variants if each.role == "baseline"]
    assert len(rows) == (0 if wins else 2)
    assert len([*(tmp_path / "out/variants").iterdir()]) == 1 + len(rows)
    for row in rows:
        assert load_model(tmp_path / "out" / row.bundle).card.trained_on and row.top1 > 90
    assert not results.search.baselines_cut_short and "The time ran out" not in results.verdict


@pytest.mark.slow
@pytest.mark.parametrize("helps", [True, False])
def test_a_baseline_is_trained_if_its_trial_beats_its_head(
    wide, cnn_folder, colours, tmp_path, monkeypatch, helps
):
    def spoilt(judge, tried, answers, *rest):
        is_spoilt = not tried.backbone.may_win and tried.is_trained != helps
        record(judge, tried, answers.roll(1, 0) if is_spoilt else answers, *rest)

    record = Judge._record
    monkeypatch.setattr(Judge, "_record", spoilt)
    cnn = save_timm(tmp_path / "cnn", load_model(cnn_folder).network.module, ["a", "b", "c"], {})
    options = QUICK | {"baselines": [str(cnn)], "students": ["none"]}
    results = vitedge.search(wide, colours, tmp_path / "out", **options)
    row, _ = (each for each in results.variants if each.role == "baseline")
    assert bool(load_model(tmp_path / "out" / row.bundle).card.trained_on) == helps
    assert row.top1 > 90 and not results.search.baselines_cut_short


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seconds", "most_gmacs", "is_stopped", "rows", "said"),
    [
        (0, math.inf, False, 2, "The time ran out"),  # untrained
        (math.inf, ROW_GMACS, False, 1, "The time ran out"),  # not in INT8
        (0, 0, False, 0, "The time ran out"),
        (math.inf, math.inf, True, 1, "The search was stopped"),
    ],
)
def test_the_verdict_names_a_baseline_that_was_cut_short(
    wide, cnn_folder, colours, tmp_path, monkeypatch, seconds, most_gmacs, is_stopped, rows, said
):
    def with_little_time(contest):
        contest.deadline.seconds = seconds
        monkeypatch.setattr(contest, "_has_time_for", lambda gmacs: gmacs <= most_gmacs)
        yield from baseline_rows(contest)
        if is_stopped:
            raise KeyboardInterrupt

    baseline_rows = Contest.baseline_rows
    monkeypatch.setattr(Contest, "baseline_rows", with_little_time)
    cnn = save_timm(tmp_path / "cnn", load_model(cnn_folder).network.module, ["a", "b", "c"], {})
    options = QUICK | {"baselines": [str(cnn)], "students": ["none"]}
    results = vitedge.search(wide, colours, tmp_path / "out", **options)
    assert sum(each.role == "baseline" for each in results.variants) == rows
    assert results.search.was_interrupted == is_stopped
    [name] = results.search.baselines_cut_short
    assert name.startswith("cnn") and f"{said} before {name} had a full turn" in results.verdict


@pytest.mark.slow
def test_a_head_that_is_fitted_again_in_int8_is_not_judged_on_what_it_learned(
    wide, photos, tmp_path
):
    """The labels are arbitrary, so only a head that has learned an image can get it right."""
    original, harness = load_model(wide), cpu_harness(1)
    names = cycle(original.card.labels)
    images = [replace(each, class_name=next(names)) for each in unlabelled_images(photos)]
    problem = Problem(images, harness.target, images, Constraints(max_drop=5))
    (contest := Contest(original, problem, harness, tmp_path)).enter([], [], False)
    pooled = [each for each in contest.judge.field if each.readout == "pooled"][-1]
    contest.race.advance(pooled, Rung.ALL_IMAGES)
    contest.judge.build(pooled, must_hold=False)
    judging = contest._roles.judging
    truth = np.array(original.card.truth(judging))
    own = np.stack([*harness.logits("the file", pooled.file.artifact, judging)])
    learned, judged = (np.mean(x.argmax(1) == truth) for x in (own, pooled.answers.numpy()))
    assert pooled.file.model.precision == "int8" and learned > 0.6 and judged < 0.45
