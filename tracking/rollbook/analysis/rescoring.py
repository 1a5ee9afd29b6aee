"""Stored rewards against those of another reward function."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rollbook.analysis import estimates
from rollbook.analysis.audit.pairs import per_cell, ranks
from rollbook.analysis.estimates import Estimate
from rollbook.analysis.summary import counted_reward
from rollbook.records.annotation import PREFIX
from rollbook.records.frame import numbered
from rollbook.records.run import Run
from rollbook.store import reader
from rollbook.store.database import Store
from rollbook.store.selection import Selection

_SHOWN = 5


class Changed(NamedTuple):
    episode_id: int
    task: str
    before: float
    after: float


class Rescored(NamedTuple):
    """One run. The means are over the episodes that were rescored, and follow the summary's rule
    for those without a score."""

    run: Run
    episode_count: int
    recovered_count: int
    """Episodes that had no reward, and have one now."""
    mean_before: Estimate
    mean_after: Estimate
    changed_count: int
    changed_most: tuple[Changed, ...]
    group_count: int
    """Groups, or else tasks, that have two episodes to rank."""
    groups_changed: int


def compare_rewards(store: Store, runs: Sequence[Run], name: str) -> list[Rescored]:
    return [found for run in runs if (found := _of_run(store, run, name))]


@np.errstate(over="ignore")
def _of_run(store: Store, run: Run, name: str) -> Rescored | None:
    selection = Selection.for_metrics(run.run_id)
    columns = reader.read_frame(store, selection)
    if (after := columns.outcomes.get(PREFIX + name)) is None:
        return None
    before, tasks = columns.reward, numbered(columns.tasks)[1]
    is_new, has_both = ~np.isnan(after), ~np.isnan(after) & ~np.isnan(before)
    failed = columns.failed_rescorings.get(PREFIX + name, np.zeros_like(is_new))
    counted = is_new | failed
    old = counted_reward(before[counted], columns.unscored[counted], columns.has_negative_reward)
    new = counted_reward(after[counted], failed[counted])
    gaps = np.where(has_both & ~np.isclose(after, before, 1e-6, 1e-9), np.abs(after - before), 0)
    keys = zip(columns.train_step.tolist(), columns.group, tasks.tolist(), strict=True)
    cells = numbered(np.array(list(map(repr, keys)), dtype=np.object_)[has_both])[1]
    moved = ranks(before[has_both], cells) != ranks(after[has_both], cells)
    return Rescored(
        run=run,
        episode_count=int(counted.sum()),
        recovered_count=int(np.sum(is_new & ~has_both)),
        mean_before=estimates.estimate(old, tasks[counted]),
        mean_after=estimates.estimate(new, tasks[counted]),
        changed_count=int(np.count_nonzero(gaps)),
        changed_most=tuple(
            Changed(int(columns.ids[at]), columns.tasks[at], float(before[at]), float(after[at]))
            for at in np.argsort(-gaps, kind="stable")[:_SHOWN]
            if gaps[at]
        ),
        group_count=int(np.sum(per_cell(cells) > 1)),
        groups_changed=int(np.count_nonzero(per_cell(cells, moved))),
    )
