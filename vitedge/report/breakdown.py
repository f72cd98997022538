"""Where a model's speed came from and its accuracy went: by step, operator, layer and block."""

from vitedge.measure.analysis_schema import Analysis, BlockSummary, Step
from vitedge.measure.results import Results, Variant
from vitedge.report.cells import (
    ABSENT,
    Cell,
    Table,
    describe_drop,
    describe_range,
    describe_ranks,
    figure,
    milliseconds,
    share,
)

MAX_OPERATORS = 8
PARTS = "qkv_basis", "query", "key", "value", "proj", "fc1_basis", "fc1", "fc2", "fc2_basis"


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
        f"{results.reference}. All are scored on the same {analysis.step_images:,} of the scoring "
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
        f"{analysis.layer_images} images that do not score. A layer in brackets is in float, and "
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
