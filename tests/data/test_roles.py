import shutil
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from vitedge.data.copies import lookalike_groups
from vitedge.data.folders import labelled_images, unlabelled_images
from vitedge.data.roles import draw, hold_out, scoring_images, split_images
from vitedge.support.messages import InputError


def scene(seed):
    coarse = np.random.default_rng(seed).integers(20, 220, (6, 6, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((64, 64), Image.Resampling.BICUBIC)


def write_scenes(folder, seeds):
    folder.mkdir(parents=True, exist_ok=True)
    for seed in seeds:
        scene(seed).save(folder / f"{seed}-original.png")


def write_near_copies(folder, seeds):
    for seed in seeds:
        scene(seed).resize((48, 48)).save(folder / f"{seed}-smaller.jpg", quality=85)
        scene(seed).point(lambda level: level + 8).save(folder / f"{seed}-brighter.png")


def digests(images):
    return {image.digest for image in images}


def scenes(images):
    return {int(image.path.name.partition("-")[0]) for image in images}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    write_scenes(folder / "dent", range(20))
    write_scenes(folder / "scratch", range(20, 30))
    write_near_copies(folder / "scratch", range(20, 30))
    return folder


def test_one_folder_is_split_within_each_class(data):
    split = split_images(data)
    assert Counter(image.class_name for image in split.score) == {"dent": 6, "scratch": 9}
    assert Counter(image.class_name for image in split.fit) == {"dent": 14, "scratch": 21}
    assert "35 training images and 15 test images" in split.description


@given(share=st.floats(0.01, 0.99), role=st.sampled_from(["score", "select"]), order=st.randoms())
def test_no_picture_has_two_roles_whatever_the_order(data, share, role, order):
    images = labelled_images(data)
    rest, held = hold_out(images, share, role)
    assert len(rest) + len(held) == len(images)
    assert scenes(rest).isdisjoint(scenes(held))
    for side in (rest, held):
        assert {image.class_name for image in side} == {"dent", "scratch"}
    order.shuffle(images)
    assert digests(hold_out(images, share, role)[1]) == digests(held)


def test_renaming_files_and_classes_changes_no_role(data, tmp_path):
    for number, path in enumerate(sorted(data.glob("*/*"), reverse=True)):
        folder = tmp_path / path.parent.name[::-1]
        folder.mkdir(exist_ok=True)
        shutil.copy(path, folder / f"{number:03}{path.suffix}")
    assert digests(split_images(tmp_path).score) == digests(split_images(data).score)


def test_near_copies_group_together_and_other_pictures_do_not(data):
    groups = lookalike_groups(unlabelled_images(data))
    assert sorted(sorted(scenes(group)) for group in groups) == [[seed] for seed in range(30)]


def test_a_file_in_two_classes_has_one_role(tmp_path):
    write_scenes(tmp_path / "a", range(12))
    write_scenes(tmp_path / "b", range(6, 24))
    split = split_images(tmp_path)
    assert digests(split.fit).isdisjoint(digests(split.score))


def test_classes_of_one_image_still_give_about_the_share(tmp_path):
    for seed in range(100):
        write_scenes(tmp_path / str(seed), [seed])
    assert 18 <= len(split_images(tmp_path).score) <= 42


def test_parts_under_a_fixed_camera_are_still_split(tmp_path, caplog):
    (tmp_path / "good").mkdir()
    for number in range(20):
        picture = scene(0)
        picture.putpixel((number, 0), (0, 0, 0))
        picture.save(tmp_path / "good" / f"{number}.png")
    assert len(split_images(tmp_path).score) == 6
    assert "look alike" in caplog.text


def test_val_scores_and_what_train_shares_with_it_does_not_fit(tmp_path):
    write_scenes(tmp_path / "train" / "a", range(5))
    write_scenes(tmp_path / "val" / "a", range(4, 7))
    split = split_images(tmp_path)
    assert (scenes(split.fit), scenes(split.score)) == ({0, 1, 2, 3}, {4, 5, 6})
    assert "1 that are in both" in split.description
    assert scoring_images(tmp_path) == split.score


def test_with_flat_calibration_images_the_whole_folder_scores(data, tmp_path):
    write_scenes(tmp_path, [0, 100, 101])
    split = split_images(data, tmp_path)
    assert scenes(split.fit) == {100, 101}
    assert split.score == scoring_images(data) == labelled_images(data)


def test_unusable_folders_are_refused(data, tmp_path):
    write_scenes(tmp_path / "lone" / "a", [0])
    (tmp_path / "empty").mkdir()
    for arguments, message in [
        ([tmp_path / "absent"], "--data .* does not exist"),
        ([data / "dent" / "0-original.png"], "is not a folder"),
        ([tmp_path / "empty"], "holds no images"),
        ([data / "dent"], "not in a class folder"),
        ([tmp_path / "lone"], "too few different images"),
        ([data, tmp_path / "absent"], "--calibration .* does not exist"),
        ([data, data / "dent"], "is also a test image"),
    ]:
        with pytest.raises(InputError, match=message):
            split_images(*arguments)


def test_a_draw_depends_on_the_seed_and_not_on_the_order(data):
    images = labelled_images(data)
    assert draw(images, 10) == draw(images[::-1], 10) == draw(images, None)[:10]
    assert digests(draw(images, 10)) != digests(draw(images, 10, seed=1))
