"""Tiny models and image folders that take the real path in a fraction of a second."""

import json
from dataclasses import replace

import numpy as np
import timm
import torch
import yaml
from PIL import Image
from safetensors.torch import save_file
from torch import nn

from vitedge.data.folders import labelled_images
from vitedge.deploy.harness import cpu_harness
from vitedge.deploy.onnx_file import write_onnx
from vitedge.deploy.targets import find_target
from vitedge.models.importers.common import with_card
from vitedge.models.network import WrappedStructure
from vitedge.models.wrapped import Wrapped
from vitedge.passes import PASSES
from vitedge.pipeline.build import apply_recipe, build_bundle
from vitedge.pipeline.recipe import Recipe, load_calibration
from vitedge.recipe_search.driver import without_shrink
from vitedge.runtime.backends.onnxruntime_backend import CpuSession
from vitedge.runtime.inputs.preprocessing import Preprocessing
from vitedge.training.problem import Problem

SIDE = 32
COLOURS = {"red": (170, 90, 90), "green": (90, 170, 90), "blue": (90, 90, 170)}
VIT = {"img_size": SIDE, "patch_size": 8, "embed_dim": 32, "depth": 4, "num_heads": 4}
TARGET = find_target("onnxruntime")
# With nothing to time, it chooses the same on every run.
UNTIMED = replace(cpu_harness(1), accuracy_only=True)


def scrambled(module, seed=0, spread=0.2):
    """Fresh models have zero biases and heads, which would hide a tensor copied wrongly."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in module.requires_grad_(False).parameters():
        parameter += spread * torch.randn(parameter.shape, generator=generator)
    return module.eval()


def timm_vit(name="vit_tiny_patch16_224", **options):
    torch.manual_seed(0)
    return scrambled(timm.create_model(name, **VIT | {"num_classes": 10} | options), spread=0.1)


def separable(activation, channels=16):
    """A stem, a depthwise and a pointwise convolution, and a head."""
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Conv2d(3, channels, 3, 2, 1), activation()),
        *(nn.Conv2d(channels, channels, 3, 1, 1, groups=channels), activation()),
        *(nn.Conv2d(channels, 16, 1), activation()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 3)),
    ).requires_grad_(False)


def with_spread_logits(module, pixels):
    """As a trained model's are, so that an error shows in the divergence."""
    logits, head = module(pixels), module[-1]
    head.weight *= 3 / logits.std(0)[:, None]
    head.bias.copy_((head.bias - logits.mean(0)) * 3 / logits.std(0))
    return module


def wrapped(module):
    """Any module with three outputs, for what needs no checkpoint."""
    shape = WrappedStructure(library="timm", architecture="own", classes=3, image_size=(SIDE, SIDE))
    preprocessing = Preprocessing((SIDE,) * 2, (SIDE,) * 2, "squash", "bicubic", *[(0.5,) * 3] * 2)
    return with_card(Wrapped(shape, module), "own", list(COLOURS), preprocessing, None)


def save_timm(folder, module, labels, arguments, side=SIDE):
    """As timm saves a model for the hub."""
    folder.mkdir(exist_ok=True)
    config = {
        "architecture": module.pretrained_cfg["architecture"],
        "num_classes": len(labels),
        "label_names": labels,
        "model_args": arguments,
        "pretrained_cfg": module.pretrained_cfg | {"input_size": [3, side, side], "license": "mit"},
    }
    (folder / "config.json").write_text(json.dumps(config))
    save_file(module.state_dict(), folder / "model.safetensors")
    return folder


def write_colours(folder, count, seed):
    """Blotchy pictures whose class is their tint."""
    random = np.random.default_rng(seed)
    for name, tint in COLOURS.items():
        (folder / name).mkdir(parents=True)
        for number in range(count):
            blotches = (tint + random.normal(0, 40, (8, 8, 3))).clip(0, 255).astype(np.uint8)
            picture = Image.fromarray(blotches).resize((40, 40), Image.Resampling.BICUBIC)
            picture.save(folder / name / f"{number}.png")


