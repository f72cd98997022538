"""A `Dataset` or a `DataLoader` as image files with labels, read one item at a time."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from PIL import Image
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
    default_collate,
)
from torchvision.datasets import ImageFolder
from torchvision.datasets.folder import default_loader

from vitedge.commands.objects.image_store import ImageStore, files_opened, unprepared
from vitedge.commands.objects.masks import as_mask, mask_file
from vitedge.commands.objects.transforms import IMAGE_KEYS, as_pixels, channels_first, first_of
from vitedge.models.framing import Framing
from vitedge.runtime.inputs.images import to_rgb
from vitedge.support.cache import stored_image
from vitedge.support.messages import InputError, first_line, track

TARGET_KEYS = "label", "labels", "target", "targets", "y", "mask", "masks", "annotation"
# A class by its number or name, a tick for each label, the names of several, a mask, or nothing.
ItemTarget = int | str | tuple[bool, ...] | frozenset[str] | Path | None
TRANSFORM_NAMES = "transform", "transforms", "tfm", "tfms", "preprocess", "processor"
NUMBERINGS = "class_to_idx", "class_to_index", "label_to_idx", "label2id", "class2idx", "label_map"
Read = TypeVar("Read")
OVER_ALL_ITEMS = SequentialSampler, RandomSampler, WeightedRandomSampler, DistributedSampler
SAMPLES = 8
# For each item.
MAX_DRAWS = 20
MAX_STREAMED = 200_000


def image_and_target(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        return first_of(item, IMAGE_KEYS), first_of(item, TARGET_KEYS)
    if isinstance(item, tuple | list) and item:
        return item[0], item[1] if len(item) > 1 else None
    return item, None


def with_image(item: Any, image: Any) -> Any:
    if isinstance(item, Mapping):
        return {**item, next(key for key in IMAGE_KEYS if key in item): image}
    return (image, *item[1:]) if isinstance(item, tuple | list) else image


def as_picture(image: Any) -> Image.Image | None:
    """One that is yet to be prepared: a Pillow image, or levels of 8 bits."""
    if isinstance(image, Image.Image):
        return image if image.mode == "RGB" else to_rgb(image)
    if isinstance(image, torch.Tensor) and image.dtype == torch.uint8:
        image = image.cpu().numpy()
    is_levels = isinstance(image, np.ndarray) and image.dtype == np.uint8
    if not is_levels or (levels := channels_first(image)) is None:
        return None
    rows = levels[0] if len(levels) == 1 else levels.transpose(1, 2, 0)
    return Image.fromarray(rows).convert("RGB")


def read_target(target: Any) -> ItemTarget:
    """A mask is read only beside its image, by `mask_file`."""
    if target is None or as_mask(target):
        return None
    if isinstance(target, str):
        return target
    if isinstance(target, Sequence | set) and all(isinstance(each, str) for each in target):
        return frozenset(target)
    values = np.zeros((2, 2))
    if not isinstance(target, Mapping | Image.Image):
        values = np.asarray(
            target.detach().cpu() if isinstance(target, torch.Tensor) else target
        ).squeeze()
    if values.ndim > 1 or values.dtype.kind not in "biuf":
        raise InputError(
            "The data set's targets are boxes, instance masks or the like, and vitedge does not "
            "support detection. Give a class, a tick for each label, or a mask of classes."
        )
    if (values != values.astype(float).round()).any():
        raise InputError(
            "The data set's targets are not whole numbers, so they are for regression, which "
            "vitedge does not support. Give a class, or a tick of 0 or 1 for each label."
        )
    if values.ndim and not np.isin(values, (0, 1)).all():
        raise InputError(
            "A target of the data set is a list of numbers. Give a tick of 0 or 1 for each label."
        )
    if values.ndim:
        return tuple(values.astype(bool).tolist())
    return int(values) if values >= 0 else None


def label_of(target: ItemTarget, names: Sequence[str], is_one_hot: bool) -> str | tuple[str, ...]:
    """Numbers stand in for the `names` that are lacking."""

    def name(index: int) -> str:
        return names[index] if index < len(names) else str(index)

    if isinstance(target, tuple):
        ticked = tuple(sorted(name(at) for at, tick in enumerate(target) if tick))
        return ticked[0] if is_one_hot else ticked
    if isinstance(target, frozenset):
        return tuple(sorted(target))
    return name(target) if isinstance(target, int) else str(target or "")


@dataclass(frozen=True)
class Item:
    """`picture` is the image before any transform, if it can be had. `given` is all of it.

    It has a `file` if the data set opened just one image file to make it.
    """

    picture: Image.Image | None
    given: Any
    file: Path | None


class Source:
    """Some items of one data set, which is left as it is. A stream has no `indices`."""

    def __init__(self, dataset: Any, indices: Sequence[int] | None) -> None:
        self.dataset, self.indices = dataset, indices
        found = (
            name for name in TRANSFORM_NAMES if callable(getattr(dataset, "__dict__", {}).get(name))
        )
        self._name = next(found, None)

    @property
    def transform(self) -> Any:
        return self._name and getattr(self.dataset, self._name)

    def items(self, indices: Sequence[int] | None) -> Iterator[Item]:
        """A copy of the data set shows what its transform is given."""
        dataset, seen = self.dataset, list[Any]()
        if transform := self.transform:

            def watched(*arguments: Any, **options: Any) -> Any:
                seen.append(
                    as_picture(
                        arguments[0] if arguments else options.get("image", options.get("images"))
                    )
                )
                return transform(*arguments, **options)

            setattr(dataset := copy.copy(dataset), self._name or "", watched)
        items = iter(dataset if indices is None else (dataset[at] for at in indices))
        while True:
            with files_opened() as opened:
                made = list(islice(items, 1))
            if not made:
                return
            picture = seen[0] if seen else as_picture(image_and_target(made[0])[0])
            # A stream may give an image long after it has opened it.
            is_own = indices is not None and len(opened) == 1 and opened[0].is_file()
            yield Item(picture, made[0], opened[0] if is_own else None)
            seen.clear()

    def samples(self) -> list[Item]:
        """Spread over all of it, as the first are often of one class."""
        if self.indices is None:
            return list(islice(self.items(None), SAMPLES))
        return list(self.items(self.indices[:: max(len(self.indices) // SAMPLES, 1)][:SAMPLES]))

    def files(self, framing: Framing) -> Iterator[tuple[Path, ItemTarget]]:
        """`framing` is what made any images that come only as tensors."""
        dataset, indices = self.dataset, self.indices
        if self.lists_its_files and indices is not None:
            convert = dataset.target_transform or (lambda target: target)
            samples = (dataset.samples[at] for at in indices)
            yield from ((Path(path), read_target(convert(target))) for path, target in samples)
            return
        store = ImageStore(dataset, len(indices or ()))
        items = track(self.items(indices), "Reading the data set", "images", len(indices or ()))
        for number, item in enumerate(items, start=1):
            if indices is None and number > MAX_STREAMED:
                raise _too_long()
            image, target = image_and_target(item.given)
            picture = item.picture or unprepared(require_pixels(image), framing)
            file = store.file_of(picture, item.file) if item.picture else stored_image(picture)
            mask = as_mask(target)
            yield file, mask_file(mask, picture, framing) if mask else read_target(target)

    @property
    def lists_its_files(self) -> bool:
        is_plain = getattr(type(self.dataset), "__getitem__", None) is ImageFolder.__getitem__
        return is_plain and self.dataset.loader is default_loader


class UserData:
    """A data set, or a loader. `role` is the argument that it came as, for messages."""

    def __init__(self, given: Any, role: str) -> None:
        self._collate, indices = None, None
        if isinstance(given, DataLoader):
            if given.batch_sampler is None:
                raise InputError(
                    f"The loader for {role} has no `batch_size`. Give a data set of single images."
                )
            indices = _sampled(given)
            self._collate = None if given.collate_fn is default_collate else given.collate_fn
            given = given.dataset
        self.name = f"the {type(given).__name__} for {role}"
        self.sources = list(_sources(given, indices, role))

    @cached_property
    def samples(self) -> list[Item]:
        found = [item for source in self.sources for item in self._guarded(source.samples)]
        if not found:
            raise InputError(f"{self.name.capitalize()} is empty. Give one with images.")
        return found

    @property
    def transform(self) -> Any:
        """Its own or, where it gives plain images, the loader's `collate_fn`."""
        first = self.samples[0]
        if as_picture(image_and_target(first.given)[0]) is None:
            return self.sources[0].transform if first.picture else None
        if not (collate := self._collate):
            return None

        def collate_fn(picture: Image.Image) -> Any:
            return image_and_target(collate([with_image(first.given, picture)]))[0]

        return collate_fn

    def varies(self) -> bool:
        """A stream may well come in another order each time."""
        if any(source.indices is None for source in self.sources):
            return False
        again = (item for source in self.sources for item in self._guarded(source.samples))
        images = (
            [image_and_target(x.given)[0] for x in pair]
            for pair in zip(self.samples, again, strict=True)
        )
        return not all(np.array_equal(_as_array(one), _as_array(other)) for one, other in images)

    def delivered(self, item: Item) -> np.ndarray | None:
        """The pixels that the user's own model gets, unless they are yet to be prepared."""
        collate = self._collate
        [given] = self._guarded(lambda: [collate([item.given]) if collate else item.given])
        return as_pixels(image_and_target(given)[0])

    def files(self, framing: Framing) -> list[tuple[Path, ItemTarget]]:
        return self._guarded(lambda: [each for x in self.sources for each in x.files(framing)])

    @property
    def lists_its_files(self) -> bool:
        return all(source.lists_its_files for source in self.sources)

    @property
    def classes(self) -> list[str]:
        """The names of its targets, if it has any."""
        return _classes_of(self.sources[0].dataset)

    def _guarded(self, read: Callable[[], list[Read]]) -> list[Read]:
        try:
            return read()
        except InputError:
            raise
        except Exception as error:  # it is the user's code
            raise InputError(
                f"Reading {self.name} failed ({type(error).__name__}: {first_line(error)}). Give a "
                "folder, or a data set whose items are an image and its label."
            ) from error


