"""A bundle must answer real files as the user's own code does, or the command says where not."""

import copy

import cv2
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file
from tiny import COLOURS, SIDE, scrambled, timm_vit
from torch import nn
from torch.nn.utils import prune
from torch.utils import data
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder

import vitedge
from vitedge import InputError

END = v1.Compose([v1.ToTensor(), v1.Normalize([0.5], [0.5])])
OWN = v1.Compose([v1.Resize((SIDE, SIDE)), END])
LABELS = list(COLOURS)


@pytest.fixture
def module(vit_folder):
    module = timm_vit(num_classes=3)
    module.load_state_dict(load_file(vit_folder / "model.safetensors"))
    return module


class Folds(nn.Module):
    def __init__(self, module, join):
        super().__init__()
        self.folds, self.join = nn.ModuleList([module, copy.deepcopy(module)]), join
        scrambled(self.folds[1].head, spread=0.3)

    def forward(self, pixels):
        return self.join(torch.stack([fold(pixels) for fold in self.folds]))

    def train(self, mode=True):
        super().train(mode)


def pruned(module):
    for layer in module.requires_grad_().modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            prune.l1_unstructured(layer, "weight", 0.3)
    return module


def softmax(logits):
    return logits.softmax(1)


MODULES = {
    "a mean of logits": (lambda m: Folds(m, lambda x: x.mean(0)), softmax),
    "a mean of softmaxes": (lambda m: Folds(m, lambda x: x.softmax(2).mean(0)), lambda x: x),
    "their sum": (lambda m: Folds(m, lambda x: x.softmax(2).sum(0)), lambda x: x / 2),
    "chances in another order": (
        lambda m: Folds(m, lambda x: x[0].softmax(1)[:, [2, 0, 1]]),
        lambda x: x,
    ),
    "a mean of sigmoids": (lambda m: Folds(m, lambda x: x.sigmoid().mean(0)), lambda x: x),
    "a pruned ViT": (pruned, softmax),
    "a pruned CNN": (lambda _: pruned(timm.create_model("test_resnet", num_classes=3)), softmax),
    "a fused FastViT": (
        lambda _: timm.utils.reparameterize_model(
            timm.create_model("fastvit_t8", num_classes=3, layers=[1] * 4).eval()
        ),
        softmax,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", MODULES)
def test_the_bundle_gives_the_modules_own_scores(kind, module, colours, tmp_path):
    make, as_chances = MODULES[kind]
    (given := make(module)).eval()
    vitedge.export_model(given, tmp_path, transform=OWN, labels=LABELS)
    files = sorted(colours.glob("val/*/[01].png"))
    expected = as_chances(given(torch.stack([OWN(Image.open(x)) for x in files]))).amax(1)
    found = [each.score for each in vitedge.predict(tmp_path, files)]
    assert found == pytest.approx(expected.tolist(), abs=1e-3)


class ByName(data.Dataset):
    """It keeps no path, so only the files that it opens can show what it does."""

    def __init__(self, folder, read, transform=OWN, classes=LABELS):
        self.file = lambda at: f"{folder}/{LABELS[at % 3]}/{at // 3}.png"
        self.read, self.transform, self.classes = read, transform, classes

    def __len__(self):
        return 24

    def __getitem__(self, at):
        return self.transform(self.read(self.file(at))), at % 3


class Numbered(ImageFolder):
    def find_classes(self, directory):
        return sorted(LABELS), {name: at for at, name in enumerate(LABELS)}


def test_targets_follow_a_data_sets_own_numbering(module, colours):
    found = vitedge.evaluate(module, Numbered(colours / "val", OWN))
    assert found.top1 > 90 and [each.label for each in found.classes] == LABELS


def test_a_resize_before_the_transform_is_read_from_the_files(module, colours, tmp_path):
    def read(file):
        return cv2.resize(cv2.imread(file), (SIDE, SIDE))[:, :, ::-1].copy()

    results = vitedge.export_model(
        module, tmp_path, precision="int8", calibration=ByName(colours / "val", read, END)
    )
    expected = torch.stack([END(read(str(colours / "val/red/0.png")))])
    found = vitedge.load_model(tmp_path).transform(Image.open(colours / "val/red/0.png"))
    assert (found - expected).abs().max() < 0.01 and not results.warnings


class ByBrightness(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, pixels):
        return self.module(pixels if pixels.max() > 1 else -pixels)


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (
            lambda m, f: (m, ByName(f, lambda x: Image.fromarray(cv2.imread(x))), {}),
            r"0\.png as BGR",
        ),
        (
            lambda m, f: (m, ByName(f, lambda x: Image.open(x).crop((0, 0, 20, 20))), {}),
            r"What the ByName for data does does not match.*0\.png",
        ),
        (
            lambda m, f: (m, ByName(f, Image.open, classes=sorted(LABELS)), {}),
            "folder 'red' have the target 0, which the bundle would call 'blue'",
        ),
        (lambda m, f: (m, Numbered(f, OWN), {"labels": sorted(LABELS)}), "the bundle would call"),
        (
            lambda m, f: (ByBrightness(m), f, {"labels": LABELS, "transform": OWN}),
            "same pixels|traced",
        ),
    ],
)
def test_where_they_part_is_named(make, said, module, colours):
    given, images, options = make(module, colours / "val")
    with pytest.raises(InputError, match=said):
        vitedge.evaluate(given, images, **options)


def test_a_stream_that_says_it_is_too_long_is_not_read(module):
    class Long(data.IterableDataset):
        def __len__(self):
            return 10**6

        def __iter__(self):
            raise AssertionError

    with pytest.raises(InputError, match="over 200,000"):
        vitedge.evaluate(module, Long())
