"""The parsers, on real captures. Expected values are copied from those files."""

import re

import numpy as np
import pytest
from boards import SYSTEM_FILES, write_files
from hypothesis import given
from hypothesis import strategies as st

from vitedge.runtime.backends import tensorrt_build
from vitedge.runtime.device import system_info
from vitedge.runtime.device.sensors import (
    BusyPeriod,
    PowerMeter,
    parse_nvidia_smi,
    parse_tegrastats,
)

# The first line's total in mW, its rails, the hottest sensor, and the GPU's clock.
TEGRASTATS = {
    "agx_orin": (2340 + 390 + 4025, "VDD_GPU_SOC VDD_CPU_CV VIN_SYS_5V0", 44.562, 0),
    "agx_xavier_jp4": (311 + 932 + 621 + 1482, "GPU CPU SOC CV VDDRQ SYS5V", 40, 318),
    "nano_jp4": (4122, "POM_5V_IN", 47.5, 76),
    "orin_nano_jp6": (6528, "VDD_IN", 49.812, 1015),
    "thor_r38": (19780, "VIN", 38.875, 314),
    "tx2_jp4": (1840, "VDD_IN", 34.5, None),
    "tx2_no_rails": (0, "", 50.5, None),
    "xavier_nx_jp4": (4067, "VDD_IN", 43.5, 306),
    "xavier_nx_jp5": (5542, "VDD_IN", 40, None),
}
# The version, and the cause if it failed.
LOGS = {
    "10.16_pass_build_run": ("10.16.1", None),
    "10.16_pass_profile_no_summary": ("10.16.1", None),
    "10.3_fail_build_tail": ("10.3.0", "Cask convolution isConsistent check failed"),
    "11.3_pass_tail": ("11.3.0", None),
    "8.4_fail_parse_tail": ("8.4.3", "invalid weights type of Int8"),
    "8.5_fail_build_tail": ("8.5.10", "could not find any supported formats"),
    "8.5_fail_layernorm_excerpt": (None, "No importer registered for op: LayerNormalization"),
    "8.5_pass_profile": ("8.5.10", None),
    "8.6_pass_run": ("8.6.0", None),
}
RELEASES = {"r32": ("32.7.1", "4.6"), "r35": ("35.3.1", "5.1"), "r38": ("38.4.0", "7.1")}
LAYERS = {"8.x_int8": {"fp32": 4, "int8": 2}, "10.16": {"fp32": 8, "other": 1}}


def test_no_capture_is_left_out(captures):
    read = {f"tegrastats_{name}" for name in TEGRASTATS} | {f"trtexec_{name}" for name in LOGS}
    read |= {f"nv_tegra_release_{name}" for name in RELEASES}
    read |= {f"exportLayerInfo_{name}" for name in LAYERS}
    read |= {"exportTimes_8.x", "exportProfile_8.x", "nvpmodel_q_thor", "SOURCES"}
    assert {path.stem for path in captures.iterdir()} == read


@pytest.mark.parametrize("name", TEGRASTATS)
def test_tegrastats(name, captures):
    milliwatts, rails, celsius, mhz = TEGRASTATS[name]
    lines = (captures / f"tegrastats_{name}.txt").read_text().splitlines()
    first, *rest = map(parse_tegrastats, lines)
    assert sum(first.watts[rail] for rail in first.total_rails) == pytest.approx(milliwatts / 1000)
    assert (" ".join(first.total_rails), first.celsius, first.gpu_mhz) == (rails, celsius, mhz)
    assert not {"RAM", "SWAP", "IRAM", "NC"} & set(first.watts)
    assert all(reading.total_rails == first.total_rails for reading in rest)


def test_a_made_up_thor_line_with_three_figures_and_no_vin():
    line = "gpu@40.5C/41C VDD_GPU 10mW/1mW/9mW VDD_CPU_SOC_MSS 20mW/2mW/9mW VIN_SYS_5V0 5mW/3mW/9mW"
    reading = parse_tegrastats(line)
    assert [reading.watts[rail] for rail in reading.total_rails] == [0.01, 0.02, 0.005]
    assert reading.celsius == 40.5


