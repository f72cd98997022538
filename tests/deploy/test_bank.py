"""The parts of an anomaly model: its bank, its threshold, its tiles and its map."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage
from scipy.spatial.distance import cdist
from tiny import plate, write_plates

from vitedge.data.defects import synthetic_size, with_defects
from vitedge.data.folders import unlabelled_images
from vitedge.data.roles import hold_out_alike
from vitedge.deploy.bank import Bank, add_bank, described, features_from
from vitedge.deploy.onnx_file import write_onnx
from vitedge.models.framing import usual_preprocessing
from vitedge.models.loading import load_model
from vitedge.pipeline.anomaly_step import ASSURANCE, are_misfiled, conformal_threshold
from vitedge.runtime.backends.onnxruntime_backend import CpuSession
from vitedge.runtime.inputs.preprocessing import TILE_OVERLAP
from vitedge.runtime.inputs.tiles import Tiles
from vitedge.runtime.maps import MAX_REGIONS, AnomalyMap

FRAMING = usual_preprocessing((32, 32))


@pytest.fixture(scope="module")
def goods(plates):
    return unlabelled_images(plates / "train/good")


@pytest.mark.parametrize("source", ["vit_folder", "cnn_folder"])
def test_the_file_scores_each_patch_by_its_nearest_centre(request, goods, tmp_path, source):
    (model := load_model(request.getfixturevalue(source))).reset_head(["good", "defect"], "anomaly")
    engine, framing = (
        write_onnx(model, file := tmp_path / "x.onnx").engine,
        model.card.preprocessing,
    )
    bank, _ = add_bank(file, engine, goods, model.card)
    pixels = framing.apply(plate(1, (5, 5, 15, 15)))[None]
    [patches] = described(features := features_from(engine, pixels))
    expected = cdist(patches, bank.centres, "sqeuclidean").min(1)
    suspicion = bank.suspicion(bank.hidden(patches).relu()).relu()[:, 0].numpy()
    assert suspicion.argmax() % round(len(patches) ** 0.5) < 3  # where the defect is
    expected += suspicion
    found = CpuSession(file).outputs(pixels)
    assert found["map"].ravel() == pytest.approx(expected, abs=1e-5)
    assert found["score"][0] == pytest.approx(bank.scores(features), abs=1e-5)


def test_a_cnn_is_cut_after_its_last_block_of_stride_16():
    import timm

    from vitedge.models.importers import from_timm

    module = timm.create_model("resnet18").eval()
    (model := from_timm.convert(module, "resnet18")).reset_head(["good", "defect"], "anomaly")
    pixels = torch.randn(1, 3, 224, 224)
    [expected] = module.forward_intermediates(pixels, [3], intermediates_only=True)
    assert torch.allclose(model.network(pixels), expected, atol=1e-3)


def test_more_images_make_no_larger_bank(goods):
    def run(pixels):
        return torch.nn.functional.avg_pool2d(torch.from_numpy(pixels), 4)

    few, many = (Bank.fitted(run, each, FRAMING) for each in (goods * 2, goods * 10))
    assert len(few.centres) > 100 and len(many.centres) <= 4 * 8 * 8


@pytest.mark.parametrize(("count", "rate"), [(60, 0.05), (170, 0.05), (500, 0.01), (100, 0.2)])
def test_the_threshold_holds_its_rate_as_often_as_is_assured(count, rate):
    draws = np.random.default_rng(0).random((2000, count))
    rejected = np.array([1 - conformal_threshold(each, rate) for each in draws])
    assert (rejected <= rate).mean() > ASSURANCE - 0.03 and rejected.mean() > rate / 4


@given(st.integers(0, 999), st.integers(0, 45))
def test_outliers_are_taken_for_misfiled_even_if_many_hide_each_other(seed, misfiled):
    random = np.random.default_rng(seed)
    scores = np.append(random.normal(10, 1, 300), random.uniform(20, 40, misfiled))
    found = are_misfiled(scores)
    assert found[300:].all() and found[:300].sum() <= 4


@given(st.integers(0, 999), st.integers(1, 8))
def test_a_long_tail_of_good_parts_is_not_taken_for_misfiled(seed, misfiled):
    goods = np.random.default_rng(seed).gamma(4, size=300)
    assert (~are_misfiled(goods)).sum() >= 299
    scores = np.append(goods, [3 * goods.max()] * misfiled)
    assert scores[~are_misfiled(scores)].max() == goods.max()


def test_no_draw_of_good_parts_hides_a_defect_that_stands_apart():
    for seed in range(1000):
        goods = np.random.default_rng(seed).gamma(4, size=300)
        found = are_misfiled(np.append(goods, [3 * goods.max()] * (1 + seed % 8)))
        assert found[300:].all() and found[:300].sum() <= 1


def test_parts_that_all_score_the_same_are_not_misfiled():
    assert not are_misfiled(np.append(np.full(50, 0.1), 0.10001)).any()


@given(st.integers(0, 999))
def test_the_held_out_parts_have_their_share_of_the_highest_scores(goods, seed):
    named = [replace(image, group=str(at)) for at, image in enumerate(goods[:60])]
    scores = dict(zip(named, np.random.default_rng(seed).permutation(60), strict=True))
    _, held = hold_out_alike(named, 20, scores)
    assert len(held) == 20 and sum(scores[image] >= 51 for image in held) == 3


def test_photos_of_one_part_in_other_light_stay_together(tmp_path):
    random = np.random.default_rng(0)
    for part in range(40):
        blotches = random.integers(40, 200, (6, 6))
        for at in range(3):
            levels = (blotches + random.normal(0, 10, (6, 6))).astype(np.uint8)
            Image.fromarray(levels).resize((48, 48)).save(tmp_path / f"{part}-{at}.png")
    sides = hold_out_alike(unlabelled_images(tmp_path), 36)
    rest, held = ({image.path.stem.split("-")[0] for image in side} for side in sides)
    assert not rest & held and 36 <= len(sides[1]) < 45


def test_a_synthetic_defect_lies_in_the_region_and_has_about_its_size(tmp_path):
    write_plates(tmp_path, range(3), size=(400, 200))
    goods = {image.digest: image for image in unlabelled_images(tmp_path)}
    painted = with_defects([*goods.values()], replace(FRAMING, roi=(0.5, 0, 0.5, 1)), 48)
    assert {synthetic_size(image.class_name) for image in painted} == {6, 12, 25, 50}
    for image in painted:
        after, before = (np.array(FRAMING.decode(x.path)) for x in (image, goods[image.painted_on]))
        columns = np.flatnonzero((after != before).any((0, 2)))
        assert columns[0] >= 200 and np.ptp(columns) < 2 * synthetic_size(image.class_name)


@given(st.integers(8, 300), st.integers(8, 300), st.integers(16, 90))
def test_tiles_cover_the_frame_and_overlap(width, height, tile):
    picture = plate(0, size=(width, height))
    tiles = Tiles.of(picture, framing := replace(FRAMING, tile=tile))
    for starts, side in zip(np.array(tiles.corners).T, tiles.levels.shape[1::-1], strict=True):
        starts = np.unique(starts)
        assert starts[0] == 0 and starts[-1] == side - 32
        assert np.diff(starts).max(initial=0) <= 32 * (1 - TILE_OVERLAP)
    assert np.array_equal(tiles.middle(), framing.apply(picture))
    assert tiles.stitched([np.ones((4, 4))] * len(tiles.corners)).all()


@given(st.integers(0, 999))
def test_regions_are_those_of_scipy(seed):
    scores = np.random.default_rng(seed).random((9, 12), np.float32)
    found = AnomalyMap(scores, FRAMING.geometry((120, 45)), 0.85).regions()
    parts, count = ndimage.label(scores >= 0.85, np.ones((3, 3)))
    worst = ndimage.maximum(scores, parts, range(1, count + 1))
    boxes = [
        [10 * x.start, 5 * y.start, 10 * x.stop, 5 * y.stop] for y, x in ndimage.find_objects(parts)
    ]
    expected = sorted(zip(worst, boxes, strict=True), reverse=True)[:MAX_REGIONS]
    assert [(each["score"], each["box"]) for each in found] == expected
