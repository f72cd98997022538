"""A task of natural photos, made by grouping ImageNet's classes. Several groups look alike.

The calibration photos train it, and the validation photos score it.
"""

import shutil
from pathlib import Path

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


def write_natural_task(data: Path, destination: Path) -> Path:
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
