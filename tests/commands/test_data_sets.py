"""A module and its data as Python has them, against the same weights and images on disk."""

import inspect
import json
import tracemalloc
from pathlib import Path

import nbclient
import nbformat
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from sklearn.metrics import f1_score
from tiny import COLOURS, SIDE, error, timm_vit
from torch.utils import data
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder

import vitedge
from vitedge import InputError
from vitedge.commands.arguments import Inputs

END = v1.ToTensor(), v1.Normalize([0.5], [0.5])
OWN = v1.Compose([v1.Resize(35, v1.InterpolationMode.BICUBIC), v1.CenterCrop(SIDE), *END])
QUICK = {"baselines": ["none"], "analysis": False}
LABELS = list(COLOURS)


@pytest.fixture(scope="module")
def module(vit_folder):
    module = timm_vit(num_classes=3)
    module.load_state_dict(load_file(vit_folder / "model.safetensors"))
    return module


class Photos(data.Dataset):
    """As people write one. Its targets are the model's outputs."""

    def __init__(self, folder, transform=None):
        self.paths, self.transform = sorted(folder.glob("*/*.png")), transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        image = Image.open(self.paths[index]).convert("RGB")
        return self.transform(image) if self.transform else image, LABELS.index(
            self.paths[index].parent.name
        )


class Normalising(Photos):
    def __getitem__(self, index):
        image, target = super().__getitem__(index)
        return v1.Compose(END)(image), target


