import contextlib
import functools
import gc
import logging
import math
import os
import platform
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import timm
import torch
from boards import STAND_INS, Device, Server
from hypothesis import settings
from tiny import (
    COLOURS,
    SCENE_CLASSES,
    VIT,
    compressed,
    pixels_of,
    save_timm,
    timm_vit,
    write_colours,
    write_plates,
    write_scenes,
)

import vitedge
from vitedge.cli import main
from vitedge.data.folders import labelled_images
from vitedge.deploy.targets import find_target
from vitedge.models.importers import from_timm
from vitedge.models.loading import load_model
from vitedge.models.vit import ViT
from vitedge.pipeline.build import build_bundle
from vitedge.pipeline.recipe import Recipe
from vitedge.recipe_search.latency import LatencySampler, Timer
from vitedge.recipe_search.pareto import MULTIPLIERS
from vitedge.runtime.backends import onnxruntime_backend
from vitedge.runtime.backends.cuda import Cuda
from vitedge.runtime.deployable import Deployable
from vitedge.runtime.device import jobs
from vitedge.support.messages import VitedgeError
from vitedge.training.problem import Problem

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The slowest go first, so that no worker is left running alone at the end."""
    items.sort(key=lambda item: not item.get_closest_marker("pretrained"))


def pytest_collection_finish():
    """Else each garbage collection walks all of torch and transformers, for 0.3 s."""
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VITEDGE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True, scope="session")
def no_timing_warnings():
    """The tests run side by side, so the machine is always busy. One test restores the limits."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("vitedge.measure.timing.BUSY_SHARE", math.inf)
        patch.setattr("vitedge.measure.timing.UNSTEADY", math.inf)
        yield


@pytest.fixture(autouse=True, scope="session")
def sharing_the_cores():
    """An engine's threads spin while they wait for a core that another test has. And the memory
    of a file, which takes a new process, is measured only once."""
    peaks, measure = {}, jobs.model_peak_bytes

    def peak_bytes(engine, model, *settings):
        key = engine, *(part.sha256 for part in Deployable.from_record(model).parts), *settings
        peaks[key] = peaks.get(key) or measure(engine, model, *settings)
        return peaks[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jobs, "model_peak_bytes", peak_bytes)
        for module in (jobs, onnxruntime_backend):
            patch.setattr(module, "physical_cores", lambda: 1)
        yield


@pytest.fixture(autouse=True)
def offline(request, monkeypatch, tmp_path):
    if not request.node.get_closest_marker("pretrained"):
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "no-models"))


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("VITEDGE_DATA") or Path(__file__).parents[2] / "shared" / "data")
    if not folder.is_dir():
        pytest.skip("the real data is absent; set VITEDGE_DATA")
    return folder


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    folder = tmp_path_factory.mktemp("colours")
    write_colours(folder / "train", 24, seed=0)
    write_colours(folder / "val", 10, seed=1)
    return folder


@pytest.fixture(scope="session")
def plates(tmp_path_factory):
    """In MVTec's layout."""
    folder = tmp_path_factory.mktemp("plates")
    write_plates(folder / "train/good", range(120))
    write_plates(folder / "test/good", range(200, 240))
    for kind, first, level in (("dark", 300, 15), ("bright", 400, 245)):
        masks = folder / "ground_truth" / kind
        write_plates(folder / "test" / kind, range(first, first + 20), masks, level=level)
    return folder


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    write_scenes(folder / "train", range(60))
    write_scenes(folder / "val", range(100, 124))
    (folder / "classes.txt").write_text("\n".join(SCENE_CLASSES))
    return folder


@pytest.fixture(scope="session")
def images(colours):
    return labelled_images(colours / "train")


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """For --calibration, which reads no labels."""
    folder = tmp_path_factory.mktemp("photos")
    write_colours(folder, 40, seed=2)
    return folder


@pytest.fixture(scope="module")
def steady_search(tmp_path_factory):
    """A tiny model's real times are mostly noise, and would give each run another plan.

    These are not made from the table's own kinds of work, so it fits them only roughly.
    """

    def steady_time(shape):
        in_int8 = len(shape.quantized) / len(shape.layer_names)
        cuts = sum(block.reduction is not None for block in shape.blocks)
        fixed = 0.01 + 0.005 * len(shape.blocks) + 0.004 * cuts
        return fixed + (5e-7 - 3e-7 * in_int8) * shape.macs(trimmed=True)

    def of_model(model):
        is_vit = isinstance(model.network, ViT)
        return steady_time(model.network.structure) if is_vit else 0.02 + 100 * model.gmacs()

    def of_file(file):
        return of_model(load_model(file.folder)) + sum(map(of_file, file.inner))

    with pytest.MonkeyPatch.context() as patch:
        # Other tests leave real timings in the usual cache.
        patch.setenv("VITEDGE_CACHE", str(tmp_path_factory.getbasetemp() / "steady-cache"))
        patch.setattr(Timer, "of_models", lambda _, models: [*map(of_model, models)])
        patch.setattr(Timer, "of_files", lambda _, files: [*map(of_file, files)])
        patch.setattr(LatencySampler, "_medians", lambda _, shapes: [*map(steady_time, shapes)])
        patch.setattr("vitedge.recipe_search.pareto.MULTIPLIERS", MULTIPLIERS[::5])
        yield


