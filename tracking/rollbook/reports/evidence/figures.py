"""Drawing the evidence folder's charts with Matplotlib. `pictures` says what each shows."""

import functools
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter
from numpy.typing import ArrayLike

from rollbook.analysis import estimates
from rollbook.analysis.comparison.verdicts import MetricComparison
from rollbook.analysis.estimates import Estimate, varies
from rollbook.records.frame import Floats
from rollbook.text import one_line, plural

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
    figure = sheet(*heading, level + _LEGEND * any(map(_has_long_legend, wide)))
    level += _BETWEEN / 2
    curves = [curve for panel in (*wide, *small) for curve in panel.curves]
    steps = [p.step for c in curves for p in c.points] + [step for c in curves for step, _ in c.raw]
    for panels, count, height in rows:
        level -= height + _BETWEEN
        pitch = (SHEET_WIDTH - _RIGHT - _LEFT + _BESIDE) / count
        for index, panel in enumerate(panels):
            axes = add_panel(figure, _LEFT + index * pitch, level, pitch - _BESIDE, height)
            title = label(panel.title, 104 // count)
            name_panel(axes, title, fontsize=9.5 if len(title) <= 80 // count else 7.5)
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
        value, low, high = columns(point.estimate for point in curve.points)
        layer, alpha = (4, 0.18) if curve is first else (3, 0.09)
        if bars or len(steps) == 1:
            axes.vlines(steps, low, high, look.colour, alpha=0.45, linewidth=2 * scale)
        else:
            axes.fill_between(steps, low, high, color=look.colour, alpha=alpha, linewidth=0)
        axes.plot(steps, value, color=look.colour, linewidth=1.5 * scale, zorder=layer)
        area = (22 if len(steps) < 25 else 12) * scale**2
        handles.append(draw_points(axes, steps, value, look, s=area, zorder=layer))
    if len(handles) > 1:
        above = {"bbox_to_anchor": (1, 1.1), "fontsize": 8}  # where it cannot fit beside the title
        place = above if _has_long_legend(panel) else {"ncols": len(handles)}
        names = [label(curve.name, 32) for curve in panel.curves]
        legend_above(axes, handles, names, frameon=False, markerscale=1.4, **place)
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
        name_panel(axes, note, loc="right", fontsize=8.5, color=GREY)


_LOOKS = Look(GREY, "s"), Look(BLUE, "o")
_HEAD, _LINE, _GAP = 0.24, 0.42, 0.34  # in inches


class Line(NamedTuple):
    name: str
    kind: str
    before: Estimate
    after: Estimate
    change: MetricComparison | None


def before_after_sheet(
    heading: tuple[str, str, str], names: Sequence[str], lines: Sequence[Line]
) -> Figure:
    """Rewards share an axis, and so do rates. Every other metric has its own."""
    groups = [[line for line in lines if line.kind == kind] for kind in ("reward", "rate")]
    groups = [*filter(None, groups), *([line] for line in lines if line.kind == "number")]
    level = _HEAD + _GAP * len(groups) + _LINE * len(lines)
    figure = sheet(*heading, level)
    level += _GAP - _HEAD
    for group in groups:
        height = _LINE * len(group)
        level -= height + _GAP
        _draw_pairs(add_panel(figure, 1.55, level, 2.6, height), names, group)
        _write_changes(add_panel(figure, 4.2, level, 3.3, height), group, group is groups[0])
    legend_above(figure.axes[0], loc="lower left", bbox_to_anchor=(-0.1, 1), frameon=False)
    return figure


def _draw_pairs(axes: Axes, names: Sequence[str], lines: Sequence[Line]) -> None:
    axes.xaxis.grid(color=GRID, linewidth=0.6)
    for arm, look in enumerate(_LOOKS):
        shown = [(line.before, line.after)[arm] for line in lines]
        places = np.arange(len(lines)) + 0.32 * (arm - 0.5)
        value, low, high = columns(shown)
        axes.hlines(places, low, high, look.colour, linewidth=2, alpha=0.5)
        draw_points(axes, value, places, look, s=44, zorder=3, label=names[arm])
    wrapped = (textwrap.wrap(line.name, 18, max_lines=2, placeholder="…") for line in lines)
    labels = ["\n".join(map(label, parts)) for parts in wrapped]
    axes.set_yticks(range(len(lines)), labels, fontsize=9.5)
    axes.tick_params(axis="y", length=0)
    axes.set_ylim(len(lines) - 0.5, -0.5)
    axes.xaxis.set_major_locator(round_ticks(5))
    if lines[0].kind == "rate":
        axes.set(xlim=(-0.03, 1.03), xticks=np.linspace(0, 1, 5))
        axes.xaxis.set_major_formatter(PercentFormatter(1))


def _write_changes(axes: Axes, lines: Sequence[Line], has_head: bool) -> None:
    axes.set(xlim=(0, 1), ylim=(len(lines) - 0.5, -0.5))
    axes.set_axis_off()
    edges = (0.19, 0.385, 0.44)
    if has_head:
        for x, name in zip(edges, ("before", "after", "change (95% interval)"), strict=True):
            arm = "left" if x == edges[-1] else "right"
            axes.text(x, -0.56, name, fontsize=8.5, color=GREY, ha=arm, va="bottom")
    for place, (_, kind, before, after, change) in enumerate(lines):
        for x, value in zip(edges, (before.value, after.value), strict=False):
            text = _amount(value, kind)
            if kind == "rate" and value is not None:
                text += "%"
            axes.text(x, place, text, fontsize=9.5, ha="right", va="center")
        if change is None or change.difference is None:
            if before.value is not None and after.value is not None:
                text = _amount(after.value - before.value, kind, "+")
                axes.text(edges[-1], place, text, fontsize=9.5, va="center")
            continue
        text = _amount(change.difference, kind, "+")
        if kind == "rate":
            text += " points"
        bounds = " to ".join(_amount(bound, kind, "+") for bound in change.interval or ())
        verdict = change.verdict.replace("not_distinguishable", "unclear")
        colour = VERDICTS[change.verdict].colour
        weight = "normal" if colour == GREY else "bold"
        axes.text(edges[-1], place - 0.02, text, fontsize=9.5, va="baseline", weight=weight)
        detail = f"{verdict} ({bounds})" if bounds else verdict
        axes.text(edges[-1], place + 0.1, detail, fontsize=7.5, va="top", color=colour)


def _amount(value: float | None, kind: str, sign: str = "") -> str:
    if value is None:
        return "none"
    if kind == "rate":
        value, digits = 100 * value, ".1f"
    elif 0 < abs(value) < 0.1:
        digits = ".2g"
    else:
        digits = ".2f" if abs(value) < 1000 else ".4g"
    return format(value + 0.0, sign + digits).replace("-", "\N{MINUS SIGN}")


def distribution_sheet(
    heading: tuple[str, str, str],
    names: Sequence[str],
    rewards: Sequence[Floats],
    edges: Floats,
) -> Figure:
    """One histogram above the other, with the same bins and the same scale."""
    figure = sheet(*heading, 4.15)
    column = [add_panel(figure, 0.72, bottom, 6.7, 1.4) for bottom in (2.48, 0.48)]
    column[0].sharex(column[1])
    column[0].sharey(column[1])
    for arm, axes in enumerate(column):
        known = rewards[arm][~np.isnan(rewards[arm])]
        shares = np.histogram(known, edges)[0] / max(known.size, 1)
        colours: dict[str, Any] = {"color": _LOOKS[arm].colour, "edgecolor": "white"}
        axes.bar(edges[:-1], shares, np.diff(edges), align="edge", alpha=0.75, **colours)
        mean, median = estimates.mean(known), estimates.median(known)
        for centre, dashes in ((mean, "-"), (median, "--")):
            if centre is not None:
                axes.axvline(centre, color="black", linewidth=1, linestyle=dashes)
        centres = f"mean {_amount(mean, 'reward')}, median {_amount(median, 'reward')}"
        name_panel(axes, f"{names[arm]}: {plural(known.size, 'episode')}")
        name_panel(axes, centres, loc="right")
        axes.set_ylabel("share of episodes", fontsize=9.5)
        axes.yaxis.grid(color=GRID, linewidth=0.6)
    column[1].yaxis.set_major_locator(round_ticks(5))
    column[1].yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    column[1].xaxis.set_major_locator(round_ticks(12))
    column[1].set_xlabel("episode reward", fontsize=9.5)
    return figure
