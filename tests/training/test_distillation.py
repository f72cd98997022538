import copy

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from onnx import numpy_helper
from tiny import (
    compressed,
    error,
    exported,
    pixels_of,
    separable,
    timm_vit,
    with_spread_logits,
    wrapped,
)

from vitedge.deploy.onnx_file import write_onnx
from vitedge.deploy.targets import find_target
from vitedge.models.graphs.files import read_graph
from vitedge.models.importers import from_timm
from vitedge.models.loading import load_model
from vitedge.models.quantization import CPU_SCHEME, GPU_SCHEMES, QuantLinear
from vitedge.pipeline.build import build_bundle
from vitedge.pipeline.recipe import Recipe, load_recipe
from vitedge.runtime.backends.onnxruntime_backend import CpuSession
from vitedge.support.messages import InputError
from vitedge.training.distillation import Distillation, DistillConfig, Teacher
from vitedge.training.loop import train
from vitedge.training.problem import Problem

QUICKLY = {"epochs": 2, "batch_size": 8, "learning_rate": 0.0005, "precision": "fp32"}
CUTS = [{"reduce_tokens": {"keep": 0.3}}, {"prune_heads": {"ratio": 0.4, "repair": False}}]


def fresh():
    return from_timm.convert(timm_vit(), "tiny")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("damage", "by"),
    [
        (CUTS, "logits"),
        (CUTS, "blocks"),
        ([{"resize": {"size": 24}}, {"drop_blocks": {"remove": [1]}}], "blocks"),
    ],
)
def test_distillation_wins_back_answers_on_new_images(images, unseen, damage, by):
    def distance(*steps):
        model = compressed(fresh(), images, *damage, *steps)
        pixels = torch.nn.functional.interpolate(unseen, model.network.image_size, mode="area")
        return error(model.network(pixels), timm_vit()(unseen))

    assert distance({"distill": {"by": by} | QUICKLY}) < 0.85 * distance()


def test_labels_can_overrule_the_teacher(vit_folder, images, colours):
    model = load_model(vit_folder)
    model.card.labels = model.card.labels[::-1]
    step = {
        "distill": QUICKLY | {"epochs": 3, "labels": 1.0, "learning_rate": 0.01, "by": "logits"}
    }
    model = compressed(model, [], step, labelled=images)
    said = model.network(pixels_of(model, colours / "train")).argmax(1)
    assert (said == torch.tensor(model.card.truth(images))).float().mean() > 0.9
    assert 50 < len(model.card.trained_on) < len(model.card.fitted_on) == 72


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_teacher_answers_each_view_once_and_the_cache_changes_nothing(
    images, tmp_path, monkeypatch, precision
):
    asked, ask = [], Teacher._run
    monkeypatch.setattr(Teacher, "_run", lambda *given: asked.append(len(given[1])) or ask(*given))
    step = {"distill": QUICKLY | {"epochs": 3, "views": 1, "images": 20, "precision": precision}}
    monkeypatch.setenv("VITEDGE_CACHE", str(tmp_path))
    cached = compressed(fresh(), images, *CUTS, step).network.state_dict()
    assert sum(asked) == 20 and not any((tmp_path / "teacher").iterdir())
    monkeypatch.setattr("vitedge.training.distillation.MAX_CACHED_BYTES", 0)
    plain = compressed(fresh(), images, *CUTS, step).network.state_dict()
    assert sum(asked) > 80
    torch.testing.assert_close(cached, plain, rtol=0, atol=2e-3)


@pytest.mark.parametrize("method", ["merge", "prune"])
def test_block_outputs_say_which_patches_each_token_holds(vit, images, unseen, method):
    network = compressed(vit, images, {"reduce_tokens": {"keep": 0.3, "method": method}}).network
    last = list(network.block_outputs(unseen))[-1]
    assert torch.equal(last.members[:, 0].argmax(1), torch.zeros(len(unseen)))
    if method == "merge":
        assert torch.equal(last.members.sum(2), last.sizes) and (last.members.sum(1) == 1).all()
    else:
        assert (last.members.sum(2) == 1).all() and last.members.sum(1).max() == 1
    features = network.read_out(last, "tokens")
    torch.testing.assert_close(features, network.features(unseen), atol=1e-4, rtol=0)


