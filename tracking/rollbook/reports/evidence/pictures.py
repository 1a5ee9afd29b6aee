"""The five pictures: what each shows of a training, and where its marks link to in the report."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from matplotlib.figure import Figure

from rollbook.analysis import curves, estimates, quantities
from rollbook.analysis.before_after import BeforeAfter
from rollbook.analysis.curves import Row, Table
from rollbook.analysis.estimates import Estimate
from rollbook.analysis.training import Training
from rollbook.reports.evidence import words
from rollbook.reports.evidence.metrics import end_rows
from rollbook.reports.figures import before_after
from rollbook.reports.figures.by_step import Curve, Panel, Point, curve_sheet
from rollbook.reports.html.run_report import bin_edges
from rollbook.store.columns import Floats
from rollbook.text import plural

Draw = Callable[[], Figure]
Plan = Callable[[Training], Draw | None]
"""Gives None where a training has nothing to show."""

_MOST_TERMS, _MOST_FIGURES = 5, 12
_INTERVALS = "95% intervals, clustered by task"


def window_key(row: Row) -> str | None:
    return f"steps-{row.step}" if row.places.size else None


def checkpoint_key(row: Row) -> str | None:
    return f"checkpoint-{row.step}" if row.places.size else None


def bin_key(step: int, index: int) -> str:
    return f"bin-{step}-{index}"


def reward_edges(ends: BeforeAfter) -> Floats:
    rewards = np.concatenate([side.columns.reward for side in ends.sides])
    return bin_edges(rewards[~np.isnan(rewards)])


def shown_figures(table: Table) -> list[str]:
    """Those that have a value, less any that could only repeat another."""
    idle = {quantities.TOTAL}
    if not any(row.errors for row in table.rows):
        idle.add(quantities.STRICT_SUCCESS)
    if not any(row.get(quantities.STEPS).value for row in table.rows):
        idle.add(quantities.STEPS)
    return [name for name in table.columns if table.has(name) and name not in idle]


def training_curve(training: Training) -> Draw | None:
    has_rollouts = training.components.has(quantities.TOTAL)
    reward = _rollout_curve(training, quantities.TOTAL) if has_rollouts else None
    logged = _log_curve(training, "reward")
    # The trainer may have rewards that it did not hand over, and this is the trainer's curve.
    if logged and not (reward and _agrees(logged, reward)):
        reward = logged
    found = {"mean reward": reward, "loss": _log_curve(training, "loss")}
    panels = [
        Panel(name, [curve], has_spikes=name == "loss") for name, curve in found.items() if curve
    ]
    if not panels:
        return None
    heading = training.run.label, f"{' and '.join(p.title for p in panels)} in training"
    return partial(curve_sheet, heading, _caption(panels), panels, [])


def reward_components(training: Training) -> Draw | None:
    table = training.components
    wide, small = _panels(table, partial(_rollout_curve, training))
    if not (wide or small):
        return None
    heading = training.run.label, "what the training rollouts earned and achieved"
    return partial(curve_sheet, heading, _caption([*wide, *small]), wide, small)


def checkpoint_progression(training: Training) -> Draw | None:
    table = training.evaluations

    def curve(name: str) -> Curve:
        points = [Point(row.step, row.get(name), checkpoint_key(row)) for row in table.rows]
        return Curve(words.title(name), _known(points))

    wide, small = _panels(table, curve)
    if not (wide or small):
        return None
    counts = sorted({int(row.count) for row in table.rows if row.count})
    each = " to ".join(dict.fromkeys(f"{count:,}" for count in counts[:1] + counts[-1:]))
    caption = f"Episodes at each checkpoint: {each}. " * bool(each)
    caption += f"Bars: {_INTERVALS}." * _has_intervals([*wide, *small])
    heading = training.run.label, f"checkpoints on {words.tasks_played(training)}"
    return partial(curve_sheet, heading, caption, wide, small, bars=True)


def before_after_summary(training: Training) -> Draw | None:
    if not (ends := training.before_after):
        return None
    first, last = end_rows(training, ends)
    table = Table(training.evaluations.columns, [first, last])
    lines = [
        before_after.Line(
            words.title(name), table.columns[name], first.get(name), last.get(name), change
        )
        for name in shown_figures(table)[:_MOST_FIGURES]
        if (change := ends.changes.get(name))
    ]
    if not lines:
        return None
    if lines[0].kind == "reward":
        before, after = map(Estimate, ends.medians)
        lines.insert(1, before_after.Line("median reward", "reward", before, after, None))
    heading = training.run.label, f"before and after, on {words.tasks_played(training)}"
    tasks = ends.candidate.deciding.tasks
    pairing = f"paired on {plural(tasks, 'task')}" if tasks else "unpaired: no task is in common"
    caption = f"Bars: {_INTERVALS}. Changes are {pairing}."
    keys = [checkpoint_key(first), checkpoint_key(last)]
    return partial(before_after.summary, heading, caption, ends.steps, lines, keys)


def reward_distribution(training: Training) -> Draw | None:
    if not ((ends := training.before_after) and (edges := reward_edges(ends)).size):
        return None
    heading = training.run.label, f"episode rewards on {words.tasks_played(training)}"
    rewards = [side.columns.reward for side in ends.sides]
    return partial(before_after.distributions, heading, ends.steps, rewards, edges, bin_key)


def _panels(table: Table, curve: Callable[[str], Curve]) -> tuple[list[Panel], list[Panel]]:
    """Rewards share one wide panel, and every other figure has a small one of its own."""
    shown = shown_figures(table)

    def of_kind(*kinds: str) -> list[str]:
        return [name for kind in kinds for name in shown if table.columns[name] == kind]

    def size(name: str) -> float:
        return sum(abs(row.get(name).value or 0) for row in table.rows)

    terms = sorted(of_kind("term"), key=size, reverse=True)[:_MOST_TERMS]
    rewards = [curve(name) for name in (*of_kind("reward"), *terms)]
    cut = f", {_MOST_TERMS} largest terms" * (len(of_kind("term")) > _MOST_TERMS)
    small = [
        Panel(words.title(name), [curve(name)], is_rate=table.columns[name] == "rate")
        for name in of_kind("rate", "number")[:_MOST_FIGURES]
    ]
    return [Panel(f"mean reward{cut}", rewards)] if rewards else [], small


def _rollout_curve(training: Training, name: str) -> Curve:
    points = [Point(row.step, row.get(name), window_key(row)) for _, row in training.windows]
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
        Point(round(steps[part].mean()), Estimate(estimates.mean(values[part])), None)
        for part in curves.split_evenly(len(raw), size)
    ]
    return Curve(name, _known(points), raw)


def _agrees(logged: Curve, measured: Curve) -> bool:
    """Within the single precision that trainers compute in."""
    ours = dict(measured.raw)
    both = [(value, ours[step]) for step, value in logged.raw if step in ours]
    is_close = all(math.isclose(*pair, rel_tol=1e-3, abs_tol=1e-3) for pair in both)
    return is_close and 2 * len(both) >= len(logged.raw)


def _known(points: list[Point]) -> list[Point]:
    return [point for point in points if point.estimate.value is not None]


def _curves(panels: list[Panel]) -> Iterator[Curve]:
    return (curve for panel in panels for curve in panel.curves)


def _has_intervals(panels: list[Panel]) -> bool:
    return any(p.estimate.low is not None for curve in _curves(panels) for p in curve.points)


def _caption(panels: list[Panel]) -> str:
    first = next(_curves(panels))
    size = len(first.raw) / max(len(first.points), 1)
    about = "" if size.is_integer() else "about "
    pooled = f"Faint: each logged update. Bold: means of {about}{size:.0f} of them. "
    return pooled * (size > 1) + f"Bands: {_INTERVALS}." * _has_intervals(panels)
