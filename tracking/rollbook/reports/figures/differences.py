"""How runs differ. Each mark links to its episodes, and rewards never share an axis with rates."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rollbook.analysis.estimates import Estimate
from rollbook.reports.figures.style import (
    BLUE,
    GREY,
    VERMILLION,
    label,
    legend_above,
    panels,
    round_ticks,
)

_LOOKS = {
    "better": (BLUE, "^", "better"),
    "worse": (VERMILLION, "v", "worse"),
    "not_distinguishable": (GREY, "o", "not distinguishable"),
}


class Mark(NamedTuple):
    name: str
    estimate: Estimate
    verdict: str
    link: str


class TaskPoint(NamedTuple):
    baseline: float
    candidate: float
    gain: float
    """Above zero if the candidate did better, whichever way the metric points."""
    link: str


def difference_panels(by_metric: Mapping[str, Sequence[Mark]]) -> Figure:
    """For each metric, every candidate's difference from the baseline, with its interval."""
    rows = sum(map(len, by_metric.values()))
    figure, column = panels(len(by_metric), height=0.35 + 0.68 * len(by_metric) + 0.26 * rows)
    for axes, (metric, marks) in zip(column, by_metric.items(), strict=True):
        for position, (_, (value, low, high), verdict, link) in enumerate(marks):
            colour, marker, _ = _LOOKS[verdict]
            if low is not None and high is not None:
                axes.hlines(position, low, high, color=colour, linewidth=2).set_url(link)
            if value is not None:
                axes.scatter([value], [position], 60, colour, marker=marker).set_url(link)
        axes.axvline(0, color="black", linewidth=0.8)
        axes.set_yticks(range(len(marks)), [label(mark.name, 20) for mark in marks], fontsize=9)
        axes.set(xlabel=f"difference in {label(metric)}", ylim=(len(marks) - 0.4, -0.6))
        axes.xaxis.set_major_locator(round_ticks(6))
    for verdict, (colour, marker, name) in _LOOKS.items():
        if any(mark.verdict == verdict for marks in by_metric.values() for mark in marks):
            column[0].scatter([], [], 45, colour, marker=marker, label=name)
    legend_above(column[0])
    return figure


def checkpoint_curves(
    steps: Sequence[int], by_metric: Mapping[str, Sequence[Estimate]], links: Sequence[str]
) -> Figure:
    figure, column = panels(len(by_metric), height=0.6 + 1.35 * len(by_metric), sharex=True)
    for axes, (metric, estimates) in zip(column, by_metric.items(), strict=True):
        known = [
            point for point in zip(steps, estimates, links, strict=True) if point[1][0] is not None
        ]
        x, y = [step for step, _, _ in known], [estimate.value or 0 for _, estimate, _ in known]
        axes.plot(x, y, color=BLUE, linewidth=1.4)
        for step, (_, low, high), _ in known:
            if low is not None and high is not None:
                axes.vlines(step, low, high, color=BLUE, alpha=0.35, linewidth=4)
        axes.scatter(x, y, 36, BLUE, zorder=3).set_urls([link for _, _, link in known])
        axes.set_ylabel(label(metric, 18))
    column[-1].set_xlabel("training step")
    column[-1].xaxis.set_major_locator(round_ticks(7, integer=True))
    figure.align_ylabels()
    return figure


def task_scatter(points: Sequence[TaskPoint], baseline: str, candidate: str) -> Figure:
    figure, [axes] = panels(height=3.7)
    groups = {
        "won": ("better", [point for point in points if point.gain > 0]),
        "lost": ("worse", [point for point in points if point.gain < 0]),
        "tied": ("not_distinguishable", [point for point in points if point.gain == 0]),
    }
    for name, (look, group) in groups.items():
        if group:
            colour, marker, _ = _LOOKS[look]
            x, y, _, links = zip(*group, strict=True)
            marks = axes.scatter(x, y, 46, colour, marker=marker, alpha=0.7, lw=0, label=name)
            marks.set_urls(links)
    _draw_equality(axes)
    axes.set(xlabel=label(baseline, 50), ylabel=label(candidate, 36))
    legend_above(axes)
    return figure


def _draw_equality(axes: Axes) -> None:
    ends = [*axes.get_xlim(), *axes.get_ylim()]
    margin = 0.04 * (max(ends) - min(ends))
    both = min(ends) - margin, max(ends) + margin
    axes.plot(both, both, color=GREY, linewidth=0.8, linestyle="--", zorder=0)
    axes.set(xlim=both, ylim=both)
