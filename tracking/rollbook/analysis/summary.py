"""A run's summary: the one source of the metrics in the terminal, the files, SQL and MLflow."""

from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rollbook.analysis import estimates
from rollbook.analysis.correction import corrected_rate
from rollbook.analysis.estimates import Estimate, PassRate, Samples
from rollbook.analysis.task_ids import SeveralPrompts, several_prompts
from rollbook.records.frame import Flags, Floats, Frame, Integers, numbered
from rollbook.records.run import (
    ROLLOUT_KINDS,
    EnvTraits,
    Run,
)

COST, TOOL_CALLS, CUTOFF_RATE = "cost", "tool_calls", "length_cutoff_rate"
TOOL_ERROR_RATE = "tool_error_rate"
TERM_PREFIX = "term/"
TOTAL_COST = "total_cost"
MEAN_REWARD, SUCCESS_RATE = HEADLINE = ("mean_total_reward", "success_rate")
SCORED_REWARD, SCORED_SUCCESS = "mean_scored_reward", "success_rate_scored"
UNSCORED_COUNT, UNSCORED_RATE = "unscored_episode_count", "unscored_rate"
JUDGE_RATE, LABEL_COUNT = "_judge_rate", "_label_count"
"""The suffixes of the metrics that accompany a judge's annotation."""
NOT_HELD_OUT = (
    "The checkpoints are not held out: they were evaluated on tasks that were also trained on, "
    "so a gain may not carry over to new tasks."
)
COST_PLACES = 6
"""The decimal places for costs, since an episode often costs a few hundredths of a cent."""


class Usage(NamedTuple):
    name: str
    values: Floats
    """One for each episode. NaN if it is unknown, or the episode is unscored."""
    trials: Floats | None = None
    """For a rate: how many turns or calls each value is a share of."""

    @property
    def metric(self) -> str:
        return f"mean_{self.name}" if self.trials is None else self.name

    @property
    def is_recorded(self) -> bool:
        """Whether the run has this metric. A run that made no tool calls has no tool metrics."""
        return bool(np.any(self.values > 0 if self.name == TOOL_CALLS else ~np.isnan(self.values)))

    def count_unknown(self, unscored: Flags) -> int:
        """The number of scored episodes with no value, apart from those with no calls to count."""
        has_trials = True if self.trials is None else self.trials != 0
        return int(np.sum(np.isnan(self.values) & has_trials & ~unscored))

    def estimate(self, tasks: Integers) -> Estimate:
        if self.trials is None:
            value, low, high = estimates.mean_estimate(self.values, tasks)
            return Estimate(value, low and max(low, 0.0), high)  # no count or cost is negative
        return estimates.rate_estimate(self.values, tasks, self.trials)


def usages(frame: Frame) -> dict[str, Usage]:
    def rate(name: str, hits: Floats, trials: Floats) -> Usage:
        return Usage(name, hits / np.where(trials > 0, trials, np.nan), trials)

    # Many logs mark only the results that are errors. Leaving out the rest would give 100%.
    tool_errors = frame.tool_errors
    if not np.isnan(tool_errors).all():
        tool_errors = np.nan_to_num(tool_errors)
    found = [
        Usage("input_tokens", frame.input_tokens),
        Usage("output_tokens", frame.output_tokens),
        Usage(COST, np.where(frame.unscored, np.nan, frame.cost)),
        rate(CUTOFF_RATE, frame.length_cutoffs, frame.finish_reasons),
        Usage(TOOL_CALLS, frame.tool_calls),
        rate(TOOL_ERROR_RATE, tool_errors, frame.tool_calls),
    ]
    return {usage.name: usage for usage in found}


class Outcome(NamedTuple):
    """An outcome's values, and the names of its metrics."""

    name: str
    values: Floats
    is_flag: bool
    prefix: str = ""
    is_annotation: bool = False

    @property
    def metric(self) -> str:
        if self.is_annotation:
            return self.prefix + self.name
        return self.prefix + (f"{self.name}_rate" if self.is_flag else f"mean_{self.name}")

    @property
    def count_metric(self) -> str:
        return f"{self.prefix}{self.name}_episode_count"

    @property
    def correlation_metric(self) -> str:
        if self.is_annotation:
            return f"{self.metric}_reward_correlation"
        return f"{self.prefix}reward_{self.name}_correlation"

    def avoiding(self, taken: Container[str]) -> "Outcome":
        """The outcome with `outcome/` prefixed until its metrics' names clash with none in
        `taken`."""
        names = (self.metric, self.count_metric, self.correlation_metric)
        if self.metric.startswith(TERM_PREFIX) or any(name in taken for name in names):
            return self._replace(prefix=f"outcome/{self.prefix}").avoiding(taken)
        return self


