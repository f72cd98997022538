"""Arguments and options that several commands share."""

import re
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from vitedge import defaults
from vitedge.errors import InputError

MODEL_HELP = "A timm name, a Hugging Face id or folder, torchvision:NAME, or a vitedge bundle."

Model = Annotated[str, Argument(metavar="MODEL", help=MODEL_HELP)]
Data = Annotated[
    Path,
    Option(metavar="DIR", help="Class folders, train/ and val/, or images with a CSV of labels."),
]
Calibration = Annotated[
    Path | None, Option(metavar="DIR", help="Images or clips to calibrate on. They need no labels.")
]
Out = Annotated[Path, Option(metavar="DIR", help="The run folder to write.")]
TARGET_HELP = "One of those that `vitedge doctor` lists. NAME@VERSION picks a TensorRT."
Target = Annotated[str, Option(metavar="NAME", help=TARGET_HELP)]
RunningTarget = Annotated[
    str | None,
    Option(metavar="NAME", help=f"{TARGET_HELP} [default: the CPU; with --device, a bundle's own]"),
]
Device = Annotated[
    str | None, Option(metavar="[USER@]HOST", help="A machine to run on, through your own ssh.")
]
DevicePython = Annotated[
    str | None, Option(metavar="PATH", help="The Python to use on --device. [default: python3]")
]
FloatPrecision = Annotated[
    str | None,
    Option(metavar="fp32|fp16|bf16", help="That of float layers. [default: fp16 on a GPU]"),
]
Weights = Annotated[
    Path | None,
    Option(metavar="FILE", help="A checkpoint to load into MODEL. FILE#KEY picks a copy."),
]
Limit = Annotated[int | None, Option(metavar="N", help="Score only N images, drawn at random.")]
Threads = Annotated[
    int | None, Option(metavar="N", help="CPU threads to score and time with. [default: all]")
]
Stride = Annotated[int, Option(metavar="N", help="Classify every Nth frame of a clip.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
NoAnalysis = Annotated[
    bool, Option("--no-analysis", help="Only measure, and leave the steps out of the report.")
]
NoImages = Annotated[bool, Option("--no-images", help="Show and name none of your images.")]
Labels = Annotated[
    Path | None, Option(metavar="FILE", help="Class names, one a line, in the outputs' order.")
]
Roi = Annotated[
    str | None,
    Option(metavar="LEFT,TOP,WIDTH,HEIGHT", help="The region to look at, in pixels or shares."),
]
Resize = Annotated[
    str | None, Option(metavar="squash|crop|pad", help="How an image is fitted to the input.")
]
Mean = Annotated[str | None, Option(metavar="R,G,B", help="Subtracted from levels of 0 to 1.")]
Std = Annotated[str | None, Option(metavar="R,G,B", help="What they are then divided by.")]
GroupBy = Annotated[
    str | None,
    Option(metavar="folder|REGEX", help="What names a part or lot, which no split then cuts."),
]
Baselines = Annotated[
    list[str] | None,
    Option(
        metavar="NAME[=FILE]",
        help="A timm CNN to compare with, and its weights. Repeat it for more, or give `none`. "
        f"[default: {', '.join(defaults.BASELINES)}]",
    ),
]
MaxClassDrop = Annotated[
    float | None, Option(metavar="POINTS", help="Exit 3 if any class loses more recall.")
]
OkClass = Annotated[
    str | None, Option(metavar="NAME", help="The class of good parts, to pass or reject by.")
]
MaxEscape = Annotated[
    float | None, Option(metavar="RATE", help="The share of defects that may pass, such as 0.01.")
]


def framing(
    roi: str | None, resize: str | None, mean: str | None, std: str | None
) -> dict[str, Any]:
    """These options as the API takes them."""
    lists = {"roi": roi, "mean": mean, "std": std}
    return {"resize": resize} | {name: _numbers(name, text) for name, text in lists.items()}


def image_size(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (sides := re.fullmatch(r"\s*(\d{1,6})(?:\s*[xX,]\s*(\d{1,6}))?\s*", text)):
        raise InputError(f"--size is '{text}'. Give pixels, such as 384, or HEIGHTxWIDTH.")
    return int(sides[1]), int(sides[2] or sides[1])


def _numbers(flag: str, text: str | None) -> list[float] | None:
    try:
        return (
            None if text is None else list(map(float, text.strip("[]()").replace(",", " ").split()))
        )
    except ValueError as error:
        raise InputError(f"--{flag} is '{text}'. Give numbers, with commas between.") from error
