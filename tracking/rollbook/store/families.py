"""A run together with its checkpoints, which are exported and deleted with it."""

from collections.abc import Sequence

from rollbook.records.run import Run
from rollbook.store import reader, tables
from rollbook.store.database import Store
from rollbook.store.runs import list_runs
from rollbook.store.selection import Selection


def with_checkpoints(store: Store, run: Run) -> list[Run]:
    """The run, then every evaluation under it in order of step, including repeated ones."""
    children = list_runs(store, tables.runs.c.parent_run_id == run.run_id)
    return [run, *sorted(children, key=lambda one: (one.checkpoint_step or 0, one.created_at))]


def term_names(store: Store, runs: Sequence[Run]) -> list[str]:
    return reader.read_term_names(store, Selection([run.run_id for run in runs]))


def outcome_names(store: Store, runs: Sequence[Run]) -> list[str]:
    return sorted(reader.read_outcome_names(store, Selection([run.run_id for run in runs])))
