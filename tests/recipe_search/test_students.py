import math
import shutil
from collections import ChainMap
from dataclasses import replace

import pytest
import timm
from hypothesis import given
from hypothesis import strategies as st
from tiny import TARGET, VIT, pass_names, save_timm, timm_vit

import vitedge
from vitedge.data.folders import ImageFile
from vitedge.deploy.harness import cpu_harness
from vitedge.models.importers import from_timm
from vitedge.models.loading import load_model
from vitedge.models.model import Model
from vitedge.passes.cut import ReduceTokens, Resize
from vitedge.passes.teach import FitHead, Student
from vitedge.recipe_search import by_teacher, driver, students, sweep
from vitedge.recipe_search.context import BuiltFile, Outcome, best_outcome
from vitedge.recipe_search.estimator import AccuracyCriterion, Estimate, screening_images
from vitedge.recipe_search.students import MIN_EPOCHS
from vitedge.support.constraints import Constraints
from vitedge.support.settings import read_yaml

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
    assert load_model(out).card.steps[0]["student"]["unlabelled"] == 120


@pytest.mark.slow
def test_if_no_student_holds_the_budget_the_own_weights_win(wide, blind_folder, colours, tmp_path):
    results = vitedge.search(wide, colours, tmp_path, students=[blind_folder], **QUICK)
    original, winner = results.variants
    assert results.budget.met and winner.source == original.source and not winner.is_student
    assert winner.gmacs_exported < original.gmacs_exported


@pytest.mark.slow
def test_so_they_do_if_a_student_fails_only_once_it_is_built(
    wide, vit_folder, colours, tmp_path, monkeypatch
):
    file_answers, refused = AccuracyCriterion.file_answers, []

    def strict(self, model, artifact):
        if model.card.source.name != str(vit_folder):
            return file_answers(self, model, artifact)
        refused.append(artifact)
        return -self.answers(model)

    monkeypatch.setattr(AccuracyCriterion, "file_answers", strict)
    results = vitedge.search(wide, colours, tmp_path, students=[vit_folder], **QUICK)
    assert refused and results.budget.met and not results.variant("search").is_student


@pytest.mark.slow
def test_a_student_that_fails_in_int8_is_kept_in_float(
    wide, vit_folder, colours, tmp_path, monkeypatch
):
    file_answers = AccuracyCriterion.file_answers

    def strict(self, model, artifact):
        return file_answers(self, model, artifact) * (-1 if model.scheme else 1)

    monkeypatch.setattr(AccuracyCriterion, "file_answers", strict)
    monkeypatch.setattr("vitedge.recipe_search.front.MAX_BUILDS", 1)
    results = vitedge.search(wide, colours, tmp_path, students=[vit_folder], **QUICK)
    assert results.budget.met and results.search.winner.drop_bound <= 5
    assert results.variant("search").is_student and results.variant("search").precision == "fp32"


@pytest.mark.slow
@pytest.mark.parametrize(("least", "counts"), [(10, [16, 12, 10, 10]), (16, None)])
def test_before_that_it_gets_tokens_back_in_int8(
    wide, vit_folder, colours, tmp_path, monkeypatch, least, counts
):
    def swept(self, model, *_):
        if model.card.source.name != str(vit_folder):
            return sweep.UNCUT, math.inf
        return [Resize(size=(32, 32)), ReduceTokens(keep=[16, 8, 4, 4]), FitHead()], 1.0

    def strict(self, model, artifact):
        cuts = [block.reduction.keep for block in model.vit.blocks if block.reduction]
        return self._reference * (-1 if min(cuts, default=16) < least else 1)

    monkeypatch.setattr(driver._BackboneSearch, "_sweep_with_refits", swept)
    monkeypatch.setattr(AccuracyCriterion, "file_answers", strict)
    monkeypatch.setattr(driver, "FRONT_COST", math.inf)
    results = vitedge.search(wide, colours, tmp_path, students=[vit_folder], **QUICK)
    steps = ChainMap(*load_model(tmp_path).card.steps)
    assert results.variant("search").precision == "int8"
    assert steps.get("reduce_tokens", {}).get("keep") == counts


@pytest.mark.slow
def test_once_time_is_up_no_other_vit_is_swept_beside_one_that_holds(
    wide, vit_folder, small_backbone, colours, tmp_path, caplog
):
    caplog.set_level("INFO", "vitedge")
    both = [vit_folder, small_backbone]
    results = vitedge.search(wide, colours, tmp_path, students=both, time_budget=1e-4, **QUICK)
    assert results.variant("search").is_student and caplog.text.count("Trying the student") == 1
    assert "no time left to try the student" in caplog.text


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
    assert len(set(searched) - set(replayed)) == results.search.judging_images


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
    monkeypatch.setattr(by_teacher, "load_judges", lambda *_: [load_model(wide)] * has_judges)
    monkeypatch.setenv("VITEDGE_CACHE", str(tmp_path / "cache"))
    given = {"calibration": photos, "students": [same_order], **QUICK}
    results = vitedge.search(wide, colours / "val", tmp_path / "out", **given)
    page = (tmp_path / "out/report.html").read_text()
    assert len(results.search.judges) == has_judges == ("judged the student" in page)
    assert has_judges != any("nor independent judges" in each for each in results.warnings)


