import copy
import csv
import os
import signal
import subprocess
import sys

import accelerate
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from timm.optim import param_groups_layer_decay
from tiny import pixels_of, timm_vit
from torch.nn import functional
from transformers import get_cosine_schedule_with_warmup

import vitedge
from vitedge.models.importers import from_module
from vitedge.models.loading import load_model
from vitedge.support.messages import VitedgeError
from vitedge.training.distributed import has_usable_gpu
from vitedge.training.heads import examples_of
from vitedge.training.lesson import Teaching
from vitedge.training.loop import train
from vitedge.training.problem import Workspace
from vitedge.training.settings import (
    ORDINARY_WEIGHT,
    Effort,
    View,
    parameter_groups,
    schedule_factor,
)


class Scripted(Teaching):
    """Its held-out losses are given. By default each epoch is the best so far."""

    def __init__(self, model, images, losses=range(0, -99, -1), **settings):
        effort = Effort(**{"precision": "fp32"} | settings)
        examples = examples_of(model.card, images, model.teacher_answers, effort.class_weights)
        super().__init__(model, effort, examples)
        self.losses, self.seen = iter(losses), []

    def validation_metrics(self, rows, images):
        self.seen.append(copy.deepcopy(self.network.state_dict()))
        return next(self.losses), 0


@pytest.fixture
def model(vit_folder):
    return load_model(vit_folder)


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path / "curves", tmp_path / "scratch")


def trained(model, images, **settings):
    model = copy.deepcopy(model)
    train(Scripted(model, images, **settings), images, images[:3], "test", None)
    return model.network.state_dict()


def curves(path):
    with open(path) as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_it_takes_the_steps_of_a_plain_pytorch_loop(model, images, colours, optimizer):
    settings = {"epochs": 3, "batch_size": 72, "accumulation": 5, "augment": [], "warmup": 0}
    settings |= {"optimizer": optimizer, "learning_rate": 0.003, "weight_decay": 0.5, "clip": 0.01}
    settings |= {"layer_decay": 1, "class_weights": {"red": 4}, "label_smoothing": 0.3}
    found = trained(model, images, **settings)

    network, truth = model.network.requires_grad_(), torch.tensor(model.card.truth(images))
    pixels, named = pixels_of(model, colours / "train"), dict(network.named_parameters())
    decayed = [name for name in named if name.endswith("weight") and "norm" not in name]
    groups = [
        {"params": [named[name] for name in decayed], "weight_decay": 0.5},
        {"params": [named[name] for name in named if name not in decayed], "weight_decay": 0},
    ]
    plain = torch.optim.SGD(groups, 0.003, 0.9)
    plain = plain if optimizer == "sgd" else torch.optim.AdamW(groups, 0.003, (0.9, 0.99))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(plain, 3)
    before = network(pixels).detach()
    for _ in range(3):
        plain.zero_grad()
        losses = functional.cross_entropy(
            network(pixels), truth, reduction="none", label_smoothing=0.3
        )
        (losses * torch.where(truth == 0, 2, 0.5)).mean().backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 0.01)
        plain.step(), schedule.step()
    expected = network(pixels).detach()
    network.load_state_dict(found)
    assert (network(pixels) - expected).norm() < 0.01 * (before - expected).norm()


@given(steps=st.integers(1, 200), warmup=st.floats(0, 1))
def test_the_schedule_is_that_of_transformers_without_its_idle_first_step(steps, warmup):
    rising = round(warmup * steps)
    optimiser = torch.optim.SGD([torch.zeros(1)], 1)
    [theirs] = get_cosine_schedule_with_warmup(optimiser, rising, steps).lr_lambdas
    expected = [theirs(step + (step < rising)) for step in range(steps)]
    assert [schedule_factor(step, steps, warmup) for step in range(steps)] == pytest.approx(
        expected
    )


def test_rates_decay_by_layer_as_timms_do(vit):
    ours = parameter_groups(vit.network.requires_grad_(), Effort(layer_decay=0.5), 1)
    theirs = param_groups_layer_decay(timm_vit().requires_grad_(), layer_decay=0.5)

    def sizes(groups, rate):
        found = {}
        for group in groups:
            found[group[rate]] = found.get(group[rate], 0) + sum(map(torch.numel, group["params"]))
        return found

    assert sizes(ours, "lr") == sizes(theirs, "lr_scale")


