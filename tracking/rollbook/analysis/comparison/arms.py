"""The runs of a comparison, its metrics, and what unscored episodes could have got."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple, Self

import numpy as np

from rollbook.analysis import estimates
from rollbook.analysis.comparison.settings import Obstacle, scoring_obstacle
from rollbook.analysis.comparison.significance import across_runs, run_by_task
from rollbook.analysis.correction import WeightedRun, corrected_rate, weighted_sum
from rollbook.analysis.estimates import Estimate, PassRate, Samples
from rollbook.analysis.summary import TERM_PREFIX, Usage, counted_success, usages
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
    """Whether the means count unscored episodes as the worst value. Verdicts always allow for
    them."""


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
class Arm:
    """One run of a comparison, or all runs of one label (a recipe), with its episodes' numbers."""

    run: Run
    name: str
    """What the comparison calls it: its label, with its id if another run has the same."""
    frame: Frame
    match: PromptMatch = PromptMatch()  # noqa: RUF009 (it is immutable)
    members: tuple["Arm", ...] = ()
    """The runs of a recipe, whose episodes `frame` has one run after another."""
    chosen_from: int = 1
    """How many checkpoints it was picked from as the best, on these same tasks."""

    @staticmethod
    def of_recipe(name: str, members: Sequence["Arm"]) -> "Arm":
        frame = joined([member.frame for member in members])
        match = next((one.match for one in members if one.match.obstacle), members[0].match)
        # A series picks one step for all its runs. Trainings each pick their own.
        is_one_pick = len({member.run.parent_run_id for member in members}) == 1
        chosen_from = members[0].chosen_from if is_one_pick else 1
        return Arm(members[0].run, name, frame, match, tuple(members), chosen_from)

    @property
    def runs(self) -> tuple[Run, ...]:
        return tuple(arm.run for arm in self.members or [self])

    def take(self, chosen: Flags) -> "Arm":
        ends = np.cumsum([len(member.frame.ids) for member in self.members], dtype=np.int64)
        members = tuple(map(Arm.take, self.members, np.split(chosen, ends)))
        return replace(self, frame=self.frame.take(chosen), members=members)

    def by_run(self, values: Floats) -> Floats:
        """A row for each run, with its mean on each task."""
        sizes = [len(arm.frame.ids) for arm in self.members or [self]]
        names, codes = self.numbered_tasks
        owners = np.repeat(np.arange(len(sizes)), sizes)
        return run_by_task(values, owners, codes, (len(sizes), len(names)))

    def values(self, metric: str) -> Floats:
        frame = self.frame
        usual = {REWARD: frame.reward, SUCCESS: frame.success, SCORE: frame.score}
        if (found := (frame.outcomes | usual).get(metric)) is not None:
            return found
        if metric.startswith(TERM_PREFIX):
            return frame.term(metric.removeprefix(TERM_PREFIX))
        return np.full(len(frame.ids), np.nan)

    def measured(self, measure: Measure, fill: float = math.nan) -> Floats:
        """Each episode's value, with `fill` for those that are unscored."""
        if self.members:  # pass@k must not mix the samples of different runs
            return np.concatenate([member.measured(measure, fill) for member in self.members])
        values = self._own_values(measure)
        if not np.isnan(values).all():  # a run that lacks the metric does not get it from `fill`
            values = np.where(self.unscored(measure), fill, values)
        if measure.pass_rate:
            return Samples(self.frame, self.task_codes, values).by_episode(measure.pass_rate)
        return values

    def unscored(self, measure: Measure) -> Flags:
        """Which episodes are unscored on this metric. An annotation can give a value to one without
        a reward, and with a corrected rate none is unscored."""
        if self.is_corrected(measure.name):
            return np.zeros(len(self.frame.ids), dtype=np.bool_)
        unscored = self.frame.unscored | self.frame.failed_rescorings.get(measure.name, False)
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

    def is_corrected(self, metric: str) -> bool:
        """Whether labels correct the judge's rate in each of its runs."""
        return all(metric in arm.frame.reviews for arm in self.members or [self])

    def estimate(self, measure: Measure, fill: float) -> Estimate:
        """The metric's mean over all episodes, paired or not, as in the run's own summary."""
        if self.is_corrected(measure.name):
            if len(self.members) > 1:
                return corrected_on_tasks(measure.name, self.numbered_tasks[0], self)
            return corrected_rate(
                (self.members or [self])[0].frame.reviews[measure.name], self.task_codes
            )
        values = self.measured(measure, fill)
        if len(self.members) > 1:
            means = self.by_run(values)
            if not (means := means[:, ~np.isnan(means).any(axis=0)]).size:
                return Estimate(None)
            return across_runs(means, is_flag=measure.is_flag).estimate
        if measure.pass_rate:
            success = self.measured(measure._replace(name=SUCCESS, pass_rate=None), fill)
            return Samples(self.frame, self.task_codes, success).estimate(measure.pass_rate)
        if measure.is_usage and not self.unscored(measure).any():
            return self.usage[measure.name].estimate(self.task_codes)
        is_flag = measure.name == SUCCESS or measure.name in self.frame.flags
        return estimates.estimate(values, self.task_codes, is_flag)

    @cached_property
    def numbered_tasks(self) -> tuple[Texts, Integers]:
        """The task names and each episode's code. It is cached, since sorting the names is slow."""
        return numbered(self.frame.tasks)

    @cached_property
    def samples(self) -> Samples:
        success = counted_success(self.frame.success, self.frame.unscored)
        return Samples(self.frame, self.task_codes, success)

    @cached_property
    def usage(self) -> dict[str, Usage]:
        return usages(self.frame)


