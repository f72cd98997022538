"""Accuracy against latency, as SVG for the page."""

import io
import warnings
from itertools import cycle
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

from vitedge.errors import printable
from vitedge.measure.results import Results, Variant

# Okabe and Ito's colours, and a shape as well, so that no reader depends on colour.
COLOURS = ("#555555", "#0072b2", "#d55e00", "#e69f00", "#009e73", "#56b4e9", "#cc79a7")
SHAPES = "so^vDPX<>"
LONGEST_LABEL = 40
STYLE: Any = {"svg.fonttype": "none", "svg.hashsalt": "vitedge", "text.parse_math": False}


def accuracy_against_latency(results: Results) -> str | None:
    if not any(variant.latency_ms for variant in results.variants):
        return None
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text
        figure = Figure(figsize=(8.5, 4), layout="constrained")
        axes = figure.add_subplot()
        for variant, colour, shape in zip(results.variants, cycle(COLOURS), cycle(SHAPES)):
            _draw(axes, variant, colour, shape)
        top1, max_drop = results.variant(results.reference).top1, results.budget.max_drop
        if top1 is not None and max_drop is not None:
            axes.axhline(top1 - max_drop, color="#999999", linestyle="--", label="budget")
        _label(axes)
        figure.legend(loc="outside right upper", frameon=False, fontsize=9)
        file = io.StringIO()
        unsigned = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(file, format="svg", metadata=unsigned)
    svg = file.getvalue()
    return svg[svg.index("<svg") :]


def _draw(axes: Axes, variant: Variant, colour: str, shape: str) -> None:
    if variant.latency_ms is None:
        return
    median = variant.latency_ms.p50
    # The legend would skip a label that starts with an underscore.
    name = " " + printable(variant.name)[:LONGEST_LABEL]
    if variant.top1 is not None and variant.top1_ci:
        axes.vlines(median, *variant.top1_ci, color=colour, linewidth=1)
        label = f"{name} (collapsed)" if variant.collapsed else name
        axes.plot(median, variant.top1, shape, color=colour, markersize=8, label=label)
    elif variant.published_top1 is not None:
        label = f"{name} (published)"
        top1 = variant.published_top1
        axes.plot(median, top1, shape, color=colour, fillstyle="none", markersize=8, label=label)
    else:
        axes.axvline(median, color=colour, linestyle=":", label=f"{name} (timed only)")


def _label(axes: Axes) -> None:
    axes.set(xscale="log", xlabel="Median latency in ms (log scale)", ylabel="Top-1 accuracy in %")
    low, high = axes.get_xlim()
    axes.set_xlim(low / 1.5, high * 1.5)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(FormatStrFormatter("%g"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.grid(color="#eeeeee")
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
