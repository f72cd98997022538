import json
import shutil
from html.parser import HTMLParser
from itertools import product

import numpy as np
import onnxruntime
import pytest
import torch
from filelock import FileLock
from PIL import Image
from tiny import TARGET, pixels_of, timm_vit

import vitedge
from vitedge.data.folders import labelled_images
from vitedge.models.importers import from_timm
from vitedge.models.loading import load_model
from vitedge.passes.calibration import Calibration
from vitedge.pipeline.baselines import load_baselines
from vitedge.report.run_page import render_page


@pytest.fixture(scope="module")
def finished(vit_folder, cnn_folder, colours, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    baselines = [str(cnn_folder), "mobilenetv3_small_100"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        return out, vitedge.compress(vit_folder, colours, out, baselines=baselines, threads=1)


@pytest.fixture
def compress(run, vit_folder, colours, tmp_path):
    def command(*more, model=vit_folder):
        plain = ["--data", colours, "--out", tmp_path / "out"]
        baseline = [] if "--baseline" in more else ["--baseline", "none"]
        return run("compress", model, *plain, *baseline, *more)

    return command


def recipe_file(folder, passes):
    (folder / "mine.yaml").write_text(f"passes: [{passes}]")
    return folder / "mine.yaml"


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.texts, self.links = [], [], []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for key, value in attributes if key.endswith(("src", "href"))]

    def handle_data(self, text):
        self.texts.append(text)


@pytest.mark.slow
def test_the_run_folder_holds_what_scripts_expect(finished):
    out, results = finished
    for name in ("model.onnx", "manifest.json", "predict.py", "checkpoint"):
        assert (out / "bundle" / name).exists()
    stored = json.loads((out / "results.json").read_text())
    assert stored["format_version"] == 3
    assert (stored["reference"], stored["chosen"]) == ("original", "balanced")
    assert stored["budget"]["met"] is None
    roles = [variant["role"] for variant in stored["variants"]]
    assert roles == ["reference", "compressed", *["baseline"] * 4]
    for variant in stored["variants"]:
        assert {"name", "bundle", "top1", "drop", "drop_ci"} <= set(variant)
        latency = variant["latency_ms"]
        assert 0 < latency["p50"] <= latency["p90"] <= latency["p99"]
    assert vitedge.load_results(out) == results


def test_each_score_is_that_of_the_exported_file(finished, colours):
    out, results = finished
    names = [image.class_name for image in labelled_images(colours / "val")]
    measured = [variant for variant in results.variants if variant.accuracy_source == "measured"]
    assert len(measured) == 4
    for variant in measured:
        model, file = load_model(out / variant.bundle), out / variant.bundle / "model.onnx"
        session = onnxruntime.InferenceSession(file)
        pixels = pixels_of(model, colours / "val").numpy()
        logits = [session.run(["logits"], {"pixels": image[None]})[0] for image in pixels]
        said = np.array(model.card.labels)[np.argmax(logits, axis=2).ravel()]
        assert 90 <= variant.top1 == pytest.approx(100 * np.mean(said == names))
        assert variant.size_mb == file.stat().st_size / 1e6


def test_a_baseline_without_weights_is_timed_but_has_no_score_or_bundle(finished):
    variant = finished[1].variant("mobilenetv3_small_100")
    assert variant.latency_ms.p50 > 0
    # Its published figure is for ImageNet, and these classes are not.
    assert (variant.top1, variant.published_top1, variant.bundle) == (None, None, None)


def test_no_scoring_image_fitted_any_model(finished, colours):
    out, results = finished
    training = {image.digest for image in labelled_images(colours / "train")}
    for variant in results.variants:
        if variant.bundle and variant.precision == "int8":
            fitted = json.loads((out / variant.bundle / "manifest.json").read_text())["fitted_on"]
            assert fitted and set(fitted) <= training


def test_the_page_shows_the_results_and_needs_no_network(finished):
    out, results = finished
    page = Page((out / "report.html").read_text(encoding="utf-8"))
    assert results.verdict in page.texts and "svg" in page.tags
    assert f"{results.variant('balanced').top1:.2f}" in page.texts
    assert all(
        link.startswith(("#", "data:", "pictures/", "report.private")) for link in page.links
    )


def test_names_stay_text_in_the_page(finished):
    results = finished[1].model_copy(deep=True)
    results.model = results.variants[2].name = "<script>$x^$ 划痕</script>"
    results.recommended = results.choice.picked = results.choice.baseline = results.model
    page = Page(render_page(results))
    assert "script" not in page.tags
    assert sum(results.model in text for text in page.texts) >= 4


@pytest.mark.slow
def test_the_resolved_recipe_replays_to_the_same_file(compress, tmp_path):
    passes = "drop_blocks: {ratio: 0.25}, reduce_tokens: {keep: 0.4}, prune_heads: {ratio: 0.2}, "
    passes += "prune_mlp: {ratio: 0.2}, quantize"
    assert compress("--recipe", recipe_file(tmp_path, passes)).code == 0
    resolved = shutil.copy(tmp_path / "out" / "recipe.yaml", tmp_path / "resolved.yaml")
    assert "remove:" in resolved.read_text()
    assert compress("--recipe", resolved).code == 0
    first, again = (tmp_path / "out" / run / "bundle" / "model.onnx" for run in ("previous/1", ""))
    assert first.read_bytes() == again.read_bytes()


@pytest.mark.slow
def test_a_ruined_model_exits_3_and_keeps_its_results(compress, tmp_path):
    ruin = tmp_path / "ruin.yaml"
    ruin.write_text(
        "calibration: {range: percentile, percentile: 50.01}\n"
        "passes: [quantize: {float_layers: [], bias_correction: false}]"
    )
    done = compress("--recipe", ruin, "--max-drop", 1)
    results = vitedge.load_results(tmp_path / "out")
    assert done.code == 3 and "over the 1-point budget" in done.said
    assert results.budget.met is False and results.variant("ruin").drop > 20
    assert (tmp_path / "out" / "bundle" / "model.onnx").is_file()


@pytest.mark.slow
def test_a_baseline_that_int8_ruins_is_flagged(compress, cnn_folder, tmp_path, monkeypatch):
    ruinous = Calibration(range="percentile", percentile=50.01)
    monkeypatch.setattr("vitedge.pipeline.baselines.load_calibration", lambda _: ruinous)
    # Otherwise its layers would all stay in float.
    monkeypatch.setattr("vitedge.passes.quantize.Quantize._limit", lambda *_: 1e9)
    done = compress("--baseline", cnn_folder)
    in_float, int8 = vitedge.load_results(tmp_path / "out").variants[2:]
    assert int8.collapsed and not in_float.collapsed
    assert "INT8 cost this baseline" in done.said and int8.name not in done.out.split("\n\n")[-1]


@pytest.mark.slow
def test_the_same_inputs_resume_and_others_move_the_run_aside(compress, tmp_path):
    out = tmp_path / "out"
    out.mkdir()
    (out / "notes.txt").write_text("mine")
    assert compress().code == 0
    first = (out / "results.json").read_bytes()
    assert "already holds this run" in compress().err
    assert "The model is the same" in compress("--max-drop", 50).err
    assert (out / "notes.txt").read_text() == "mine"
    assert (out / "previous" / "1" / "results.json").read_bytes() == first
    assert vitedge.load_results(out).budget.met is True


@pytest.mark.slow
def test_an_interrupted_run_keeps_its_bundle_and_resumes(compress, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("vitedge.commands.flow.measure_variants", interrupt)
        assert compress().code == 130
    assert not (tmp_path / "out" / "results.json").exists()
    done = compress()
    assert done.code == 0 and "Pass 1" not in done.err


@pytest.mark.slow
def test_a_run_can_start_from_the_bundle_in_its_own_out(compress, run, vit_folder, tmp_path):
    run("export", vit_folder, "--out", tmp_path / "out")
    assert compress(model=tmp_path / "out" / "bundle").code == 0
    assert vitedge.inspect_model(tmp_path / "out" / "previous" / "1").precision == "fp32"


def test_a_second_run_on_one_folder_is_refused(compress, tmp_path):
    with FileLock(tmp_path / "out" / ".vitedge.lock"):
        done = compress()
    assert done.code == 2 and "Another run" in done.err


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (["--data", "nowhere"], "--data nowhere does not exist"),
        (["--calibration", "nowhere"], "--calibration nowhere does not exist"),
        (["--recipe", "balenced"], "Did you mean 'balanced'"),
        (["--target", "tpu"], "Unknown target 'tpu'"),
        (["--baseline", "mobilenetv3_larg_100"], "Did you mean 'mobilenetv3_large_100'"),
        (["--baseline", "resnet18=nowhere.pth"], "nowhere.pth"),
        (["--baseline", "none", "--baseline", "resnet18"], "cannot go with"),
        (["--max-drop", "-1"], "--max-drop is -1"),
        (["--max-drop", "nan"], "--max-drop is nan"),
        (["--limit", "0"], "--limit is 0"),
        (["--threads", "-2"], "--threads is -2"),
        (["--out", __file__], "is a file"),
    ],
)
def test_bad_options_exit_2_with_one_message_and_write_nothing(compress, tmp_path, more, cause):
    done = compress(*more)
    assert (done.code, done.out, len(done.err.splitlines())) == (2, "", 1)
    assert cause in done.err and not (tmp_path / "out").exists()