@pytest.fixture
def vit():
    return from_timm.convert(timm_vit(), "tiny")


@pytest.fixture
def unseen(vit, colours):
    return pixels_of(vit, colours / "val")


def trained(folder, module, arguments, colours):
    labels = list(COLOURS)
    pixels = pixels_of(load_model(save_timm(folder, module, labels, arguments)), colours / "train")
    names = [image.class_name for image in labelled_images(colours / "train")]
    truth = torch.tensor([labels.index(name) for name in names])
    optimiser = torch.optim.Adam(module.train().requires_grad_().parameters(), 3e-3)
    for _ in range(50):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(module(pixels), truth, label_smoothing=0.1).backward()
        optimiser.step()
    return save_timm(folder, module.eval(), labels, arguments)


@pytest.fixture(scope="session")
def vit_folder(tmp_path_factory, colours):
    """A ViT that tells the colours apart. Its classes are not in the folders' order."""
    return trained(tmp_path_factory.mktemp("vit"), timm_vit(num_classes=3), VIT, colours)


@pytest.fixture(scope="session")
def blind_folder(tmp_path_factory):
    """A backbone that sees only grey, so that no head alone can tell the colours apart."""
    module = timm_vit(num_classes=0)
    module.patch_embed.proj.weight[:] = module.patch_embed.proj.weight.mean(1, keepdim=True)
    return save_timm(tmp_path_factory.mktemp("blind"), module, [], VIT)


@pytest.fixture(scope="session")
def cnn_folder(tmp_path_factory, colours):
    torch.manual_seed(0)
    module = timm.create_model("test_efficientnet", num_classes=3)
    return trained(tmp_path_factory.mktemp("cnn"), module, {}, colours)


@pytest.fixture(scope="session")
def detector(vit_folder, plates, tmp_path_factory):
    vitedge.finetune(vit_folder, plates, out := tmp_path_factory.mktemp("detector") / "run")
    return out


@pytest.fixture(scope="session")
def segmenter(vit_folder, scenes, tmp_path_factory):
    out = tmp_path_factory.mktemp("segmenter") / "run"
    vitedge.finetune(vit_folder, scenes, out, epochs=3)
    return out


@pytest.fixture
def run(capsys):
    """Runs the command line in this process. `said` is stdout without its line breaks."""

    def command(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(code=ended.value.code, out=out, err=err, said=" ".join(out.split()))

    yield command
    log = logging.getLogger("vitedge")
    log.handlers, log.propagate = [], True
    log.setLevel(logging.NOTSET)


@pytest.fixture
def without_vnni():
    """Valgrind presents an AVX2 CPU with no VNNI, whatever the real one has."""
    if platform.machine() != "x86_64" or not shutil.which("valgrind"):
        pytest.skip("needs valgrind on x86-64")
    return ["valgrind", "--tool=none", "--quiet"]


@pytest.fixture(scope="session")
def captures(real_data):
    return real_data / "device-output"


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("sshd")).running() as started:
        yield started


@pytest.fixture
def device(tmp_path_factory):
    return Device(tmp_path_factory.mktemp("device"))


@pytest.fixture
def board(server, device, monkeypatch):
    """`device`, as `--device board` reaches it."""
    server.serve(device)
    monkeypatch.setenv("VITEDGE_CACHE", str(device.folder / "scores"))
    monkeypatch.setenv("PATH", str(server.folder / "bin"), prepend=os.pathsep)
    monkeypatch.setattr("vitedge.measure.timing.POWER_SECONDS", 0.5)
    return device


@pytest.fixture(scope="session")
def driver(tmp_path_factory):
    library = tmp_path_factory.mktemp("driver") / "libcuda.so.1"
    compiler = shutil.which("cc") or pytest.skip("needs a C compiler")
    subprocess.run(
        [compiler, "-shared", "-fPIC", "-o", library, STAND_INS / "driver.c"], check=True
    )
    return library


@pytest.fixture
def jetson(device, captures, driver):
    device.become_jetson(captures, driver)
    return device


@pytest.fixture
def no_gpu():
    with contextlib.suppress(VitedgeError):
        Cuda()
        pytest.skip("needs a machine with no NVIDIA GPU")


@pytest.fixture(scope="session")
def made_for(vit_folder, images, tmp_path_factory):
    """Gives the tiny ViT's bundle for a target, with merged tokens. It must not be changed."""

    @functools.cache
    def bundle(target, precision=None):
        steps = [{"reduce_tokens": {"keep": 0.4}}, {"prune_heads": {"ratio": 0.25}}]
        is_quantized = precision in ("int8", "fp8")
        if is_quantized:
            steps.append({"quantize": {"weights": precision, "activations": precision}})
        where = find_target(target, None if is_quantized else precision)
        model = compressed(load_model(vit_folder), images, *steps, target=where)
        folder = tmp_path_factory.mktemp("made") / "bundle"
        return build_bundle(Problem(images, where), model, Recipe("tiny"), folder).folder

    return bundle