@dataclass
class Summary:
    """Metrics by name. An unscored episode counts as 0 in the mean reward, and as a failure in the
    success rate and pass@k. The other metrics are of the scored episodes."""

    metrics: dict[str, float | None] = field(default_factory=dict)
    """None where the episodes give no value."""
    intervals: dict[str, tuple[float, float]] = field(default_factory=dict)
    """95% intervals, clustered by task, of the means and rates that have one."""
    unknown: dict[str, int] = field(default_factory=dict)
    """For each mean or rate, the number of scored episodes that have no value."""
    correlations: dict[str, str] = field(default_factory=dict)
    """For an outcome's mean or rate: the metric that holds its correlation with reward."""
    short_tasks: dict[int, int] = field(default_factory=dict)
    """For each k of pass@k: how many tasks have too few samples."""
    usage: list[str] = field(default_factory=list)
    """The built-in metrics of tokens, cut-offs and tool calls that the run has."""
    of_annotations: set[str] = field(default_factory=set)
    """The metrics that come from annotations, and so can change after the run has ended."""
    known_cost: float | None = None
    """The total of the costs that are known. `total_cost` is None unless all of them are."""
    tasks: int = 0
    """The number of tasks, including those with only errors, which `task_count` leaves out."""
    is_reward_withheld: bool = False
    """Whether the mean reward is withheld: with negative rewards, 0 for unscored could raise it."""
    several_prompts: SeveralPrompts | None = None

    @property
    def terms(self) -> dict[str, float | None]:
        """Each reward term's mean per episode."""
        return {
            name.removeprefix(TERM_PREFIX): value
            for name, value in self.metrics.items()
            if name.startswith(TERM_PREFIX)
        }

    @property
    def has_mixed_up_tasks(self) -> bool:
        """The ids do not follow the prompts, so pass@k and the intervals would be wrong."""
        return bool(self.several_prompts and self.several_prompts.is_mixed_up)

    @property
    def stored_metrics(self) -> dict[str, float | None]:
        return {name: v for name, v in self.metrics.items() if name not in self.of_annotations}

    def count(self, name: str) -> int:
        return int(self.metrics[name] or 0)

    def add(self, name: str, estimate: Estimate, unknown: int = 0) -> None:
        self.metrics[name] = estimate.value
        if estimate.low is not None and estimate.high is not None:
            self.intervals[name] = (estimate.low, estimate.high)
        if unknown:
            self.unknown[name] = unknown


def counted_reward(rewards: Floats, unscored: Flags, has_negative: bool = False) -> Floats:
    """The rewards with 0 for unscored episodes. If there are any, and negative rewards too, all
    NaN."""
    if unscored.any() and (has_negative or np.any(rewards < 0)):
        return np.full_like(rewards, np.nan)
    return counted_success(rewards, unscored)


def counted_success(success: Floats, unscored: Flags) -> Floats:
    """The values with 0 for unscored episodes, unless no scored episode has a value either."""
    has_values = unscored.all() or not np.isnan(success).all()
    return np.where(unscored & has_values, 0.0, success)


def summarize(frame: Frame, traits: EnvTraits, *, every_k: bool = True) -> Summary:
    """Summarise a run. Without `every_k`, pass@k and pass^k are given for the largest k only."""
    unscored = frame.unscored
    names, tasks = numbered(frame.tasks)
    summary = Summary(tasks=len(names), several_prompts=several_prompts(frame, tasks))
    summary.is_reward_withheld = frame.has_negative_reward and bool(unscored.any())
    metrics = summary.metrics

    def add(name: str, values: Floats, is_flag: bool = False) -> None:
        missing = int(np.sum(np.isnan(values) & ~unscored))
        summary.add(name, estimates.estimate(values, tasks, is_flag), missing)

    metrics["episode_count"] = len(unscored)
    metrics["error_episode_count"] = int(frame.errored.sum())
    metrics[UNSCORED_COUNT] = int(unscored.sum())
    metrics["context_overflow_count"] = int(frame.overflowed.sum())
    metrics["truncated_episode_count"] = int(np.sum(frame.status == "truncated"))
    metrics["task_count"] = len(np.unique(tasks[~frame.errored]))
    metrics["non_finite_count"] = frame.non_finite_count
    add(MEAN_REWARD, counted_reward(frame.reward, unscored, frame.has_negative_reward))
    if summary.is_reward_withheld:
        summary.unknown.pop(MEAN_REWARD, None)
    if unscored.any():
        add(SCORED_REWARD, frame.reward)
        add(SCORED_SUCCESS, frame.success, is_flag=True)
    metrics["median_total_reward"] = estimates.median(frame.reward)
    metrics["mean_n_steps"] = estimates.mean(frame.step_count)
    judged = float(np.nansum(frame.judged_turns))
    metrics["parsed_rate"] = float(np.nansum(frame.parsed_turns)) / judged if judged else None

    for name, sums in frame.terms.items():
        add(TERM_PREFIX + name, sums)

    for listed in _outcomes(frame, traits):
        outcome = listed.avoiding(metrics)
        review = frame.reviews.get(outcome.name)
        values = review.answers if review else counted_outcome(frame, outcome.name, outcome.values)
        missing = int(np.sum(np.isnan(values) & ~unscored))
        summary.add(outcome.metric, estimate_outcome(frame, outcome, tasks), missing)
        if outcome.name in frame.judged:
            summary.of_annotations |= {outcome.metric + LABEL_COUNT, outcome.metric + JUDGE_RATE}
            metrics[outcome.metric + LABEL_COUNT] = review.label_count if review else 0
        if review:
            metrics[outcome.metric + JUDGE_RATE] = estimates.mean(review.verdicts)
        if outcome.is_flag:
            metrics[outcome.count_metric] = int(np.nansum(outcome.values))
        metrics[outcome.correlation_metric] = estimates.correlation(frame.reward, outcome.values)
        summary.correlations[outcome.metric] = outcome.correlation_metric
        if outcome.is_annotation:
            summary.of_annotations |= {outcome.metric, outcome.count_metric}
            summary.of_annotations.add(outcome.correlation_metric)
    if not summary.has_mixed_up_tasks:
        samples = Samples(frame, tasks, counted_success(frame.success, unscored))
        _add_pass_rates(summary, samples, every_k)
    _add_usage(summary, frame, tasks)
    if summary.has_mixed_up_tasks:
        summary.intervals.clear()
    return summary


