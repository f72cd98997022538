import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from tiny import VIT, pixels_of, save_timm, timm_vit

import vitedge
from vitedge.data.copies import Grouping
from vitedge.data.folders import ImageFile
from vitedge.data.roles import hold_out, inseparable, split_images
from vitedge.models.card import read_labels
from vitedge.models.framing import Framing
from vitedge.models.loading import load_model
from vitedge.runtime.inputs.preprocessing import Preprocessing
from vitedge.support.messages import InputError
from vitedge.tasks.classes import Classes
from vitedge.training import distributed
from vitedge.training.features import logits_of
from vitedge.training.teach import default_mode

PLAIN = Preprocessing((8, 8), (8, 8), "squash", "bilinear", (0.5,) * 3, (0.5,) * 3)


@pytest.fixture
def data(colours, tmp_path):
    return shutil.copytree(colours, tmp_path / "data")


@pytest.mark.slow
def test_full_training_learns_what_a_probe_cannot(run, blind_folder, colours, images, tmp_path):
    options = "--epochs", 4, "--batch-size", 8, "--learning-rate", 0.003, "--size", "48x64"
    done = run("finetune", blind_folder, "--data", colours, *options, "--out", tmp_path)
    [full], model = vitedge.load_results(tmp_path).variants, load_model(tmp_path)
    [probe] = vitedge.finetune(blind_folder, colours, tmp_path, mode="probe").variants
    assert done.code == 0 and full.name == "fine-tuned" and probe.top1 < 85 < 95 < full.top1
    assert "finetune" in model.card.steps[-1]  # and not a probe, which its name no longer tells
    assert model.card.preprocessing.size == model.card.preprocessing.resize == (48, 64)
    held = [image for image in images if image.digest not in model.card.trained_on]
    left_over, _ = Classes().fit_temperature(
        logits_of(model, held), torch.tensor(model.card.truth(held))
    )
    assert left_over == pytest.approx(1, abs=0.01)


def test_the_default_suits_the_hardware(monkeypatch):
    monkeypatch.setattr(distributed, "has_usable_gpu", distributed.has_usable_gpu.__wrapped__)
    for has_gpu, mode in ((False, "probe"), (True, "full")):
        monkeypatch.setattr(torch.cuda, "is_available", lambda has_gpu=has_gpu: has_gpu)
        monkeypatch.setattr(torch, "ones", lambda size, device: torch.zeros(size))
        assert default_mode() == mode
    monkeypatch.setattr(torch, "ones", Mock(side_effect=RuntimeError("no kernel image")))
    assert default_mode() == "probe"


def test_a_larger_size_interpolates_positions_as_timm_does(vit):
    theirs, pixels = timm_vit(), torch.randn(2, 3, 56, 56)
    theirs.set_input_size(56)
    vit.resize((56, 56))
    torch.testing.assert_close(vit.network(pixels), theirs(pixels), atol=1e-4, rtol=0)


def leave_one_class(data):
    for folder in (data / "train/red", data / "train/green"):
        shutil.rmtree(folder)


def leave_one_image_each(data):
    for path in data.glob("train/*/*.png"):
        path.stem == "0" or path.unlink()


@pytest.mark.parametrize(
    ("change", "options", "cause"),
    [
        (leave_one_class, "", "only one class to train on, 'blue'"),
        (lambda data: (data / "train" / "dent").mkdir(), "", "The class 'dent' is empty"),
        (
            lambda data: (data / "val" / "red").rename(data / "val" / "Red "),
            "",
            "'Red ' has test images but no training images",
        ),
        (
            lambda data: (data / "train" / "blue").rename(data / "train" / "Red"),
            "",
            "'Red' and 'red' would be trained as two classes",
        ),
        (leave_one_image_each, "--mode full", "too few different images"),
        (None, "--mode probe --epochs 2", "with no `epochs`"),
        (None, "--epochs 0", "'epochs' is 0"),
        (None, "--learning-rate nan", "'learning_rate' is nan"),
        (None, "--size 30", "not a multiple of the model's 8 px patch"),
        (None, "--size big", "--size is 'big'"),
        (None, "--roi 30,0,20,20", "0.png is 40 x 40 px"),
        (None, "--roi 0.5,0,0.6,1", "--roi is 0.5,0,0.6,1"),
        (None, "--mean 123,116,103", "divide levels of 255"),
        (None, "--resize zoom", "squash, crop, pad"),
        (None, "--group-by (", "no regular expression"),
        (None, "--group-by folder", "finds no part or lot in"),
        (None, "--ok-class red", "go together"),
        (None, "--ok-class rde --max-escape 0.1", "Did you mean 'red'"),
        (None, "--ok-class red --max-escape 5", "such as 0.01"),
        (None, "--training nowhere.yaml", "nowhere.yaml is not a file"),
    ],
)
def test_bad_input_is_named_before_any_work(
    run, vit_folder, data, tmp_path, change, options, cause
):
    change and change(data)
    done = run("finetune", vit_folder, "--data", data, *options.split(), "--out", tmp_path / "out")
    assert (done.code, done.out) == (2, "") and cause in done.err
    assert not (tmp_path / "out").exists()


