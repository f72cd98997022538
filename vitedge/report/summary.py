"""The plain facts of a run, a model or a class, as rows that any view can show."""

from collections import Counter
from collections.abc import Callable

from vitedge.measure.results import Inspection, Results
from vitedge.measure.verdict import NOT_MEASURED, describe_change
from vitedge.report.cells import (
    Cell,
    Table,
    describe_board,
    describe_drop,
    describe_engine,
    describe_range,
    describe_ranks,
    figure,
    milliseconds,
    models_table,
    share,
)
from vitedge.tasks.figures import REJECTED, AnomalyFigures, ClassFigures, GateFigures, Rate
from vitedge.tasks.metrics import title_of

FRONT_HEADINGS = "recipe", "ms", "divergence", "drop", "at most", "agrees %"
FRONT_CAPTION = (
    "The candidates that no other beat in both speed and loss. These are estimates: latency from "
    "timed samples, and loss from the training images. Give one to compress as --recipe to "
    "measure it."
)
MAX_LISTED = 12
CLASS_COLUMNS: dict[str, Callable[[ClassFigures], str]] = {
    "recall": lambda each: f"{each.recall:.1f}",
    "precision": lambda each: figure(each.precision, "{:.1f}"),
    "drop": lambda each: describe_drop(each.drop, 1),
    "passed %": lambda each: f"{100 * (each.passed or 0) / each.images:.1f}",
    "unknown %": lambda each: f"{100 * (each.unknown or 0) / each.images:.1f}",
}


def variant_table(results: Results) -> Table:
    marked = [each.name for each in results.variants].index(results.picked.name)
    return models_table(results.variants, marked)


def condition_rows(results: Results) -> dict[str, str]:
    where, data, board = results.conditions, results.data, results.conditions.board
    host = f", at {where.host}" if where.host else ""
    packages = {"vitedge": results.vitedge_version} | results.packages
    rows = {
        "Target": results.target,
        "Hardware": f"{where.processor}, {where.system}{host}",
        "Engine": where.engine,
        "Threads": f"{where.threads}, at batch {results.batch_size}",
        "Power mode": describe_board(board, where.temperature_c) if board else "None reported.",
        "Timing": results.timed_runs
        and f"{results.timed_runs} runs of each model after warm-up, in turns with the others and "
        "without preprocessing. RAM is the peak of a process that only loads and runs it.",
        "Engines": " ".join(
            describe_engine(each.name, each.built_engine)
            for each in results.variants
            if each.built_engine
        ),
        "Data": data
        and f"{data.description} It used {data.scoring_images} test images and "
        f"{data.fitting_images} training images, {data.validation_images} of those only for "
        f"validation. Drop is in points of {title_of(results.metric)} against "
        f"{results.reference}, on the same images.",
        "Data digest": data and data.digest,
        "Versions": ", ".join(f"{name} {version}" for name, version in packages.items()),
        "Finished": results.finished,
    }
    return {name: said for name, said in rows.items() if said and isinstance(said, str)}


def describe_model(found: Inspection) -> list[str]:
    height, width = found.preprocessing.size
    lists = {"Steps taken": found.steps, "Kept in float": found.float_layers}
    return [
        f"{found.source.name}: {found.classes} classes, {height} x {width} px, "
        f"{found.precision.upper()}, licence {found.source.licence or 'unknown'}.",
        f"{found.parameters:,} parameters and {found.gmacs:.2f} GMACs, of which the exported file "
        f"runs {found.gmacs_exported:.2f}.",
        *(f"{heading}: {', '.join(names)}." for heading, names in lists.items() if names),
    ]


def block_table(found: Inspection) -> Table:
    most_parameters = max(block.parameters for block in found.blocks)
    most_work = max(block.gmacs for block in found.blocks)
    has_ranks = any(block.ranks for block in found.blocks)
    rows: list[list[str | Cell]] = [
        [
            *map(str, (index, block.heads, block.mlp_width, block.tokens_in, block.tokens_out)),
            *[describe_ranks(block)] * has_ranks,
            Cell(f"{block.parameters:,}", bar=share(block.parameters, most_parameters)),
            Cell(f"{block.gmacs:.3f}", bar=share(block.gmacs, most_work)),
        ]
        for index, block in enumerate(found.blocks)
    ]
    headings = ["block", "heads", "MLP width", "tokens in", "tokens out", *["ranks"] * has_ranks]
    headings += ["parameters", "GMACs"]
    return Table(headings, rows, "A last block computes only the tokens that the classifier reads.")


def front_table(results: Results) -> Table | None:
    rows = [
        [
            each.recipe,
            milliseconds(each.latency_ms),
            figure(each.divergence, "{:.4f}"),
            describe_drop(each.drop),
            describe_drop(each.drop_bound),
            figure(each.agreement, "{:.1f}"),
        ]
        for each in (results.search.front if results.search else [])
    ]
    return Table(FRONT_HEADINGS, rows, FRONT_CAPTION) if rows else None