def estimate_outcome(frame: Frame, outcome: Outcome, tasks: Integers) -> Estimate:
    """Its mean or rate, which for a judge's flag is corrected once it has labels."""
    if review := frame.reviews.get(outcome.name):
        return corrected_rate(review, tasks)
    values = counted_outcome(frame, outcome.name, outcome.values)
    if (unanswered := frame.no_verdicts.get(outcome.name)) is not None:
        return estimates.estimate_with_unanswered(values, tasks, outcome.is_flag, unanswered)
    return estimates.estimate(values, tasks, outcome.is_flag)


def _add_pass_rates(summary: Summary, samples: Samples, every_k: bool) -> None:
    for k in samples.usual_ks if every_k else samples.usual_ks[-1:]:
        summary.short_tasks[k] = samples.count_short(k)
        for rate in (PassRate(k, needs_all=False), PassRate(k, needs_all=True)):
            summary.add(rate.metric, samples.estimate(rate))


def _add_usage(summary: Summary, frame: Frame, tasks: Integers) -> None:
    """Add the token, tool and cost metrics. An outcome of the same name takes precedence."""
    for usage in usages(frame).values():
        if usage.name != COST and usage.is_recorded and usage.metric not in summary.metrics:
            summary.add(usage.metric, usage.estimate(tasks), usage.count_unknown(frame.unscored))
            summary.usage.append(usage.metric)
    if (missing := int(np.isnan(frame.cost).sum())) < len(frame.cost):
        summary.known_cost = float(np.nansum(frame.cost))
        summary.add(TOTAL_COST, Estimate(None if missing else summary.known_cost), missing)


def counted_outcome(frame: Frame, name: str, values: Floats) -> Floats:
    """An outcome's values. Success and rescored rewards count unscored episodes as 0."""
    if values is frame.success:
        return counted_success(values, frame.unscored)
    if name in frame.failed_rescorings:
        return counted_reward(values, frame.failed_rescorings[name])
    return values


def _outcomes(frame: Frame, traits: EnvTraits) -> Iterator[Outcome]:
    """Success and score, then the outcomes that were declared, then any others."""
    yield Outcome("success", frame.success, is_flag=True)
    yield Outcome("score", frame.score, is_flag=False)
    for name in dict.fromkeys([*traits.outcomes, *frame.outcomes]):
        if name in frame.outcomes:
            values, is_annotation = frame.outcomes[name], name in frame.annotations
            yield Outcome(name, values, name in frame.flags, is_annotation=is_annotation)
        else:
            nothing = np.full(len(frame.ids), np.nan)
            yield Outcome(name, nothing, traits.outcomes[name] == "flag")


def how_to_complete(run: Run) -> str:
    if run.kind in ROLLOUT_KINDS and "imported_from" not in run.provenance:
        return f"'rollbook resume {run.run_id} --retry-errors' completes the run."
    return (
        f"Run the unscored episodes of {run.run_id} again in the tool that made them, or grade "
        f"the run with 'rollbook rescore {run.run_id} --reward REWARD --name NAME' and use the "
        "metric NAME."
    )


def step_metrics(frame: Frame, traits: EnvTraits) -> dict[str, float]:
    """A step's metrics. As in a trainer's log, the means leave out unscored rollouts."""
    summary = summarize(frame, traits, every_k=False)
    metrics = summary.metrics
    if unscored := summary.count(UNSCORED_COUNT):
        metrics[MEAN_REWARD] = metrics.pop(SCORED_REWARD)
        metrics[SUCCESS_RATE] = metrics.pop(SCORED_SUCCESS)
    if count := summary.count("episode_count"):
        metrics[UNSCORED_RATE] = unscored / count
    return {name: value for name, value in metrics.items() if value is not None}
