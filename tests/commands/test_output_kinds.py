"""One logit, several labels and embeddings, from training to the bundle and the report."""

import csv
import json
import shutil
import subprocess
import sys
from itertools import product

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from scipy.special import expit
from sklearn import metrics
from tiny import COLOURS, VIT, compressed, exported, pass_names, pixels_of, save_timm, timm_vit

import vitedge
from vitedge import InputError
from vitedge.data.roles import split_images
from vitedge.models.loading import load_model

QUICK = {"baselines": ["none"], "analysis": False}
TINTS = list(COLOURS)


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    return save_timm(tmp_path_factory.mktemp("backbone"), timm_vit(num_classes=0), [], VIT)


@pytest.fixture(scope="module")
def data(tmp_path_factory, colours):
    """For each kind. A picture with several labels has each of those channels raised."""
    two, several = tmp_path_factory.mktemp("two"), tmp_path_factory.mktemp("several")
    for side, name in product(("train", "val"), ("red", "green")):
        shutil.copytree(colours / side / name, two / side / name)
    random, rows = np.random.default_rng(0), ["file,labels,split"]
    for number, ticks in enumerate([*product((0, 1), repeat=3)] * 12):
        levels = (80 + 90 * np.array(ticks) + random.normal(0, 40, (8, 8, 3))).clip(0, 255)
        Image.fromarray(levels.astype(np.uint8)).resize((40, 40)).save(several / f"{number}.png")
        names = ";".join(name for name, tick in zip(TINTS, ticks, strict=True) if tick)
        rows.append(f"{number}.png,{names},{'train' if number < 64 else 'val'}")
    (several / "labels.csv").write_text("\n".join(rows))
    return {"binary": two, "multi-label": several, "embedding": colours}


@pytest.fixture(scope="module", params=["binary", "multi-label", "embedding"])
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def trained(kind, backbone, data, tmp_path_factory):
    out, output = tmp_path_factory.mktemp("trained"), None if kind == "multi-label" else kind
    results = vitedge.finetune(backbone, data[kind], out, output=output, epochs=1)
    assert results.variants[0].accuracy > 90
    return out


def scored_by_scikit_learn(kind, bundle, folder):
    images = split_images(folder).score
    said = list(vitedge.predict(bundle, [image.path for image in images]))
    loaded = vitedge.load_model(bundle)
    outputs = torch.cat(
        [loaded(loaded.transform(Image.open(x.path))[None]) for x in images]
    ).numpy()
    names = np.array([image.class_name for image in images])
    if kind == "binary":
        np.testing.assert_allclose([x.score for x in said], expit(abs(outputs[:, 0])), atol=0.02)
        return {"top1": metrics.accuracy_score(names, [each.label for each in said])}
    if kind == "embedding":
        cosines = metrics.pairwise.cosine_similarity([each.embedding for each in said])
        return {"recall@1": np.mean(names[(cosines - 3 * np.eye(len(said))).argmax(1)] == names)}
    truth, given = (
        [[x in each.labels for x in loaded.labels] for each in side] for side in (images, said)
    )
    f1 = metrics.f1_score(truth, given, average="macro")
    return {"map": metrics.average_precision_score(truth, outputs), "macro-f1": f1}


