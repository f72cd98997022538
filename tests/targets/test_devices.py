"""`--device`, through a real ssh and sshd. The GPU and its tools are stand-ins."""

import hashlib
import json
import logging
import os
import re
import shutil
import signal
from pathlib import Path

import pytest
import torch
from boards import write_files
from tiny import separable

import vitedge

ORIN = "jetson-orin-nano"


@pytest.fixture
def compress(run, vit_folder, colours, tmp_path):
    def command(*options, target=ORIN, baseline="none"):
        given = ["--data", colours, "--recipe", "jetson", "--baseline", baseline]
        return run("compress", vit_folder, *given, "--target", target, *options, "--out", tmp_path)

    return command


@pytest.mark.slow
def test_the_main_job_builds_scores_and_measures_on_the_board(
    compress, board, jetson, cnn_folder, tmp_path, server
):
    board.set(TRT_VERSION="8.5.2")
    done = compress("--device", "board", baseline=cnn_folder)
    assert done.code == 0, done.err
    results = vitedge.load_results(tmp_path)
    assert [variant.precision for variant in results.variants] == ["fp16", "int8", "fp16", "int8"]
    where = results.conditions
    assert (where.engine, where.device, where.host) == ("TensorRT 8.5.2", "Orin", "board")
    assert (where.board.jetpack, where.board.power_mode, where.temperature_c) == (
        "5.1",
        "15W",
        47.5,
    )
    assert where.board.clocks_mhz["gpu"] == (306, 624.75)
    for variant in results.variants:
        assert variant.top1 >= 90 and variant.latency_ms.p50 > 0 and variant.peak_memory_mb > 10
        assert variant.power.rails == ["VDD_IN"] and 6.4 < variant.power.watts < 16
        assert variant.gpu_memory_mb > 3 and variant.built_engine.slowest_layers_ms
        assert Path(variant.built_engine.path).is_relative_to(board.cache)
    for text in (done.out, (tmp_path / "report.html").read_text()):
        assert all(word in text for word in ("mJ/image", "VDD_IN", "power mode 15W", "JetPack 5.1"))
    # The layers that are replayed are INT8 and FP32.
    assert "shows no FP16 layer" in done.err and "shows no INT8" not in done.err
    assert len((server.folder / "commands").read_text().splitlines()) == 1
    assert not any(
        Path(f"/proc/{each['tegrastats']}").exists() for each in board.events("tegrastats")
    )
    # The preset has 10.3, but the graph follows the board.
    manifest = json.loads((tmp_path / "bundle" / "manifest.json").read_text())
    assert manifest["deployment"]["tensorrt"] == "8.5"
    original, int8, *_ = board.events("built")
    assert original["flags"] == ["FP16", "OBEY_PRECISION_CONSTRAINTS"]
    assert int8["flags"] == ["FP16", "INT8", "OBEY_PRECISION_CONSTRAINTS"]
    assert int8["network"] == 1 and int8["pinned"] == ["float32", "float32"]
    assert int8["builds_in_timing_cache"] == 2


@pytest.mark.slow
def test_without_the_board_there_is_accuracy_and_no_latency(compress, tmp_path, no_gpu, cnn_folder):
    done = compress("--max-drop", 10, baseline=cnn_folder)
    results = vitedge.load_results(tmp_path)
    assert done.code == 0 and "speed is unknown" in done.said and "nothing is timed" in done.err
    assert (results.target, results.conditions.target) == (ORIN, "onnxruntime")
    assert (results.recommended, results.budget.met, results.timed_runs) == ("jetson", True, None)
    for variant in results.variants:
        assert variant.top1 >= 90
        assert variant.latency_ms is variant.speedup is variant.power is None
    assert "speed was not measured" in (tmp_path / "bundle" / "MODEL_CARD.md").read_text()


@pytest.mark.slow
def test_a_detector_is_scored_and_draws_its_maps_on_the_board(
    detector, plates, board, jetson, tmp_path
):
    options = {"recipe": "int8", "baselines": ["none"], "analysis": False}
    results = vitedge.compress(detector, plates, tmp_path, target=ORIN, device="board", **options)
    assert all(each.accuracy > 90 and each.latency_ms for each in results.variants)
    [found] = vitedge.predict(tmp_path, plates / "test/dark/300.png", device="board")
    assert found.map.shape == (48, 64) and found.regions and results.variants[0].caught


@pytest.mark.slow
def test_a_segmenter_is_scored_and_gives_its_maps_on_the_board(
    segmenter, scenes, board, jetson, tmp_path
):
    options = {"recipe": "int8", "baselines": ["none"], "analysis": False}
    results = vitedge.compress(segmenter, scenes, tmp_path, target=ORIN, device="board", **options)
    expected = vitedge.load_results(segmenter).variants[0].accuracy
    assert all(abs(each.accuracy - expected) < 3 and each.latency_ms for each in results.variants)
    frame = scenes / "val/images/100.png"
    [found], [own] = (vitedge.predict(tmp_path, frame, device=x) for x in ("board", None))
    assert (found.map == own.map).mean() > 0.99


