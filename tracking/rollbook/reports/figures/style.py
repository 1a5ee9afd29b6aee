"""The colours, layouts and marks that all charts share."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from rollbook.analysis.estimates import Estimate
from rollbook.records.frame import Floats
from rollbook.text import one_line

# From Okabe and Ito's palette, which is safe for colour-blind readers.
BLUE, VERMILLION, GREY, GRID = "#0072B2", "#D55E00", "#666666", "#E6E6E6"
DPI = 130
SHEET_WIDTH = 7.6
_HEADING_HEIGHT, _HEADING_LENGTH = 0.56, 74


class Look(NamedTuple):
    """How a series is drawn. The marker keeps series apart in greyscale."""

    colour: str
    marker: str


LOOKS = list(map(Look, [BLUE, VERMILLION, "#009E73", "#CC79A7", "#E69F00", "#000000"], "os^DvP"))
VERDICTS = {
    "better": Look(BLUE, "^"),
    "worse": Look(VERMILLION, "v"),
    "not_distinguishable": Look(GREY, "o"),
    "inconclusive": Look(GREY, "x"),
}


def label(text: str, limit: int = 40) -> str:
    """A user's text, made safe to draw: not parsed as mathtext, and with no missing glyph."""
    drawable = (
        char if char.isascii() or ord(char) in _glyphs() else ascii(char)[1:-1]
        for char in one_line(text, limit)
    )
    return one_line("".join(drawable), limit).replace("$", r"\$")


@functools.cache
def _glyphs() -> frozenset[int]:
    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    return frozenset(font.get_charmap())


def sheet(name: str, subject: str, caption: str, height: float) -> Figure:
    """A figure for a file of its own, with a heading, a caption and `height` inches for panels."""
    total = height + _HEADING_HEIGHT - (0 if caption else 0.2)
    figure = Figure(figsize=(SHEET_WIDTH, total), dpi=DPI)
    heading = f"{label(name, max(_HEADING_LENGTH - len(subject), 12))}: {subject}"
    figure.text(0.012, 1 - 0.1 / total, heading, fontsize=11, fontweight="bold", va="top")
    figure.text(0.012, 1 - 0.35 / total, caption, fontsize=8.5, color=GREY, va="top")
    return figure


def add_panel(figure: Figure, left: float, bottom: float, width: float, height: float) -> Axes:
    """Placed in inches: a layout engine would double the time to draw curves during training."""
    total = figure.get_figheight()
    box = (left / SHEET_WIDTH, bottom / total, width / SHEET_WIDTH, height / total)
    axes = tidy(figure.add_axes(box))
    axes.ticklabel_format(useOffset=False)
    return axes


def tidy(axes: Axes) -> Axes:
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(GREY)
    axes.tick_params(labelsize=8.5, length=3, color=GREY)
    axes.set_axisbelow(True)
    return axes


def name_panel(axes: Axes, text: str, **options: Any) -> None:
    axes.set_title(text, y=1, pad=5, **{"loc": "left", "fontsize": 9.5, **options})


def legend_above(axes: Axes, *entries: Any, **options: Any) -> None:
    """Framed by default, so that its marks are not taken for data."""
    place = {"loc": "lower right", "bbox_to_anchor": (1, 1), "borderaxespad": 0.2, "ncols": 3}
    text = {"fontsize": 8.5, "handletextpad": 0.1, "labelspacing": 0.1, "columnspacing": 0.8}
    axes.legend(*entries, **place | text | options)


def round_ticks(most: int, *, integer: bool = False) -> MaxNLocator:
    return MaxNLocator(most, steps=[1, 2, 5, 10], integer=integer)


def columns(estimates: Iterable[Estimate]) -> Floats:
    """The values, lows and highs as three rows, with NaN for what is missing."""
    return np.array(list(estimates), dtype=np.float64).reshape(-1, 3).T


def draw_points(
    axes: Axes, x: ArrayLike, y: ArrayLike, look: Look, **options: Any
) -> PathCollection:
    return axes.scatter(x, y, color=look.colour, marker=look.marker, linewidth=0, **options)
