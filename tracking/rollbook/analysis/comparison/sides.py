"""The runs of a comparison, and the metrics that they can be compared on."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from rollbook.analysis import estimates
from rollbook.analysis.comparison.recipes import across_runs, run_by_task
from rollbook.analysis.comparison.settings import Obstacle, scoring_obstacle
from rollbook.analysis.estimates import Estimate
from rollbook.analysis.pass_rates import PassRate, Samples
from rollbook.analysis.summary import TERM_PREFIX, counted_success
from rollbook.analysis.usage import Usage, usages
from rollbook.errors import InputError
from rollbook.records.annotation import PREFIX
from rollbook.records.frame import Flags, Floats, Frame, Integers, Texts, joined, numbered
from rollbook.records.run import Run
from rollbook.text import plural

REWARD, SUCCESS, SCORE = USUAL_METRICS = ("total_reward", "success", "score")
PromptPart = Literal["user", "system", "rendered"]


class Measure(NamedTuple):
    """A metric, and how to read it."""

    name: str
    is_flag: bool
    """Whether it is a rate, or only ever 0 or 1 in these runs, as a reward can be too."""
    lower_is_better: bool
    pass_rate: PassRate | None = None
    is_usage: bool = False
    """Whether the name means tokens, cost and the like, which it does unless an outcome has it."""
    counts_unscored: bool = False
    """Whether its means count unscored episodes, at worst. Its verdicts always allow for them."""


class PromptChange(NamedTuple):
    """A part of the first prompt that differs between paired tasks."""

    part: PromptPart
    tasks: int
    episodes: tuple[int, int]
    """An example: an episode of the baseline, and one of the candidate."""
    excerpts: tuple[str, str]


class PromptMatch(NamedTuple):
    """How a candidate's tasks were matched with the baseline's."""

    shared_tasks: int = 0
    by_prompt: int = 0
    """How many were paired by their prompt, because their ids differ."""
    changes: tuple[PromptChange, ...] = ()
    obstacle: Obstacle | None = None
    """Why the two runs can have no verdict on any metric."""


@dataclass(frozen=True, eq=False)
class Side:
    """A run with its episodes' columns."""

    run: Run
    name: str
    """What the comparison calls it: its label, with its id if another run has the same."""
    columns: Frame
    match: PromptMatch = PromptMatch()  # noqa: RUF009 (it is immutable)
    members: tuple["Side", ...] = ()
    """The runs of a recipe, whose episodes `columns` has one run after another."""

    @staticmethod
    def of_recipe(name: str, members: Sequence["Side"]) -> "Side":
        columns = joined([member.columns for member in members])
        match = next((one.match for one in members if one.match.obstacle), members[0].match)
        return Side(members[0].run, name, columns, match, tuple(members))

    @property
    def runs(self) -> tuple[Run, ...]:
        return tuple(side.run for side in self.members or [self])

    def take(self, chosen: Flags) -> "Side":
        ends = np.cumsum([len(member.columns.ids) for member in self.members], dtype=np.int64)
        members = tuple(map(Side.take, self.members, np.split(chosen, ends)))
        return replace(self, columns=self.columns.take(chosen), members=members)

    def by_run(self, values: Floats) -> Floats:
        """A row for each run, with its mean on each task."""
        sizes = [len(side.columns.ids) for side in self.members or [self]]
        names, codes = self.numbered_tasks
        owners = np.repeat(np.arange(len(sizes)), sizes)
        return run_by_task(values, owners, codes, (len(sizes), len(names)))

    def values(self, metric: str) -> Floats:
        columns = self.columns
        usual = {REWARD: columns.reward, SUCCESS: columns.success, SCORE: columns.score}
        if (found := (columns.outcomes | usual).get(metric)) is not None:
            return found
        if metric.startswith(TERM_PREFIX):
            return columns.term(metric.removeprefix(TERM_PREFIX))
        return np.full(len(columns.ids), np.nan)

    def measured(self, measure: Measure, fill: float = math.nan) -> Floats:
        """Each episode's value, with `fill` for those that are unscored."""
        if self.members:  # pass@k must not mix the samples of different runs
            return np.concatenate([member.measured(measure, fill) for member in self.members])
        values = self._own_values(measure)
        if not np.isnan(values).all():  # a run that lacks the metric does not get it from `fill`
            values = np.where(self.unscored(measure), fill, values)
        if measure.pass_rate:
            return Samples(self.columns, self.task_codes, values).by_episode(measure.pass_rate)
        return values

    def unscored(self, measure: Measure) -> Flags:
        """An annotation can give a value to an episode that has no reward."""
        unscored = self.columns.unscored | self.columns.failed_rescorings.get(measure.name, False)
        return np.asarray(unscored & np.isnan(self._own_values(measure)))

    def _own_values(self, measure: Measure) -> Floats:
        if measure.is_usage:
            return self.usage[measure.name].values
        return self.values(SUCCESS if measure.pass_rate else measure.name)

    @property
    def task_codes(self) -> Integers:
        return self.numbered_tasks[1]

    def has(self, metric: str) -> bool:
        return not np.isnan(self.values(metric)).all()

    def estimate(self, measure: Measure, fill: float) -> Estimate:
        """As in the run's own summary: over all its episodes, paired or not."""
        values = self.measured(measure, fill)
        if len(self.members) > 1:
            means = self.by_run(values)
            if not (means := means[:, ~np.isnan(means).any(axis=0)]).size:
                return Estimate(None)
            return across_runs(means, is_flag=measure.is_flag).estimate
        if measure.pass_rate:
            success = self.measured(measure._replace(name=SUCCESS, pass_rate=None), fill)
            return Samples(self.columns, self.task_codes, success).estimate(measure.pass_rate)
        if measure.is_usage and not self.unscored(measure).any():
            return self.usage[measure.name].estimate(self.task_codes)
        is_flag = measure.name == SUCCESS or measure.name in self.columns.flags
        return estimates.estimate(values, self.task_codes, is_flag)

    @cached_property
    def numbered_tasks(self) -> tuple[Texts, Integers]:
        """Numbered once, since sorting names is most of the work on a large run."""
        return numbered(self.columns.tasks)

    @cached_property
    def samples(self) -> Samples:
        success = counted_success(self.columns.success, self.columns.unscored)
        return Samples(self.columns, self.task_codes, success)

    @cached_property
    def usage(self) -> dict[str, Usage]:
        return usages(self.columns)


