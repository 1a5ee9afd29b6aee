"""A training's metrics by step, from the trainer's log, the rollouts and the checkpoints."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Literal

import numpy as np

from rollbook.analysis import estimates
from rollbook.analysis.correction import corrected_curve
from rollbook.analysis.estimates import Estimate, finite
from rollbook.analysis.metric_names import standard_metrics
from rollbook.analysis.summary import (
    JUDGE_RATE,
    SCORED_REWARD,
    SCORED_SUCCESS,
    TERM_PREFIX,
    UNSCORED_RATE,
    Outcome,
    counted_reward,
    counted_success,
)
from rollbook.records.annotation import PREFIX
from rollbook.records.frame import Flags, Floats, Frame, Integers, numbered
from rollbook.records.run import Metric, Run

Kind = Literal["reward", "term", "rate", "number"]
Outcomes = dict[str, bool]
"""An environment's outcomes in its own order, and whether each is a flag."""

CUMULATIVE, TERMINAL, SHAPING = "mean_cumulative", "mean_terminal", "mean_step_shaping"
TOTAL, MEAN_REWARD, MEDIAN_REWARD = "mean_total_reward", "mean_reward", "median_reward"
SUCCESS, SCORE = "success_rate", "mean_score"
PARSED, STEPS = "parsed_rate", "mean_n_steps"
_OWN_NAMES = (CUMULATIVE, TERMINAL, SHAPING, TOTAL, MEAN_REWARD, SUCCESS, SCORE, PARSED, STEPS)
_CORRECT = "_correct"
LOG_COLUMNS = (
    *("epoch", "loss", "reward", "reward_std", "kl"),
    *("grad_norm", "learning_rate", "wall_time_s"),
)
# An evaluation's log and the closing one have an epoch and a time too.
_OF_AN_UPDATE = frozenset(LOG_COLUMNS) - {"epoch", "wall_time_s"}
SUFFIXES = ("_low", "_high", "_unknown")
"""The suffixes of the columns for a metric's interval and its count of missing values."""
_NOT_METRICS = ("step", "n", "episodes", "errors", "tasks", "fraction_done", "held_out")
_MOST_WINDOWS, _FEWEST_WINDOWS, _TASKS_PER_WINDOW = 40, 10, 16

ByStep = dict[int, dict[str, float | None]]


@dataclass(frozen=True, eq=False)
class Quantity:
    name: str
    kind: Kind
    values: Floats
    """One for each episode. NaN means missing."""
    weights: Floats | None = None
    """For a share of turns: how many turns each value stands for."""
    outcome: str | None = None
    corrected: Callable[[Integers], Estimate] | None = None
    """For a judge's flag that labels correct: the rate of the episodes at some positions."""
    unanswered: Flags | None = None
    """For a judge's annotation: the episodes on which it gave no valid answer."""

    @property
    def is_known(self) -> bool:
        return not np.isnan(self.values).all()

    @cached_property
    def is_rate(self) -> bool:
        """Whether it is a rate. This is decided once per run, so a curve has one kind of
        interval."""
        is_binary = self.name not in (STEPS, SHAPING) and estimates.is_binary(self.values)
        return self.kind == "rate" or is_binary

    def estimate(self, places: Integers, tasks: Integers) -> Estimate:
        if self.corrected:
            return self.corrected(places)
        values = self.values[places]
        if self.unanswered is not None:
            is_flag, unanswered = self.kind == "rate", self.unanswered[places]
            return estimates.estimate_with_unanswered(values, tasks[places], is_flag, unanswered)
        if not self.is_rate:
            return estimates.mean_estimate(values, tasks[places])
        if self.weights is None:
            return estimates.estimate(values, tasks[places], is_flag=self.kind == "rate")
        return estimates.rate_estimate(values, tasks[places], self.weights[places])


@dataclass(frozen=True, eq=False)
class RunEpisodes:
    """A training's rollouts, or a checkpoint's episodes."""

    run: Run
    frame: Frame
    """Its `reward` is the environment's own total, where an episode has one."""
    total_reward: Floats
    outcome_names: Sequence[str]

    @cached_property
    def tasks(self) -> Integers:
        return numbered(self.frame.tasks)[1]