def find_obstacle(baseline: Arm, candidate: Arm, metric: str) -> Obstacle | None:
    """What rules out a verdict on this metric, if anything does."""
    arms = [member for arm in (baseline, candidate) for member in arm.members or [arm]]
    lacking = [arm.run.run_id for arm in arms if not arm.is_corrected(metric)]
    if 0 < len(lacking) < len(arms):
        name = metric.removeprefix(PREFIX).partition("=")[0]
        return Obstacle(
            "a judge's errors can differ between runs, and not each of them has labels",
            f"Label a sample: rollbook review {' '.join(lacking)} --name {name} --sample N",
        )
    first, *others = (*baseline.runs, *candidate.runs)
    scoring = (scoring_obstacle(first, run, metric) for run in others)
    return baseline.match.obstacle or candidate.match.obstacle or next(filter(None, scoring), None)


def corrected_on_tasks(
    metric: str, tasks: Texts, candidate: Arm, baseline: Arm | None = None
) -> Estimate:
    """The candidate's corrected rate, less the baseline's if there is one. Each of these tasks
    counts once, and so does each run of a recipe. Every run needs a label on them."""
    numbers = {task: number for number, task in enumerate(tasks.tolist())}
    sides = []
    for sign, arm in [(1, candidate), *([(-1, baseline)] if baseline else [])]:
        runs = []
        for frame in (member.frame for member in arm.members or [arm]):
            codes = np.array([numbers.get(task, -1) for task in frame.tasks.tolist()], np.int64)
            chosen = (codes >= 0) & frame.reviews[metric].is_judged
            if not (review := frame.reviews[metric][chosen]).label_count:
                return Estimate(None)
            weights = 1 / np.bincount(codes[chosen])[codes[chosen]]
            weights *= sign / weights.sum() / max(len(arm.members), 1)
            runs.append(WeightedRun(review, codes[chosen], weights))
        sides.append(runs)
    centre, low, high = found = weighted_sum([run for runs in sides for run in runs])
    if min(map(len, sides)) < 2 or centre is None or low is None or high is None:
        return found
    # Add the variance between the runs' own rates, since the runs are a sample too.
    rates = [np.array([weighted_sum([run]).value for run in runs]) for runs in sides]
    error = math.sqrt(sum(len(own) * own.var(ddof=1) for own in rates))
    reach = estimates.t_quantile(min(map(len, sides)) - 1) * error
    low, high = centre - math.hypot(centre - low, reach), centre + math.hypot(high - centre, reach)
    return Estimate(centre, max(low, -1.0 if baseline else 0.0), min(high, 1.0))


def name_arms(runs: Sequence[tuple[Run, Frame]]) -> list[Arm]:
    return tell_apart([Arm(run, run.name, frame) for run, frame in runs])


def tell_apart(arms: Sequence[Arm]) -> list[Arm]:
    """Add its run's id to each name that different runs share."""
    counts = Counter(name for name, _ in {(arm.name, arm.run.run_id) for arm in arms})
    return [
        replace(arm, name=f"{arm.name} ({arm.run.run_id})") if counts[arm.name] > 1 else arm
        for arm in arms
    ]


