"""A figure that stands alone in a file, with its own heading and caption."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rollbook.reports.figures.style import DPI, GREY, label, tidy

WIDTH = 7.6
GRID = "#E6E6E6"
_HEAD, _HEADING_LENGTH = 0.56, 74


def sheet(heading: tuple[str, str], caption: str, height: float) -> Figure:
    """`heading` is the run's label and the subject. `height` is that of the panels, in inches."""
    total = height + (_HEAD if caption else _HEAD - 0.2)
    figure = Figure(figsize=(WIDTH, total), dpi=DPI)
    name, subject = heading
    text = f"{label(name, max(_HEADING_LENGTH - len(subject), 12))}: {subject}"
    figure.text(0.012, 1 - 0.1 / total, text, fontsize=11, fontweight="bold", va="top")
    figure.text(0.012, 1 - 0.35 / total, caption, fontsize=8.5, color=GREY, va="top")
    return figure


def add_panel(figure: Figure, left: float, bottom: float, width: float, height: float) -> Axes:
    """Placed in inches: a layout engine would double the time of curves drawn during training."""
    total = figure.get_figheight()
    axes = figure.add_axes((left / WIDTH, bottom / total, width / WIDTH, height / total))
    tidy(axes)
    axes.tick_params(labelsize=8.5, length=3, color=GREY)
    axes.spines[["left", "bottom"]].set_color(GREY)
    axes.ticklabel_format(useOffset=False)
    return axes


def name_panel(axes: Axes, text: str, size: float = 9.5) -> None:
    axes.set_title(text, loc="left", fontsize=size, y=1, pad=5)


def link(key: str | None) -> str | None:
    return key and f"#{key}"