@pytest.mark.slow
def test_it_is_compressed_scored_shipped_and_reported(
    kind, trained, data, cnn_folder, tmp_path, run
):
    flags = "--baseline", cnn_folder, "--max-drop", 30, "--out", tmp_path
    done = run("compress", trained, "--data", data[kind], *flags)
    results = vitedge.load_results(tmp_path)
    chosen, bundle = results.variant(results.chosen), tmp_path / "bundle"
    assert done.code == 0 and all(each.accuracy is not None for each in results.variants)
    for name, expected in scored_by_scikit_learn(kind, bundle, data[kind]).items():
        assert chosen.metrics[name] == pytest.approx(100 * expected, abs=0.2)
    assert chosen.drop == pytest.approx(results.variants[0].accuracy - chosen.accuracy)
    assert chosen.analysis.steps[-1].drop == pytest.approx(chosen.drop)
    title = {"binary": "top-1", "multi-label": "mAP", "embedding": "recall@1"}[kind]
    assert title in done.said and f">{title}<" in (tmp_path / "report.html").read_text()
    [output] = onnx.load(bundle / "model.onnx").graph.output
    assert output.name == ("embedding" if kind == "embedding" else "logits")
    assert json.loads((bundle / "manifest.json").read_text())["format_version"] == 6
    vitedge.write_report(tmp_path, tmp_path / "all.csv")
    rows = csv.DictReader((tmp_path / "all.csv").open(encoding="utf-8-sig"))
    assert [float(row["accuracy"]) for row in rows] == [x.accuracy for x in results.variants]

    image = str(next(data[kind].rglob("*.png")))
    command = [sys.executable, bundle / "predict.py", "--self-test", "--json", image]
    line = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()[
        -1
    ]
    assert json.loads(line) == json.loads(run("predict", bundle, image, "--json").out)
    compared = vitedge.compare(trained, bundle, data[kind])
    assert compared.drop == pytest.approx(chosen.drop)
    assert vitedge.evaluate(bundle, data[kind]).accuracy == chosen.accuracy


@pytest.mark.slow
def test_it_takes_every_pass(kind, trained, data, cnn_folder, tmp_path):
    split = split_images(data[kind])
    cuts = {"drop_blocks": {"remove": [3]}, "resize": {"size": 24}, "reduce_tokens": {"keep": 0.7}}
    cuts |= {name: {"ratio": 0.25} for name in ("prune_heads", "prune_mlp", "low_rank")}
    training = {
        "distill": {"epochs": 1},
        "teach": {"epochs": 1},
        "fit_head": {},
        "quantize": {},
        "qat": {"epochs": 1},
    }
    student = {"student": {"model": str(cnn_folder)}}
    for steps in (cuts | training, {"quantize_weights": {}}, {"shrink": {}}, student):
        recipe = [{name: settings} for name, settings in steps.items()]
        model = compressed(
            load_model(trained),
            split.fit,
            *recipe,
            labelled=split.labelled,
            metric=load_model(trained).card.task.metrics[0],
        )
        pixels = torch.from_numpy(
            np.stack([model.card.preprocessing.load(x.path) for x in split.score])
        )
        outputs, output = exported(model, tmp_path)(pixels).numpy(), model.card.task
        outcomes = output.outcomes(outputs, np.array(model.card.truth(split.score)))
        assert outputs.shape[1] == {"binary": 1, "multi-label": 3, "embedding": 32}[kind]
        assert output.metrics[0].points(outcomes) > 80, list(steps)


@pytest.mark.slow
def test_a_search_follows_its_metric(kind, trained, data, tmp_path, steady_search):
    metric = {"binary": "balanced-accuracy", "multi-label": "macro-f1", "embedding": "cosine"}[kind]
    options = {"max_drop": 5, "metric": metric, "students": ["none"]}
    results = vitedge.search(trained, data[kind], tmp_path, **options, **QUICK)
    original, winner = results.variants
    assert (results.metric, results.format_version) == (metric, 3)
    assert winner.gmacs_exported < original.gmacs_exported and results.search.winner.drop_bound <= 5
    assert winner.drop == pytest.approx(original.metrics[metric] - winner.metrics[metric])
    if kind == "embedding":
        assert winner.drop == pytest.approx(results.search.winner.drop, abs=2)


