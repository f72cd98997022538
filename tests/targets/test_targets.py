"""Asking for a target or a precision that cannot be had."""

import json
from types import SimpleNamespace

import onnxruntime
import pytest

import vitedge
from vitedge.deploy.targets import find_target
from vitedge.models.loading import load_model_or_architecture
from vitedge.pipeline.build import build_bundle
from vitedge.pipeline.recipe import Recipe
from vitedge.runtime.backends import onnxruntime_backend as engine
from vitedge.training.problem import Problem

GPU_TARGETS = ["cuda", "torch-tensorrt", "tensorrt", "onnxruntime-cuda", "onnxruntime-tensorrt"]


@pytest.mark.parametrize("target", GPU_TARGETS)
@pytest.mark.parametrize("command", ["compress", "benchmark", "evaluate", "predict"])
def test_a_gpu_that_is_absent_fails_with_a_remedy_and_no_row(
    command, target, run, made_for, colours, tmp_path, no_gpu
):
    options = {
        "compress": ["--data", colours, "--recipe", "gpu", "--out", tmp_path],
        "evaluate": ["--data", colours],
        "predict": [colours],
    }
    bundle = made_for("onnxruntime", "fp32")
    done = run(command, bundle, *options.get(command, []), "--target", target)
    assert (done.code, done.out, list(tmp_path.iterdir())) == (1, "", [])
    assert "nvidia-smi" in done.err or "pip install" in done.err


def test_a_board_that_is_absent_is_never_timed(run, made_for, no_gpu):
    done = run("benchmark", made_for("jetson-orin-nano", "int8"), "--target", "jetson-orin-nano")
    assert (done.code, done.out) == (1, "") and "--device" in done.err


def test_a_gpus_bundle_on_the_cpu_says_so(run, made_for):
    done = run("benchmark", made_for("jetson-orin-nano", "int8"), "--runs", 4, "--json")
    assert json.loads(done.out)[0]["conditions"]["target"] == "onnxruntime"
    assert "on the CPU" in done.err


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_provider_that_is_listed_but_does_not_start_is_refused(
    run, made_for, monkeypatch, no_gpu
):
    """The real ONNX Runtime then only warns, and takes the CPU."""
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [engine.CUDA, engine.CPU])
    gpu = SimpleNamespace(describe=lambda: {"device": "GPU", "capability": "8.9"})
    monkeypatch.setattr(engine, "Cuda", lambda: gpu)
    done = run("benchmark", made_for("onnxruntime", "fp32"), "--target", "onnxruntime-cuda")
    assert (done.code, done.out) == (1, "") and "would have used CPUExecutionProvider" in done.err


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ("--target jetson-orin-nano --recipe fp8", "FP8 needs TensorRT 10, and Thor"),
        ("--target tensorrt@8.6 --recipe fp8", "no precision 'fp8'"),
        ("--target jetson-nano --recipe jetson", "such as `gpu`"),
        ("--target cuda", "such as `gpu`"),
        ("--recipe fp8", "It has fp32, int8"),
        ("--target jetson-orin-nano --precision bf16", "no precision 'bf16'"),
        ("--target jetson-orin-nano --precision int8", "comes from a recipe"),
        ("--target jetson-orin-nano@6.2", "not of JetPack"),
        ("--target cuda@10.3", "is no target"),
        ("--target jetson-orin", "Did you mean"),
        ("--device-python python3", "Give both"),
    ],
)
def test_what_a_target_lacks_is_refused_first(options, said, run, vit_folder, colours, tmp_path):
    done = run("compress", vit_folder, "--data", colours, "--out", tmp_path, *options.split())
    assert done.code == 2 and said in done.err and not list(tmp_path.iterdir())


def test_dynamic_ranges_are_refused_for_tensorrt(vit_folder, colours, tmp_path):
    (tmp_path / "mine.yaml").write_text("passes: [quantize: {mode: dynamic}]")
    with pytest.raises(vitedge.InputError, match="mode: auto"):
        vitedge.compress(
            vit_folder, colours, tmp_path, recipe=tmp_path / "mine.yaml", target="jetson-thor"
        )


def test_a_cpus_int8_is_quantized_again_for_a_board(made_for, colours, tmp_path):
    bundle, target = made_for("onnxruntime", "int8"), "jetson-orin-nano"
    with pytest.raises(vitedge.InputError, match="Quantize it again"):
        vitedge.export_model(bundle, tmp_path, target=target)
    images = colours / "train"
    vitedge.export_model(bundle, tmp_path, target=target, precision="int8", calibration=images)
    assert vitedge.evaluate(tmp_path, colours).top1 >= 90
    assert vitedge.inspect_model(tmp_path).steps == ["reduce_tokens", "prune_heads", "quantize"]


def test_another_float_precision_is_another_run(vit_folder, tmp_path):
    made = [
        vitedge.export_model(vit_folder, tmp_path, target="tensorrt", precision=precision)
        for precision in (None, "fp32")
    ]
    half, full = (results.variants[0] for results in made)
    assert (half.precision, full.precision) == ("fp16", "fp32") and half.size_mb < full.size_mb


@pytest.mark.slow
def test_doctor_gives_a_remedy_for_each_target_that_does_not_work(run, no_gpu):
    statuses = {each.name: each for each in vitedge.doctor().targets}
    assert [name for name in statuses if statuses[name].works] == ["onnxruntime", "openvino"]
    assert "onnxruntime-gpu" in statuses["onnxruntime-cuda"].detail
    assert "--device" in statuses["jetson-thor"].detail
    done = run("doctor")
    assert done.code == 0 and all(name in done.out for name in statuses)


@pytest.mark.slow
def test_an_architecture_without_weights_is_exported_in_half_to_be_timed(tmp_path):
    model = load_model_or_architecture("efficientnet_b0", None)
    assert not model.card.source.pretrained
    made = build_bundle(
        Problem([], find_target("jetson-orin-nano")), model, Recipe("b0"), tmp_path / "bundle"
    )
    assert (made.manifest.precision, made.manifest.checks["logit_distance"]) == ("fp16", None)
