"""Bulk reads and writes that bypass SQLAlchemy's types, as encoded tuples or NumPy arrays."""

import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import compress
from typing import Any, cast

import numpy as np
from sqlalchemy import Connection, Select, Table

from rollbook.records.frame import Floats, Integers, Texts
from rollbook.records.values import unescape
from rollbook.store import tables

Row = tuple[Any, ...]


def new_episode_ids(connection: Connection, count: int) -> list[int]:
    """Rising ids that no episode has had. Call it in the transaction that uses them."""
    table = tables.episodes.name
    if connection.dialect.name == "postgresql":
        query = (
            f"SELECT nextval(pg_get_serial_sequence('{table}', 'episode_id')) "
            "FROM generate_series(1, %s)"
        )
        return sorted(connection.exec_driver_sql(query, (count,)).scalars())
    # A SQLite writer locks the whole database, and inserting a higher id advances the sequence.
    query = f"SELECT seq FROM sqlite_sequence WHERE name = '{table}'"
    [last] = _sqlite(connection).execute(query).fetchone() or [0]
    return list(range(last + 1, last + 1 + count))


def insert(connection: Connection, table: Table, columns: tuple[str, ...], rows: list[Row]) -> None:
    """Insert rows. Columns that are null in every row are left out, since nulls are slow to
    bind."""
    if not rows:
        return
    values = list(zip(*rows, strict=True))
    is_used = [one[0] is not None or one.count(None) < len(rows) for one in values]
    statement = _insert_sql(table, tuple(compress(columns, is_used)), _mark(connection))
    _for_each(connection, statement, list(zip(*compress(values, is_used), strict=True)))


def update(connection: Connection, table: Table, assignments: str, rows: list[Row]) -> None:
    """Each row has a value for each `?` in the assignments, and then its `episode_id`."""
    statement = f"UPDATE {table.name} SET {assignments} WHERE episode_id = ?"
    _for_each(connection, statement.replace("?", _mark(connection)), rows)


def rows_by_episode(
    connection: Connection,
    table: Table,
    columns: Sequence[str],
    ids: Sequence[int],
) -> dict[int, list[Row]]:
    chosen = f"episode_id IN ({', '.join([_mark(connection)] * len(ids))})"
    if connection.dialect.name == "postgresql":
        # Without the range, it would read all of a table that it has not yet analysed.
        chosen += f" AND episode_id BETWEEN {min(ids):d} AND {max(ids):d}"
    query = (
        f"SELECT episode_id, {_quoted(columns)} FROM {table.name} WHERE {chosen} "
        f"ORDER BY {_quoted(table.primary_key.columns.keys())}"
    )
    grouped = defaultdict(list)
    with connection.exec_driver_sql(query, tuple(ids)) as result:
        for row in result.cursor.fetchall():
            grouped[row[0]].append(row[1:])
    return grouped


def _for_each(connection: Connection, statement: str, rows: list[Row]) -> None:
    if connection.dialect.name == "sqlite":
        _sqlite(connection).executemany(statement, rows)
    else:
        connection.exec_driver_sql(statement, rows)


def _sqlite(connection: Connection) -> sqlite3.Connection:
    """The raw connection. For one episode, SQLAlchemy's overhead would exceed SQLite's own work."""
    return cast(sqlite3.Connection, connection.connection.dbapi_connection)


@lru_cache(maxsize=256)
def _insert_sql(table: Table, columns: tuple[str, ...], mark: str) -> str:
    marks = ", ".join([mark] * len(columns))
    return f"INSERT INTO {table.name} ({_quoted(columns)}) VALUES ({marks})"


def _mark(connection: Connection) -> str:
    return "?" if connection.dialect.paramstyle == "qmark" else "%s"


def _quoted(columns: Sequence[str]) -> str:
    return ", ".join(f'"{name}"' for name in columns)


def fetch(connection: Connection, query: Select[*tuple[Any, ...]], *kinds: type) -> list[Any]:
    """Run a query and return an array for each column. `kinds` are their types: `int`, `bool`,
    `float` (NaN for null), or `object` for text as it is stored."""
    layout = np.dtype([("", kind) for kind in kinds])
    with connection.execute(query) as result:
        rows = np.fromiter(cast(Iterable[Any], result.cursor), layout)
    return [rows[name].copy() for name in layout.names or ()]


def decoded(stored: Texts) -> Texts:
    """Undo the escaping of stored texts. Equal ones become one object, which saves memory."""
    listed = stored.tolist()
    unescaped = {text: text and unescape(text) for text in set(listed)}
    return np.fromiter(map(unescaped.__getitem__, listed), np.object_, len(listed))


class Places:
    """Maps episode ids to their positions in a frame's columns."""

    def __init__(self, ids: Integers) -> None:
        self.count = len(ids)
        self._order = np.argsort(ids)
        self._sorted = ids[self._order]

    def column(self, ids: Integers, values: Floats) -> Floats:
        """The values of these ids at their positions, and NaN elsewhere."""
        is_ours, column = np.isin(ids, self._sorted), np.full(self.count, np.nan)
        column[self._order[np.searchsorted(self._sorted, ids[is_ours])]] = values[is_ours]
        return column