@pytest.mark.slow
def test_a_search_by_recall_finds_a_smaller_input_and_replays(
    backbone, colours, tmp_path, steady_search
):
    options = {"max_drop": 20, "output": "embedding", "students": ["none"]}
    results = vitedge.search(backbone, colours, tmp_path, **options, **QUICK)
    assert results.metric == "recall@1" and results.budget.met
    assert pass_names(tmp_path / "recipe.yaml")[0] == "resize"
    replayed = vitedge.compress(
        backbone, colours, tmp_path / "again", recipe=tmp_path / "recipe.yaml", **QUICK
    )
    assert replayed.variants[1].sha256 == results.variants[1].sha256


@pytest.mark.slow
def test_a_backbone_needs_no_labels(backbone, colours, tmp_path):
    flat = colours / "train" / "red"
    results = vitedge.compress(backbone, flat, tmp_path, recipe="int8", max_drop=1, **QUICK)
    before, after = (load_model(x) for x in (backbone, tmp_path))
    cosines = torch.cosine_similarity(
        *(x.network(pixels_of(x, colours / "val")) for x in (before, after))
    )
    assert results.metric == "cosine" and results.budget.met and "mean cosine" in results.verdict
    assert results.variants[1].accuracy == pytest.approx(100 * float(cosines.mean()), abs=0.1)
    with pytest.raises(InputError, match="vitedge compare"):
        vitedge.evaluate(tmp_path, flat)
    assert vitedge.compare(backbone, tmp_path, flat).new.metrics["cosine"] > 99


def test_a_classifier_gives_its_features_as_an_embedding(cnn_folder, colours, tmp_path):
    vitedge.export_model(cnn_folder, tmp_path, output="embedding")
    pixels = pixels_of(source := load_model(cnn_folder), colours / "val")
    torch.testing.assert_close(
        vitedge.load_model(tmp_path)(pixels), source.network.features(pixels)
    )


def test_a_probe_improves_an_embedding(backbone, colours, tmp_path):
    results = vitedge.finetune(backbone, colours, tmp_path, output="embedding", mode="probe")
    before = vitedge.evaluate(backbone, colours, resize="squash")
    assert results.variants[0].accuracy >= before.accuracy
    assert load_model(tmp_path).card.steps == [
        {"whiten": {"images": 72 - results.data.validation_images}}
    ]


def test_a_table_says_that_a_model_of_bare_logits_has_several_labels(data, tmp_path):
    model = save_timm(tmp_path / "model", timm_vit(num_classes=3), TINTS, VIT)
    assert vitedge.evaluate(model, data["multi-label"]).metric == "map"
    vitedge.export_model(model, tmp_path / "as classes")
    with pytest.raises(InputError, match="--output multi-label"):
        vitedge.evaluate(tmp_path / "as classes", data["multi-label"])
    for refused in ({"ok_class": "red", "max_escape": 0.1}, {"cascade": True}):
        with pytest.raises(InputError, match="gives each image one class"):
            vitedge.search(
                model, data["multi-label"], tmp_path / "out", max_drop=1, **refused, **QUICK
            )


def test_a_lone_output_that_an_earlier_release_stored_is_read_as_binary(data, tmp_path):
    model = save_timm(tmp_path / "model", module := timm_vit(num_classes=1), ["red"], VIT)
    vitedge.export_model(model, tmp_path)
    manifest = json.loads((file := tmp_path / "bundle/manifest.json").read_text())
    del manifest["output_kind"]
    file.write_text(json.dumps(manifest | {"format_version": 3, "labels": ["red"]}))
    logits = module(pixels_of(load_model(model), data["binary"] / "val"))[:, 0]
    said = list(vitedge.predict(tmp_path, data["binary"] / "val"))
    assert [each.label for each in said] == ["red" if each > 0 else "not red" for each in logits]
    np.testing.assert_allclose([each.score for each in said], logits.abs().sigmoid(), atol=1e-4)
    is_red = torch.arange(20) >= 10
    top1 = 100 * float(((logits > 0) == is_red).float().mean())
    assert vitedge.evaluate(tmp_path, data["binary"]).top1 == pytest.approx(top1)
