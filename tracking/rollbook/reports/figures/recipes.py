"""Charts of several runs a label: each run's mean, and the training curves as bands."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from rollbook.analysis.estimates import Estimate
from rollbook.reports.figures import style
from rollbook.reports.figures.charts import Row
from rollbook.reports.figures.style import GRID, LOOKS, label

Curves = Mapping[str, Sequence[Mapping[int, float]]]
"""For each label, each of its runs' values by step."""
_MOST_POINTS = 60


def run_means(rows: Sequence[Row], runs: Sequence[Sequence[Estimate]], metric: str) -> Figure:
    """A line for each label: its interval, and below that a point for each run."""
    figure, [axes] = style.panels(height=0.9 + 0.55 * len(rows))
    for place, (row, own, look) in enumerate(zip(rows, runs, cycle(LOOKS), strict=False)):
        style.draw_intervals(axes, [place - 0.12], [row.estimate], look, [row.key], row.name)
        values = style.columns(own)[0]
        below = np.full(len(values), place + 0.16)
        axes.scatter(values, below, s=26, facecolors="none", edgecolors=look.colour, linewidth=1)
    axes.set_yticks(range(len(rows)), [label(row.name, 20) for row in rows], fontsize=9)
    axes.set(xlabel=label(metric), ylim=(len(rows) - 0.5, -0.5))
    axes.xaxis.grid(color=GRID, linewidth=0.6)
    return figure


def curve_bands(panels: Mapping[str, Curves]) -> Figure:
    """Each label's mean over its runs, within a band from the lowest run to the highest."""
    figure, column = style.panels(len(panels), 0.7 + 1.7 * len(panels), sharex=True)
    for axes, (title, curves) in zip(column, panels.items(), strict=True):
        for (name, runs), look in zip(curves.items(), cycle(LOOKS), strict=False):
            # Only the steps that every run has, or the mean would jump where one of them ends.
            if not (steps := sorted(set.intersection(*map(set, runs)) if runs else ())):
                continue
            windows = np.array_split(np.arange(len(steps)), min(len(steps), _MOST_POINTS))
            table = np.array([steps, *([run[step] for step in steps] for run in runs)])
            x, *values = np.array([table[:, window].mean(axis=1) for window in windows]).T
            low, high = np.min(values, axis=0), np.max(values, axis=0)
            axes.fill_between(x, low, high, color=look.colour, alpha=0.18, linewidth=0)
            marks: dict[str, Any] = {
                "marker": look.marker,
                "ms": 4,
                "markevery": max(len(x) // 10, 1),
            }
            axes.plot(x, np.mean(values, axis=0), color=look.colour, label=label(name, 16), **marks)
        axes.set_ylabel(label(title, 28), fontsize=9)
        axes.yaxis.grid(color=GRID, linewidth=0.6)
    style.legend_above(column[0], handletextpad=0.4, frameon=False)
    column[-1].set_xlabel("training step")
    column[-1].xaxis.set_major_locator(style.round_ticks(7, integer=True))
    return figure
