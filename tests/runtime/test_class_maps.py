"""From logits to a class for each pixel."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.nn import functional

from vitedge.models.framing import Framing, usual_preprocessing
from vitedge.runtime import maps
from vitedge.runtime.inputs.tiles import Tiles

FRAMING = usual_preprocessing((32, 32))


@given(st.integers(0, 999), st.integers(1, 90), st.integers(1, 90), st.sampled_from([500, 10**6]))
def test_classes_are_the_argmax_of_bilinear_logits(seed, width, height, at_once):
    logits = np.random.default_rng(seed).normal(size=(4, 6, 9)).cumsum(2).astype(np.float32)
    enlarged = functional.interpolate(torch.tensor(logits)[None], (height, width), mode="bilinear")[
        0
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(maps, "VALUES_AT_ONCE", at_once)
        found = maps.ClassMap(logits, FRAMING.geometry((width, height))).levels()
    assert (enlarged.amax(0) - enlarged.gather(0, torch.tensor(found).long()[None])).max() < 1e-4


def test_what_a_crop_leaves_out_has_no_class_and_bars_take_no_room():
    logits = np.stack([np.zeros((4, 4)), np.arange(16).reshape(4, 4) - 7.5])
    cropped, padded = (
        maps.ClassMap(logits, Framing(resize=x).applied_to(FRAMING).geometry((40, 20))).levels()
        for x in ("crop", "pad")
    )
    assert np.flatnonzero(cropped[0] != 255).tolist() == [*range(10, 30)]
    assert not padded[:5].any() and (padded[-5:] == 1).all()


def test_the_palette_is_that_of_pascal_voc():
    picture = maps.with_palette(np.array([[0, 1, 2, 15, 255]], np.uint8)).convert("RGB")
    expected = [[0, 0, 0], [128, 0, 0], [0, 128, 0], [192, 128, 128], [224, 224, 192]]
    assert np.array(picture)[0].tolist() == expected


@given(st.integers(32, 200), st.integers(32, 200))
def test_blended_tiles_give_back_the_frame(width, height):
    ramp = np.add.outer(np.arange(height), np.arange(width)) // 2
    tiles = Tiles.of(Image.fromarray(ramp.astype(np.uint8)), replace(FRAMING, tile=32))
    own = [tiles.at(*corner)[..., 0][None].astype(np.float32) for corner in tiles.corners]
    assert np.allclose(tiles.blended(own)[0, ::2, ::2], ramp, atol=1e-3)
