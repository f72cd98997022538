"""Drawing missed defects against rejected good parts, over all thresholds."""

from matplotlib.patches import Rectangle

from vitedge.measure.results import Budget
from vitedge.measure.verdict import describe_errors
from vitedge.outputs.figures import GateFigures
from vitedge.report.plots.drawing import (
    BOTTOM,
    EDGE,
    FONT_SIZE,
    GRID,
    INK,
    LEFT,
    PAPER,
    STYLES,
    Canvas,
    as_inline_svg,
    drawing,
    new_figure,
)


def error_curve_svg(gate: GateFigures, budget: Budget, canvas: Canvas) -> str:
    defects, goods, (colour, _) = gate.escapes.total, gate.false_rejects.total, STYLES["compressed"]
    missed = [100 * escapes / defects for escapes, _ in gate.curve]
    rejected = [100 * rejects / goods for _, rejects in gate.curve]
    own = 100 * gate.false_rejects.count / goods, 100 * gate.escapes.count / defects
    limits = 100 * (budget.max_false_rejects or 0), 100 * (budget.max_escape or 0)
    right, top = (
        min(1.15 * max(*x, 1.5 * limit, 1), 102)
        for x, limit in zip(([*rejected, own[0]], [*missed, own[1]]), limits, strict=True)
    )
    with drawing({"svg.hashsalt": f"errors-{canvas.name}"}):
        figure = new_figure(canvas.width, canvas.height)
        width, height = canvas.width - LEFT - EDGE, canvas.height - BOTTOM - EDGE
        box = (
            LEFT / canvas.width,
            BOTTOM / canvas.height,
            width / canvas.width,
            height / canvas.height,
        )
        axes = figure.add_axes(box)
        axes.add_patch(Rectangle((0, 0), *limits, color=colour, alpha=0.2, linewidth=0))
        axes.step([*rejected, right], [*missed, 0], where="post", color=colour, linewidth=1.5)
        axes.plot(*own, "o", color=colour, markersize=7, clip_on=False)
        axes.plot(
            *own, "o", color=INK, fillstyle="none", markersize=15, clip_on=False, gid="threshold"
        )
        # The curve falls, so above the point's right is clear of it.
        is_right, is_high = own[0] > 0.7 * right, own[1] > 0.9 * top
        offset = -12 if is_right else 12, -20 if is_high else 12
        side = "right" if is_right else "left"
        axes.annotate("threshold", own, offset, textcoords="offset points", ha=side)
        axes.set(xlabel="Rejected good parts in %", ylabel="Missed defects in %")
        axes.set(xlim=(-right / 50, right), ylim=(-top / 40, top), axisbelow=True, facecolor=PAPER)
        axes.locator_params(nbins=5)
        axes.tick_params(labelsize=FONT_SIZE - 1, length=0)
        axes.grid(color=GRID)
        axes.spines[["top", "right"]].set_visible(False)
        hint = f"It {describe_errors(gate)}."
        return as_inline_svg(figure, {"threshold": hint})
