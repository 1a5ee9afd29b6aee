"""Which two episodes of a task show how its runs differ."""

import numpy as np

from rollbook.analysis.comparison.breakdown import TaskDifference
from rollbook.analysis.comparison.sides import SUCCESS, Measure, Side
from rollbook.records.run import Run
from rollbook.store.database import Store
from rollbook.store.reader import read_frame
from rollbook.store.selection import Selection

_LOOKED_AT = 500


def typical_pair(store: Store, run: Run, measure: Measure, task: TaskDifference) -> tuple[int, int]:
    """An episode id of the baseline, and one of the candidate.

    They differ in the deciding metric the way that the task's means do. Of such pairs, those with
    the same seed and place among the samples come first, and then those nearest to the means' gap.
    """
    if measure.pass_rate:  # which no single episode has
        measure = Measure(SUCCESS, is_flag=True, lower_is_better=False)
    before, after = (
        Side(run, "", read_frame(store, Selection.of_ids(ids[:_LOOKED_AT])))
        for ids in (task.baseline_episodes, task.candidate_episodes)
    )
    with np.errstate(all="ignore"):
        gaps = np.subtract.outer(after.measured(measure), before.measured(measure)).T
        is_contrary = np.sign(gaps) != np.sign(task.difference or 0)
        distance = np.abs(gaps - (task.difference or 0))
    seeds = np.subtract.outer(before.columns.seeds, after.columns.seeds)
    is_mixed = ~np.eye(*gaps.shape, dtype=np.bool_) | (np.nan_to_num(seeds) != 0)
    best = np.lexsort([key.ravel() for key in (distance, is_mixed, is_contrary)])[0]
    left, right = np.unravel_index(best, gaps.shape)
    return int(before.columns.ids[left]), int(after.columns.ids[right])
