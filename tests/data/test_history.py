"""A bundle knows the images that it was made with, and none of those ever scores it."""

import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from tiny import write_colours

import vitedge
from vitedge.data.copies import History, marks_of
from vitedge.data.folders import labelled_images
from vitedge.data.roles import Need, inseparable, split_images, with_validation

QUICK = {"baselines": ["none"], "analysis": False, "recipe": "int8"}


def history_of(images):
    digests = [image.digest for image in images]
    return History(digests, digests, marks_of(images), True)


@pytest.mark.parametrize(("ending", "side"), [("jpg", 40), ("webp", 40), ("bmp", 40), ("png", 96)])
def test_a_copy_is_told_by_its_fingerprint_but_not_in_another_class(
    images, colours, tmp_path, ending, side
):
    for image, name in ((images[0], "blue"), (images[-1], "red"), (images[1], "green")):
        (tmp_path / name).mkdir()
        Image.open(image.path).resize((side, side)).save(
            tmp_path / name / f"copy.{ending}", quality=90
        )
    new = [*labelled_images(tmp_path), *labelled_images(colours / "val")]
    assert {x.path for x in history_of(images).fitted_among(new)} == {
        tmp_path / name / f"copy.{ending}" for name in ("blue", "red")
    }


@pytest.mark.parametrize("turn", list(Image.Transpose))
def test_a_mirrored_or_turned_copy_never_scores_and_never_trains(images, colours, tmp_path, turn):
    shutil.copytree(colours, data := tmp_path / "data")
    copy = data / "val" / images[0].class_name / "copy.jpg"
    Image.open(images[0].path).transpose(turn).save(copy, quality=95)
    scored = labelled_images(data / "val")
    assert [x.path for x in history_of(images).fitted_among(scored)] == [copy]
    assert {x.digest for x in split_images(data).fit} == {x.digest for x in images[1:]}
    [pair] = [some for some in inseparable([*images, *scored]) if some[1:]]
    assert {x.path for x in pair} == {copy, images[0].path}


def test_new_frames_of_a_fixed_camera_are_no_copies(tmp_path):
    random = np.random.default_rng(0)
    scene = np.kron(random.uniform(30, 220, (8, 8)), np.ones((8, 8)))
    (tmp_path / "ok").mkdir()
    for number in range(200):
        levels = (scene + random.normal(0, 6, scene.shape)).astype(np.uint8)
        Image.fromarray(levels).save(tmp_path / f"ok/{number}.png")
    frames = labelled_images(tmp_path)
    assert not history_of(frames[:140]).fitted_among(frames[140:])


@given(learned=st.integers(0, 72), has_need=st.booleans())
def test_an_image_has_one_role_and_none_that_was_learned_validates(colours, learned, has_need):
    whole = split_images(colours)
    history = history_of([whole.fit[at * 5 % 72] for at in range(learned)])
    split = with_validation(whole, history, Need("A test") if has_need else None, True)
    roles = [*split.fit, *split.validation, *split.score]
    assert len(roles) == len(set(roles)) == 102 and set(split.labelled) == set(split.fit)
    assert not history.learned_among([*split.validation, *split.score])
    assert split.validation or not has_need


@pytest.mark.slow
def test_no_command_scores_what_trained_the_model_or_its_lots(vit_folder, photos, tmp_path):
    write_colours(data := tmp_path / "data", 30, seed=3)
    for file in list(data.glob("*/*.png")):
        file.rename(file.with_stem(f"lot{file.parent.name}{int(file.stem) // 3}_{file.stem}"))
    tuned = vitedge.finetune(vit_folder, data, tmp_path / "a", mode="probe", group_by="lot[^_]+")
    small = vitedge.compress(tmp_path / "a", data, tmp_path / "b", **QUICK)
    other = vitedge.compress(tmp_path / "a", data, tmp_path / "c", calibration=photos, **QUICK)
    held = tuned.data.scoring_images
    assert small.data.digest == other.data.digest == tuned.data.digest and held == 27
    scored = vitedge.evaluate(tmp_path / "b", data)
    assert (scored.images, scored.effective_images) == (held, held / 3)
    assert vitedge.compare(tmp_path / "a", tmp_path / "b", data).images == held

    write_colours(newer := tmp_path / "newer", 1, seed=4)
    assert vitedge.evaluate(tmp_path / "b", newer).images == 3
    for number, file in enumerate(data.glob("red/*.png")):  # other photos of the same lots
        shutil.copy(newer / "red/0.png", newer / "red" / f"{file.stem}_{number}.png")
    assert vitedge.evaluate(tmp_path / "b", newer).images == 3 + held / 3
    assert vitedge.evaluate(tmp_path / "b", newer, group_by="none").images == 33