def choose_measures(arms: Sequence[Arm], metric: str, lower_is_better: bool) -> list[Measure]:
    """The metric that decides, then the usual ones that any of the runs has."""
    outcomes = _outcomes(arms)
    known = [name for name in USUAL_METRICS if any(arm.has(name) for arm in arms)]

    def recorded(name: str) -> Measure:
        is_flag = all(estimates.is_binary(arm.values(name)) for arm in arms)
        is_lower_better = any(name in arm.run.env_traits.lower_is_better for arm in arms)
        is_lower_better = is_lower_better and name not in USUAL_METRICS
        return Measure(name, is_flag, is_lower_better, counts_unscored=name != SCORE)

    usage = _usage_measures(arms)
    terms = sorted({TERM_PREFIX + name for arm in arms for name in arm.frame.terms})
    names = {*USUAL_METRICS, *outcomes, *terms}
    spellings = [metric, PREFIX + metric] + ([] if metric in usage else [TERM_PREFIX + metric])
    metric = next((name for name in spellings if name in names), metric)
    if metric in names:
        deciding = recorded(metric)
    elif rate := PassRate.parse(metric):
        _check_samples(arms, rate)
        deciding = _pass_measure(rate)
    elif metric in usage:
        deciding = usage[metric]
    else:
        others = (measure.name for measure in other_measures(arms))
        choices = dict.fromkeys([REWARD, *known, *sorted(outcomes), *others, *terms])
        raise InputError(f"--metric: these runs have no {metric!r}; use {', '.join(choices)}")
    lower_is_better = deciding.lower_is_better or lower_is_better
    deciding = deciding._replace(lower_is_better=lower_is_better, counts_unscored=True)
    return [deciding, *(recorded(name) for name in known if name != metric)]


def other_measures(arms: Sequence[Arm]) -> list[Measure]:
    """pass@k and pass^k at the largest k that all the runs have, and the usage that any has."""
    k = min(max(arm.samples.usual_ks, default=0) for arm in arms)
    rates = [_pass_measure(PassRate(k, needs_all)) for needs_all in (False, True) if k]
    outcomes = _outcomes(arms)
    return [m for m in (*rates, *_usage_measures(arms).values()) if m.name not in outcomes]


def _outcomes(arms: Sequence[Arm]) -> set[str]:
    return {n for arm in arms for n in (*arm.frame.outcomes, *arm.run.env_traits.outcomes)}


def _pass_measure(rate: PassRate) -> Measure:
    return Measure(
        rate.name, is_flag=True, lower_is_better=False, pass_rate=rate, counts_unscored=True
    )


def _usage_measures(arms: Sequence[Arm]) -> dict[str, Measure]:
    return {
        name: Measure(name, usage.trials is not None, lower_is_better=True, is_usage=True)
        for name, usage in arms[0].usage.items()
        if any(arm.usage[name].is_recorded for arm in arms)
    }


def _check_samples(arms: Sequence[Arm], rate: PassRate) -> None:
    """Refuse a k above a run's samples. A run with only errors passes here, and fails the gate."""
    if not any(arm.has(SUCCESS) for arm in arms):
        raise InputError(f"--metric: {rate.name} needs `success`, which these runs did not record")
    for arm in arms:
        if 0 < (largest := arm.samples.largest_k) < rate.k and arm.run.status == "finished":
            raise InputError(
                f"--metric: {rate.name} needs {rate.k} samples of each task, but most tasks of "
                f"{arm.name} have at most {plural(largest, 'sample')}; use "
                f"{rate._replace(k=largest).name}, or evaluate with --samples {rate.k}"
            )


class Extremes(NamedTuple):
    measure: Measure
    worst: float = math.nan
    best: float = math.nan
    left_out: frozenset[str] = frozenset()
    """The tasks on which every episode of every run is unscored. They favour none of them."""

    @classmethod
    def of(cls, arms: Sequence[Arm], measure: Measure) -> Self:
        """Bound a metric by 0 and 1 if it is binary, and otherwise by its range over all the
        runs."""
        unscored = [arm.unscored(measure) for arm in arms]
        if not any(own.any() for own in unscored):
            return cls(measure)
        low, high = 0.0, 1.0
        if not measure.is_flag:
            values = np.concatenate([arm.measured(measure) for arm in arms])
            low, high = float(np.fmin.reduce(values)), float(np.fmax.reduce(values))
        never_scored = (
            set(arm.frame.tasks[own]) - set(arm.frame.tasks[~own])
            for arm, own in zip(arms, unscored, strict=True)
        )
        worst, best = (high, low) if measure.lower_is_better else (low, high)
        return cls(measure, worst, best, frozenset(set.intersection(*never_scored)))

    def values(self, arm: Arm, fill: float) -> Floats:
        values = arm.measured(self.measure, fill)
        if not self.left_out:
            return values
        return np.where([task in self.left_out for task in arm.frame.tasks], np.nan, values)

    @property
    def shown(self) -> float:
        """What an unscored episode counts as in the means that are shown."""
        return self.worst if self.measure.counts_unscored else math.nan

    def count(self, arm: Arm) -> int:
        """The unscored episodes that a verdict has to allow for."""
        tasks = arm.frame.tasks[arm.unscored(self.measure)]
        return sum(task not in self.left_out for task in tasks)
