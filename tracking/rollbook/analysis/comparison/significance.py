"""Two-sided tests of a difference, their 95% intervals, Holm's adjustment, and power.

Spreads are summed with `hypot`, because the square of a huge reward overflows.

A confidence sequence, unlike an ordinary interval, may be looked at after every task: the chance
that it ever misses the truth is at most 5%. Ours is Waudby-Smith and Ramdas's mixture of constant
bets, half on each side. It rejects a value once betting against that has multiplied wealth by 20.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import scipy

from rollbook.analysis.estimates import (
    ROUNDING,
    TAIL,
    Estimate,
    average,
    clopper_pearson,
    effective_size,
    t_quantile,
)
from rollbook.records.frame import Floats, Integers

ALPHA = 2 * TAIL
Method = Literal[
    "paired_t",
    "mcnemar",
    "sign",
    "within_tasks",
    "permutation",
    "welch",
    "across_runs",
    "betting",
    "post_stratified",
    "none",
]

_SHUFFLES, _FEWEST_SHUFFLES, _MOST_DRAWS = 9_999, 999, 5_000_000
_POWER = 0.8
_LARGEST_SIZE = 10**9
# The share of its wealth that a bettor stakes on each task. The best is about the difference over
# the share of tasks that differ, so these cover both a small gain and a clear one.
_STAKES = np.array([0.04, 0.08, 0.14, 0.22, 0.32, 0.44, 0.6, 0.85])
_HALVINGS = 40


class TestResult(NamedTuple):
    """Candidate minus baseline, with its uncertainty. None where the data give no value."""

    method: Method
    difference: float | None = None
    low: float | None = None
    high: float | None = None
    p_value: float | None = None
    effect: float | None = None
    """The standardised effect size: per task, or per sample of every task on a fixed set."""

    @property
    def interval(self) -> tuple[float, float] | None:
        return None if self.low is None or self.high is None else (self.low, self.high)

    @property
    def estimate(self) -> Estimate:
        return Estimate(self.difference, self.low, self.high)

    def tested_by(self, method: Method, p_value: float) -> "TestResult":
        """Substitute another test's p-value, and drop the interval if that contradicts it."""
        tested = self._replace(method=method, p_value=p_value)
        if self.interval and (self.interval[0] <= 0 <= self.interval[1]) == (p_value < ALPHA):
            return tested._replace(low=None, high=None)
        return tested


def paired_t(gaps: Floats) -> TestResult:
    """Student's paired t test, on two or more differences."""
    return student("paired_t", average(gaps), _standard_error(gaps), gaps.size - 1, gaps.size)


def sign_test(wins: float, losses: float) -> float:
    """The exact sign test's p-value. The beta function extends it to counts that are not whole."""
    more, fewer = max(wins, losses), min(wins, losses)
    return min(1.0, 2 * float(scipy.special.betainc(more, fewer + 1, 0.5))) if more else 1.0


def mcnemar(gaps: Floats, samples: float = 1) -> TestResult:
    """McNemar's exact test on differences of rates, with a square-and-add (MOVER) interval.

    The difference is how much the runs disagree, times how far that leans to the candidate. Each
    factor has a Clopper-Pearson interval, so the product's excludes 0 just when the test rejects.
    With several `samples` a task, tasks that differ are counted by Kish's effective number.
    """
    sizes, difference = np.abs(gaps), average(gaps)
    total, squares = float(sizes.sum()), float(sizes @ sizes)
    differing = total**2 / squares if total else 0.0
    disagreement = min(total / gaps.size, 1.0)
    lean = max(-1.0, min(difference / disagreement, 1.0)) if total else 0.0
    won = (1 + lean) / 2
    leans = [2 * share - 1 for share in clopper_pearson(won, differing)] if total else [-1, 1]
    least, most = clopper_pearson(disagreement, _effective_tasks(sizes, samples))

    def reach(lean_limit: float, towards_zero: bool) -> float:
        slip = disagreement - (least if towards_zero else most)
        return math.hypot(disagreement * (lean - lean_limit), lean_limit * slip)

    return TestResult(
        "mcnemar",
        difference,
        max(-1.0, difference - reach(leans[0], leans[0] > 0)),
        min(1.0, difference + reach(leans[1], leans[1] < 0)),
        sign_test(won * differing, (1 - won) * differing),
        abs(difference) / math.sqrt(squares / gaps.size) if total else None,
    )


def stratified_t(gaps: Floats, errors: Floats, counts: Integers) -> TestResult:
    """The t test on a fixed set of tasks, with Satterthwaite's degrees of freedom.

    `errors` and `counts` have an entry for each task's mean in each of the two runs.
    """
    error, freedom = _satterthwaite(errors / gaps.size, counts)
    return student("within_tasks", average(gaps), error, freedom, float(counts.mean()))


