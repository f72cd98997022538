"""What the user docs show must keep working, so their commands and calls run here as written.

Only the models, and what the sample images show, are tiny stand-ins.
"""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import typer
import yaml
from markdown_it import MarkdownIt
from PIL import Image
from safetensors.torch import load_file
from tiny import SIDE, VIT, timm_vit
from torchvision import datasets, transforms

import vitedge
from vitedge.cli import app
from vitedge.data import samples

ROOT = Path(__file__).parents[1]
MANUAL = sorted(ROOT.glob("docs/*.md"))
OWN_PAGES = "architecture.md", "benchmarks.md"
PAGES = {
    path.name: path.read_text().replace("\\\n", "")
    for path in (ROOT / "README.md", *MANUAL)
    if path.name not in OWN_PAGES
}
COMMANDS = typer.main.get_command(app).commands
# These start from nothing. The others build on the README's first job.
WHOLE_PATHS = "README.md", "tutorial.md", "install.md"
MODELS = r"(google|facebook)/.*|deit_.*"
TINTS = {"good": (60, 160, 60), "chip": (50, 50, 200), "rust": (200, 60, 40), "scratch": (230,) * 3}


def code_in(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.S | re.M)


def commands_in(page):
    """Each line of a plain block, and those behind a prompt in one that shows its output."""
    found = []
    for block in MarkdownIt().parse(PAGES[page]):
        if block.type == "fence" and block.info == "console":
            found += re.findall(r"^\$ (.*)", block.content, re.M)
        elif block.type == "fence" and re.match(r"(make|vitedge|cp) ", block.content):
            found += block.content.splitlines()
    return found


def tinted(kind, random):
    """In the place of a washer, as a tiny model with random weights tells only colours apart."""
    mask = np.zeros((SIDE, SIDE), np.uint8)
    mask[:, random.integers(6, 12) :] = 1 + (kind != "good")
    levels = np.where(mask[..., None], TINTS[kind], 20) + random.normal(0, 12, (SIDE, SIDE, 3))
    return Image.fromarray(levels.clip(0, 255).astype(np.uint8)), mask


@pytest.fixture(scope="module")
def finished_run(vit_folder, colours, tmp_path_factory):
    out = tmp_path_factory.mktemp("docs") / "run"
    vitedge.finetune(vit_folder, colours, out, reject_unknown=0.1)
    return out


