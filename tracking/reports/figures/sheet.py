"""A figure that stands alone in a file, with its own heading and caption."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tracking.reports.figures.style import DPI, GREY, label, tidy

WIDTH = 7.6
_HEAD = 0.56


def sheet(heading: str, caption: str, height: float) -> Figure:
    """`height` is in inches, and is that of the panels alone."""
    head = _HEAD if caption else _HEAD - 0.2
    total = height + head
    figure = Figure(figsize=(WIDTH, total), dpi=DPI)
    figure.set_layout_engine("constrained", rect=(0.005, 0, 0.985, height / total), h_pad=0.06)
    name, _, subject = heading.rpartition(": ")
    heading = f"{label(name, max(76 - len(subject), 12))}: {subject}"
    figure.text(0.012, 1 - 0.1 / total, heading, fontsize=11, fontweight="bold", va="top")
    figure.text(0.012, 1 - 0.35 / total, caption, fontsize=8.5, color=GREY, va="top")
    return figure


def dress(axes: Axes, grid: str = "y") -> None:
    tidy(axes)
    axes.tick_params(labelsize=8.5, length=3, color=GREY)
    axes.spines[["left", "bottom"]].set_color(GREY)
    (axes.yaxis if grid == "y" else axes.xaxis).grid(color="#E6E6E6", linewidth=0.6)


def link(key: str | None) -> str | None:
    return key and f"#{key}"
