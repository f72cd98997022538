"""What each released format wrote must keep opening. The archives are never changed."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

import vitedge

FORMATS = Path(__file__).parent / "formats"
ARCHIVES = sorted(FORMATS.glob("*.zip"))


@pytest.fixture(params=ARCHIVES, ids=lambda archive: archive.stem)
def stored(request, tmp_path, monkeypatch):
    """Each bundle's stored answers for `colours/val`, as class and score."""
    shutil.unpack_archive(request.param, tmp_path)
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("predictions.json").read_text())


def answers(bundle):
    return [[each.index, each.score] for each in vitedge.predict(bundle, "colours/val")]


def target_of(bundle):
    return json.loads(Path(bundle, "manifest.json").read_text())["target"]


def holds(whole, part):
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


def test_there_are_archives():
    assert ARCHIVES


def test_bundles_give_their_stored_answers(stored):
    for bundle, expected in stored.items():
        np.testing.assert_allclose(answers(bundle), expected, atol=0.01)


def test_stored_self_tests_pass(stored):
    for bundle in stored:
        predictor = vitedge.Predictor(bundle, engine="onnxruntime")
        if Path(bundle, "self_test").exists():
            assert predictor.self_test().images == 3
        else:
            with pytest.raises(vitedge.InputError, match="stores no self-test"):
                predictor.self_test()


@pytest.mark.slow
def test_checkpoints_export_to_the_same_answers(stored):
    for bundle, expected in stored.items():
        vitedge.export_model(bundle, "again", target=target_of(bundle))
        np.testing.assert_allclose(answers("again"), expected, atol=0.01)


@pytest.mark.parametrize("stored", [FORMATS / "version-5.zip"], indirect=True)
def test_an_embedding_bundle_and_its_checkpoint_give_the_stored_vectors(stored):
    expected = json.loads(Path("embeddings.json").read_text())["embedding"]
    vitedge.export_model("embedding", "again")
    for bundle in ("embedding", "again"):
        found = [each.embedding for each in vitedge.predict(bundle, "colours/val")]
        np.testing.assert_allclose(found, expected, atol=0.01)


@pytest.mark.parametrize(
    "stored", [FORMATS / "version-6-outputs.zip", FORMATS / "version-7.zip"], indirect=True
)
def test_a_multi_label_bundle_gives_its_stored_labels_and_keeps_its_thresholds(stored):
    expected = json.loads(Path("labels.json").read_text())
    vitedge.export_model("multi-label", "again")
    for bundle in ("multi-label", "again/bundle"):
        found = vitedge.predict(bundle, "colours/val")
        for said, scores in zip(found, expected, strict=True):
            assert dict(zip(said.labels, said.scores, strict=True)) == pytest.approx(
                scores, abs=0.01
            )
        assert len(json.loads(Path(bundle, "manifest.json").read_text())["thresholds"]) == 4


@pytest.mark.parametrize(
    "stored", [FORMATS / f"version-{x}.zip" for x in ("5-devices", "6-outputs", "7")], indirect=True
)
def test_a_test_for_unknown_images_gives_its_stored_novelties(stored):
    found = [each.novelty for each in vitedge.predict("run", "colours/val")]
    assert found == pytest.approx(json.loads(Path("novelties.json").read_text()), abs=0.1)
    assert not vitedge.drift("run", "colours/train").drifted


@pytest.mark.slow
@pytest.mark.parametrize(
    "stored", [FORMATS / "version-5-gates.zip", FORMATS / "version-6.zip"], indirect=True
)
@pytest.mark.parametrize("bundle", ["run/bundle", "cascade"])
def test_a_threshold_passes_the_stored_parts_and_no_covered_lens(stored, bundle):
    expected = json.loads(Path("passed.json").read_text())[bundle]
    vitedge.export_model(bundle, "again")
    vitedge.pack(bundle, "python", "pack")
    for each in (bundle, "again", "pack"):
        assert [said.passed for said in vitedge.predict(each, "colours/val")] == expected
        assert not vitedge.Predictor(each)(np.full((40, 40, 3), (170, 90, 90), np.uint8)).passed


@pytest.mark.slow
@pytest.mark.parametrize("stored", [FORMATS / "version-7-maps.zip"], indirect=True)
def test_a_detector_and_a_segmenter_give_their_stored_answers(stored):
    expected = json.loads(Path("maps.json").read_text())
    scores, passed = zip(*expected["anomalies"], strict=True)
    found = list(vitedge.predict("detector", "plates/test"))
    assert [each.anomaly for each in found] == pytest.approx(scores, 0.02)
    assert tuple(each.passed for each in found) == passed
    [again] = vitedge.export_model("detector", "detector again", data="plates").variants
    assert again.accuracy == pytest.approx(vitedge.evaluate("detector", "plates").accuracy, abs=5)
    vitedge.export_model("segmenter", "again")
    for bundle in ("segmenter", "again"):
        areas = [each.areas for each in vitedge.predict(bundle, "scenes/val/images")]
        assert areas == [pytest.approx(each, abs=0.005) for each in expected["areas"]]
    for run in ("detector", "segmenter"):
        written = json.loads(Path(run, "results.json").read_text())
        assert holds(vitedge.load_results(run).model_dump(mode="json"), written)


@pytest.mark.parametrize("stored", [FORMATS / "version-6.zip"], indirect=True)
def test_stored_fingerprints_still_tell_a_copy(stored):
    unused = vitedge.evaluate("run", "colours/train").images
    for file in Path("colours/train").glob("*/*.png"):
        Image.open(file).save(file.with_suffix(".jpg"), quality=95)
        file.unlink()
    assert vitedge.evaluate("run", "colours/train").images == unused == 6


@pytest.mark.slow
def test_bundles_can_be_packed(stored):
    assert vitedge.pack("run/bundle", "cpp", "pack").size_mb > 0


def test_results_keep_every_field(stored):
    written = json.loads(Path("run/results.json").read_text())
    assert holds(vitedge.load_results("run").model_dump(mode="json"), written)


@pytest.mark.slow
def test_the_recipe_replays(stored):
    options = {"recipe": "run/recipe.yaml", "target": target_of("run/bundle")}
    vitedge.compress("vit", "colours", "again", baselines=["none"], **options)
    before, after = (
        yaml.safe_load(Path(run, "recipe.yaml").read_text()) for run in ("run", "again")
    )
    assert holds(after["passes"], before["passes"])
    np.testing.assert_allclose(answers("again"), stored["run/bundle"], atol=0.02)
