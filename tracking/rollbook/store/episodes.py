"""Writing and reading whole episodes. Every new episode goes through `add_episodes`."""

from collections.abc import Iterator, Mapping, Sequence

from sqlalchemy import ColumnElement, Connection, and_, select, update

from rollbook.records.episode import Episode
from rollbook.records.run import Run, now
from rollbook.store import bulk, tables
from rollbook.store.database import RunDeletedError, Store
from rollbook.store.encoding import number_columns
from rollbook.store.rows import READ, WRITTEN, from_rows
from rollbook.store.rows import EncodedEpisode as EncodedEpisode
from rollbook.store.selection import Selection
from rollbook.store.transcript import add_texts, read_texts

_READ_AT_ONCE = 200

PLAN_ORDER = (tables.episodes.c.position, tables.episodes.c.episode_id)


def of_run(run_id: str) -> ColumnElement[bool]:
    """The episodes that count for a run."""
    return and_(tables.episodes.c.run_id == run_id, ~tables.episodes.c.superseded)


def add_episodes(
    store: Store, run_id: str, episodes: Sequence[tuple[int | None, Episode | EncodedEpisode]]
) -> list[int]:
    """Store (position in the run's plan, episode) pairs, and return the episodes' ids."""
    if not episodes:
        return []
    # Encode before the transaction, so that other writers wait only for the database's own work.
    encoded = [EncodedEpisode.of(one) if isinstance(one, Episode) else one for _, one in episodes]
    with store.writing() as connection:
        ids = bulk.new_episode_ids(connection, len(episodes))
        heads = [
            (episode_id, run_id, position, False, *own.rows[0][0])
            for episode_id, (position, _), own in zip(ids, episodes, encoded, strict=True)
        ]
        columns = ("episode_id", "run_id", "position", "superseded", *WRITTEN[tables.episodes])
        bulk.insert(connection, tables.episodes, columns, heads)
        insert_parts(connection, ids, encoded)
    return ids


def insert_parts(
    connection: Connection, ids: Sequence[int], encoded: Sequence[EncodedEpisode]
) -> None:
    """Insert the episodes' rows of every table except `tables.episodes`."""
    add_texts(connection, {key: text for one in encoded for key, text in one.shared_texts.items()})
    for number, (table, columns) in enumerate(WRITTEN.items()):
        if table is not tables.episodes:
            rows = [
                (episode_id, *row)
                for episode_id, own in zip(ids, encoded, strict=True)
                for row in own.rows[number]
            ]
            bulk.insert(connection, table, ("episode_id", *columns), rows)


def supersede_episodes(store: Store, episode_ids: Sequence[int]) -> None:
    """Exclude these episodes from the views and the metrics, without deleting them."""
    chosen = Selection.of_ids(episode_ids).condition()
    with store.writing() as connection:
        connection.execute(update(tables.episodes).where(chosen).values(superseded=True))


def load_episodes(store: Store, ids: Sequence[int]) -> Iterator[tuple[int, Episode]]:
    for start in range(0, len(ids), _READ_AT_ONCE):
        chunk = ids[start : start + _READ_AT_ONCE]
        with store.reading() as connection:
            rows, shared_texts = read_rows(connection, chunk)
        for episode_id in chunk:
            if episode_id not in rows:
                raise RunDeletedError(f"the run of episode {episode_id} was deleted")
            yield episode_id, from_rows(rows[episode_id], shared_texts)


def read_rows(
    connection: Connection, ids: Sequence[int]
) -> tuple[dict[int, list[Sequence[bulk.Row]]], dict[str, str]]:
    """Each episode's rows of the tables of `READ`, and the shared texts that they name."""
    found = [bulk.rows_by_episode(connection, *item, ids) for item in READ.items()]
    heads, details, *_, media = found
    keys = {key for [row] in details.values() for key in row[1:3] if key}
    keys |= {key for rows in media.values() for [key] in rows}
    return {at: [rows.get(at, ()) for rows in found] for at in heads}, read_texts(connection, keys)


def set_success(
    store: Store, run: Run, flags: Mapping[int, bool | None], keep_as: str | None
) -> None:
    """Replace episodes' success flags, and store the run's parameters and provenance.

    With `keep_as`, the flags that they had become annotations of that name.
    """
    episodes, stamp = tables.episodes, now()
    with store.writing() as connection:
        if keep_as:
            query = select(episodes.c.episode_id, episodes.c.success).where(of_run(run.run_id))
            kept = [
                {"episode_id": episode_id, "name": keep_as, "source": "reward", "created_at": stamp}
                | number_columns("value", flag)
                for episode_id, flag in connection.execute(query)
                if flag is not None and episode_id in flags
            ]
            if kept:
                connection.execute(tables.annotations.insert(), kept)
        bulk.update(connection, episodes, "success = ?", [(f, at) for at, f in flags.items()])
        changes = run.model_dump(include={"params", "provenance"})
        connection.execute(
            update(tables.runs).where(tables.runs.c.run_id == run.run_id).values(changes)
        )