def test_it_stops_early_keeps_the_best_epoch_and_logs_curves(model, images, workspace):
    objective = Scripted(model, images, [5, 4, 3, 3.5, 3.1, 0], patience=2, batch_size=36)
    assert train(objective, images, images[:3], "test", workspace) == 2
    torch.testing.assert_close(model.network.state_dict(), objective.seen[2], rtol=0, atol=0)
    rows = curves(workspace.curves / "test.csv")
    assert [row["held_out_loss"] for row in rows[::2]] == ["5", "4", "3", "3.5", "3.1"]
    assert [row["epoch"] for row in rows] == list("011223344")
    assert all(float(row["loss"]) > 0 < float(row["learning_rate"]) for row in rows[1:])


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_follows_float32(model, images, precision):
    settings = {"epochs": 1, "optimizer": "sgd", "label_smoothing": 0.6, "learning_rate": 0.01}
    start = model.network.head.weight
    full, mixed = (
        trained(model, images, precision=each, **settings)["head.weight"] - start
        for each in ("fp32", precision)
    )
    assert mixed.dtype == torch.float32 and 0 < (mixed - full).norm() < 0.1 * full.norm()


def test_a_loss_that_turns_nan_is_named_and_the_last_good_model_kept(model, images, workspace):
    class Failing(Scripted):
        def forward(self, views, *inputs):
            return super().forward(views, *inputs) * (np.nan if views[0].number == 2 else 1)

    objective = Failing(model, images, batch_size=36)
    with pytest.raises(VitedgeError, match="turned NaN or infinite at step 3") as caught:
        train(objective, images, images[:3], "test", workspace)
    kept = load_model(str(caught.value).split("checkpoint is ")[1].split(", which")[0])
    torch.testing.assert_close(kept.network.state_dict(), objective.seen[1], rtol=0, atol=0)


@pytest.mark.slow
@given(number=st.integers(1, 50), kind=st.sampled_from(["flip", "flip_vertical", "turn", "light"]))
def test_a_view_repeats_and_only_cropping_loses_an_edge(vit_folder, images, number, kind):
    preprocessing = load_model(vit_folder).card.preprocessing

    def picture(number, *kinds):
        return np.asarray(View(images[0], number).picture(preprocessing, Effort(augment=kinds)))

    plain, changed = picture(0, kind, "crop"), picture(number, kind)
    assert np.array_equal(changed, picture(number, kind)) and changed.shape == plain.shape
    assert kind == "light" or np.array_equal(np.sort(changed, None), np.sort(plain, None))
    assert 0.25 * plain.size < picture(number, "crop").size <= plain.size
    assert any(not np.array_equal(picture(each, kind), plain) for each in range(1, 9))


# An odd batch, so that the processes' shares differ, and the last batch leaves one of them idle.
SETTINGS = {"epochs": 3, "batch_size": 19, "learning_rate": 0.001, "patience": 0, "seed": 1}
SETTINGS["precision"] = "fp32"  # half precision would round each share of a batch differently
KILLED = """
import os, sys, vitedge
from vitedge.training import loop

def save_and_die(state, path, save=loop.save_state):
    save(state, path)
    if state.step == 6:
        os.kill(os.getpid(), 9)

loop.SECONDS_BETWEEN_CHECKPOINTS, loop.save_state = 0, save_and_die
vitedge.finetune(*sys.argv[1:4], training=sys.argv[4], threads=1)
"""


@pytest.fixture(scope="module")
def job(blind_folder, colours, tmp_path_factory):
    """The arguments of a full fine-tuning, and the folder of one that ran alone and unbroken."""
    folder = tmp_path_factory.mktemp("job")
    (folder / "training.yaml").write_text(repr(SETTINGS))
    vitedge.finetune(blind_folder, colours, folder / "alone", training=folder / "training.yaml")
    assert load_model(folder / "alone").card.steps[0]["finetune"]["best_epoch"] > 0
    return blind_folder, colours, folder / "training.yaml", folder / "alone"


