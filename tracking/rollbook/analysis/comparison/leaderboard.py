"""A leaderboard's columns: each model's result on a benchmark, and which tie with the best."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rollbook.analysis.comparison.arms import (
    REWARD,
    SUCCESS,
    Arm,
    Extremes,
    Measure,
)
from rollbook.analysis.comparison.verdicts import compare_filled
from rollbook.analysis.estimates import Estimate
from rollbook.records.run import Run


class Cell(NamedTuple):
    label: str
    env: str
    runs: tuple[Run, ...]
    """The runs, newest first. There is more than one only with `--across-runs`."""
    estimate: Estimate
    tasks: int
    has_other_tasks: bool
    """Whether its tasks differ from those of most of the column, so that it is not ranked."""
    is_best: bool
    tied_with_best: bool | None
    """Whether it is not significantly worse than the best. None if it could not be tested."""
    unscored: int
    """How many of its episodes have no score, and count as the worst value in the column."""


def rank_column(env: str, arms: Sequence[Arm], measure: Measure) -> list[Cell]:
    # Every task counts, as in each run's summary.
    extremes = Extremes.of(arms, measure)._replace(left_out=frozenset())
    worst = extremes.worst
    tasks = [_tasks_in_mean(arm, measure, worst) for arm in arms]
    counts = Counter(tasks)
    usual = max(counts, key=lambda own: (counts[own], len(own)))
    estimates = {arm: arm.estimate(measure, worst) for arm in arms}
    sign = -1 if measure.lower_is_better else 1
    ranked = {
        arm: sign * value
        for arm, own in zip(arms, tasks, strict=True)
        if own == usual and (value := estimates[arm].value) is not None
    }
    top = max(ranked.values(), default=None)
    tied: dict[Arm, bool] = {}
    if best := max(ranked, key=ranked.__getitem__, default=None):
        others = [arm for arm in ranked if arm is not best]
        pairs = [(best, arm) for arm in others]
        results = compare_filled(pairs, extremes, (worst, worst), needs_pairs=True)
        tested = zip(others, results, strict=True)
        tied = {arm: r.verdict != "worse" for arm, r in tested if r.p_adjusted is not None}
        tied[best] = True
    return [
        Cell(
            *(arm.name, env, arm.runs, estimates[arm], len(own), own != usual),
            is_best=arm in ranked and ranked[arm] == top,
            tied_with_best=tied.get(arm),
            unscored=extremes.count(arm),
        )
        for arm, own in zip(arms, tasks, strict=True)
    ]


def _tasks_in_mean(arm: Arm, measure: Measure, worst: float) -> frozenset[str]:
    """The tasks in an arm's mean: those that all its runs have, and that were graded."""
    values = arm.measured(measure, worst)
    # Another metric may have a value only on some occasions, as a final score does.
    if measure.name not in (REWARD, SUCCESS) or np.isnan(values).all():
        values = np.zeros(len(values))
    is_known = ~np.isnan(arm.by_run(values)).any(axis=0)
    return frozenset(arm.numbered_tasks[0][is_known].tolist())


def best_first(cells: Sequence[Cell], lower_is_better: bool) -> tuple[Cell, ...]:
    """Sort labels by the columns in which they tie with the best, and then by how many labels they
    beat. Means are not used, since the columns' scales may differ."""
    sign = -1 if lower_is_better else 1
    ranked = defaultdict(list)
    for cell in cells:
        if cell.estimate.value is not None and not cell.has_other_tasks:
            ranked[cell.env].append((sign * cell.estimate.value, cell))
    scores: dict[str, list[int]] = defaultdict(lambda: [0, 0])
    for column in ranked.values():
        values = sorted(value for value, _ in column)
        for value, cell in column:
            scores[cell.label][0] -= bool(cell.tied_with_best)
            scores[cell.label][1] -= bisect_right(values, value)
    return tuple(sorted(cells, key=lambda cell: (scores[cell.label], cell.label, cell.env)))
