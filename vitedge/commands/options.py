"""Every keyword argument of the API, in groups, each with its default and its command-line flag.

The functions' signatures, their checks, the commands' flags and the command that a run records all
come from here. `--help` reads it, so it imports no numeric library.
"""

import inspect
import json
import math
import numbers
import os
import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass
from functools import partial, wraps
from inspect import Parameter
from math import inf
from pathlib import Path
from types import NoneType, UnionType
from typing import (
    Annotated,
    Any,
    ParamSpec,
    Protocol,
    TypedDict,
    TypeVar,
    Union,
    get_args,
    get_origin,
    get_type_hints,
    runtime_checkable,
)

from vitedge.support import defaults
from vitedge.support.messages import InputError, printable

WORDS: dict[Any, str] = {
    str: "text",
    Path: "a path",
    int: "a whole number",
    float: "a number",
    bool: "True or False",
    Mapping: "a dictionary",
    Callable: "a function",
    Sequence: "a list",
    tuple: "a pair",
    Iterable: "a DataLoader",
}


ALSO: dict[Any, Any] = {str: str | Path, Path: os.PathLike}
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
PathLike = str | Path


def check_type(name: str, value: object, annotation: Any) -> None:
    if not _fits(value, annotation):
        kinds = (
            get_origin(each) or each for each in _alternatives(annotation) if each is not NoneType
        )
        wanted = [WORDS.get(kind) or f"a {kind.__name__}" for kind in kinds]
        wanted = [each for each in wanted if each != "text" or "a path" not in wanted]
        found = (
            repr(value)
            if isinstance(value, str | numbers.Number | None)
            else f"of the type {type(value).__name__}"
        )
        raise InputError(f"`{name}` is {found[:80]}. Give {' or '.join(wanted)}.")


