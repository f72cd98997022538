"""Masks as people have them all give the same classes, and doubtful ones are refused."""

import json
import re
import shutil
from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as coco
from tiny import SCENE_CLASSES, scene, write_scenes

from vitedge import InputError
from vitedge.data.class_masks import read_classes
from vitedge.data.layouts import parts_of, unlabelled_part
from vitedge.data.roles import scoring_images
from vitedge.models.card import Source, new_card
from vitedge.models.framing import Framing, usual_preprocessing
from vitedge.runtime.maps import with_palette
from vitedge.training.pixels import class_shares
from vitedge.training.settings import Training, View

SEEDS = range(4)
COLOURS = np.zeros((256, 3), np.uint8)
COLOURS[[0, 1, 2, 255]] = (9, 9, 9), (128, 64, 128), (0, 0, 142), (0, 0, 0)


def in_colour(mask):
    return Image.fromarray(COLOURS[mask])


def by_table(values):
    return lambda mask: Image.fromarray(np.choose(mask.clip(0, 3), values).astype(np.uint8))


def read(folder):
    images = sorted(scoring_images(folder), key=lambda image: image.path.stem)
    return images[0].legend.names, [read_classes(image.mask) for image in images]


@pytest.mark.parametrize(
    ("as_stored", "name", "table"),
    [
        (Image.fromarray, "classes.txt", "ground\r\ndisc \r\nbar\r\n\r\n"),
        (with_palette, "classes.txt", "\ufeffground\ndisc\nbar"),
        (lambda x: Image.fromarray(x).convert("RGB"), "classes.txt", "0 ground\n1 disc\n2 bar"),
        (lambda x: Image.fromarray(x.astype(np.uint16)), "classes.txt", "ground\ndisc\nbar"),
        (by_table([0, 128, 255, 7]), "classes.txt", "ground: 0\ndisc=128\nbar, 255\nignore: 7"),
        (in_colour, "classes.txt", "9 9 9 ground\n128 64 128\tdisc\n0 0 142 bar\n0 0 0 Void"),
        (
            in_colour,
            "labelmap.txt",
            "# a\nground:9,9,9::\ndisc:128,64,128::\nbar:0,0,142::\nvoid:0,0,0::",
        ),
        (
            lambda x: in_colour(x).quantize(),
            "class_dict.csv",
            "name,r,g,b\nground, 9, 9, 9\ndisc,128,64,128\nbar,0,0,142\nvoid,0,0,0\n",
        ),
    ],
)
def test_each_form_gives_the_same_classes(tmp_path, as_stored, name, table):
    write_scenes(tmp_path, SEEDS, as_stored)
    (tmp_path / name).write_bytes(table.encode())
    names, masks = read(tmp_path)
    assert names == SCENE_CLASSES
    assert np.array_equal(masks, [scene(seed)[1] for seed in SEEDS])


@pytest.mark.parametrize(
    ("as_stored", "table", "names"),
    [
        (by_table([0, 255, 0, 0]), None, ("background", "object")),
        (by_table([0, 255, 0, 0]), "disc", ("background", "disc")),
        (by_table([0, 1, 0, 0]), "type 1\ntype 2", ("type 1", "type 2")),
        (lambda x: Image.fromarray(x == 1), None, ("background", "object")),
        (
            lambda x: Image.fromarray(COLOURS[np.where(x == 1, 1, 255)]),
            None,
            ("background", "object"),
        ),
    ],
)
def test_a_lone_object_is_class_1(tmp_path, as_stored, table, names):
    write_scenes(tmp_path, SEEDS, as_stored)
    if table:
        (tmp_path / "classes.txt").write_text(table)
    found, masks = read(tmp_path)
    assert found == names and np.array_equal(masks, [scene(seed)[1] == 1 for seed in SEEDS])


def test_255_beside_other_classes_is_ignored(tmp_path):
    write_scenes(tmp_path, SEEDS)
    names, masks = read(tmp_path)
    assert names == ("0", "1", "2") and np.array_equal(masks[0], scene(0)[1])


def test_sides_may_lie_inside_the_two_folders(scenes, tmp_path):
    for side, name in (("train", "training"), ("val", "validation")):
        shutil.copytree(scenes / side / "images", tmp_path / "images" / name)
        shutil.copytree(scenes / side / "masks", tmp_path / "annotations" / name)
    assert [len(part.read()) for part in parts_of(tmp_path)] == [60, 24]


def test_masks_never_calibrate(scenes):
    assert len(unlabelled_part(scenes / "val", "--calibration").read()) == 24


def saved(values, name="0.png", **options):
    return lambda data: Image.fromarray(values).save(data / "masks" / name, **options)


def all_as(as_stored, table=None):
    def spoil(data):
        write_scenes(data, SEEDS, as_stored)
        (data / "classes.txt").write_text(table) if table else (data / "classes.txt").unlink()

    return spoil


def one_and_255(data):
    all_as(by_table([0, 1, 0, 0]))(data)
    by_table([0, 255, 0, 0])(scene(2)[1]).save(data / "masks/2.png")