def test_bad_models_and_images_exit_2_before_any_work(compress, cnn_folder, colours, tmp_path):
    unknown, damaged = (shutil.copytree(colours, tmp_path / name) for name in "ab")
    (unknown / "val" / "green").rename(unknown / "val" / "gren")
    (damaged / "train" / "red" / "3.png").write_bytes(b"not a picture")
    for done, cause in [
        (compress(model="vit_bse_patch16_224"), "Did you mean 'vit_base_patch16_224'"),
        (compress(model=cnn_folder), "needs a plain Vision Transformer"),
        (compress("--data", unknown), "Did you mean 'green'"),
        (compress("--data", damaged), "3.png"),
    ]:
        assert done.code == 2 and cause in done.err
    assert not (tmp_path / "out").exists()


def test_a_weightless_baseline_shows_its_published_figure_on_imagenet(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    source = from_timm.convert(timm_vit(num_classes=1000), "tiny")
    [baseline] = load_baselines(["mobilenetv3_small_100"], source, None, [], TARGET)
    assert baseline.published_top1 == 67.64 and "Only timed" in baseline.why_unscored


@pytest.mark.slow
@pytest.mark.parametrize("apart", [False, True])
def test_the_normalisation_of_bare_weights_is_found_on_images_that_do_not_score(apart, tmp_path):
    """The shades differ only in brightness, so no other normalisation tells them apart."""
    random, shades = np.random.default_rng(0), {"dark": 140, "dull": 170, "pale": 200}
    for side, (name, level), number in product(("train", "val"), shades.items(), range(12)):
        (folder := tmp_path / "data" / side / name).mkdir(parents=True, exist_ok=True)
        levels = (level + random.normal(0, 8, (32, 32, 3))).astype(np.uint8)
        Image.fromarray(levels).save(folder / f"{number}.png")
    module = torch.nn.Sequential(
        torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, 3)
    )
    centres = torch.tensor([*shades.values()]) / 127.5 - 1  # with a mean and std of 0.5
    module[2].weight.data, module[2].bias.data = (
        400 * centres[:, None].repeat(1, 3) / 3,
        -200 * centres**2,
    )
    data, more = tmp_path / "data", {"labels": [*shades], "size": 32, "analysis": False}
    more |= {"calibration": data / "train"} if apart else {}
    (recipe := tmp_path / "plain.yaml").write_text("passes: []")
    results = vitedge.compress(
        module,
        data / "val" if apart else data,
        tmp_path / "out",
        recipe=recipe,
        baselines=["none"],
        **more,
    )
    stored = json.loads((tmp_path / "out/bundle/manifest.json").read_text())["preprocessing"]
    assert stored["mean"] == stored["std"] == [0.5] * 3 and results.variants[0].top1 == 100
    assert results.data.scoring_images + apart * results.data.validation_images == 36


