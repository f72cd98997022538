"""Letterboxes as people write them, each down to a tensor of 32 px."""

from PIL import Image, ImageOps
from torchvision import transforms as v1
from torchvision.transforms import functional


def in_the_corner(image):
    longer, frame = max(image.size), Image.new("RGB", (32, 32), (114,) * 3)
    frame.paste(image.resize([32 * side // longer for side in image.size], Image.BICUBIC))
    return frame


def square_first(image):
    across, down = (max(image.size) - side for side in image.size)
    bars = [across // 2, down // 2, across - across // 2, down - down // 2]
    return functional.resize(functional.pad(image, bars, 255), [32, 32])


def by_pillow(image):
    return ImageOps.pad(image, (32, 32), Image.BILINEAR, (0, 0, 0))


LETTERBOXES = {
    each.__name__: v1.Compose([each, v1.ToTensor(), v1.Normalize([0.5], [0.5])])
    for each in (in_the_corner, square_first, by_pillow)
}