@given(end=st.integers(0, 600))
def test_a_line_cut_anywhere_gives_the_right_total_or_none(captures, end):
    reading = parse_tegrastats((captures / "tegrastats_agx_orin.txt").read_text()[:end])
    assert sum(reading.watts[rail] for rail in reading.total_rails) in (0, pytest.approx(6.755))


@pytest.mark.parametrize("name", LOGS)
def test_trtexec_logs(name, captures):
    version, cause = LOGS[name]
    log = (captures / f"trtexec_{name}.log").read_text()
    assert (tensorrt_build.version_in(log), tensorrt_build.passed(log)) == (version, not cause)
    if cause:
        shown = "\n".join(tensorrt_build.useful_lines(log))
        assert cause in shown and "set up failed" not in shown


def test_trtexec_figures(captures):
    times = tensorrt_build.latencies_in((captures / "exportTimes_8.x.json").read_text())
    assert len(times) == 20 and times[:2] == [0.909312, 0.883712]
    log = (captures / "trtexec_8.6_pass_run.log").read_text()
    assert tensorrt_build.gpu_bytes_in(log) == 7 * 2**20


def test_the_profile_gives_the_slowest_layers_first(captures):
    text = (captures / "exportProfile_8.x.json").read_text()
    layers = tensorrt_build.slowest_layers(text)
    assert layers[0] == ("conv1.weight + QuantizeLinear_7 + Conv_9", 0.201728)
    assert len(layers) == len(re.findall('"name"', text))


@pytest.mark.parametrize("name", LAYERS)
def test_layer_precisions(name, captures):
    found = tensorrt_build.summarise_layers((captures / f"exportLayerInfo_{name}.json").read_text())
    assert found == {"layers": LAYERS[name], "fused_attention": 0}


def test_made_up_layers_of_later_versions_and_of_plain_builds():
    text = '{"Layers": ["a", {"Name": "_gemm_mha_v2", "Inputs": [{"Datatype": "Half"}]}]}'
    expected = {"layers": {"other": 1, "fp16": 1}, "fused_attention": 1}
    assert tensorrt_build.summarise_layers(text) == expected


def test_made_up_outputs_that_are_not_finite():
    text = '[{"name": "logits", "dimensions": "1x4", "values": [1.5e-3, -nan, inf, -inf]}]'
    expected = np.float32([[1.5e-3, np.nan, np.inf, -np.inf]])
    np.testing.assert_array_equal(tensorrt_build.outputs_in(text)["logits"], expected)


@pytest.mark.parametrize("name", RELEASES)
def test_a_board_is_described_from_its_files(name, captures, tmp_path, monkeypatch):
    release = (captures / f"nv_tegra_release_{name}.txt").read_text()
    write_files(tmp_path, SYSTEM_FILES | {"etc/nv_tegra_release": release})
    monkeypatch.setenv("VITEDGE_HOST_ROOT", str(tmp_path))
    found = system_info.describe_board()
    assert (found["l4t"], found["jetpack"]) == RELEASES[name]
    assert found["model"] == "NVIDIA Jetson Orin Nano Developer Kit"
    assert found["clocks_mhz"] == {"cpu": [1510.4, 1510.4], "gpu": [306, 624.75]}
    assert system_info.hottest_celsius() == 47.5


def test_the_power_mode_is_read_by_name(captures):
    answer = (captures / "nvpmodel_q_thor.txt").read_text()
    assert (
        system_info.parse_power_mode(answer)
        == system_info.parse_power_mode(f"Fan: on\n{answer}")
        == "MAXN"
    )


def test_energy_is_mean_power_by_time_over_images():
    with PowerMeter(
        ["printf", r"10.0, 50, 900\n[N/A], 1, 1\n20.0, 60, 1100\n"], parse_nvidia_smi
    ) as meter:
        meter._reader.join()
    arrived = meter._samples[0]
    power = meter.summarise(BusyPeriod(arrived - 50, arrived + 50, runs=2500), batch_size=4)
    assert (power["watts"], power["millijoules_per_image"]) == (15, pytest.approx(150))
    assert (power["peak_temperature_c"], power["gpu_mhz"], power["samples"]) == (60, 1000, 2)
    assert meter.summarise(BusyPeriod(0, arrived - 1, 10), 1) is None
