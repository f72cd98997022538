"""Augmented views of an image. Each depends on the image's content and its number alone.

So any process draws the same view at any time, which lets a run resume and a teacher be cached.
"""

import math
import random
from collections.abc import Collection
from dataclasses import dataclass

from PIL import Image, ImageEnhance

from vitedge.data.folders import ImageFile
from vitedge.runtime.inputs.preprocessing import Preprocessing
from vitedge.training.settings import Augmentation, Training

MIN_AREA = 0.35
MAX_STRETCH = 4 / 3
MAX_LIGHT_CHANGE = 0.2
TURNS = (Image.Transpose.ROTATE_90, Image.Transpose.ROTATE_180, Image.Transpose.ROTATE_270)


@dataclass(frozen=True)
class View:
    """View 0 is the image as it is."""

    image: ImageFile
    number: int = 0

    @property
    def name(self) -> str:
        return f"{self.image.digest}-{self.number}"

    def picture(self, preprocessing: Preprocessing, settings: Training) -> Image.Image:
        """The region of interest, augmented."""
        region = preprocessing.region(preprocessing.decode(self.image.path), str(self.image.path))
        if not self.number:
            return region
        return _augmented(region, settings.augment, random.Random(f"{settings.seed}-{self.name}"))


def _augmented(
    picture: Image.Image, kinds: Collection[Augmentation], draw: random.Random
) -> Image.Image:
    if "crop" in kinds:
        area, stretch = draw.uniform(MIN_AREA, 1), MAX_STRETCH ** draw.uniform(-1, 1)
        width = math.ceil(picture.width * min(1, math.sqrt(area * stretch)))
        height = math.ceil(picture.height * min(1, math.sqrt(area / stretch)))
        left, top = draw.randint(0, picture.width - width), draw.randint(0, picture.height - height)
        picture = picture.crop((left, top, left + width, top + height))
    if "flip" in kinds and draw.random() < 0.5:
        picture = picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    if "flip_vertical" in kinds and draw.random() < 0.5:
        picture = picture.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
    if "turn" in kinds and draw.random() < 0.75:
        picture = picture.transpose(draw.choice(TURNS))
    for change in (ImageEnhance.Brightness, ImageEnhance.Contrast) if "light" in kinds else ():
        picture = change(picture).enhance(1 + draw.uniform(-1, 1) * MAX_LIGHT_CHANGE)
    return picture
