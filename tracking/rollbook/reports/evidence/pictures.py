"""The evidence's five charts. Each function returns None if the run has no data for its chart."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
from matplotlib.figure import Figure

from rollbook.analysis import curves, estimates
from rollbook.analysis.checkpoints import BeforeAfter
from rollbook.analysis.curves import StepTable
from rollbook.analysis.estimates import Estimate, bin_edges
from rollbook.reports.evidence import words
from rollbook.reports.evidence.figures import (
    Curve,
    Line,
    Panel,
    Point,
    before_after_sheet,
    curve_sheet,
    distribution_sheet,
)
from rollbook.reports.evidence.metrics import end_rows
from rollbook.results.training import Training
from rollbook.text import plural

_MOST_TERMS, _MOST_METRICS = 5, 12
_INTERVALS = "95% intervals, clustered by task"


def training_curve(training: Training) -> Figure | None:
    has_rollouts = training.components.has(curves.TOTAL)
    reward = _rollout_curve(training, curves.TOTAL) if has_rollouts else None
    logged = _log_curve(training, "reward")
    # The trainer may add rewards that are not in the episodes. If so, its own log is shown.
    if logged and not (reward and _agrees(logged, reward)):
        reward = logged
    found = {"mean reward": reward, "loss": _log_curve(training, "loss")}
    panels = [
        Panel(name, [curve], has_spikes=name == "loss") for name, curve in found.items() if curve
    ]
    if not panels:
        return None
    subject = f"{' and '.join(panel.title for panel in panels)} during training"
    return curve_sheet((training.run.label, subject, _caption(panels)), panels, [])


def reward_components(training: Training) -> Figure | None:
    wide, small = _panels(training.components, partial(_rollout_curve, training))
    if not (wide or small):
        return None
    subject = "rewards and outcomes of the training rollouts"
    return curve_sheet((training.run.label, subject, _caption(wide + small)), wide, small)


def checkpoint_progression(training: Training) -> Figure | None:
    table = training.evaluations

    def curve(name: str) -> Curve:
        points = [Point(row.step, row.get(name)) for row in table.rows]
        return Curve(words.title(name), _known(points))

    wide, small = _panels(table, curve)
    if not (wide or small):
        return None
    counts = sorted({int(row.count) for row in table.rows if row.count})
    each = " to ".join(dict.fromkeys(f"{count:,}" for count in counts[:1] + counts[-1:]))
    caption = f"Episodes at each checkpoint: {each}. " if each else ""
    if _has_intervals(wide + small):
        caption += f"Bars: {_INTERVALS}."
    subject = f"checkpoints on {words.which_tasks(training)}"
    return curve_sheet((training.run.label, subject, caption), wide, small, bars=True)


def before_after_summary(training: Training) -> Figure | None:
    if not (ends := training.before_after):
        return None
    first, last = end_rows(training, ends)
    table = StepTable(training.evaluations.columns, [first, last])
    lines = [
        Line(words.title(name), table.columns[name], first.get(name), last.get(name), change)
        for name in words.shown_metrics(table)[:_MOST_METRICS]
        if (change := ends.changes.get(name))
    ]
    if not lines:
        return None
    if lines[0].kind == "reward":
        before, after = map(Estimate, ends.medians)
        lines.insert(1, Line("median reward", "reward", before, after, None))
    subject = f"before and after, on {words.which_tasks(training)}"
    tasks = ends.candidate.deciding.tasks
    pairing = f"paired on {plural(tasks, 'task')}" if tasks else "unpaired: no task is in common"
    heading = training.run.label, subject, f"Bars: {_INTERVALS}. Changes are {pairing}."
    return before_after_sheet(heading, _end_names(ends), lines)


def reward_distribution(training: Training) -> Figure | None:
    if not (ends := training.before_after):
        return None
    rewards = [arm.frame.reward for arm in ends.arms]
    if not (edges := bin_edges(np.concatenate(rewards))).size:
        return None
    subject = f"episode rewards on {words.which_tasks(training)}"
    heading = training.run.label, subject, "Solid line: the mean. Dashed line: the median."
    return distribution_sheet(heading, _end_names(ends), rewards, edges)


def _end_names(ends: BeforeAfter) -> list[str]:
    return [f"before (step {ends.steps[0]:,})", f"after (step {ends.steps[1]:,})"]


def _panels(table: StepTable, curve: Callable[[str], Curve]) -> tuple[list[Panel], list[Panel]]:
    """Rewards share one wide panel, and every other metric has a small one of its own."""
    shown = words.shown_metrics(table)

    def of_kind(*kinds: str) -> list[str]:
        return [name for kind in kinds for name in shown if table.columns[name] == kind]

    def size(name: str) -> float:
        return sum(abs(row.get(name).value or 0) for row in table.rows)

    terms = sorted(of_kind("term"), key=size, reverse=True)[:_MOST_TERMS]
    rewards = [curve(name) for name in (*of_kind("reward"), *terms)]
    cut = f", {_MOST_TERMS} largest terms" if len(of_kind("term")) > _MOST_TERMS else ""
    small = [
        Panel(words.title(name), [curve(name)], is_rate=table.columns[name] == "rate")
        for name in of_kind("rate", "number")[:_MOST_METRICS]
    ]
    return [Panel(f"mean reward{cut}", rewards)] if rewards else [], small


def _rollout_curve(training: Training, name: str) -> Curve:
    points = [Point(row.step, row.get(name)) for _, row in training.windows]
    rows = training.components.rows
    raw = [(row.step, value) for row in rows if (value := row.get(name).value) is not None]
    return Curve(words.title(name), _known(points), raw)


def _log_curve(training: Training, name: str) -> Curve | None:
    logged = [(step, values.get(name)) for step, values in training.log.items()]
    raw = [(step, value) for step, value in logged if value is not None and np.isfinite(value)]
    if not raw:
        return None
    steps, values = np.array(raw).T
    size = max(curves.window_size(len(raw)), len(raw) // (len(training.windows) or len(raw)))
    points = [
        Point(round(steps[part].mean()), Estimate(estimates.mean(values[part])))
        for part in curves.split_evenly(len(raw), size)
    ]
    return Curve(name, _known(points), raw)


def _agrees(logged: Curve, measured: Curve) -> bool:
    """Whether they match to the single precision that trainers compute in."""
    ours = dict(measured.raw)
    both = [(value, ours[step]) for step, value in logged.raw if step in ours]
    is_close = all(math.isclose(*pair, rel_tol=1e-3, abs_tol=1e-3) for pair in both)
    return is_close and 2 * len(both) >= len(logged.raw)


def _known(points: list[Point]) -> list[Point]:
    return [point for point in points if point.estimate.value is not None]


def _has_intervals(panels: list[Panel]) -> bool:
    points = (point for panel in panels for curve in panel.curves for point in curve.points)
    return any(point.estimate.low is not None for point in points)


def _caption(panels: list[Panel]) -> str:
    first = panels[0].curves[0]
    size = len(first.raw) / max(len(first.points), 1)
    about = "" if size.is_integer() else "about "
    pooled = f"Faint dots: each logged update. Line: means of {about}{size:.0f} updates. "
    bands = f"Bands: {_INTERVALS}." if _has_intervals(panels) else ""
    return pooled + bands if size > 1 else bands
