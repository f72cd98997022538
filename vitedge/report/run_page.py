"""`report.html`, and the page that compares runs. They have no script, and need no network."""

import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from markupsafe import Markup
from PIL import Image

from vitedge.measure.results import (
    Analysis,
    BlockSummary,
    Pictured,
    Results,
    Segmented,
    Step,
    Variant,
)
from vitedge.report import headline, plots, summary
from vitedge.report.cells import (
    ABSENT,
    Cell,
    Table,
    describe_drop,
    describe_range,
    describe_ranks,
    figure,
    milliseconds,
    notes,
    share,
)
from vitedge.report.groups import Group, describe_differences
from vitedge.report.html import OF_A_RUN, data_address, render, terms_in
from vitedge.report.plot_points import Chart, charts
from vitedge.runtime.manifest import read_manifest
from vitedge.runtime.maps import with_palette
from vitedge.support.messages import InputError, first_line

MAX_OPERATORS = 8
PARTS = "qkv_basis", "query", "key", "value", "proj", "fc1_basis", "fc1", "fc2", "fc2_basis"
MAX_CLASSES = 30
HEAT = "In the pictures, yellow nears the threshold and red is past it. Any mask is outlined."
# Past this many groups, each gets only its first plot, so that the page stays small.
MAX_WITH_ALL_PLOTS = 8


def breakdown(results: Results, variant: Variant) -> dict[str, Table]:
    """By title, for what there is."""
    own, whole = variant.analysis or Analysis(), results.variant(results.reference).analysis
    whole = whole or Analysis()
    has_same_blocks = own.blocks and whole.blocks and not variant.is_student
    tables = {
        "One step for each pass": own.steps[1:] and _steps(own, results),
        "Time by operator": own.operators_ms and _operators(own, whole, variant.name),
        "The slowest layers": _slowest_layers(variant),
        "What each block keeps": has_same_blocks and _blocks(own.blocks, whole.blocks),
        "Sensitivity to rounding": own.layers and _to_rounding(own),
        "Sensitivity to noise": own.layers and _to_noise(own),
    }
    return {title: table for title, table in tables.items() if isinstance(table, Table)}


def _steps(analysis: Analysis, results: Results) -> Table:
    # Earlier releases stored a second timing of the two ends.
    own = next(each for each in results.variants if each.analysis is analysis)
    steps = list(analysis.steps)
    for at, end in ((0, results.variant(results.reference)), (-1, own)):
        steps[at] = steps[at].model_copy(
            update={"speedup": end.speedup, "speedup_ci": end.speedup_ci}
        )
    fastest = max(step.speedup or 0 for step in steps)
    most = max(100 - step.agreement for step in steps if step.agreement is not None)
    rows = [_step_row(step, results.reference, fastest, most) for step in steps]
    caption = (
        f"Each row is the exported model after that pass and those above, against "
        f"{results.reference}. All are scored on the same {analysis.step_images:,} of the test "
        "images, where changed answers are the steadier figure."
    )
    if any(step.agreement is None for step in steps):
        caption += " A model is not scored before its head is refitted."
    headings = ["after", "speed", "speed interval", "answers changed %", "drop", "95% interval"]
    headings += ["GMACs", "file MB"]
    return Table(headings, rows, caption)


def _step_row(step: Step, reference: str, fastest: float, most: float) -> list[str | Cell]:
    changed = None if step.agreement is None else 100 - step.agreement
    return [
        " + ".join(step.passes) or reference,
        Cell(figure(step.speedup, "{:.2f}x"), bar=share(step.speedup, fastest)),
        describe_range(step.speedup_ci if step.passes else None),
        Cell(figure(changed, "{:.1f}"), bar=share(changed, most)),
        describe_drop(step.drop),
        describe_range(step.drop_ci),
        f"{step.gmacs:.2f}",
        f"{step.size_mb:.1f}",
    ]


