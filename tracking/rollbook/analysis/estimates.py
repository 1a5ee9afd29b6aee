"""Means, rates, correlations, pass@k and pass^k as pure functions of arrays. NaN means missing.

The unit of evidence is the task: episodes of one task are not independent.
"""

import re
from itertools import count, takewhile
from typing import Any, NamedTuple, Self

import numpy as np
import scipy  # loads scipy.special on first use, in a third of the time of scipy.stats
from numpy.typing import NDArray

from rollbook.analysis import estimates
from rollbook.records.frame import Floats, Frame, Integers

TAIL = 0.025
"""What a 95% interval leaves out on each side."""
ROUNDING = 1e-12
"""The relative error below which a difference counts as floating-point rounding."""
_BINS = 16
_NAME = re.compile(r"pass(@|\^|_at_|_hat_)([1-9][0-9]{0,8})")
_EVERY_K_UP_TO = 8


class Estimate(NamedTuple):
    """A value and its 95% interval; None where the data cannot give one."""

    value: float | None
    low: float | None = None
    high: float | None = None


def finite(value: Any) -> float | None:
    return float(value) if np.isfinite(value) else None


def t_quantile(degrees_of_freedom: float) -> float:
    """How many standard errors a 95% Student's t interval reaches to each side."""
    return float(scipy.special.stdtrit(degrees_of_freedom, 1 - TAIL))


@np.errstate(over="ignore", invalid="ignore")
def mean(values: Floats) -> float | None:
    known = values[~np.isnan(values)]
    return finite(known.mean()) if known.size else None


@np.errstate(over="ignore", invalid="ignore")
def average(values: Floats) -> float:
    """The mean of values without NaN, snapped to 0 if they cancel up to rounding."""
    shares = values / values.size  # dividing first keeps the sum from overflowing
    total = float(shares.sum())
    return 0.0 if abs(total) < ROUNDING * np.abs(shares).sum() else total


@np.errstate(over="ignore", invalid="ignore")
def median(values: Floats) -> float | None:
    known = values[~np.isnan(values)]
    return finite(np.median(known)) if known.size else None


@np.errstate(over="ignore", invalid="ignore")
def clustered_error(
    values: Floats, tasks: NDArray[Any], weights: Floats | None = None
) -> tuple[float | None, int]:
    """The cluster-robust (CR1) standard error of the mean, and the number of tasks."""
    values, tasks, weights = _known(values, tasks, weights)
    names, codes = np.unique(tasks, return_inverse=True)
    count = len(names)
    if count < 2:
        return None, count
    residuals = np.bincount(codes, weights * (values - np.average(values, weights=weights)))
    return finite(np.sqrt(count / (count - 1) * np.sum(residuals**2)) / weights.sum()), count


def _known(
    values: Floats, tasks: NDArray[Any], weights: Floats | None
) -> tuple[Floats, NDArray[Any], Floats]:
    known = ~np.isnan(values)
    return values[known], tasks[known], np.ones(known.sum()) if weights is None else weights[known]


def mean_estimate(values: Floats, tasks: NDArray[Any], *, is_paired: bool = False) -> Estimate:
    """The mean, with the union of Student's t interval and Hall's skew-corrected one, both on the
    clustered standard error. Student's alone is too short on the side of a long tail, which
    paired differences do not have.

    Tasks whose means all agree give no interval: one of zero width would claim certainty.
    """
    centre = mean(values)
    error, task_count = clustered_error(values, tasks)
    if centre is None or error is None or error <= ROUNDING * np.nanmax(np.abs(values)):
        return Estimate(centre)
    reach = t_quantile(task_count - 1)
    skewness = 0.0 if is_paired else _skewness_of_mean(values - centre, tasks)
    below = max(reach, _hall_quantile(reach, skewness))
    above = max(reach, -_hall_quantile(-reach, skewness))
    return Estimate(centre, centre - below * error, centre + above * error)


def _skewness_of_mean(deviations: Floats, tasks: NDArray[Any]) -> float:
    """The skewness of the tasks' residuals, over the square root of their number."""
    known = ~np.isnan(deviations)
    residuals = np.bincount(np.unique(tasks[known], return_inverse=True)[1], deviations[known])
    return float(np.sum((residuals / np.hypot.reduce(residuals)) ** 3))