@pytest.mark.slow
@pytest.mark.parametrize("upgraded", [False, True])
def test_a_killed_and_resumed_run_matches_an_unbroken_one(
    upgraded, job, tmp_path, caplog, monkeypatch
):
    model, data, training, alone = job
    killed = subprocess.run([sys.executable, "-c", KILLED, model, data, tmp_path, training])
    assert killed.returncode == -signal.SIGKILL and not (tmp_path / "bundle").exists()
    if upgraded:
        monkeypatch.setattr("vitedge.pipeline.run_folder.source_digest", lambda: "a later one")
    with caplog.at_level("INFO", "vitedge"):
        resumed = vitedge.finetune(model, data, tmp_path, training=training, threads=1)
    assert ("Resuming after step 6" in caplog.text) != upgraded
    assert (tmp_path / "previous").exists() == upgraded
    assert resumed.variants[0].sha256 == vitedge.load_results(alone).variants[0].sha256
    assert curves(tmp_path / "curves/finetune.csv") == curves(alone / "curves/finetune.csv")
    assert not list(tmp_path.glob(".vitedge/**/*.pt"))


@pytest.mark.slow
def test_two_torchrun_processes_on_gloo_match_one(job, tmp_path):
    model, data, training, alone = job
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    torchrun += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    torchrun += ["--local-addr", "127.0.0.1", "-m", "vitedge"]
    command = ["finetune", model, "--data", data, "--training", training, "--out", tmp_path]
    on_cpu = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(torchrun + command, capture_output=True, text=True, env=on_cpu)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Bundle:") == done.stderr.count("After epoch 1:") == 1
    two, one = (curves(run / "curves/finetune.csv")[1:] for run in (tmp_path, alone))
    assert [float(row["loss"]) for row in two] == pytest.approx(
        [float(r["loss"]) for r in one], 1e-4
    )
    two, one = load_model(tmp_path), load_model(alone)
    pixels = pixels_of(one, data / "val")
    torch.testing.assert_close(two.network(pixels), one.network(pixels), rtol=0, atol=1e-3)


def test_a_faint_row_takes_a_step_in_proportion_to_its_size(model, images):
    """As a folded layer scale leaves them. AdamW's first step is the rate itself."""
    weight = model.network.blocks[0].fc2.weight
    weight[0], weight[1] = ORDINARY_WEIGHT / 100, 2 * ORDINARY_WEIGHT
    settings = {"epochs": 1, "batch_size": 72, "layer_decay": 1, "weight_decay": 0, "clip": 0}
    after = trained(model, images, learning_rate=0.001, **settings)["layers.0.fc2.weight"]
    assert (after - weight)[:2].abs().amax(1).tolist() == pytest.approx([1e-5, 1e-3], rel=0.01)


def test_a_traced_module_that_reads_a_shape_trains_in_bfloat16(images):
    class Flattening(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.head = torch.nn.Conv2d(3, 8, 8, 8), torch.nn.Linear(128, 3)

        def forward(self, pixels):
            found = self.conv(pixels).relu()
            return self.head(found.reshape(found.size(0), -1))

    torch.manual_seed(0)
    model = from_module.load(Flattening(), None, (32, 32), False)
    model.card.labels = sorted({image.class_name for image in images})
    half, full = (trained(model, images, epochs=1, precision=each) for each in ("bf16", "fp32"))
    assert not torch.equal(half["module.head.bias"], model.head[1].bias)
    torch.testing.assert_close(half, full, atol=0.01, rtol=0)


def test_the_users_accelerator_and_our_training_keep_their_own_precision(model, images):
    try:
        alone = trained(model, images, epochs=1)
        accelerate.Accelerator(mixed_precision="bf16", cpu=True)
        torch.testing.assert_close(trained(model, images, epochs=1), alone, atol=0, rtol=0)
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def test_a_gpu_that_is_full_takes_fewer_images_and_trains_the_same(model, images, monkeypatch):
    expected, forward = trained(model, images[:16], epochs=1), Scripted.forward

    def within(most):
        def limited(self, views, *inputs):
            if len(views) > most:
                raise torch.OutOfMemoryError
            return forward(self, views, *inputs)

        return limited

    monkeypatch.setattr(Scripted, "forward", within(3))
    torch.testing.assert_close(trained(model, images[:16], epochs=1), expected, atol=2e-4, rtol=0)
    monkeypatch.setattr(Scripted, "forward", within(0))
    with pytest.raises(VitedgeError, match="ran out of memory"):
        trained(model, images[:16], epochs=1)


def test_a_gpu_that_runs_no_kernel_leaves_the_work_to_the_cpu(monkeypatch, caplog):
    def no_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", no_kernel)
    assert not has_usable_gpu.__wrapped__() and "no kernel image" in caplog.text
