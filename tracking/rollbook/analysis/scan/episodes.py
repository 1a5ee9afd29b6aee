"""The episodes that a scan looks along, as columns."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rollbook.analysis.changes import Timeline
from rollbook.analysis.scan.results import Axis
from rollbook.errors import InputError
from rollbook.records.frame import Flags, Floats, Integers, numbered
from rollbook.records.run import Run
from rollbook.store import reader
from rollbook.store.database import Store
from rollbook.store.runs import list_checkpoints
from rollbook.store.selection import Selection


class Episodes(NamedTuple):
    ids: Integers
    steps: Integers
    tasks: Integers
    clusters: Integers
    """The same for the episodes of one group, or without groups of one task at one step."""
    has_group: Flags
    reward: Floats
    success: Floats
    weight: Floats
    """What is compared within a group: the trainer's own advantage, or else the reward."""

    def take(self, chosen: Integers | Flags) -> "Episodes":
        return Episodes._make(column[chosen] for column in self)

    def timeline(self) -> Timeline:
        return Timeline(self.steps, self.clusters, self.tasks)


class Scope(NamedTuple):
    runs: Sequence[Run]
    along: Axis
    selection: Selection
    episodes: Episodes
    total: int
    """With those that errored or have no step."""
    error_count: int


def read_scope(store: Store, runs: Sequence[Run]) -> Scope:
    """Two runs, or else one run's training steps, or else its checkpoints."""
    if len(runs) == 2:
        sides = [_last_checkpoint(store, run) for run in runs]
        if sides[0].run_id == sides[1].run_id:
            raise InputError(f"both runs are {sides[0].name!r}: name two, or only one training")
        return _read(store, sides, "run")
    own = _read(store, runs, "train_step")
    if len(np.unique(own.episodes.steps)) > 1:
        return own
    checkpoints = list_checkpoints(store, runs[0])
    is_more = len(checkpoints) > bool(own.total)
    return _read(store, checkpoints, "checkpoint_step") if is_more else own


def _last_checkpoint(store: Store, run: Run) -> Run:
    finished = [each for each in list_checkpoints(store, run) if each.status == "finished"]
    return finished[-1] if finished else run


def _read(store: Store, runs: Sequence[Run], along: Axis) -> Scope:
    parts = []
    for index, run in enumerate(runs):
        selection = Selection.for_metrics(run.run_id)
        columns = reader.read_frame(store, selection)
        step = index if along == "run" else run.checkpoint_step
        steps = columns.train_step if along == "train_step" else np.full(len(columns.ids), step)
        keys = steps, np.nan_to_num(columns.train_step), columns.tasks, columns.group
        values = columns.reward, columns.success, columns.advantage
        parts.append((columns.ids, columns.errored, *keys, *values))
    ids, errored, steps, updates, tasks, groups, reward, success, advantage = map(
        np.concatenate, zip(*parts, strict=True)
    )
    is_kept, steps = ~errored & ~np.isnan(steps), np.nan_to_num(steps).astype(np.int64)
    has_group = np.array([group is not None for group in groups], dtype=np.bool_)
    names = numbered(np.where(has_group, groups, tasks))[1]
    rows = np.column_stack([steps, updates, has_group, names])
    clusters = np.unique(rows, axis=0, return_inverse=True)[1].ravel()
    is_compared = has_group & ~np.isnan(reward)
    has_advantages = is_compared.any() and not np.isnan(advantage[is_compared]).any()
    weight = advantage if has_advantages else reward
    episodes = Episodes(
        ids, steps, numbered(tasks)[1], clusters, has_group, reward, success, weight
    )

    run_ids = [run.run_id for run in runs]
    selection = Selection(run_ids, without_trainer_eval=True, statuses=("ok", "truncated"))
    if along == "train_step" and is_kept.any():
        first, last = int(steps[is_kept].min()), int(steps[is_kept].max())
        selection = replace(selection, train_steps=(first, last))
    return Scope(runs, along, selection, episodes.take(is_kept), len(ids), int(errored.sum()))
