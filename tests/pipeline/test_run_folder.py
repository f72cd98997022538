"""A run moves only what a run wrote, reads none of it as input, and checks it before use."""

import shutil

import pytest

import vitedge
from vitedge.data.roles import split_images
from vitedge.deploy.artifact import open_artifact

QUICK = {"baselines": [], "threads": 1, "recipe": "fast"}
USERS_FILES = (
    *("pictures/holiday.jpg", "front/door.yaml", "variants/old/notes.txt", "curves/sales.csv"),
    "previous/taxes.txt",
)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def cut_short(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


@pytest.mark.slow
def test_the_users_folders_stay_through_a_first_run_and_a_second(vit_folder, colours, tmp_path):
    for name in USERS_FILES:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    before = contents(tmp_path)
    vitedge.compress(vit_folder, colours, tmp_path, **QUICK)
    pictures = sorted(path.name for path in tmp_path.glob("pictures/tokens-*"))
    vitedge.export_model(vit_folder, tmp_path)
    assert before.items() <= contents(tmp_path).items()
    assert (
        pictures and sorted(p.name for p in tmp_path.glob("previous/1/pictures/tok*")) == pictures
    )
    assert (tmp_path / "previous/1/variants/original").is_dir()


@pytest.mark.parametrize("name", ["report.html", "recipe.yaml", "bundle/wires.txt", "pictures"])
def test_a_users_file_under_a_name_of_ours_is_refused(run, vit_folder, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    done = run("export", vit_folder, "--out", tmp_path)
    assert done.code == 2 and "is not from a run of vitedge" in done.err
    assert contents(tmp_path) == {tmp_path / name: b"mine"}


@pytest.mark.slow
def test_a_run_inside_the_data_is_never_read(vit_folder, colours, tmp_path):
    data = shutil.copytree(colours, tmp_path / "data")
    before = [split_images(each) for each in (data, data / "train")]
    vitedge.compress(vit_folder, data, out := tmp_path / "out", **QUICK)
    assert [*out.glob("pictures/*.jpg")] and [*out.glob("bundle/self_test/*.png")]
    for place in ("runs/a", "train/runs/a", "train/b", "val/red/c", "train", "."):
        copy = shutil.copytree(data, tmp_path / "kept")
        shutil.copytree(out, data / place, dirs_exist_ok=True)
        assert [split_images(each) for each in (data, data / "train")] == before, place
        shutil.rmtree(data)
        copy.rename(data)


@pytest.fixture(scope="module")
def finished(vit_folder, colours, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    vitedge.compress(vit_folder, colours, out, analysis=False, **QUICK)
    return out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("bundle/model.onnx", cut_short),
        ("bundle/manifest.json", cut_short),
        ("bundle/predict.py", cut_short),
        ("bundle/checkpoint/model.safetensors", lambda file: file.unlink()),
        ("variants/original/model.onnx", cut_short),
        ("results.json", cut_short),
        ("report.html", cut_short),
    ],
)
def test_what_is_damaged_is_made_again(finished, vit_folder, colours, tmp_path, name, damage):
    out = shutil.copytree(finished, tmp_path / "out")
    damage(out / name)
    results = vitedge.compress(vit_folder, colours, out, analysis=False, **QUICK)
    assert vitedge.load_results(out) == results
    assert (out / name).stat().st_size > 0.9 * (finished / name).stat().st_size
    for variant in vitedge.load_results(finished).variants:
        assert open_artifact(out / variant.bundle).sha256 == variant.sha256


def test_a_command_never_takes_its_own_output_as_its_model(run, finished, tmp_path):
    out = shutil.copytree(finished, tmp_path / "out")
    command = "export", out, "--precision", "fp32", "--out", out
    assert run(*command).code == 0
    done = run(*command)
    assert done.code == 2 and "would be changed a second time" in done.err
