"""ONNX Runtime's real aarch64 kernels, emulated as each board. That says nothing of speed."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from ports import ARM_ROOT, BOARDS, QEMU, emulated_python
from tiny import bundle_of, compressed

import vitedge
from vitedge.deploy.artifact import open_artifact
from vitedge.deploy.targets import find_target
from vitedge.models.loading import load_model
from vitedge.pipeline.build import build_bundle
from vitedge.pipeline.recipe import Recipe, load_calibration, load_recipe
from vitedge.runtime.backends.onnxruntime_backend import CpuSession
from vitedge.runtime.manifest import find_bundle
from vitedge.training.problem import Problem

NOT_FOR_A_CPU = {"fp8"}
SELF_TESTS = """
import json, sys
sys.path.insert(0, sys.argv[2])
from predict import Predictor
for bundle in sys.argv[2:]:
    predictor = Predictor(bundle, threads=1)
    outcome, said = predictor.self_test(), predictor.predict_file(sys.argv[1])
    print(json.dumps([outcome.logit_distance, said.label]))
"""


@pytest.fixture(scope="module", params=BOARDS)
def pi(request, tmp_path_factory):
    if not (QEMU and ARM_ROOT.exists()):
        pytest.skip("needs qemu-user-static and `make arm64`")
    return request.param, emulated_python(request.param, tmp_path_factory.mktemp("pi"))


@pytest.fixture(scope="module")
def bundles(vit_folder, cnn_folder, images, tmp_path_factory):
    """Of each recipe. The two boards have one scheme, and so get the same files."""
    folder, target = tmp_path_factory.mktemp("arm"), find_target("raspberry-pi-4")
    few = load_calibration({"images": 8})
    recipes = [load_recipe(name) for name in vitedge.list_recipes() if name not in NOT_FOR_A_CPU]
    cases = [(vit_folder, recipe) for recipe in recipes] + [(cnn_folder, load_recipe("int8"))]
    return [
        bundle_of(
            load_model(model), replace(recipe, calibration=few), images, target, folder / str(at)
        )
        for at, (model, recipe) in enumerate(cases)
    ]


@pytest.mark.slow
@pytest.mark.slow
def test_every_recipe_passes_its_self_test_and_answers_as_it_does_here(pi, bundles, colours):
    image = colours / "val/green/0.png"
    done = subprocess.run(
        [pi[1], "-c", SELF_TESTS, image, *bundles], capture_output=True, text=True
    )
    assert (done.returncode, "overflow" in done.stderr) == (0, False), done.stderr
    distances, labels = zip(*map(json.loads, done.stdout.splitlines()), strict=True)
    assert list(labels) == [next(vitedge.predict(each, image)).label for each in bundles]
    assert max(distances) < 0.05


@pytest.mark.slow
def test_the_agent_measures_on_the_right_board_alone(pi, board, made_for, colours, run):
    name, python = pi
    there = {"device": "board", "device_python": str(python), "threads": 1}
    [timing] = vitedge.benchmark(made_for(name, "int8"), target=name, runs=4, **there)
    assert (timing.conditions.system, timing.conditions.target) == ("Linux aarch64", name)
    assert ("asimddp" in timing.conditions.features) == (name == "raspberry-pi-5")
    assert timing.latency_ms.p50 > 0
    [other] = BOARDS.keys() - {name}
    with pytest.raises(vitedge.InputError, match=r"dot-product instructions\. Use --target arm64"):
        vitedge.evaluate(made_for(name, "int8"), colours, target=other, **there)


@pytest.mark.slow
def test_without_a_board_there_is_accuracy_and_no_latency(run, vit_folder, colours, tmp_path):
    options = "--recipe", "small", "--recipe", "int8", "--baseline", "none", "--no-analysis"
    given = vit_folder, "--data", colours, "--out", tmp_path, "--target", "raspberry-pi-4"
    done = run("compress", *given, *options)
    assert "nothing is timed" in done.err and "without dot-product instructions" in done.err
    for variant in vitedge.load_results(tmp_path).variants:
        assert variant.top1 >= 90 and variant.latency_ms is None
    refused = run("benchmark", tmp_path, "--target", "arm64")
    assert refused.code == 2 and "--device" in refused.err


def test_arm_has_the_full_range_and_takes_what_is_safe_on_x86(made_for, tmp_path):
    for_arm, for_x86 = made_for("arm64", "int8"), made_for("onnxruntime", "int8")
    layers = (load_model(each).vit.layers[0].fc1 for each in (for_arm, for_x86))
    assert [int(layer.weight_codes().abs().max()) for layer in layers] == [127, 64]
    vitedge.export_model(for_x86, tmp_path, target="arm64")
    assert not open_artifact(tmp_path / "bundle").manifest.deployment.full_range
    with pytest.raises(vitedge.InputError, match="Quantize it again"):
        vitedge.export_model(for_arm, tmp_path / "back")


@pytest.mark.slow
def test_a_cpu_without_vnni_says_so_and_still_answers_rightly(
    vit_folder, images, colours, tmp_path, without_vnni
):
    target, image = find_target("arm64"), colours / "val/red/0.png"
    model = compressed(load_model(vit_folder), images, {"quantize": {}}, target=target)
    bundle = build_bundle(Problem(images, target), model, Recipe("arm"), tmp_path / "bundle").folder
    # Valgrind hides VNNI from the engine, but not from /proc/cpuinfo.
    program = (
        "import sys; sys.path.insert(0, sys.argv[1]); import predict, numpy, PIL.Image;"
        "import vitedge_runtime.machine as machine; machine.cpu_flags = lambda: ['avx2'];"
        "frame = numpy.asarray(PIL.Image.open(sys.argv[2]));"
        "print(predict.Predictor(threads=1).logits(frame).tolist())"
    )
    command = [*without_vnni, sys.executable, "-c", program, bundle, image]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "made for ARM can overflow on this CPU" in done.stderr
    pixels = model.card.preprocessing.load(image)[None]
    exact = model.network(torch.from_numpy(pixels))[0]
    np.testing.assert_allclose(json.loads(done.stdout), exact, atol=0.02)


def test_a_bare_file_of_the_full_range_is_safe_for_arm_and_else_gets_a_warning(made_for, tmp_path):
    for_arm, for_x86 = (made_for(each, "int8") for each in ("arm64", "onnxruntime"))
    for at, (bundle, target, is_safe, is_warned) in enumerate(
        [
            (for_arm, "arm64", True, False),
            (for_arm, "onnxruntime", False, True),
            (for_x86, "onnxruntime", False, False),
        ]
    ):
        file, out = find_bundle(bundle) / "model.onnx", tmp_path / str(at)
        warnings = vitedge.export_model(file, out, target=target).warnings
        assert open_artifact(out / "bundle").manifest.deployment.full_range == is_safe
        assert any("can overflow on x86" in each for each in warnings) == is_warned
    pixels = torch.randn(1, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    own = CpuSession(find_bundle(for_arm) / "model.onnx", full_range=True)(pixels.numpy())
    np.testing.assert_allclose(vitedge.load_model(tmp_path / "0")(pixels), own, atol=1e-5)
