"""A run's values, averaged within each task and paired with another run's."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollbook.store.columns import Floats, Integers

ROUNDING = 1e-12
"""The share of a value that may be no more than the rounding of a sum."""


class TaskMeans(NamedTuple):
    """One entry for each task that has a value, in the order of their names."""

    names: NDArray[Any]
    means: Floats
    errors: Floats
    """The standard error of each mean: 0 where the samples agree, or there is only one."""
    counts: Integers

    def take(self, positions: NDArray[Any]) -> "TaskMeans":
        return TaskMeans(*(column[positions] for column in self))


@np.errstate(over="ignore", invalid="ignore")
def task_means(values: Floats, tasks: NDArray[Any]) -> TaskMeans:
    """Average the values that are known within each task."""
    known = ~np.isnan(values)
    names, codes, counts = np.unique(tasks[known], return_inverse=True, return_counts=True)
    values = values[known][np.argsort(codes, kind="stable")]
    starts = counts.cumsum() - counts
    # Measured from each task's first sample, so that equal samples give exactly their value.
    offsets = values - values[starts].repeat(counts)
    shifts = np.add.reduceat(offsets, starts) / counts
    means = values[starts] + shifts
    scatter = np.hypot.reduceat(np.abs(offsets - shifts.repeat(counts)), starts)
    errors = scatter / np.sqrt(counts * np.maximum(counts - 1, 1))
    return TaskMeans(names, means, np.where(errors <= _slack(means, means), 0.0, errors), counts)


def pair(baseline: TaskMeans, candidate: TaskMeans) -> tuple[TaskMeans, TaskMeans]:
    """Both runs on the tasks that both have."""
    _, ours, theirs = np.intersect1d(
        baseline.names, candidate.names, assume_unique=True, return_indices=True
    )
    return baseline.take(ours), candidate.take(theirs)


@np.errstate(over="ignore", invalid="ignore")
def differences(baseline: Floats, candidate: Floats) -> Floats:
    """Candidate minus baseline, without the rounding that would pass for a win or for variance."""
    gaps, slack = candidate - baseline, _slack(baseline, candidate)
    gaps[np.abs(gaps) < slack] = 0.0
    if gaps.size and gaps.all():
        surest = slack.argmin()
        if (np.abs(gaps - gaps[surest]) < slack).all():
            gaps[:] = gaps[surest]
    return gaps


@np.errstate(over="ignore", invalid="ignore")
def average(values: Floats) -> float:
    """The mean, exactly 0 where the values cancel but for rounding."""
    shares = values / values.size  # dividing first keeps the sum from overflowing
    total = float(shares.sum())
    return 0.0 if abs(total) < ROUNDING * np.abs(shares).sum() else total


def _slack(first: Floats, second: Floats) -> Floats:
    """How much of each pair may be rounding. A sum near 0 rounds as a typical value does."""
    sizes = np.maximum(np.abs(first), np.abs(second))
    typical = np.sort(sizes)[(sizes.size - 1) // 2] if sizes.size else 0.0
    slack: Floats = ROUNDING * np.maximum(sizes, typical)
    return slack
