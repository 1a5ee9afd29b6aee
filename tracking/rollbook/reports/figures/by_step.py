"""Figures along a training. Rewards share a panel; each rate has one of its own."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter

from rollbook.analysis.estimates import Estimate, varies
from rollbook.reports.figures.sheet import GRID, WIDTH, add_panel, link, name_panel, sheet
from rollbook.reports.figures.style import BLUE, GREY, VERMILLION, label, round_ticks
from rollbook.text import plural

# Okabe and Ito's colours, each with a shape that keeps it apart in grey print.
_LOOKS = (
    *((BLUE, "o"), (VERMILLION, "s"), ("#009E73", "^")),
    *(("#CC79A7", "D"), ("#E69F00", "v"), ("#000000", "P")),
)
# In inches.
_WIDE, _SMALL, _BETWEEN, _FOOT = 2.1, 1.05, 0.54, 0.22
_LEFT, _RIGHT, _BESIDE, _LEGEND = 0.64, 0.2, 0.54, 0.34
_MANY_DOTS = 200
_SPIKE = 5
"""How many times the range of ordinary values a spike lies outside it."""


class Point(NamedTuple):
    step: int
    estimate: Estimate
    key: str | None
    """Names its episodes in the report."""


class Curve(NamedTuple):
    name: str
    points: Sequence[Point]
    raw: Sequence[tuple[int, float]] = ()
    """Each step's own value, drawn behind points that pool several."""


class Panel(NamedTuple):
    title: str
    curves: Sequence[Curve]
    is_rate: bool = False
    has_spikes: bool = False
    """Whether a few far values may be left off the scale, as those of a loss."""


def curve_sheet(
    heading: tuple[str, str],
    caption: str,
    wide: Sequence[Panel],
    small: Sequence[Panel],
    *,
    bars: bool = False,
) -> Figure:
    """Intervals are bands, or with `bars` a bar at each point."""
    across = max(len(small), 1) if len(small) <= 3 else 3 if len(small) in (5, 6, 9) else 4
    rows = [([panel], 1, _WIDE * (0.65 if index else 1)) for index, panel in enumerate(wide)]
    rows += [(list(small[at : at + across]), across, _SMALL) for at in range(0, len(small), across)]
    level = sum(height + _BETWEEN for *_, height in rows) + _FOOT
    figure = sheet(heading, caption, level + _LEGEND * any(map(_has_long_legend, wide)))
    level += _BETWEEN / 2
    curves = [curve for panel in (*wide, *small) for curve in panel.curves]
    steps = [p.step for c in curves for p in c.points] + [step for c in curves for step, _ in c.raw]
    for panels, count, height in rows:
        level -= height + _BETWEEN
        pitch = (WIDTH - _RIGHT - _LEFT + _BESIDE) / count
        for index, panel in enumerate(panels):
            axes = add_panel(figure, _LEFT + index * pitch, level, pitch - _BESIDE, height)
            title = label(panel.title, 104 // count)
            name_panel(axes, title, 9.5 if len(title) <= 80 // count else 7.5)
            _draw(axes, panel, count == 1, bars)
            _mark_steps(axes, min(0, *steps), max(steps), 10 if count == 1 else 4)
    figure.text(0.53, 0.08 / figure.get_figheight(), "training step", fontsize=9.5, ha="center")
    return figure


def _mark_steps(axes: Axes, first: int, last: int, ticks: int) -> None:
    margin = 0.1 * (last - first) / ticks**0.7 or 1
    axes.set_xlim(first - margin, last + margin)
    axes.xaxis.set_major_locator(round_ticks(ticks, integer=True))
    if last >= 10_000:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def _draw(axes: Axes, panel: Panel, is_wide: bool, bars: bool) -> None:
    first, scale = panel.curves[0], 1 if is_wide else 0.7
    if len(first.points) < len(first.raw) and (is_wide or len(first.raw) <= _MANY_DOTS):
        size, alpha = (2.6, 0.3) if len(first.raw) <= _MANY_DOTS else (1.5, 0.2)
        axes.plot(*np.array(first.raw).T, "o", ms=size * scale, mew=0, color=BLUE, alpha=alpha)
    handles = []
    for curve, (colour, marker) in zip(panel.curves, _LOOKS, strict=False):
        steps = [point.step for point in curve.points]
        estimates = [point.estimate for point in curve.points]
        value, low, high = np.array(estimates, dtype=np.float64).reshape(-1, 3).T
        layer, alpha = (4, 0.18) if curve is first else (3, 0.09)
        if bars or len(steps) == 1:
            axes.vlines(steps, low, high, colour, alpha=0.45, linewidth=2 * scale)
        else:
            axes.fill_between(steps, low, high, color=colour, alpha=alpha, linewidth=0)
        axes.plot(steps, value, color=colour, linewidth=1.5 * scale, zorder=layer)
        area = (22 if len(steps) < 25 else 12) * scale**2
        marks = axes.scatter(steps, value, area, colour, marker=marker, linewidth=0, zorder=layer)
        marks.set_urls([link(point.key) for point in curve.points])
        handles.append(marks)
    if len(handles) > 1:
        _legend(axes, handles, panel)
    axes.yaxis.grid(color=GRID, linewidth=0.6)
    if panel.is_rate:
        axes.set(ylim=(-0.05, 1.05), yticks=[0, 0.5, 1])
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    else:
        axes.yaxis.set_major_locator(round_ticks(6 if is_wide else 4))
        _frame(axes, panel)
        _spell_out_powers(axes)


def _spell_out_powers(axes: Axes) -> None:
    """GRPO's loss is often near 1e-8, and Matplotlib would write that factor over the title."""
    size = max(map(abs, axes.get_ylim()))
    if not 1e-3 < size < 1e5:
        axes.yaxis.set_major_formatter(lambda y, _: f"{y:.3g}" if abs(y) > 1e-9 * size else "0")


def _has_long_legend(panel: Panel) -> bool:
    return len(panel.title) + sum(len(curve.name) + 6 for curve in panel.curves) > 90


def _legend(axes: Axes, handles: Sequence[Artist], panel: Panel) -> None:
    """Beside the title if it fits there, and else above it."""
    is_long = _has_long_legend(panel)
    axes.legend(
        handles,
        [label(curve.name, 32) for curve in panel.curves],
        loc="lower right",
        bbox_to_anchor=(1, 1.1 if is_long else 1),
        ncols=3 if is_long else len(handles),
        fontsize=8 if is_long else 8.5,
        frameon=False,
        markerscale=1.4,
        borderaxespad=0,
        labelspacing=0.1,
        handletextpad=0,
        columnspacing=0.8,
    )


def _frame(axes: Axes, panel: Panel) -> None:
    """Keep the interval of two tasks, or a spike, from flattening the curve."""
    values = np.array([value for curve in panel.curves for _, value in curve.raw])
    if not varies(values):
        return
    low, high = np.quantile(values, [0.05, 0.95], method="nearest")
    reach = _SPIKE * (high - low) if panel.has_spikes and high > low else np.inf
    is_spike = (values < low - reach) | (values > high + reach)
    usual, (bottom, top) = values[~is_spike], axes.get_ylim()
    room = np.ptp(usual) / 3
    axes.set_ylim(max(bottom, usual.min() - room), min(top, usual.max() + room))
    if (spikes := values[is_spike]).size:
        note = f"{plural(spikes.size, 'spike')} off the scale, to {max(spikes, key=abs):.3g}"
        axes.set_title(note, loc="right", fontsize=8.5, color=GREY, y=1, pad=5)
