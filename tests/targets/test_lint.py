import numpy as np
import onnx
import pytest
from onnx import TensorProto

from vitedge.deploy.graph import Graph
from vitedge.deploy.graph_checks import lint
from vitedge.deploy.targets import TARGETS, find_target
from vitedge.support.messages import InputError

ZERO, ONES = np.int8(0)[...], np.ones((12, 12), np.int8)
ROWS = np.zeros((1, 12), np.int64)


def rounded(graph, values, *grid, **settings):
    codes = graph.op("QuantizeLinear", values, *grid, **settings)
    return graph.op("DequantizeLinear", codes, *grid, **settings)


def weighted(graph, values, **settings):
    weight = graph.op("DequantizeLinear", ONES, np.ones(12, np.float32), ONES[0] * 0, **settings)
    return graph.op("MatMul", values, weight)


def squares_in_half(graph, values):
    half = graph.op("Cast", values, to=TensorProto.FLOAT16)
    graph.op("Cast", graph.op("ReduceSum", graph.op("Mul", half, half), [0]), to=TensorProto.FLOAT)


FAULTS = {
    "QuantizeLinear.*zero point that is not 0": lambda g, x: rounded(g, x, 1.0, ZERO + ONES[0, :1]),
    "QuantizeLinear.*uint8": lambda g, x: rounded(g, x, 1.0, ZERO.astype(np.uint8)),
    "QuantizeLinear.*constant zero point": lambda g, x: rounded(g, x, 1.0),
    "QuantizeLinear.*positive": lambda g, x: rounded(g, x, 0.0, ZERO),
    "DequantizeLinear.*by channel": lambda g, x: rounded(g, x, np.ones(12, "f"), ONES[0] * 0),
    "DequantizeLinear.*axis 1": lambda g, x: weighted(g, x, axis=0),
    "DequantizeLinear.*name axis": lambda g, x: weighted(g, x),
    "DequantizeLinear.*integer bias": lambda g, x: g.op("DequantizeLinear", ROWS.astype("i"), 1.0),
    "DynamicQuantizeLinear.*not an operator": lambda g, x: g.op("DynamicQuantizeLinear", x),
    "BiasGelu.*plugin": lambda g, x: g.op("BiasGelu", x, x, domain="com.microsoft"),
    "ScatterElements.*reduction": lambda g, x: g.op("ScatterElements", x, ROWS, x, reduction="add"),
    "TopK.*3840": lambda g, x: g.op_with_outputs(2, "TopK", x, [4000]),
    "Add.*type": lambda g, x: g.op("Add", x, np.ones(12, np.float16)),
    "Mul.*squares in half": squares_in_half,
}


def faults(write, version="10.3"):
    graph = Graph()
    graph.scope = "culprit"
    write(graph, graph.op("Flatten", "pixels"))
    return lint(graph.finish((2, 2), 12), version, ["int8"])


@pytest.mark.parametrize("pattern", FAULTS)
def test_each_fault_names_its_node(pattern):
    with pytest.raises(ValueError, match=f"culprit/{pattern}"):
        raise ValueError(*faults(FAULTS[pattern]))


@pytest.mark.parametrize(
    ("write", "too_old", "new_enough"),
    [
        (lambda g, x: g.op("LayerNormalization", x, np.ones(12, "f")), "8.5.2", "8.6"),
        (lambda g, x: weighted(g, x, axis=1), "8.6", "10.0"),
        (lambda g, x: g.op("Relu", x), "8.2", "8.5"),  # by its opset
    ],
)
def test_what_a_later_version_adds_passes_only_there(write, too_old, new_enough):
    assert len(faults(write, too_old)) == 1
    assert faults(write, new_enough) == faults(write, "11.4") == []


def test_a_graph_for_one_target_is_refused_by_another(made_for):
    fp8 = made_for("jetson-thor", "fp8") / "model.onnx"
    with pytest.raises(InputError, match=r"node 'embed/QuantizeLinear_1'.*FP8"):
        find_target("jetson-orin-nano").check_graph(fp8)
    with pytest.raises(InputError, match=r"opset 19.*--target jetson-xavier-nx@8.5"):
        find_target("jetson-xavier-nx").check_graph(fp8)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in TARGETS if name.startswith("jetson")])
def test_every_board_gets_an_opset_that_its_tensorrt_reads(name, made_for):
    highest = {"8.2": 13, "8.5": 17, "10.3": 20, "10.13": 20}[TARGETS[name].tensorrt]
    model = onnx.load(made_for(name, "fp16") / "model.onnx")
    assert model.opset_import[0].version <= highest and model.ir_version <= 9
