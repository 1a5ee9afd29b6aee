"""A leaderboard's column: each model on one benchmark, and which cannot be told from the best."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rollbook.analysis.comparison.sides import REWARD, SUCCESS, Measure, Side
from rollbook.analysis.comparison.unscored import Extremes
from rollbook.analysis.comparison.verdicts import compare_filled
from rollbook.analysis.estimates import Estimate
from rollbook.records.run import Run


class Cell(NamedTuple):
    label: str
    env: str
    runs: tuple[Run, ...]
    """Newest first. More than one only across runs."""
    estimate: Estimate
    tasks: int
    has_other_tasks: bool
    """Whether its tasks differ from those of most of the column, so that it is not ranked."""
    is_best: bool
    tied_with_best: bool | None
    """True for the best too. None if it could not be tested."""
    unscored: int
    """How many of its episodes have no score, and count as the worst value in the column."""


def rank_column(env: str, sides: Sequence[Side], measure: Measure) -> list[Cell]:
    # Every task counts, as in each run's summary.
    extremes = Extremes.of(sides, measure)._replace(left_out=frozenset())
    worst = extremes.worst
    tasks = [_tasks_in_mean(side, measure, worst) for side in sides]
    counts = Counter(tasks)
    usual = max(counts, key=lambda own: (counts[own], len(own)))
    estimates = {side: side.estimate(measure, worst) for side in sides}
    sign = -1 if measure.lower_is_better else 1
    ranked = {
        side: sign * value
        for side, own in zip(sides, tasks, strict=True)
        if own == usual and (value := estimates[side].value) is not None
    }
    tied: dict[Side, bool] = {}
    if best := max(ranked, key=ranked.__getitem__, default=None):
        others = [side for side in ranked if side is not best]
        pairs = [(best, side) for side in others]
        results = compare_filled(pairs, extremes, (worst, worst), needs_pairs=True)
        tested = zip(others, results, strict=True)
        tied = {side: r.verdict != "worse" for side, r in tested if r.p_adjusted is not None}
        tied[best] = True
    return [
        Cell(
            *(side.name, env, side.runs, estimates[side], len(own), own != usual),
            is_best=side in ranked and ranked[side] == max(ranked.values()),
            tied_with_best=tied.get(side),
            unscored=extremes.count(side),
        )
        for side, own in zip(sides, tasks, strict=True)
    ]


def _tasks_in_mean(side: Side, measure: Measure, worst: float) -> frozenset[str]:
    """Without those that one of its runs lacks, or on which it was never graded."""
    values = side.measured(measure, worst)
    # Another metric may have a value only on some occasions, as a final score does.
    if measure.name not in (REWARD, SUCCESS) or np.isnan(values).all():
        values = np.zeros(len(values))
    is_known = ~np.isnan(side.by_run(values)).any(axis=0)
    return frozenset(side.numbered_tasks[0][is_known].tolist())
