"""Every keyword argument of the API, in groups, each with its default and its command-line flag.

The functions' signatures, the commands' flags and the command that a run records all come from
here. `--help` reads it, so it imports no numeric library.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from math import inf
from pathlib import Path
from typing import Annotated, Any, Protocol, TypedDict, runtime_checkable

from vitedge.commands.flags import Flag
from vitedge.support import defaults
from vitedge.support.messages import InputError

PathLike = str | Path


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
_TARGETS = "One of those that `vitedge doctor` lists. NAME@VERSION picks a TensorRT."
_MODES = "Fit only a new head (probe), or every weight (full). `auto` is full on a GPU."
_OUTPUTS = "classes, binary, multi-label or embedding. [default: what the model says]"
_METRICS = (
    "What is scored: top1, balanced-accuracy or macro-f1; map for several labels; recall@1 or "
    "cosine for embeddings."
)
_OWN_PRECISION = "[default: a quantized model's own, or the target's float]"


class WeightsOptions(TypedDict, total=False):
    weights: Annotated[
        OptionalPath | Mapping[str, Any],
        _path("FILE", "MODEL's checkpoint, or a LoRA adapter. FILE#KEY picks a copy."),
    ]
    size: Annotated[
        int | tuple[int, int] | None,
        Flag("PX|HxW", "The input size. [default: the model's]", typed=str | None, parse=_size),
    ]
    filter: Annotated[str | None, Flag("NAME", "To resize with, such as bicubic, fast or opencv.")]


class ModelOptions(WeightsOptions, total=False):
    labels: Annotated[
        OptionalPath | Sequence[str | int],
        _path("FILE", "Class names, one a line, in output order."),
    ]
    roi: Annotated[Numbers, _list("LEFT,TOP,WIDTH,HEIGHT", "The region, in pixels or shares.")]
    resize: Annotated[
        str | None, Flag("squash|crop|pad", "How an image is fitted. Also crop:0.875, or pad:0.")
    ]
    mean: Annotated[Numbers, _list("R,G,B", "Subtracted from levels of 0 to 1.")]
    std: Annotated[Numbers, _list("R,G,B", "What they are then divided by.")]
    bits: Annotated[int | None, Flag("N", "How many a 16-bit file fills. [default: as found]")]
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
        str | None, Flag("fp32|fp16|bf16", "That of float layers. [default: fp16 on a GPU]")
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
    limit: Annotated[int | None, Flag("N", "Score only N images, drawn at random.", most=inf)]


class DropOptions(MetricOptions, total=False):
    max_drop: Annotated[float | None, Flag("POINTS", "What --metric may lose; exit 3 past it.")]
    max_class_drop: Annotated[float | None, Flag("POINTS", "The same for any class's recall.")]


class PrivacyOptions(TypedDict, total=False):
    images: Annotated[bool, Flag("", "Write no picture of your images, and no private page.", True)]


class ReportOptions(TypedDict, total=False):
    images: Annotated[
        bool, Flag("", "Put in pictures of your images, and your paths.", False, is_switch=True)
    ]


class ClipOptions(TypedDict, total=False):
    stride: Annotated[int, Flag("N", "Classify every Nth frame of a clip.", 1)]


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
    max_latency: Annotated[float | None, Flag("MS", "Find the most accurate that is no slower.")]
    time_budget: Annotated[float, Flag("MINUTES", "For the whole run.", defaults.SEARCH_MINUTES)]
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
    epochs: Annotated[int | None, Flag("N", "At most so many. [default: 10]")]
    batch_size: Annotated[int | None, Flag("N", "Images in each update. [default: 32]")]
    learning_rate: Annotated[float | None, Flag("RATE", "The peak rate.")]
    seed: Annotated[int | None, Flag("N", "For the order and augmentation.")]
    training: Annotated[OptionalPath | Mapping[str, Any], _path("FILE", "More settings, in YAML.")]


class ExportOptions(
    BuildOptions,
    ModelOptions,
    TaskOptions,
    DeviceOptions,
    ThreadOptions,
    PrivacyOptions,
    total=False,
):
    data: Annotated[DataLike | None, _path("DIR", "Labelled images, to set thresholds and score.")]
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
    smooth: Annotated[int, Flag("N", "Average over the last N classified frames.", 1)]


class BenchmarkOptions(RunOptions, PrecisionOptions, WeightsOptions, total=False):
    batch_size: Annotated[int, Flag("N", "Images in each run.", 1, most=1024)]
    runs: Annotated[int, Flag("N", "Timed runs of each.", defaults.TIMED_RUNS, most=1_000_000)]
    data: Annotated[OptionalPath, _path("DIR", "Images to time a cascade on. They need no labels.")]
    duration: Annotated[float | None, Flag("SECONDS", "Then run a camera loop for this long.")]
    rate: Annotated[float | None, Flag("FPS", "Its frames a second. [default: flat out]")]
    deadline: Annotated[float | None, Flag("MS", "The time allowed a frame. [default: one period]")]
    frame_size: Annotated[tuple[int, int], Flag("WIDTH HEIGHT", "Its frames' size.", (1280, 720))]


class PackOptions(TypedDict, total=False):
    frame_size: Annotated[
        tuple[int, int] | None, Flag("WIDTH HEIGHT", "For deepstream: the camera's frames.")
    ]


class InspectOptions(WeightsOptions, TableOptions, PrivacyOptions, total=False):
    data: Annotated[OptionalPath, _path("DIR", "Images to run it on. They need no labels.")]
    out: Annotated[OptionalPath, _path("DIR", "Where to write a page, and its figures as JSON.")]
    limit: Annotated[int, Flag("N", "How many images to draw.", 48, most=inf)]
