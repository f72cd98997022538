"""What each engine and system needs of us, as read from their sources. None of it needs a GPU."""

import errno
import sys
from types import SimpleNamespace

import onnxruntime
import openvino
import pytest
from boards import write_files
from tiny import compressed, timm_vit, wrapped

import vitedge
from vitedge import VitedgeError
from vitedge.deploy.artifact import open_artifact
from vitedge.deploy.conditions import Board
from vitedge.deploy.harness import Harness
from vitedge.deploy.onnx_file import write_onnx
from vitedge.deploy.ssh import SshHost
from vitedge.deploy.targets import find_target
from vitedge.models.importers import from_timm
from vitedge.runtime import machine
from vitedge.runtime.backends import load_backend, onnxruntime_backend, openvino_backend
from vitedge.runtime.backends.tensorrt_build import summarise_layers
from vitedge.runtime.engines import OPENVINO, find_engine


@pytest.fixture
def listed_providers(monkeypatch):
    """As with onnxruntime-gpu on a machine that lacks its libraries. Gives what was loaded."""
    loaded, providers = [], [f"{x}ExecutionProvider" for x in ("CPU", "CUDA", "Tensorrt")]
    gpu = SimpleNamespace(describe=lambda: {"device": "GPU", "capability": "8.9"})
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: providers)
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: loaded.append("cuda"))
    monkeypatch.setattr(onnxruntime_backend, "Cuda", lambda: gpu)
    monkeypatch.setattr(
        onnxruntime_backend, "importlib", SimpleNamespace(import_module=loaded.append)
    )
    return loaded


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_doctor_does_not_trust_a_provider_that_is_only_listed(listed_providers, no_gpu):
    statuses = {each.name: each for each in vitedge.doctor().targets}
    assert not statuses["onnxruntime-cuda"].works and not statuses["onnxruntime-tensorrt"].works
    assert "'tensorrt>=10,<11'" in statuses["onnxruntime-tensorrt"].detail


def test_libraries_are_loaded_first_and_a_typed_graph_gets_no_flags(listed_providers, made_for):
    backend = load_backend(find_engine("onnxruntime-tensorrt"))
    assert listed_providers == ["cuda", "tensorrt"]
    for target, is_flagged in (("tensorrt@10.3", False), ("tensorrt@8.6", True)):
        model = open_artifact(made_for(target, "int8")).deployable("model")
        options = backend._tensorrt_options(model)
        assert options["trt_fp16_enable"] is options["trt_int8_enable"] is is_flagged


@pytest.mark.slow
def test_doctor_finds_a_tensorrt_that_imports_and_cannot_build_or_answer(board, jetson, tmp_path):
    def detail():
        found = {each.name: each for each in vitedge.doctor(device="board").targets}
        assert not found["tensorrt"].works and not found["jetson-orin-nano"].works
        return found["tensorrt"].detail

    (tmp_path / "log").write_text("[TRT] [E] CUDA initialization failure with error: 35. Check it")
    board.set(TRT_FAILS=tmp_path / "log")
    assert "pip install tensorrt-cu12" in detail()
    board.set(TRT_FAILS="", TRT_WRONG=1)
    assert "gets a trial wrong" in detail()


def test_doctor_outlives_an_engine_that_aborts_as_it_is_imported(board):
    write_files(board.folder, {"site/onnxruntime.py": "import os; os.abort()"})
    board.set(PYTHONPATH=board.folder / "site")
    found = vitedge.doctor(device="board")
    assert "cores are offline" in found.targets[0].detail and found.packages["numpy"]


@pytest.mark.slow
def test_a_board_that_throttles_keeps_its_figures(board, jetson, made_for, monkeypatch, caplog):
    limit, call = "root/sys/devices/system/cpu/cpu0/cpufreq/scaling_{}_freq", Harness.call

    def overheating(self, job, **arguments):
        speed = {"time": "1200000", "sustain": "729600"}.get(job)
        write_files(board.folder, {limit.format(end): speed for end in ("min", "max") if speed})
        return call(self, job, **arguments)

    monkeypatch.setattr(Harness, "call", overheating)
    [timing] = vitedge.benchmark(made_for("onnxruntime"), device="board", runs=4, duration=0.2)
    assert "CPU clock went from 1510 to 1200 MHz" in timing.warnings[-1]
    assert timing.sustained.throttled and "to 730 MHz" in caplog.text


