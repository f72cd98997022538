"""Each GPU target on real hardware. A test skips, with the cause, where its engine is absent."""

import numpy as np
import pytest
import torch
from tiny import compressed

import vitedge
from vitedge.deploy.harness import open_harness
from vitedge.deploy.targets import find_target
from vitedge.models.loading import load_model
from vitedge.pipeline.build import build_bundle
from vitedge.pipeline.recipe import Recipe
from vitedge.runtime.backends import load_backend
from vitedge.runtime.self_test import logit_distance
from vitedge.training.problem import Problem

pytestmark = pytest.mark.gpu
FORMS = {
    "cuda": ["fp16", "bf16", "fp32"],
    "torch-tensorrt": ["fp16"],
    "tensorrt": ["fp32", "fp16", "int8", "fp8"],
    "onnxruntime-cuda": ["fp16", "fp32"],
    "onnxruntime-tensorrt": ["fp16", "int8"],
}


@pytest.fixture(params=FORMS)
def harness(request):
    try:
        with open_harness(find_target(request.param)) as opened:
            return opened
    except vitedge.VitedgeError as error:
        pytest.skip(str(error))


def name_of(target):
    return f"tensorrt@{target.tensorrt}" if target.name == "tensorrt" else target.name


def test_it_builds_and_agrees_with_the_cpu(harness, made_for, colours):
    target = harness.target
    for precision in set(FORMS[target.name]) & set(target.precisions):
        bundle = made_for(name_of(target), precision)
        on_cpu, on_gpu = (
            [each.label for each in vitedge.predict(bundle, colours / "val", target=where)]
            for where in (None, target.name)
        )
        assert on_gpu == on_cpu, precision


@pytest.mark.parametrize("merged", [False, True])
def test_fp16_matches_fp32_on_values_near_1400(harness, merged, vit, images, unseen, tmp_path):
    vit.network.positions[3, 5] = vit.network.prefix[0, 7] = 1400
    model = compressed(vit, images, *[{"reduce_tokens": {"keep": 0.4}}] * merged)
    artifact = build_bundle(
        Problem([], harness.target), model, Recipe("outliers"), tmp_path / "bundle"
    )
    runner = load_backend(harness.engine).open(harness.as_run("outliers", artifact), None, 1)
    found = np.concatenate([runner(image[None]) for image in unseen.numpy()])
    assert logit_distance(found, model.network(unseen).numpy()) < 0.02


def test_timing_names_the_gpu_and_takes_batches(harness, made_for):
    bundle = made_for(name_of(harness.target), "fp16")
    [timing] = vitedge.benchmark(bundle, target=harness.target.name, batch_size=3)
    assert timing.conditions.capability and timing.latency_ms.p50 > 0
    assert timing.power is None or timing.power.watts > 1


def test_doctor_tries_the_target_out(harness):
    found = {each.name: each for each in vitedge.doctor().targets}[harness.target.name]
    assert found.works, found.detail


def test_two_compiled_models_do_not_disturb_each_other(harness, vit_folder, cnn_folder, tmp_path):
    runners = []
    for number, folder in enumerate([vit_folder, cnn_folder]):
        artifact = build_bundle(
            Problem([], harness.target), load_model(folder), Recipe("x"), tmp_path / str(number)
        )
        runner = load_backend(harness.engine).open(harness.as_run("x", artifact), None, 1)
        runners.append((runner, runner(runner.sample_input(1))))
    for runner, first in runners * 2:
        np.testing.assert_allclose(runner(runner.sample_input(1)), first, atol=1e-3)


@pytest.mark.pretrained
def test_vit_b_in_fp16_stays_within_a_fifth_of_a_point(harness, real_data):
    model, data = "google/vit-base-patch16-224", real_data / "imagenet-val"
    full, half = (
        vitedge.evaluate(model, data, target=harness.target.name, precision=precision).top1
        for precision in ("fp32", "fp16")
    )
    assert abs(full - half) <= 0.2 + 1e-9


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs PyTorch with CUDA")
@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_training_runs_in_mixed_precision(vit_folder, colours, tmp_path, precision):
    tuned = vitedge.finetune(
        vit_folder, colours, tmp_path / "full", training={"precision": precision}
    )
    assert tuned.chosen == "full" and tuned.variants[0].top1 >= 95
    (tmp_path / "r.yaml").write_text("passes: [reduce_tokens: {keep: 0.3}, distill, qat]")
    options = {"recipe": tmp_path / "r.yaml", "baselines": ["none"]}
    assert vitedge.compress(tmp_path / "full", colours, tmp_path, **options).variants[1].top1 >= 95
