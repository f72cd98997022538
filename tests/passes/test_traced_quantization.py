"""INT8 for CNNs and hybrids."""

import copy
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import openvino
import pytest
import timm
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from onnx import numpy_helper
from timm.models._efficientnet_blocks import InvertedResidual, SqueezeExcite
from tiny import (
    compressed,
    error,
    exported,
    pixels_of,
    scrambled,
    separable,
    with_spread_logits,
    wrapped,
)
from torch import nn

from vitedge.deploy.graph_checks import count_integer_kernels, optimised_operators
from vitedge.deploy.onnx_file import write_graph, write_onnx
from vitedge.deploy.targets import find_target
from vitedge.models.graphs.traced import TracedGraph, named_layers
from vitedge.models.importers import from_timm
from vitedge.models.loading import load_model
from vitedge.passes.calibration import Calibration
from vitedge.passes.quantization.placement import OnnxRuntimePlacement
from vitedge.passes.quantization.rounding import fold_factors, pad_channels
from vitedge.passes.quantization.traced import GraphQuantizer
from vitedge.pipeline.build import context_for
from vitedge.pipeline.recipe import Recipe
from vitedge.runtime.backends.onnxruntime_backend import CpuSession
from vitedge.support.messages import InputError, VitedgeError
from vitedge.tasks.classes import Classes
from vitedge.training.problem import Problem

TARGETS = ["onnxruntime", "openvino", "jetson-orin-nano"]


def quantize(**settings):
    return {"quantize": {"float_layers": []} | settings}


def every_layer(**settings):
    return quantize(prefer="size", **settings)


def logits_of_file(model, pixels):
    """With each rounding as written, whatever an engine would fuse."""
    engine = CpuSession(model.network.quantized_graph, for_gpu=True)
    return torch.from_numpy(engine(pixels.numpy()))


def graph_and_layers(model):
    graph = TracedGraph.of(model.network.float_graph())
    return graph, named_layers(graph, model.network.weight_layers())


@pytest.mark.parametrize(
    ("target", "activation"),
    [("onnxruntime", nn.ReLU), ("openvino", nn.SiLU), ("jetson-orin-nano", nn.Hardswish)],
)
def test_uneven_channels_ahead_of_a_depthwise_layer_are_rescued(images, unseen, target, activation):
    """The fault in MobileNetV3 and EfficientNet, whose stems' channels differ a hundredfold."""
    module = separable(activation)
    module[0].weight[:2] *= 100
    module[2].weight[:2] /= 100
    with_spread_logits(module, unseen)

    def error_with(smoothing):
        step = every_layer(smoothing=smoothing)
        model = compressed(wrapped(module), images, step, target=find_target(target))
        return error(logits_of_file(model, unseen), module(unseen))

    assert error_with(True) < min(0.06, error_with(False) / 4)


@pytest.mark.parametrize("target", TARGETS)
def test_the_file_computes_what_the_simulation_does(images, unseen, target):
    module = separable(nn.SiLU)
    module[2] = InvertedResidual(16, 16, exp_ratio=2.5, act_layer=nn.SiLU, se_layer=SqueezeExcite)
    with_spread_logits(module.eval().requires_grad_(False), unseen)
    model = compressed(wrapped(module), images, every_layer(), target=find_target(target))
    simulated = model.network.simulation(unseen)
    lost = error(simulated, module(unseen))
    assert error(logits_of_file(model, unseen), simulated) < lost / 4 and lost < 0.1


def test_a_hard_swish_runs_on_integers_and_loses_nothing_by_it(images, unseen, tmp_path):
    module = separable(nn.Hardswish)
    module[0].weight *= 8  # so that values pass both of its bends
    model = compressed(wrapped(module), images, every_layer(smoothing=False))
    found = exported(model, tmp_path)(unseen)
    operators = optimised_operators(tmp_path / "model.onnx")
    assert (operators["QLinearConv"], operators["QLinearMul"]) == (3, 3)
    assert not operators["HardSigmoid"] + operators["HardSwish"] + operators["Mul"]
    assert error(found, model.network.simulation(unseen)) < 0.01


@pytest.mark.parametrize("activation", [nn.ReLU6, nn.ReLU])
def test_a_clamp_is_folded_into_the_integer_convolution(images, tmp_path, activation):
    module = separable(activation)
    module[0].weight *= 30
    step = {"qat": {"epochs": 1, "images": 16}}
    exported(compressed(wrapped(module), images, every_layer(), step), tmp_path)
    operators = optimised_operators(tmp_path / "model.onnx")
    assert operators["QLinearConv"] == 3 and not operators["Clip"] + operators["Relu"]


