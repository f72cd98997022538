"""What leaves the user's machine names none of their paths, and the commands that it prints run."""

import html
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
import torch
from PIL import Image
from tiny import separable

import vitedge
from vitedge.report.privacy import Censor

SECRET = "acme corp"


@pytest.fixture(scope="module")
def home(vit_folder, cnn_folder, colours, tmp_path_factory):
    """A run of each command, made from models and images in a folder that must stay secret."""
    home = tmp_path_factory.mktemp("home") / SECRET
    for name, folder in {"vit": vit_folder, "cnn": cnn_folder, "data": colours}.items():
        shutil.copytree(folder, home / name)
    Image.open(home / "data/val/red/0.png").save(home / "data/train/red/a secret.bmp")
    (recipe := home / "mine.yaml").write_text(f"passes: [student: {{model: {home / 'cnn'}}}]")
    vit, data, quick = home / "vit", home / "data", {"threads": 1}
    vitedge.finetune(
        vit, data, home / "tuned", ok_class="red", max_escape=0.2, mode="probe", **quick
    )
    vitedge.compress(
        vit, data, home / "small", recipe=recipe, baselines=[str(home / "cnn")], **quick
    )
    vitedge.export_model(vit, home / "exported", size=16, resize="squash", mean=[0.4, 0.5, 0.6])
    vitedge.compare(home / "tuned", home / "small", data, out=home / "changes.html", **quick)
    return home


def leaks(*paths):
    files = (each for path in paths for each in (path.rglob("*") if path.is_dir() else [path]))
    secrets = re.compile(rb"acme|corp/|a secret|data:image/jpeg|pytest-of")
    return [file for file in files if file.is_file() and secrets.search(file.read_bytes())]


@pytest.mark.slow
def test_no_bundle_pack_or_page_holds_a_path_or_an_image(home, tmp_path):
    for kind in ("python", "cpp"):
        vitedge.pack(home / "small/bundle", kind, tmp_path / kind)
    for ending in ("html", "md", "csv", "json", "svg"):
        vitedge.write_report([home / "tuned", home / "small"], tmp_path / f"both.{ending}")
    vitedge.inspect_model(home / "vit", data=home / "data", out=home / "inside", limit=2)
    sent_on = [*home.glob("*/bundle"), *home.glob("*/variants"), *home.glob("*/report.html")]
    assert not leaks(tmp_path, *sent_on, home / "changes.html", home / "inside/inspection.html")
    assert "is the same image as [file]" in (home / "tuned/report.html").read_text()
    assert len(leaks(*home.glob("*/*.private.html"), home / "changes.private.html")) == 5
    assert str(home / "cnn") in " ".join((home / "small/recipe.yaml").read_text().split())


def test_a_traced_module_leaves_no_path_of_its_source(tmp_path):
    torch.manual_seed(0)
    vitedge.export_model(separable(torch.nn.ReLU), tmp_path, size=32)
    for file in (tmp_path / "bundle").rglob("*.*"):
        assert not re.search(rb"site-packages/torch|tests/tiny", file.read_bytes()), file


@pytest.mark.parametrize(
    ("said", "shown"),
    [
        (
            "my data/a b/c.PNG is the same image as my data/d.png (1 such).",
            "[file] is the same image as [file] (1 such).",
        ),
        (
            "The link my data/up leads back, to /srv/acme, and",
            "The link $DATA leads back, to [folder], and",
        ),
        (
            "On me@board: it is hot. Give a train/ folder.",
            "On $DEVICE: it is hot. Give a train/ folder.",
        ),
        (r"C:\acme\x.jpg is left out, of 3/4 parts.", "[file] is left out, of 3/4 parts."),
    ],
)
def test_a_warning_keeps_its_sense_without_its_paths(said, shown):
    censor = Censor("vitedge compress parts --data 'my data' --device me@board --out o", [])
    assert censor.text(said) == shown


def commands_in(page):
    found = re.findall(r'<code class="command">(.*?)</code>', page.read_text())
    return [*map(html.unescape, found)]


@pytest.mark.slow
@pytest.mark.parametrize("page", ["tuned/report", "small/report", "exported/report", "changes"])
def test_the_commands_that_a_page_prints_run(home, page, run, colours):
    *others, private = commands_in(home / f"{page}.private.html")
    *same, public = commands_in(home / f"{page}.html")
    words = shlex.split(private)
    pairs = zip(shlex.split(public), words, strict=True)
    variables = {name[1:]: word for name, word in pairs if name.startswith("$")}
    echoed = subprocess.check_output(
        ["sh", "-c", f"printf '%s\\n' {public}"], env=variables, text=True
    )
    assert echoed.splitlines() == words and same == others
    done = run(*words[1:])
    assert done.code in (0, 3) and (page == "changes" or "already holds this run" in done.err)
    for command in others:
        command = command.replace("IMAGE", str(colours / "val/red/0.png"))
        path = {"PATH": f"{os.path.dirname(sys.executable)}:{os.defpath}"}
        said = subprocess.check_output(command, shell=True, cwd=(home / page).parent, env=path)
        assert b"\tred\t" in said