def _sampled(loader: Any) -> list[int] | None:
    """The items that it gives, unless it only shuffles, weights or shares out all of them."""
    sampler = getattr(loader.batch_sampler, "sampler", None)
    if isinstance(loader.dataset, IterableDataset) or type(sampler) in OVER_ALL_ITEMS:
        return None
    if isinstance(sampler, SubsetRandomSampler):
        return sorted(set(map(int, sampler.indices)))
    # The last, short batch counts too, and an endless sampler must stop.
    drawn = chain.from_iterable(loader.batch_sampler) if sampler is None else sampler
    return sorted(set(map(int, islice(drawn, MAX_DRAWS * len(loader.dataset)))))


def _too_long() -> InputError:
    return InputError(f"The data set streams over {MAX_STREAMED:,} images. Give a shorter one.")


def _as_array(image: Any) -> np.ndarray:
    pixels = as_pixels(image)
    return np.asarray(as_picture(image)) if pixels is None else pixels


def require_pixels(image: Any) -> np.ndarray:
    if (pixels := as_pixels(image)) is None:
        raise InputError(
            f"The data set gives a {type(image).__name__} where an image should be. Give one whose "
            "items are a Pillow image or a tensor, and its label."
        )
    return pixels


def _sources(dataset: Any, indices: Sequence[int] | None, role: str) -> Iterator[Source]:
    is_indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if isinstance(dataset, Mapping | bytes) or not (
        is_indexed or isinstance(dataset, IterableDataset)
    ):
        raise InputError(
            f"`{role}` is a {type(dataset).__name__}. Give a path, a Dataset or a DataLoader."
        )
    if isinstance(dataset, IterableDataset):
        with suppress(TypeError, NotImplementedError):  # it may not know its length
            if len(dataset) > MAX_STREAMED:  # type: ignore[arg-type]
                raise _too_long()
        yield Source(dataset, None)
        return
    indices = range(len(dataset)) if indices is None else indices
    if type(dataset) is Subset:
        yield from _sources(dataset.dataset, [int(dataset.indices[at]) for at in indices], role)
    elif type(dataset) is ConcatDataset:
        for part, end in zip(dataset.datasets, dataset.cumulative_sizes, strict=True):
            start = end - len(part)  # type: ignore[arg-type]
            yield from _sources(part, [at - start for at in indices if start <= at < end], role)
    else:
        yield Source(dataset, indices)


