"""Figures along a training. Rewards share a panel; each rate has one of its own."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter, StrMethodFormatter

from tracking.analysis.estimates import Estimate
from tracking.reports.figures.sheet import dress, link, sheet
from tracking.reports.figures.style import BLUE, GREY, VERMILLION, label, round_ticks

# Okabe and Ito's colours, each with a shape that keeps it apart in grey print.
_LOOKS = (
    *((BLUE, "o"), (VERMILLION, "s"), ("#009E73", "^")),
    *(("#CC79A7", "D"), ("#E69F00", "v"), ("#000000", "P")),
)
_WIDE, _SMALL = 2.5, 1.55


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


def curve_sheet(
    heading: str, caption: str, wide: Sequence[Panel], small: Sequence[Panel], *, bars: bool = False
) -> Figure:
    """Intervals are bands, or with `bars` a bar at each point."""
    across = len(small) if len(small) <= 3 else 3 if len(small) in (5, 6, 9) else 4
    rows = math.ceil(len(small) / across) if small else 0
    heights = [_WIDE if index == 0 else 0.7 * _WIDE for index in range(len(wide))] + [_SMALL] * rows
    figure = sheet(heading, caption, sum(heights) + 0.35)
    grid = figure.add_gridspec(len(heights), across or 1, height_ratios=heights)
    places = [grid[index, :] for index in range(len(wide))]
    places += [grid[len(wide) + index // across, index % across] for index in range(len(small))]
    panels = [*wide, *small]
    steps = [step for p in panels for c in p.curves for step, *_ in (*c.points, *c.raw)]
    margin = 0.025 * max(steps) or 1
    for index, (panel, place) in enumerate(zip(panels, places, strict=True)):
        axes, is_wide = figure.add_subplot(place), index < len(wide)
        dress(axes)
        _draw(axes, panel, is_wide, bars)
        axes.set_xlim(min(0, *steps) - margin, max(steps) + margin)
        axes.xaxis.set_major_locator(round_ticks(10 if is_wide else 4, integer=True))
        is_long = max(steps) >= 10_000
        axes.xaxis.set_major_formatter(
            EngFormatter(sep="") if is_long else StrMethodFormatter("{x:.0f}")
        )
        axes.set_title(
            label(panel.title, 60 if is_wide else 88 // across), loc="left", fontsize=9.5
        )
    figure.supxlabel("training step", fontsize=9.5)
    return figure


def _draw(axes: Axes, panel: Panel, is_wide: bool, bars: bool) -> None:
    handles = []
    for curve, (colour, marker) in zip(panel.curves, _LOOKS, strict=False):
        steps = [point.step for point in curve.points]
        estimates = [point.estimate for point in curve.points]
        value, low, high = np.array(estimates, dtype=np.float64).reshape(-1, 3).T
        if len(curve.raw) > len(steps):
            size = float(np.clip(600 / len(curve.raw), 1.5, 7)) * (1 if is_wide else 0.5)
            alpha = 0.3 if len(curve.raw) < 500 else 0.16
            x, y = np.array(curve.raw).T
            axes.scatter(x, y, size, colour, alpha=alpha, linewidth=0, rasterized=False)
        if bars or len(steps) == 1:
            axes.vlines(steps, low, high, colour, alpha=0.45, linewidth=2 if is_wide else 1.5)
        else:
            axes.fill_between(steps, low, high, color=colour, alpha=0.16, linewidth=0)
        axes.plot(steps, value, color=colour, linewidth=1.5 if is_wide else 1.2)
        area = (22 if len(steps) < 25 else 12) * (1 if is_wide else 0.5)
        marks = axes.scatter(steps, value, area, colour, marker=marker, linewidth=0, zorder=3)
        marks.set_urls([link(point.key) for point in curve.points])  # type: ignore[misc]
        handles.append(marks)
    if len(handles) > 1:
        names = [label(curve.name, 22) for curve in panel.curves]
        axes.legend(
            *(handles, names),
            loc="lower right",
            bbox_to_anchor=(1, 1),
            ncols=len(names) if sum(map(len, names)) < 45 else 3,
            **{"fontsize": 8.5, "frameon": False, "markerscale": 1.6, "borderaxespad": 0.1},
            **{"handletextpad": 0.1, "columnspacing": 1.0},
        )
    if panel.is_rate:
        axes.set(ylim=(-0.05, 1.05), yticks=[0, 0.5, 1])
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    else:
        axes.yaxis.set_major_locator(round_ticks(6 if is_wide else 4))
        if not bars:
            _frame(axes, panel)


def _frame(axes: Axes, panel: Panel) -> None:
    """Keep a spike, or the interval of two tasks, from flattening the curve; say what is cut."""
    values = np.array([value for curve in panel.curves for _, value in curve.raw])
    if not values.size:
        return
    ends = [
        np.quantile([v for _, v in c.raw], [0.05, 0.95], method="nearest") for c in panel.curves
    ]
    low, high = np.min(ends), np.max(ends)
    if not (reach := high - low):
        return
    inside = values[(values >= low - 2 * reach) & (values <= high + 2 * reach)]
    bottom, top = axes.get_ylim()
    bottom, top = max(bottom, inside.min() - reach / 3), min(top, inside.max() + reach / 3)
    axes.set_ylim(bottom, top)
    if (beyond := values[(values < bottom) | (values > top)]).size:
        note = f"{beyond.size:,} off the scale, to {beyond[np.abs(beyond).argmax()]:.3g}"
        backing = {"facecolor": "white", "edgecolor": "none", "pad": 1.5, "alpha": 0.85}
        axes.text(
            *(0.995, 0.98, note),
            transform=axes.transAxes,
            **{"ha": "right", "va": "top", "fontsize": 8, "color": GREY, "bbox": backing},
        )
