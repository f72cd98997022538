"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

MODEL_HELP = "A timm name, a Hugging Face id or folder, torchvision:NAME, or a vitedge bundle."

Model = Annotated[str, Argument(metavar="MODEL", help=MODEL_HELP)]
Data = Annotated[
    Path, Option(metavar="DIR", help="A folder of class folders, or one holding train/ and val/.")
]
Calibration = Annotated[
    Path | None, Option(metavar="DIR", help="Images to calibrate on. They need no labels.")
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
    Path | None, Option(metavar="FILE", help="A state dictionary to load into MODEL.")
]
Limit = Annotated[int | None, Option(metavar="N", help="Score only N images, drawn at random.")]
Threads = Annotated[
    int | None, Option(metavar="N", help="CPU threads to score and time with. [default: all]")
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
