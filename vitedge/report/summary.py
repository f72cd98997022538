"""The plain facts of a run, a search or a model, as rows that any view can show."""

from vitedge.measure.inspection_schema import Inspection
from vitedge.measure.results import Results
from vitedge.measure.verdict import describe_change
from vitedge.outputs.metrics import title_of
from vitedge.report.cells import (
    describe_board,
    describe_drop,
    describe_engine,
    describe_ranks,
    figure,
    milliseconds,
    models_table,
)
from vitedge.report.tables import Cell, Table, share

FRONT_HEADINGS = "recipe", "ms", "divergence", "drop", "at most", "agrees %"
FRONT_CAPTION = (
    "The front, before any distillation. These are estimates: latency from timed samples, and "
    "loss from images that do not score. Give one to compress as --recipe to measure it."
)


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
        and f"{data.description} {data.scoring_images} images were scored, and "
        f"{data.fitting_images} were used to fit the model, {data.validation_images} of them only "
        f"to validate. Drop is in points of {title_of(results.metric)} against "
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
        f"{milliseconds(winner.latency_ms)} ms and, from {search.judging_images} images that do "
        f"not score, that its winner {describe_change(winner.drop or 0)}, and at worst "
        f"{describe_change(winner.drop_bound or 0)}."
    ]
    if search.judges and results.variant(results.chosen).is_student:
        said.append(
            f"With no labels there, {' and '.join(search.judges)} judged the student. That "
            "estimate is too low if the student was trained on those images."
        )
    return said
