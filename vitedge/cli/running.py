"""The commands that run a model as it is."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import vitedge
from vitedge import defaults
from vitedge.cli import options, output


def evaluate(
    model: options.Model,
    data: options.Data,
    target: options.RunningTarget = None,
    device: options.Device = None,
    device_python: options.DevicePython = None,
    precision: options.FloatPrecision = None,
    limit: options.Limit = None,
    threads: options.Threads = None,
    weights: options.Weights = None,
    labels: options.Labels = None,
    roi: options.Roi = None,
    resize: options.Resize = None,
    mean: options.Mean = None,
    std: options.Std = None,
    stride: options.Stride = 1,
    as_json: options.Json = False,
) -> None:
    """Measure a model's accuracy, on images or clips."""
    evaluation = vitedge.evaluate(
        model,
        data,
        target=target,
        device=device,
        device_python=device_python,
        precision=precision,
        stride=stride,
        limit=limit,
        threads=threads,
        weights=weights,
        labels=labels,
        **options.framing(roi, resize, mean, std),
    )
    output.show_evaluation(evaluation, as_json)


def predict(
    bundle: Annotated[Path, Argument(metavar="BUNDLE", help="A bundle, or its run folder.")],
    images: Annotated[list[Path], Argument(metavar="FILE_OR_DIR...", help="What to classify.")],
    target: options.RunningTarget = None,
    device: options.Device = None,
    device_python: options.DevicePython = None,
    threads: options.Threads = None,
    stride: options.Stride = 1,
    smooth: Annotated[
        int, Option(metavar="N", help="Average over the last N classified frames.")
    ] = 1,
    as_json: options.Json = False,
) -> None:
    """Classify images or clips with a bundle: a line for each image, frame and clip."""
    predictions = vitedge.predict(
        bundle,
        images,
        target=target,
        device=device,
        device_python=device_python,
        threads=threads,
        stride=stride,
        smooth=smooth,
    )
    for prediction in predictions:
        print(prediction.as_line(as_json), flush=True)


def benchmark(
    models: Annotated[list[str], Argument(metavar="MODEL...", help=options.MODEL_HELP)],
    target: options.RunningTarget = None,
    device: options.Device = None,
    device_python: options.DevicePython = None,
    precision: options.FloatPrecision = None,
    batch_size: Annotated[int, Option(metavar="N", help="Images in each run.")] = 1,
    runs: Annotated[int, Option(metavar="N", help="Timed runs of each.")] = defaults.TIMED_RUNS,
    duration: Annotated[
        float | None, Option(metavar="SECONDS", help="Then run a camera loop for this long.")
    ] = None,
    rate: Annotated[
        float | None, Option(metavar="FPS", help="Its frames a second. [default: flat out]")
    ] = None,
    deadline: Annotated[
        float | None, Option(metavar="MS", help="The time allowed a frame. [default: one period]")
    ] = None,
    frame_size: Annotated[
        tuple[int, int], Option(metavar="WIDTH HEIGHT", help="The size of its frames.")
    ] = defaults.FRAME_SIZE,
    threads: options.Threads = None,
    weights: options.Weights = None,
    as_json: options.Json = False,
) -> None:
    """Time models against each other, and under a sustained load."""
    timings = vitedge.benchmark(
        models,
        target=target,
        device=device,
        device_python=device_python,
        precision=precision,
        batch_size=batch_size,
        runs=runs,
        duration=duration,
        rate=rate,
        deadline=deadline,
        frame_size=frame_size,
        threads=threads,
        weights=weights,
    )
    output.show_timings(timings, as_json)