def _hall_quantile(quantile: float, skewness: float) -> float:
    """The inverse of Hall's (1992) cubic transformation of the t statistic."""
    shifted = quantile - skewness / 6
    root = float(np.cbrt(1 + skewness * shifted))
    return 3 * shifted / (root * root + root + 1)  # 3 (root - 1) / skewness, also where that is 0


def rate_estimate(flags: Floats, tasks: NDArray[Any], trials: Floats | None = None) -> Estimate:
    """The rate, with the Clopper-Pearson interval at Korn and Graubard's effective sample size.

    With `trials`, each value is the share of that many flags.
    """
    flags, tasks, trials = _known(flags, tasks, trials)
    if not flags.size:
        return Estimate(None)
    rate = float(np.average(flags, weights=trials))
    size = effective_size(rate, *clustered_error(flags, tasks, trials), float(trials.sum()))
    return Estimate(rate, *clopper_pearson(rate, size))


def is_binary(values: Floats) -> bool:
    """Whether every known value is 0 or 1."""
    return bool(np.all((values == 0) | (values == 1) | np.isnan(values)))


def estimate(values: Floats, tasks: NDArray[Any], is_flag: bool = False) -> Estimate:
    """Estimate a rate if the values are flags, or all 0 or 1 on several tasks, and else a mean."""
    known = tasks[~np.isnan(values)]
    is_rate = is_flag or (is_binary(values) and bool(np.any(known != known[:1])))
    return (rate_estimate if is_rate else mean_estimate)(values, tasks)


def estimate_with_unanswered(
    values: Floats, tasks: NDArray[Any], is_flag: bool, unanswered: NDArray[np.bool_]
) -> Estimate:
    """A rate whose interval allows for either answer where a judge gave none (Manski's bounds).

    The episodes that a judge cannot answer are seldom like the rest. The ends of a scale are not
    known here, so a scale's mean then has no interval.
    """
    found = estimate(values, tasks, is_flag)
    if not unanswered.any() or found.low is None or found.high is None:
        return found
    if not is_flag:
        return Estimate(found.value)
    low = rate_estimate(np.where(unanswered, 0, values), tasks).low
    high = rate_estimate(np.where(unanswered, 1, values), tasks).high
    return Estimate(found.value, min(found.low, low or 0), max(found.high, high or 1))


def clopper_pearson(rate: float, size: float) -> tuple[float, float]:
    """The Clopper-Pearson interval of a rate among `size` flags, which need not be whole."""
    hits, misses = rate * size, (1 - rate) * size
    low = scipy.special.betaincinv(hits, misses + 1, TAIL) if rate > 0 else 0.0
    high = scipy.special.betaincinv(hits + 1, misses, 1 - TAIL) if rate < 1 else 1.0
    return float(low), float(high)


def effective_size(rate: float, error: float | None, task_count: int, trials: float) -> float:
    """How many independent flags would give a rate this standard error (Korn and Graubard).

    It lies between the number of tasks and the number of trials.
    """
    if error is None or not 0 < rate < 1 or trials <= task_count:
        return task_count
    few_tasks = (t_quantile(trials - 1) / t_quantile(task_count - 1)) ** 2
    spread = rate * (1 - rate) * few_tasks
    return trials if spread >= trials * error**2 else max(spread / error**2, task_count)


@np.errstate(over="ignore", invalid="ignore", divide="ignore")
def correlation(first: Floats, second: Floats) -> float | None:
    """Pearson's r over the pairs that are known; None with fewer than two, or no variance."""
    known = ~(np.isnan(first) | np.isnan(second))
    first, second = first[known], second[known]
    if not (varies(first) and varies(second)):
        return None
    return finite(np.corrcoef(first, second)[0, 1])


def varies(values: Floats) -> bool:
    """Whether the values differ by more than the rounding of a sum."""
    return values.size > 1 and bool(np.ptp(values) > ROUNDING * np.abs(values).max())