def _operators(own: Analysis, whole: Analysis, name: str) -> Table:
    sides = own.operators_ms, whole.operators_ms
    totals = [sum(side.values()) for side in sides]

    def weight(operator: str) -> float:
        return max(share(side.get(operator), sum(side.values())) for side in sides)

    shown = sorted(sides[0] | sides[1], key=weight, reverse=True)[:MAX_OPERATORS]
    shown.sort(key=lambda operator: -sides[0].get(operator, 0))
    times = {operator: [side.get(operator) for side in sides] for operator in shown}
    times["the rest"] = [sum(side[each] for each in side if each not in shown) for side in sides]
    rows: list[list[str | Cell]] = []
    for operator, pair in times.items():
        shares = zip(pair, map(share, pair, totals), strict=True)
        rows.append([operator, *(Cell(milliseconds(time), bar=part) for time, part in shares)])
    caption = "Bars are shares of each model's time. The profiler adds a little to every node."
    return Table(["operator", f"{name}, ms", "original, ms"], rows, caption)


def _slowest_layers(variant: Variant) -> Table | None:
    if not (layers := variant.built_engine and variant.built_engine.slowest_layers_ms):
        return None
    most = max(time for _, time in layers)
    rows = [(name, Cell(f"{time:.3f}", bar=share(time, most))) for name, time in layers]
    return Table(["layer", "ms"], rows, "As TensorRT fused and timed them.")


def _blocks(own: list[BlockSummary], whole: list[BlockSummary]) -> Table:
    kept = {block.origin: (index, block) for index, block in enumerate(own)}
    has_ranks = any(block.ranks for block in own)
    rows: list[list[str | Cell]] = []
    for origin, before in enumerate(whole):
        if origin not in kept:
            rows.append([f"{origin}, dropped", *[Cell(ABSENT, bar=0)] * 3, *[ABSENT] * has_ranks])
            continue
        index, after = kept[origin]
        kinds = "heads", "mlp_width", "tokens_out"
        pairs = ((getattr(after, kind), getattr(before, kind)) for kind in kinds)
        cells = (Cell(str(left), bar=share(left, full)) for left, full in pairs)
        name = str(origin) if index == origin else f"{origin}, now {index}"
        rows.append([name, *cells, *[describe_ranks(after)] * has_ranks])
    caption = "Bars are shares of the original's. Tokens are those that leave, the class token too."
    return Table(["block", "heads", "MLP width", "tokens", *["ranks"] * has_ranks], rows, caption)


def _to_rounding(analysis: Analysis) -> Table:
    caption = (
        "Each layer's share, in %, of the KL divergence from rounding one at a time, on "
        f"{analysis.layer_images} training images. A layer in brackets is in float, and "
        "its figure is for plain INT8."
    )
    return _layer_grid(analysis, "rounding", caption)


def _to_noise(analysis: Analysis) -> Table:
    caption = "The same, for noise of a tenth of a layer's output. Low figures best bear pruning."
    return _layer_grid(analysis, "noise", caption)


def _layer_grid(analysis: Analysis, kind: str, caption: str) -> Table:
    values = {layer.name: getattr(layer, kind) for layer in analysis.layers}
    most = max(value for name, value in values.items() if name.startswith("layers."))
    total, cells = sum(values.values()), {}
    for layer in analysis.layers:
        form = "({:.1f})" if kind == "rounding" and not layer.quantized else "{:.1f}"
        text = form.format(100 * share(values[layer.name], total))
        cells[layer.name] = Cell(text, shade=share(values[layer.name], most) ** 0.5)
    parts = [part for part in PARTS if any(name.endswith(f".{part}") for name in cells)]
    rows: list[list[str | Cell]] = [
        [str(index), *(cells.get(f"layers.{index}.{part}", ABSENT) for part in parts)]
        for index in range(len(analysis.blocks))
    ]
    ends = [f"{name} {cells[name].text}" for name in ("embed", "head") if name in cells]
    caption += f" Outside the blocks: {', '.join(ends)}. In all it is {total:.2g}."
    return Table(["block", *parts], rows, caption)