def instances(data):
    (data / "classes.txt").unlink()
    write_scenes(data, range(6))
    for seed in range(6):
        saved(np.resize(np.arange(seed + 2, dtype=np.uint8), (48, 64)), f"{seed}.png")(data)


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (saved(scene(0)[1], "lost.png"), "lost.png has no image"),
        (saved(scene(0)[1][:40]), "0.png is 64 x 40 px"),
        (saved(scene(0)[1], format="JPEG"), "0.png is a JPEG"),
        (saved(scene(0)[1], "0_mask.png"), "go by one name"),
        (saved(scene(0)[1] + 7), "0.png has the value 6, which no class"),
        (lambda data: (data / "masks/1.png").write_text("?"), "1.png cannot be read"),
        (all_as(in_colour), "has the colour 128, 64, 128"),
        (all_as(in_colour, "ground 9 9 9\ndisc 128 64 128\nvoid 0 0 0"), "colour 0, 0, 142"),
        (all_as(by_table([0, 128, 255, 0])), "has the value 128"),
        (all_as(by_table([0, 255, 0, 0]), "a\nb\nc"), "could be an object, or pixels to ignore"),
        (one_and_255, "2.png has the value 255, which could be an object"),
        (lambda data: (data / "masks/1.png").unlink(), "has no mask (1 such)"),
        (instances, "does not take instance masks"),
        (all_as(Image.fromarray, "a\nb\na"), "repeats itself"),
    ],
)
def test_bad_masks_are_named(tmp_path, spoil, said):
    write_scenes(tmp_path, SEEDS)
    (tmp_path / "classes.txt").write_text("\n".join(SCENE_CLASSES))
    spoil(tmp_path)
    with pytest.raises(InputError, match=re.escape(said)):
        read(tmp_path)


def write_coco(folder, outlines):
    folder.mkdir(exist_ok=True)
    scene(0)[0].save(folder / "a.jpg")
    record = {
        "images": [{"id": 5, "file_name": "a.jpg", "width": 64, "height": 48}],
        "annotations": [{"image_id": 5, "bbox": [0, 0, 1, 1], **each} for each in outlines],
        "categories": [{"id": at, "name": name} for at, name in ((0, "all"), (9, "b"), (3, "a"))],
    }
    (folder / "_annotations.coco.json").write_text(json.dumps(record))


def test_coco_polygons_and_runs(tmp_path):
    expected, inner = np.zeros((48, 64), np.uint8), np.zeros((48, 64), np.uint8, order="F")
    inner[12:16, 14:18] = 1
    expected[10:30, 10:40], expected[inner > 0], expected[2:7, 0] = 2, 1, 255
    packed = coco.encode(inner)
    write_coco(
        tmp_path,
        [
            {"category_id": 3, "segmentation": packed | {"counts": packed["counts"].decode()}},
            {"category_id": 9, "segmentation": [[10, 10, 40, 10, 40, 30, 10, 30]]},
            {
                "category_id": 9,
                "iscrowd": 1,
                "segmentation": {"size": [48, 64], "counts": [2, 5, 3065]},
            },
        ],
    )
    names, [mask] = read(tmp_path)
    assert names == ("background", "a", "b") and np.array_equal(mask, expected)


def test_an_image_that_coco_does_not_list_is_refused(tmp_path):
    write_coco(tmp_path, [{"category_id": 9, "segmentation": [[10, 10, 40, 10, 40, 30]]}])
    scene(1)[0].save(tmp_path / "good.jpg")
    with pytest.raises(InputError, match=r"good\.jpg is not in .* list it with no outline"):
        read(tmp_path)


def test_boxes_are_refused(tmp_path):
    write_coco(tmp_path / "coco", [{"category_id": 3, "segmentation": []}])
    write_scenes(tmp_path / "yolo", SEEDS)
    shutil.rmtree(tmp_path / "yolo/masks")
    (tmp_path / "yolo/labels").mkdir()
    (tmp_path / "yolo/labels/0.txt").write_text("0 0.5 0.5 0.1 0.1")
    for folder in ("coco", "yolo"):
        with pytest.raises(InputError, match="does not take boxes"):
            read(tmp_path / folder)


@given(
    st.integers(0, 50),
    st.sampled_from(["squash", "crop:0.8", "pad", 30]),
    st.sampled_from([None, (0.1, 0.1, 0.8, 0.9)]),
    st.sets(st.sampled_from(["flip", "flip_vertical", "turn", "crop", "zoom"])),
)
def test_a_mask_moves_with_its_image(scenes, number, resize, roi, kinds):
    framing = Framing(roi, tile=resize) if resize == 30 else Framing(roi, resize)
    framing = framing.applied_to(usual_preprocessing((40, 56)))
    card = new_card(3, [*SCENE_CLASSES], framing, Source(name="any", sha256=""))
    view, settings = View(first_of(scenes), number), Training(augment=tuple(kinds))
    red, _, blue = np.asarray(framing.framed(view.picture(framing, settings))).transpose(2, 0, 1)
    _, disc, bar = class_shares(view, card, settings, framing.size).numpy()
    assert ((red > 165) != disc).mean() < 0.04 and ((blue > 165) != bar).mean() < 0.04


@cache
def first_of(scenes):
    return scoring_images(scenes)[0]
