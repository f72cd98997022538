"""Long commands that are killed, interrupted or short of disk, and then run again.

Each fault strikes a forked copy of a process that has already imported vitedge.
"""

import io
import json
import multiprocessing
import os
import random
import resource
import signal
import sys
from pathlib import Path

import pytest

import vitedge
from vitedge.cli import main
from vitedge.deploy.artifact import open_artifact
from vitedge.models.loading import load_model

# Writing a file opens it and renames it, so these events fall on both sides of every output.
MOMENTS = ("open", "os.rename", "os.mkdir", "os.remove", "os.rmdir")
RECIPE = "passes: [prune_mlp: {ratio: 0.3}, distill: {epochs: 1, images: 16}, quantize]"
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    [f"vitedge.commands.{name}" for name in ("search", "compress", "finetune", "export")]
    + ["vitedge.models.importers.from_timm", "accelerate", "pytest"]
)


def struck(arguments, folder, sent, moment, most_bytes):
    """In the child. `sent` is the signal that it gets at that moment."""
    os.environ |= {"VITEDGE_CACHE": str(folder / "cache"), "HF_HUB_OFFLINE": "1"}
    moments, me = [0], os.getpid()

    def count(event, given):
        if event in MOMENTS and str(given[0]).startswith(str(folder)):
            moments[0] += 1
            if moments[0] == moment:
                os.kill(me, sent)

    sys.stdout = sys.stderr = said = io.StringIO()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes or limits[0], limits[1]))
    sys.addaudithook(count)
    try:
        main([*map(str, arguments), "--out", str(folder / "out")])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        record = {"said": said.getvalue(), "moments": moments[0], "raised": repr(sys.exc_info()[1])}
        folder.with_suffix(".json").write_text(json.dumps(record))


def attempt(arguments, folder, sent=None, moment=None, most_bytes=None):
    record = folder.with_suffix(".json")
    record.unlink(missing_ok=True)
    child = FORKS.Process(target=struck, args=(arguments, folder, sent, moment, most_bytes))
    child.start()
    child.join()
    return {"code": child.exitcode} | (json.loads(record.read_text()) if record.exists() else {})


def finished_bundles(out):
    """Whatever has a final name must open whole."""
    found = {}
    for bundle in [*out.glob("bundle"), *out.glob("variants/[!.]*")]:
        load_model(bundle)
        found[bundle] = open_artifact(bundle).sha256
    if (out / "results.json").exists():
        assert vitedge.load_results(out) and (out / "report.html").exists()
    return found


@pytest.fixture(params=["export", "finetune", "compress", "search"])
def command(request, vit_folder, colours, tmp_path):
    (tmp_path / "taught.yaml").write_text(RECIPE)
    data = ["--data", colours, "--threads", 1]
    measured = [*data, "--baseline", "none", "--no-analysis"]
    return [
        request.param,
        vit_folder,
        *{
            "export": ["--precision", "int8", "--calibration", colours / "train"],
            "finetune": [*data, "--mode", "full", "--epochs", 2],
            "compress": [*measured, "--recipe", tmp_path / "taught.yaml", "--recipe", "int8"],
            "search": [*measured, "--max-drop", 20, "--time-budget", 5],
        }[request.param],
    ]


@pytest.mark.slow
def test_no_fault_loses_finished_work_and_a_rerun_ends_the_same(command, tmp_path):
    calm, folder = attempt(command, tmp_path / "calm"), tmp_path / "struck"
    assert calm["code"] == 0, calm
    out, draws, kept = folder / "out", random.Random(os.environ.get("FAULT_SEED", 0)), set()
    faults = [{"most_bytes": draws.randint(1_000, 200_000)}]
    for sent in (signal.SIGKILL, signal.SIGINT, signal.SIGKILL):
        faults.append({"sent": sent, "moment": draws.randint(1, calm["moments"] // 2)})
    for fault in faults:
        done = attempt(command, folder, **fault)
        if "most_bytes" in fault:
            assert done["raised"] == "SystemExit(1)" and "too large" in done["said"], done
        elif done["code"] != 0:  # or else so little was left that it ended first
            assert done["code"] == {signal.SIGKILL: -9, signal.SIGINT: 130}[fault["sent"]], done
        assert "Traceback" not in done.get("said", "")
        found = set(finished_bundles(out).values())
        assert kept <= found
        kept = found
    assert attempt(command, folder)["code"] == 0
    assert not [*out.rglob(".partial-*")] and not (out / "previous").exists()
    assert kept <= set(finished_bundles(out).values())
    if command[0] != "search":  # which follows its own timings
        ours, theirs = (finished_bundles(each / "out") for each in (folder, tmp_path / "calm"))
        assert sorted(ours.values()) == sorted(theirs.values())


def test_a_checkpoint_inside_a_bundle_is_held_to_its_hashes(vit_folder, tmp_path):
    vitedge.export_model(vit_folder, tmp_path)
    weights = Path(tmp_path, "bundle/checkpoint/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-4] + b"1234")
    with pytest.raises(vitedge.InputError, match="does not match the hash"):
        load_model(weights.parent)