@np.errstate(all="ignore")
def bin_edges(values: Floats) -> Floats:
    """A histogram's bin edges, at round numbers. Empty if the values are too extreme."""
    if not (known := values[~np.isnan(values)]).size:
        return np.zeros(0)
    rough = (np.ptp(known) if varies(known) else max(abs(known[0]), 1)) / _BINS
    power = 10 ** np.floor(np.log10(rough))
    width = next((step * power for step in (1, 2, 5) if step * power >= rough), 10 * power)
    if not 1e-300 < width < 1e300:
        return np.zeros(0)
    first, last = np.floor(np.array([known.min(), known.max()]) / width)
    edges = np.array([float(f"{step * width:.15g}") for step in np.arange(first - 1, last + 3)])
    low, high = np.searchsorted(edges, [known.min(), known.max()], side="right")
    return edges[low - 1 : high + 1]


class PassRate(NamedTuple):
    k: int
    needs_all: bool
    """True for pass^k."""

    @classmethod
    def parse(cls, name: str) -> Self | None:
        match = _NAME.fullmatch(name)
        return cls(int(match[2]), match[1] in ("^", "_hat_")) if match else None

    @property
    def name(self) -> str:
        return f"pass{'^' if self.needs_all else '@'}{self.k}"

    @property
    def metric(self) -> str:
        """Its name in SQL and in MLflow, which allows neither `@` nor `^`."""
        return f"pass_{'hat' if self.needs_all else 'at'}_{self.k}"


class Samples:
    """Each task's samples and successes.

    In a training, a task counts anew at each step: samples of different policies do not mix.
    """

    def __init__(self, frame: Frame, tasks: Integers, success: Floats) -> None:
        steps = np.unique(frame.train_step, return_inverse=True)[1]
        keys = steps * len(tasks) + tasks
        _, first, self._of_episode = np.unique(keys, return_index=True, return_inverse=True)
        self._tasks, self._is_known = tasks[first], ~np.isnan(success)
        self._planned = np.bincount(self._of_episode)
        self._known, self._successes = (
            np.bincount(self._of_episode[chosen], minlength=len(first))
            for chosen in (self._is_known, success == 1)
        )

    @property
    def largest_k(self) -> int:
        """The median number of samples per task, including errors.

        So a few repeated tasks cannot stand for the whole run.
        """
        return int(np.sort(self._planned)[len(self._planned) // 2]) if self._planned.size else 0

    @property
    def usual_ks(self) -> list[int]:
        """The k to report: 1 to 8, then powers of two. Empty with one sample a task or no
        success."""
        largest = self.largest_k
        if largest < 2 or not self._is_known.any():
            return []
        powers = takewhile(lambda k: k <= largest, (_EVERY_K_UP_TO << n for n in count(1)))
        return [*range(1, min(largest, _EVERY_K_UP_TO) + 1), *powers]

    def count_short(self, k: int) -> int:
        """How many tasks have fewer than k samples."""
        return np.unique(self._tasks[self._known < k]).size

    def estimate(self, rate: PassRate) -> Estimate:
        """Estimate pass@k or pass^k, counting a task's n samples as at most n / k trials."""
        values = self._values(rate)
        if not (is_known := ~np.isnan(values)).any():
            return Estimate(None)
        trials = np.full(len(values), self._known[is_known].mean() / rate.k)
        return estimates.rate_estimate(values, self._tasks, trials)

    def by_episode(self, rate: PassRate) -> Floats:
        """Each task's value, for each of the episodes that it comes from."""
        return np.where(self._is_known, self._values(rate)[self._of_episode], np.nan)

    def _values(self, rate: PassRate) -> Floats:
        if rate.needs_all:
            return _chance_of_all(self._successes, self._known, rate.k)
        return 1 - _chance_of_all(self._known - self._successes, self._known, rate.k)


def _chance_of_all(marked: Integers, sizes: Integers, k: int) -> Floats:
    """C(marked, k) / C(size, k), as a product that cannot overflow. NaN where size < k."""
    base = int(sizes.max(initial=0)) + 1
    cases, places = np.unique(marked * base + sizes, return_inverse=True)
    drawn = np.arange(min(k, base))
    chances = [
        np.prod(np.maximum(some - drawn, 0) / (size - drawn)) if size >= k else np.nan
        for some, size in zip(*np.divmod(cases, base), strict=True)
    ]
    return np.array(chances, dtype=np.float64)[places]
