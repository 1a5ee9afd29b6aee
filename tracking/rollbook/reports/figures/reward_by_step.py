"""The mean reward at each step of an episode, in total and by term."""

import math
from collections import defaultdict
from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure

from rollbook.records.frame import Floats
from rollbook.reports.figures.style import BLUE, DPI, GREY, VERMILLION, label, tidy
from rollbook.text import plural

_MAX_COLUMNS, _MAX_TERMS = 12, 24
_COLOURS = LinearSegmentedColormap.from_list("loss_to_gain", [VERMILLION, "#FFFFFF", BLUE])


def reward_by_step(
    title: str,
    episode_count: int,
    rewards: Mapping[int, float],
    terms: Mapping[tuple[str, int | None], float],
) -> Figure:
    """Bars of reward by step, above a heatmap by term. Inputs are sums over episodes."""
    step_count = max(rewards, default=-1) + 1
    width = max(math.ceil(step_count / _MAX_COLUMNS), 1)
    ticks = [
        _range_name(start, min(start + width, step_count)) for start in range(0, step_count, width)
    ]
    has_stepless_terms = any(step is None for _, step in terms)
    ticks += ["episode"] * has_stepless_terms

    totals = np.zeros(len(ticks))
    rows: dict[str, Floats] = defaultdict(lambda: np.zeros(len(ticks)))
    for step, reward in rewards.items():
        totals[step // width] += reward / episode_count
    for (term, at), value in terms.items():
        rows[term][-1 if at is None else at // width] += value / episode_count
    if has_stepless_terms:
        totals[-1] = sum(row[-1] for row in rows.values())
    grid = _largest(rows)

    grid_height = 0.28 * len(grid)
    figure = Figure(figsize=(9, 3.3 + grid_height), dpi=DPI)
    figure.suptitle(
        f"{label(title, 60)}: reward by step, mean of {plural(episode_count, 'episode')}"
    )
    heights, height = [2.2, grid_height] if grid else [1], figure.get_figheight()
    # Fixed margins, because a layout engine draws the whole figure twice.
    longest = max((len(label(name)) for name, _ in grid), default=0)
    margins = {"left": max(0.1, 0.05 + 0.009 * longest), "right": 0.985, "hspace": 0.08}
    margins |= {"top": 1 - 0.42 / height, "bottom": 0.5 / height}
    axes = figure.subplots(
        len(heights), sharex=True, height_ratios=heights, squeeze=False, gridspec_kw=margins
    )[:, 0]
    _draw_totals(axes[0], totals)
    if grid:
        _draw_terms(axes[1], grid)
    axes[-1].set_xticks(range(len(ticks)), ticks)
    axes[-1].set_xlabel("step")
    return figure


def _range_name(start: int, stop: int) -> str:
    return str(start) if stop - start == 1 else f"{start}-{stop - 1}"


def _largest(rows: Mapping[str, Floats]) -> list[tuple[str, Floats]]:
    """The largest terms, from the most positive to the most negative."""
    by_size = sorted(rows.items(), key=lambda row: (-np.abs(row[1]).sum(), row[0]))
    shown = sorted(by_size[:_MAX_TERMS], key=lambda row: -row[1].sum())
    if rest := by_size[_MAX_TERMS:]:
        shown.append((plural(len(rest), "other term"), np.sum([row for _, row in rest], axis=0)))
    return shown


def _draw_totals(axes: Axes, totals: Floats) -> None:
    colours = [BLUE if value >= 0 else VERMILLION for value in totals]
    bars = axes.bar(range(len(totals)), np.nan_to_num(totals, posinf=0, neginf=0), color=colours)
    axes.bar_label(bars, [_short(value) for value in totals], padding=2, fontsize=9)
    axes.axhline(0, color=GREY, linewidth=0.8)
    axes.use_sticky_edges = False
    axes.margins(y=0.15)
    axes.set_ylabel("reward per episode")
    tidy(axes)


def _draw_terms(axes: Axes, grid: list[tuple[str, Floats]]) -> None:
    values = np.array([row for _, row in grid])
    reach = np.abs(values[np.isfinite(values)]).max(initial=0) or 1.0
    axes.imshow(values, cmap=_COLOURS, vmin=-reach, vmax=reach, aspect="auto")
    for (row, column), value in np.ndenumerate(values):
        if value:
            colour = "white" if abs(value) > 0.65 * reach else "black"
            axes.text(
                column, row, _short(value), ha="center", va="center", fontsize=8, color=colour
            )
    axes.set_yticks(range(len(grid)), [label(name) for name, _ in grid], fontsize=9)
    axes.hlines(np.arange(len(grid) - 1) + 0.5, -0.5, values.shape[1] - 0.5, "#DDDDDD", lw=0.5)
    axes.set_ylabel("reward term")
    axes.tick_params(length=0)
    axes.spines[:].set_color("#DDDDDD")


def _short(value: float) -> str:
    return f"{value:+.3f}" if 5e-4 <= abs(value) < 10 else f"{value:+.3g}" if value else "0"
