"""Weight-only quantization."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from tiny import TARGET, compressed, error, exported, timm_vit

from vitedge.models.importers import from_timm
from vitedge.models.loading import load_model
from vitedge.pipeline.build import build_bundle
from vitedge.pipeline.recipe import Recipe, load_recipe
from vitedge.support.messages import InputError
from vitedge.training.problem import Problem


def rounded(images, *first, **settings):
    model = from_timm.convert(timm_vit(), "tiny")
    return compressed(model, images, *first, {"quantize_weights": settings})


@pytest.mark.parametrize(("weights", "levels"), [("int4", 15), ("int8", 255)])
def test_plain_rounding_is_that_of_the_textbook(weights, levels):
    layer = rounded([], weights=weights, method="rtn", group=16).network.blocks[0].fc2
    groups = layer.weight.numpy().reshape(-1, 16)
    low, high = groups.min(1, keepdims=True).clip(max=0), groups.max(1, keepdims=True).clip(min=0)
    step = (high - low) / levels
    zero = np.round(-low / step)
    expected = (np.clip(np.round(groups / step) + zero, 0, levels) - zero) * step
    assert np.isclose(layer.rounded_weight().reshape(-1, 16), expected, atol=1e-6).mean() > 0.999


@pytest.mark.slow
def test_gptq_beats_plain_rounding_on_new_images(images, unseen):
    wanted = timm_vit()(unseen)
    plain, gptq = (
        rounded(images, method=each, group=32).network(unseen) for each in ("rtn", "gptq")
    )
    assert error(gptq, wanted) < 0.7 * error(plain, wanted)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("weights", "method", "group"),
    [("int4", "gptq", 16), ("int4", "rtn", 64), ("int8", "gptq", 32), ("int8", "rtn", 16)],
)
def test_the_file_answers_as_pytorch_does_at_any_width(
    images, unseen, tmp_path, weights, method, group
):
    cuts = {"reduce_tokens": {"keep": 0.5}}, {"prune_mlp": {"ratio": 0.17}}
    model = rounded(images, *cuts, weights=weights, method=method, group=group)
    assert any(block.fc2.in_features % group for block in model.network.blocks)
    found, expected = exported(model, tmp_path)(unseen), model.network(unseen)
    assert (found - expected).norm(dim=1).median() < 0.03 * expected.norm(dim=1).median()


@pytest.mark.slow
def test_the_bundle_holds_4_bit_weights_and_reloads_to_the_same_answers(images, unseen, tmp_path):
    model = rounded(images, group=32)
    artifact = build_bundle(Problem(images, TARGET), model, Recipe("small"), tmp_path / "bundle")
    assert artifact.manifest.precision == "int4"
    assert artifact.manifest.checks["integer_kernels"] == 28  # each 8-bit end is two halves
    stored = [numpy_helper.to_array(t) for t in onnx.load(artifact.model_file).graph.initializer]
    ends = model.network.embed.weight.numel() + model.network.head.weight.numel()
    inner = sum(layer.weight.numel() for _, layer in model.network.linears()) - ends
    assert sum(each.nbytes for each in stored if each.ndim == 3) == ends + inner / 2
    again = load_model(tmp_path)
    assert torch.equal(again.network(unseen), model.network(unseen))
    again.dequantize()
    torch.testing.assert_close(again.network(unseen), timm_vit()(unseen), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_nothing_is_left_in_the_working_directory(tmp_path):
    """In a process of its own, as Neural Compressor makes its folder only as it loads."""
    script = """
import torch
from vitedge.passes.quantize_weights import _codes, weights_only_scheme
for covariance in (None, torch.eye(32)):
    _codes(torch.randn(8, 32), weights_only_scheme("int4", 16), covariance)
"""
    (folder := tmp_path / "work").mkdir()
    subprocess.run([sys.executable, "-c", script], cwd=folder, check=True)
    assert not list(folder.iterdir())


def test_other_targets_and_later_passes_are_refused(run, vit_folder, colours, tmp_path):
    given = "--data", colours, "--out", tmp_path, "--recipe", "small", "--target", "openvino"
    done = run("compress", vit_folder, *given)
    assert done.code == 2 and "for ONNX Runtime on a CPU" in done.err
    (tmp_path / "mine.yaml").write_text("passes: [quantize_weights, qat]")
    with pytest.raises(InputError, match="follows `quantize_weights`"):
        load_recipe(tmp_path / "mine.yaml")


def test_without_the_extra_it_says_what_to_install(vit, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"vitedge\[small\]"):
        load_recipe("small").check(vit)


@pytest.mark.parametrize("method", ["rtn", "gptq"])
def test_a_very_small_row_keeps_its_precision(images, method):
    """DINOv2's LayerScale leaves such rows."""
    model = from_timm.convert(timm_vit(), "tiny")
    model.network.blocks[0].fc2.weight[0] *= 1e-7
    step = {"quantize_weights": {"method": method, "weights": "int8", "group": 16}}
    layer = compressed(model, images, step).network.blocks[0].fc2
    assert (layer.rounded_weight()[0] - layer.weight[0]).norm() < 0.02 * layer.weight[0].norm()