@dataclass(frozen=True)
class View:
    """A chart for a wide screen and a narrow one. `labels` are the key to its numbers."""

    title: str
    draw: Callable[[plots.Canvas], str]
    caption: str
    labels: Sequence[str] = ()

    @property
    def drawings(self) -> dict[str, Markup]:
        return {canvas.name: Markup(self.draw(canvas)) for canvas in (plots.WIDE, plots.NARROW)}


@dataclass(frozen=True)
class Gallery:
    """`shown` are pictures of some of `total` images, and `which` says which."""

    title: str
    total: int
    shown: list[Pictured]
    which: str = "that are furthest from the threshold"


@dataclass(frozen=True)
class ClassSection:
    """One model's classes, and what it changed. `pictured` is empty if no image may be shown."""

    title: str
    name: str
    changes: Analysis | None
    pictured: Analysis
    galleries: list[Gallery]
    segmented: list[Segmented]
    colours: list[tuple[str, str]]
    gate: str | None
    losers: Table | None
    unknown: Table | None
    matrix: Table | None
    matrix_title: str


def render_page(results: Results, folder: Path | None = None, is_linked: bool = False) -> str:
    """Without the run's `folder`, no picture is shown.

    One that `is_linked` is for a page in that folder, which then shows none anywhere else.
    """
    best, advised = results.picked, headline.advised_model(results)
    compressed = [each for each in results.variants if each.role == "compressed"]
    compressed.sort(key=lambda each: each is not advised)
    breakdowns = [(each.name, found) for each in compressed if (found := breakdown(results, each))]
    shown = {each.name: each for each in (best, advised, results.variant(results.chosen))}.values()
    sections = [_class_section(results, each, folder) for each in shown]
    bars = " against the original, on the same images" * (len(results.variants) > 1)
    variants, front = summary.variant_table(results), summary.front_table(results)
    tables = [variants, front, *(table for _, some in breakdowns for table in some.values())]
    return render(
        "run.html",
        results=results,
        answers=headline.answers(results),
        command=headline.run_command(results),
        views=[*_gate_views(best, results), *_views(charts([("", results)]), "run", bars)],
        variants=variants,
        notes=[*notes(results.variants), *summary.describe_search(results)],
        advised=advised.name,
        advice=headline.advice(results),
        breakdowns=breakdowns,
        front=front,
        sections=[
            each for each in sections if each.matrix or each.changes or each.pictured.token_maps
        ],
        picture=str if is_linked else folder and partial(_picture, folder),
        is_linked=is_linked,
        conditions=summary.condition_rows(results),
        terms=terms_in([*tables, *(each.matrix for each in sections)], OF_A_RUN),
    )


def render_runs(groups: Sequence[Group]) -> str:
    most = None if len(groups) <= MAX_WITH_ALL_PLOTS else 1
    views = [
        _views(
            x.charts[:most],
            f"group-{at}",
            ", each model's own" if x.runs[1:] else " against the original",
        )
        for at, x in enumerate(groups)
    ]
    return render(
        "runs.html",
        groups=list(zip(groups, views, strict=True)),
        differences=describe_differences(groups),
        terms=terms_in([group.table for group in groups], OF_A_RUN),
    )


