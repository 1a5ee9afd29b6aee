"""A run together with its checkpoints, which are exported and deleted with it."""

from collections.abc import Sequence

from sqlalchemy import Column, select

from rollbook.records.run import Run
from rollbook.store import tables
from rollbook.store.database import Store
from rollbook.store.runs import list_runs


def with_checkpoints(store: Store, run: Run) -> list[Run]:
    """The run, then every evaluation under it by rising step, repeated ones too."""
    children = list_runs(store, tables.runs.c.parent_run_id == run.run_id)
    return [run, *sorted(children, key=lambda one: (one.checkpoint_step or 0, one.created_at))]


def term_names(store: Store, runs: Sequence[Run]) -> list[str]:
    return _names(store, runs, tables.terms.c.term)


def outcome_names(store: Store, runs: Sequence[Run]) -> list[str]:
    return _names(store, runs, tables.outcomes.c.name)


def _names(store: Store, runs: Sequence[Run], column: Column[str]) -> list[str]:
    episodes = tables.episodes
    chosen = (episodes.c.run_id.in_([run.run_id for run in runs]), ~episodes.c.superseded)
    with store.reading() as connection:
        return sorted(connection.scalars(select(column).join(episodes).where(*chosen).distinct()))
