"""What the user docs show must keep working, so their commands and calls run here as written.

Only the models and the folders are tiny stand-ins for those that the docs name.
"""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import av
import numpy as np
import pytest
import torch
import typer
from PIL import Image
from safetensors.torch import load_file
from tiny import SIDE, VIT, timm_vit
from torchvision import datasets, transforms

import vitedge
from vitedge.cli import app

ROOT = Path(__file__).parents[1]
OWN_PAGES = "architecture.md", "benchmarks.md"
PAGES = {
    path.name: path.read_text().replace("\\\n", "")
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if path.name not in OWN_PAGES
}
COMMANDS = typer.main.get_command(app).commands
COMMAND = r"^(?:\$ )?((?:vitedge|python runs/\S+) .*)(\nerror: )?"

# With whether it is shown as refused. The tutorial's build on each other, and have their own test.
SHOWN = {
    " ".join(line.split()): bool(error)
    for page, text in PAGES.items()
    for block in text.split("```")[1::2]
    for line, error in re.findall(COMMAND, block, re.M)
    if page != "tutorial.md"
}
VITS = r"MODEL|(google|facebook)/.*|(vit|deit)_.*"
CNNS = r"efficientnet_b0|mobilenetv3_large_100"
FOLDERS = "photos", "steel", "parts", "new-parts", "line", "caltech", "frames", "clips"
PLAIN_FOLDERS = "unlabelled", "monday", "friday", "this-week"
RUNS_BY_DATA = {"tiles": "detector", "streets": "segmenter"}
FILES = "photo.jpg", "frame.jpg", "part.png", "black.png", "steel/val/crazing/crazing_1.jpg"


def code_in(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.S)


@pytest.fixture(scope="module")
def finished_run(vit_folder, colours, tmp_path_factory):
    out = tmp_path_factory.mktemp("docs") / "run"
    vitedge.finetune(vit_folder, colours, out, reject_unknown=0.1)
    return out


@pytest.fixture
def workplace(colours, photos, plates, scenes, tmp_path, monkeypatch):
    """The current folder, with all that the docs' commands read."""
    monkeypatch.chdir(tmp_path)
    for name in FOLDERS:
        shutil.copytree(colours, name)
    for name in PLAIN_FOLDERS:
        Path(name).symlink_to(photos)
    Path("tiles").symlink_to(plates)
    Path("streets").symlink_to(scenes)
    for side in ("train", "val"):
        Path("line", side, "green").rename(Path("line", side, "good"))
    rows = [f"{x.relative_to('parts')},{x.parent.name};part" for x in Path("parts").rglob("*.png")]
    shutil.copytree("parts", "strips")
    Path("strips/labels.csv").write_text("\n".join(["file,labels", *rows]))
    Path("classes.txt").write_text("red\ngreen\nblue\n")
    Path("mine.yaml").write_text("passes: [{reduce_tokens: {keep: 0.5}}]\n")


def provide(word, finished_run, vit_folder, colours):
    """What one word of a command names, and that the docs made earlier."""
    if word.startswith("runs/") and not (run := Path(*Path(word).parts[:2])).exists():
        shutil.copytree(finished_run, run)
        shutil.copytree(run / "bundle", run / "variants/original")
        shutil.copytree(finished_run, run / "tuned")
    elif word in FILES:
        Path(word).parent.mkdir(parents=True, exist_ok=True)
        Image.open(colours / "val/red/0.png").save(word)
    elif word == "last.pth":
        torch.save(load_file(vit_folder / "model.safetensors"), word)
    elif word.endswith(".mp4"):
        with av.open(word, "w") as clip:
            stream = clip.add_stream("mpeg4", 10, width=SIDE, height=SIDE)
            frame = av.VideoFrame.from_image(Image.new("RGB", (SIDE, SIDE), "red"))
            clip.mux([*(x for _ in range(12) for x in stream.encode(frame)), *stream.encode()])