def plate(seed, flaw=None, level=15, size=(64, 48)):
    """A good part with stripes and grain, or one whose box `flaw` has that level."""
    random = np.random.default_rng(seed)
    stripes = 25 * np.sin(np.arange(size[0]) / 2) + random.normal(125, 4)
    levels = stripes + random.normal(0, 8, size[::-1])
    picture = Image.fromarray(levels.astype(np.uint8))
    if flaw:
        picture.paste(level, flaw)
    return picture


def write_plates(folder, seeds, masks=None, **options):
    """With a folder for `masks`, each has a flaw."""
    folder.mkdir(parents=True, exist_ok=True)
    for seed in seeds:
        left, top = np.random.default_rng(seed).integers((52, 36)).tolist()
        flaw = masks and (left, top, left + 12, top + 12)
        plate(seed, flaw, **options).save(folder / f"{seed}.png")
        if masks:
            masks.mkdir(parents=True, exist_ok=True)
            (mask := Image.new("L", (64, 48))).paste(255, flaw)
            mask.save(masks / f"{seed}_mask.png")


def write_greys(folder, *names):
    """Each is another grey than those already there."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), len([*folder.rglob("*.png")])).save(folder / name)
    return folder


def pass_names(recipe):
    return [next(iter(step)) for step in yaml.safe_load(recipe.read_text())["passes"]]


def compressed(model, images, *steps, calibration="default", target=TARGET, **problem):
    """`model` after `steps`, each written as in a recipe."""
    passes = tuple(PASSES[name](**settings) for step in steps for name, settings in step.items())
    recipe = Recipe("test", passes, load_calibration(calibration))
    recipe.check(model)
    problem = Problem(images, target, **problem)
    apply_recipe(problem, model, without_shrink(problem, model, UNTIMED, recipe))
    return model


def pixels_of(model, folder):
    images = labelled_images(folder)
    return torch.from_numpy(np.stack([model.card.preprocessing.load(each.path) for each in images]))


def exported(model, folder):
    """The model's ONNX file as a function of tensors. The file is `folder / "model.onnx"`."""
    write_onnx(model, folder / "model.onnx")
    engine = CpuSession(folder / "model.onnx")
    return lambda pixels: torch.from_numpy(engine(pixels.numpy()))


def error(found, expected):
    """Relative to how much the expected answers vary between images."""
    return float((found - expected).norm() / (expected - expected.mean(0)).norm())


def tallies_for(task, logits):
    """What scoring keeps of these outputs."""
    rows = [task.tally(np.asarray(row, np.float32), None) for row in logits]
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


def bundle_of(model, recipe, images, target, folder):
    """As `compress` makes it, with labels for the images."""
    problem = Problem(images, target, images)
    return build_bundle(
        problem, model, without_shrink(problem, model, UNTIMED, recipe), folder
    ).folder


SCENE_CLASSES = "ground", "disc", "bar"


def scene(seed, size=(64, 48)):
    """A red disc and a blue bar on noise, and its mask. The top row is ignored."""
    random, (width, height) = np.random.default_rng(seed), size
    rows, columns = np.mgrid[:height, :width]
    x, y, left = random.uniform(0.2, 0.8, 3) * (width, height, width)
    mask = np.where(abs(columns - left) < 6, 2, 0)
    mask = np.where(np.hypot(columns - x, rows - y) < 12, 1, mask).astype(np.uint8)
    colours = np.array([(110, 120, 110), (210, 50, 50), (50, 60, 210)])[mask]
    levels = (colours + random.normal(0, 12, colours.shape)).clip(0, 255).astype(np.uint8)
    mask[0] = 255
    return Image.fromarray(levels), mask


def write_scenes(folder, seeds, as_stored=Image.fromarray, **options):
    for part in ("images", "masks"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    for seed in seeds:
        picture, mask = scene(seed, **options)
        picture.save(folder / f"images/{seed}.png")
        as_stored(mask).save(folder / f"masks/{seed}.png")
