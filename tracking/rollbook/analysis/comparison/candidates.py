"""The full result for each candidate: its verdicts, and the terms and tasks behind them."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from rollbook.analysis.comparison.arms import (
    REWARD,
    Arm,
    Extremes,
    Measure,
    PromptMatch,
    find_obstacle,
)
from rollbook.analysis.comparison.pairing import align_by_task, differences
from rollbook.analysis.comparison.settings import Obstacle, SettingChange, setting_changes
from rollbook.analysis.comparison.verdicts import MetricComparison, SliceComparison, decide
from rollbook.analysis.estimates import ROUNDING, Estimate, finite, is_binary, mean
from rollbook.records.episode import TERM_TOLERANCE
from rollbook.records.frame import Floats
from rollbook.records.run import Run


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


def term_differences(baseline: Arm, candidate: Arm) -> list[TermDifference]:
    """Largest first. Empty unless both runs split their rewards into terms."""
    if not (_explains_reward(baseline) and _explains_reward(candidate)):
        return []
    found = []
    for term in sorted({*baseline.frame.terms, *candidate.frame.terms}):
        values = _term_values(baseline, term), _term_values(candidate, term)
        pairing = align_by_task(baseline, candidate, *values)
        estimate = pairing.test(is_flag=all(map(is_binary, values))).estimate
        found.append(TermDifference(term, *pairing.means, *estimate))
    return sorted(found, key=lambda term: -abs(term.difference or 0))


@np.errstate(over="ignore", invalid="ignore")
def unexplained(baseline: Arm, candidate: Arm) -> float | None:
    """The difference in the reward that no known term accounts for, beyond rounding."""
    arms = baseline.frame, candidate.frame
    rest = [arm.reward - np.nansum(list(arm.terms.values()), axis=0) for arm in arms]
    before, after = align_by_task(baseline, candidate, *rest).means
    if before is None or after is None:
        return None
    rounding = sum(
        TERM_TOLERANCE * (mean(arm.step_count) or 0) + ROUNDING * (mean(np.abs(arm.reward)) or 0)
        for arm in arms
    )
    return finite(after - before) if abs(after - before) > rounding else 0.0


def count_unknown(terms: list[TermDifference], *arms: Arm) -> dict[str, int]:
    """The number of episodes with a reward but no value for a term, for each term that has any."""
    counts = {
        term.term: sum(
            int(np.sum(np.isnan(arm.frame.term(term.term)) & ~np.isnan(arm.frame.reward)))
            for arm in arms
        )
        for term in terms
    }
    return {term: count for term, count in counts.items() if count}


def task_differences(baseline: Arm, candidate: Arm, extremes: Extremes) -> list[TaskDifference]:
    """Every paired task, from the candidate's greatest gain to its greatest loss."""
    values = [extremes.values(arm, extremes.shown) for arm in (baseline, candidate)]
    pairing = align_by_task(baseline, candidate, *values)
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


def unpaired_tasks(baseline: Arm, candidate: Arm, extremes: Extremes) -> list[TaskDifference]:
    """The tasks that only one run has a value for, each with its episodes."""
    values = [extremes.values(arm, extremes.shown) for arm in (baseline, candidate)]
    pairing = align_by_task(baseline, candidate, *values)
    paired = pairing.baseline.names.tolist() if pairing.tasks else ()
    ours, theirs = _episodes(baseline, values[0]), _episodes(candidate, values[1])
    return [
        TaskDifference(task, None, None, None, tuple(ours[task]), tuple(theirs[task]))
        for task in sorted({*ours, *theirs}.difference(paired))
    ]


def _finite_list(values: Floats) -> list[float | None]:
    return [value if math.isfinite(value) else None for value in values.tolist()]


def _explains_reward(arm: Arm) -> bool:
    known = arm.frame.reward[~np.isnan(arm.frame.reward)]
    return bool(known.size and (arm.frame.terms or not known.any()))


def _term_values(arm: Arm, term: str) -> Floats:
    """A term's values on the episodes with a reward, so that the terms add up to its difference."""
    return np.where(np.isnan(arm.frame.reward), np.nan, arm.frame.term(term))


def _episodes(arm: Arm, values: Floats) -> dict[str, list[int]]:
    known = ~np.isnan(values)
    ids = defaultdict(list)
    tasks, numbers = arm.frame.tasks[known].tolist(), arm.frame.ids[known].tolist()
    for task, episode_id in zip(tasks, numbers, strict=True):
        ids[task].append(episode_id)
    return ids


@dataclass(frozen=True)
class ComparedRun:
    """A run in a comparison."""

    run: Run
    name: str
    """Its label and step, with its id if another of the runs has the same."""
    estimate: Estimate
    """The deciding metric over all its episodes, paired or not, with unscored ones at worst."""
    runs: tuple[Run, ...]
    """With `--across-runs`, all the runs of the label, of which `run` is the newest."""
    run_estimates: tuple[Estimate, ...]
    """The deciding metric of each of `runs`."""
    incomplete_runs: tuple[Run, ...]
    """The runs that have episodes with no score on the deciding metric."""

    @staticmethod
    def of(arm: Arm, extremes: Extremes) -> "ComparedRun":
        overall, *each = (
            one.estimate(extremes.measure, extremes.worst) for one in (arm, *arm.members)
        )
        incomplete = tuple(one.run for one in arm.members or [arm] if extremes.count(one))
        estimates = tuple(each or [overall])
        return ComparedRun(arm.run, arm.name, overall, arm.runs, estimates, incomplete)


