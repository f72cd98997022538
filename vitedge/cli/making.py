"""The commands that write a run folder."""

from pathlib import Path
from typing import Annotated

from typer import Option

import vitedge
from vitedge import defaults
from vitedge.cli import options, output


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


def demo(out: options.Out = Path(defaults.DEMO_FOLDER)) -> None:
    """Run the whole job on a small synthetic task."""
    output.show_results(vitedge.demo(out), out)
    print("The task is synthetic: it shows the workflow, not the accuracy on real photos.")
