"""Whether a share of episodes changed at some step, for many traits at once.

The unit of evidence is the *cluster*: a group, or without groups one task at one step.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse, special

from rollbook.records.frame import Flags, Floats, Integers

LEAST_SHIFT = 0.1
_LEAST_CLUSTERS = 4
"""On each side of a cut."""
_CUTS = np.array([1 / 64, 1 / 32, *np.arange(1, 16) / 16, 31 / 32, 63 / 64])
_COLUMNS_AT_ONCE = 20_000

Matrix = Any
"""A sparse array with a row for each episode and a column for each trait."""


class Change(NamedTuple):
    column: int
    cut: int
    """A position in `Timeline.cuts`."""
    before: float
    shift: float
    """The share after the cut less the share before it."""
    strength: float
    """The binomial deviance that the cut explains."""


class Timeline:
    """Episodes by step, cluster and task, and the cuts at which to compare before with after."""

    def __init__(self, steps: Integers, clusters: Integers, tasks: Integers) -> None:
        self.steps = steps
        _, first, self._clusters, self._sizes = np.unique(clusters, True, True, True)
        self._cluster_steps, self.cluster_count = steps[first], len(first)
        self._average = summing(self._clusters, 1 / self._sizes[self._clusters])
        self._by_task = summing(np.unique(tasks[first], return_inverse=True)[1])

        candidates, counts = np.unique(self._cluster_steps, return_counts=True)
        before = np.cumsum(counts) - counts
        allowed = np.minimum(before, len(first) - before) >= _LEAST_CLUSTERS
        self._onsets = candidates[allowed]
        distances = np.abs(before[allowed] - _CUTS[:, None] * len(first))
        nearest = distances.argmin(axis=1) if allowed.any() else []
        self.cuts: Integers = np.unique(self._onsets[nearest])
        """The first step after each."""
        self._by_period = summing(np.searchsorted(self.cuts, self._cluster_steps, side="right"))

        is_after = self._cluster_steps[:, None] >= self.cuts
        self._after = is_after.sum(axis=0)[:, None]
        self._before = len(first) - self._after
        centred = is_after - self._after.T / len(first)
        self._imbalance = (np.sum((self._by_task @ centred) ** 2, 0) / np.sum(centred**2, 0))[
            :, None
        ]
        """0 with the same tasks on both sides, 1 with new ones, more if those come in runs."""

    def changes(self, holders: Matrix, level: float) -> list[Change]:
        """The columns of flags that change with a p-value below `level`, strongest first.

        Each has its best cut. The test is a quasi-binomial likelihood ratio on the clusters' means.
        """
        found, holders = [], sparse.csc_array(holders)
        for first in range(0, holders.shape[1], _COLUMNS_AT_ONCE):
            means = self._average @ holders[:, first : first + _COLUMNS_AT_ONCE]
            before, after = self._sides(means)
            shift, deviance = after - before, _deviance(before, after, self._before, self._after)
            dispersion, degrees = self._dispersion(means, before, after)
            passes = _is_large(shift) & (deviance > dispersion * special.chdtri(1, level))
            ratio = deviance[passes] / dispersion[passes]
            passes[passes] = special.fdtrc(1, degrees[passes], ratio) < level
            best = np.where(passes, deviance, 0).argmax(axis=0)
            for column in np.flatnonzero(passes.any(axis=0)).tolist():
                at = int(best[column]), column
                found.append(Change(first + column, at[0], before[at], shift[at], deviance[at]))
        return sorted(found, key=lambda change: -change.strength)

    def change(self, holders: Flags, level: float) -> Change | None:
        return next(iter(self.changes(holders[:, None], level)), None)

    def shifts(self, values: Matrix) -> tuple[Floats, Floats]:
        """For each cut and column of numbers: how far the mean moves, and its standard error."""
        means = self._average @ sparse.csc_array(values)
        before, after = self._sides(means)
        count = self.cluster_count
        variance = np.maximum(means.power(2).sum(0) / count - (means.sum(0) / count) ** 2, 0)
        return after - before, np.sqrt(variance * (1 / self._before + 1 / self._after))

    def contrast(self, cut: int) -> Floats:
        """A weight for each episode, such that those of a trait's holders sum to its shift."""
        is_after = self.steps >= self.cuts[cut]
        sides = np.where(is_after, 1 / self._after[cut], -1 / self._before[cut])
        return np.asarray(sides / self._sizes[self._clusters])

    def onset(self, holders: Flags, change: Change) -> int:
        """The most likely first step of the change, among all steps and not only the cuts."""
        order = np.argsort(self._cluster_steps)
        sums = np.cumsum((self._average @ holders)[order])
        early = np.searchsorted(self._cluster_steps[order], self._onsets)
        late = self.cluster_count - early
        before, after = sums[early - 1] / early, (sums[-1] - sums[early - 1]) / late
        is_alike = _is_large(after - before) & ((after - before) * change.shift > 0)
        deviance = np.where(is_alike, _deviance(before, after, early, late), 0)
        return int(self._onsets[deviance.argmax()])

    def _sides(self, means: Matrix) -> tuple[Floats, Floats]:
        sums = np.cumsum((self._by_period @ means).toarray(), axis=0)
        return sums[:-1] / self._before, (sums[-1] - sums[:-1]) / self._after

    def _dispersion(self, means: Matrix, before: Floats, after: Floats) -> tuple[Floats, Floats]:
        """The clusters' variance over a coin's, and its degrees of freedom.

        Tasks are a random effect: their differences count as far as the two sides' tasks differ.
        """
        early, late, count = self._before, self._after, self.cluster_count
        share, squares = (early * before + late * after) / count, means.power(2)
        early_squares, late_squares = self._sides(squares)
        # Welch's weights too, or a few odd tasks on a short side would pass for a change.
        welch = late * _over_coin(early_squares - before**2, before)
        welch += early * _over_coin(late_squares - after**2, after)
        total = np.maximum(_over_coin(squares.sum(0) / count - share**2, share), welch / count)

        paired, degrees = np.maximum(1 - self._imbalance, 0), count - self._by_task.shape[0] - 1
        between = (1 / self._by_task.sum(1)) @ (self._by_task @ means).power(2)
        explained = paired * early * late / count * (after - before) ** 2
        residual = np.maximum(squares.sum(0) - between - explained, 0) / max(degrees, 1)
        least = np.mean(1 / self._sizes)  # what independent rollouts would have
        within = paired * np.maximum(_over_coin(residual, share), least)
        dispersion = np.maximum(self._imbalance * total + within, least)
        return dispersion, max(degrees, 1) / np.maximum(within / dispersion, 1e-3) ** 2


def summing(codes: Integers, weights: Floats | None = None) -> Matrix:
    """The matrix that sums the rows with each code."""
    values = np.ones(len(codes)) if weights is None else weights
    shape = codes.max(initial=0) + 1, len(codes)
    return sparse.csr_array((values, (codes, np.arange(len(codes)))), shape)


def _is_large(shift: Floats) -> Flags:
    return np.abs(shift) > LEAST_SHIFT - 1e-9


def _over_coin(variance: Floats, share: Floats) -> Floats:
    return variance / np.maximum(share * (1 - share), 1e-9)


def _deviance(before: Floats, after: Floats, early: Integers, late: Integers) -> Floats:
    def entropy(share: Floats) -> Any:
        return special.entr(np.clip(share, 0, 1)) + special.entr(np.clip(1 - share, 0, 1))

    pooled = (early + late) * entropy((early * before + late * after) / (early + late))
    return np.asarray(2 * (pooled - early * entropy(before) - late * entropy(after)))