def find_outcomes(everything: Sequence[RunEpisodes]) -> Outcomes:
    def is_flag(name: str) -> bool:
        seen = [name in p.frame.flags for p in everything if name in p.frame.outcomes]
        declared = [p.run.env_traits.outcomes.get(name) for p in everything]
        return all(seen) if seen else "number" not in declared

    return {name: is_flag(name) for episodes in everything for name in episodes.outcome_names}


@np.errstate(over="ignore")
def of_rollouts(episodes: RunEpisodes, outcomes: Outcomes) -> list[Quantity]:
    """The quantities of a training's rollouts, in the order of reward_components.csv."""
    frame = episodes.frame
    # The terms are columns only where nothing else splits the reward.
    terms = frame.terms if np.isnan(frame.terminal_reward).all() else {}
    return [
        Quantity(CUMULATIVE, "reward", frame.reward),
        Quantity(TERMINAL, "reward", frame.terminal_reward),
        Quantity(SHAPING, "reward", frame.reward - frame.terminal_reward),
        *_outcomes(frame, outcomes),
        _parsed(frame),
        Quantity(STEPS, "number", frame.step_count),
        Quantity(TOTAL, "reward", episodes.total_reward),
        Quantity(SUCCESS, "rate", frame.success),
        Quantity(SCORE, "number", frame.score),
        *(Quantity(TERM_PREFIX + name, "term", sums) for name, sums in terms.items()),
        Quantity(UNSCORED_RATE, "rate", frame.unscored.astype(np.float64)),
    ]


def of_checkpoint(episodes: RunEpisodes, outcomes: Outcomes) -> list[Quantity]:
    """A checkpoint's quantities, as in checkpoint_evals.csv, where `X_correct` becomes `X_acc`."""
    frame, accuracies, others = episodes.frame, [], []
    for quantity in _outcomes(frame, outcomes):
        if quantity.name.endswith(suffix := f"{_CORRECT}_rate") and quantity.kind == "rate":
            accuracies.append(replace(quantity, name=quantity.name.removesuffix(suffix) + "_acc"))
        else:
            others.append(quantity)
    unscored = frame.unscored
    return [
        Quantity(MEAN_REWARD, "reward", counted_reward(frame.reward, unscored)),
        Quantity(SUCCESS, "rate", counted_success(frame.success, unscored)),
        *accuracies,
        *others,
        Quantity(SCORE, "number", frame.score),
        _parsed(frame),
        Quantity(SCORED_REWARD, "reward", frame.reward),
        Quantity(SCORED_SUCCESS, "rate", frame.success),
        Quantity(UNSCORED_RATE, "rate", unscored.astype(np.float64)),
    ]


def kind_by_name(name: str) -> Kind:
    """Guess the kind of an imported column from its name, since it came with no episodes."""
    if name.startswith(TERM_PREFIX):
        return "term"
    if name in (CUMULATIVE, TERMINAL, SHAPING, TOTAL, MEAN_REWARD, SCORED_REWARD):
        return "reward"
    return "rate" if name.endswith(("_rate", "_acc", SCORED_SUCCESS)) else "number"


def _outcomes(frame: Frame, outcomes: Outcomes) -> Iterator[Quantity]:
    taken = {*_OWN_NAMES, SCORED_REWARD, UNSCORED_RATE}
    # An outcome that only the training's other runs have is an annotation if its name says so.
    elsewhere = {n for n in outcomes.keys() - frame.outcomes.keys() if n.startswith(PREFIX)}
    annotations = frame.annotations | elsewhere
    for name, is_flag in outcomes.items():
        values = frame.outcomes.get(name, np.full(len(frame.ids), np.nan))
        outcome = Outcome(name, values, is_flag, is_annotation=name in annotations)
        outcome = outcome.avoiding(taken)
        taken.add(outcome.metric)
        if name in frame.reviews:
            yield from annotation_quantities(frame, name)
        else:
            kind: Kind = "rate" if is_flag else "number"
            unanswered = frame.no_verdicts.get(name)
            yield Quantity(outcome.metric, kind, values, outcome=name, unanswered=unanswered)


