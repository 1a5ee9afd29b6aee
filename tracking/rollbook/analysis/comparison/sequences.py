"""Anytime-valid 95% confidence sequences for a paired difference.

Unlike an ordinary interval, one of these may be looked at after every task: the chance that it
ever misses the truth is at most 5%. Both kinds need only sums, so a look costs the same each time.
"""

import math
from collections.abc import Iterable

import numpy as np

from rollbook.analysis.comparison.formulas import ALPHA, Evidence

MIN_REWARD_TASKS = 30
# The share of its wealth that a bettor stakes on each task. The best is about the difference over
# the share of tasks that differ, so these cover both a small gain and a clear one.
_STAKES = np.array([0.04, 0.08, 0.14, 0.22, 0.32, 0.44, 0.6, 0.85])
_TIGHTEST_AT = 200
_MIXING = (-2 * math.log(ALPHA) + math.log(1 - 2 * math.log(ALPHA))) / _TIGHTEST_AT
_HALVINGS = 40


class ConfidenceSequence:
    """Takes each task's difference, candidate minus baseline."""

    def __init__(self, baseline_range: float, gaps: Iterable[float] = ()) -> None:
        """`baseline_range` is how far the baseline's best task is above its worst."""
        self.count = 0
        self._mean = self._squares = 0.0
        self._largest = baseline_range
        self._seen: dict[float, int] = {}
        for gap in gaps:
            self.add(gap)

    def add(self, gap: float) -> None:
        self.count += 1
        step = gap - self._mean
        self._mean += step / self.count
        self._squares += step * (gap - self._mean)
        self._largest = max(self._largest, abs(gap))
        self._seen[gap] = self._seen.get(gap, 0) + 1

    def is_decided(self, is_flag: bool, margin: float | None = None) -> bool:
        """Whether the interval excludes zero, or lies within the margin."""
        if not is_flag and self.count < MIN_REWARD_TASKS:
            return False
        excludes = self._excludes_by_betting if is_flag else self._excludes_asymptotically
        is_within = margin and abs(self._mean) < margin and excludes(margin) and excludes(-margin)
        return excludes(0.0) or bool(is_within)

    def evidence(self, is_flag: bool) -> Evidence:
        """The p-value is one over the e-value, which holds at any stopping time."""
        mean = self._mean
        if is_flag:
            low, high = (self._bisect(limit) for limit in (-1.0, 1.0))
            return Evidence("betting", mean, low, high, math.exp(-max(self._log_wealth(0.0), 0)))
        if self.count < MIN_REWARD_TASKS:
            return Evidence("none", mean)
        if not (variance := self._variance):
            return Evidence("asymptotic", mean, p_value=1.0)
        time = self.count * _MIXING + 1
        gained = (self.count * mean) * (self.count * mean) * _MIXING / (2 * time * variance)
        p_value = math.exp(-max(gained - math.log(time) / 2, 0))
        return Evidence("asymptotic", mean, mean - self._radius, mean + self._radius, p_value)

    def _log_wealth(self, truth: float) -> float:
        """Of a mixture of constant bets against `truth`, half on each side (Waudby-Smith and
        Ramdas). It is convex in `truth`, so the values that it does not reject are an interval."""
        gaps, counts = np.array(list(self._seen.items())).T
        bets = np.concatenate([_STAKES / (1 + truth), -_STAKES / (1 - truth)])
        wealth = np.log1p(np.outer(bets, gaps - truth)) @ counts
        return float(np.logaddexp.reduce(wealth)) - math.log(len(bets))

    def _excludes_by_betting(self, truth: float) -> bool:
        return abs(truth) >= 1 or self._log_wealth(truth) > -math.log(ALPHA)

    def _bisect(self, outside: float) -> float:
        inside = self._mean
        for _ in range(_HALVINGS):
            middle = (inside + outside) / 2
            is_out = self._excludes_by_betting(middle)
            inside, outside = (inside, middle) if is_out else (middle, outside)
        return outside

    @property
    def _variance(self) -> float:
        """With one more difference each way, as large as any could be. Without them, frequent small
        gains would be called a gain before the first of the rare, large losses had been seen."""
        return (self._squares + 2 * self._largest * self._largest) / self.count

    @property
    def _radius(self) -> float:
        """Of the Gaussian-mixture sequence of Waudby-Smith, Arbour, Sinha, Kennedy and Ramdas."""
        time = self.count * _MIXING + 1
        spread = 2 * time / _MIXING * math.log(math.sqrt(time) / ALPHA)
        return math.sqrt(self._variance * spread) / self.count

    def _excludes_asymptotically(self, truth: float) -> bool:
        return abs(self._mean - truth) > self._radius
