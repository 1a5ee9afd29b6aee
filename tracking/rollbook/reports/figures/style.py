"""The look that all figures share."""

import functools
from typing import Any

from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from rollbook.text import one_line

# From Okabe and Ito's palette, whose colours the colour-blind can tell apart.
BLUE = "#0072B2"
VERMILLION = "#D55E00"
GREY = "#666666"
LOSS_TO_GAIN = LinearSegmentedColormap.from_list("loss_to_gain", [VERMILLION, "#FFFFFF", BLUE])
DPI = 130


def label(text: str, limit: int = 40) -> str:
    """A user's text, safe to draw: not read as mathematics, and with no glyph missing."""
    drawable = (
        char if char.isascii() or ord(char) in _glyphs() else ascii(char)[1:-1]
        for char in one_line(text, limit)
    )
    return one_line("".join(drawable), limit).replace("$", r"\$")


def panels(count: int = 1, height: float = 3.1, **options: Any) -> tuple[Figure, list[Axes]]:
    """Axes above one another, narrow enough to be read on a phone or in a paper's column."""
    figure = Figure(figsize=(5.4, height), dpi=DPI, layout="constrained")
    column = list(figure.subplots(count, squeeze=False, **options)[:, 0])
    for axes in column:
        tidy(axes)
    return figure, column


def round_ticks(most: int, *, integer: bool = False) -> MaxNLocator:
    return MaxNLocator(most, steps=[1, 2, 5, 10], integer=integer)


def legend_above(axes: Axes) -> None:
    """Framed, so that its marks are not taken for data."""
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, fontsize=9, handletextpad=0.3)


def tidy(axes: Axes) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_axisbelow(True)


@functools.cache
def _glyphs() -> frozenset[int]:
    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    return frozenset(font.get_charmap())