def _alternatives(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def _fits(value: Any, annotation: Any) -> bool:
    return any(_fits_one(value, each) for each in _alternatives(annotation))


def _fits_one(value: Any, annotation: Any) -> bool:
    """NumPy's numbers will do, and any collection for a list."""
    kind, inner = get_origin(annotation) or annotation, get_args(annotation)
    if kind in (Sequence, tuple):
        if isinstance(value, str | Path):  # one name stands for a list of one
            return kind is Sequence and _fits(str(value), inner[0])
        if isinstance(value, Mapping | bytes) or not isinstance(value, Iterable):
            return False
        if not isinstance(value, Sized):
            return kind is Sequence
        return all(_fits(each, inner[0]) for each in value) and (
            kind is Sequence or len(value) == 2
        )
    if kind in (int, float, bool):
        value = value.item() if getattr(value, "ndim", None) == 0 else value
        return isinstance(value, numbers.Real if kind is float else numbers.Integral)
    return kind is Any or isinstance(value, ALSO.get(kind, kind))


@dataclass(frozen=True)
class Flag:
    """A default of True gives a `--no-` flag. One that is repeated for a list has its `each`.

    `typed` is what the command line reads, where that is not the argument's own type, and `parse`
    makes the argument of that. A count runs from 1 to its `most`. One that `is_switch` may also be
    given with `--no-`.
    """

    metavar: str
    help: str
    default: Any = None
    typed: Any = None
    parse: Callable[[str, str], object] | None = None
    each: str | None = None
    most: float | None = None
    only_in_python: bool = False
    is_switch: bool = False

    def spelled(self, name: str) -> str:
        return f"--{'no-' if self.default is True else ''}{self.each or name}".replace("_", "-")

    def check(self, name: str, count: Any) -> None:
        if self.most and count is not None and not 1 <= count <= self.most:
            wanted = "1 or more" if self.most == math.inf else f"1 to {self.most:,}"
            raise InputError(f"{self.spelled(name)} is {count}. Give {wanted}.")

    def words(self, name: str, value: Any) -> list[str]:
        if value is None or isinstance(value, bool):
            return [self.spelled(name)] if value is not None and value != self.default else []
        is_list = hasattr(value, "__len__") and not isinstance(value, str)
        texts = [str(each) for each in (value if is_list else [value])]
        if self.each:
            return [word for text in texts or ["none"] for word in (self.spelled(name), text)]
        return [self.spelled(name), ("x" if name == "size" else ",").join(texts)]


def flags_in(group: Any) -> dict[str, tuple[Any, Flag]]:
    """The type and flag of each of its options."""
    return {name: get_args(x) for name, x in get_type_hints(group, include_extras=True).items()}


def flags_of(function: Callable[..., object]) -> dict[str, tuple[Any, Flag]]:
    """Those of its `**options: Unpack[...]`."""
    return flags_in(*get_args(function.__annotations__["options"]))


def takes_options(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Make each option an ordinary keyword argument. The function is then given all of them."""
    flags = flags_of(function)
    parameters = [
        Parameter(name, Parameter.KEYWORD_ONLY, default=flag.default, annotation=kind)
        for name, (kind, flag) in flags.items()
    ]
    *named, _ = inspect.signature(function).parameters.values()
    signature = inspect.signature(function).replace(parameters=[*named, *parameters])

    @wraps(function)
    def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        bound = signature.bind(*arguments, **options)
        bound.apply_defaults()
        for name, value in bound.arguments.items():
            bound.arguments[name] = value = Path(value) if isinstance(value, os.PathLike) else value
            check_type(name, value, signature.parameters[name].annotation)
        for name, (_, flag) in flags.items():
            flag.check(name, given := bound.arguments[name])
            if flag.each:  # one name stands for a list of one
                bound.arguments[name] = [given] if isinstance(given, PathLike) else list(given)
        return function(*bound.args, **bound.kwargs)

    vars(call)["__signature__"] = signature
    return call


def command_line(
    command: str, function: Callable[..., object], model: object, given: Mapping[str, Any]
) -> str:
    """`given` holds the other arguments by name. Those at their defaults are left out.

    What only Python can give stands as its type, in angle brackets.
    """
    models = [str(_in_words(each)) for each in (model if isinstance(model, list) else [model])]
    flags, words, remarks = flags_of(function), ["vitedge", command, *models], []
    for name, value in given.items():
        flag = flags[name][1] if name in flags else Flag("", "")
        if name == "training" and isinstance(value, Mapping):
            words += [f"--{name}", f"{name}.yaml"]
            remarks.append(f"{name}.yaml holds {json.dumps(dict(value), default=str)}")
        elif (own := flag.words(name, _in_words(value, name))) != flag.words(name, flag.default):
            words += own
    if any(word.startswith("<") and word.endswith(">") for word in words):
        remarks.append("it ran from Python, with objects for the words in <>")
    return printable(shlex.join(words) + "".join(f"  # {remark}" for remark in remarks))


def _in_words(value: Any, name: str = "") -> Any:
    if value is None or isinstance(value, str | Path | numbers.Number):
        return value
    if callable(value) or name in ("", "data", "calibration", "weights", "labels"):
        return f"<{getattr(value, '__name__', type(value).__name__).strip('<>')}>"
    return value


@runtime_checkable
class Module(Protocol):
    """A `torch.nn.Module`."""

    def state_dict(self) -> Any: ...

    def named_modules(self) -> Any: ...


@runtime_checkable
class Dataset(Protocol):
    """A `torch.utils.data.Dataset`, or anything like one."""

    def __getitem__(self, index: Any, /) -> Any: ...


ModelLike = PathLike | Module
# A path, a `Dataset` or a `DataLoader`, or a pair of those for training and for scoring.
DataLike = PathLike | Dataset | Iterable[Any]


def _numbers(flag: str, text: str) -> list[float]:
    try:
        return list(map(float, text.strip("[]()").replace(",", " ").split()))
    except ValueError as error:
        raise InputError(f"{flag} is '{text}'. Give numbers, with commas between.") from error


def _size(flag: str, text: str) -> tuple[int, int]:
    if not (sides := re.fullmatch(r"\s*(\d{1,6})(?:\s*[xX,]\s*(\d{1,6}))?\s*", text)):
        raise InputError(f"{flag} is '{text}'. Give pixels, such as 384, or HEIGHTxWIDTH.")
    return int(sides[1]), int(sides[2] or sides[1])


_path = partial(Flag, typed=Path | None)
_list = partial(Flag, typed=str | None, parse=_numbers)
OptionalPath = PathLike | None
Numbers = Sequence[float] | None
_TARGETS = "The engine and hardware, as `vitedge doctor` lists them."
_MODES = "Fit only a new head (probe), or every weight (full). `auto` is full on a GPU."
_OUTPUTS = (
    "classes, binary, multi-label, embedding, anomaly or segmentation. [default: as the model or "
    "data is]"
)
_METRICS = (
    "What is scored: top1, balanced-accuracy or macro-f1; map for several labels; recall@1 or "
    "cosine for embeddings; auroc for anomalies; miou for segmentation."
)
_OWN_PRECISION = "That of the new file. [default: a quantized model's own, or the target's float]"


class WeightsOptions(TypedDict, total=False):
    weights: Annotated[
        OptionalPath | Mapping[str, Any],
        _path("FILE", "MODEL's checkpoint, or a LoRA adapter. FILE#KEY picks a copy."),
    ]
    size: Annotated[
        int | tuple[int, int] | None,
        Flag("PX|HxW", "The input size. [default: the model's]", typed=str | None, parse=_size),
    ]
    filter: Annotated[str | None, Flag("NAME", "The resize filter, such as bicubic or opencv.")]


class ModelOptions(WeightsOptions, total=False):
    labels: Annotated[
        OptionalPath | Sequence[str | int],
        _path("FILE", "Class names, one on each line, in output order."),
    ]
    roi: Annotated[
        Numbers, _list("LEFT,TOP,WIDTH,HEIGHT", "Read only this region, in pixels or shares.")
    ]
    resize: Annotated[
        str | None, Flag("squash|crop|pad", "How an image is fitted. Also crop:0.875, or pad:0.")
    ]
    mean: Annotated[Numbers, _list("R,G,B", "The normalisation's mean, for levels of 0 to 1.")]
    std: Annotated[Numbers, _list("R,G,B", "The normalisation's standard deviation.")]
    bits: Annotated[int | None, Flag("N", "The bits that a 16-bit file fills. [default: as found]")]
    tile: Annotated[
        int | None, Flag("PX", "Read a large frame in overlapping tiles of so many pixels.")
    ]
    output: Annotated[str | None, Flag("KIND", _OUTPUTS)]
    transform: Annotated[Callable[..., Any] | None, Flag("", "", only_in_python=True)]


class MetricOptions(TypedDict, total=False):
    metric: Annotated[str | Callable[..., Any] | None, Flag("NAME", _METRICS, typed=str | None)]


class DeviceOptions(TypedDict, total=False):
    device: Annotated[str | None, Flag("[USER@]HOST", "A machine to run on, through your own ssh.")]
    device_python: Annotated[str | None, Flag("PATH", "The Python on --device. [default: python3]")]


class ThreadOptions(TypedDict, total=False):
    threads: Annotated[int | None, Flag("N", "CPU threads. [default: one a core]", most=1024)]


class PrecisionOptions(TypedDict, total=False):
    precision: Annotated[
        str | None,
        Flag("fp32|fp16|bf16", "The precision of float layers. [default: fp16 on a GPU]"),
    ]


class BuildOptions(TypedDict, total=False):
    calibration: Annotated[DataLike | None, _path("DIR", "Images or clips to calibrate on.")]
    target: Annotated[str, Flag("NAME", _TARGETS, defaults.TARGET)]


class RunOptions(DeviceOptions, ThreadOptions, total=False):
    target: Annotated[
        str | None, Flag("NAME", f"{_TARGETS} [default: the CPU; with --device, a bundle's own]")
    ]


class TableOptions(TypedDict, total=False):
    label_column: Annotated[str | None, Flag("NAME", "The column of a table that has the labels.")]


class DataOptions(TableOptions, total=False):
    group_by: Annotated[
        str | None,
        Flag("folder|REGEX|none", "What names a part or lot. [default: a bundle's own]"),
    ]


class TaskOptions(DataOptions, total=False):
    ok_class: Annotated[
        str | int | None,
        Flag("NAME", "The class of good parts, to pass or reject by.", typed=str | None),
    ]
    max_escape: Annotated[float | None, Flag("RATE", "The share of defects that may pass.")]
    max_false_rejects: Annotated[
        float | None, Flag("RATE", "The share of good parts that may be rejected. [default: 0.05]")
    ]
    reject_unknown: Annotated[
        float | None, Flag("RATE", "Reject unknown images, and this share of familiar ones.")
    ]


class LimitOptions(TypedDict, total=False):
    limit: Annotated[int | None, Flag("N", "Use only N test images, drawn at random.", most=inf)]


class DropOptions(MetricOptions, total=False):
    max_drop: Annotated[
        float | None, Flag("POINTS", "The accuracy that may be lost; exit 3 past it.")
    ]
    max_class_drop: Annotated[
        float | None, Flag("POINTS", "The recall or IoU that any one class may lose.")
    ]


class PrivacyOptions(TypedDict, total=False):
    images: Annotated[bool, Flag("", "Write no picture of your images, and no private page.", True)]


class ReportOptions(TypedDict, total=False):
    images: Annotated[
        bool, Flag("", "Put in pictures of your images, and your paths.", False, is_switch=True)
    ]


class ClipOptions(TypedDict, total=False):
    stride: Annotated[int, Flag("N", "Answer every Nth frame of a clip.", 1)]


class JobOptions(
    DropOptions,
    BuildOptions,
    DeviceOptions,
    PrecisionOptions,
    TaskOptions,
    LimitOptions,
    ThreadOptions,
    ModelOptions,
    PrivacyOptions,
    total=False,
):
    baselines: Annotated[
        Sequence[str],
        Flag(
            "NAME[=FILE]",
            "A timm CNN to compare with, and its weights. Repeat it for more, or give `none`.",
            defaults.BASELINES,
            each="baseline",
        ),
    ]
    analysis: Annotated[bool, Flag("", "Only measure, with no analysis of each pass.", True)]


class CompressOptions(JobOptions, total=False):
    recipe: Annotated[
        PathLike | Sequence[PathLike],
        Flag(
            "NAME|FILE",
            "One of `vitedge recipes`, or your own YAML file. Repeat it to compare several.",
            defaults.RECIPE,
            each="recipe",
        ),
    ]


class SearchOptions(JobOptions, total=False):
    max_latency: Annotated[
        float | None, Flag("MS", "Find the most accurate model within this time.")
    ]
    time_budget: Annotated[
        float | None, Flag("MINUTES", "A cap on the whole run. [default: by the model and images]")
    ]
    students: Annotated[
        Sequence[str],
        Flag(
            "auto|none|NAME",
            "Smaller pretrained models to try too. NAME adds one, and `none` drops the usual list.",
            ("auto",),
            each="student",
        ),
    ]
    cascade: Annotated[
        bool, Flag("", "Also try a quick model that passes its unsure images on.", False)
    ]


class FinetuneOptions(
    TaskOptions, MetricOptions, ThreadOptions, ModelOptions, PrivacyOptions, total=False
):
    mode: Annotated[str, Flag("auto|probe|full", _MODES, "auto")]
    epochs: Annotated[int | None, Flag("N", "The most epochs to train for. [default: 10]")]
    batch_size: Annotated[int | None, Flag("N", "Images in each update. [default: 32]")]
    learning_rate: Annotated[float | None, Flag("RATE", "The peak learning rate.")]
    seed: Annotated[int | None, Flag("N", "The seed for the order and the augmentation.")]
    training: Annotated[OptionalPath | Mapping[str, Any], _path("FILE", "More training settings.")]


class ExportOptions(
    BuildOptions,
    ModelOptions,
    TaskOptions,
    DeviceOptions,
    ThreadOptions,
    PrivacyOptions,
    total=False,
):
    data: Annotated[DataLike | None, _path("DIR", "Labelled images, to set thresholds and test.")]
    precision: Annotated[str | None, Flag("fp32|fp16|bf16|int8|fp8", _OWN_PRECISION)]


class EvaluateOptions(
    RunOptions,
    PrecisionOptions,
    DataOptions,
    LimitOptions,
    ModelOptions,
    MetricOptions,
    ClipOptions,
):
    pass


class CompareOptions(
    DropOptions, RunOptions, DataOptions, LimitOptions, PrivacyOptions, total=False
):
    out: Annotated[OptionalPath, _path("FILE", "A page with pictures (.html), or .json, to write.")]


class PredictOptions(RunOptions, ClipOptions, total=False):
    smooth: Annotated[int, Flag("N", "Average over the last N answered frames.", 1)]
    maps: Annotated[OptionalPath, _path("DIR", "Write each image's map there, as a PNG.")]


class BenchmarkOptions(RunOptions, PrecisionOptions, WeightsOptions, total=False):
    batch_size: Annotated[int, Flag("N", "Images in each run.", 1, most=1024)]
    runs: Annotated[
        int, Flag("N", "Timed runs of each model.", defaults.TIMED_RUNS, most=1_000_000)
    ]
    data: Annotated[OptionalPath, _path("DIR", "Images to time a cascade on. They need no labels.")]
    duration: Annotated[float | None, Flag("SECONDS", "Then run a camera loop for this long.")]
    rate: Annotated[float | None, Flag("FPS", "The camera's frames a second. [default: flat out]")]
    deadline: Annotated[float | None, Flag("MS", "The time allowed a frame. [default: one period]")]
    frame_size: Annotated[
        tuple[int, int],
        Flag("WIDTH HEIGHT", "The size of the camera's frames.", defaults.FRAME_SIZE),
    ]


class PackOptions(TypedDict, total=False):
    frame_size: Annotated[
        tuple[int, int] | None, Flag("WIDTH HEIGHT", "For deepstream: the camera's frames.")
    ]


class InspectOptions(WeightsOptions, TableOptions, PrivacyOptions, total=False):
    data: Annotated[OptionalPath, _path("DIR", "Images to run it on. They need no labels.")]
    out: Annotated[OptionalPath, _path("DIR", "Where to write a page, and its figures as JSON.")]
    limit: Annotated[int, Flag("N", "How many images to draw.", 48, most=inf)]