def test_another_power_mode_or_a_pinned_clock_is_still_another_setting():
    def board(mode, least, most):
        return Board(
            model="", l4t="", jetpack="", power_mode=mode, clocks_mhz={"cpu": (least, most)}
        )

    before = board("15W", 700, 1500)
    changed = [board("15W", 1500, 1500), board("7W", 700, 900), board("15W", 700, 900), before]
    assert [each.has_other_settings(before) for each in changed] == [True, True, False, False]


def test_a_closed_pipe_on_windows_is_left_for_ssh_to_explain(tmp_path):
    def write(_):
        raise OSError(errno.EINVAL, "Invalid argument")

    host = SshHost("board")
    host._process = SimpleNamespace(stdin=SimpleNamespace(write=write))
    host._send(b"request", [])
    host._process.stdin.write = len
    with pytest.raises(FileNotFoundError):
        host._send(b"request", [tmp_path / "absent"])


@pytest.mark.parametrize("is_ours", [True, False])
def test_attention_scores_that_overflow_fp16_are_found(is_ours, tmp_path):
    """Queries and keys of 200 pass every module's border."""
    module = timm_vit(depth=2, num_classes=3)
    module.blocks[0].attn.qkv.bias[:64] = 200
    model = from_timm.convert(module, "tiny") if is_ours else wrapped(module)
    with pytest.raises(VitedgeError, match=r"FP16: at (layers.0|.*blocks.0.attn) values"):
        write_onnx(model, tmp_path / "model.onnx", rules=find_target("tensorrt").rules)


def test_openvino_on_arm_warns_of_int8_and_takes_half_precision(made_for, monkeypatch, caplog):
    model = open_artifact(made_for("openvino", "int8")).deployable("model")
    engine, ask = load_backend(OPENVINO), openvino.Core.get_property
    with_half = {"OPTIMIZATION_CAPABILITIES": ["FP32", "FP16"]}
    monkeypatch.setattr(openvino.Core, "get_property", lambda *x: with_half.get(x[-1]) or ask(*x))
    assert engine.describe()["bf16_runs_as"] == "fp32"
    monkeypatch.setattr(openvino_backend, "is_arm", lambda: True)
    assert engine.describe()["bf16_runs_as"] == "fp16"
    engine.open(model, 1, 1)
    assert "runs quantized layers in float" in caplog.text


def test_openvino_refuses_a_file_for_arm_where_it_would_overflow(made_for, monkeypatch):
    monkeypatch.setattr(machine, "cpu_flags", lambda: ["avx2"])
    with pytest.raises(vitedge.InputError, match="would overflow on this CPU"):
        vitedge.Predictor(made_for("arm64", "int8"), engine="openvino")


@pytest.mark.skipif(sys.platform != "linux", reason="reads the layout of Linux")
def test_the_default_is_a_thread_for_each_physical_core(monkeypatch, tmp_path):
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    write_files(tmp_path, {siblings.format(cpu): f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)})
    monkeypatch.setenv("VITEDGE_HOST_ROOT", str(tmp_path))
    for allowed, cores in ((range(8), 4), ([0, 4, 5], 2), ([8, 9], 2)):
        monkeypatch.setattr("os.sched_getaffinity", lambda _, cpus=allowed: set(cpus))
        assert machine.physical_cores() == cores


def test_fused_attention_is_unknown_inside_an_opaque_layer():
    found = summarise_layers('{"Layers": ["{ForeignNode[embed/Add...head/MatMul]}"]}')
    assert found["fused_attention"] is None


@pytest.mark.parametrize(
    ("target", "prefer", "in_float"),
    [("tensorrt", None, True), ("tensorrt", "size", False), ("onnxruntime", None, False)],
)
def test_a_gpu_keeps_products_of_one_row_in_float(target, prefer, in_float, vit, images):
    step = {"quantize": {"float_above": 1e9, "prefer": prefer}}
    compressed(vit, images, step, calibration={"images": 4}, target=find_target(target))
    one_row = {"head", *(f"layers.3.{name}" for name in ("query", "proj", "fc1", "fc2"))}
    structure = vit.network.structure
    assert set(structure.layer_names) - set(structure.quantized) == (one_row if in_float else set())
