"""Class names for imported models."""

from functools import cache

IMAGENET_CLASSES = 1000


@cache
def imagenet_classes() -> tuple[list[str], list[str]]:
    """ImageNet-1k's names and synsets, in class order."""
    from timm.data.imagenet_info import ImageNetInfo

    info = ImageNetInfo("imagenet-1k")
    names = [info.index_to_description(index) for index in range(IMAGENET_CLASSES)]
    return names, list(info.label_names())


def name_classes(count: int, names: list[str] | None) -> tuple[list[str], list[str] | None]:
    """Labels, and synsets if the classes are ImageNet's. Nameless classes go by their numbers."""
    if names and count == IMAGENET_CLASSES + 1:  # TensorFlow's models begin with a background
        synsets = name_classes(IMAGENET_CLASSES, names[1:])[1]
        return names, synsets and [names[0], *synsets]
    if count != IMAGENET_CLASSES:
        return names or [str(index) for index in range(count)], None
    imagenet, synsets = imagenet_classes()
    if names is None or names == synsets:
        return imagenet, synsets
    # Libraries spell a few of the names differently.
    alike = sum(
        _lemma(ours) == _lemma(theirs) for ours, theirs in zip(imagenet, names, strict=True)
    )
    return names, synsets if alike > 0.95 * count else None


def _lemma(name: str) -> str:
    return name.split(",")[0].strip().casefold()
