"""Whole episodes into the store and out of it. `add_episodes` is the one way in."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Self

from sqlalchemy import ColumnElement, and_, select, update

from rollbook.records.episode import Episode
from rollbook.records.run import Run, now
from rollbook.store import bulk, schema, tables
from rollbook.store.database import RunDeletedError, Store
from rollbook.store.derived import TOOL_CALL_COLUMNS, Derived, Totals
from rollbook.store.encoding import number_columns
from rollbook.store.first_prompts import HASH_COLUMNS, prompt_hashes
from rollbook.store.rows import COLUMNS, Rows, from_rows, read_rows, shared_texts_of, to_rows
from rollbook.store.selection import Selection
from rollbook.store.shared_texts import add_texts

_READ_AT_ONCE = 200
_WRITTEN = {table: ("episode_id", *columns) for table, columns in COLUMNS.items()} | {
    tables.episodes: (
        *("episode_id", "run_id", "position", "superseded"),
        *HASH_COLUMNS,
        *COLUMNS[tables.episodes],
        *Totals._fields,
    ),
    tables.details: ("episode_id", *COLUMNS[tables.details], "conversation"),
    tables.tool_calls: ("episode_id", *TOOL_CALL_COLUMNS),
}

PLAN_ORDER = (tables.episodes.c.position, tables.episodes.c.episode_id)


def of_run(run_id: str) -> ColumnElement[bool]:
    """The episodes that count for a run."""
    return and_(tables.episodes.c.run_id == run_id, ~tables.episodes.c.superseded)


class EncodedEpisode(NamedTuple):
    """An episode that is ready to be stored. It pickles many times faster than the record."""

    hashes: tuple[int, int]
    rows: Rows
    derived: Derived
    shared_texts: dict[str, str]

    @classmethod
    def of(cls, episode: Episode) -> Self:
        return cls(prompt_hashes(episode), *to_rows(episode))

    def decode(self) -> Episode:
        return from_rows(self.rows, self.shared_texts)


def add_episodes(
    store: Store, run_id: str, episodes: Sequence[tuple[int | None, Episode | EncodedEpisode]]
) -> list[int]:
    """Store episodes, each after its position in the run's plan, and return their ids."""
    if not episodes:
        return []
    # Before the transaction, so that other writers wait only for the database's own work.
    encoded = []
    shared_texts: dict[str, str] = {}
    for position, episode in episodes:
        own = EncodedEpisode.of(episode) if isinstance(episode, Episode) else episode
        hashes, ([head], [details], *parts), derived, shared = own
        head = (run_id, position, False, *hashes, *head, *derived.totals)
        encoded.append(([head], [(*details, derived.conversation)], *parts, derived.tool_calls))
        shared_texts |= shared
    by_table = zip(_WRITTEN.items(), zip(*encoded, strict=True), strict=True)
    with store.writing() as connection:
        add_texts(connection, shared_texts)
        ids = bulk.new_episode_ids(connection, len(episodes))
        for (table, columns), by_episode in by_table:
            numbered = [
                (episode_id, *row)
                for episode_id, rows in zip(ids, by_episode, strict=True)
                for row in rows
            ]
            bulk.insert(connection, table, columns, numbered)
    return ids


def supersede_episodes(store: Store, episode_ids: Sequence[int]) -> None:
    """Keep these episodes, but out of the views and of every metric."""
    chosen = Selection.of_ids(episode_ids).condition()
    with store.writing() as connection:
        connection.execute(update(tables.episodes).where(chosen).values(superseded=True))


def load_episodes(store: Store, ids: Sequence[int]) -> Iterator[tuple[int, Episode]]:
    for start in range(0, len(ids), _READ_AT_ONCE):
        chunk = ids[start : start + _READ_AT_ONCE]
        with store.reading() as connection:
            is_old = not schema.has_conversations(connection)
            found = {table: read_rows(connection, table, chunk, is_old) for table in COLUMNS}
            shared_texts = shared_texts_of(connection, found[tables.details])
        for episode_id in chunk:
            if not found[tables.episodes].get(episode_id):
                raise RunDeletedError(f"the run of episode {episode_id} was deleted")
            yield episode_id, from_rows([rows[episode_id] for rows in found.values()], shared_texts)


def set_success(
    store: Store, run: Run, flags: Mapping[int, bool | None], keep_as: str | None
) -> None:
    """Give episodes other success flags, and their run its parameters and provenance.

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
