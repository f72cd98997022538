"""A bundle's `MODEL_CARD.md`."""

import json
import re

from jinja2 import Environment, PackageLoader, StrictUndefined

from vitedge.export.artifact import Manifest
from vitedge.measure.results import Results, Variant
from vitedge.report.cells import COLUMNS, describe_conditions, filled_columns, notes
from vitedge.support.errors import printable

MODEL_CARD_FILE = "MODEL_CARD.md"
LABELS_SHOWN = 20


def render_model_card(manifest: Manifest, variant: Variant, results: Results) -> str:
    cards = Environment(
        loader=PackageLoader("vitedge.report"),
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    cards.filters["code"] = _code
    return cards.get_template("model_card.md").render(
        manifest=manifest,
        variant=variant,
        results=results,
        labels=manifest.labels[:LABELS_SHOWN],
        steps=[(name, json.dumps(step[name])) for step in manifest.steps for name in step],
        figures={heading: COLUMNS[heading](variant) for heading in filled_columns([variant])},
        notes=notes([variant]),
        conditions=describe_conditions(results.conditions, results.batch_size),
    )


def _code(text: object) -> str:
    """Users' text as a code span, in which Markdown and HTML mean nothing."""
    plain = printable(str(text))
    fence = "`" * (max(map(len, re.findall("`+", plain)), default=0) + 1)
    return f"{fence} {plain} {fence}" if "`" in plain else f"`{plain}`"
