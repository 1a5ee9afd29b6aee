"""Putting the runs of one source into the store: all of them, or none."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import count
from typing import NamedTuple

from rollbook.analysis.summary import Summary
from rollbook.errors import InputError, RollbookError
from rollbook.formats.hashing import short_id
from rollbook.importing.staging import Staged
from rollbook.records.run import Run
from rollbook.runs.writer import RunWriter
from rollbook.settings import Home
from rollbook.store import runs
from rollbook.store.annotations import add_annotations
from rollbook.store.database import Store
from rollbook.store.deletion import roll_back_run

# In a run's provenance until its last write, so that the next import knows a killed one.
_UNFINISHED = "unfinished_import"
_METRICS_AT_ONCE = 2000


class Placed(NamedTuple):
    """A staged run, and the record that it has or will have in the store."""

    staged: Staged
    run: Run
    is_new: bool


def place(
    records: Sequence[tuple[Staged, Run]], store: Store | None, *, is_relabelled: bool
) -> list[Placed]:
    """Give each run its id, and see whether the store has it. Under another label it is new."""

    def stored(*ids: str | None) -> Iterator[Run]:
        for run_id in filter(None, ids):
            if (run := store and _stored(store, run_id)) and _UNFINISHED not in run.provenance:
                yield run

    placed: dict[object, Placed] = {}
    for staged, run in records:
        parent = placed.get(staged.draft.parent)
        run_id, copy_id = staged.run_id, short_id(staged.run_id, run.label)
        if parent:
            is_copy = parent.run.run_id != parent.staged.run_id
            known = [] if parent.is_new else list(stored(copy_id if is_copy else run_id))
            # An exported checkpoint may be here already, on its own under another parent.
            is_copy = is_copy or (not known and any(stored(run_id)))
        else:
            candidates = list(stored(run_id, staged.draft.origin_id, copy_id))
            known = [one for one in candidates if one.label == run.label or not is_relabelled]
            is_copy = bool(candidates)
        ids = {
            "run_id": copy_id if is_copy else run_id,
            "parent_run_id": parent and parent.run.run_id,
        }
        known = known or list(stored(copy_id) if parent and is_copy else ())
        record = known[0] if known else run.model_copy(update=ids)
        placed[staged.draft] = Placed(staged, record, is_new=not known)
    return list(placed.values())


def _stored(store: Store, run_id: str) -> Run | None:
    with suppress(InputError):
        run = runs.find_run(store, run_id)
        return run if run.run_id == run_id else None
    return None


class Writer:
    def __init__(self, home: Home, tick: Callable[[int], object]) -> None:
        self._home, self._tick = home, tick
        self._begun: list[Run] = []
        self.written: dict[str, tuple[Run, Summary]] = {}

    def write(self, placed: Sequence[Placed]) -> None:
        new = [one for one in placed if one.is_new]
        with Store(self._home, write=True) as store:
            for one in new:
                _clear_killed(store, one.run.run_id)
            try:
                for one in new:
                    if one.run.run_id not in self.written:
                        self._write(one, new)
            except BaseException:
                with suppress(RollbookError):  # then the next import clears them
                    for run in reversed(self._begun):
                        roll_back_run(store, run.run_id)
                raise

    def _write(self, placed: Placed, others: Sequence[Placed]) -> None:
        """A parent ends after its checkpoints, so that one which is finished has them all."""
        staged, record, _ = placed
        unfinished = {
            "status": "running",
            "finished_at": None,
            "provenance": record.provenance | {_UNFINISHED: True},
        }
        with RunWriter(record.model_copy(update=unfinished), self._home, imported=True) as writer:
            self._begun.append(writer.run)
            run = record.model_copy(update={"parent_run_id": writer.run.parent_run_id})
            positions = count()
            for batch in staged.batches():
                placed_batch = [(next(positions), episode) for episode in batch]
                ids = zip(writer.add(placed_batch), placed_batch, strict=True)
                known = staged.draft.annotations
                added = [(own, one) for own, (at, _) in ids for one in known.get(at, ())]
                add_annotations(writer.store, added)
                self._tick(len(batch))
            metrics = staged.draft.metrics
            for start in range(0, len(metrics), _METRICS_AT_ONCE):
                writer.log_metrics(metrics[start : start + _METRICS_AT_ONCE])
            for other in others:
                if other.run.parent_run_id == run.run_id:
                    self._write(other, others)
            # An exported parent already has its checkpoints' metrics.
            has_parent = any(other.run.run_id == run.parent_run_id for other in others)
            writer.finish(run, update_parent=not (staged.draft.is_export and has_parent))
        self.written[run.run_id] = run, writer.result.summary


def _clear_killed(store: Store, run_id: str) -> None:
    run = _stored(store, run_id)
    if run and run.status == "running":
        raise InputError(f"another process is importing this as run {run_id}: let it finish")
    if run and _UNFINISHED in run.provenance:
        roll_back_run(store, run.run_id)
