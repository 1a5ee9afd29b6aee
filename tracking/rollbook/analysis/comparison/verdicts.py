"""The verdict on each candidate for one metric."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from rollbook.analysis.comparison.formulas import ALPHA, Evidence, Method, holm, size_needed
from rollbook.analysis.comparison.pairing import (
    Pairing,
    Scope,
    across_tasks,
    differences,
    on_these_tasks,
    pair_on,
)
from rollbook.analysis.comparison.sides import Measure, Side
from rollbook.analysis.estimates import Estimate

Verdict = Literal["better", "worse", "not_distinguishable"]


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
    """By Holm's method, over the candidates. Below 0.05, the verdict is `better` or `worse`."""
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
    """The same in samples of each task, where the tasks are a closed set."""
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

    @property
    def interval(self) -> tuple[float, float] | None:
        return None if self.low is None or self.high is None else (self.low, self.high)


def judge(baseline: Side, candidates: Sequence[Side], measure: Measure) -> list[MetricComparison]:
    return judge_pairs([(baseline, side) for side in candidates], measure)


def judge_pairs(
    pairs: Sequence[tuple[Side, Side]], measure: Measure, *, needs_pairs: bool = False
) -> list[MetricComparison]:
    """Each candidate against its baseline, with Holm's adjustment over them all.

    With `needs_pairs`, there is no test where they have no task in common.
    """
    pairings = [pair_on(*pair, measure) for pair in pairs]
    found = [
        Evidence("none") if needs_pairs and not pairing.tasks else pairing.weigh(measure.is_flag)
        for pairing in pairings
    ]
    adjusted = holm([each.p_value for each in found])
    alpha = ALPHA / max(1, sum(p_value is not None for p_value in adjusted))
    results = []
    for pair, pairing, deciding, p_value in zip(pairs, pairings, found, adjusted, strict=True):
        task_count = len({*pair[0].numbered_tasks[0], *pair[1].numbered_tasks[0]})
        result = _describe(measure, pairing, deciding, p_value, task_count)
        if result.verdict == "not_distinguishable":
            result = _with_data_needed(result, pairing, deciding.effect, alpha)
        results.append(result)
    return results


def _describe(
    measure: Measure,
    pairing: Pairing,
    deciding: Evidence,
    p_adjusted: float | None,
    task_count: int,
) -> MetricComparison:
    sides = pairing.sides
    direction = -1 if measure.lower_is_better else 1
    gains, across, within = np.zeros(0), None, None
    if pairing.tasks:
        gains = direction * differences(pairing.baseline.means, pairing.candidate.means)
    if pairing.scope in ("across_tasks", "these_tasks"):
        across = across_tasks(*sides, measure.is_flag)
        within = None if measure.pass_rate else on_these_tasks(*sides, measure.is_flag)
    verdict: Verdict = "not_distinguishable"
    if deciding.difference and p_adjusted is not None and p_adjusted < ALPHA:
        verdict = "better" if direction * deciding.difference > 0 else "worse"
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
    """Always more than there is now, which was not enough."""
    if not (result.difference and effect and (needed := size_needed(effect, alpha))):
        return result
    sides = pairing.sides
    if pairing.scope == "these_tasks":
        samples = math.floor(min(side.counts.mean() for side in sides))
        return replace(result, samples_needed=max(needed, samples + 1))
    return replace(result, tasks_needed=max(needed, min(len(side.names) for side in sides) + 1))