@given(seed=st.integers(0, 1000), scheme=st.sampled_from([CPU_SCHEME, GPU_SCHEMES["int8"]]))
def test_the_gradients_are_those_of_pytorchs_learned_step_size(seed, scheme):
    torch.manual_seed(seed)
    zero, span = (0, (-128, 127)) if scheme.symmetric else (40, (0, 255))
    # Within half a step of the range's ends, the two differ on what counts as clipped.
    steps = torch.cat([torch.rand(50) * 100 - 30, torch.tensor([-400.0, 400.0])])
    direction, zero_point = torch.randn(52), torch.tensor([float(zero)])

    def gradients(rounding):
        values, scale = (steps / 16).requires_grad_(), torch.tensor([1 / 16], requires_grad=True)
        rounded = rounding(values, scale, zero_point)
        return rounded, *torch.autograd.grad(rounded @ direction, (values, scale))

    theirs = gradients(lambda *x: torch._fake_quantize_learnable_per_tensor_affine(*x, *span, 1.0))
    torch.testing.assert_close(gradients(scheme.round_activation), theirs, atol=1e-3, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "weights", "mode"),
    [
        ("onnxruntime", "int4", "dynamic"),
        ("onnxruntime", "int8", "static"),
        ("jetson-orin-nano", "int4", "static"),
        ("jetson-xavier-nx", "int8", "static"),
    ],
)
def test_qat_gains_survive_export_and_reload(images, unseen, tmp_path, target, weights, mode):
    """Failure kind 7: training, the checkpoint and the file must share one set of scales."""
    where = find_target(target)
    steps = [*CUTS, {"quantize": {"weights": weights, "mode": mode, "float_layers": []}}]
    rounded = compressed(fresh(), images, *steps, target=where)
    model = compressed(fresh(), images, *steps, {"qat": QUICKLY}, target=where)
    file = build_bundle(
        Problem(images, where), model, Recipe("qat"), tmp_path / "bundle"
    ).model_file
    trained, wanted = model.network(unseen), timm_vit()(unseen)
    assert torch.equal(load_model(tmp_path).network(unseen), trained)

    stored = [numpy_helper.to_array(each) for each in read_graph(file).graph.initializer]
    if mode == "dynamic":  # the query, key and value are joined
        joined = [each for each in stored if each.ndim == 1 and len(each) % 3 == 0]
        stored += [part for each in joined for part in np.split(each, 3)]
    for kind in ["weight_scale", *["input_scale"] * (mode == "static")]:
        for name in model.network.structure.quantized:
            scale = getattr(model.network.linear(name), kind)
            assert any(np.array_equal(each, scale) for each in stored), name
        before, after = (
            torch.stack([getattr(block.fc1, kind) for block in each.network.blocks])
            for each in (rounded, model)
        )
        assert not torch.equal(before, after)
    engine = CpuSession(file, for_gpu=where.on_gpu)
    found = torch.cat([torch.from_numpy(engine(image[None])) for image in unseen.numpy()])
    assert error(found, wanted) < 0.9 * error(rounded.network(unseen), wanted)
    assert error(found, wanted) == pytest.approx(error(trained, wanted), rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["onnxruntime", "openvino", "jetson-xavier-nx"])
def test_qat_of_a_cnn_wins_back_what_4_bits_cost_in_the_exported_file(
    images, unseen, tmp_path, target
):
    where, module = find_target(target), with_spread_logits(separable(torch.nn.SiLU), unseen)
    step = {"quantize": {"weights": "int4", "float_layers": [], "bias_correction": False}}

    def distance(*steps):
        model = compressed(wrapped(copy.deepcopy(module)), images, step, *steps, target=where)
        write_onnx(model, tmp_path / "model.onnx", rules=where.rules)
        assert torch.equal(model.network(unseen), expected)
        found = CpuSession(tmp_path / "model.onnx", for_gpu=True)(unseen.numpy())
        return error(torch.from_numpy(found), expected)

    expected = module(unseen)
    assert distance({"qat": QUICKLY}) < 0.8 * distance()


@pytest.mark.slow
def test_a_cnns_4_bit_weights_lie_two_to_a_byte_and_run_on_integer_kernels(
    cnn_folder, images, tmp_path
):
    def weight_bytes_and_kernels(weights):
        step = {"quantize": {"weights": weights, "float_layers": [], "prefer": "size"}}
        exported(compressed(load_model(cnn_folder), images[:4], step), tmp_path)
        tensors = onnx.load(tmp_path / "model.onnx").graph.initializer
        size = sum(len(each.raw_data) for each in tensors if len(each.dims) == 4)
        return size, find_target("onnxruntime").check_graph(tmp_path / "model.onnx")

    four, eight = map(weight_bytes_and_kernels, ("int4", "int8"))
    assert four[0] < 0.55 * eight[0] and four[1] == eight[1]


