"""The one way to read episodes: as columns, or whole."""

from array import array
from collections.abc import Iterator

from sqlalchemy import select

from rollbook.errors import InputError
from rollbook.records.episode import Episode
from rollbook.store import tables
from rollbook.store.columns import EpisodeColumns, read_run_columns
from rollbook.store.database import Store
from rollbook.store.episodes import PLAN_ORDER, load_episodes, of_run
from rollbook.store.selection import Selection


def read_columns(store: Store, selection: Selection, *, with_terms: bool = True) -> EpisodeColumns:
    [run_id] = selection.run_ids
    return read_run_columns(store, run_id, selection.train_steps, with_terms=with_terms)


def read_episodes(store: Store, selection: Selection) -> Iterator[tuple[int, Episode]]:
    """Each after its id, in the order of the run's plan, and a few in memory at a time."""
    ids = selection.episode_ids
    if ids is None:
        [run_id] = selection.run_ids
        query = select(tables.episodes.c.episode_id).where(of_run(run_id)).order_by(*PLAN_ORDER)
        with store.reading() as connection:
            ids = array("q", connection.scalars(query))  # 8 bytes an episode
    yield from load_episodes(store, ids)


def find_episode(store: Store, run_id: str, episode_id: int) -> Episode:
    """An episode of a run, or of one of its checkpoints."""
    column = tables.episodes.c.episode_id
    query = select(*tables.runs.c["run_id", "parent_run_id"]).join(tables.episodes)
    with store.reading() as connection:
        owners = connection.execute(query.where(column == episode_id)).first()
    if owners is None:
        raise InputError(f"there is no episode {episode_id}: 'rollbook show {run_id}' lists them")
    if run_id not in owners:
        raise InputError(
            f"episode {episode_id} belongs to run {owners.run_id}: name that run, or take an id "
            f"from 'rollbook show {run_id}'"
        )
    return next(read_episodes(store, Selection.of_ids([episode_id])))[1]