def describe_search(results: Results) -> list[str]:
    if not (search := results.search):
        return []
    winner = search.winner
    fitted = (
        f"{results.model} did not know these classes, so it was given a head for them. That model "
        "is the original."
    )
    said = [fitted] * search.fitted_head + [
        f"The search took {search.seconds / 60:.1f} minutes. It expected "
        f"{milliseconds(winner.latency_ms)} ms and, from {search.judging_images} training "
        f"images, that its winner {describe_change(winner.drop or 0)}, with a 90% bound of "
        f"{winner.drop_bound or 0:.2f}."
    ]
    if search.judges and results.variant(results.chosen).is_student:
        said.append(
            f"With no labels there, {' and '.join(search.judges)} checked the student. That "
            "estimate is too low if the student was trained on those images."
        )
    return said


def class_table(classes: list[ClassFigures], most: int) -> Table:
    """With the confusion matrix, or past `most` classes only those that fare worst."""
    if has_several_labels(classes):
        return _label_table(classes, most)
    if has_pixels(classes):
        return _iou_table(classes, most)
    if has_no_confusion(classes):
        return _kind_table(classes, most)
    answers = [each.label for each in classes]
    has_drops = any(each.drop is not None for each in classes)
    caption = "A numbered column counts the images that were given that class."
    if len(classes) > most:
        caption = f"The {most} of {len(classes)} classes that fare worst. The JSON has them all."
        classes, answers = sorted(classes, key=lambda c: (-(c.drop or 0), c.recall))[:most], []
    has_gate = any(each.passed is not None for each in classes)
    extras = {"rejected": [each.confusion.get(REJECTED, 0) for each in classes]} if has_gate else {}
    listed = [*answers, REJECTED]
    extras["other"] = [x.images - sum(x.confusion.get(to, 0) for to in listed) for x in classes]
    extras = {name: counts for name, counts in extras.items() if answers and any(counts)}
    if "rejected" in extras:
        caption += " One that was labelled good, but did not pass, is under rejected."
    kinds = ["passed %"] if has_gate else ["recall", "precision"]
    kinds += ["drop"] * has_drops + ["unknown %"] * any(x.unknown is not None for x in classes)
    counted = [str(number) for number in range(1, len(answers) + 1)] or ["images"]
    rows: list[list[str | Cell]] = []
    for at, each in enumerate(classes):
        counts = [*(each.confusion.get(to, 0) for to in answers), *(x[at] for x in extras.values())]
        shaded = [Cell(str(count), shade=share(count, each.images) ** 0.4) for count in counts]
        name = f"{at + 1} {each.label}" if answers else each.label
        figures = (CLASS_COLUMNS[kind](each) for kind in kinds)
        rows.append([name, *figures, *(shaded or [Cell(str(each.images))])])
    return Table(["class", *kinds, *counted, *extras], rows, caption)


def unknown_table(classes: list[ClassFigures]) -> Table | None:
    """For where the classes are too many to list."""
    worst = sorted((x for x in classes if x.unknown), key=lambda x: -(x.unknown or 0) / x.images)
    rows = [[x.label, CLASS_COLUMNS["unknown %"](x), str(x.images)] for x in worst[:MAX_LISTED]]
    caption = f"{len(rows)} of the {len(worst)} classes that have unknown images. The JSON has all."
    return Table(["class", "unknown %", "images"], rows, caption) if rows else None


def has_several_labels(classes: list[ClassFigures]) -> bool:
    return any(each.f1 is not None for each in classes)


def has_pixels(classes: list[ClassFigures]) -> bool:
    return any(each.iou is not None for each in classes)


def _iou_table(classes: list[ClassFigures], most: int) -> Table:
    """Twice as many are listed, as it is narrow."""
    has_drops = any(each.drop is not None for each in classes)
    caption = "Recall and precision count pixels."
    if len(classes) > 2 * most:
        caption = (
            f"The {2 * most} of {len(classes)} classes that fare worst. The JSON has them all."
        )
        classes = sorted(classes, key=lambda each: (-(each.drop or 0), each.iou))[: 2 * most]
    rows: list[list[str | Cell]] = [
        [
            each.label,
            Cell(figure(each.iou, "{:.1f}"), bar=share(each.iou, 100)),
            *[describe_drop(each.drop, 1), describe_range(each.drop_ci, 1)] * has_drops,
            *(CLASS_COLUMNS[kind](each) for kind in ("recall", "precision")),
            str(each.images),
        ]
        for each in classes
    ]
    drops = ["drop", "95% interval"] * has_drops
    return Table(["class", "IoU", *drops, "recall", "precision", "images"], rows, caption)


