import json
import subprocess
import sys

import pytest
import torch
from tiny import error

import vitedge
from vitedge.deploy.artifact import open_artifact
from vitedge.models.loading import load_model
from vitedge.runtime.backends import load_backend
from vitedge.runtime.engines import find_engine


def opened(bundle, batch_size=1):
    model = open_artifact(bundle).deployable("tiny")
    return load_backend(find_engine("openvino")).open(model, 1, batch_size)


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "limit"), [("fp32", 1e-3), ("bf16", 0.1), ("int8", 0.15)])
def test_it_answers_as_pytorch_does(made_for, unseen, precision, limit):
    bundle = made_for("openvino", precision)
    found = torch.from_numpy(opened(bundle, len(unseen))(unseen.numpy()))
    assert error(found, load_model(bundle).network(unseen)) < limit


def test_every_quantized_layer_runs_on_an_integer_kernel(made_for):
    bundle = made_for("openvino", "int8")
    layers = [op.get_rt_info() for op in opened(bundle).compiled.get_runtime_model().get_ops()]
    kinds = [
        (each["layerType"].astype(str), each["runtimePrecision"].astype(str)) for each in layers
    ]
    in_integers = [kind for kind, precision in kinds if "FullyConn" in kind and "8" in precision]
    assert len(in_integers) == len(load_model(bundle).network.structure.quantized)


@pytest.mark.slow
def test_the_main_job_measures_on_it_and_the_bundle_runs_alone(
    vit_folder, cnn_folder, colours, tmp_path
):
    given = {"target": "openvino", "baselines": [str(cnn_folder)], "threads": 1}
    results = vitedge.compress(vit_folder, colours, tmp_path, **given)
    assert results.conditions.engine.startswith("OpenVINO 20") and len(results.variants) == 4
    assert all(each.top1 >= 90 and each.latency_ms for each in results.variants)
    assert vitedge.evaluate(tmp_path, colours).conditions.engine == results.conditions.engine
    script = [sys.executable, tmp_path / "bundle" / "predict.py"]
    subprocess.run([*script, "--self-test"], check=True)
    said = subprocess.check_output([*script, "--json", colours / "val" / "red" / "0.png"])
    assert json.loads(said)["label"] == "red"


def test_dynamic_ranges_are_refused(run, vit_folder, colours, tmp_path):
    (tmp_path / "mine.yaml").write_text("passes: [quantize: {mode: dynamic}]")
    given = "--recipe", tmp_path / "mine.yaml", "--target", "openvino", "--out", tmp_path / "out"
    done = run("compress", vit_folder, "--data", colours, *given)
    assert done.code == 2 and "dynamic ranges, which openvino cannot run" in done.err


def test_without_the_package_it_says_what_to_install(run, vit_folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    assert "pip install openvino" in run("benchmark", vit_folder, "--target", "openvino").err


@pytest.mark.slow
def test_figures_name_the_precision_that_ran(made_for, colours):
    bundle = made_for("openvino", "bf16")
    ran = opened(bundle).compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
    found = vitedge.compare(bundle, bundle, colours, threads=1)
    assert found.new.precision == {"f32": "fp32", "f16": "fp16", "bf16": "bf16"}[ran]
    assert vitedge.benchmark(bundle, target="onnxruntime", runs=4)[0].precision == "fp32"