def permutation_test(gaps: Floats, baseline_counts: Integers, candidate_counts: Integers) -> float:
    """The p-value from shuffling the runs' samples within tasks, where a run's samples all agree.

    A shuffle then comes down to how many samples change sides, which is hypergeometric.
    """
    if not (differ := gaps != 0).any():
        return 1.0
    gaps = gaps[differ] / np.abs(gaps).max()
    ours, theirs = baseline_counts[differ], candidate_counts[differ]
    shuffles = max(_FEWEST_SHUFFLES, min(_SHUFFLES, _MOST_DRAWS // gaps.size))
    rng = np.random.default_rng(0)
    shuffled = np.zeros(shuffles)
    for gap, first, second in zip(gaps, ours, theirs, strict=True):
        swapped = rng.hypergeometric(first, second, second, shuffles)
        shuffled += gap * (1 - swapped / first - swapped / second)
    as_extreme = int(np.sum(np.abs(shuffled) >= abs(gaps.sum()) - 1e-9))
    return (as_extreme + 1) / (shuffles + 1)


def welch(baseline: Floats, candidate: Floats, difference: float, is_flag: bool) -> TestResult:
    """Welch's t test, on two or more task means a side.

    The error of a rate counts one more success and failure, as Agresti and Caffo's does.
    """
    sides = [np.append(side, [0, 1]) if is_flag else side for side in (baseline, candidate)]
    counts = np.array([baseline.size, candidate.size])
    error, freedom = _satterthwaite(np.array([_standard_error(side) for side in sides]), counts)
    return student("welch", difference, error, freedom, 2 / float(np.sum(1 / counts)))


def of_interval(method: Method, estimate: Estimate) -> TestResult:
    """A test result from an interval, with the normal p-value implied by its side towards 0."""
    centre, low, high = estimate
    if centre is None or low is None or high is None:
        return TestResult("none", centre)
    reach = max(centre - low if centre > 0 else high - centre, ROUNDING)
    p_value = 2 * float(scipy.special.ndtr(scipy.special.ndtri(TAIL) * abs(centre) / reach))
    return TestResult(method, centre, low, high, p_value)


def split_test(first: int, second: int) -> float:
    """Fisher's exact p-value for two groups of these sizes with no value in common."""
    return min(1.0, 2 / math.comb(first + second, first))


def holm(p_values: Sequence[float | None]) -> list[float | None]:
    """Holm's step-down adjustment. A test that could not be made is not counted."""
    ranked = sorted((p, index) for index, p in enumerate(p_values) if p is not None)
    adjusted: list[float | None] = [None] * len(p_values)
    highest = 0.0
    for rank, (p_value, index) in enumerate(ranked):
        adjusted[index] = highest = max(highest, min(1.0, p_value * (len(ranked) - rank)))
    return adjusted


def size_needed(effect: float, alpha: float = ALPHA) -> int | None:
    """The fewest observations at which a t test has 80% power, by the noncentral t distribution.

    An infinite `effect` has no spread, and is left to the sign test. None if a billion are too few.
    """
    if math.isinf(effect):
        return math.floor(1 - math.log2(alpha)) + 1

    def is_enough(size: int) -> bool:
        critical = scipy.special.stdtrit(size - 1, 1 - alpha / 2)
        # Far out in the tail SciPy gives NaN, where the chance of a miss is zero.
        return not scipy.special.nctdtr(size - 1, effect * math.sqrt(size), critical) > 1 - _POWER

    # The normal approximation falls a little short, and so bounds the search.
    root = float(scipy.special.ndtri(1 - alpha / 2) + scipy.special.ndtri(_POWER))
    if effect * math.sqrt(_LARGEST_SIZE) < root:
        return None
    start = max(2, math.floor((root / effect) ** 2))
    return start + bisect_left(range(start, start + 64), True, key=is_enough)


def student(method: Method, centre: float, error: float, freedom: float, size: float) -> TestResult:
    """A t test and its interval. A zero-width interval is left out, as it would claim certainty."""
    if error == 0:
        return TestResult(method, centre, effect=math.inf if centre else None)
    reach, statistic = t_quantile(freedom) * error, abs(centre) / error
    p_value = 2 * float(scipy.special.stdtr(freedom, -statistic))
    effect = statistic / math.sqrt(size)
    low, high = centre - reach, centre + reach
    if low == high:
        return TestResult(method, centre, p_value=p_value, effect=effect)
    return TestResult(method, centre, low, high, p_value, effect)


def _standard_error(values: Floats) -> float:
    offsets = values - values[0]
    scatter = np.hypot.reduce(offsets - offsets.sum() / values.size)
    return float(scatter) / math.sqrt(values.size * (values.size - 1))


def _satterthwaite(errors: Floats, counts: Integers) -> tuple[float, float]:
    """The standard error of a sum of means, and its degrees of freedom."""
    error = float(np.hypot.reduce(errors))
    return error, float(1 / np.sum((errors / error) ** 4 / (counts - 1))) if error else math.inf


def _effective_tasks(rates: Floats, samples: float) -> float:
    if samples == 1 or not (error := _standard_error(rates)):
        return rates.size
    return effective_size(float(rates.mean()), error, rates.size, rates.size * samples)


@np.errstate(over="ignore", invalid="ignore")
def run_by_task(values: Floats, runs: Integers, tasks: Integers, shape: tuple[int, int]) -> Floats:
    """Each run's mean on each task, in a row for each run. NaN where it has no value."""
    known = ~np.isnan(values)
    cells, size = (runs * shape[1] + tasks)[known], shape[0] * shape[1]
    means = np.bincount(cells, values[known], size) / np.bincount(cells, minlength=size)
    return np.asarray(means, dtype=np.float64).reshape(shape)


@np.errstate(over="ignore", invalid="ignore")
def across_runs(
    candidate: Floats, baseline: Floats | None = None, *, is_flag: bool = False
) -> TestResult:
    """A recipe's mean, less the baseline's if there is one. Each has a row for each run.

    Runs and tasks are crossed random effects. The variance is that between the runs' means, as in
    Welch's test, plus what the tasks add beyond the noise which those means already show. The
    degrees of freedom are Satterthwaite's.
    """
    sides = [candidate] if baseline is None else [candidate, baseline]
    gaps = candidate.mean(axis=0) - (0 if baseline is None else baseline.mean(axis=0))
    centre, tasks = float(gaps.mean()), gaps.size
    if tasks < 2 or min(map(len, sides)) < 2:
        return TestResult("none", centre)
    parts = [(float(side.mean(axis=1).var(ddof=1)) / len(side), len(side) - 1) for side in sides]
    between_tasks = float(gaps.var(ddof=1)) - sum(_residual(side) / len(side) for side in sides)
    parts.append((max(between_tasks, 0.0) / tasks, tasks - 1))
    # Without the noise, a few runs that agree by chance would give a very narrow interval.
    noise = sum(_residual(side) / side.size for side in sides)
    variance = sum(part for part, _ in parts)
    size = max(float(np.abs(side).max()) for side in sides)
    if not math.isfinite(variance + noise) or math.sqrt(variance + noise) <= ROUNDING * size:
        return TestResult("none", 0.0 if abs(centre) <= ROUNDING * size else centre)
    freedom = _freedom(parts, variance) if variance else tasks - 1
    found = student("across_runs", centre, math.sqrt(max(variance, noise)), freedom, 1)
    if is_flag and found.low is not None and found.high is not None:
        least = 0.0 if baseline is None else -1.0
        found = found._replace(low=max(found.low, least), high=min(found.high, 1.0))
    return found._replace(effect=None)


def luck_of_best(side: Floats, chosen_from: Sequence[int]) -> float:
    """A bound on what a recipe's mean gains by chance when each run is the best of several.

    It is each run's standard error, times the expected maximum of that many standard normal
    draws (Blom's formula). `side` has a row for each run.
    """
    counts = np.array(chosen_from)
    errors = np.array([_standard_error(row) for row in side])
    return float(np.mean(errors * scipy.special.ndtri((counts - 0.375) / (counts + 0.25))))


def _freedom(parts: Sequence[tuple[float, int]], variance: float) -> float:
    return 1 / math.fsum((part / variance) ** 2 / freedom for part, freedom in parts)


def _residual(side: Floats) -> float:
    """The mean square that is left once each run's and each task's mean is taken out."""
    rest = side - side.mean(axis=0) - side.mean(axis=1, keepdims=True) + side.mean()
    return float((rest**2).sum() / ((side.shape[0] - 1) * (side.shape[1] - 1)))


class ConfidenceSequence:
    """A sequential test of the tasks' differences against 0 and against the margin."""

    def __init__(self, width: float = 1.0, margin: float | None = None) -> None:
        """`width` bounds the absolute value of every difference."""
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
        """The sign of the difference, or 0 while the interval includes zero."""
        return int(np.sign(self._total)) if _rejects(self._log_wealth[0.0]) else 0

    @property
    def is_within_margin(self) -> bool:
        if not self._margin or abs(self._total) >= self._margin * self._count:
            return False
        return all(_rejects(wealth) for truth, wealth in self._log_wealth.items() if truth)


def sequence_test(gaps: Floats, width: float) -> TestResult:
    """The confidence sequence's interval after these differences. The p-value is 1 / wealth."""
    values, counts = np.unique(gaps / width, return_counts=True)
    mean = average(gaps)

    def bound(outside: float) -> float:
        """Find one end of the interval by bisection, which works since the wealth is convex."""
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
