"""Two runs' values, averaged within each task and paired, and the choice of a test for them."""

import math
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollbook.analysis.comparison import significance
from rollbook.analysis.comparison.arms import Arm, Extremes, corrected_on_tasks
from rollbook.analysis.comparison.significance import TestResult, sequence_test
from rollbook.analysis.estimates import ROUNDING, Estimate, average, finite
from rollbook.records.frame import Floats, Integers

Scope = Literal["across_tasks", "these_tasks", "unpaired", "across_runs", "sequential"]


class TaskMeans(NamedTuple):
    """One entry for each task that has a value, in the order of their names."""

    names: NDArray[Any]
    means: Floats
    errors: Floats
    """The standard error of each mean: 0 where the samples agree, or there is only one."""
    counts: Integers

    def take(self, positions: NDArray[Any]) -> "TaskMeans":
        return TaskMeans(*(column[positions] for column in self))


class Pairing(NamedTuple):
    baseline: TaskMeans
    """The baseline's means on the shared tasks, or on all its tasks if none is shared."""
    candidate: TaskMeans
    scope: Scope
    """Which test decides: `these_tasks` on a closed set with two or more samples of each."""
    is_closed: bool
    """Whether the tasks in common are all that the environment has."""
    by_run: tuple[Floats, Floats] | None = None
    """Across runs: each recipe's means, with a row for each run and a column for each task."""
    stated_width: float | None = None
    """For a confidence sequence: how far apart the ends of the metric's stated range are."""
    corrected: tuple[Estimate, Estimate, Estimate] | None = None
    """If labels correct a judge's rate: the baseline's, the candidate's and their difference."""

    @property
    def arms(self) -> tuple[TaskMeans, TaskMeans]:
        return self.baseline, self.candidate

    @property
    def tasks(self) -> int:
        return 0 if self.scope == "unpaired" else len(self.baseline.names)

    @property
    def means(self) -> tuple[float | None, float | None]:
        """Each run's mean of its task means."""
        if self.corrected:
            return self.corrected[0].value, self.corrected[1].value
        first, second = (
            finite(average(arm.means)) if arm.means.size else None for arm in self.arms
        )
        return first, second

    def test(self, is_flag: bool) -> TestResult:
        arms = self.arms
        # the interval assumes a fixed sample size
        if self.corrected and self.scope == "sequential":
            return TestResult("none", self.corrected[2].value)
        if self.corrected:
            return significance.of_interval("post_stratified", self.corrected[2])
        if self.scope == "unpaired":
            return unpaired(*arms, is_flag)
        if self.by_run:
            return _if_finite(significance.across_runs(*reversed(self.by_run), is_flag=is_flag))
        if self.scope == "sequential":
            gaps = differences(self.baseline.means, self.candidate.means)
            width = self.stated_width or float(is_flag)
            if not width or np.abs(gaps).max() > width:  # no test holds without bounds
                return _if_finite(TestResult("none", average(gaps)))
            return sequence_test(gaps, width)
        closed = on_these_tasks(*arms, is_flag) if self.scope == "these_tasks" else None
        return closed or across_tasks(*arms, is_flag)


