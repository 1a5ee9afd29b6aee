"""An anytime-valid 95% confidence sequence for a bounded paired difference.

Unlike an ordinary interval, it may be looked at after every task: the chance that it ever misses
the truth is at most 5%. It is the mixture of constant bets of Waudby-Smith and Ramdas, half of them
on each side. A value is rejected once betting against it has multiplied the wealth by 20.
"""

import math

import numpy as np

from rollbook.analysis.comparison.significance import ALPHA, TestResult
from rollbook.analysis.estimates import average
from rollbook.records.frame import Floats

# The share of its wealth that a bettor stakes on each task. The best is about the difference over
# the share of tasks that differ, so these cover both a small gain and a clear one.
_STAKES = np.array([0.04, 0.08, 0.14, 0.22, 0.32, 0.44, 0.6, 0.85])
_HALVINGS = 40


class ConfidenceSequence:
    """Takes each task's difference, and follows only the values that can decide a run."""

    def __init__(self, width: float = 1.0, margin: float | None = None) -> None:
        """No difference is larger than `width`, either way."""
        self._width, self._margin = width, margin
        self._total, self._count = 0.0, 0
        followed = [0.0, margin, -margin] if margin and margin < width else [0.0]
        self._log_wealth = {truth: np.zeros(2 * len(_STAKES)) for truth in followed}

    def add(self, gap: float) -> None:
        self._total, self._count = self._total + gap, self._count + 1
        for truth, wealth in self._log_wealth.items():
            wealth += _log_gains(np.array([gap / self._width]), truth / self._width)[:, 0]

    @property
    def sign(self) -> int:
        """Of the difference, or 0 while the interval includes zero."""
        return int(np.sign(self._total)) if _rejects(self._log_wealth[0.0]) else 0

    @property
    def is_within_margin(self) -> bool:
        if not self._margin or abs(self._total) >= self._margin * self._count:
            return False
        return all(_rejects(wealth) for truth, wealth in self._log_wealth.items() if truth)


def sequence_test(gaps: Floats, width: float) -> TestResult:
    """The sequence after these differences. Its p-value is one over the wealth."""
    values, counts = np.unique(gaps / width, return_counts=True)
    mean = average(gaps)

    def bound(outside: float) -> float:
        """The wealth is convex in the value, so the values that it accepts are an interval."""
        inside = mean / width
        for _ in range(_HALVINGS):
            middle = (inside + outside) / 2
            is_out = abs(middle) >= 1 or _rejects(_log_gains(values, middle) @ counts)
            inside, outside = (inside, middle) if is_out else (middle, outside)
        return outside * width

    p_value = math.exp(-max(_mixture(_log_gains(values, 0.0) @ counts), 0))
    return TestResult("betting", mean, bound(-1.0), bound(1.0), p_value)


def _log_gains(gaps: Floats, truth: float) -> Floats:
    """A row for each bet against `truth`, and a column for each difference from -1 to 1."""
    bets = np.concatenate([_STAKES / (1 + truth), -_STAKES / (1 - truth)])
    return np.asarray(np.log1p(np.outer(bets, gaps - truth)))


def _mixture(log_wealth: Floats) -> float:
    return float(np.logaddexp.reduce(log_wealth)) - math.log(len(log_wealth))


def _rejects(log_wealth: Floats) -> bool:
    return _mixture(log_wealth) > -math.log(ALPHA)
