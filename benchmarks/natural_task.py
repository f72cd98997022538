"""Tasks of natural photos, made by grouping ImageNet's or Caltech's classes, or from CamVid."""

import shutil
from collections import defaultdict
from itertools import product
from pathlib import Path

import numpy as np
from PIL import Image

from vitedge.models.card import imagenet_classes
from vitedge.runtime.inputs.files import find_inputs

# The first and last class of each run, in ImageNet's order.
GROUPS = {
    "fish": [(0, 6), (389, 397)],
    "land birds": [(7, 24), (80, 96)],
    "water birds": [(97, 100), (127, 146)],
    "amphibians and turtles": [(25, 37)],
    "lizards and crocodiles": [(38, 50)],
    "snakes": [(52, 68)],
    "sea invertebrates": [(107, 126), (327, 329)],
    "insects and spiders": [(70, 79), (300, 326)],
    "hounds": [(160, 178)],
    "terriers": [(179, 203)],
    "gun dogs": [(205, 221)],
    "working dogs": [(222, 250)],
    "wild dogs and cats": [(269, 293)],
    "small mammals": [(330, 338), (356, 362)],
    "hoofed animals": [(339, 355)],
    "primates": [(365, 384)],
    "dishes": [(924, 935), (959, 965)],
    "fruit and vegetables": [(936, 957)],
}

CALTECH_GROUPS = {
    "mammals": "beaver cougar_body cougar_face dalmatian dolphin elephant gerenuk hedgehog "
    "kangaroo leopards llama okapi panda platypus rhino wild_cat",
    "other animals": "ant bass butterfly crab crayfish crocodile crocodile_head dragonfly emu "
    "flamingo flamingo_head hawksbill ibis lobster mayfly nautilus octopus pigeon rooster scorpion "
    "sea_horse starfish tick",
    "plants": "bonsai joshua_tree lotus strawberry sunflower water_lilly",
    "vehicles": "airplanes car_side ferry helicopter ketch motorbikes schooner",
    "instruments": "accordion electric_guitar euphonium grand_piano mandolin saxophone",
    "household": "barrel binocular camera ceiling_fan cellphone chair chandelier cup ewer "
    "headphone lamp laptop scissors stapler umbrella watch windsor_chair wrench",
}
STREET_CLASSES = "building", "car", "pavement", "road", "sky", "tree"
CROP, CROPS_OF_A_CLASS, PARTS = 96, 200, ("train", "val")


def write_caltech_groups(data: Path, destination: Path) -> Path:
    for group, names in CALTECH_GROUPS.items():
        for part, name in product(PARTS, names.split()):
            (folder := destination / part / group).mkdir(parents=True, exist_ok=True)
            for path in find_inputs(data / "caltech" / part / name):
                shutil.copyfile(path, folder / f"{name}-{path.name}")
    return destination


def write_caltech_photos(data: Path, destination: Path) -> Path:
    """All that do not score, with no labels. The unlabelled ones alone lack some classes."""
    destination.mkdir(parents=True, exist_ok=True)
    for path in (*find_inputs(data / "caltech/train"), *find_inputs(data / "caltech-unlabelled")):
        shutil.copyfile(path, destination / path.name)
    return destination


def write_natural_task(data: Path, destination: Path) -> Path:
    """Several groups look alike. The calibration photos train it, and the others score it."""
    synsets = imagenet_classes()[1]
    groups = {
        synset: group
        for group, runs in GROUPS.items()
        for first, last in runs
        for synset in synsets[first : last + 1]
    }
    for part, folder in (("train", "imagenet-calibration"), ("val", "imagenet-val")):
        for path in find_inputs(data / folder):
            synset = path.name.split("_")[0] if part == "train" else path.parent.name
            if synset in groups:
                (destination / part / groups[synset]).mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, destination / part / groups[synset] / path.name)
    return destination


def write_street_crops(data: Path, destination: Path) -> Path:
    """What fills the middle of a window. Of three frames, one is spare, to try settings on."""
    names = (data / "camvid/classes.txt").read_text().split()
    frames, draws = find_inputs(data / "camvid/train/images"), np.random.default_rng(0)
    for turn, part in enumerate(PARTS):
        windows = defaultdict(list)
        for frame in frames[turn::3]:
            mask = np.asarray(Image.open(frame.parent.with_name("masks") / f"{frame.stem}.png"))
            for top, left in product(
                *(range(0, side - CROP + 1, CROP // 4) for side in mask.shape)
            ):
                middle = mask[top : top + CROP, left : left + CROP][16:-16, 16:-16]
                counts = np.bincount(middle.ravel(), minlength=256)[: len(names)]
                if counts.max() > middle.size / 2:
                    windows[names[counts.argmax()]].append((frame, left, top))
        for name in STREET_CLASSES:
            (folder := destination / part / name).mkdir(parents=True, exist_ok=True)
            for at in draws.permutation(len(windows[name]))[:CROPS_OF_A_CLASS]:
                frame, left, top = windows[name][at]
                crop = Image.open(frame).crop((left, top, left + CROP, top + CROP))
                crop.save(folder / f"{frame.stem}-{left}-{top}.png")
    return destination