def test_a_layer_after_a_max_pool_is_rounded_for_the_grid_that_the_pool_passes_on(images, tmp_path):
    module = separable(nn.ReLU)
    module[3] = nn.MaxPool2d(2)  # with no ReLU before it, so its range is narrower
    exported(compressed(wrapped(module), images, every_layer(smoothing=False)), tmp_path)
    operators = optimised_operators(tmp_path / "model.onnx")
    assert (operators["QLinearConv"], operators["DequantizeLinear"]) == (3, 0)


class Joined(nn.Module):
    """A branch, put together with its own input again."""

    def __init__(self, join, *branch):
        super().__init__()
        self.join, self.branch = join, nn.Sequential(*branch)

    def forward(self, maps):
        return self.join(maps, self.branch(maps))


def conv(inputs=8, kernel=1, groups=1):
    return nn.Conv2d(inputs, 8, kernel, padding=kernel // 2, groups=groups)


def side_by_side(*maps):
    return torch.cat(maps, 1)


PARTS = {
    **{each.__name__: each for each in (nn.ReLU, nn.ReLU6, nn.SiLU, nn.Hardswish, nn.GELU)},
    "pointwise": conv,
    "depthwise": lambda: conv(kernel=3, groups=8),
    "max pool": lambda: nn.MaxPool2d(3, 1, 1),
    "average pool": lambda: nn.AvgPool2d(3, 1, 1),
    "residual": lambda: Joined(torch.add, conv(kernel=3)),
    "excitation": lambda: SqueezeExcite(8),
    "concatenation": lambda: nn.Sequential(Joined(side_by_side, conv()), conv(16)),
}


@pytest.mark.slow
@settings(max_examples=10)
@example(parts=["ReLU", "Hardswish"])
@given(parts=st.lists(st.sampled_from([*PARTS]), min_size=1, max_size=6))
def test_any_stack_of_common_parts_runs_on_integer_kernels_as_simulated(
    images, colours, tmp_path_factory, parts
):
    torch.manual_seed(0)
    ending = conv(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3)
    module = nn.Sequential(conv(3), *(PARTS[name]() for name in parts), *ending)
    unseen = pixels_of(model := wrapped(module), colours / "val")
    with_spread_logits(module, unseen)
    compressed(model, images[::3], every_layer())
    found = exported(model, folder := tmp_path_factory.mktemp("stack"))(unseen)
    layers = sum(isinstance(each, nn.Conv2d | nn.Linear) for each in module.modules())
    assert count_integer_kernels(folder / "model.onnx") == layers
    assert found.dist(model.network.simulation(unseen)) < found.dist(module(unseen))


class Saturated(nn.Module):
    """The largest sums that a depthwise layer can meet."""

    def __init__(self, channels):
        super().__init__()
        self.spread, self.head = nn.Conv2d(3, channels, 1), nn.Linear(channels, 3)
        self.depthwise = nn.Conv2d(channels, channels, 3, groups=channels)
        for layer in self.children():
            nn.init.ones_(layer.weight), nn.init.zeros_(layer.bias)

    def forward(self, pixels):
        maps = self.depthwise(self.spread(pixels.abs() * 0 + 1).relu()).relu()
        return self.head(maps.amax((2, 3)))


@pytest.mark.slow
def test_depthwise_weights_have_8_bits_and_cannot_overflow_without_vnni(
    images, tmp_path, without_vnni, monkeypatch
):
    # Unpadded, 20 channels take ONNX Runtime's other depthwise kernel.
    monkeypatch.setattr("vitedge.passes.quantization.rounding.MULTIPLE", 1)
    files = {channels: tmp_path / f"{channels}.onnx" for channels in (16, 20)}
    for channels, file in files.items():
        write_onnx(compressed(wrapped(Saturated(channels)), images[:4], every_layer()), file)
        tensors = map(numpy_helper.to_array, onnx.load(file).graph.initializer)
        assert next(each for each in tensors if each.shape == (channels, 1, 3, 3)).min() == 127
    program = (
        "import sys, numpy;"
        "from vitedge.runtime.backends.onnxruntime_backend import CpuSession;"
        "print(*(CpuSession(x, 1)(numpy.ones((1, 3, 32, 32), 'f'))[0, 0] for x in sys.argv[1:]))"
    )
    said = subprocess.check_output([*without_vnni, sys.executable, "-c", program, *files.values()])
    assert list(map(float, said.split())) == pytest.approx([27 * 16, 27 * 20], rel=0.01)


@settings(max_examples=8)
@given(channels=st.integers(2, 40), seed=st.integers(0, 99))
def test_equalising_and_padding_channels_change_no_answer(channels, seed):
    module = separable(nn.ReLU, channels)
    graph, layers = graph_and_layers(wrapped(module))
    torch.manual_seed(seed)
    for layer in list(layers.values())[1:3]:
        assert fold_factors(graph, list(layers.values()), layer.input, torch.randn(channels).exp())
    pad_channels(graph, list(layers.values()))
    assert layers["2"].groups == -(-channels // 16) * 16
    pixels = torch.randn(2, 3, 32, 32)
    found = CpuSession(graph.as_onnx().SerializeToString())(pixels.numpy())
    np.testing.assert_allclose(found, module(pixels), atol=1e-5)


def test_no_factor_is_folded_through_a_swish():
    graph, layers = graph_and_layers(wrapped(separable(nn.SiLU)))
    assert not fold_factors(graph, list(layers.values()), layers["2"].input, torch.rand(16))


def test_each_layers_outputs_get_back_their_means_and_spreads(cnn_folder, images):
    def mean_and_spread_errors(correct):
        model = load_model(cnn_folder)
        step = every_layer(weights="int4", bias_correction=correct)
        simulation = compressed(model, images, step).network.simulation
        pixels = np.stack([model.card.preprocessing.load(each.path) for each in images])
        exact, found, rows = {}, {}, []
        simulation.graph(torch.from_numpy(pixels), exact.__setitem__)
        simulation(torch.from_numpy(pixels), found.__setitem__)
        for layer in (each.layer for each in simulation.layers):
            ours, theirs = (layer.as_rows(side[layer.output]) for side in (found, exact))
            gaps = ours.mean(0) - theirs.mean(0), ours.std(0) - theirs.std(0)
            rows.append([gap.norm() / theirs.std(0).norm() for gap in gaps])
        return np.mean(rows, axis=0)

    assert (mean_and_spread_errors(True) < 0.6 * mean_and_spread_errors(False)).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "first"),
    [
        ("mobilenetv3_large_100", "blocks.1.0.conv_pw"),
        ("efficientnet_b0", "blocks.2.0.conv_pwl"),
        ("resnet10t", "conv1.0"),
    ],
)
def test_onnx_runtime_starts_its_integers_where_they_were_measured_to_pay(name, first):
    (graph, layers), shapes = graph_and_layers(from_timm.untrained(name)), {}
    graph(torch.zeros(1, 3, 224, 224), lambda name, values: shapes.update({name: values.shape}))
    faster = OnnxRuntimePlacement.faster_layers(graph, list(layers.values()), shapes)
    assert next(name for name in layers if layers[name] in faster) == first


