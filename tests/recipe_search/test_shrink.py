import json

import numpy as np
import pytest
import timm
import torch
import yaml
from PIL import Image
from tiny import VIT, compressed, error, pixels_of, save_timm, timm_vit

import vitedge
from vitedge.data.folders import labelled_images, unlabelled_images
from vitedge.deploy.targets import find_target
from vitedge.models.framing import Framing
from vitedge.models.importers import from_timm
from vitedge.models.loading import load_model
from vitedge.pipeline.build import build_bundle
from vitedge.pipeline.recipe import Recipe
from vitedge.recipe_search.estimator import Estimator
from vitedge.runtime.backends.onnxruntime_backend import CpuSession
from vitedge.support.constraints import Constraints
from vitedge.training.heads import fit_head
from vitedge.training.problem import Problem


@pytest.fixture(scope="module")
def inspected(colours, tmp_path_factory):
    """A probe shrunk beside a CNN that knew other classes, and one that has no weights."""
    folder = tmp_path_factory.mktemp("inspected")
    backbone = save_timm(folder / "backbone", timm_vit(num_classes=0), [], VIT)
    torch.manual_seed(0)
    save_timm(
        folder / "cnn", timm.create_model("test_efficientnet", num_classes=2), ["a", "b"], {}, 96
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        vitedge.finetune(backbone, colours, "probe", mode="probe", roi=(0.1, 0, 0.9, 1))
        options = {"recipe": "inspection", "baselines": ["cnn", "test_resnet"], "max_drop": 4}
        return folder, vitedge.compress("probe", colours, "out", **options)


@pytest.mark.slow
def test_an_easy_task_loses_most_of_the_model_and_none_of_its_accuracy(inspected):
    original, shrunk = inspected[1].variants[:2]
    assert shrunk.gmacs < 0.1 * original.gmacs and shrunk.top1 >= 95
    assert shrunk.precision == "int8" and inspected[1].budget.met
    assert vitedge.load_results(inspected[0] / "out").variants[1].analysis == shrunk.analysis


@pytest.mark.slow
def test_its_recipe_is_plain_passes_that_replay(inspected, colours, tmp_path):
    folder, results = inspected
    recipe = folder / "out" / "recipe.yaml"
    names = [name for step in yaml.safe_load(recipe.read_text())["passes"] for name in step]
    assert names[0] == "resize" and names[-2:] == ["quantize", "teach"]
    again = vitedge.compress(folder / "probe", colours, tmp_path, recipe=recipe, baselines=["none"])
    assert again.variants[1].sha256 == results.variants[1].sha256


def test_a_baseline_learns_the_same_images_and_framing_and_is_searched(inspected):
    folder, results = inspected
    ours = load_model(folder / "out").card
    taught = [each for each in results.variants if each.name.startswith("cnn")]
    assert [each.name for each in taught] == ["cnn@32", "cnn@32-int8"]
    for variant in taught[::2]:
        card = load_model(folder / "out" / variant.bundle).card
        assert (card.labels, card.probed_on) == (ours.labels, ours.probed_on)
        assert card.trained_on and variant.top1 >= 90
        assert (card.preprocessing.roi, card.preprocessing.mode) == ((0.1, 0, 0.9, 1), "squash")
    weightless = results.variant("test_resnet")
    assert weightless.top1 is None and weightless.bundle is None and weightless.latency_ms


@pytest.mark.slow
def test_a_baseline_is_trained_in_full_if_the_model_was(vit_folder, colours, tmp_path):
    cnn = timm.create_model("test_efficientnet", num_classes=2)
    cnn = save_timm(tmp_path / "cnn", cnn, ["a", "b"], {})
    vitedge.finetune(vit_folder, colours, tmp_path / "full", epochs=1, batch_size=29)
    results = vitedge.compress(
        tmp_path / "full", colours, tmp_path, recipe="gpu", baselines=[str(cnn)]
    )
    ours, theirs = (load_model(tmp_path / results.variants[at].bundle).card for at in (0, 2))
    assert theirs.trained_on == ours.trained_on and len(ours.trained_on) < 72
    assert theirs.steps[0]["finetune"]["batch_size"] == 29


@pytest.mark.slow
def test_a_task_of_fine_detail_keeps_its_resolution(tmp_path):
    """Stripes one pixel wide are gone at any smaller size."""
    random = np.random.default_rng(0)
    for name, axis in (("across", 0), ("down", 1)):
        (tmp_path / name).mkdir()
        for number in range(30):
            levels = 90 + 50 * (np.indices((32, 32))[axis] % 2) + random.normal(0, 12, (32, 32))
            Image.fromarray(levels.clip(0, 255).astype(np.uint8)).save(
                tmp_path / name / f"{number}.png"
            )
    model, images = from_timm.convert(timm_vit(), "tiny"), labelled_images(tmp_path)
    model.card.preprocessing = (
        Framing(resize="squash").applied_to(model.card.preprocessing).at_size(32, 32)
    )
    model.reset_head(["across", "down"])
    fit_head(model, images, "none")
    model = compressed(model, images, {"shrink": {}}, labelled=images)
    assert min(model.network.image_size) >= 24


@pytest.mark.parametrize(
    ("constraints", "is_accepted"),
    [
        ({"max_drop": 5}, True),
        ({"max_drop": 1}, False),
        ({"max_drop": 5, "max_class_drop": 5}, False),
        ({"max_drop": 5, "ok_class": "green", "max_escape": 0.01}, True),
        ({"max_drop": 5, "ok_class": "red", "max_escape": 0.01}, False),
    ],
)
def test_each_constraint_bounds_the_shrinking(vit_folder, images, constraints, is_accepted):
    """Of 72 images, one blue is taken for red, more surely than any red one is."""
    model = load_model(vit_folder)
    truth, limits = torch.tensor(model.card.truth(images)), Constraints(**constraints)
    logits = 8 * torch.eye(3)[truth]
    estimate = Estimator(model.card, logits.clone(), truth, 72, limits.inheriting(None, None))
    logits[0] = torch.tensor([12, 0, 0])
    assert (estimate(logits, range(72)).bound <= estimate.allowed) == is_accepted


@pytest.mark.slow
@pytest.mark.parametrize("target", ["onnxruntime", "jetson-orin-nano", "jetson-nano"])
@pytest.mark.parametrize("method", [None, "merge", "prune"])
def test_a_pooled_readout_exports_for_each_target(
    vit_folder, images, colours, tmp_path, target, method
):
    steps = [{"reduce_tokens": {"keep": [12, 9, 9, 6], "method": method}}] if method else []
    steps.append({"fit_head": {"readout": "pooled"}})
    model, where = (
        compressed(load_model(vit_folder), images, *steps, labelled=images),
        find_target(target),
    )
    file = build_bundle(
        Problem(images, where), model, Recipe("pooled"), tmp_path / "bundle"
    ).model_file
    pixels = pixels_of(model, colours / "val")
    found = torch.from_numpy(CpuSession(file, for_gpu=where.on_gpu)(pixels.numpy()))
    assert error(found, load_model(tmp_path).network(pixels)) < (0.03 if where.on_gpu else 1e-3)
    assert (
        json.loads((tmp_path / "bundle" / "manifest.json").read_text())["gmacs_exported"]
        == model.gmacs()
    )


def test_the_pooled_features_are_those_of_timms_tokens(vit, unseen):
    tokens = timm_vit().forward_features(unseen)
    expected = torch.cat(
        [tokens[:, 0], tokens[:, 1:].mean(1), tokens[:, 1:].std(1, correction=0)], 1
    )
    vit.network.change_readout("pooled")
    torch.testing.assert_close(vit.network.features(unseen), expected, atol=2e-3, rtol=0)


def test_without_labels_it_is_refused_before_any_work(run, vit_folder, colours, tmp_path):
    images = "--data", colours / "val", "--calibration", colours / "train"
    done = run(
        "compress",
        vit_folder,
        *images,
        "--recipe",
        "inspection",
        "--baseline",
        "none",
        "--out",
        tmp_path / "out",
    )
    assert (
        done.code == 2
        and "needs labelled training images" in done.err
        and not (tmp_path / "out").exists()
    )


@pytest.mark.slow
def test_images_that_only_judged_are_remembered(vit_folder, images, photos):
    pool = unlabelled_images(photos)
    problem = {"labelled": images[::2], "validation": images[1::2]}
    model = compressed(load_model(vit_folder), pool, {"shrink": {}}, **problem)
    assert {image.digest for image in images} <= set(model.card.fitted_on)
