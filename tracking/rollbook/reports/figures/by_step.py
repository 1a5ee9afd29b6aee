"""Curves by training step. Rewards share a panel, and each rate has its own."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter

from rollbook.analysis.estimates import Estimate, varies
from rollbook.reports.figures import style
from rollbook.reports.figures.style import BLUE, GREY, GRID, LOOKS, label, round_ticks
from rollbook.text import plural

# In inches.
_WIDE, _SMALL, _BETWEEN, _FOOT = 2.1, 1.05, 0.54, 0.22
_LEFT, _RIGHT, _BESIDE, _LEGEND = 0.64, 0.2, 0.54, 0.34
_MANY_DOTS = 200
_SPIKE = 5
"""A spike is this many times the range of ordinary values away from them."""


class Point(NamedTuple):
    step: int
    estimate: Estimate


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
    """Whether outliers may be left off the scale, as for a loss."""


def curve_sheet(
    heading: tuple[str, str, str],
    wide: Sequence[Panel],
    small: Sequence[Panel],
    *,
    bars: bool = False,
) -> Figure:
    """`heading` is that of a `sheet`. Intervals are bands, or error bars with `bars`."""
    across = max(len(small), 1) if len(small) <= 3 else 3 if len(small) in (5, 6, 9) else 4
    rows = [([panel], 1, _WIDE * (0.65 if index else 1)) for index, panel in enumerate(wide)]
    rows += [(list(small[at : at + across]), across, _SMALL) for at in range(0, len(small), across)]
    level = sum(height + _BETWEEN for *_, height in rows) + _FOOT
    figure = style.sheet(*heading, level + _LEGEND * any(map(_has_long_legend, wide)))
    level += _BETWEEN / 2
    curves = [curve for panel in (*wide, *small) for curve in panel.curves]
    steps = [p.step for c in curves for p in c.points] + [step for c in curves for step, _ in c.raw]
    for panels, count, height in rows:
        level -= height + _BETWEEN
        pitch = (style.SHEET_WIDTH - _RIGHT - _LEFT + _BESIDE) / count
        for index, panel in enumerate(panels):
            axes = style.add_panel(figure, _LEFT + index * pitch, level, pitch - _BESIDE, height)
            title = label(panel.title, 104 // count)
            style.name_panel(axes, title, fontsize=9.5 if len(title) <= 80 // count else 7.5)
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
    for curve, look in zip(panel.curves, LOOKS, strict=False):
        steps = [point.step for point in curve.points]
        value, low, high = style.columns(point.estimate for point in curve.points)
        layer, alpha = (4, 0.18) if curve is first else (3, 0.09)
        if bars or len(steps) == 1:
            axes.vlines(steps, low, high, look.colour, alpha=0.45, linewidth=2 * scale)
        else:
            axes.fill_between(steps, low, high, color=look.colour, alpha=alpha, linewidth=0)
        axes.plot(steps, value, color=look.colour, linewidth=1.5 * scale, zorder=layer)
        area = (22 if len(steps) < 25 else 12) * scale**2
        handles.append(style.draw_points(axes, steps, value, look, s=area, zorder=layer))
    if len(handles) > 1:
        above = {"bbox_to_anchor": (1, 1.1), "fontsize": 8}  # where it cannot fit beside the title
        place = above if _has_long_legend(panel) else {"ncols": len(handles)}
        names = [label(curve.name, 32) for curve in panel.curves]
        style.legend_above(axes, handles, names, frameon=False, markerscale=1.4, **place)
    axes.yaxis.grid(color=GRID, linewidth=0.6)
    if panel.is_rate:
        axes.set(ylim=(-0.05, 1.05), yticks=[0, 0.5, 1])
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    else:
        axes.yaxis.set_major_locator(round_ticks(6 if is_wide else 4))
        _limit_range(axes, panel)
        _spell_out_powers(axes)


def _spell_out_powers(axes: Axes) -> None:
    """GRPO's loss is often near 1e-8, and Matplotlib would write that factor over the title."""
    size = max(map(abs, axes.get_ylim()))
    if not 1e-3 < size < 1e5:
        axes.yaxis.set_major_formatter(lambda y, _: f"{y:.3g}" if abs(y) > 1e-9 * size else "0")


def _has_long_legend(panel: Panel) -> bool:
    return len(panel.title) + sum(len(curve.name) + 6 for curve in panel.curves) > 90


def _limit_range(axes: Axes, panel: Panel) -> None:
    """Limit the y axis, so that a very wide interval or a spike does not flatten the curve."""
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
        note = f"{plural(spikes.size, 'spike')} off the scale, up to {max(spikes, key=abs):.3g}"
        style.name_panel(axes, note, loc="right", fontsize=8.5, color=GREY)