def test_doubtful_data_is_named_and_never_trained_on_if_it_scores(vit_folder, data, tmp_path):
    shutil.copy(data / "val/red/3.png", data / "train/red/copy.png")
    shutil.copy(data / "train/red/1.png", data / "train/blue/torn.png")
    shutil.rmtree(data / "val/green")
    said = " ".join(vitedge.finetune(vit_folder, data, tmp_path, mode="probe").warnings)
    assert re.search(r"copy.png is the same image as \S+val/red/3.png", said)
    assert "'green' has training images but no test images" in said and "torn.png" in said
    assert len(load_model(tmp_path).card.fitted_on) == 72


@given(
    parts=st.lists(
        st.lists(st.sampled_from("abc"), min_size=1, max_size=6), min_size=1, max_size=20
    ),
    share=st.floats(0.1, 0.5),
)
def test_no_split_cuts_a_part_or_takes_a_whole_class(parts, share):
    images = [
        ImageFile(Path(), f"{part}-{number}", name, f"lot{part}")
        for part, names in enumerate(parts)
        for number, name in enumerate(names)
    ]
    fit, held = hold_out(images, share, "score")
    assert not {image.group for image in fit} & {image.group for image in held}
    assert {image.class_name for image in fit} == {image.class_name for image in images}
    assert set(held) == set(hold_out(images[::-1], share, "score")[1])
    assert len(inseparable(images)) == len(parts)


def test_parts_are_read_from_names_and_kept_off_the_scoring_side(data, caplog):
    lone = split_images(data / "train", grouping=Grouping(r"(\d)\.png"))
    assert len(lone.score) == pytest.approx(0.3 * 72, abs=4.5)  # a part is 6 or 9 images
    assert not {image.path.stem[-1] for image in lone.fit} & {each.group for each in lone.score}
    given = split_images(data, grouping=Grouping(r"\d+"))
    assert len(given.fit) == 3 * 14 and "The part '0' has photos on both sides" in caplog.text


@given(
    left=st.integers(0, 20),
    top=st.integers(0, 10),
    width=st.integers(2, 20),
    as_shares=st.booleans(),
)
def test_a_region_of_interest_is_a_slice_of_the_image(left, top, width, as_shares):
    levels = np.random.default_rng(0).integers(256, size=(20, 40, 3), dtype=np.uint8)
    roi = np.array([left, top, width, 10]) / ([40, 20, 40, 20] if as_shares else 1)
    framed = Framing(roi.tolist()).applied_to(PLAIN).apply(Image.fromarray(levels))
    assert np.array_equal(
        framed, PLAIN.apply(Image.fromarray(levels[top : top + 10, left : left + width]))
    )