@pytest.mark.slow
def test_two_power_modes_are_kept_apart_and_no_model_is_copied_twice(
    compress, board, jetson, tmp_path
):
    board.set(TRT_VERSION="8.5.2")
    assert "Copying" in compress("--device", "board").err
    board.set(POWER_MODE="MAXN_SUPER")
    again = compress("--device", "board")
    assert re.findall(r"Copying (\d+)", again.err) == ["30"] and len(board.events("built")) == 2
    runs = (vitedge.load_results(folder) for folder in (tmp_path / "previous" / "1", tmp_path))
    assert [each.conditions.board.power_mode for each in runs] == ["15W", "MAXN_SUPER"]


@pytest.mark.slow
def test_a_dropped_link_loses_no_finished_stage(compress, board, server, tmp_path):
    def drop(record):
        if record.getMessage().startswith("Scoring jetson"):
            os.kill(int((server.folder / "session").read_text()), signal.SIGKILL)
        return True

    logging.getLogger("vitedge").addFilter(drop)
    try:
        with pytest.MonkeyPatch.context() as patch:
            # Else the host would notice the loss between two stages, and simply reconnect.
            patch.setattr("subprocess.Popen.poll", lambda _: None)
            cut = compress("--device", "board", "--no-analysis", target="onnxruntime")
    finally:
        logging.getLogger("vitedge").removeFilter(drop)
    assert cut.code == 1 and "link to board dropped" in cut.err
    assert not (tmp_path / "results.json").exists()
    resumed = compress("--device", "board", "--no-analysis", target="onnxruntime")
    assert resumed.code == 0 and "Scores of original are cached" in resumed.err
    assert "Pass 1" not in resumed.err and resumed.err.count("Copying") == 1  # only the images


@pytest.mark.slow
@pytest.mark.parametrize(
    ("version", "building", "running"),
    [
        ("8.5.2", {"buildOnly", "fp16", "int8", "layerPrecisions"}, {"useCudaGraph"}),
        ("8.6.2", {"skipInference", "fp16", "int8"}, {"useCudaGraph"}),
        ("10.3.0", {"skipInference", "stronglyTyped"}, {"useCudaGraph"}),
        ("11.4.1", {"skipInference"}, {"includeDataTransfers", "noSpinWait"}),
    ],
)
def test_trtexec_alone_builds_checks_and_times(version, building, running, board, jetson, made_for):
    board.set(TRT_VERSION=version, TRT_ONLY_TRTEXEC=1, TEGRASTATS="tegrastats_thor_r38.txt")
    bundle = made_for(f"tensorrt@{version}" if version[0] == "8" else ORIN, "int8")
    [timing] = vitedge.benchmark(bundle, device="board", runs=20)
    [built], timed = board.events("built"), board.events("timed")[0]
    assert building <= set(built["flags"]) and running <= set(timed["flags"])
    assert ("fp16" in built["flags"]) == version.startswith("8")
    assert built["flags"]["memPoolSize"] == "workspace:2048"
    assert timing.conditions.engine == f"TensorRT {version} (trtexec)"
    assert timing.latency_ms.p50 == pytest.approx(0.882, abs=0.002)  # as captured
    # The stand-in reports 1,000 runs a second.
    assert timing.power.watts == timing.power.millijoules_per_image == pytest.approx(19.78)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_trtexec_gets_no_shapes_for_a_file_with_a_fixed_batch(board, jetson, tmp_path):
    board.set(TRT_ONLY_TRTEXEC=1)
    blank, file = (torch.zeros(1, 3, 32, 32),), tmp_path / "theirs.onnx"
    torch.onnx.export(separable(torch.nn.ReLU).eval(), blank, file, opset_version=17, dynamo=False)
    [timing] = vitedge.benchmark(file, target=ORIN, device="board", runs=4)
    [built] = board.events("built")
    assert timing.built_engine and not any("Shapes" in flag for flag in built["flags"])


@pytest.mark.slow
def test_a_plain_linux_box_answers_as_this_machine_does_and_names_stay_text(
    board, server, made_for, colours, tmp_path
):
    awkward = tmp_path / 'it\'s $(touch made) `touch made`; "é"\n-x'
    bundle = shutil.copytree(made_for("onnxruntime", "fp32"), awkward / "bundle")
    photos = shutil.copytree(colours / "val", awkward / "val")
    here, there = (list(vitedge.predict(bundle, photos, device=each)) for each in (None, "board"))
    assert [(each.path, each.label) for each in here] == [(each.path, each.label) for each in there]
    assert [each.score for each in there] == pytest.approx([each.score for each in here], abs=1e-4)
    assert "touch" not in (server.folder / "commands").read_text()
    [timing] = vitedge.benchmark(bundle, device="board", runs=4, duration=0.3, rate=20)
    assert (timing.conditions.board, timing.power, timing.sustained.frames) == (None, None, 6)


