import json
import shutil
import subprocess
import sys

import pytest
import timm
from tiny import VIT, pixels_of, save_timm, timm_vit

import vitedge
from vitedge.models.loading import load_model
from vitedge.pipeline.recipe import load_recipe


@pytest.fixture(scope="module")
def bundle(vit_folder, colours, tmp_path_factory):
    out = tmp_path_factory.mktemp("exported")
    vitedge.export_model(vit_folder, out, precision="int8", calibration=colours / "train")
    return out / "bundle"


def loaded_modules(*arguments):
    program = "import atexit, sys; atexit.register(lambda: print(*sys.modules));"
    program += "from vitedge.cli import main; main()"
    command = [sys.executable, "-c", program, *arguments]
    return set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())


def test_help_loads_no_heavy_library():
    assert not loaded_modules("--help") & {"torch", "numpy", "onnxruntime", "pydantic"}


@pytest.mark.slow
def test_running_a_bundle_loads_no_torch(bundle, colours):
    found = loaded_modules("predict", bundle, colours) | loaded_modules("benchmark", bundle)
    assert "onnxruntime" in found and "torch" not in found


def test_every_public_name_resolves():
    assert all(getattr(vitedge, name) for name in vitedge.__all__)


def test_predict_gives_the_source_models_answer(run, vit_folder, colours, tmp_path):
    run("export", vit_folder, "--out", tmp_path)
    done = run("predict", tmp_path / "bundle", colours / "val", "--json")
    lines = [json.loads(line) for line in done.out.splitlines()]
    source = timm.create_model(f"local-dir:{vit_folder}", pretrained=True).eval()
    best = source(pixels_of(load_model(vit_folder), colours / "val")).softmax(1).max(1)
    assert [line["index"] for line in lines] == best.indices.tolist()
    assert [line["score"] for line in lines] == pytest.approx(best.values.tolist(), abs=1e-4)
    assert lines[0]["path"].endswith("blue/0.png") and lines[0]["label"] == "blue"


def test_evaluate_counts_what_predict_says(run, bundle, colours, tmp_path):
    data = shutil.copytree(colours / "val", tmp_path / "data")
    for number in range(3):
        (data / "red" / f"{number}.png").rename(data / "blue" / f"misfiled{number}.png")
    right = sum(f"/{each.label}/" in each.path for each in vitedge.predict(bundle, data))
    found = json.loads(run("evaluate", bundle, "--data", data, "--json").out)
    assert found["images"] == 30 and found["top1"] == pytest.approx(100 * right / 30)
    assert 80 <= found["top1"] <= 90
    assert "on 7 images" in run("evaluate", bundle, "--data", data, "--limit", 7).out


def test_calibration_images_never_score(run, bundle, colours):
    done = run("evaluate", bundle, "--data", colours / "train")
    fitted = len(json.loads((bundle / "manifest.json").read_text())["fitted_on"])
    assert done.err.count(f"{fitted} of the 72 test images are left out") == 1
    assert f"on {72 - fitted} images" in done.said


def test_a_score_at_chance_warns(run, vit_folder, colours, tmp_path):
    for name, wrong in (("red", "green"), ("green", "blue"), ("blue", "red")):
        shutil.copytree(colours / "val" / name, tmp_path / wrong)
    assert "guessing among 3 classes" in run("evaluate", vit_folder, "--data", tmp_path).err


def test_benchmark_states_its_conditions(run, bundle, vit_folder):
    options = ["--batch-size", 8, "--runs", 6, "--threads", 1]
    timings = json.loads(run("benchmark", bundle, vit_folder, *options, "--json").out)
    assert [timing["name"] for timing in timings] == [str(bundle), str(vit_folder)]
    for timing in timings:
        assert timing["throughput"] == pytest.approx(8000 / timing["latency_ms"]["p50"])
        assert (timing["runs"], timing["conditions"]["threads"]) == (6, 1)
    assert "1 thread, batch 8" in run("benchmark", bundle, *options).out


def test_inspect_gives_the_published_size_of_deit_tiny(run):
    found = json.loads(run("inspect", "deit_tiny_patch16_224", "--json").out)
    assert found["parameters"] == 5_717_416
    assert found["gmacs"] == pytest.approx(1.2537, abs=1e-3)


def test_inspect_shows_a_bundles_steps(run, bundle):
    assert "Steps taken: quantize." in run("inspect", bundle).out


@pytest.mark.parametrize(("model", "precision"), [("vit_folder", "int8"), ("bundle", "fp32")])
def test_export_changes_precision_without_images(request, run, colours, tmp_path, model, precision):
    done = run(
        "export", request.getfixturevalue(model), "--precision", precision, "--out", tmp_path
    )
    assert done.code == 0 and vitedge.inspect_model(tmp_path).precision == precision
    assert vitedge.load_results(tmp_path).variants[0].top1 is None
    assert vitedge.evaluate(tmp_path, colours).top1 >= 90


def test_a_printed_recipe_is_a_recipe_file(run, tmp_path):
    names = [line.split()[0] for line in run("recipes").out.splitlines()]
    assert names == [
        "balanced",
        "fast",
        "fp8",
        "gpu",
        "inspection",
        "int8",
        "jetson",
        "qat",
        "small",
    ]
    (tmp_path / "fast.yaml").write_text(run("recipes", "fast").out)
    assert load_recipe(tmp_path / "fast.yaml") == load_recipe("fast")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["backbone", "cnn"])
def test_a_probe_learns_new_classes_from_training_images_alone(
    run, kind, cnn_folder, colours, tmp_path
):
    data = shutil.copytree(colours, tmp_path / "data")
    for part in ("train", "val"):
        (data / part / "red").rename(data / part / "划痕 =1")
        shutil.rmtree(data / part / "green")
    backbone = save_timm(tmp_path / "backbone", timm_vit(num_classes=0), [], VIT)
    model = backbone if kind == "backbone" else cnn_folder
    done = run("finetune", model, "--data", data, "--mode", "probe", "--out", tmp_path / "out")
    card = load_model(tmp_path / "out" / "bundle").card
    assert done.code == 0 and card.labels == ["blue", "划痕 =1"] and len(card.fitted_on) == 48
    assert vitedge.load_results(tmp_path / "out").variants[0].top1 >= 95


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("predict {vit} {data}", "is not a bundle"),
        ("predict {bundle} nowhere.jpg", "nowhere.jpg"),
        ("evaluate {bundle} --data {data}/val/red", "not in a class folder"),
        ("benchmark {bundle} --batch-size 0", "--batch-size is 0"),
        ("export {vit} --precision int4 --out {out}", "no precision 'int4'"),
        ("export {cnn} --precision int8 --out {out}", "Give --calibration"),
        ("finetune {bundle} --data {data} --out {out}", "already quantized"),
        ("compress {bundle} --data {data} --out {out}", "already quantized"),
        ("recipes slow", "neither a file nor one of"),
    ],
)
def test_bad_input_exits_2_and_writes_nothing(
    run, bundle, vit_folder, cnn_folder, colours, tmp_path, arguments, cause
):
    paths = {"vit": vit_folder, "cnn": cnn_folder, "bundle": bundle, "data": colours}
    done = run(*(word.format(**paths, out=tmp_path / "out") for word in arguments.split()))
    assert (done.code, done.out) == (2, "") and cause in done.err
    assert not (tmp_path / "out").exists()
