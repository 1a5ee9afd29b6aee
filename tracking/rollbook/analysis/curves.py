"""A training's metrics by step: the trainer's log, the rollouts and the checkpoints."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from rollbook.analysis import quantities
from rollbook.analysis.estimates import Estimate, finite
from rollbook.analysis.metric_names import standard_metrics
from rollbook.analysis.quantities import Kind, Outcomes, Quantity, RunEpisodes
from rollbook.analysis.summary import JUDGE_RATE
from rollbook.records.frame import Frame, Integers
from rollbook.records.run import Metric

LOG_COLUMNS = (
    *("epoch", "loss", "reward", "reward_std", "kl"),
    *("grad_norm", "learning_rate", "wall_time_s"),
)
# An evaluation's log and the closing one have an epoch and a time too.
_OF_AN_UPDATE = frozenset(LOG_COLUMNS) - {"epoch", "wall_time_s"}
SUFFIXES = ("_low", "_high", "_unknown")
"""Of the columns that go with a metric: its interval, and the episodes that it leaves out."""
_NOT_METRICS = ("step", "n", "episodes", "errors", "tasks", "fraction_done", "held_out")
_MOST_WINDOWS, _FEWEST_WINDOWS, _TASKS_PER_WINDOW = 40, 10, 16

ByStep = dict[int, dict[str, float | None]]


@dataclass(frozen=True)
class Row:
    """The metrics of some episodes, or those that were imported in their place."""

    step: int
    count: float | None
    figures: dict[str, Estimate]
    unknown: dict[str, int] = field(default_factory=dict)
    """For a metric: the episodes that are not unscored, and still have no value."""
    errors: int | None = None
    tasks: int | None = None
    places: Integers = field(default_factory=lambda: np.zeros(0, dtype=np.int64))
    """The positions of its episodes among the run's."""

    def get(self, name: str) -> Estimate:
        return self.figures.get(name, Estimate(None))


@dataclass(frozen=True)
class Table:
    columns: dict[str, Kind]
    rows: list[Row]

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
) -> Table:
    """A row for each logged update, over the rollouts since the one before."""
    measured = quantities.of_rollouts(episodes, outcomes)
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
    return Table(_columns(measured, imported, before=quantities.PARSED), rows)


def checkpoint_table(
    checkpoints: Sequence[RunEpisodes], parent: RunEpisodes, outcomes: Outcomes, imported: ByStep
) -> Table:
    rows = {step: _imported_row(step, values, "episodes") for step, values in imported.items()}
    for episodes in checkpoints:
        step, everything = episodes.run.checkpoint_step or 0, np.arange(len(episodes.tasks))
        rows[step] = measure(
            step, episodes, quantities.of_checkpoint(episodes, outcomes), everything
        )
    columns = _columns(quantities.of_checkpoint(parent, outcomes), imported, quantities.SCORE)
    # A curve must not mix corrected rates with a judge's own.
    for name in sorted({name for episodes in checkpoints for name in episodes.frame.reviews}):
        columns[name + JUDGE_RATE] = "rate"
        for episodes in checkpoints:
            figures = rows[episodes.run.checkpoint_step or 0].figures
            if name in figures and name not in episodes.frame.reviews:
                figures[name + JUDGE_RATE] = figures.pop(name)
    return Table(columns, [rows[step] for step in sorted(rows)])


def measure(
    step: int, episodes: RunEpisodes, measured: Sequence[Quantity], places: Integers
) -> Row:
    is_counted = ~episodes.frame.unscored[places]
    missing = {q.name: np.isnan(q.values[places]) for q in measured}
    return Row(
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
    """About `size` each, so that no short last window is noisier than the rest."""
    ends = np.linspace(0, count, max(round(count / size), 1) + 1).round().astype(int).tolist()
    return [slice(start, end) for start, end in pairwise(ends) if end > start]


def windows(table: Table, episodes: RunEpisodes, outcomes: Outcomes) -> list[tuple[list[Row], Row]]:
    """Neighbouring rows, and the metrics of all their rollouts at the middle of their steps."""
    rows = [row for row in table.rows if row.figures]
    tasks = [row.tasks for row in rows if row.tasks]
    size = window_size(len(rows), float(np.median(tasks)) if tasks else math.inf)
    measured = quantities.of_rollouts(episodes, outcomes)

    def pool(members: list[Row]) -> Row:
        step = round(sum(row.step for row in members) / len(members))
        places = np.concatenate([row.places for row in members])
        if len(members) == 1:
            return members[0]
        if all(row.places.size for row in members):
            return measure(step, episodes, measured, places)
        figures = {name: _weighted_mean(members, name) for name in table.columns}
        return Row(step, None, figures, places=places)

    return [(rows[part], pool(rows[part])) for part in split_evenly(len(rows), size)]


def _weighted_mean(rows: Sequence[Row], name: str) -> Estimate:
    known = [(value, row.count or 1) for row in rows if (value := row.get(name).value) is not None]
    weight = sum(count for _, count in known)
    return Estimate(finite(sum(v * count for v, count in known) / weight) if weight else None)


def _imported_row(step: int, values: Mapping[str, float | None], count_name: str) -> Row:
    known = {name: finite(value) for name, value in values.items() if value is not None}
    figures = {name: Estimate(known.get(name)) for name in _metric_names(values)}
    return Row(step, known.get(count_name), figures)


def _metric_names(values: Mapping[str, float | None]) -> list[str]:
    beside = {name + suffix for name in values for suffix in SUFFIXES}
    return [name for name in values if name not in beside and name not in _NOT_METRICS]


def _columns(measured: Sequence[Quantity], imported: ByStep, before: str) -> dict[str, Kind]:
    """Outcomes that only the imported rows have go where the episodes' own would."""
    kinds: dict[str, Kind] = {quantity.name: quantity.kind for quantity in measured}
    fullest_first = sorted(imported.values(), key=len, reverse=True)
    names = dict.fromkeys(name for values in fullest_first for name in _metric_names(values))
    new = {name: quantities.kind_by_name(name) for name in names if name not in kinds}
    outcomes = [name for name, kind in new.items() if kind == "rate" or name.startswith("mean_")]
    order = list(kinds)
    order[order.index(before) : order.index(before)] = outcomes
    return {name: (kinds | new)[name] for name in (*order, *new)}


def annotation_curves(frame: Frame) -> Iterator[Metric]:
    """The mean of each annotation at each training step."""
    for name in sorted(frame.annotations):
        for quantity in quantities.annotation_quantities(frame, name):
            known = np.flatnonzero(~np.isnan(quantity.values + frame.train_step))
            known = known[np.argsort(frame.train_step[known], kind="stable")]
            steps, starts = np.unique(frame.train_step[known], return_index=True)
            for step, places in zip(steps.tolist(), np.split(known, starts[1:]), strict=False):
                mean = float(quantity.values[places].mean())
                value = quantity.corrected(places).value if quantity.corrected else mean
                yield Metric(quantity.name, value, int(step))