@pytest.mark.slow
def test_the_framing_is_the_same_in_training_and_in_the_bundle(vit_folder, data, tmp_path):
    """Outside the region, the images that score show another class than those that train."""
    for path in data.glob("*/*/*.png"):
        is_training = "train" in path.parts
        decoy = path.parent.name if is_training else {"red": "blue"}.get(path.parent.name, "red")
        canvas = Image.new("RGB", (200, 90), decoy)
        canvas.paste(Image.open(path), (150, 30))
        canvas.save(path)
    framing = {"roi": (150, 30, 40, 40), "resize": "pad", "mean": [0.3], "std": (0.4, 0.5, 0.6)}
    assert vitedge.finetune(vit_folder, data, tmp_path, epochs=1, **framing).variants[0].top1 >= 95
    stored, predictor = load_model(tmp_path).card.preprocessing, vitedge.Predictor(tmp_path)
    expected = Preprocessing((32, 32), (32, 32), "contain", "bicubic", (0.3,) * 3, framing["std"])
    assert stored == replace(expected, roi=framing["roi"]) and predictor.self_test().images == 3
    assert predictor(np.asarray(Image.open(data / "val/red/0.png"))).label == "red"
    with pytest.raises(InputError, match="A frame is 40 x 40 px"):
        predictor(np.zeros((40, 40), np.uint8))


@pytest.mark.parametrize("text", ["red\ngrün\n", "\ufeffred\r\ngrün\r\n\r\n", " red \t\rgrün"])
def test_labels_are_read_as_editors_save_them(tmp_path, text):
    (tmp_path / "labels.txt").write_bytes(text.encode())
    assert read_labels(tmp_path / "labels.txt") == ["red", "grün"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("red\nblue\ngrün".encode("cp1252"), "not UTF-8"),
        (b"red\n\nblue\ngreen", "line 2 is empty"),
        (b"red\nblue\nred", "line 3 repeats line 1"),
        (b"red\nblue", "names 2 classes"),
    ],
)
def test_faulty_labels_are_refused(vit_folder, colours, tmp_path, content, cause):
    (tmp_path / "labels.txt").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        vitedge.evaluate(vit_folder, colours, labels=tmp_path / "labels.txt")


def test_a_users_checkpoint_brings_its_class_count_and_takes_their_labels(
    vit_folder, colours, tmp_path
):
    module = timm.create_model(f"local-dir:{vit_folder}", pretrained=True)
    torch.save({"state_dict": torch.nn.DataParallel(module).state_dict()}, tmp_path / "last.ckpt")
    (tmp_path / "labels.txt").write_text("red\ngreen\nblue\n")
    architecture = save_timm(tmp_path / "architecture", timm_vit(), list("0123456789"), VIT)
    own = {"weights": tmp_path / "last.ckpt", "labels": tmp_path / "labels.txt"}
    vitedge.export_model(architecture, tmp_path, **own)
    model = load_model(tmp_path)
    pixels = pixels_of(model, colours / "val")
    torch.testing.assert_close(model.network(pixels), module.eval()(pixels), atol=1e-4, rtol=0)
    assert vitedge.evaluate(tmp_path, colours).top1 >= 95


@pytest.mark.slow
def test_lots_go_from_a_folder_to_a_decision(run, vit_folder, colours, tmp_path, monkeypatch):
    gate = "--ok-class good --max-escape 0.01"
    lines = (
        "vitedge finetune google/vit --data photos --group-by 'lot[0-9]+' --out runs/parts",
        f"vitedge compress runs/parts --data photos --recipe inspection {gate} --out runs/line",
        "vitedge evaluate runs/line --data newer-photos",
        "python runs/line/bundle/predict.py --self-test",
        "python runs/line/bundle/predict.py new.jpg",
    )
    monkeypatch.chdir(tmp_path)
    for colour, name in {"green": "good", "red": "scratch", "blue": "dent"}.items():
        Path("photos", name).mkdir(parents=True)
        for number in range(24):
            shutil.copy(
                colours / f"train/{colour}/{number}.png",
                f"photos/{name}/lot{number // 2}_{number}.png",
            )
    for colour, name in {"green": "good", "red": "scratch"}.items():
        shutil.copytree(colours / "val" / colour, f"newer-photos/{name}")
    Image.open(colours / "val/red/0.png").save("new.jpg")
    for program, *words in map(shlex.split, lines):
        words = [vit_folder if word.startswith("google/") else word for word in words]
        if program == "vitedge":
            done = run(*words, *(["--baseline", "none"] if words[0] == "compress" else []))
            assert done.code == 0, done.err
        else:
            printed = subprocess.check_output([sys.executable, *words], text=True)
    assert re.fullmatch(r"new.jpg\tscratch\t[\d.]+\treject\n", printed)