def test_preferring_size_quantizes_the_layers_that_gain_no_speed(cnn_folder, images, caplog):
    caplog.set_level("INFO", "vitedge")
    fast, small = (
        compressed(load_model(cnn_folder), images[:8], step).network
        for step in (quantize(), every_layer())
    )
    assert "are as fast in float" in caplog.text
    assert not all(each.rounding for each in fast.simulation.layers)
    assert all(each.rounding for each in small.simulation.layers)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_convolutions_beside_a_layer_norm_are_quantized_and_the_stream_is_not(images, target):
    torch.manual_seed(0)
    module = scrambled(timm.create_model("test_convnext", num_classes=3), spread=0.05)
    model = compressed(wrapped(module), images[:8], every_layer(), target=find_target(target))
    graph = TracedGraph.of(onnx.load_from_string(model.network.quantized_graph))
    convolutions = [node for node in graph.nodes if node.op_type == "Conv"]
    assert len(convolutions) == sum(isinstance(each, nn.Conv2d) for each in module.modules())
    for node in convolutions:
        assert {graph.producers[name].op_type for name in node.input[:2]} == {"DequantizeLinear"}
    sums = [
        name for name in graph.producers if name.endswith("/Add_output_0") and "mlp" not in name
    ]
    assert sums and not any(
        reader.op_type == "Add" for name in sums for reader in graph.readers[f"{name}.rounded"]
    )


def test_openvino_runs_every_quantized_convolution_on_integers(cnn_folder, images, tmp_path):
    target = find_target("openvino")
    model = compressed(load_model(cnn_folder), images, quantize(), target=target)
    write_graph(model, tmp_path / "model.onnx", target.rules)
    graph = openvino.Core().read_model(tmp_path / "model.onnx")
    graph.reshape([1, 3, 32, 32])
    nodes = openvino.compile_model(graph, "CPU").get_runtime_model().get_ops()
    facts = [{key: value.astype(str) for key, value in x.get_rt_info().items()} for x in nodes]
    found = sum(x["layerType"] == "Convolution" and x["runtimePrecision"] == "u8" for x in facts)
    layers = model.network.simulation.layers
    assert found == sum(bool(each.rounding) and each.layer.is_conv for each in layers) > 10


def test_the_least_sensitive_layers_are_quantized_until_their_sum_reaches_the_limit(
    cnn_folder, images, monkeypatch
):
    found = {"blocks.1.0.conv_exp": 0.006, "blocks.2.0.conv_pwl": 0.002, "conv_head": 0.005}
    monkeypatch.setattr(GraphQuantizer, "sensitivities", lambda _: found)
    model = compressed(load_model(cnn_folder), images[:4], {"quantize": {"prefer": "size"}})
    assert float_layers_of(model) == ["blocks.1.0.conv_exp"]