def _class_section(results: Results, model: Variant, folder: Path | None) -> ClassSection:
    with_images = folder is not None
    changes = model.analysis if model.role != "reference" else None
    has_pixels = summary.has_pixels(model.classes)
    has_matrix = not (model.anomaly or has_pixels or summary.has_several_labels(model.classes))
    if len(model.classes) > MAX_CLASSES and has_matrix:
        matrix = summary.confusions_table(model.classes, results.variant(results.reference).classes)
    else:
        matrix = summary.class_table(model.classes, MAX_CLASSES) if model.classes else None
    title = f"{'By class' if model.role == 'reference' else 'What changed'}: {model.name}"
    said = [summary.describe_gate(model.gate)] if model.gate else []
    said += [summary.describe_anomaly(model.anomaly), HEAT * with_images] if model.anomaly else []
    kind = "Each label" if summary.has_several_labels(model.classes) else "Confusion"
    return ClassSection(
        title=title if model.name == results.recommended else f"{title}, which is not recommended",
        name=model.name,
        changes=changes if model.classes and not has_pixels else None,
        pictured=changes if changes and with_images else Analysis(),
        galleries=_galleries(model) if with_images else [],
        segmented=model.segmented if with_images else [],
        colours=_class_colours(model, folder) if folder and model.segmented else [],
        gate=" ".join(filter(None, said)),
        losers=summary.losers_table(model.classes),
        unknown=summary.unknown_table(model.classes) if len(model.classes) > MAX_CLASSES else None,
        matrix=matrix,
        matrix_title="Each kind" if model.anomaly else "Each class" if has_pixels else kind,
    )


def _class_colours(model: Variant, folder: Path) -> list[tuple[str, str]]:
    """A colour goes by a class's number, which only the model's manifest has.

    The results leave out the classes that no test mask shows, so a key from them could be wrong.
    """
    try:
        labels = read_manifest(folder / model.bundle)["labels"] if model.bundle else []
    except InputError:  # the results were copied without their bundles
        return []
    painted = with_palette(np.arange(len(labels), dtype=np.uint8)[None]).convert("RGB")
    colours = (f"#{colour.tobytes().hex()}" for colour in np.asarray(painted)[0])
    return list(zip(labels, colours, strict=True))


def _galleries(model: Variant) -> list[Gallery]:
    if not (gate := model.gate):
        return []
    kinds = (
        ("Missed defects", gate.escapes, True),
        ("Rejected good parts", gate.false_rejects, False),
    )
    total, spread = gate.escapes.total - gate.escapes.count, "at even steps from the highest score"
    caught = [Gallery("Caught defects", total, model.caught, spread)] if model.caught else []
    return caught + [
        Gallery(title, rate.count, shown)
        for title, rate, passed in kinds
        if (shown := [each for each in model.mistakes if each.passed == passed])
    ]


def _views(some: Sequence[Chart], key: str, bars: str) -> list[View]:
    caption = (
        f"{plots.KEY}. Up and to the left is better, and the steps are the Pareto front. Bars are "
        f"95% intervals{bars}. Point at a model for its name and figures, which the table has too."
    )
    return [
        View(
            chart.cost.title,
            partial(plots.inline_svg, chart, key=key + chart.cost.title),
            caption,
            [point.label for point in chart.labelled],
        )
        for chart in some
    ]


def _gate_views(model: Variant, results: Results) -> Iterator[View]:
    if not (gate := model.gate):
        return
    if model.anomaly:
        caption = (
            f"What {model.name} gives the test images. It rejects all to the right of the "
            "threshold, which was set on other images."
        )
        yield View("Scores", partial(plots.scores_svg, model.anomaly, gate), caption)
    if gate.curve and gate.escapes.total and gate.false_rejects.total:
        caption = (
            f"What each threshold would give {model.name} on the test images. Its own is "
            "ringed, and was set on other images. Both limits hold within the shaded corner."
        )
        yield View("Pass or reject", partial(plots.error_curve_svg, gate, results.budget), caption)


def _picture(folder: Path, name: str) -> str:
    try:
        stored = (folder / name).read_bytes()
        Image.open(io.BytesIO(stored), formats=["JPEG"]).load()
    except OSError as error:
        raise InputError(
            f"{folder / name} is missing or damaged ({first_line(error)}). Copy the whole run "
            "folder, run its command again, or leave out --images."
        ) from error
    return data_address(stored)
