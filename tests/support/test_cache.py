import shutil
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import vitedge
from vitedge.support import cache as module
from vitedge.support.cache import PACKAGE, SECTIONS, Cache, cached, source_digest


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("VITEDGE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(content=st.binary(min_size=1), data=st.data())
def test_an_entry_that_is_cut_short_or_changed_anywhere_is_absent(content, data):
    cache = Cache("scores", "inputs")
    cache.put("entry", content)
    assert cache.get("entry") == content
    stored = (cache.folder / "entry").read_bytes()
    at = data.draw(st.integers(0, len(stored) - 1))
    for damaged in (stored[:at], stored[:at] + bytes([stored[at] ^ 1]) + stored[at + 1 :]):
        (cache.folder / "entry").write_bytes(damaged)
        assert cache.get("entry") is None


def test_other_inputs_other_source_and_other_libraries_each_compute_again(monkeypatch):
    values = iter(range(10))

    def value(inputs="same"):
        return cached("stage", inputs, int, lambda: next(values))

    assert [value(), value(), value("other")] == [0, 0, 1]
    monkeypatch.setattr(module, "source_digest", lambda: "edited")
    assert value() == 2
    monkeypatch.setattr(module, "package_versions", lambda: {"torch": "0"})
    assert value() == 3


def test_the_source_digest_follows_an_edit_and_not_the_place_of_the_install(tmp_path):
    def digest():
        program = "from vitedge.support.cache import *; print(PACKAGE); print(source_digest())"
        output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
        assert output.startswith(str(tmp_path))
        return output.split()[-1]

    shutil.copytree(PACKAGE, tmp_path / "vitedge")
    assert digest() == source_digest()
    with (tmp_path / "vitedge/training/heads.py").open("a") as file:
        file.write("BIAS_FEATURE = 4.0\n")
    assert digest() != source_digest()


@pytest.mark.slow
def test_damaged_features_and_scores_give_the_same_model_and_figures(
    vit_folder, colours, root, tmp_path
):
    def figures(out):
        [variant] = vitedge.finetune(vit_folder, colours, tmp_path / out, mode="probe").variants
        return variant.sha256, variant.top1, variant.calibration_error

    first = figures("first")
    assert {path.name for path in root.iterdir()} == {"features", "scores"}
    for path in files_in(root):
        path.write_bytes(path.read_bytes()[:-6] + b"77777]")
    assert figures("second") == first


def test_a_root_that_cannot_be_written_warns_once_and_changes_nothing(root, caplog):
    root.write_text("a file")
    cache = Cache("scores")
    cache.put("one", b"1"), cache.put("two", b"2")
    assert cache.get("one") is None and caplog.text.count("Set VITEDGE_CACHE") == 1


def test_the_command_shows_the_size_and_clears_only_what_vitedge_wrote(run, root):
    assert run("cache").said == f"The cache holds 0.0 MB, in {root}." and not root.exists()
    for section in SECTIONS:
        Cache(section).put("entry", bytes(250_000))
    names = f"scores/{'ab' * 32}/1.png", "frames/20250314093015123.png", f"photos/{'ab' * 32}"
    own = [root / name for name in ("notes.txt", *names)]
    for path in own:
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(bytes(1_000_000))
    (root / "files" / ("cd" * 32)).symlink_to(root / "photos")
    shown = run("cache").said
    assert "holds 2.5 MB" in shown and "features 0.3 MB" in shown and "scores 0.3 MB" in shown
    assert f"Deleted 2.5 MB from {root}" in run("cache", "--clear").said
    assert sorted(path for path in files_in(root) if path.suffix != ".lock") == sorted(own)


def test_clearing_spares_what_another_process_has_in_use(run, root):
    program = "from vitedge.runtime.cache import *; print(cache_folder('datasets')); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-u", "-c", program], **pipes) as other:
        (image := root / other.stdout.readline().strip() / "1.png").touch()
        (cache := Cache("scores")).put("entry", b"1")
        assert "`datasets` in use" in run("cache", "--clear").err
        assert image.exists() and cache.get("entry") is None
        other.communicate("\n")
    assert run("cache", "--clear").code == 0 and not image.exists()
