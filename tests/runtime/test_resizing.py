"""Each filter, against the library that it stands for."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import vitedge
from vitedge.models.loading import load_model
from vitedge.runtime.inputs import preprocessing
from vitedge.runtime.inputs.images import camera_frame
from vitedge.runtime.inputs.preprocessing import FILTERS, PILLOW_FILTERS

sizes = st.tuples(st.integers(1, 300), st.integers(1, 300))


@pytest.fixture(autouse=True, scope="module")
def small_bands():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(preprocessing, "MANY_PIXELS", 1000)
        patch.setattr(preprocessing, "BAND_ROWS", 50)
        yield


def resized(picture, size, name):
    return preprocessing.resized(picture, size, name, (0, 0, *size))


def noise(size):
    return np.random.default_rng(size).integers(256, size=(*size[::-1], 3), dtype=np.uint8)


@pytest.mark.slow
@pytest.mark.parametrize("name", FILTERS)
@given(size=sizes, wanted=sizes)
def test_a_frame_in_any_layout_gets_the_very_pixels_of_its_file(name, size, wanted):
    rgb = noise(size)
    expected, bgr = resized(Image.fromarray(rgb), wanted, name), rgb[:, :, ::-1]
    if name in PILLOW_FILTERS:
        assert expected == Image.fromarray(rgb).resize(wanted, Image.Resampling[name.upper()])
    for levels, order in (
        (rgb, "rgb"),
        (bgr, "bgr"),
        (bgr.copy(), "bgr"),
        (np.dstack([bgr, bgr[..., 0]]), "bgr"),
    ):
        np.testing.assert_array_equal(
            resized(camera_frame(levels, order, None), wanted, name), expected
        )
    grey = resized(camera_frame(rgb[:, :, 0], "bgr", None), wanted, name)
    np.testing.assert_array_equal(grey, expected.getchannel(0))


@given(size=sizes, wanted=sizes)
def test_opencvs_filters_are_within_a_level_of_opencv(size, wanted):
    rgb, shrinks = noise(size), size[0] >= wanted[0] and size[1] >= wanted[1]
    flags = {"opencv-linear": cv2.INTER_LINEAR, "opencv-area": cv2.INTER_AREA}
    flags["opencv"] = cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR
    for name, flag in flags.items():
        ours = np.asarray(resized(Image.fromarray(rgb), wanted, name), int)
        assert np.abs(ours - cv2.resize(rgb, wanted, interpolation=flag)).max() <= 1


def test_the_fast_filter_is_bilinear_up_to_twice_the_size_and_still_averages_beyond():
    small, large = Image.fromarray(noise((64, 50))), Image.fromarray(noise((704, 320)))
    assert resized(small, (32, 32), "fast") == small.resize((32, 32), Image.Resampling.BILINEAR)
    samples = cv2.resize(np.asarray(large), (64, 64), interpolation=cv2.INTER_NEAREST_EXACT)
    means = samples.reshape(32, 2, 32, 2, 3).mean((1, 3))
    assert np.abs(np.asarray(resized(large, (32, 32), "fast")) - means).max() <= 0.5


@pytest.mark.parametrize("name", ["fast", "nearest", "bicubic"])
@given(size=sizes, left=st.integers(0, 19), top=st.integers(0, 9))
def test_a_part_is_that_of_the_whole(name, size, left, top):
    frame, box = camera_frame(noise(size), "bgr", None), (left, top, left + 11, top + 11)
    assert preprocessing.resized(frame, (30, 20), name, box) == resized(frame, (30, 20), name).crop(
        box
    )


@pytest.mark.slow
def test_a_chosen_filter_is_trained_with_stored_and_given_to_baselines(
    vit_folder, cnn_folder, colours, tmp_path
):
    vitedge.finetune(vit_folder, colours, tmp_path / "own", filter="fast", epochs=1)
    options = {"recipe": "int8", "baselines": [str(cnn_folder)], "analysis": False}
    results = vitedge.compress(tmp_path / "own", colours, tmp_path / "run", **options)
    for variant in results.variants:
        assert (
            load_model(tmp_path / "run" / variant.bundle).card.preprocessing.interpolation == "fast"
        )
        assert variant.top1 >= 90


def test_evaluate_scores_a_bundles_own_file_with_another_filter(made_for, colours, tmp_path):
    """Every other row and column is of another class, which only an average sees."""
    vitedge.pack(made_for("onnxruntime", "int8"), "python", tmp_path / "no checkpoint")
    (tmp_path / "data/red").mkdir(parents=True)
    levels = np.array(Image.open(colours / "val/red/0.png").resize((105, 105)))
    levels[1::3, 1::3] = 90, 90, 170
    Image.fromarray(levels).save(tmp_path / "data/red/0.png")
    top1 = {
        name: vitedge.evaluate(tmp_path / "no checkpoint", tmp_path / "data", filter=name).top1
        for name in (None, "opencv", "deepstream")
    }
    assert top1 == {None: 100, "opencv": 100, "deepstream": 0}
