"""Where a difference comes from: which reward terms, and which tasks."""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from rollbook.analysis.comparison.pairing import differences, line_up
from rollbook.analysis.comparison.sides import Side
from rollbook.analysis.comparison.unscored import Extremes
from rollbook.analysis.estimates import ROUNDING, finite, is_binary, mean
from rollbook.records.episode import TERM_TOLERANCE
from rollbook.records.frame import Floats


class TermDifference(NamedTuple):
    """A reward term's mean per episode, on the paired tasks. An unknown value is left out."""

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
    """Largest first. Empty unless both runs split their rewards into terms."""
    if not (_explains_reward(baseline) and _explains_reward(candidate)):
        return []
    found = []
    for term in sorted({*baseline.columns.terms, *candidate.columns.terms}):
        values = _term_values(baseline, term), _term_values(candidate, term)
        pairing = line_up(baseline, candidate, *values)
        estimate = pairing.weigh(is_flag=all(map(is_binary, values))).estimate
        found.append(TermDifference(term, *pairing.means, *estimate))
    return sorted(found, key=lambda term: -abs(term.difference or 0))


@np.errstate(over="ignore", invalid="ignore")
def unexplained(baseline: Side, candidate: Side) -> float | None:
    """The difference in the reward that no known term accounts for, beyond rounding."""
    sides = baseline.columns, candidate.columns
    rest = [side.reward - np.nansum(list(side.terms.values()), axis=0) for side in sides]
    before, after = line_up(baseline, candidate, *rest).means
    if before is None or after is None:
        return None
    rounding = sum(
        TERM_TOLERANCE * (mean(side.step_count) or 0) + ROUNDING * (mean(np.abs(side.reward)) or 0)
        for side in sides
    )
    return finite(after - before) if abs(after - before) > rounding else 0.0


def count_unknown(terms: list[TermDifference], *sides: Side) -> dict[str, int]:
    """For each term that has any: the episodes with a reward and no value for it."""
    counts = {
        term.term: sum(
            int(np.sum(np.isnan(side.columns.term(term.term)) & ~np.isnan(side.columns.reward)))
            for side in sides
        )
        for term in terms
    }
    return {term: count for term, count in counts.items() if count}


def task_differences(baseline: Side, candidate: Side, extremes: Extremes) -> list[TaskDifference]:
    """Every paired task, from the candidate's greatest gain to its greatest loss."""
    values = [extremes.values(side, extremes.shown) for side in (baseline, candidate)]
    pairing = line_up(baseline, candidate, *values)
    if not pairing.tasks:
        return []
    before, after = pairing.baseline.means, pairing.candidate.means
    gaps = differences(before, after)
    ours, theirs = _episodes(baseline, values[0]), _episodes(candidate, values[1])
    order = np.argsort(gaps if extremes.measure.lower_is_better else -gaps, kind="stable")
    tasks = pairing.baseline.names[order].tolist()
    numbers = [_finite_list(values[order]) for values in (before, after, gaps)]
    return [
        TaskDifference(task, old, new, gap, tuple(ours[task]), tuple(theirs[task]))
        for task, old, new, gap in zip(tasks, *numbers, strict=True)
    ]


def _finite_list(values: Floats) -> list[float | None]:
    return [value if math.isfinite(value) else None for value in values.tolist()]


def _explains_reward(side: Side) -> bool:
    known = side.columns.reward[~np.isnan(side.columns.reward)]
    return bool(known.size and (side.columns.terms or not known.any()))


def _term_values(side: Side, term: str) -> Floats:
    """For just the episodes with a reward, so that known terms add up to its difference."""
    return np.where(np.isnan(side.columns.reward), np.nan, side.columns.term(term))


def _episodes(side: Side, values: Floats) -> dict[str, list[int]]:
    known = ~np.isnan(values)
    ids = defaultdict(list)
    tasks, numbers = side.columns.tasks[known].tolist(), side.columns.ids[known].tolist()
    for task, episode_id in zip(tasks, numbers, strict=True):
        ids[task].append(episode_id)
    return ids
