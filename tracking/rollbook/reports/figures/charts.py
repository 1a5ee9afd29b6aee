"""The charts of the run and comparison reports."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rollbook.analysis.estimates import Estimate
from rollbook.records.frame import Flags, Floats
from rollbook.reports.figures import style
from rollbook.reports.figures.style import BLUE, GREY, VERDICTS, VERMILLION, Keys, Look, label
from rollbook.text import number

_RESULTS = {
    "succeeded": Look(BLUE, "o"),
    "failed": Look(VERMILLION, "X"),
    "unknown": Look(GREY, "s"),
}
_FEW_LEVELS = 4


class Row(NamedTuple):
    """One line of a chart of intervals."""

    name: str
    estimate: Estimate
    key: str
    verdict: str = ""


def reward_histogram(reward: Floats, success: Floats, edges: Floats, keys: Keys) -> Figure:
    figure, [axes] = style.panels()
    bottom = np.zeros(len(keys))
    for name, chosen in _by_result(success).items():
        counts = np.histogram(reward[chosen & ~np.isnan(reward)], edges)[0]
        if counts.any():
            look = {"color": _RESULTS[name].colour, "hatch": "///" if name == "failed" else None}
            style.draw_histogram(axes, edges, counts, keys, bottom, label=name, **look)
        bottom = bottom + counts
    axes.set(xlabel="total reward", ylabel="episodes", ylim=(0, bottom.max() * 1.05))
    axes.yaxis.set_major_locator(style.round_ticks(5, integer=True))
    if not np.isnan(success).all():
        style.legend_above(axes, handletextpad=0.4)
    return figure


def reward_against_outcome(
    reward: Floats, success: Floats, score: Floats | None, keys: Keys
) -> Figure:
    """Each episode's reward against its score, or against its success if there are no scores."""
    figure, [axes] = style.panels()
    outcome = success if score is None else score
    levels = np.unique(outcome[~np.isnan(outcome)])
    is_jittered = score is None or 1 < len(levels) <= _FEW_LEVELS
    if is_jittered:  # or each level's points would hide one another
        reach = 0.25 * np.diff(levels).min(initial=1 if score is None else np.ptp(levels) / 4)
        outcome = outcome + np.random.default_rng(0).uniform(-reach, reach, len(outcome))
    _scatter(axes, outcome, reward, keys, _by_result(success), list(_RESULTS.values()))
    name = "outcome" if score is None else "score"
    axes.set(xlabel=f"{name} (jittered)" if is_jittered else name, ylabel="total reward")
    if score is None:
        axes.set_xticks([0, 1], ["failed", "succeeded"])
        axes.set_xlim(-0.6, 1.6)
    elif not np.isnan(success).all():
        style.legend_above(axes)
    return figure


def task_scatter(
    before: Floats, after: Floats, gain: Floats, keys: Keys, names: Sequence[str]
) -> Figure:
    """Each task's mean in two runs. `gain` is positive where the second run is better."""
    figure, [axes] = style.panels(height=3.7)
    groups = {"won": gain > 0, "lost": gain < 0, "tied": gain == 0}
    _scatter(axes, before, after, keys, groups, list(VERDICTS.values())[:3])
    ends = [*axes.get_xlim(), *axes.get_ylim()]
    margin = 0.04 * (max(ends) - min(ends))
    both = min(ends) - margin, max(ends) + margin
    axes.plot(both, both, color=GREY, linewidth=0.8, linestyle="--", zorder=0)
    axes.set(xlim=both, ylim=both, xlabel=label(names[0], 50), ylabel=label(names[1], 36))
    style.legend_above(axes)
    return figure


def term_bars(rows: Sequence[Row], quantity: str) -> Figure:
    figure, [axes] = style.panels(height=0.75 + 0.25 * max(len(rows), 3))
    axes.use_sticky_edges = False
    value, low, high = style.columns(row.estimate for row in rows)
    places, links = range(len(rows)), [f"#{row.key}" for row in rows]
    bars = axes.barh(places, np.nan_to_num(value), 0.7, color=np.where(value < 0, VERMILLION, BLUE))
    axes.hlines(places, low, high, color="black", linewidth=1.1).set_urls(links)
    _name_rows(axes, rows, 32, quantity)
    for bar, tick, link in zip(bars, axes.get_yticklabels(), links, strict=True):
        bar.set_url(link)
        tick.set_url(link)
    values = axes.secondary_yaxis("right")
    values.set_ticks(places, [number(row.estimate.value, signed=True) for row in rows])
    values.tick_params(length=0, labelsize=8, labelcolor=GREY)
    values.spines[:].set_visible(False)
    return figure


def difference_panels(by_metric: Mapping[str, Sequence[Row]]) -> Figure:
    """For each metric, every candidate's difference from the baseline, with its interval."""
    count = sum(map(len, by_metric.values()))
    figure, column = style.panels(len(by_metric), 0.35 + 0.68 * len(by_metric) + 0.26 * count)
    handles = {}
    for axes, (metric, rows) in zip(column, by_metric.items(), strict=True):
        for place, (_, estimate, key, verdict) in enumerate(rows):
            name = verdict.replace("_", " ")
            style.draw_intervals(axes, [place], [estimate], VERDICTS[verdict], [key], name)
            handles[name] = axes.collections[-1]
        _name_rows(axes, rows, 20, f"difference in {label(metric)}")
    style.legend_above(column[0], handles.values(), handles)
    return figure


def ranking(rows: Sequence[Row], metric: str) -> Figure:
    """Each label's mean on one benchmark."""
    figure, [axes] = style.panels(height=1.0 + 0.26 * len(rows))
    looks = {"tied with the best": Look(BLUE, "D"), "worse": Look(GREY, "o")}
    handles = {}
    for place, (_, estimate, key, kind) in enumerate(rows):
        style.draw_intervals(
            axes, [place], [estimate], looks.get(kind, Look(GREY, "X")), [key], kind
        )
        handles[kind] = axes.collections[-1]
    axes.set_yticks(range(len(rows)), [label(row.name, 24) for row in rows], fontsize=9)
    axes.set(xlabel=label(metric), ylim=(len(rows) - 0.4, -0.6))
    axes.xaxis.grid(color=style.GRID, linewidth=0.6)
    style.legend_above(axes, handles.values(), handles)
    return figure


def _by_result(success: Floats) -> dict[str, Flags]:
    return dict(zip(_RESULTS, [success == 1, success == 0, np.isnan(success)], strict=True))


def _scatter(
    axes: Axes, x: Floats, y: Floats, keys: Keys, groups: Mapping[str, Flags], looks: list[Look]
) -> None:
    for (name, chosen), look in zip(groups.items(), looks, strict=True):
        if shown := np.flatnonzero(chosen & ~np.isnan(x) & ~np.isnan(y)).tolist():
            own = [keys[index] for index in shown]
            style.draw_points(axes, x[shown], y[shown], look, own, s=44, alpha=0.65, label=name)


def _name_rows(axes: Axes, rows: Sequence[Row], limit: int, quantity: str) -> None:
    axes.set_yticks(range(len(rows)), [label(row.name, limit) for row in rows], fontsize=9)
    axes.set(xlabel=quantity, ylim=(len(rows) - 0.4, -0.6))
    axes.axvline(0, color=GREY, linewidth=0.8)
    axes.xaxis.set_major_locator(style.round_ticks(5))