@pytest.mark.slow
def test_a_board_without_rails_has_no_power_figure(board, jetson, made_for, run):
    board.set(TEGRASTATS="tegrastats_tx2_no_rails.txt")
    done = run("benchmark", made_for(ORIN, "fp16"), "--device", "board", "--json")
    assert json.loads(done.out)[0]["power"] is None and "no known rail" in done.err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "options", "code", "said"),
    [
        ({"TRT_FAILS": "trtexec_10.3_fail_build_tail.log"}, [], 1, "isConsistent check failed"),
        (
            {"TRT_FAILS": "trtexec_8.4_fail_parse_tail.log", "TRT_ONLY_TRTEXEC": 1},
            [],
            1,
            "| onnx::QuantizeLinear_429: invalid weights type of Int8",
        ),
        ({"TRT_WRONG": 1}, [], 1, "self-test of"),
        ({"TRT_VERSION": "8.5.2"}, [], 2, "--target tensorrt@8.5"),
        ({"TRT_VERSION": "8.2.1"}, [], 1, "too old"),
        ({"LD_LIBRARY_PATH": ""}, [], 1, "On board: No NVIDIA GPU"),
        ({"PYTHONPATH": "", "PATH": "{bin}:/usr/bin:/bin"}, [], 1, "TensorRT is not installed"),
        ({"GPU_SM": 72}, ["--target", ORIN], 2, "--target jetson-xavier-nx or"),
        ({}, ["--target", "tensorrt@8.6"], 2, "has 10.3.0"),
        ({}, ["--target", "jetson-nano"], 2, "not measured on it"),
        ({}, ["--target", "cuda"], 2, "this machine only"),
        ({}, ["--target", "onnxruntime-cuda"], 1, "no CUDAExecutionProvider"),
        ({}, ["--device-python", "no such; python"], 1, "has no no such; python"),
        ({"VITEDGE_CACHE": "/dev/null/cache"}, [], 1, "runtime cannot be stored"),
    ],
)
def test_trouble_gives_its_cause_and_no_timing(
    settings, options, code, said, run, board, jetson, made_for, no_gpu
):
    board.set(
        **{name: str(text).format(bin=board.folder / "bin") for name, text in settings.items()}
    )
    done = run("benchmark", made_for(ORIN, "int8"), "--device", "board", *options)
    assert (done.code, done.out) == (code, "") and said in done.err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("patch", "said"),
    [
        (
            "shutil.disk_usage = lambda _: types.SimpleNamespace(free=10**6)",
            "MB are needed, 1 free",
        ),
        # The space goes after it was checked, and the kernel itself says so.
        (
            "real = open; builtins.open = lambda path, mode='r', **named: "
            "real('/dev/full' if mode == 'wb' else path, mode, **named)",
            "could not be written",
        ),
        ("sys.modules['PIL'] = None", "lacks pillow"),
    ],
)
def test_a_full_disk_or_a_missing_package(patch, said, run, board, made_for):
    write_files(
        board.folder, {"site/sitecustomize.py": f"import builtins, shutil, sys, types\n{patch}"}
    )
    board.set(PYTHONPATH=board.folder / "site")
    done = run("benchmark", made_for("onnxruntime", "fp32"), "--device", "board")
    assert (done.code, done.out) == (1, "") and said in done.err
    assert not list(board.cache.glob("files/vitedge/[!.]*"))


@pytest.mark.parametrize(
    ("destination", "code", "said"),
    [
        ("off", 1, "Connection refused"),
        ("stranger", 1, "host key is unknown"),
        ("nobody@board", 1, "refused the login"),
        ("-oProxyCommand=true", 2, "no ssh destination"),
        ("board; true", 2, "no ssh destination"),
        ("board:22", 2, "ssh://USER@HOST:PORT"),
        ("", 2, "no ssh destination"),
    ],
)
def test_a_host_that_cannot_be_used_stops_the_run_first(
    destination, code, said, compress, board, tmp_path
):
    done = compress(f"--device={destination}")
    assert done.code == code and said in done.err and not list(tmp_path.iterdir())


@pytest.mark.slow
def test_doctor_says_what_works_on_the_board(run, board, jetson):
    found = json.loads(run("doctor", "--device", "board", "--json").out)
    working = {each["name"] for each in found["targets"] if each["works"]}
    assert working == {"onnxruntime", "tensorrt", ORIN, "jetson-orin-nx", "jetson-agx-orin"}
    assert (found["packages"]["tensorrt"], found["board"]["l4t"]) == ("10.3.0", "35.3.1")
    assert "GPU 306 to 625 MHz" in run("doctor", "--device", "board").out


def test_no_image_stays_on_the_device(run, board, made_for, colours):
    own = {file.read_bytes() for file in colours.rglob("*.png")}
    # What a killed agent and an earlier release left.
    for folder in (board.cache / "files/vitedge/images-of-4194305", board.cache / "files"):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / hashlib.sha256(min(own)).hexdigest()[:16]).write_bytes(min(own))
    done = run("evaluate", made_for("onnxruntime"), "--data", colours, "--device", "board")
    assert done.code == 0 and "Copying 30 files" in done.err
    left = {file.read_bytes() for file in board.folder.rglob("*") if file.is_file()}
    assert (made_for("onnxruntime") / "model.onnx").read_bytes() in left and not left & own
