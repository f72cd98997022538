import hashlib

import numpy as np
import pytest
from tiny import write_greys

from vitedge.data import folders, layouts, samples
from vitedge.data.folders import batches
from vitedge.runtime.inputs.preprocessing import Preprocessing
from vitedge.support.messages import InputError

UNCHANGED = Preprocessing((4, 4), (4, 4), "squash", "nearest", (0,) * 3, (1 / 255,) * 3)


def test_the_top_folder_names_the_class_and_the_content_the_digest(tmp_path):
    write_greys(tmp_path, "cat/1.png", "dog/day 2/1.png", ".ipynb_checkpoints/1.png")
    images = folders.labelled_images(tmp_path)
    assert [image.class_name for image in images] == ["cat", "dog"]
    for image in images:
        assert image.digest == hashlib.sha256(image.path.read_bytes()).hexdigest()[:16]


def test_loose_images_are_refused_only_where_labels_are_needed(tmp_path):
    write_greys(tmp_path, "cat/1.png", "stray.png")
    with pytest.raises(InputError, match=r"stray\.png is not in a class folder"):
        folders.labelled_images(tmp_path)
    assert [image.class_name for image in folders.unlabelled_images(tmp_path)] == ["", ""]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["train", "val"], ("train", "val")),
        (["Train", "Validation"], ("Train", "Validation")),
        (["train", "test", "valid"], ("train", "valid")),
        (["train", "test", "annotations"], ("train", "test")),
        (["train"], ("train", None)),
        (["val"], (None, "val")),
        (["boat", "car", "train"], (None, None)),
        (["invalid", "valid"], (None, None)),
        ([], (None, None)),
    ],
)
def test_a_split_data_set_is_told_from_class_folders(tmp_path, names, expected):
    sides = layouts.side_folders(write_greys(tmp_path, *(f"{name}/1.png" for name in names)))
    found = sides.get("train"), sides.get("val") or sides.get("test")
    assert found == tuple(name and tmp_path / name for name in expected)


def test_a_broken_link_is_refused_by_name(tmp_path):
    (tmp_path / "gone.png").symlink_to(tmp_path / "nowhere")
    with pytest.raises(InputError, match=r"gone\.png cannot be read"):
        folders.unlabelled_images(tmp_path)


def test_a_damaged_image_is_named_by_the_check_and_by_the_stream(tmp_path):
    write_greys(tmp_path, "a.png", "b.png")
    (tmp_path / "c.png").write_text("not an image")
    images = folders.unlabelled_images(tmp_path)
    with pytest.raises(InputError, match=r"c\.png"):
        folders.check_readable(images)
    with pytest.raises(InputError, match=r"c\.png"):
        list(batches(images, UNCHANGED, 2, "Reading"))


@pytest.mark.parametrize(("count", "sizes"), [(7, [4, 3]), (4, [4]), (1, [1]), (0, [])])
def test_batches_hold_every_image_once_and_in_order(tmp_path, count, sizes):
    write_greys(tmp_path, *(f"{number}.png" for number in range(7)))
    images = folders.unlabelled_images(tmp_path)[:count]
    streamed = list(batches(images, UNCHANGED, 4, "Reading"))
    assert [len(batch) for batch in streamed] == sizes
    levels = [pixels.mean() for batch in streamed for pixels in batch]
    np.testing.assert_allclose(levels, range(count), atol=1e-4)


def test_the_demo_draws_a_repeatable_data_set_for_each_job(tmp_path, monkeypatch):
    counts = {name: dict.fromkeys(sides, (1, 1)) for name, sides in samples.COUNTS.items()}
    monkeypatch.setattr(samples, "COUNTS", counts)

    def digests(folder):
        samples.write_samples(folder)
        parts = [x.read() for name in counts for x in layouts.parts_of(folder / name)]
        assert {image.class_name for image in parts[1]} == {"good", "chip", "rust", "scratch"}
        assert {x for image in parts[-1] for x in image.label_names} == {"belt", "washer", "defect"}
        return [image.digest for part in parts for image in part]

    first = digests(tmp_path / "first")
    assert first == digests(tmp_path / "second")
    assert len(set(first)) == 24