@pytest.mark.slow
@pytest.mark.parametrize("command", SHOWN)
def test_a_command_runs(
    command, request, run, workplace, vit_folder, cnn_folder, colours, steady_search
):
    own = [run for word, run in RUNS_BY_DATA.items() if word in command]
    finished_run = request.getfixturevalue(own[0] if own else "finished_run")
    program, *words = shlex.split(command)
    if "--device" in words:  # `targets/test_devices.py` has a board for these
        with COMMANDS[words[0]].make_context(words[0], words[1:]) as context:
            assert context.params["device"] == "user@board"
        return
    for before, word in zip(["", *words], words, strict=False):
        if before != "--out":
            provide(word, finished_run, vit_folder, colours)
    if program == "python":
        assert subprocess.check_output([sys.executable, *words])
        return
    words = [str(vit_folder) if re.fullmatch(VITS, word) else word for word in words]
    words = [str(cnn_folder) if re.fullmatch(CNNS, word) else word for word in words]
    if words[0] in ("compress", "search"):
        words += ["--baseline", "none", "--no-analysis"]
    done = run(*words, *["--duration", "0.3"] * ("--duration" in words))
    assert done.code == 2 if SHOWN[command] else done.code in (0, 3) and done.out, done.err


def test_every_flag_that_the_docs_name_is_taken():
    taken = {
        flag for x in COMMANDS.values() for y in x.params for flag in y.opts + y.secondary_opts
    }
    taken |= set(re.findall(r'"(--[\w-]+)"', (ROOT / "vitedge/runtime/predictor.py").read_text()))
    named = {
        flag for text in PAGES.values() for flag in re.findall(r"`(--[a-z][a-z-]*[a-z])[ `]", text)
    }
    assert len(named) > 40
    assert named - taken <= {"--help", "--system-site-packages", "--runtime"}


def test_every_name_that_the_docs_give_is_public():
    table = PAGES["python.md"].partition("## The functions")[2]
    names = set(re.findall(r"`(\w+)`", "".join(re.findall(r"^\|.*", table, re.M)))) - {"out"}
    names |= {name for text in PAGES.values() for name in re.findall(r"\bvitedge\.(\w+)\(", text)}
    assert len(names) > 20
    assert all(getattr(vitedge, name) for name in names)


@pytest.mark.slow
@pytest.mark.parametrize(("page", "language"), [("README.md", "python"), ("python.md", "pycon")])
def test_the_calls_with_a_module_and_its_data_run(page, language, colours, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    prepare = transforms.Compose([transforms.Resize((SIDE, SIDE)), transforms.ToTensor()])
    train, val = (datasets.ImageFolder(colours / side, prepare) for side in ("train", "val"))
    names = {
        "vitedge": vitedge,
        "model": timm_vit(num_classes=3, **VIT),
        "train": train,
        "val": val,
    }
    names |= {"train_loader": torch.utils.data.DataLoader(train, 8)}
    names |= {"val_loader": torch.utils.data.DataLoader(val, 8)}
    monkeypatch.setattr("vitedge.commands.flow.load_baselines", lambda *_: [])
    [code] = code_in(page, language)
    typed = re.findall(r"^(?:>>>|\.\.\.) (.*)", code, re.M)
    exec("\n".join(typed) or code, names)
    assert names["results"].budget.max_drop and names["results"].data.scoring_images


def test_the_camera_loop_runs(finished_run, colours, monkeypatch):
    np.save(frame := finished_run.parent / "frame.npy", Image.open(colours / "val/red/0.png"))
    camera = f"""
import numpy, types
frames = iter([(True, numpy.load({str(frame)!r})[:, :, ::-1])])
camera = types.SimpleNamespace(read=lambda: next(frames, None) or exit())
"""
    [code] = code_in("bundles.md", "python")
    said = subprocess.check_output(
        [sys.executable, "-c", camera + code], cwd=finished_run / "bundle"
    )
    assert said.split()[0] == b"red"