def annotation_quantities(frame: Frame, name: str) -> Iterator[Quantity]:
    """The annotation, and then the judge's own rate if labels correct it."""
    values, unanswered = frame.outcomes[name], frame.no_verdicts.get(name)
    if review := frame.reviews.get(name):
        curve = corrected_curve(review, numbered(frame.tasks)[1], frame.train_step)
        yield Quantity(name, "rate", values, outcome=name, corrected=curve)
        yield Quantity(
            name + JUDGE_RATE, "rate", review.verdicts, outcome=name, unanswered=unanswered
        )
    else:
        kind: Kind = "rate" if name in frame.flags else "number"
        yield Quantity(name, kind, values, outcome=name, unanswered=unanswered)


def _parsed(frame: Frame) -> Quantity:
    judged = np.where(frame.judged_turns > 0, frame.judged_turns, np.nan)
    return Quantity(PARSED, "rate", frame.parsed_turns / judged, weights=judged)


@dataclass(frozen=True)
class StepRow:
    """The metrics of some episodes, or those that were imported in their place."""

    step: int
    count: float | None
    figures: dict[str, Estimate]
    unknown: dict[str, int] = field(default_factory=dict)
    """For each metric, the number of scored episodes that have no value."""
    errors: int | None = None
    tasks: int | None = None
    places: Integers = field(default_factory=lambda: np.zeros(0, dtype=np.int64))
    """The positions of its episodes among the run's."""

    def get(self, name: str) -> Estimate:
        return self.figures.get(name, Estimate(None))


@dataclass(frozen=True)
class StepTable:
    columns: dict[str, Kind]
    rows: list[StepRow]

    def has(self, name: str) -> bool:
        return any(row.get(name).value is not None for row in self.rows)


def by_step(metrics: Iterable[Metric], prefix: str = "") -> ByStep:
    found: ByStep = defaultdict(dict)
    for name, value, step in metrics:
        if step is not None and name.startswith(prefix):
            found[step][name.removeprefix(prefix)] = value
    return dict(sorted(found.items()))


def logged_updates(metrics: Iterable[Metric]) -> ByStep:
    """What a trainer logged at each update, also under the standard names."""
    steps = {step: values | standard_metrics(values) for step, values in by_step(metrics).items()}
    return {
        step: values
        for step, values in steps.items()
        if any(name in _OF_AN_UPDATE or name.startswith("rewards/") for name in values)
    }


def rollout_table(
    episodes: RunEpisodes, outcomes: Outcomes, logged: Iterable[int], imported: ByStep
) -> StepTable:
    """A row for each logged update, over the rollouts since the one before."""
    measured = of_rollouts(episodes, outcomes)
    order = np.argsort(episodes.frame.train_step, kind="stable")
    timeline = episodes.frame.train_step[order]
    own_steps = [int(step) for step in np.unique(timeline[~np.isnan(timeline)])]
    steps = sorted({*imported, *((list(logged) or own_steps) if own_steps else ())})
    groups = np.split(order, np.searchsorted(timeline, steps, side="right"))
    rows = [
        _imported_row(step, imported[step], "n")
        if step in imported and not places.size
        else measure(step, episodes, measured, places)
        for step, places in zip(steps, groups, strict=False)
    ]
    return StepTable(_columns(measured, imported, before=PARSED), rows)


def checkpoint_table(
    checkpoints: Sequence[RunEpisodes], parent: RunEpisodes, outcomes: Outcomes, imported: ByStep
) -> StepTable:
    rows = {step: _imported_row(step, values, "episodes") for step, values in imported.items()}
    for episodes in checkpoints:
        step, everything = episodes.run.checkpoint_step or 0, np.arange(len(episodes.tasks))
        rows[step] = measure(step, episodes, of_checkpoint(episodes, outcomes), everything)
    columns = _columns(of_checkpoint(parent, outcomes), imported, SCORE)
    # A curve must not mix corrected rates with a judge's own.
    for name in sorted({name for episodes in checkpoints for name in episodes.frame.reviews}):
        columns[name + JUDGE_RATE] = "rate"
        for episodes in checkpoints:
            figures = rows[episodes.run.checkpoint_step or 0].figures
            if name in figures and name not in episodes.frame.reviews:
                figures[name + JUDGE_RATE] = figures.pop(name)
    return StepTable(columns, [rows[step] for step in sorted(rows)])


