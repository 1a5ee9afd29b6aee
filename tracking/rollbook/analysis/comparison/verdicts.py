"""The verdict on each candidate for one metric: on all tasks, or within each slice."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from rollbook.analysis.comparison.arms import Arm, Extremes, Measure, find_obstacle
from rollbook.analysis.comparison.pairing import (
    Pairing,
    Scope,
    across_tasks,
    differences,
    on_these_tasks,
    pair_on,
)
from rollbook.analysis.comparison.significance import (
    ALPHA,
    Method,
    TestResult,
    across_runs,
    holm,
    luck_of_best,
    size_needed,
)
from rollbook.analysis.estimates import Estimate
from rollbook.analysis.slices import Slicing

Verdict = Literal["better", "worse", "not_distinguishable", "inconclusive"]


class UnscoredBounds(NamedTuple):
    """The comparison at the two extremes of what its unscored episodes could have got."""

    baseline_episodes: int
    candidate_episodes: int
    worst: float
    best: float
    worst_case: float | None
    """The difference with the candidate's unscored episodes at worst and the baseline's at best."""
    worst_case_verdict: Verdict
    best_case: float | None
    """The difference with the candidate's unscored episodes at best and the baseline's at worst."""
    best_case_verdict: Verdict


@dataclass(frozen=True)
class MetricComparison:
    """One candidate against the baseline on one metric. None where the data give no value."""

    metric: str
    baseline_mean: float | None
    """The mean of the task means, over the tasks in common if there are any."""
    candidate_mean: float | None
    difference: float | None
    """Candidate minus baseline, whichever way is better."""
    low: float | None
    """With `high`, the 95% interval. It excludes 0 exactly when `p_value` is below 0.05."""
    high: float | None
    p_value: float | None
    p_adjusted: float | None
    """The p-value after Holm's adjustment over the candidates, and after allowing for the luck of
    a best checkpoint. It decides if no episode is unscored."""
    tasks: int
    """How many tasks have a value in both runs."""
    unpaired_tasks: int
    """How many other tasks either run has."""
    wins: int
    """Tasks on which the candidate is better."""
    losses: int
    ties: int
    verdict: Verdict
    tasks_needed: int | None
    """How many tasks would detect the difference seen with 80% power, if these did not."""
    samples_needed: int | None
    """How many samples of each task would do so, where the tasks are a closed set."""
    lower_is_better: bool
    method: Method
    scope: Scope
    """Which tasks the interval and the verdict are about."""
    closed_tasks: bool
    """Whether the tasks in common are all that the environment has."""
    across_tasks: Estimate | None
    """The difference on tasks like these."""
    on_these_tasks: Estimate | None
    """The difference on these tasks only, where each has two or more samples."""
    unscored: UnscoredBounds | None = None

    @property
    def interval(self) -> tuple[float, float] | None:
        return None if self.low is None or self.high is None else (self.low, self.high)


def decide(baseline: Arm, candidates: Sequence[Arm], extremes: Extremes) -> list[MetricComparison]:
    return decide_pairs([(baseline, arm) for arm in candidates], extremes)


def decide_pairs(
    pairs: Sequence[tuple[Arm, Arm]], extremes: Extremes, *, needs_pairs: bool = False
) -> list[MetricComparison]:
    """Each candidate against its baseline, with Holm's adjustment over them all.

    A verdict holds whatever the unscored episodes would have got, or else it is `inconclusive`.
    With `needs_pairs`, there is no test where the two have no task in common.
    """
    worst, best, shown = extremes.worst, extremes.best, extremes.shown
    results = compare_filled(pairs, extremes, (shown, shown), needs_pairs)
    counts = [(extremes.count(baseline), extremes.count(arm)) for baseline, arm in pairs]
    if any(map(any, counts)):
        against = compare_filled(pairs, extremes, (best, worst), needs_pairs)
        in_favour = compare_filled(pairs, extremes, (worst, best), needs_pairs)
        results = list(map(partial(_bounded, extremes), results, against, in_favour, counts))
    return [
        _with_verdict(result, "inconclusive")
        if find_obstacle(ours, theirs, extremes.measure.name)
        else result
        for result, (ours, theirs) in zip(results, pairs, strict=True)
    ]


def _bounded(
    extremes: Extremes,
    shown: MetricComparison,
    against: MetricComparison,
    in_favour: MetricComparison,
    counts: tuple[int, int],
) -> MetricComparison:
    verdict: Verdict = "inconclusive"
    if against.verdict == "better" or against.verdict == in_favour.verdict:
        verdict = against.verdict
    elif in_favour.verdict == "worse":
        verdict = "worse"
    bounds = UnscoredBounds(
        *counts,
        extremes.worst,
        extremes.best,
        worst_case=against.difference,
        worst_case_verdict=against.verdict,
        best_case=in_favour.difference,
        best_case_verdict=in_favour.verdict,
    )
    # Under Holm's method, other pairs' unscored episodes can change this pair's verdict.
    has_bounds = any(counts) or verdict != shown.verdict
    return replace(_with_verdict(shown, verdict), unscored=bounds if has_bounds else None)


def _with_verdict(result: MetricComparison, verdict: Verdict) -> MetricComparison:
    if verdict == result.verdict:
        return result
    return replace(result, verdict=verdict, tasks_needed=None, samples_needed=None)


def compare_filled(
    pairs: Sequence[tuple[Arm, Arm]],
    extremes: Extremes,
    fills: tuple[float, float],
    needs_pairs: bool,
) -> list[MetricComparison]:
    """Test each pair, with `fills` for the baseline's and the candidate's unscored episodes."""
    measure = extremes.measure
    pairings = [pair_on(*pair, extremes, fills) for pair in pairs]
    found = [
        TestResult("none") if needs_pairs and not pairing.tasks else pairing.test(measure.is_flag)
        for pairing in pairings
    ]
    adjusted = holm(list(map(_without_luck, pairs, pairings, found)))
    alpha = ALPHA / max(1, sum(p_value is not None for p_value in adjusted))
    results = []
    for pair, pairing, deciding, p_value in zip(pairs, pairings, found, adjusted, strict=True):
        task_count = len({*pair[0].numbered_tasks[0], *pair[1].numbered_tasks[0]})
        result = _describe(measure, pairing, deciding, p_value, task_count)
        if result.verdict == "not_distinguishable":
            result = _with_data_needed(result, pairing, deciding.effect, alpha / _chances(pair))
        results.append(result)
    return results


def _chances(pair: tuple[Arm, Arm]) -> int:
    return pair[0].chosen_from * pair[1].chosen_from


def _without_luck(pair: tuple[Arm, Arm], pairing: Pairing, found: TestResult) -> float | None:
    """The p-value, allowing for checkpoints that were picked as the best on these same tasks.

    One pick multiplies it by the number of checkpoints (Bonferroni). The product over several
    trainings' picks would leave no power, so the difference is shrunk by their luck instead.
    """
    p_value, difference = found.p_value, found.difference
    if p_value is not None and difference and pairing.by_run:
        lucks = (
            luck_of_best(side, [member.chosen_from for member in arm.members])
            for arm, side in zip(pair, pairing.by_run, strict=True)
            if arm.members and arm.chosen_from == 1
        )
        if luck := min(max(lucks, default=0), abs(difference)):
            baseline, candidate = pairing.by_run
            shrunk = across_runs(candidate - math.copysign(luck, difference), baseline)
            p_value = max(p_value, shrunk.p_value or 0)
    return p_value and min(1.0, p_value * _chances(pair))


def _describe(
    measure: Measure,
    pairing: Pairing,
    deciding: TestResult,
    p_adjusted: float | None,
    task_count: int,
) -> MetricComparison:
    arms = pairing.arms
    direction = -1 if measure.lower_is_better else 1
    gains, across, within = np.zeros(0), None, None
    if pairing.tasks:
        gains = direction * differences(pairing.baseline.means, pairing.candidate.means)
    if pairing.corrected:
        across = deciding if pairing.scope == "across_tasks" else None
    elif pairing.scope in ("across_tasks", "these_tasks"):
        across = across_tasks(*arms, measure.is_flag)
        within = None if measure.pass_rate else on_these_tasks(*arms, measure.is_flag)
    verdict: Verdict = "not_distinguishable"
    if deciding.difference and p_adjusted is not None and p_adjusted < ALPHA:
        verdict = "better" if direction * deciding.difference > 0 else "worse"
    elif deciding.difference is None or (pairing.scope == "sequential" and p_adjusted is None):
        verdict = "inconclusive"
    wins, losses = int(np.sum(gains > 0)), int(np.sum(gains < 0))
    return MetricComparison(
        metric=measure.name,
        baseline_mean=pairing.means[0],
        candidate_mean=pairing.means[1],
        difference=deciding.difference,
        low=deciding.low,
        high=deciding.high,
        p_value=deciding.p_value,
        p_adjusted=p_adjusted,
        tasks=pairing.tasks,
        unpaired_tasks=task_count - pairing.tasks,
        wins=wins,
        losses=losses,
        ties=pairing.tasks - wins - losses,
        verdict=verdict,
        tasks_needed=None,
        samples_needed=None,
        lower_is_better=measure.lower_is_better,
        method=deciding.method,
        scope=pairing.scope,
        closed_tasks=pairing.is_closed,
        across_tasks=across and across.estimate,
        on_these_tasks=within and within.estimate,
    )


def _with_data_needed(
    result: MetricComparison, pairing: Pairing, effect: float | None, alpha: float
) -> MetricComparison:
    """Add the number of tasks or samples needed for 80% power: always more than there are now."""
    if not (result.difference and effect and (needed := size_needed(effect, alpha))):
        return result
    arms = pairing.arms
    if pairing.scope == "these_tasks":
        samples = math.floor(min(arm.counts.mean() for arm in arms))
        return replace(result, samples_needed=max(needed, samples + 1))
    return replace(result, tasks_needed=max(needed, min(len(arm.names) for arm in arms) + 1))


class SliceComparison(NamedTuple):
    by: str
    value: str | None
    result: MetricComparison
    """Its p-value is adjusted by Holm's method over all slices of all candidates."""
    arms: tuple[Arm, Arm]
    """The baseline's episodes in the slice, and the candidate's."""

    @property
    def tasks(self) -> frozenset[str]:
        return frozenset(self.arms[0].frame.tasks.tolist())

    @property
    def verdict(self) -> Verdict | None:
        """The slice's verdict, or None if it could not be tested, as with only one shared task."""
        return self.result.verdict if self.result.p_adjusted is not None else None


def compare_slices(
    arms: Sequence[Arm], slicing: Slicing, measure: Measure
) -> list[list[SliceComparison]]:
    """Compare each arm after the first with the first, within each slice."""
    cells = [
        (index, value, arms[0].take(chosen[0]), arms[index].take(chosen[index]))
        for index in range(1, len(arms))
        for value, chosen in slicing.members.items()
        if chosen[0].any() or chosen[index].any()
    ]
    results = decide_pairs(
        [cell[2:] for cell in cells], Extremes.of(arms, measure), needs_pairs=True
    )
    found: list[list[SliceComparison]] = [[] for _ in arms[1:]]
    for (index, value, baseline, arm), result in zip(cells, results, strict=True):
        found[index - 1].append(SliceComparison(slicing.by, value, result, (baseline, arm)))
    return found