class Sine(nn.Module):
    def forward(self, values):
        return values.sin()


def test_an_operator_without_a_gradient_is_quantized_around_and_refused_by_qat(
    images, unseen, caplog
):
    module = separable(Sine)
    model = compressed(wrapped(copy.deepcopy(module)), images, {"quantize": {"prefer": "size"}})
    assert "No gradient passes Sin" in caplog.text
    assert error(logits_of_file(model, unseen), module(unseen)) < 0.1
    with pytest.raises(InputError, match="no gradient passes its operator Sin"):
        compressed(wrapped(module), images[:8], quantize(), {"qat": {}})


def test_a_cnn_gets_integer_convolutions_and_keeps_its_answers(
    cnn_folder, colours, images, tmp_path
):
    model = load_model(cnn_folder)
    pixels = pixels_of(model, colours / "val")
    expected = model.network(pixels)
    found = exported(compressed(model, images, quantize()), tmp_path)(pixels)
    assert optimised_operators(tmp_path / "model.onnx")["QLinearConv"] >= 10
    assert error(found, expected) < 0.1


def float_layers_of(model):
    return model.card.steps[-1]["quantize"]["float_layers"]


def test_a_cnn_layers_sensitivity_is_the_divergence_of_the_file_with_only_it_rounded(
    cnn_folder, images, tmp_path
):
    model, target = load_model(cnn_folder), find_target("jetson-orin-nano")
    # Coarse weights, so that their error stands clear of float rounding.
    scheme = replace(target.scheme_for("int8"), weight_limit=15)
    pool = [
        replace(image, digest=f"{image.digest}-{n}") for image in images[:3] for n in range(200)
    ]
    recipe = Recipe("test", (), Calibration(images=600, range="minmax"))
    context = context_for(Problem(pool, target), model, recipe)
    pixels = torch.cat(list(context.images.batches(150, model.card.preprocessing, "", start=450)))
    quantizer = GraphQuantizer(model, model.network, context, scheme)
    quantizer.set_ranges(), quantizer.round_weights()
    found = quantizer.sensitivities()
    worst = max((name for name in found if "conv" in name), key=found.get)
    quantizer.install([name for name in found if name != worst])
    logits = CpuSession(model.network.quantized_graph, for_gpu=True)(pixels.numpy())
    measured = Classes().divergence(model.network(pixels), torch.from_numpy(logits)).mean()
    assert len(found) > 10
    assert found[worst] == pytest.approx(float(measured), rel=0.3)


@pytest.mark.slow
def test_a_cnn_keeps_its_sensitive_layers_in_float_and_the_engine_leaves_them_so(
    cnn_folder, colours, images, tmp_path
):
    small = {"prefer": "size"}

    def made(**settings):
        model = compressed(load_model(cnn_folder), images, {"quantize": small | settings})
        logits = exported(model, tmp_path)(pixels)
        kernels = optimised_operators(tmp_path / "model.onnx")["QLinearConv"]
        return float_layers_of(model), kernels, logits

    original = load_model(cnn_folder)
    pixels = pixels_of(original, colours / "val")
    none, all_kernels, _ = made()
    limits = {"blocks.1.0.conv_exp": 0.0, "blocks.2.0.conv_pwl": 0.0}
    chosen, kernels, logits = made(float_above=limits)
    assert none == [] and chosen == [*limits] and kernels == all_kernels - 2
    assert torch.equal(made(float_layers=chosen)[2], logits)
    _, kernels, logits = made(float_above=0.0)
    assert kernels == 0 and error(logits, original.network(pixels)) < 1e-4


def test_a_setting_that_a_cnn_cannot_take_is_refused(cnn_folder, images):
    for keys, cause in [
        ({"mode": "dynamic"}, "takes neither `mode: dynamic`"),
        ({"float_layers": ["conv_stm"]}, "Did you mean 'conv_stem'"),
        ({"float_above": {"layers.0.fc1": 0.1}}, "no layer 'layers.0.fc1'"),
    ]:
        with pytest.raises(InputError, match=cause):
            compressed(load_model(cnn_folder), images, quantize(**keys))


@pytest.mark.parametrize("layer", [0, 5, -2])
def test_a_graph_that_is_not_its_simulation_is_not_exported(cnn_folder, images, tmp_path, layer):
    model = compressed(load_model(cnn_folder), images, {"quantize": {}}, calibration={"images": 8})
    changed = model.network.simulation.layers[layer]
    changed.weight = changed.weight.flip(0)
    with pytest.raises(VitedgeError, match="rounds differently"):
        exported(model, tmp_path)
