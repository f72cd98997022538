"""Each command is a few lines over the public API, which loads only once a command runs."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

import vitedge
from vitedge import defaults
from vitedge.cli import options, output

app = Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"vitedge {vitedge.__version__}")
        raise Exit


@app.callback()
def vitedge_command(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Make Vision Transformers fit edge devices, and measure what it cost.

    Exit codes: 0 success, 1 failure, 2 bad usage or input, 3 a missed budget.
    """


@app.command()
def compress(
    model: options.Model,
    data: options.Data,
    out: options.Out,
    calibration: options.Calibration = None,
    recipe: Annotated[
        list[str] | None,
        Option(
            metavar="NAME|FILE",
            help="One of `vitedge recipes`, or your own YAML file. Repeat it to compare several. "
            f"[default: {defaults.RECIPE}]",
        ),
    ] = None,
    target: options.Target = defaults.TARGET,
    device: options.Device = None,
    device_python: options.DevicePython = None,
    precision: options.FloatPrecision = None,
    baseline: options.Baselines = None,
    max_drop: Annotated[
        float | None, Option(metavar="POINTS", help="Exit 3 if more top-1 than this is lost.")
    ] = None,
    max_class_drop: options.MaxClassDrop = None,
    ok_class: options.OkClass = None,
    max_escape: options.MaxEscape = None,
    group_by: options.GroupBy = None,
    limit: options.Limit = None,
    threads: options.Threads = None,
    weights: options.Weights = None,
    labels: options.Labels = None,
    roi: options.Roi = None,
    resize: options.Resize = None,
    mean: options.Mean = None,
    std: options.Std = None,
    no_analysis: options.NoAnalysis = False,
    no_images: options.NoImages = False,
) -> None:
    """Compress a model, and measure it beside CNN baselines."""
    results = vitedge.compress(
        model,
        data,
        out,
        calibration=calibration,
        recipe=recipe or defaults.RECIPE,
        target=target,
        device=device,
        device_python=device_python,
        precision=precision,
        baselines=baseline or defaults.BASELINES,
        max_drop=max_drop,
        max_class_drop=max_class_drop,
        ok_class=ok_class,
        max_escape=max_escape,
        group_by=group_by,
        analysis=not no_analysis,
        images=not no_images,
        limit=limit,
        threads=threads,
        weights=weights,
        labels=labels,
        **options.framing(roi, resize, mean, std),
    )
    output.show_results(results, out)


@app.command()
def search(
    model: options.Model,
    data: options.Data,
    out: options.Out,
    max_drop: Annotated[
        float | None, Option(metavar="POINTS", help="Find the fastest that loses no more top-1.")
    ] = None,
    max_latency: Annotated[
        float | None, Option(metavar="MS", help="Find the most accurate that is no slower.")
    ] = None,
    time_budget: Annotated[
        float, Option(metavar="MINUTES", help="For the whole command.")
    ] = defaults.SEARCH_MINUTES,
    calibration: options.Calibration = None,
    target: options.Target = defaults.TARGET,
    device: options.Device = None,
    device_python: options.DevicePython = None,
    precision: options.FloatPrecision = None,
    baseline: options.Baselines = None,
    max_class_drop: options.MaxClassDrop = None,
    ok_class: options.OkClass = None,
    max_escape: options.MaxEscape = None,
    group_by: options.GroupBy = None,
    limit: options.Limit = None,
    threads: options.Threads = None,
    weights: options.Weights = None,
    labels: options.Labels = None,
    roi: options.Roi = None,
    resize: options.Resize = None,
    mean: options.Mean = None,
    std: options.Std = None,
    no_analysis: options.NoAnalysis = False,
    no_images: options.NoImages = False,
) -> None:
    """Find the recipe that suits a budget, on latency measured at the target."""
    results = vitedge.search(
        model,
        data,
        out,
        max_drop=max_drop,
        max_latency=max_latency,
        time_budget=time_budget,
        calibration=calibration,
        target=target,
        device=device,
        device_python=device_python,
        precision=precision,
        baselines=baseline or defaults.BASELINES,
        max_class_drop=max_class_drop,
        ok_class=ok_class,
        max_escape=max_escape,
        group_by=group_by,
        analysis=not no_analysis,
        images=not no_images,
        limit=limit,
        threads=threads,
        weights=weights,
        labels=labels,
        **options.framing(roi, resize, mean, std),
    )
    output.show_results(results, out)