def _numbered_classes(dataset: Any) -> list[str]:
    """The targets follow such a table, whatever order its list of `classes` has."""
    tables = (getattr(dataset, name, None) for name in NUMBERINGS)
    table = next((each for each in tables if isinstance(each, Mapping)), {})
    if not table or not all(
        isinstance(at, int) and 0 <= at < 2 * len(table) for at in table.values()
    ):
        return []
    by_target = defaultdict[int, list[str]](list)
    for name, at in table.items():
        by_target[at].append(str(name))
    return [" or ".join(by_target[at]) or str(at) for at in range(max(by_target) + 1)]


def _classes_of(dataset: Any) -> list[str]:
    """As torchvision has them, or Hugging Face, in it or in the data set that it wraps."""
    if getattr(dataset, "target_transform", None):
        return []
    if numbered := _numbered_classes(dataset):
        return numbered
    features = getattr(dataset, "features", None)
    features = features if isinstance(features, Mapping) else {}
    of_features = (getattr(features.get(key), "names", None) for key in ("label", "labels"))
    for names in (getattr(dataset, "classes", None), *of_features):
        if isinstance(names, list | tuple):
            return list(map(str, names))
    inner = (
        each for each in getattr(dataset, "__dict__", {}).values() if isinstance(each, Dataset)
    )
    return next(filter(None, map(_classes_of, inner)), [])