@pytest.mark.slow
def test_labels_too_few_for_refits_still_judge_a_student(
    wide, small_backbone, colours, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr("vitedge.recipe_search.context.MIN_IMAGES_PER_CLASS", 100)
    caplog.set_level("INFO", "vitedge")
    results = vitedge.search(wide, colours, tmp_path, students=[small_backbone], **QUICK)
    assert f"By the labels, {small_backbone} loses" in caplog.text
    half = (72 - results.data.validation_images) / 2
    assert f"from {math.ceil(half)} labels" in caplog.text
    assert results.search.judging_images == math.floor(half)


@pytest.mark.slow
def test_a_distilled_student_that_wins_replays_to_the_same_file(
    wide, small_backbone, colours, photos, tmp_path, monkeypatch
):
    tried = driver._BackboneSearch._try
    monkeypatch.setattr(
        driver._BackboneSearch, "_try", lambda self, s: s.step.trains and tried(self, s)
    )
    monkeypatch.setattr("vitedge.recipe_search.students.MIN_DISTILLING_IMAGES", 40)
    monkeypatch.setattr("vitedge.recipe_search.students.MAX_EPOCHS", MIN_EPOCHS)
    out, given = tmp_path / "out", {"calibration": photos, "analysis": False, **ALONE}
    results = vitedge.search(wide, colours, out, max_drop=5, students=[small_backbone], **given)
    assert results.budget.met and load_model(out).card.steps[0]["student"]["distill"]["epochs"] == 4
    again = vitedge.compress(wide, colours, tmp_path / "again", recipe=out / "recipe.yaml", **given)
    assert again.variant("search").sha256 == results.variant("search").sha256


@pytest.mark.slow
def test_a_model_that_meets_a_latency_budget_whole_needs_no_student(
    wide, small_backbone, colours, photos, tmp_path
):
    given = {"calibration": photos, "students": [small_backbone], "analysis": False, **ALONE}
    original, winner = vitedge.search(
        wide, colours / "val", tmp_path, max_latency=5000, **given
    ).variants
    assert not winner.is_student and winner.gmacs_exported == original.gmacs_exported


@pytest.mark.slow
def test_a_cnn_can_win(wide, cnn_folder, colours, tmp_path, monkeypatch):
    monkeypatch.setattr("vitedge.recipe_search.sweep.predicted_ms", lambda *_: 1e6)
    results = vitedge.search(wide, colours, tmp_path, students=[cnn_folder], **QUICK)
    assert results.budget.met and results.variant("search").source == cnn_folder.name
    assert "Would another small CNN have done?" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("limits", "times", "meet", "winner"),
    [
        ({"max_drop": 1}, [1.0, 2.0], True, 0),
        ({"max_drop": 1}, [1.0, 1.04], True, 1),
        ({"max_drop": 1}, [1.0, 2.0], False, 1),
        ({"max_latency": 5}, [1.0, 2.0], True, 1),
        ({"max_latency": 0.5}, [1.0, 2.0], False, 0),
    ],
)
def test_which_of_two_backbones_wins(limits, times, meet, winner, monkeypatch):
    """The first is the faster, and the second the more accurate."""
    monkeypatch.setattr("vitedge.recipe_search.context.median_ms", lambda *_: times)
    files = (BuiltFile(None, None, None, None, Estimate(0, bound, 0), meet) for bound in (0.9, 0.1))
    both = [Outcome(file, 0) for file in files]
    assert best_outcome(both, Constraints(**limits), None) is both[winner]


def test_a_hopeless_student_is_dropped_on_a_part_of_the_images(
    wide, vit_folder, blind_folder, images, monkeypatch
):
    monkeypatch.setattr("vitedge.recipe_search.estimator.SCREENING_IMAGES", 30)
    teacher, harness = load_model(wide), cpu_harness(1)
    few = AccuracyCriterion(teacher, images, Constraints(max_drop=1), harness).screening
    blind, able = (Student(model=str(f)).replacement(teacher) for f in (blind_folder, vit_folder))
    assert len(few.images) == 30
    assert few.is_hopeless(few.answers(blind)) and not few.is_hopeless(few.answers(able))


@given(st.integers(2, 120), st.integers(10, 40))
def test_screening_keeps_enough_images_of_each_class_that_it_takes(classes, each):
    blank = ImageFile(None, "")
    pool = [
        replace(blank, digest=str(n), class_name=str(n % classes)) for n in range(classes * each)
    ]
    names = [image.class_name for image in screening_images(pool)]
    assert len(names) == min(400, len(pool)) and min(map(names.count, set(names))) >= 10


def test_listed_students_are_tried_only_if_they_are_smaller(vit_folder, monkeypatch, caplog):
    """Nothing can be downloaded here, so each that is tried is skipped by name."""
    teacher = load_model(vit_folder)
    assert not students.load_students(["auto"], teacher, TARGET) and not caplog.messages
    monkeypatch.setattr(Model, "gmacs", lambda *_: 0.4)
    skipped = (
        "The student mobilenetv3_large_100.ra_in1k was skipped, as it could not be downloaded."
    )
    for name in ("auto", "none"):
        assert not students.load_students([name], teacher, TARGET) and caplog.messages == [skipped]


LISTED = {entry["model"]: entry for entry in read_yaml(students.LIST_FILE)}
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
