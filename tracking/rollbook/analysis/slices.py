"""Splitting runs by a dataset column, a scenario, a difficulty or an annotation."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rollbook.analysis.summary import Summary, summarize
from rollbook.errors import InputError
from rollbook.records.annotation import PREFIX
from rollbook.records.frame import Flags, Frame
from rollbook.records.run import Run
from rollbook.store.database import Store
from rollbook.store.selection import Selection
from rollbook.store.slices import Values, read_slice_values

MAX_SLICES = 100
_SAMPLED, _NAMES_SHOWN = 200, 12


class Slicing(NamedTuple):
    by: str
    members: dict[str | None, list[Flags]]
    """For each value, and None for episodes without one: which episodes of each run have it."""
    is_of_tasks: bool
    """False if episodes of one task have different values, as with what the model did."""


class SliceSummary(NamedTuple):
    by: str
    value: str | None
    summary: Summary

    def as_dict(self) -> dict[str, Any]:
        summary, reward = self.summary, "mean_total_reward"
        low, high = summary.intervals.get(reward, (None, None))
        return {
            "by": self.by,
            "value": self.value,
            "tasks": summary.tasks,
            "mean": summary.metrics[reward],
            "low": low,
            "high": high,
            "summary": summary.metrics,
            "intervals": summary.intervals,
        }


def slice_by(store: Store, run_ids: Sequence[str], columns: Sequence[Frame], name: str) -> Slicing:
    selection = Selection(run_ids, without_trainer_eval=True)
    found = read_slice_values(store, selection, [name, PREFIX + name])
    if not (values := found.get(name) or found.get(PREFIX + name)):
        names = sliceable(store, columns, fewest=1)[:_NAMES_SHOWN]
        fix = f"use {', '.join(names)}" if names else "there is none to split by"
        raise InputError(f"--by: no episode has a column or an annotation {name!r}; {fix}")
    if (count := len(set(values.values()))) > MAX_SLICES:
        raise InputError(
            f"--by {name} has {count:,} different values, too many to say anything about each: "
            f"choose a column with at most {MAX_SLICES}"
        )
    return _split(name, values, columns)


def task_slicings(store: Store, run_ids: Sequence[str], columns: Sequence[Frame]) -> list[Slicing]:
    """Every way to split the runs' tasks into a few slices."""
    if not (names := sliceable(store, columns)):
        return []
    found = read_slice_values(store, Selection(run_ids, without_trainer_eval=True), names)
    few = {name: own for name, own in found.items() if len(set(own.values())) <= MAX_SLICES}
    slicings = (_split(name, values, columns) for name, values in few.items())
    return [slicing for slicing in slicings if slicing.is_of_tasks]


def sliceable(store: Store, columns: Sequence[Frame], fewest: int = 2) -> list[str]:
    """The columns that have a few values, each of them repeated, in a sample of the episodes."""
    ids = np.concatenate([own.ids for own in columns])
    sample = np.random.default_rng(0).permutation(ids)[:_SAMPLED].tolist()
    found = read_slice_values(store, Selection.of_ids(sample))
    counts = {name: len(set(values.values())) for name, values in found.items()}
    return sorted(n for n, count in counts.items() if fewest <= count <= max(len(found[n]) / 3, 2))


def summarize_slices(store: Store, run: Run, columns: Frame, by: str) -> list[SliceSummary]:
    return [
        SliceSummary(by, value, summarize(columns.take(chosen), run.env_traits, every_k=False))
        for value, [chosen] in slice_by(store, [run.run_id], [columns], by).members.items()
    ]


def _split(name: str, values: Values, columns: Sequence[Frame]) -> Slicing:
    pairs = [list(zip(own.ids.tolist(), own.tasks.tolist(), strict=True)) for own in columns]
    of_task = defaultdict(set)
    for episode_id, task in (pair for own in pairs for pair in own):
        if episode_id in values:
            of_task[task].add(values[episode_id])
    is_of_tasks = all(len(own) == 1 for own in of_task.values())
    # A task's value then holds for its other episodes, so one annotated run is enough.
    shared = {task: min(own) for task, own in of_task.items() if is_of_tasks}
    found = [
        np.array([values.get(at, shared.get(task)) for at, task in own], dtype=np.object_)
        for own in pairs
    ]
    distinct = sorted({value for own in found for value in own.tolist()}, key=_natural_order)
    members = {value: [np.equal(own, value) for own in found] for value in distinct}
    return Slicing(name, members, is_of_tasks)


def _natural_order(value: str | None) -> tuple[bool, list[str]]:
    """So that `level 2` comes before `level 10`."""
    return value is None, [re.sub(r"\d+", lambda digits: digits[0].zfill(20), value or "")]