class Stream(data.IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return self.items()


def tensors(folder, transform=OWN):
    pixels, targets = zip(*Photos(folder, transform), strict=True)
    return data.TensorDataset(torch.stack(pixels), torch.tensor(targets))


def collate(items):
    return torch.stack([OWN(image) for image, _ in items]), [target for _, target in items]


@pytest.mark.slow
def test_a_module_and_its_loaders_give_the_bundle_of_the_same_files(
    module, vit_folder, colours, tmp_path
):
    on_disk = vitedge.compress(vit_folder, colours, tmp_path / "disk", **QUICK)
    augmented = v1.Compose([v1.RandomResizedCrop(SIDE), *END])
    train = data.DataLoader(Photos(colours / "train", augmented), 8, shuffle=True)
    pair = train, data.DataLoader(ImageFolder(colours / "val", OWN), 4)
    train.dataset.classes = LABELS
    with pytest.raises(InputError, match="number their classes differently"):
        vitedge.compress(module, pair, tmp_path / "python", **QUICK)
    pair = train, data.DataLoader(Photos(colours / "val", OWN), 4)
    results = vitedge.compress(module, pair, tmp_path / "python", **QUICK)
    assert [x.sha256 for x in results.variants] == [x.sha256 for x in on_disk.variants]
    ours, theirs = (
        json.loads((tmp_path / x / "bundle/manifest.json").read_text()) for x in ("python", "disk")
    )
    assert all(ours[key] == theirs[key] for key in ("labels", "preprocessing", "fitted_on"))
    assert results.data.digest == on_disk.data.digest and results.warnings == on_disk.warnings
    assert train.dataset.transform is augmented and "<VisionTransformer>" in results.command
    assert results.verdict in " ".join(str(results).split()) and len(repr(results)) < 1000
    assert "<table>" in (page := results._repr_html_()) and "data:image/svg+xml" in page

    loaded, pixels = vitedge.load_model(tmp_path / "python"), tensors(colours / "val").tensors[0]
    said = [
        each.label for each in vitedge.predict(tmp_path / "python", Photos(colours / "val").paths)
    ]
    assert [loaded.labels[at] for at in loaded(pixels).argmax(1)] == said
    assert torch.allclose(loaded.transform(Photos(colours / "val")[0][0]), pixels[0], atol=1e-6)
    assert (
        error(vitedge.load_model(tmp_path / "python/variants/original")(pixels), module(pixels))
        < 1e-3
    )
    assert vitedge.evaluate(loaded, colours).top1 == results.variant(results.chosen).top1


FORMS = {
    "tensors and their transform": lambda folder: (tensors(folder), {"transform": OWN}),
    "tensors alone": lambda folder: (tensors(folder), {}),
    "plain images": lambda folder: (list(Photos(folder)), {"transform": OWN}),
    "a collate function": lambda folder: (
        data.DataLoader(Photos(folder), 4, collate_fn=collate),
        {},
    ),
    "a stream of dictionaries": lambda folder: (
        Stream(lambda: ({"pixel_values": x, "labels": y} for x, y in Photos(folder, OWN))),
        {"mean": [0.5], "std": [0.5]},
    ),
    "joined subsets": lambda folder: (
        data.ConcatDataset(data.random_split(Photos(folder, OWN), [10, 20])),
        {},
    ),
    "a transform that only resizes": lambda folder: (
        Normalising(folder, v1.Compose(OWN.transforms[:2])),
        {"transform": OWN},
    ),
    "a folder": lambda folder: (folder, {"transform": OWN, "labels": LABELS}),
}


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_data_is_scored_on_the_users_own_pixels(form, module, colours):
    given, options = FORMS[form](colours / "val")
    found = vitedge.evaluate(
        module,
        given,
        metric=lambda y_true, y_score: y_score[np.arange(len(y_true)), y_true].mean(),
        **options,
    )
    pixels, truth = tensors(colours / "val").tensors
    expected = module(pixels).softmax(1)[torch.arange(30), truth].mean()
    assert (found.images, found.accuracy) == (30, pytest.approx(100 * float(expected), abs=1e-3))


def test_a_sampler_picks_the_images_and_a_function_is_the_metric(module, colours):
    photos, chosen = Photos(colours / "val", OWN), [1, 5, 12, 13, 25, 29]
    loader = data.DataLoader(photos, 2, sampler=data.SubsetRandomSampler(chosen))
    weights = {
        name: -each if name.startswith("head") else each
        for name, each in module.state_dict().items()
    }

    def macro_f1(y_true, y_pred):
        return f1_score(y_true, y_pred, average="macro")

    found = vitedge.evaluate(module, loader, weights=weights, metric=macro_f1)
    pixels, truth = tensors(colours / "val")[chosen]
    assert found.images == 6 and found.metric == "your macro_f1"
    assert found.accuracy == pytest.approx(100 * macro_f1(truth, module(pixels).argmin(1)))


def test_any_sampler_picks_the_images_and_the_training_loader_may_do_anything(module, colours):
    photos, mixed = Photos(colours / "val", OWN), lambda batch: 1 / 0
    train = data.DataLoader(
        Photos(colours / "train", v1.Compose([v1.Resize((9, 9)), *END])), 4, collate_fn=mixed
    )
    ways = (
        {"sampler": np.arange(5)},
        {"sampler": torch.arange(5)},
        {"batch_sampler": [[1, 2, 3], [8, 9]]},
    )
    for way in ways:
        given = Inputs.of(module, (train, data.DataLoader(photos, **way)), {"transform": None})
        assert [len(part.read()) for part in given.data()] == [72, 5]


def test_a_bundle_is_scored_as_it_is_and_targets_are_its_outputs(vit_folder, colours, tmp_path):
    wrong = {"size": 8, "mean": [1.0, 0.0, 1.0], "std": [1.0, 0.1, 1.0]}
    vitedge.export_model(vit_folder, tmp_path, **wrong, labels=["2", "0", "1"], precision="int8")
    photos = Photos(colours / "val", OWN)
    found = vitedge.evaluate(tmp_path, photos)
    said = [each.index for each in vitedge.predict(tmp_path, photos.paths)]
    assert found.top1 == pytest.approx(
        100 * np.mean(said == np.array([target for _, target in photos]))
    )
    assert 0 < found.top1 < 100 and any("with the mean 1" in each for each in found.warnings)


class IsRed(data.Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        pixels, target = self.inner[index]
        return pixels, int(self.inner.classes[target] == "red")


def test_targets_that_were_mapped_do_not_take_the_names_of_the_folders(module, colours):
    given = IsRed(ImageFolder(colours / "val", OWN))
    assert Inputs.of(module, given, {"transform": None}).target_names() == ["0", "1"]
    negatives = Inputs.of(
        module, data.Subset(given, range(5)), {"transform": None, "labels": ["red"]}
    )
    assert {image.class_name for image in negatives.data()[1].read()} == {"not red"}


def test_finetuning_keeps_the_order_of_the_targets_and_the_transform(colours, tmp_path):
    whole = Photos(colours / "train", OWN)
    whole.classes = LABELS
    vitedge.finetune(timm_vit(num_classes=0), whole, tmp_path, mode="probe")
    loaded, (pixels, truth) = vitedge.load_model(tmp_path), tensors(colours / "val").tensors
    assert loaded.labels == LABELS and (loaded(pixels).argmax(1) == truth).float().mean() > 0.9
    assert torch.allclose(loaded.transform(Photos(colours / "val")[0][0]), pixels[0], atol=1e-6)


def test_a_transform_is_checked_even_where_there_are_no_images(module, tmp_path):
    with pytest.raises(InputError, match=r"\(Pad, .* on a drawn picture"):
        vitedge.export_model(module, tmp_path, transform=v1.Compose([v1.Pad(5), OWN]))
    assert not vitedge.export_model(module, tmp_path, transform=OWN).warnings


def test_memory_does_not_grow_with_the_images(module):
    def peak(count):
        def items():
            for seed in range(count):
                yield (
                    np.random.default_rng(seed).integers(256, size=(96, 96, 3), dtype=np.uint8),
                    seed % 3,
                )

        tracemalloc.start()
        Inputs.of(module, Stream(items), {"transform": None})
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    few = peak(20)
    assert peak(220) - few < 200 * 96 * 96 * 3 / 10


class Sharpened(Photos):
    def __getitem__(self, index):
        pixels, target = super().__getitem__(index)
        return pixels * 1.2, target


class AsOpenCvReads(Photos):
    def __getitem__(self, index):
        flipped = np.array(Image.open(self.paths[index]))[..., ::-1]
        return self.transform(Image.fromarray(flipped)), 0


class Noisy(Photos):
    def __getitem__(self, index):
        pixels, target = super().__getitem__(index)
        return pixels + torch.rand(1), target


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (
            lambda f: (Photos(f, v1.Compose([v1.RandomCrop(SIDE), *END])), {}),
            "augmentation, RandomCrop",
        ),
        (lambda f: (AsOpenCvReads(f, OWN), {}), r"reads .*\.png as BGR"),
        (
            lambda f: ((Photos(f, OWN), Photos(f, v1.Compose([v1.RandomCrop(SIDE), *END]))), {}),
            "RandomCrop",
        ),
        (lambda f: (Noisy(f, OWN), {}), "random augmentation of its own"),
        (lambda f: (f, {"labels": set(LABELS)}), "has no order"),
        (lambda f: (Sharpened(f, OWN), {}), "of the Sharpened for data does not match"),
        (lambda f: (Photos(f, OWN), {"mean": [0.1]}), "`mean` is 0.1,0.1,0.1, and the transform"),
        (lambda f: (tensors(f, v1.Compose([OWN, lambda x: 3.3 * x])), {}), "its `mean` and `std`"),
        (lambda f: ([(image, 0.5) for image, _ in Photos(f)], {}), "regression"),
        (lambda f: ([(image, {"boxes": []}) for image, _ in Photos(f)], {}), "detection"),
        (lambda f: (["a.png", "b.png", "c.png"], {}), "gives a str where an image"),
        (lambda f: ([], {}), "is empty"),
        (lambda f: (f, {}), "give them with --labels"),
        (lambda f: (7, {}), "`data` is 7. Give a path or a Dataset or a DataLoader"),
        (lambda f: (f, {"limit": "3"}), "`limit` is '3'. Give a whole number"),
        (lambda f: (f, {"mean": 0.5}), "`mean` is 0.5. Give a list"),
        (lambda f: (f, {"labels": {"a": 1}}), "`labels` is of the type dict"),
    ],
)
def test_what_cannot_be_used_is_refused_by_name(make, said, module, colours):
    given, options = make(colours / "val")
    with pytest.raises(InputError, match=said):
        vitedge.evaluate(module, given, **options)


@pytest.mark.parametrize(
    "name", [x for x in vitedge.__all__ if x.islower() and x[0] != "_"] + ["Predictor"]
)
def test_a_wrong_type_is_an_input_error_everywhere(name):
    assert name in dir(vitedge)
    function = getattr(vitedge, name)
    places = [
        x for x in inspect.signature(function).parameters.values() if x.kind != x.KEYWORD_ONLY
    ]
    if places:
        with pytest.raises(InputError):
            function(*[3.5] * len(places))


@pytest.mark.pretrained
def test_the_example_notebook_runs(tmp_path):
    notebook = nbformat.read(Path(__file__).parents[2] / "examples/bring_your_own.ipynb", 4)
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    shown = [
        output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])
    ]
    assert any("<table>" in each.get("text/html", "") for each in shown)
    assert vitedge.load_results(tmp_path / "runs/shapes").metric == "balanced-accuracy"
