"""A training's first checkpoint beside its last."""

import textwrap
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from rollbook.analysis import estimates
from rollbook.analysis.comparison.verdicts import MetricComparison
from rollbook.analysis.estimates import Estimate
from rollbook.reports.figures.sheet import GRID, add_panel, link, name_panel, sheet
from rollbook.reports.figures.style import BLUE, GREY, VERMILLION, label, round_ticks
from rollbook.store.columns import Floats
from rollbook.text import plural

_SIDES = (("before", GREY, "s"), ("after", BLUE, "o"))
_VERDICTS = {"better": BLUE, "worse": VERMILLION, "not_distinguishable": GREY}

_HEAD, _LINE, _BETWEEN = 0.24, 0.42, 0.34  # in inches


class Line(NamedTuple):
    name: str
    kind: str
    before: Estimate
    after: Estimate
    change: MetricComparison | None


def summary(
    heading: tuple[str, str],
    caption: str,
    steps: Sequence[int],
    lines: Sequence[Line],
    keys: Sequence[str | None],
) -> Figure:
    """Rewards share an axis, and so do rates. Every other number has its own."""
    groups = [[line for line in lines if line.kind == kind] for kind in ("reward", "rate")]
    groups = [*filter(None, groups), *([line] for line in lines if line.kind == "number")]
    level = _HEAD + _BETWEEN * len(groups) + _LINE * len(lines)
    figure = sheet(heading, caption, level)
    level += _BETWEEN - _HEAD
    for group in groups:
        height = _LINE * len(group)
        level -= height + _BETWEEN
        _draw_pairs(add_panel(figure, 1.55, level, 2.6, height), group, keys)
        _write_changes(add_panel(figure, 4.2, level, 3.3, height), group, group is groups[0])
    handles = [
        Line2D([], [], color=colour, marker=marker, markersize=5, label=f"{name} (step {step:,})")
        for (name, colour, marker), step in zip(_SIDES, steps, strict=True)
    ]
    figure.axes[0].legend(
        handles=handles,
        loc="lower left",
        bbox_to_anchor=(0, 1),
        ncols=2,
        fontsize=8.5,
        frameon=False,
        borderaxespad=0,
        borderpad=0.2,
        handlelength=1.2,
        handletextpad=0.4,
        columnspacing=1.0,
    )
    return figure


def _draw_pairs(axes: Axes, lines: Sequence[Line], keys: Sequence[str | None]) -> None:
    axes.xaxis.grid(color=GRID, linewidth=0.6)
    for side, (_, colour, marker) in enumerate(_SIDES):
        shown = [(line.before, line.after)[side] for line in lines]
        value, low, high = np.array(shown, dtype=np.float64).T
        places = np.arange(len(lines)) + 0.32 * (side - 0.5)
        axes.hlines(places, low, high, colour, linewidth=2, alpha=0.5)
        marks = axes.scatter(value, places, 26, colour, marker=marker, zorder=3)
        marks.set_urls([link(keys[side])])
    axes.set_yticks(range(len(lines)), [_folded(line.name) for line in lines], fontsize=9.5)
    axes.tick_params(axis="y", length=0)
    axes.set_ylim(len(lines) - 0.5, -0.5)
    axes.xaxis.set_major_locator(round_ticks(5))
    if lines[0].kind == "rate":
        axes.set(xlim=(-0.03, 1.03), xticks=np.linspace(0, 1, 5))
        axes.xaxis.set_major_formatter(PercentFormatter(1))


def _folded(name: str) -> str:
    return "\n".join(map(label, textwrap.wrap(name, 18, max_lines=2, placeholder="…")))