@dataclass(frozen=True)
class Candidate(ComparedRun):
    """A run, and how it differs from the baseline."""

    metrics: dict[str, MetricComparison]
    """The comparison on each main metric by name, with the deciding one first."""
    other_metrics: dict[str, MetricComparison]
    """The comparisons on pass@k, pass^k, tokens, cost and tool use, where both runs have them."""
    measure: Measure
    """The deciding metric."""
    tasks: tuple[TaskDifference, ...]
    """The deciding metric on every paired task, from the greatest gain to the greatest loss."""
    terms: tuple[TermDifference, ...]
    """The difference in `total_reward` by term, largest first."""
    unexplained: float | None
    """The part of that difference which no known term explains."""
    unknown_terms: dict[str, int]
    """For a term that is None or not finite in some episodes: how many its means leave out."""
    match: PromptMatch
    obstacle: Obstacle | None
    """Why there is no verdict on the deciding metric, whatever its values."""
    settings: tuple[SettingChange, ...]
    """The settings in which it differs from the baseline."""
    slices: tuple[SliceComparison, ...] = ()
    """The deciding metric within each slice, if the comparison is split."""
    is_judged: bool = False
    """Whether the deciding metric is a judge's opinion."""
    left_unpaired: tuple[TaskDifference, ...] = ()
    """The tasks that only one of the runs has a value for."""
    slice_tasks: tuple[tuple[Sequence[TaskDifference], Sequence[TaskDifference]], ...] = ()
    """For each slice: its paired and its unpaired tasks, over the slice's own episodes."""

    @property
    def deciding(self) -> MetricComparison:
        return next(iter(self.metrics.values()))

    @property
    def fails_gate(self) -> bool:
        """Whether the candidate is worse once its unscored episodes count as the worst value, or
        cannot be compared."""
        result = self.deciding
        if self.obstacle or self.run.status != "finished" or result.verdict == "worse":
            return True
        if result.unscored:
            return result.unscored.worst_case_verdict in ("worse", "inconclusive")
        return result.verdict == "inconclusive"

    def gained(self, limit: int | None = None) -> tuple[TaskDifference, ...]:
        return self.tasks[: self.deciding.wins][:limit]

    def lost(self, limit: int | None = None) -> tuple[TaskDifference, ...]:
        return self.tasks[::-1][: self.deciding.losses][:limit]


def compare_arms(
    baseline: Arm,
    arms: Sequence[Arm],
    measures: Sequence[Measure],
    others: Sequence[Measure] = (),
) -> tuple[ComparedRun, list[Candidate]]:
    """Compare each arm with the baseline. The first of `measures` decides the verdict."""
    deciding, *usual = (Extremes.of([baseline, *arms], measure) for measure in measures)
    by_measure = [decide(baseline, arms, each) for each in (deciding, *usual)]
    by_other = [
        decide(baseline, arms, Extremes.of([baseline, *arms], each))
        for each in others
        if each.name != measures[0].name
    ]
    candidates = []
    for index, arm in enumerate(arms):
        results, more = ([each[index] for each in found] for found in (by_measure, by_other))
        metrics = {
            result.metric: result
            for result in results
            if result is results[0] or baseline.has(result.metric) or arm.has(result.metric)
        }
        terms = term_differences(baseline, arm)
        unpaired = unpaired_tasks(baseline, arm, deciding) if results[0].unpaired_tasks else []
        is_split = bool(terms) and REWARD in metrics and metrics[REWARD].difference is not None
        candidates.append(
            Candidate(
                **vars(ComparedRun.of(arm, deciding)),
                metrics=metrics,
                other_metrics={each.metric: each for each in more if each.difference is not None},
                measure=measures[0],
                tasks=tuple(task_differences(baseline, arm, deciding)),
                left_unpaired=tuple(unpaired),
                terms=tuple(terms),
                unexplained=unexplained(baseline, arm) if is_split else None,
                unknown_terms=count_unknown(terms, baseline, arm),
                match=arm.match,
                obstacle=find_obstacle(baseline, arm, measures[0].name),
                settings=tuple(setting_changes(baseline.run, arm.run)),
                is_judged=measures[0].name in baseline.frame.judged | arm.frame.judged,
            )
        )
    return ComparedRun.of(baseline, deciding), candidates


def with_slices(
    candidate: Candidate, slices: Sequence[SliceComparison], extremes: Extremes
) -> Candidate:
    tasks = [
        (task_differences(*one.arms, extremes), unpaired_tasks(*one.arms, extremes))
        for one in slices
    ]
    return replace(candidate, slices=tuple(slices), slice_tasks=tuple(tasks))