def measure(
    step: int, episodes: RunEpisodes, measured: Sequence[Quantity], places: Integers
) -> StepRow:
    is_counted = ~episodes.frame.unscored[places]
    missing = {q.name: np.isnan(q.values[places]) for q in measured}
    return StepRow(
        step=step,
        count=len(places),
        figures={
            q.name: q.estimate(places, episodes.tasks)
            for q in measured
            if not missing[q.name].all()
        },
        unknown={name: int(np.sum(gaps & is_counted)) for name, gaps in missing.items()},
        errors=int(np.sum(episodes.frame.status[places] == "error")),
        tasks=len(np.unique(episodes.tasks[places[is_counted]])),
        places=places,
    )


def window_size(row_count: int, tasks_per_row: float = math.inf) -> int:
    """How many rows a point of a curve pools: enough for a useful interval."""
    for_interval = math.ceil(_TASKS_PER_WINDOW / max(tasks_per_row, 1))
    return max(
        1, math.ceil(row_count / _MOST_WINDOWS), min(for_interval, row_count // _FEWEST_WINDOWS)
    )


def split_evenly(count: int, size: int) -> list[slice]:
    """Split a range into slices of about `size`, so that no short last window is noisier."""
    ends = np.linspace(0, count, max(round(count / size), 1) + 1).round().astype(int).tolist()
    return [slice(start, end) for start, end in pairwise(ends) if end > start]


def windows(
    table: StepTable, episodes: RunEpisodes, outcomes: Outcomes
) -> list[tuple[list[StepRow], StepRow]]:
    """Neighbouring rows, and the metrics of all their rollouts at the middle of their steps."""
    rows = [row for row in table.rows if row.figures]
    tasks = [row.tasks for row in rows if row.tasks]
    size = window_size(len(rows), float(np.median(tasks)) if tasks else math.inf)
    measured = of_rollouts(episodes, outcomes)

    def pool(members: list[StepRow]) -> StepRow:
        step = round(sum(row.step for row in members) / len(members))
        places = np.concatenate([row.places for row in members])
        if len(members) == 1:
            return members[0]
        if all(row.places.size for row in members):
            return measure(step, episodes, measured, places)
        figures = {name: _weighted_mean(members, name) for name in table.columns}
        return StepRow(step, None, figures, places=places)

    return [(rows[part], pool(rows[part])) for part in split_evenly(len(rows), size)]


def _weighted_mean(rows: Sequence[StepRow], name: str) -> Estimate:
    known = [(value, row.count or 1) for row in rows if (value := row.get(name).value) is not None]
    weight = sum(count for _, count in known)
    return Estimate(finite(sum(v * count for v, count in known) / weight) if weight else None)


def _imported_row(step: int, values: Mapping[str, float | None], count_name: str) -> StepRow:
    known = {name: finite(value) for name, value in values.items() if value is not None}
    figures = {name: Estimate(known.get(name)) for name in _metric_names(values)}
    return StepRow(step, known.get(count_name), figures)


def _metric_names(values: Mapping[str, float | None]) -> list[str]:
    beside = {name + suffix for name in values for suffix in SUFFIXES}
    return [name for name in values if name not in beside and name not in _NOT_METRICS]


def _columns(measured: Sequence[Quantity], imported: ByStep, before: str) -> dict[str, Kind]:
    """The table's columns. Outcomes that only imported rows have are inserted ahead of `before`."""
    kinds: dict[str, Kind] = {quantity.name: quantity.kind for quantity in measured}
    fullest_first = sorted(imported.values(), key=len, reverse=True)
    names = dict.fromkeys(name for values in fullest_first for name in _metric_names(values))
    new = {name: kind_by_name(name) for name in names if name not in kinds}
    outcomes = [name for name, kind in new.items() if kind == "rate" or name.startswith("mean_")]
    order = list(kinds)
    order[order.index(before) : order.index(before)] = outcomes
    return {name: (kinds | new)[name] for name in (*order, *new)}


def annotation_curves(frame: Frame) -> Iterator[Metric]:
    """The mean of each annotation at each training step."""
    for name in sorted(frame.annotations):
        for quantity in annotation_quantities(frame, name):
            known = np.flatnonzero(~np.isnan(quantity.values + frame.train_step))
            known = known[np.argsort(frame.train_step[known], kind="stable")]
            steps, starts = np.unique(frame.train_step[known], return_index=True)
            for step, places in zip(steps.tolist(), np.split(known, starts[1:]), strict=False):
                mean = float(quantity.values[places].mean())
                value = quantity.corrected(places).value if quantity.corrected else mean
                yield Metric(quantity.name, value, int(step))