def pair_on(
    baseline: Arm, candidate: Arm, extremes: Extremes, fills: tuple[float, float]
) -> Pairing:
    """Pair two arms on a metric. `fills` are the values for each one's unscored episodes."""
    measure = extremes.measure
    pairing = align_by_task(
        baseline, candidate, *map(extremes.values, (baseline, candidate), fills)
    )
    if baseline.is_corrected(measure.name) or candidate.is_corrected(measure.name):
        return _with_correction(pairing, baseline, candidate, measure.name)
    stop = candidate.run.early_stop or baseline.run.early_stop
    if stop and stop.reward_range and stop.metric == measure.name:
        pairing = pairing._replace(stated_width=stop.reward_range[1] - stop.reward_range[0])
    if not (rate := measure.pass_rate) or pairing.scope in ("across_runs", "sequential"):
        return pairing
    # A task has one pass@k, and so no variance within it. Its n samples are n // k trials.
    first, second = (arm._replace(counts=arm.counts // rate.k) for arm in pairing.arms)
    return Pairing(
        first, second, "across_tasks" if pairing.tasks else "unpaired", pairing.is_closed
    )


def _with_correction(pairing: Pairing, baseline: Arm, candidate: Arm, metric: str) -> Pairing:
    """Add the label-corrected rates. Their difference has an interval only if both have labels."""
    tasks = np.union1d(pairing.baseline.names, pairing.candidate.names)
    old, new = (
        corrected_on_tasks(metric, tasks, arm) if arm.is_corrected(metric) else Estimate(mean)
        for arm, mean in zip((baseline, candidate), pairing.means, strict=True)
    )
    gap = Estimate(None if old.value is None or new.value is None else new.value - old.value)
    if old.low is not None and new.low is not None:
        gap = corrected_on_tasks(metric, tasks, candidate, baseline)
    scope = "across_tasks" if pairing.scope == "these_tasks" else pairing.scope
    return pairing._replace(scope=scope, is_closed=False, corrected=(old, new, gap))


def align_by_task(baseline: Arm, candidate: Arm, ours: Floats, theirs: Floats) -> Pairing:
    """Pair `ours`, one value for each of the baseline's episodes, with the candidate's `theirs`."""
    if baseline.members or candidate.members:
        return _align_runs(baseline, candidate, ours, theirs)
    everything = _by_task(baseline, ours), _by_task(candidate, theirs)
    _, *positions = np.intersect1d(
        everything[0].names, everything[1].names, assume_unique=True, return_indices=True
    )
    first, second = map(TaskMeans.take, everything, positions)
    if not first.names.size:
        return Pairing(*everything, "unpaired", is_closed=False)
    if baseline.run.early_stop or candidate.run.early_stop:
        return Pairing(first, second, "sequential", is_closed=False)
    # An imported run declares nothing, so one run's declaration is enough.
    declared = [t for arm in (baseline, candidate) if (t := arm.run.env_traits.closed_tasks)]
    is_closed = bool(declared) and all(set(tasks) == set(first.names) for tasks in declared)
    is_repeated = min(first.counts.min(), second.counts.min()) > 1
    return Pairing(
        first, second, "these_tasks" if is_closed and is_repeated else "across_tasks", is_closed
    )


@np.errstate(over="ignore", invalid="ignore")
def _align_runs(baseline: Arm, candidate: Arm, ours: Floats, theirs: Floats) -> Pairing:
    """Pair two labels' runs, on the tasks for which every run has a value."""
    names, *positions = np.intersect1d(
        baseline.numbered_tasks[0], candidate.numbered_tasks[0], True, return_indices=True
    )
    first, second = (
        baseline.by_run(ours)[:, positions[0]],
        candidate.by_run(theirs)[:, positions[1]],
    )
    known = ~np.isnan(np.vstack([first, second])).any(axis=0)
    names, by_run = names[known], (first[:, known], second[:, known])
    old, new = (
        TaskMeans(names, own.mean(axis=0), np.zeros(len(names)), np.full(len(names), len(own)))
        for own in by_run
    )
    return Pairing(old, new, "across_runs" if names.size else "unpaired", False, by_run)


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


@np.errstate(over="ignore", invalid="ignore")
def differences(baseline: Floats, candidate: Floats) -> Floats:
    """Candidate minus baseline, with rounding errors removed so they are not wins or variance."""
    gaps, slack = candidate - baseline, _slack(baseline, candidate)
    gaps[np.abs(gaps) < slack] = 0.0
    if gaps.size and gaps.all():
        surest = slack.argmin()
        if (np.abs(gaps - gaps[surest]) < slack).all():
            gaps[:] = gaps[surest]
    return gaps


@np.errstate(over="ignore", invalid="ignore")
def across_tasks(baseline: TaskMeans, candidate: TaskMeans, is_flag: bool) -> TestResult:
    """Test the difference, treating the paired tasks as a sample of all possible tasks."""
    gaps = differences(baseline.means, candidate.means)
    if gaps.size == 1:
        return _if_finite(TestResult("none", float(gaps[0])))
    if is_flag:
        samples = float(np.minimum(baseline.counts, candidate.counts).mean())
        found = significance.mcnemar(gaps, samples)
    else:
        found = significance.paired_t(gaps)
    if (gaps == gaps[0]).all():
        p_value = significance.sign_test(int(np.count_nonzero(gaps)), 0)
        found = found.tested_by("sign", p_value)._replace(effect=math.inf)
    return _if_finite(found)


@np.errstate(over="ignore", invalid="ignore")
def on_these_tasks(baseline: TaskMeans, candidate: TaskMeans, is_flag: bool) -> TestResult | None:
    """The difference on exactly these paired tasks, if each has two or more samples a run."""
    counts = np.concatenate([baseline.counts, candidate.counts])
    if counts.min() < 2:
        return None
    gaps = differences(baseline.means, candidate.means)
    errors = np.concatenate([baseline.errors, candidate.errors])
    varies = errors.any()
    if is_flag:
        # Price and Bonett's added counts: a task that never succeeded is not sure to fail.
        hits = np.concatenate([baseline.means, candidate.means]) * counts
        rates = (hits + 1 / gaps.size) / (counts + 2 / gaps.size)
        errors = np.sqrt(rates * (1 - rates) / (counts - 1))
    found = _if_finite(significance.stratified_t(gaps, errors, counts))
    if varies or found.difference is None:
        return found
    p_value = significance.permutation_test(gaps, baseline.counts, candidate.counts)
    return found.tested_by("permutation", p_value)._replace(effect=None)


@np.errstate(over="ignore", invalid="ignore")
def unpaired(baseline: TaskMeans, candidate: TaskMeans, is_flag: bool) -> TestResult:
    """The difference between runs that have no task in common."""
    arms = baseline.means, candidate.means
    if not all(arm.size for arm in arms):
        return TestResult("none")
    difference = float(differences(*(np.array([average(arm)]) for arm in arms))[0])
    if any(arm.size == 1 for arm in arms):
        return _if_finite(TestResult("none", difference))
    found = significance.welch(*arms, difference, is_flag)
    if not any(differences(arm, np.full_like(arm, arm[0])).any() for arm in arms):
        p_value = significance.split_test(arms[0].size, arms[1].size) if difference else 1.0
        found = found.tested_by("permutation", p_value)._replace(effect=None)
    return _if_finite(found)


def _if_finite(found: TestResult) -> TestResult:
    """The result, or no result if it overflowed, as values near the largest float do."""
    numbers = (found.difference, found.low, found.high, found.p_value)
    is_finite = all(number is None or math.isfinite(number) for number in numbers)
    return found if is_finite else TestResult("none")


def _by_task(arm: Arm, values: Floats) -> TaskMeans:
    names, codes = arm.numbered_tasks
    means = task_means(values, codes)
    return means._replace(names=names[means.names])


def _slack(first: Floats, second: Floats) -> Floats:
    """The rounding tolerance of each pair. Values near 0 get that of the median value."""
    sizes = np.maximum(np.abs(first), np.abs(second))
    typical = np.sort(sizes)[(sizes.size - 1) // 2] if sizes.size else 0.0
    slack: Floats = ROUNDING * np.maximum(sizes, typical)
    return slack