def _write_changes(axes: Axes, lines: Sequence[Line], has_head: bool) -> None:
    axes.set(xlim=(0, 1), ylim=(len(lines) - 0.5, -0.5))
    axes.set_axis_off()
    columns = (0.19, 0.385, 0.44)
    if has_head:
        for x, name in zip(columns, ("before", "after", "change (95% interval)"), strict=True):
            side = "left" if x == columns[-1] else "right"
            axes.text(x, -0.56, name, fontsize=8.5, color=GREY, ha=side, va="bottom")
    for place, (_, kind, before, after, change) in enumerate(lines):
        for x, value in zip(columns, (before.value, after.value), strict=False):
            text = _amount(value, kind) + "%" * (kind == "rate" and value is not None)
            axes.text(x, place, text, fontsize=9.5, ha="right", va="center")
        if change is None or change.difference is None:
            if before.value is not None and after.value is not None:
                text = _amount(after.value - before.value, kind, "+")
                axes.text(columns[-1], place, text, fontsize=9.5, va="center")
            continue
        text = _amount(change.difference, kind, "+") + " points" * (kind == "rate")
        bounds = " to ".join(_amount(bound, kind, "+") for bound in change.interval or ())
        verdict = change.verdict.replace("not_distinguishable", "unclear")
        colour = _VERDICTS[change.verdict]
        weight = "normal" if colour == GREY else "bold"
        axes.text(columns[-1], place - 0.02, text, fontsize=9.5, va="baseline", weight=weight)
        detail = f"{verdict} ({bounds})" if bounds else verdict
        axes.text(columns[-1], place + 0.1, detail, fontsize=7.5, va="top", color=colour)


def _amount(value: float | None, kind: str, sign: str = "") -> str:
    if value is None:
        return "none"
    if kind == "rate":
        text = format(100 * value + 0.0, f"{sign}.1f")
    else:
        digits = (
            ".2f" if 0.1 <= abs(value) < 1000 or value == 0 else ".2g" if abs(value) < 1 else ".4g"
        )
        text = format(value + 0.0, sign + digits)
    return text.replace("-", "\N{MINUS SIGN}")


def distributions(
    heading: tuple[str, str],
    steps: Sequence[int],
    rewards: Sequence[Floats],
    edges: Floats,
    key: Callable[[int, int], str],
) -> Figure:
    """One histogram above the other, on the same bins and the same scale."""
    figure = sheet(heading, "Solid line: the mean. Dashed line: the median.", 4.15)
    column = [add_panel(figure, 0.72, bottom, 6.7, 1.4) for bottom in (2.48, 0.48)]
    column[0].sharex(column[1])
    column[0].sharey(column[1])
    for axes, (name, colour, _), step, values in zip(column, _SIDES, steps, rewards, strict=True):
        axes.yaxis.grid(color=GRID, linewidth=0.6)
        known = values[~np.isnan(values)]
        shares = np.histogram(known, edges)[0] / max(known.size, 1)
        filled = np.flatnonzero(shares)
        bars = axes.bar(
            *(edges[filled], shares[filled], np.diff(edges)[filled]),
            align="edge",
            color=colour,
            alpha=0.75,
            edgecolor="white",
        )
        for bar, index in zip(bars, filled.tolist(), strict=True):
            bar.set_url(link(key(step, index)))
        centres = {"mean": estimates.mean(known), "median": estimates.median(known)}
        for centre, style in zip(centres.values(), ("-", "--"), strict=True):
            if centre is not None:
                axes.axvline(centre, color="black", linewidth=1, linestyle=style)
        name_panel(axes, f"{name} (step {step:,}): {plural(known.size, 'episode')}")
        facts = ", ".join(f"{what} {_amount(value, 'reward')}" for what, value in centres.items())
        axes.set_title(facts, loc="right", fontsize=9.5, y=1, pad=5)
        axes.set_ylabel("share of episodes", fontsize=9.5)
    column[1].yaxis.set_major_locator(round_ticks(5))
    column[1].yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    column[1].xaxis.set_major_locator(round_ticks(12))
    column[1].set_xlabel("episode reward", fontsize=9.5)
    return figure
