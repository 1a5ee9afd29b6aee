"""Where a difference comes from: which reward terms, and which tasks."""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from tracking.analysis.comparison.pairing import line_up
from tracking.analysis.comparison.sides import Measure, Side
from tracking.analysis.comparison.tasks import average, differences
from tracking.analysis.estimates import finite, mean
from tracking.episode import TERM_TOLERANCE
from tracking.store.columns import Floats


class TermDifference(NamedTuple):
    """What a reward term paid per episode, on the same tasks as the difference in reward."""

    term: str
    baseline_mean: float | None
    candidate_mean: float | None
    difference: float | None
    low: float | None
    """With `high`, the 95% interval, not adjusted for the number of terms."""
    high: float | None


class TaskDifference(NamedTuple):
    """One task that both runs have a value for."""

    task: str
    baseline_mean: float | None
    candidate_mean: float | None
    difference: float | None
    """Candidate minus baseline."""
    baseline_episodes: tuple[int, ...]
    """The ids of the episodes behind the mean."""
    candidate_episodes: tuple[int, ...]


def term_differences(baseline: Side, candidate: Side) -> list[TermDifference]:
    """Largest first. Empty unless both runs say what their rewards were for."""
    if not (_explains_reward(baseline) and _explains_reward(candidate)):
        return []
    found = []
    for term in sorted({*baseline.columns.terms, *candidate.columns.terms}):
        pairing = line_up(baseline, candidate, _paid(baseline, term), _paid(candidate, term))
        before, after = (finite(average(s.means)) for s in (pairing.baseline, pairing.candidate))
        found.append(TermDifference(term, before, after, *pairing.weigh(is_flag=False).estimate))
    return sorted(found, key=lambda term: -abs(term.difference or 0))


def unexplained(
    difference: float | None, terms: list[TermDifference], sides: tuple[Side, Side]
) -> float | None:
    """What is left of the difference in reward after the terms', beyond each step's rounding."""
    if difference is None or not terms:
        return None
    parts = np.array([difference, *(-(term.difference or 0) for term in terms)])
    left = finite(average(parts) * parts.size)
    rounding = TERM_TOLERANCE * sum(mean(side.columns.step_count) or 0 for side in sides)
    return left and (left if abs(left) > rounding else 0.0)


def task_differences(baseline: Side, candidate: Side, measure: Measure) -> list[TaskDifference]:
    """Every paired task, from the candidate's greatest gain to its greatest loss."""
    values = baseline.values(measure.name), candidate.values(measure.name)
    pairing = line_up(baseline, candidate, *values)
    if not pairing.tasks:
        return []
    before, after = pairing.baseline.means, pairing.candidate.means
    gaps = differences(before, after)
    ours, theirs = _episodes(baseline, values[0]), _episodes(candidate, values[1])
    order = np.argsort(gaps if measure.lower_is_better else -gaps, kind="stable")
    tasks = pairing.baseline.names[order].tolist()
    figures = [_finite_list(values[order]) for values in (before, after, gaps)]
    return [
        TaskDifference(task, old, new, gap, tuple(ours[task]), tuple(theirs[task]))
        for task, old, new, gap in zip(tasks, *figures, strict=True)
    ]


def _finite_list(values: Floats) -> list[float | None]:
    return [value if math.isfinite(value) else None for value in values.tolist()]


def _explains_reward(side: Side) -> bool:
    known = side.columns.reward[~np.isnan(side.columns.reward)]
    return bool(known.size and (side.columns.terms or not known.any()))


def _paid(side: Side, term: str) -> Floats:
    """For just the episodes with a reward, so that the terms add up to its difference.

    A term that is not known is credited with nothing, which leaves its pay unexplained.
    """
    paid = np.nan_to_num(side.columns.terms.get(term, 0.0))
    return np.where(np.isnan(side.columns.reward), np.nan, paid)


def _episodes(side: Side, values: Floats) -> dict[str, list[int]]:
    known = ~np.isnan(values)
    ids = defaultdict(list)
    tasks, numbers = side.columns.tasks[known].tolist(), side.columns.ids[known].tolist()
    for task, episode_id in zip(tasks, numbers, strict=True):
        ids[task].append(episode_id)
    return ids