def has_no_confusion(classes: list[ClassFigures]) -> bool:
    """An anomaly model tells no kind of defect from another."""
    return all(each.passed is not None and not each.confusion for each in classes)


def _kind_table(kinds: list[ClassFigures], most: int) -> Table:
    """The good parts come first."""
    has_drops = any(each.drop is not None for each in kinds)
    caption = "All but the first row are defects." + " The JSON has the rest." * (len(kinds) > most)
    rows: list[list[str | Cell]] = []
    for each in kinds[:most]:
        rejected = 1 - (each.passed or 0) / each.images
        cell, drop = Cell(f"{100 * rejected:.1f}", bar=rejected), describe_drop(each.drop, 1)
        rows.append([each.label, cell, *[drop] * has_drops, str(each.images)])
    return Table(["kind", "rejected %", *["drop"] * has_drops, "images"], rows, caption)


def describe_anomaly(found: AnomalyFigures) -> str:
    """What the table does not say."""
    said = [f"Its maps have a pixel AP of {found.pixel_ap:.1f}%."] if found.pixel_ap else []
    if recalls := [f"{x:.0f}% at {size} px" for size, x in found.synthetic_recall.items()]:
        said.append(f"Of synthetic defects on validation images, it finds {', '.join(recalls)}.")
    return " ".join(said)


def _label_table(labels: list[ClassFigures], most: int) -> Table:
    caption = "A label is given from its threshold up."
    if len(labels) > most:
        caption = f"The {most} of {len(labels)} labels with the lowest F1. The JSON has them all."
        labels = sorted(labels, key=lambda each: each.f1 or 0)[:most]
    rows = [
        [
            each.label,
            *(
                figure(x, "{:.1f}")
                for x in (each.average_precision, each.f1, each.recall, each.precision)
            ),
            figure(each.threshold, "{:.3g}"),
            str(each.images),
        ]
        for each in labels
    ]
    return Table(["label", "AP", "F1", "recall", "precision", "threshold", "images"], rows, caption)


def answers_lost(figures: ClassFigures) -> int:
    return round((figures.drop or 0) * figures.images / 100) if figures.iou is None else 0


def losers_table(classes: list[ClassFigures]) -> Table | None:
    """By answers, and not by points, or any class of one image would head the list."""
    losers = [each for each in classes if answers_lost(each) > 0]
    if not losers:
        return None
    losers.sort(key=lambda each: (-answers_lost(each), -(each.drop or 0)))
    rows: list[list[str | Cell]] = [
        [
            each.label,
            Cell(str(answers_lost(each)), bar=share(answers_lost(each), answers_lost(losers[0]))),
            str(each.images),
            f"{each.recall + (each.drop or 0):.1f}",
            f"{each.recall:.1f}",
        ]
        for each in losers[:MAX_LISTED]
    ]
    caption = f"Of {len(classes)} classes, {len(losers)} lost more right answers than they gained."
    return Table(["class", "answers lost", "images", "recall before", "after"], rows, caption)


def confusions_table(classes: list[ClassFigures], before: list[ClassFigures]) -> Table | None:
    """The largest cells off the diagonal, for a matrix that is too large to show."""
    now, earlier = _mistakes(classes), _mistakes(before)
    ranked = sorted(now, key=lambda pair: (-now[pair], earlier[pair]))[:MAX_LISTED]
    if not ranked:
        return None
    rows: list[list[str | Cell]] = [
        [*pair, Cell(str(now[pair]), bar=share(now[pair], now[ranked[0]])), str(earlier[pair])]
        for pair in ranked
    ]
    caption = f"The largest errors in the matrix of {len(classes)} classes. The JSON has all of it."
    return Table(["class", "taken for", "images", "before"], rows, caption, text_columns=2)


def describe_gate(gate: GateFigures) -> str:
    if not gate.escapes.total:
        rejected = _rate(gate.false_rejects, "good parts")
        return f"It rejects {rejected}, with 95% confidence. {NOT_MEASURED}"
    return (
        f"Passing only '{gate.ok_class}', it misses {_rate(gate.escapes, 'defects')} and rejects "
        f"{_rate(gate.false_rejects, 'good parts')}. The bounds hold with 95% confidence."
    )


def describe_unknown(unknown: Rate) -> str:
    return f"It rejects {_rate(unknown, 'test images')} as unknown."


def _mistakes(classes: list[ClassFigures]) -> Counter[tuple[str, str]]:
    cells = ((each.label, *cell) for each in classes for cell in each.confusion.items())
    return Counter({(true, said): count for true, said, count in cells if said != true})


def _rate(rate: Rate, what: str) -> str:
    effective = round(rate.effective_images or rate.total)
    counted = f", as they count as {effective} independent ones" * (effective < 0.95 * rate.total)
    return f"{rate.count} of {rate.total} {what} (at most {rate.upper_bound:.2%}{counted})"
