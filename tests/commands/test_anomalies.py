"""Finding defects from good parts alone, through every command."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import av
import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image
from sklearn.metrics import average_precision_score, roc_auc_score
from tiny import pass_names, plate, write_plates

import vitedge
from vitedge.data.folders import image_file

QUICK = {"baselines": ["none"], "analysis": False}


def answers(run, folder):
    return {Path(each.path): each for each in vitedge.predict(run, folder)}


def test_mvtec_layout_gives_a_detector_and_says_so(run, vit_folder, plates, tmp_path):
    done = run("finetune", vit_folder, "--data", plates, "--out", tmp_path / "out")
    assert done.code in (0, 3) and "the task is to find defects" in done.err
    assert "not used" not in done.err and "AUROC" in done.said and "pixel AP" in done.said
    page = (tmp_path / "out/report.html").read_text()
    assert page.index("Missed defects") < page.index("Rejected good parts") < page.index("Anomaly")
    assert "Caught defects" in page and "good/" not in page


def test_a_model_that_misses_most_defects_is_not_to_be_shipped(run, vit_folder, plates, tmp_path):
    data = shutil.copytree(plates, tmp_path / "data")
    write_plates(data / "test/invisible", range(500, 600))
    # With fewer that show, chance can take its AUROC so low that the verdict gives that reason.
    write_plates(data / "test/dark", range(600, 640), data / "ground_truth/dark")
    done = run("finetune", vit_folder, "--data", data, "--out", tmp_path / "out")
    results = vitedge.load_results(tmp_path / "out")
    assert results.variants[0].gate.escapes.rate > 0.5 and results.decision == "ship-nothing"
    assert "Ship nothing yet. Your model misses most of the defects." in done.said
    assert done.code == 0 and results.budget.met
    packed = run("pack", tmp_path / "out", "--for", "cpp", "--out", tmp_path / "pack")
    assert packed.code == 2 and "misses most of the defects" in " ".join(packed.err.split())


def test_its_figures_are_those_of_scikit_learn(detector, plates):
    [found], given = vitedge.load_results(detector).variants, answers(detector, plates / "test")
    is_defect = np.array([path.parent.name != "good" for path in given])
    scores = [each.anomaly for each in given.values()]
    assert found.accuracy == pytest.approx(100 * roc_auc_score(is_defect, scores))
    assert found.accuracy > 95
    passed = np.array([each.passed for each in given.values()])
    assert found.gate.escapes.count == (passed & is_defect).sum()
    assert found.gate.false_rejects.count == (~passed & ~is_defect).sum()
    assert [each.label for each in found.classes] == ["good", "bright", "dark"]
    masks = [plates / f"ground_truth/{x.parent.name}/{x.stem}_mask.png" for x in given]
    truth = [np.array(Image.open(x)) if x.exists() else np.zeros((48, 64)) for x in masks]
    levels = [each.map for each in given.values()]
    expected = average_precision_score(np.ravel(truth) >= 128, np.ravel(levels))
    assert found.anomaly.pixel_ap == pytest.approx(100 * expected)
    assert vitedge.evaluate(detector, plates).accuracy == found.accuracy


def test_the_file_is_right_by_itself(detector, plates):
    session = onnxruntime.InferenceSession(detector / "bundle/model.onnx")
    assert [each.name for each in session.get_outputs()] == ["score", "map"]
    files = sorted((plates / "test/dark").iterdir())[:3]
    transform = vitedge.load_model(detector).transform
    pixels = np.stack([np.asarray(transform(Image.open(each))) for each in files])
    scores, maps = session.run(None, {"pixels": pixels})
    assert scores[:, 0] == pytest.approx(
        [x.anomaly for x in vitedge.predict(detector, files)], 1e-4
    )
    assert maps.shape == (3, 1, 5, 5) and maps.max((1, 2, 3)) == pytest.approx(scores[:, 0])


def test_the_bundle_shows_where_a_defect_is(detector, tmp_path):
    plate(7, (44, 8, 54, 18)).save(part := tmp_path / "part.png")
    before = part.read_bytes()
    command = [sys.executable, detector / "bundle/predict.py", "--json", "--maps", tmp_path, part]
    for _ in range(2):  # it writes over its own map, and never over the image
        found = json.loads(subprocess.check_output(command))
        assert found["map"] == str(tmp_path / "part-2.png") and part.read_bytes() == before
    assert set(found) == {"path", "anomaly", "passed", "regions", "map"} and not found["passed"]
    left, top, right, bottom = found["regions"][0]["box"]
    assert left <= 49 <= right <= 64 and top <= 13 <= bottom and left > 10 and bottom < 44
    levels = np.array(Image.open(found["map"]))
    row, column = np.unravel_index(levels.argmax(), levels.shape)
    assert levels.shape == (48, 64) and abs(row - 13) < 10 and abs(column - 49) < 13
    assert np.array_equal(
        vitedge.Predictor(detector).predict(np.array(Image.open(part))).map, levels
    )


@pytest.mark.parametrize("level", [0, 110, 255])
def test_a_blank_frame_is_rejected(detector, level):
    assert vitedge.Predictor(detector).predict(np.full((48, 64), level, np.uint8)).passed is False


@pytest.mark.slow
def test_new_good_parts_are_rejected_at_about_the_rate(vit_folder, tmp_path):
    """One threshold rests on a hundred parts, and so is about 4 points off."""
    rates = []
    for first in (0, 1000, 2000):
        write_plates(data := tmp_path / f"good{first}", range(first, first + 500))
        vitedge.finetune(vit_folder, data, out := tmp_path / str(first), max_false_rejects=0.2)
        predictor = vitedge.Predictor(out)
        rates += [not predictor(plate(9000 + at)).passed for at in range(400)]
    assert 0.11 < np.mean(rates) < 0.21


def test_with_no_defects_the_verdict_says_that_none_was_measured(vit_folder, plates, tmp_path):
    results = vitedge.finetune(vit_folder, plates / "train/good", tmp_path / "out")
    [found] = results.variants
    assert "Missed defects were not measured" in results.verdict
    assert found.gate.escapes.total == 0 and [*found.metrics] == ["synthetic-auroc"]
    assert found.gate.false_rejects.total == found.classes[0].images


@pytest.mark.parametrize("count", [4, 12])
def test_misfiled_defects_are_named_and_left_out(vit_folder, plates, tmp_path, count):
    shutil.copytree(plates, data := tmp_path / "data")
    files = [data / f"train/good/bad{at}.png" for at in range(count)]
    for at, file in enumerate(files):
        plate(700 + at, (8 + 3 * at, 4 + 2 * at, 20 + 3 * at, 16 + 2 * at)).save(file)
    results = vitedge.finetune(vit_folder, data, tmp_path / "out")
    [named] = [each for each in results.warnings if "misfiled" in each]
    assert all(str(file) in named for file in files) and named.count(".png") <= count + 2
    used = json.loads((tmp_path / "out/bundle/manifest.json").read_text())["fitted_on"]
    assert not {image_file(file).digest for file in files} & {*used}
    assert not any(each.passed for each in vitedge.predict(tmp_path / "out", files))
    assert results.variants[0].classes[2].recall > 90


def test_labelled_defects_set_a_threshold_for_escapes(run, vit_folder, plates, tmp_path):
    shutil.copytree(plates / "test", data := tmp_path / "data")
    shutil.copytree(plates / "train/good", data / "good", dirs_exist_ok=True)
    (data / "good").rename(data / "intact")
    given = "finetune", vit_folder, "--data", data, "--output", "anomaly", "--out", tmp_path / "out"
    assert "--ok-class" in run(*given).err
    assert run(*given, "--ok-class", "intact", "--max-escape", 0.2).code in (0, 3)
    gate = vitedge.load_results(tmp_path / "out").variants[0].gate
    assert (gate.ok_class, gate.max_escape) == ("intact", 0.2) and gate.escapes.rate <= 0.3


def too_few(data):
    for path in sorted((data / "train/good").iterdir())[15:]:
        path.unlink()


def small_mask(data):
    Image.new("L", (8, 8)).save(data / "ground_truth/dark/300_mask.png")


def stray_mask(data):
    Image.new("L", (64, 48)).save(data / "ground_truth/dark/lost_mask.png")


@pytest.mark.parametrize(
    ("spoil", "flags", "said"),
    [
        (too_few, "", "It takes 19 good parts"),
        (small_mask, "", "300_mask.png is 8 x 8 px"),
        (stray_mask, "", "lost_mask.png has no image"),
        (id, "--max-false-rejects 0.001", "It takes 999 good parts"),
        (id, "--max-escape 0.1", "needs labelled defects"),
        (id, "--epochs 2", "only remembers good parts"),
        (id, "--reject-unknown 0.1", "Leave out --reject-unknown"),
        (id, "--tile 32 --resize crop", "takes no --resize"),
    ],
)
def test_bad_input_is_refused(run, vit_folder, plates, tmp_path, spoil, flags, said):
    spoil(shutil.copytree(plates, tmp_path / "data"))
    out = "--out", tmp_path / "out"
    done = run("finetune", vit_folder, "--data", tmp_path / "data", *flags.split(), *out)
    assert done.code == 2 and said in " ".join(done.err.split()) and not out[1].exists()


def test_what_a_detector_cannot_do_is_refused(run, detector, vit_folder, colours, tmp_path):
    out = "--out", tmp_path / "out"
    assert "one class" in run("pack", detector / "bundle", "--for", "deepstream", *out).err
    assert "Start from the original" in run("finetune", detector, "--data", colours, *out).err
    assert "--tile is for" in run("export", vit_folder, "--tile", 32, *out).err
    assert "bank of good parts" in run("benchmark", detector, "--size", 32).err
    assert "good class" in run("evaluate", detector, "--data", colours).err


@pytest.mark.slow
def test_compressing_makes_a_new_bank_and_gives_a_cnn_the_same_head(
    detector, cnn_folder, plates, tmp_path
):
    results = vitedge.compress(detector, plates, tmp_path / "out", baselines=[str(cnn_folder)])
    original, compressed, *cnns = results.variants
    assert compressed.precision == "int8" and compressed.accuracy > 90
    assert compressed.gate.threshold != original.gate.threshold
    assert [each.precision for each in cnns] == ["fp32", "int8"]
    assert all(each.accuracy > 70 and each.gate for each in cnns)
    assert not [each for each in results.warnings if "partial" in each]
    compared = vitedge.compare(detector, tmp_path / "out", plates)
    assert compared.drop == pytest.approx(compressed.drop)


@pytest.mark.slow
def test_every_pass_that_needs_no_labels_works(detector, plates, tmp_path):
    passes = [{"resize": {"size": 32}}, {"prune_heads": {"ratio": 0.25}}]
    passes += [{"limit_bank": {"centres": 7}}]
    passes += [{"prune_mlp": {"ratio": 0.25}}, {"distill": {"epochs": 1}}, {"qat": {"epochs": 1}}]
    (recipe := tmp_path / "all.yaml").write_text(json.dumps({"passes": passes}))
    results = vitedge.compress(detector, plates, tmp_path / "out", recipe=recipe, **QUICK)
    assert results.variants[1].accuracy > 85
    constants = onnx.load(tmp_path / "out/bundle/model.onnx").graph.initializer
    assert next(x.dims[1] for x in constants if x.name.startswith("bank/") and x.dims[1:]) <= 7


@pytest.mark.slow
@pytest.mark.parametrize("target", ["openvino", "jetson-xavier-nx", "jetson-orin-nano"])
def test_another_target_gets_the_same_scores(detector, plates, tmp_path, target):
    vitedge.export_model(detector, tmp_path / "out", target=target)
    ours, theirs = (answers(each, plates / "test/dark") for each in (tmp_path / "out", detector))
    assert [x.anomaly for x in ours.values()] == pytest.approx(
        [x.anomaly for x in theirs.values()], 0.03
    )


@pytest.mark.slow
def test_a_search_finds_a_faster_one_and_its_recipe_replays(
    detector, cnn_folder, plates, tmp_path, steady_search, caplog
):
    options = QUICK | {"max_drop": 15, "students": [str(cnn_folder)]}
    with caplog.at_level("DEBUG", "vitedge"):
        found = vitedge.search(detector, plates, tmp_path / "out", **options)
    assert "with a bank of" in caplog.text
    original, winner = found.variants
    assert winner.gmacs_exported < original.gmacs_exported and winner.drop < 15
    assert winner.anomaly.synthetic_recall and "teach" not in pass_names(
        tmp_path / "out/recipe.yaml"
    )
    recipe = tmp_path / "out/recipe.yaml"
    again = vitedge.compress(detector, plates, tmp_path / "again", recipe=recipe, **QUICK)
    assert again.variants[1].sha256 == winner.sha256


def test_a_clip_has_a_map_for_each_frame_and_fails_with_its_worst(detector, tmp_path):
    with av.open(clip := tmp_path / "line.mkv", "w") as file:
        stream = file.add_stream("ffv1", 10, width=64, height=48)
        for picture in (plate(1), plate(2, (20, 20, 32, 32)), plate(3)):
            file.mux(stream.encode(av.VideoFrame.from_image(picture.convert("RGB"))))
        file.mux(stream.encode())
    *frames, whole = vitedge.predict(detector, clip, maps=tmp_path / "maps")
    assert [Path(each.map).name for each in frames] == [f"line.{at}.png" for at in range(3)]
    assert (frames[1].passed, whole.passed, whole.map) == (False, False, None)


@pytest.mark.slow
def test_a_search_from_a_backbone_infers_the_task(
    run, blind_folder, plates, tmp_path, steady_search
):
    flags = "--max-drop", 20, "--student", "none", "--baseline", "none", "--no-analysis"
    done = run("search", blind_folder, "--data", plates, *flags, "--out", tmp_path)
    assert done.code in (0, 3) and "the task is to find defects" in done.err
    assert vitedge.load_results(tmp_path).metric == "auroc"


def test_drift_needs_no_option(detector):
    predictor, frames = vitedge.Predictor(detector), [plate(5000 + at) for at in range(100)]
    assert not predictor.drift(frames).drifted
    assert "darker" in predictor.drift([each.point(lambda x: x // 2) for each in frames]).causes


@pytest.mark.slow
def test_tiles_find_a_small_defect_in_a_large_frame(run, vit_folder, tmp_path):
    size = 200, 130
    write_plates(tmp_path / "good", range(60), size=size)
    vitedge.finetune(vit_folder, tmp_path / "good", tmp_path / "out", tile=40)
    predictor = vitedge.Predictor(tmp_path / "out")
    for left, top in ((0, 0), (97, 61), (186, 116)):
        found = predictor(plate(999, (left, top, left + 14, top + 14), size=size))
        box = found.regions[0]["box"]
        assert not found.passed and found.map.shape == size[::-1]
        assert box[0] <= left + 7 <= box[2] < box[0] + 50 and box[1] <= top + 7 <= box[3]
    on_openvino = vitedge.Predictor(tmp_path / "out", engine="openvino")
    assert on_openvino(plate(1, size=size)).anomaly == pytest.approx(
        predictor(plate(1, size=size)).anomaly, 1e-3
    )
    with pytest.raises(vitedge.InputError, match="the most is 1,024"):
        predictor(np.zeros((2000, 2000), np.uint8))
    done = run("pack", tmp_path / "out/bundle", "--for", "cpp", "--out", tmp_path / "pack")
    assert done.code == 2 and "tiles" in done.err
