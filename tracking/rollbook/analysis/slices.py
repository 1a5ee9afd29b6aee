"""Splitting episodes into slices, by a value that each has."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rollbook.analysis.summary import Summary
from rollbook.records.frame import Flags, Frame
from rollbook.text import one_line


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


def split_by(name: str, values: Mapping[int, str], frame: Sequence[Frame]) -> Slicing:
    pairs = [list(zip(own.ids.tolist(), own.tasks.tolist(), strict=True)) for own in frame]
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
    """A sort key under which `level 2` comes before `level 10`."""
    return value is None, [re.sub(r"\d+", lambda digits: digits[0].zfill(20), value or "")]


def slice_name(value: str | None) -> str:
    return "(missing)" if value is None else one_line(value, 40) or "(empty)"
