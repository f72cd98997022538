"""The plots of several groups of runs as one picture, each under its own heading."""

import textwrap
from collections.abc import Callable, Sequence
from dataclasses import replace

from matplotlib import font_manager

from vitedge.report.groups import Group
from vitedge.report.plots.drawing import KEY, WIDE, draw_chart, drawing, new_figure, saved
from vitedge.report.plots.labels import is_wide
from vitedge.support.errors import InputError, printable
from vitedge.support.progress import log

# Tried in turn for each character, where they are installed.
FONTS = (
    "DejaVu Sans",
    "Noto Sans CJK SC",
    "Noto Sans CJK JP",
    "Source Han Sans SC",
    "WenQuanYi Zen Hei",
    "WenQuanYi Micro Hei",
    "Droid Sans Fallback",
    "PingFang SC",
    "Arial Unicode MS",
    "Microsoft YaHei",
)
LINE, SMALL, MARGIN = 15, 10, 12


def figure_file(groups: Sequence[Group], kind: str) -> bytes:
    plotted = [(group, group.charts[0]) for group in groups if group.charts]
    if not plotted:
        raise InputError("None of these runs measured accuracy, so there is nothing to plot.")
    installed = set(font_manager.get_font_names())
    fonts = [font for font in FONTS if font in installed]
    legible = _spelled_out(fonts) if kind == "png" else printable
    panels = []
    for group, chart in plotted:
        points = [replace(point, label=legible(point.label)) for point in chart.points]
        unnamed = [x for x in chart.points if x not in chart.labelled]
        key = legible(";  ".join(map(chart.describe, unnamed)))
        below = [*(_wrapped(key) if key else ()), KEY]
        panels.append((_wrapped(legible(group.label)), replace(chart, points=points), below))
    top = sum(
        WIDE.for_chart(chart).height + LINE * (len(above) + len(below) + 2)
        for above, chart, below in panels
    )
    with drawing({"font.family": [*fonts, "sans-serif"]}):
        figure, whole = new_figure(WIDE.width, top), top

        def write(lines: list[str]) -> None:
            nonlocal top
            for line in lines:
                top -= LINE
                figure.text(MARGIN / WIDE.width, top / whole, line, fontsize=SMALL)

        for above, chart, below in panels:
            write(above)
            top -= WIDE.for_chart(chart).height + LINE // 3
            draw_chart(figure, chart, WIDE.for_chart(chart), top)
            write(below)
            top -= 2 * LINE - LINE // 3
        return saved(figure, kind)


def _wrapped(text: str) -> list[str]:
    mean_width = SMALL * sum(1.05 if is_wide(char) else 0.68 for char in text) / len(text)
    return textwrap.wrap(text, int((WIDE.width - 2 * MARGIN) / mean_width))


def _spelled_out(fonts: list[str]) -> Callable[[str], str]:
    """A character that no font here has becomes its code, and not an empty box."""
    faces = (font_manager.get_font(font_manager.findfont(font)) for font in fonts)
    known = {chr(code) for face in faces for code in face.get_charmap()}

    def spell(text: str) -> str:
        spelled = "".join(char if char in known else ascii(char)[1:-1] for char in printable(text))
        if spelled != printable(text):
            log.warning(
                "No font here has all of '%s'. Write an SVG, or install Noto Sans CJK.", text
            )
        return spelled

    return spell