@pytest.fixture
def workplace(vit_folder, cnn_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(samples, "washer", tinted)
    monkeypatch.setattr("vitedge.commands.demo.BASELINE", str(cnn_folder))
    monkeypatch.setattr("vitedge.commands.demo.demo", partial(vitedge.demo, model=vit_folder))


def as_after_the_readme(vit_folder, colours, photos):
    """With the files of the reader's own that the guides name."""
    samples.write_samples(Path("data"))
    vitedge.finetune(vit_folder, "data/parts", "runs/parts")
    shutil.copytree("runs/parts", "runs/fast")
    Path("photos").symlink_to(colours)
    Path("unlabelled").symlink_to(photos)
    Path("classes.txt").write_text("red\ngreen\nblue\n")
    torch.save(load_file(vit_folder / "model.safetensors"), "last.pth")


@pytest.mark.slow
@pytest.mark.parametrize("page", [*filter(commands_in, PAGES)])
def test_a_pages_commands_run_in_order(
    page, run, workplace, vit_folder, colours, photos, steady_search
):
    if page not in WHOLE_PATHS:
        as_after_the_readme(vit_folder, colours, photos)
    for line in commands_in(page):
        program, *words = shlex.split(line)
        if program == "make":
            subprocess.run(["make", "--dry-run", "-C", ROOT, *words], check=True)
        elif program == "source":
            assert words == [".venv/bin/activate"]
        elif program != "vitedge":
            program = sys.executable if program == "python" else program
            printed = subprocess.check_output([program, *words], text=True)
            assert printed or program == "cp"
        elif "--device" in words:  # `targets/test_devices.py` has a board for these
            with COMMANDS[words[0]].make_context(words[0], words[1:]) as context:
                assert context.params["device"] == "user@board"
        else:
            words = [vit_folder if re.fullmatch(MODELS, word) else word for word in words]
            if words[0] in ("compress", "search"):
                words += ["--baseline", "none", "--no-analysis"]
            done = run(*words)
            codes = (0,) if page == "tutorial.md" else (0, 3)
            assert done.code in codes and done.out, (line, done.err)
    if page == "tutorial.md":
        assert re.fullmatch(r"\S+\tgood\t[\d.]+\tpass\n\S+\tchip\t[\d.]+\treject\n", printed)
    if page in ("results.md", "segmentation.md"):  # the other pages' code needs more, as below
        exec(*code_in(page, "python"), {})


def test_the_readme_and_the_tutorial_go_from_the_demo_to_a_prediction():
    for page in ("README.md", "tutorial.md"):
        lines = commands_in(page)
        assert len(lines) >= 4
        assert "vitedge demo" in lines and "predict.py" in lines[-1]


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", re.sub("```.*?```", "", page.read_text(), flags=re.S), re.M)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", [*ROOT.glob("*.md"), *MANUAL], ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for block in MarkdownIt("gfm-like", {"linkify": False}).parse(page.read_text()):
        for token in block.children or ():
            if link := token.attrs.get("href") or token.attrs.get("src"):
                file, _, anchor = link.partition("#")
                assert (target := page.parent / file if file else page).exists(), link
                assert not anchor or anchor in anchors_of(target), link


def test_every_source_file_that_the_docs_name_exists():
    sources = [str(path) for path in ROOT.glob("[bstv]*/**/*.py")]
    text = "".join(page.read_text() for page in (*MANUAL, ROOT / "CONTRIBUTING.md"))
    names = set(re.findall(r"`(?:vitedge_)?([a-z_/]+\.py)[ `]", text)) - {"predict.py"}
    assert len(names) > 50
    assert not [name for name in names if not any(x.endswith(f"/{name}") for x in sources)]


def test_the_manual_stays_short_and_keeps_to_the_fields_words():
    assert sum(len(page.read_text().split()) for page in MANUAL) <= 20_000
    assert len(PAGES["README.md"].split()) <= 900
    assert not re.findall(r"scoring images|framing|images that judge", " ".join(PAGES.values()))


def test_the_reference_of_commands_is_up_to_date():
    script = runpy.run_path(ROOT / "scripts/command_reference.py")
    assert script["PAGE"].read_text() == script["reference"](), "Run `make docs`."


@pytest.mark.slow
def test_the_site_has_every_page_and_a_search(tmp_path):
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    settings = yaml.safe_load(Path(shutil.copy(ROOT / "mkdocs.yml", tmp_path)).read_text())
    listed = [name for group in settings["nav"] for names in group.values() for name in names]
    assert sorted(listed) == [page.name for page in MANUAL]
    subprocess.run(
        [sys.executable, "-m", "zensical", "build", "--strict"], cwd=tmp_path, check=True
    )
    assert "--max-escape" in (tmp_path / "build/site/search.json").read_text()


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
def test_the_call_with_a_module_and_its_data_runs(colours, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    prepare = transforms.Compose([transforms.Resize((SIDE, SIDE)), transforms.ToTensor()])
    train, val = (datasets.ImageFolder(colours / side, prepare) for side in ("train", "val"))
    names = {"vitedge": vitedge, "model": timm_vit(num_classes=3, **VIT)}
    names |= {"train_loader": torch.utils.data.DataLoader(train, 8)}
    names |= {"val_loader": torch.utils.data.DataLoader(val, 8)}
    monkeypatch.setattr("vitedge.commands.flow.load_baselines", lambda *_: [])
    exec(*code_in("python.md", "python"), names)
    assert names["results"].budget.max_drop and names["results"].data.scoring_images


def test_the_camera_loop_runs(finished_run, colours, monkeypatch):
    np.save(frame := finished_run.parent / "frame.npy", Image.open(colours / "val/red/0.png"))
    camera = f"""
import numpy, types
frames = iter([(True, numpy.load({str(frame)!r})[:, :, ::-1])])
camera = types.SimpleNamespace(read=lambda: next(frames, None) or exit())
"""
    [code] = code_in("deploy.md", "python")
    said = subprocess.check_output(
        [sys.executable, "-c", camera + code], cwd=finished_run / "bundle"
    )
    assert said.split()[0] == b"red"