@pytest.mark.parametrize("mode", ["static", "dynamic"])
def test_4_bit_weights_lie_two_to_a_byte_and_run_on_integer_kernels(images, unseen, tmp_path, mode):
    odd = {"prune_mlp": {"remove": [[0], [], [], []]}}
    step = {"quantize": {"weights": "int4", "mode": mode, "float_layers": []}}
    model = compressed(fresh(), images, odd, step)
    engine = exported(model, tmp_path)
    assert error(torch.cat([engine(each[None]) for each in unseen]), model.network(unseen)) < 0.02
    layers = [layer for layer in model.network.modules() if isinstance(layer, QuantLinear)]
    assert max(float(layer.weight_codes().abs().max()) for layer in layers) == 7
    tensors = onnx.load(tmp_path / "model.onnx").graph.initializer
    packed = sum(len(each.raw_data) for each in tensors if each.data_type == each.UINT8)
    assert packed == pytest.approx(sum(layer.weight.numel() for layer in layers) / 2, rel=0.01)
    assert find_target("onnxruntime").check_graph(tmp_path / "model.onnx") == {
        "integer_kernels": 26 if mode == "static" else 20  # the query, key and value are joined
    }


def test_clipping_4_bit_weights_beats_covering_them():
    torch.manual_seed(0)
    weight, scheme = torch.randn(16, 512), CPU_SCHEME.with_4_bit_weights()
    covered, clipped = (
        (scheme.round_weight(weight, scale) - weight).square().mean()
        for scale in (
            scheme.weight_scale(weight),
            scheme.clipped_weight_scale(weight, torch.ones(512)),
        )
    )
    # Max's optimal uniform quantizer of a Gaussian, with 15 levels, leaves 0.0129.
    assert clipped == pytest.approx(0.0129, rel=0.06) and clipped < 0.8 * covered


def test_qat_is_given_the_quantize_that_it_starts_from(tmp_path):
    (tmp_path / "r.yaml").write_text("passes: [distill, qat]")
    assert [s.name for s in load_recipe(tmp_path / "r.yaml").passes] == [
        "distill",
        "quantize",
        "qat",
    ]
    (tmp_path / "r.yaml").write_text("passes: [qat, distill]")
    with pytest.raises(InputError, match="`distill` follows `quantize`"):
        load_recipe(tmp_path / "r.yaml")


@pytest.mark.slow
@pytest.mark.parametrize("teacher", ["vit_folder", "cnn_folder"])
@pytest.mark.parametrize("student", ["vit_folder", "cnn_folder"])
def test_any_model_teaches_any_other(request, teacher, student, images, colours):
    teacher, student = (load_model(request.getfixturevalue(name)) for name in (teacher, student))
    student.card.source = student.card.source.model_copy(update={"name": "student"})
    head = student.network.classifier()[1]
    head.weight.data, head.bias.data = head.weight.roll(1, 0) / 4, torch.zeros(3)

    def agreement():
        ours, theirs = (
            each.network(pixels_of(each, colours / "val")) for each in (student, teacher)
        )
        return (ours.argmax(1) == theirs.argmax(1)).float().mean()

    assert agreement() < 0.2
    settings = DistillConfig(epochs=8, learning_rate=3e-3, augment=(), patience=0)
    objective = Distillation(student, Teacher(teacher), settings, images)
    train(objective, images[::2], images[1::6], "test", None)
    assert agreement() > 0.9


def test_a_teacher_of_other_classes_is_refused(vit, cnn_folder, images):
    with pytest.raises(InputError, match="has other classes than"):
        Distillation(load_model(cnn_folder), Teacher(vit), DistillConfig(), images)


def test_a_cnn_is_distilled_by_its_logits_and_that_is_reported(cnn_folder, images, caplog):
    step = {"distill": {"epochs": 1, "images": 8, "by": "blocks"}}
    model = compressed(load_model(cnn_folder), images, {"resize": {"size": 24}}, step)
    assert "`distill` runs with `by: logits`" in caplog.text
    assert model.card.steps[-1]["distill"]["by"] == "logits"
