"""Splitting stored runs by a dataset column, a scenario, a difficulty or an annotation."""

from collections.abc import Sequence

import numpy as np

from rollbook.analysis.slices import SliceSummary, Slicing, split_by
from rollbook.analysis.summary import summarize
from rollbook.errors import InputError
from rollbook.records.annotation import PREFIX
from rollbook.records.frame import Frame
from rollbook.records.run import Run
from rollbook.store.database import Store
from rollbook.store.reader import read_slice_values
from rollbook.store.selection import Selection

MAX_SLICES = 100
_SAMPLED, _NAMES_SHOWN = 200, 12


def slice_by(store: Store, run_ids: Sequence[str], frame: Sequence[Frame], name: str) -> Slicing:
    selection = Selection(run_ids, without_trainer_eval=True)
    found = read_slice_values(store, selection, [name, PREFIX + name])
    if not (values := found.get(name) or found.get(PREFIX + name)):
        names = sliceable(store, frame, fewest=1)[:_NAMES_SHOWN]
        fix = f"use {', '.join(names)}" if names else "there is none to split by"
        raise InputError(f"--by: no episode has a column or an annotation {name!r}; {fix}")
    if (count := len(set(values.values()))) > MAX_SLICES:
        raise InputError(
            f"--by {name} has {count:,} different values, too many to say anything about each: "
            f"choose a column with at most {MAX_SLICES}"
        )
    return split_by(name, values, frame)


def task_slicings(store: Store, run_ids: Sequence[str], frame: Sequence[Frame]) -> list[Slicing]:
    """Every way to split the runs' tasks into a few slices."""
    if not (names := sliceable(store, frame)):
        return []
    found = read_slice_values(store, Selection(run_ids, without_trainer_eval=True), names)
    few = {name: own for name, own in found.items() if len(set(own.values())) <= MAX_SLICES}
    slicings = (split_by(name, values, frame) for name, values in few.items())
    return [slicing for slicing in slicings if slicing.is_of_tasks]


def sliceable(store: Store, frame: Sequence[Frame], fewest: int = 2) -> list[str]:
    """The columns that have a few values, each of them repeated, in a sample of the episodes."""
    ids = np.concatenate([own.ids for own in frame])
    sample = np.random.default_rng(0).permutation(ids)[:_SAMPLED].tolist()
    found = read_slice_values(store, Selection.of_ids(sample))
    counts = {name: len(set(values.values())) for name, values in found.items()}
    return sorted(n for n, count in counts.items() if fewest <= count <= max(len(found[n]) / 3, 2))


def summarize_slices(store: Store, run: Run, frame: Frame, by: str) -> list[SliceSummary]:
    return [
        SliceSummary(by, value, summarize(frame.take(chosen), run.env_traits, every_k=False))
        for value, [chosen] in slice_by(store, [run.run_id], [frame], by).members.items()
    ]