def find_obstacle(baseline: Side, candidate: Side, metric: str) -> Obstacle | None:
    """What rules out a verdict on this metric, if anything does."""
    first, *others = (*baseline.runs, *candidate.runs)
    scoring = (scoring_obstacle(first, run, metric) for run in others)
    return baseline.match.obstacle or candidate.match.obstacle or next(filter(None, scoring), None)


def name_sides(runs: Sequence[tuple[Run, Frame]]) -> list[Side]:
    return tell_apart([Side(run, run.name, columns) for run, columns in runs])


def tell_apart(sides: Sequence[Side]) -> list[Side]:
    """Add its run's id to each name that different runs share."""
    counts = Counter(name for name, _ in {(side.name, side.run.run_id) for side in sides})
    return [
        replace(side, name=f"{side.name} ({side.run.run_id})") if counts[side.name] > 1 else side
        for side in sides
    ]


def choose_measures(sides: Sequence[Side], metric: str, lower_is_better: bool) -> list[Measure]:
    """The metric that decides, then the usual ones that any of the runs has."""
    outcomes = _outcomes(sides)
    known = [name for name in USUAL_METRICS if any(side.has(name) for side in sides)]

    def recorded(name: str) -> Measure:
        is_flag = all(estimates.is_binary(side.values(name)) for side in sides)
        is_lower_better = any(name in side.run.env_traits.lower_is_better for side in sides)
        is_lower_better = is_lower_better and name not in USUAL_METRICS
        return Measure(name, is_flag, is_lower_better, counts_unscored=name != SCORE)

    usage = _usage_measures(sides)
    terms = sorted({TERM_PREFIX + name for side in sides for name in side.columns.terms})
    names = {*USUAL_METRICS, *outcomes, *terms}
    spellings = [metric, PREFIX + metric] + ([] if metric in usage else [TERM_PREFIX + metric])
    metric = next((name for name in spellings if name in names), metric)
    if metric in names:
        deciding = recorded(metric)
    elif rate := PassRate.parse(metric):
        _check_samples(sides, rate)
        deciding = _pass_measure(rate)
    elif metric in usage:
        deciding = usage[metric]
    else:
        others = (measure.name for measure in other_measures(sides))
        choices = dict.fromkeys([REWARD, *known, *sorted(outcomes), *others, *terms])
        raise InputError(f"--metric: these runs have no {metric!r}; use {', '.join(choices)}")
    lower_is_better = deciding.lower_is_better or lower_is_better
    deciding = deciding._replace(lower_is_better=lower_is_better, counts_unscored=True)
    return [deciding, *(recorded(name) for name in known if name != metric)]


def other_measures(sides: Sequence[Side]) -> list[Measure]:
    """pass@k and pass^k at the largest k that all the runs have, and the usage that any has."""
    k = min(max(side.samples.usual_ks, default=0) for side in sides)
    rates = [_pass_measure(PassRate(k, needs_all)) for needs_all in (False, True) if k]
    outcomes = _outcomes(sides)
    return [m for m in (*rates, *_usage_measures(sides).values()) if m.name not in outcomes]


def _outcomes(sides: Sequence[Side]) -> set[str]:
    return {n for side in sides for n in (*side.columns.outcomes, *side.run.env_traits.outcomes)}


def _pass_measure(rate: PassRate) -> Measure:
    return Measure(
        rate.name, is_flag=True, lower_is_better=False, pass_rate=rate, counts_unscored=True
    )


def _usage_measures(sides: Sequence[Side]) -> dict[str, Measure]:
    return {
        name: Measure(name, usage.trials is not None, lower_is_better=True, is_usage=True)
        for name, usage in sides[0].usage.items()
        if any(side.usage[name].is_recorded for side in sides)
    }


def _check_samples(sides: Sequence[Side], rate: PassRate) -> None:
    """A run that errors have emptied is no bad input: it gets a verdict, and fails the gate."""
    if not any(side.has(SUCCESS) for side in sides):
        raise InputError(f"--metric: {rate.name} needs `success`, which these runs did not record")
    for side in sides:
        if 0 < (largest := side.samples.largest_k) < rate.k and side.run.status == "finished":
            raise InputError(
                f"--metric: {rate.name} needs {rate.k} samples of each task, but most tasks of "
                f"{side.name} have at most {plural(largest, 'sample')}; use "
                f"{rate._replace(k=largest).name}, or evaluate with --samples {rate.k}"
            )
