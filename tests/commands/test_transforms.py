"""A transform, read from what it does, against the transform itself on other pictures."""

import cv2
import numpy as np
import pytest
import timm
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from letterboxes import LETTERBOXES
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import v2

from vitedge import InputError
from vitedge.commands.objects.transforms import Transform, Trial, check_pixels, levels_apart
from vitedge.models.framing import usual_preprocessing

NORMALISE = v1.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
END = v1.ToTensor(), NORMALISE
NOISE = np.random.default_rng(1).integers(256, size=(20, 30, 3), dtype=np.uint8)
PICTURES = [Image.fromarray(NOISE).resize(size) for size in ((151, 90), (77, 130), (40, 40))]


def reading(function):
    transform = Transform(function)
    ours = transform.read().applied_to(usual_preprocessing((8, 8)))
    return ours, max(levels_apart(ours, each, transform(each)) for each in PICTURES)


@settings(max_examples=8)
@given(side=st.integers(16, 64), margin=st.integers(0, 12), resample=st.sampled_from([0, 1, 2, 3]))
def test_a_resize_and_a_crop_are_read_exactly(side, margin, resample):
    steps = v1.Resize(side + margin, resample), v1.CenterCrop(side)
    ours, apart = reading(v1.Compose([*steps, *END]))
    assert (
        apart < 1e-3 and ours.resize == (side + margin,) * 2 and ours.mean == (0.485, 0.456, 0.406)
    )


@pytest.mark.parametrize(
    "function",
    [
        v1.Compose([v1.Resize((24, 40)), v1.ToTensor()]),
        v1.Compose([v1.Resize((48, 40)), v1.CenterCrop(32), *END]),
        timm.data.create_transform(224, crop_pct=0.875, interpolation="bicubic"),
        timm.data.create_transform((3, 32, 48), crop_pct=0.9),
        timm.data.create_transform(32, crop_pct=1, crop_mode="border"),
        transformers.CLIPImageProcessorPil(size={"shortest_edge": 39}, crop_size=32),
        lambda image: torch.tensor(np.array(image.resize((32, 32)))).permute(2, 0, 1) / 127.5 - 1,
        *LETTERBOXES.values(),
        lambda image: {"image": np.asarray(image.resize((32, 32)), np.float32)},
    ],
)
def test_any_librarys_transform_is_read_exactly(function):
    assert reading(function)[1] < 1e-2


def test_one_that_works_on_tensors_or_in_grey_is_read_within_rounding():
    on_tensors = v2.Compose([v2.ToDtype(torch.float32, scale=True), v2.Resize((32, 32)), NORMALISE])
    grey = v1.Compose([v1.Grayscale(), v1.Resize((32, 32)), v1.ToTensor(), v1.Normalize(0.4, 0.2)])
    assert reading(on_tensors)[1] < 0.5 and reading(grey)[1] < 0.5


@pytest.mark.parametrize(
    "function",
    [
        v1.Compose([v1.ToTensor(), v1.Resize((32, 32), antialias=False)]),
        lambda image: cv2.resize(np.asarray(image), (32, 32)) / 255,
        lambda image: cv2.resize(np.asarray(image), (32, 32), interpolation=cv2.INTER_AREA) / 255,
    ],
)
def test_one_that_resizes_as_opencv_does_is_read_within_rounding(function):
    assert reading(function)[1] < 0.5


def test_one_that_resizes_only_the_shorter_side_is_read_for_square_images():
    transform = Transform(v1.Compose([v1.Resize(32, 3), *END]))
    ours = transform.read().applied_to(usual_preprocessing((8, 8)))
    assert levels_apart(ours, PICTURES[2], transform(PICTURES[2])) < 1e-3


def flip_now_and_then(image):
    return v1.ToTensor()(v1.RandomHorizontalFlip()(image))


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (v1.Compose([v1.RandomResizedCrop(32), *END]), "RandomResizedCrop"),
        (v1.Compose([v1.Resize((32, 32)), v1.RandomErasing(0.001), *END]), "RandomErasing"),
        (v2.Compose([v2.ColorJitter(0.1), *END]), "ColorJitter"),
        (timm.data.create_transform(32, is_training=True), "RandomResizedCropAndInterpolation"),
        (flip_now_and_then, "flip_now_and_then"),
    ],
)
def test_a_random_augmentation_is_refused_by_name(function, name):
    torch.manual_seed(0)
    with pytest.raises(InputError, match=f"random augmentation, {name},"):
        Transform(function).read()


@pytest.mark.parametrize(
    ("steps", "said"),
    [
        ([v1.Pad(9), v1.Resize((32, 32)), *END], r"\(Pad, Resize.*levels of 255"),
        ([v1.Grayscale(3), v1.Resize((32, 32)), *END], "Grayscale.*levels of 255"),
        ([v1.ToTensor(), v1.Resize((32, 32), 3, antialias=False)], "levels of 255"),
        ([v1.Resize(32), *END], "gives 32 x 53 px"),
        ([v1.Resize((32, 32)), *END, lambda x: x.flip(0)], "as BGR"),
        ([v1.Resize((32, 32))], "does not turn an image into a tensor"),
    ],
)
def test_a_mismatch_is_refused_by_name(steps, said):
    transform = Transform(v1.Compose(steps))
    with pytest.raises(InputError, match=said):
        ours = transform.read().applied_to(usual_preprocessing((32, 32)))
        check_pixels(ours, [Trial("a.png", PICTURES[0], transform(PICTURES[0]))], transform.name)
