"""The full result for each candidate of a comparison."""

from collections.abc import Sequence
from dataclasses import dataclass

from rollbook.analysis.comparison import breakdown
from rollbook.analysis.comparison.breakdown import TaskDifference, TermDifference
from rollbook.analysis.comparison.settings import Obstacle, SettingChange, setting_changes
from rollbook.analysis.comparison.sides import REWARD, Measure, PromptMatch, Side, find_obstacle
from rollbook.analysis.comparison.slices import SliceComparison
from rollbook.analysis.comparison.unscored import Extremes
from rollbook.analysis.comparison.verdicts import MetricComparison, judge
from rollbook.analysis.estimates import Estimate
from rollbook.records.run import Run


@dataclass(frozen=True)
class ComparedRun:
    """A run in a comparison."""

    run: Run
    name: str
    """Its label and step, with its id if another of the runs has the same."""
    estimate: Estimate
    """The deciding metric over all its episodes, paired or not, with unscored ones at worst."""
    runs: tuple[Run, ...]
    """Across runs, all those of the recipe. `run` is the newest."""
    run_estimates: tuple[Estimate, ...]
    """The deciding metric of each of those."""
    incomplete_runs: tuple[Run, ...]
    """Those that have episodes with no score on the deciding metric."""

    @staticmethod
    def of(side: Side, extremes: Extremes) -> "ComparedRun":
        overall, *each = (
            one.estimate(extremes.measure, extremes.worst) for one in (side, *side.members)
        )
        incomplete = tuple(one.run for one in side.members or [side] if extremes.count(one))
        estimates = tuple(each or [overall])
        return ComparedRun(side.run, side.name, overall, side.runs, estimates, incomplete)


@dataclass(frozen=True)
class Candidate(ComparedRun):
    """A run, and how it differs from the baseline."""

    metrics: dict[str, MetricComparison]
    """By name, the deciding metric first."""
    other_metrics: dict[str, MetricComparison]
    """Of pass@k, pass^k, tokens, cost and tool use, those that both runs have."""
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
    """Those in which it differs from the baseline."""
    slices: tuple[SliceComparison, ...] = ()
    """The deciding metric within each slice, if the comparison is split."""

    @property
    def deciding(self) -> MetricComparison:
        return next(iter(self.metrics.values()))

    @property
    def fails_gate(self) -> bool:
        """It is worse with its unscored episodes at worst, or it cannot be compared."""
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


def compare_sides(
    baseline: Side,
    sides: Sequence[Side],
    measures: Sequence[Measure],
    others: Sequence[Measure] = (),
) -> tuple[ComparedRun, list[Candidate]]:
    """Each side against the baseline. The first of `measures` decides."""
    deciding, *usual = (Extremes.of([baseline, *sides], measure) for measure in measures)
    by_measure = [judge(baseline, sides, each) for each in (deciding, *usual)]
    by_other = [
        judge(baseline, sides, Extremes.of([baseline, *sides], each))
        for each in others
        if each.name != measures[0].name
    ]
    candidates = []
    for index, side in enumerate(sides):
        results, more = ([each[index] for each in found] for found in (by_measure, by_other))
        metrics = {
            result.metric: result
            for result in results
            if result is results[0] or baseline.has(result.metric) or side.has(result.metric)
        }
        terms = breakdown.term_differences(baseline, side)
        is_split = bool(terms) and REWARD in metrics and metrics[REWARD].difference is not None
        candidates.append(
            Candidate(
                **vars(ComparedRun.of(side, deciding)),
                metrics=metrics,
                other_metrics={each.metric: each for each in more if each.difference is not None},
                measure=measures[0],
                tasks=tuple(breakdown.task_differences(baseline, side, deciding)),
                terms=tuple(terms),
                unexplained=breakdown.unexplained(baseline, side) if is_split else None,
                unknown_terms=breakdown.count_unknown(terms, baseline, side),
                match=side.match,
                obstacle=find_obstacle(baseline, side, measures[0].name),
                settings=tuple(setting_changes(baseline.run, side.run)),
            )
        )
    return ComparedRun.of(baseline, deciding), candidates