@app.command()
def finetune(
    model: options.Model,
    data: options.Data,
    out: options.Out,
    mode: Annotated[
        str,
        Option(
            "--mode",
            metavar="auto|probe|full",
            help="Fit only a new head, or train everything. `auto` is `full` on a GPU.",
        ),
    ] = "auto",
    size: Annotated[
        str | None, Option(metavar="PX|HxW", help="Another input size. [default: the model's]")
    ] = None,
    epochs: Annotated[
        int | None, Option(metavar="N", help="At most so many. [default: 10]")
    ] = None,
    batch_size: Annotated[
        int | None, Option(metavar="N", help="Images in each update. [default: 32]")
    ] = None,
    learning_rate: Annotated[float | None, Option(metavar="RATE", help="The peak rate.")] = None,
    seed: Annotated[int | None, Option(metavar="N", help="For the order and augmentation.")] = None,
    training: Annotated[
        Path | None, Option(metavar="FILE", help="Further training settings, in YAML.")
    ] = None,
    group_by: options.GroupBy = None,
    ok_class: options.OkClass = None,
    max_escape: options.MaxEscape = None,
    threads: options.Threads = None,
    weights: options.Weights = None,
    labels: options.Labels = None,
    roi: options.Roi = None,
    resize: options.Resize = None,
    mean: options.Mean = None,
    std: options.Std = None,
) -> None:
    """Teach a model your own classes."""
    results = vitedge.finetune(
        model,
        data,
        out,
        mode=mode,
        size=options.image_size(size),
        epochs=epochs,
        batch_size=batch_size,
        learning_rate=learning_rate,
        seed=seed,
        training=training,
        group_by=group_by,
        ok_class=ok_class,
        max_escape=max_escape,
        threads=threads,
        weights=weights,
        labels=labels,
        **options.framing(roi, resize, mean, std),
    )
    output.show_results(results, out)


@app.command()
def export(
    model: options.Model,
    out: options.Out,
    target: options.Target = defaults.TARGET,
    precision: Annotated[
        str | None,
        Option(
            metavar="fp32|fp16|bf16|int8|fp8",
            help="[default: a quantized model's own, or else the target's float]",
        ),
    ] = None,
    calibration: options.Calibration = None,
    weights: options.Weights = None,
    labels: options.Labels = None,
    roi: options.Roi = None,
    resize: options.Resize = None,
    mean: options.Mean = None,
    std: options.Std = None,
) -> None:
    """Write a model as a bundle, without measuring it."""
    results = vitedge.export_model(
        model,
        out,
        target=target,
        precision=precision,
        calibration=calibration,
        weights=weights,
        labels=labels,
        **options.framing(roi, resize, mean, std),
    )
    output.show_results(results, out)


@app.command()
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


@app.command()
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


@app.command()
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


@app.command()
def inspect(
    model: options.Model,
    data: Annotated[
        Path | None, Option(metavar="DIR", help="Images to run it on. They need no labels.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Where to write a page, and its figures as JSON.")
    ] = None,
    limit: Annotated[
        int, Option(metavar="N", help="How many images to draw.")
    ] = defaults.INSPECTED_IMAGES,
    no_images: options.NoImages = False,
    weights: options.Weights = None,
    as_json: options.Json = False,
) -> None:
    """Show a model's size and blocks, and look inside it."""
    found = vitedge.inspect_model(
        model, weights=weights, data=data, out=out, limit=limit, images=not no_images
    )
    output.show_inspection(found, out, as_json)


@app.command()
def report(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Run folders, or results files.")],
    out: Annotated[
        Path, Option(metavar="FILE", help="Ending in .html, .md, .csv, .json, .png or .svg.")
    ],
    no_images: options.NoImages = False,
) -> None:
    """Compare finished runs, or write one in another format."""
    output.show_written(vitedge.write_report(runs, out, images=not no_images))


@app.command()
def recipes(
    name: Annotated[
        str | None, Argument(metavar="[NAME]", help="Print this one, to start your own from.")
    ] = None,
) -> None:
    """List the recipes that ship with vitedge."""
    output.show_recipes(name)


@app.command()
def doctor(
    device: options.Device = None,
    device_python: options.DevicePython = None,
    as_json: options.Json = False,
) -> None:
    """Show what is installed, which targets work, and how to mend the rest."""
    output.show_diagnosis(vitedge.doctor(device=device, device_python=device_python), as_json)


@app.command()
def demo(out: options.Out = Path(defaults.DEMO_FOLDER)) -> None:
    """Run the whole job on a small synthetic task."""
    output.show_results(vitedge.demo(out), out)
    print("The task is synthetic: it shows the workflow, not the accuracy on real photos.")
