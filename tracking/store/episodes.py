"""Episodes into the store and out of it. `add_episodes` is the one way in."""

from array import array
from collections.abc import Iterator, Sequence

from sqlalchemy import ColumnElement, and_, select, update

from tracking.episode import Episode
from tracking.errors import InputError
from tracking.store import bulk, tables
from tracking.store.database import Store
from tracking.store.first_prompts import HASH_COLUMNS, prompt_hashes
from tracking.store.rows import COLUMNS, from_rows, to_rows

_READ_AT_ONCE = 200
_WRITTEN = {table: ("episode_id", *columns) for table, columns in COLUMNS.items()} | {
    tables.episodes: (
        *("episode_id", "run_id", "position", "superseded"),
        *HASH_COLUMNS,
        *COLUMNS[tables.episodes],
    )
}

PLAN_ORDER = (tables.episodes.c.position, tables.episodes.c.episode_id)


def of_run(run_id: str) -> ColumnElement[bool]:
    """The episodes that count for a run."""
    return and_(tables.episodes.c.run_id == run_id, ~tables.episodes.c.superseded)


def add_episodes(
    store: Store, run_id: str, episodes: Sequence[tuple[int | None, Episode]]
) -> list[int]:
    """Store episodes, each after its position in the run's plan, and return their ids."""
    if not episodes:
        return []
    # Before the transaction, so that other writers wait only for the database's own work.
    heads, *parts = zip(*(to_rows(episode) for _, episode in episodes), strict=True)
    heads = tuple(
        [(run_id, position, False, *prompt_hashes(episode), *head)]
        for (position, episode), [head] in zip(episodes, heads, strict=True)
    )
    with store.writing() as connection:
        ids = bulk.new_episode_ids(connection, len(episodes))
        for (table, columns), by_episode in zip(_WRITTEN.items(), (heads, *parts), strict=True):
            numbered = [
                (episode_id, *row)
                for episode_id, rows in zip(ids, by_episode, strict=True)
                for row in rows
            ]
            bulk.insert(connection, table, columns, numbered)
    return ids


def supersede_episodes(store: Store, episode_ids: Sequence[int]) -> None:
    """Keep these episodes, but out of the views and of every figure."""
    chosen = tables.episodes.c.episode_id.in_(episode_ids)
    with store.writing() as connection:
        connection.execute(update(tables.episodes).where(chosen).values(superseded=True))


def iter_episodes(store: Store, run_id: str) -> Iterator[tuple[int, Episode]]:
    """A run's episodes with their ids, in the order of its plan, a few in memory at a time."""
    query = select(tables.episodes.c.episode_id).where(of_run(run_id)).order_by(*PLAN_ORDER)
    with store.reading() as connection:
        ids = array("q", connection.scalars(query))  # 8 bytes an episode
    yield from read_episodes(store, ids)


def read_episodes(store: Store, ids: Sequence[int]) -> Iterator[tuple[int, Episode]]:
    for start in range(0, len(ids), _READ_AT_ONCE):
        chunk = ids[start : start + _READ_AT_ONCE]
        with store.reading() as connection:
            found = [bulk.rows_by_episode(connection, *layout, chunk) for layout in COLUMNS.items()]
        for episode_id in chunk:
            yield episode_id, from_rows([rows[episode_id] for rows in found])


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
    return next(read_episodes(store, [episode_id]))[1]
