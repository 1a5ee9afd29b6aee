"""Charts of a training run's first checkpoint beside its last."""

import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from rollbook.analysis import estimates
from rollbook.analysis.comparison.verdicts import MetricComparison
from rollbook.analysis.estimates import Estimate
from rollbook.records.frame import Floats
from rollbook.reports.figures import style
from rollbook.reports.figures.style import BLUE, GREY, GRID, Look, add_panel, round_ticks
from rollbook.text import plural

_LOOKS = Look(GREY, "s"), Look(BLUE, "o")
_HEAD, _LINE, _BETWEEN = 0.24, 0.42, 0.34  # in inches


class Line(NamedTuple):
    name: str
    kind: str
    before: Estimate
    after: Estimate
    change: MetricComparison | None


def summary(heading: tuple[str, str, str], names: Sequence[str], lines: Sequence[Line]) -> Figure:
    """Rewards share an axis, and so do rates. Every other metric has its own."""
    groups = [[line for line in lines if line.kind == kind] for kind in ("reward", "rate")]
    groups = [*filter(None, groups), *([line] for line in lines if line.kind == "number")]
    level = _HEAD + _BETWEEN * len(groups) + _LINE * len(lines)
    figure = style.sheet(*heading, level)
    level += _BETWEEN - _HEAD
    for group in groups:
        height = _LINE * len(group)
        level -= height + _BETWEEN
        _draw_pairs(add_panel(figure, 1.55, level, 2.6, height), names, group)
        _write_changes(add_panel(figure, 4.2, level, 3.3, height), group, group is groups[0])
    style.legend_above(figure.axes[0], loc="lower left", bbox_to_anchor=(-0.1, 1), frameon=False)
    return figure


def _draw_pairs(axes: Axes, names: Sequence[str], lines: Sequence[Line]) -> None:
    axes.xaxis.grid(color=GRID, linewidth=0.6)
    for arm, look in enumerate(_LOOKS):
        shown = [(line.before, line.after)[arm] for line in lines]
        places = np.arange(len(lines)) + 0.32 * (arm - 0.5)
        value, low, high = style.columns(shown)
        axes.hlines(places, low, high, look.colour, linewidth=2, alpha=0.5)
        style.draw_points(axes, value, places, look, s=44, zorder=3, label=names[arm])
    wrapped = (textwrap.wrap(line.name, 18, max_lines=2, placeholder="…") for line in lines)
    labels = ["\n".join(map(style.label, parts)) for parts in wrapped]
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
    columns = (0.19, 0.385, 0.44)
    if has_head:
        for x, name in zip(columns, ("before", "after", "change (95% interval)"), strict=True):
            arm = "left" if x == columns[-1] else "right"
            axes.text(x, -0.56, name, fontsize=8.5, color=GREY, ha=arm, va="bottom")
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
        colour = style.VERDICTS[change.verdict].colour
        weight = "normal" if colour == GREY else "bold"
        axes.text(columns[-1], place - 0.02, text, fontsize=9.5, va="baseline", weight=weight)
        detail = f"{verdict} ({bounds})" if bounds else verdict
        axes.text(columns[-1], place + 0.1, detail, fontsize=7.5, va="top", color=colour)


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


def distributions(
    heading: tuple[str, str, str],
    names: Sequence[str],
    rewards: Sequence[Floats],
    edges: Floats,
) -> Figure:
    """One histogram above the other, with the same bins and the same scale."""
    figure = style.sheet(*heading, 4.15)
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
        style.name_panel(axes, f"{names[arm]}: {plural(known.size, 'episode')}")
        style.name_panel(axes, centres, loc="right")
        axes.set_ylabel("share of episodes", fontsize=9.5)
        axes.yaxis.grid(color=GRID, linewidth=0.6)
    column[1].yaxis.set_major_locator(round_ticks(5))
    column[1].yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    column[1].xaxis.set_major_locator(round_ticks(12))
    column[1].set_xlabel("episode reward", fontsize=9.5)
    return figure
