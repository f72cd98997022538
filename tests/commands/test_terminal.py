"""What a new user meets in the terminal: the help, early refusals, progress and no stray noise."""

import logging
import re
import shlex
import shutil
import subprocess
import sys

import pytest
import typer

from vitedge.cli import USUAL, app
from vitedge.data.folders import batches, unlabelled_images
from vitedge.models.framing import usual_preprocessing
from vitedge.support import messages

COMMANDS = typer.main.get_command(app).commands
WITHOUT_TORCH = """
import sys
from vitedge.cli import main
try:
    main(sys.argv[1:])
finally:
    assert "torch" not in sys.modules
"""
NOISY = """
import logging, warnings
from vitedge.cli import main
from vitedge.commands import cache
def noisy(**given):
    import torch, transformers
    warnings.warn("of a library", UserWarning)
    for name in ("torch.utils._pytree", "transformers.models", "huggingface_hub.utils", "timm"):
        logging.getLogger(name).warning("of a library")
    logging.getLogger("vitedge").warning("ours")
cache.cache_command = noisy
main(["cache"])
"""


@pytest.mark.parametrize("name", COMMANDS)
def test_help_leads_with_an_example_that_parses_and_a_few_options(run, name):
    first, _, rest = run(name, "--help").out.partition("More options:")
    words = shlex.split(re.search(r"Example:\n  vitedge (.*)", first)[1])
    COMMANDS[words[0]].make_context(name, words[1:])
    shown = set(re.findall(r"^  (--[\w-]+)", first, re.M))
    assert words[0] == name and len(shown) <= 8 and {*(USUAL[name][1] or "").split()} <= shown
    flags = {x.opts[0] for x in COMMANDS[name].params if x.param_type_name == "option"}
    assert flags == shown | set(re.findall(r"^  (--[\w-]+)", rest, re.M))


def no_images(data):
    for each in [*data.rglob("*.png")]:
        each.unlink()


def loose_image(data):
    shutil.copy(data / "val/red/0.png", data / "val")


def untaught_class(data):
    shutil.rmtree(data / "train/red")


@pytest.mark.parametrize(
    ("command", "spoil", "said"),
    [
        ("compress", shutil.rmtree, "does not exist"),
        ("search --max-drop 1", no_images, "no images"),
        ("export", loose_image, "is not in a class folder"),
        ("finetune", untaught_class, "'red' has test images but no training images"),
        ("compress --calibration nowhere", id, "--calibration nowhere does not exist"),
        ("compress --max-drop 200", id, "Give points from 0 to 100"),
    ],
)
def test_a_wrong_folder_is_refused_before_torch_loads(colours, tmp_path, command, spoil, said):
    spoil(data := shutil.copytree(colours, tmp_path / "data"))
    words = *command.split(), "resnet18", "--data", data, "--out", tmp_path / "out"
    done = subprocess.run([sys.executable, "-c", WITHOUT_TORCH, *words], capture_output=True)
    assert done.returncode == 2 and said in " ".join(done.stderr.decode().split())


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("compress --baseline resnet81", "--baseline resnet81 cannot be used. Unknown model"),
        ("search --max-drop 1 --student ./nowhere", "--student ./nowhere cannot be used"),
        ("compress --recipe nothing", "nothing"),
        ("compress --group-by (", "is no regular expression"),
        ("compress --labels nowhere.txt", "nowhere.txt"),
        ("compress --target toaster", "toaster"),
        ("finetune --ok-class gren --max-escape 0.1", "Did you mean 'green'?"),
    ],
)
def test_a_wrong_option_is_refused_before_a_model_loads(
    run, colours, tmp_path, monkeypatch, command, said
):
    monkeypatch.setattr("vitedge.models.loading._load", pytest.fail)
    done = run(*command.split(), "resnet18", "--data", colours, "--out", tmp_path / "out")
    assert done.code == 2 and said in " ".join(done.err.split())


@pytest.mark.slow
def test_no_warning_of_a_library_is_shown():
    done = subprocess.run([sys.executable, "-c", NOISY], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "warning: ours\n")


def test_progress_counts_images_and_not_batches(colours, caplog, monkeypatch):
    monkeypatch.setattr(messages, "SECONDS_BEFORE_FIRST_LINE", 0)
    images = unlabelled_images(colours / "val")
    with caplog.at_level(logging.INFO, "vitedge"):
        list(batches(images, usual_preprocessing((8, 8)), 4, "Reading features"))
    assert f"Reading features: 4/{len(images)} images, " in caplog.text


def test_the_verdict_speaks_of_the_users_model(run, vit_folder, colours, tmp_path):
    done = run("finetune", vit_folder, "--data", colours, "--out", tmp_path)
    assert "your model" in done.said and "probe" not in done.said.replace(str(tmp_path), "")


def test_the_verdict_names_a_class_that_is_never_found(run, vit_folder, colours, tmp_path):
    data = shutil.copytree(colours, tmp_path / "data")
    shutil.rmtree(data / "val/red")
    (data / "val/blue").rename(data / "val/red")
    done = run("finetune", vit_folder, "--data", data, "--out", tmp_path / "out")
    assert "It gets every test image of 'red' wrong" in done.said


def test_a_plain_folder_is_said_to_be_taken_for_good_parts(run, detector, plates):
    done = run("evaluate", detector, "--data", plates / "test/dark")
    assert "all of its parts are taken to be good" in done.err
