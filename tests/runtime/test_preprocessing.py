import json
from dataclasses import asdict, replace

import numpy as np
import pytest
import timm
import torchvision
import transformers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from vitedge.models.importers import from_timm, from_torchvision, from_transformers
from vitedge.models.loading import load_model
from vitedge.runtime.inputs.preprocessing import Letterbox, Preprocessing
from vitedge.support.messages import InputError

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
PHOTO_SIZES = [(500, 375), (333, 501), (224, 224), (97, 60)]
sides = st.integers(12, 150)


def noise(width, height):
    random = np.random.default_rng(0)
    return Image.fromarray(random.integers(0, 256, (height, width, 3), dtype=np.uint8))


def assert_same(ours, theirs):
    assert ours.dtype == np.float32
    np.testing.assert_allclose(ours, np.asarray(theirs), rtol=0, atol=1e-5)


def from_timm_config(config):
    ours = from_timm.preprocessing_of(config, config["input_size"][1:])
    return ours, timm.data.create_transform(**timm.data.resolve_data_config(config))


def assert_matches_processor(source):
    ours, _ = from_transformers.preprocessing_of(*from_transformers.find_processor(str(source)))
    processor = transformers.AutoImageProcessor.from_pretrained(source, backend="pil")
    for size in PHOTO_SIZES:
        assert_same(ours.apply(noise(*size)), processor(noise(*size))["pixel_values"][0])
    return ours


@pytest.mark.parametrize(
    ("name", "mean", "std"),
    [
        ("vit_base_patch16_224.orig_in21k_ft_in1k", (0.5,) * 3, (0.5,) * 3),
        ("deit_tiny_patch16_224.fb_in1k", IMAGENET_MEAN, IMAGENET_STD),
        ("mobilenetv3_large_100.ra_in1k", IMAGENET_MEAN, IMAGENET_STD),
    ],
)
def test_published_timm_models_get_timms_tensors(name, mean, std):
    ours, theirs = from_timm_config(timm.get_pretrained_cfg(name).to_dict())
    assert (ours.mean, ours.std) == (mean, std)
    for size in PHOTO_SIZES:
        assert_same(ours.apply(noise(*size)), theirs(noise(*size)))


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
@pytest.mark.parametrize("input_size", [(3, 32, 32), (3, 24, 40)])
@given(
    width=sides,
    height=sides,
    crop_pct=st.sampled_from([0.875, 0.9, 1.0, 1.15]),
    interpolation=st.sampled_from(["bilinear", "bicubic"]),
)
def test_any_framing_gives_timms_tensors(
    crop_mode, input_size, width, height, crop_pct, interpolation
):
    ours, theirs = from_timm_config(
        {
            "input_size": input_size,
            "crop_mode": crop_mode,
            "crop_pct": crop_pct,
            "interpolation": interpolation,
            "mean": IMAGENET_MEAN,
            "std": IMAGENET_STD,
        }
    )
    assert_same(ours.apply(noise(width, height)), theirs(noise(width, height)))


def test_torchvision_models_get_torchvisions_tensors():
    published = torchvision.models.SqueezeNet1_1_Weights.DEFAULT
    module = torchvision.models.squeezenet1_1()
    model = from_torchvision.convert(module, "torchvision:squeezenet1_1", published, 1000)
    for size in PHOTO_SIZES:
        image = noise(*size)
        assert_same(model.card.preprocessing.apply(image), published.transforms()(image))


@pytest.mark.pretrained
def test_googles_vit_gets_its_processors_tensors():
    ours = assert_matches_processor("google/vit-base-patch16-224")
    assert (ours.mean, ours.std, ours.mode) == ((0.5,) * 3, (0.5,) * 3, "squash")


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("DeiT", {"image_mean": IMAGENET_MEAN, "image_std": IMAGENET_STD}),
        ("Bit", {"size": {"shortest_edge": 256}}),
        ("ViT", {"size": {"height": 32, "width": 48}, "do_normalize": False}),
        ("ViT", {"rescale_factor": 1 / 127.5, "image_mean": 1.0, "image_std": 1.0}),
        ("ViT", {"do_rescale": False, "image_mean": [120] * 3, "image_std": [60] * 3}),
    ],
)
def test_saved_processors_give_the_same_tensors(tmp_path, kind, options):
    getattr(transformers, f"{kind}ImageProcessor")(**options).save_pretrained(tmp_path)
    assert_matches_processor(tmp_path)


def test_a_missing_processor_is_not_guessed(tmp_path):
    transformers.ViTConfig(architectures=["ViTModel"]).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"preprocessor_config\.json"):
        load_model(tmp_path)


PLAIN = Preprocessing((224, 224), (256, 256), "cover", "bicubic", (0.5,) * 3, (0.5,) * 3)


def test_pure_red_peaks_in_channel_zero(tmp_path):
    Image.new("RGB", (40, 30), "red").save(tmp_path / "red.png")
    assert PLAIN.load(tmp_path / "red.png").mean((1, 2)).tolist() == [1, -1, -1]


def test_the_record_survives_json():
    assert Preprocessing.from_dict(json.loads(json.dumps(asdict(PLAIN)))) == PLAIN


def test_another_resolution_keeps_the_crop_share():
    smaller = PLAIN.at_size(112, 56)
    assert smaller.resize == (128, 64)
    assert smaller.apply(noise(90, 70)).shape == (3, 112, 56)


@given(
    size=st.tuples(st.integers(60, 200), st.integers(60, 200)),
    mode=st.sampled_from(["squash", "cover", "contain"]),
    resize=st.sampled_from([(48, 48), (56, 56), (48, 64)]),
    roi=st.sampled_from([None, (0.25, 0.1, 0.6, 0.8), (5, 9, 50, 44)]),
    bars_first=st.booleans(),
)
def test_a_map_is_laid_back_on_the_pixels_that_it_came_from(size, mode, resize, roi, bars_first):
    """Each pixel's red and green say where it is, and its blue that it is no padding."""
    framing = Preprocessing((48, 48), resize, mode, "bilinear", (0, 0, 0), (1, 1, 1), roi=roi)
    framing = replace(framing, letterbox=Letterbox(bars_first=bars_first))
    places = np.stack([*np.meshgrid(*map(np.arange, size)), np.full(size[::-1], 255)])
    pixels = 255 * framing.apply(Image.fromarray(places.transpose(1, 2, 0).astype(np.uint8)))
    geometry = framing.geometry(size)
    *found, blue = (geometry.lay_back(plane, np.nan) for plane in pixels)
    is_seen = blue > 254.5
    (left, top, right, bottom), outside = geometry.region, np.ones(is_seen.shape, bool)
    outside[top:bottom, left:right] = False
    assert is_seen.sum() > 0.15 * (~outside).sum() and np.isnan(blue[outside]).all()
    for laid, expected in zip(found, places, strict=False):
        assert abs(np.mean((laid - expected)[is_seen])) < 0.6
        assert np.abs(laid - expected)[is_seen].max() < 4
