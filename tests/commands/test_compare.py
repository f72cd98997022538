import json
import shutil

import numpy as np
import onnxruntime
import pytest
from safetensors.torch import load_file, save_file
from tiny import pixels_of

import vitedge
from vitedge.data.folders import labelled_images
from vitedge.deploy.bundle import amend_manifest
from vitedge.models.loading import load_model


def with_head(source, folder, change, labels=None):
    shutil.copytree(source, folder)
    weights = load_file(folder / "model.safetensors")
    weights["head.weight"], weights["head.bias"] = change(
        weights["head.weight"], weights["head.bias"]
    )
    save_file({name: each.clone() for name, each in weights.items()}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    if labels:
        config |= {"label_names": labels, "num_classes": len(labels)}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def pair(vit_folder, tmp_path_factory):
    """The new model never says green."""
    out = tmp_path_factory.mktemp("pair")
    worse = with_head(vit_folder, out / "worse", lambda w, b: (w, b - b.new_tensor([0, 99, 0])))
    for name, model in (("old", vit_folder), ("new", worse)):
        vitedge.export_model(model, out / name)
    return out / "old", out / "new"


def said_by(run, folder):
    model, session = load_model(run), onnxruntime.InferenceSession(run / "bundle/model.onnx")
    [logits] = session.run(["logits"], {"pixels": pixels_of(model, folder).numpy()})
    return np.array(model.card.labels)[logits.argmax(1)]


def test_the_figures_are_those_of_the_two_files(run, pair, colours, tmp_path):
    page = tmp_path / "new" / "page.html"
    done = run("compare", *pair, "--data", colours, "--max-drop", 5, "--out", page, "--json")
    found, images = json.loads(done.out), labelled_images(colours / "val")
    truth = np.array([image.class_name for image in images])
    old, new = (said_by(each, colours / "val") for each in pair)
    assert done.code == 3 and found["verdict"].startswith("NEW misses the budget.")
    assert found["drop"] == pytest.approx(100 * (np.mean(old == truth) - np.mean(new == truth)))
    assert 0 < found["drop_ci"][0] < found["drop"] < found["drop_ci"][1]
    assert found["agreement"] == pytest.approx(100 * np.mean(old == new))
    changed = {str(images[at].path): (old[at], new[at]) for at in np.flatnonzero(old != new)}
    assert {each["path"]: (each["old"], each["new"]) for each in found["changed"]} == changed
    for each in found["classes"]:
        own = truth == each["label"]
        recalls = [100 * np.mean(said[own] == truth[own]) for said in (old, new)]
        assert [each["old_recall"], each["new_recall"]] == pytest.approx(recalls)
    medians = [found[side]["latency_ms"]["p50"] for side in ("old", "new")]
    assert found["speedup"] == pytest.approx(medians[0] / medians[1])
    assert page.with_name("page.private.html").read_text("utf-8").count("<img") == len(changed)
    assert "<img" not in (sent := page.read_text("utf-8")) and str(tmp_path.parent) not in sent


def test_a_gain_is_a_drop_below_zero_and_the_terminal_names_the_images(run, pair, colours):
    done = run("compare", *pair[::-1], "--data", colours, "--max-drop", 0)
    assert done.code == 0 and "NEW keeps to the budget. NEW gains 33.33 points" in done.said
    assert "val/green/0.png: gained" in done.out


def test_without_labels_it_gives_agreement_and_refuses_a_budget(run, pair, colours, tmp_path):
    flat = shutil.copytree(colours / "val/green", tmp_path / "frames")
    found = vitedge.compare(*pair, flat, out=tmp_path / "page.html", images=False)
    assert (found.drop, found.classes, found.budget.met) == (None, [], None)
    assert found.agreement == pytest.approx(
        100 * np.mean(said_by(pair[0], colours / "val")[10:20] != "green")
    )
    assert not any(each in (tmp_path / "page.html").read_text("utf-8") for each in ("<img", ".png"))
    done = run("compare", *pair, "--data", flat, "--max-drop", 1)
    assert done.code == 2 and "have no labels" in done.err


def test_classes_are_matched_by_name(vit_folder, pair, colours, tmp_path):
    def compared(name, rows, labels):
        new = with_head(vit_folder, tmp_path / name, lambda w, b: (w[rows], b[rows]), labels)
        return vitedge.compare(pair[0], new, colours)

    reordered = compared("reordered", [2, 0, 1], ["Blue", "red", "green"])
    assert (reordered.drop, reordered.agreement, reordered.changed) == (0, 100, [])
    fewer = compared("fewer", [2, 0], ["blue", "red"])
    assert "NEW lacks the class 'green'" in fewer.warnings[0]
    assert [each.new_recall for each in fewer.classes if each.label == "green"] == [0]
    with pytest.raises(vitedge.InputError, match="no class in common"):
        compared("others", [0, 1], ["cat", "dog"])


def test_an_out_that_would_lose_a_file_is_refused(run, pair, colours):
    for out in (
        pair[0] / "results.json",
        pair[1] / "bundle/manifest.json",
        pair[1] / "report.html",
    ):
        before = out.read_bytes()
        done = run("compare", *pair, "--data", colours, "--out", out)
        assert done.code == 2 and "would be lost" in done.err and out.read_bytes() == before


@pytest.mark.slow
def test_gates_are_compared_by_name_where_the_classes_are_in_another_order(
    vit_folder, colours, tmp_path
):
    orders = {"old": ["red", "green", "blue"], "new": ["green", "blue", "red"]}
    for (name, labels), threshold in zip(orders.items(), (-1e9, 1e9), strict=True):
        vitedge.finetune(vit_folder, colours, tmp_path / name, labels=labels, images=False)
        gate = {"ok_class": "green", "index": labels.index("green"), "max_escape": 0.5}
        gate |= {"threshold": threshold, "blank": {"least_contrast": 0}}
        amend_manifest(tmp_path / name / "bundle", {"gate": gate})
    found = vitedge.compare(tmp_path / "old", tmp_path / "new", colours)
    rejected = [each.gate.false_rejects for each in (found.old, found.new)]
    assert [(each.count, each.total) for each in rejected] == [(0, 10), (10, 10)]
    assert [each.passed for each in found.new.classes if each.label == "green"] == [0]
    assert [x.confusion for x in found.new.classes if x.label == "green"] == [{"(rejected)": 10}]
    assert found.agreement == 100
    assert [(x.truth, x.old_passed, x.new_passed) for x in found.changed] == [
        ("green", True, False)
    ] * 10