def test_warnings_are_recorded_even_if_none_is_shown(vit_folder, colours, tmp_path, caplog):
    caplog.set_level("ERROR", "vitedge")
    caplog.handler.setLevel("WARNING")
    results = vitedge.finetune(
        vit_folder, colours, tmp_path, mode="probe", ok_class="red", max_escape=0.01
    )
    assert "it takes 299" in results.warnings[0] and not caplog.messages


@pytest.mark.slow
@pytest.mark.parametrize("has_labels", [True, False])
def test_scoring_images_that_favour_a_ruined_recipe_do_not_put_it_in_the_bundle(
    has_labels, vit_folder, colours, photos, tmp_path
):
    (ruin := tmp_path / "ruin.yaml").write_text(
        "calibration: {range: percentile, percentile: 50.01}\n"
        "passes: [resize: {size: 16}, quantize: {float_layers: [], bias_correction: false}]"
    )
    quick = {"baselines": ["none"], "analysis": False, "max_drop": 5}
    quick |= {} if has_labels else {"calibration": photos}
    vitedge.compress(vit_folder, colours, tmp_path / "alone", recipe=ruin, **quick)
    data = tmp_path / "data"
    if has_labels:
        shutil.copytree(colours / "train", data / "train")
    for at, said in enumerate(vitedge.predict(tmp_path / "alone", colours / "val")):
        (data / "val" / said.label).mkdir(parents=True, exist_ok=True)
        shutil.copy(said.path, data / "val" / said.label / f"{at}.png")
    results = vitedge.compress(vit_folder, data, tmp_path / "out", recipe=[ruin, "int8"], **quick)
    assert results.variant("ruin").top1 > results.variant("int8").top1 + 20
    assert results.chosen == "int8" and results.recommended != "ruin"
