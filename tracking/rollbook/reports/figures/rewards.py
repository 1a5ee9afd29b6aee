"""How a run's reward is spread, and what it goes with. Each mark links to its episodes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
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
from rollbook.store.columns import Flags, Floats
from rollbook.text import number

# For success, failure and an unknown outcome. Hatches and shapes keep them apart in grey print.
_GROUPS = (
    ("succeeded", BLUE, "", "o"),
    ("failed", VERMILLION, "///", "X"),
    ("unknown", GREY, "", "s"),
)
_FEW_LEVELS = 4


class Row(NamedTuple):
    """One line of a chart of intervals."""

    name: str
    estimate: Estimate
    link: str


def _groups(success: Floats) -> list[Flags]:
    return [success == 1, success == 0, np.isnan(success)]


def reward_histogram(
    reward: Floats, success: Floats, edges: Floats, links: Sequence[str]
) -> Figure:
    figure, [axes] = panels()
    bottom = np.zeros(len(links))
    for (name, colour, hatch, _), chosen in zip(_GROUPS, _groups(success), strict=True):
        counts = np.histogram(reward[chosen & ~np.isnan(reward)], edges)[0]
        filled = np.flatnonzero(counts)
        if filled.size:
            bars = axes.bar(
                edges[filled],
                counts[filled],
                np.diff(edges)[filled],
                bottom[filled],
                align="edge",
                label=name,
                facecolor=colour,
                edgecolor="white",
                hatch=hatch,
                linewidth=0.6,
            )
            for bar, index in zip(bars, filled.tolist(), strict=True):
                bar.set_url(links[index])
        bottom += counts
    axes.set(xlabel="total reward", ylabel="episodes", ylim=(0, bottom.max() * 1.05))
    axes.yaxis.set_major_locator(round_ticks(5, integer=True))
    if not np.isnan(success).all():
        legend_above(axes)
    return figure


def reward_against_outcome(
    reward: Floats, success: Floats, score: Floats | None, links: Sequence[str]
) -> Figure:
    """A point an episode: against its score, or with no score in a band for its success."""
    figure, [axes] = panels()
    outcome = success if score is None else score
    levels = np.unique(outcome[~np.isnan(outcome)])
    is_spread = score is None or 1 < len(levels) <= _FEW_LEVELS
    if is_spread:  # or each level's points would hide one another
        reach = 0.25 * np.diff(levels).min(initial=1 if score is None else np.ptp(levels) / 4)
        outcome = outcome + np.random.default_rng(0).uniform(-reach, reach, len(outcome))
    for (name, colour, _, marker), chosen in zip(_GROUPS, _groups(success), strict=True):
        shown = np.flatnonzero(chosen & ~np.isnan(reward) & ~np.isnan(outcome))
        if shown.size:
            points = axes.scatter(
                outcome[shown], reward[shown], 42, colour, marker=marker, label=name
            )
            points.set(alpha=0.6, linewidth=0)
            points.set_urls([links[index] for index in shown.tolist()])
    name = ("outcome" if score is None else "score") + " (points spread sideways)" * is_spread
    axes.set(xlabel=name, ylabel="total reward")
    if score is None:
        axes.set_xticks([0, 1], ["failed", "succeeded"])
        axes.set_xlim(-0.6, 1.6)
    elif not np.isnan(success).all():
        legend_above(axes)
    return figure


def term_bars(rows: Sequence[Row], quantity: str) -> Figure:
    figure, [axes] = panels(height=0.75 + 0.25 * max(len(rows), 3))
    for position, (_, (value, low, high), link) in enumerate(rows):
        paid = value or 0.0
        [bar] = axes.barh(position, paid, 0.7, color=BLUE if paid >= 0 else VERMILLION)
        bar.set_url(link)
        if low is not None and high is not None:
            axes.hlines(position, low, high, color="black", linewidth=1.1).set_url(link)
    axes.set_yticks(range(len(rows)), [label(row.name, 32) for row in rows], fontsize=9)
    for tick, row in zip(axes.get_yticklabels(), rows, strict=True):
        tick.set_url(row.link)
    values = axes.secondary_yaxis("right")
    values.set_ticks(range(len(rows)), [number(row.estimate.value, signed=True) for row in rows])
    values.tick_params(length=0, labelsize=8, labelcolor=GREY)
    values.spines[:].set_visible(False)
    axes.axvline(0, color=GREY, linewidth=0.8)
    axes.use_sticky_edges = False
    axes.xaxis.set_major_locator(round_ticks(5))
    axes.set(xlabel=quantity, ylim=(len(rows) - 0.4, -0.6))
    return figure
