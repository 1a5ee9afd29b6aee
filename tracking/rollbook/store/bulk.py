"""Many rows to and from the driver at once, as tuples that are already encoded."""

import sqlite3
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Any, cast

from sqlalchemy import Connection, Table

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
    # A writer holds the whole database, and inserting a higher id moves the sequence on.
    query = f"SELECT seq FROM sqlite_sequence WHERE name = '{table}'"
    [last] = _sqlite(connection).execute(query).fetchone() or [0]
    return list(range(last + 1, last + 1 + count))


def insert(connection: Connection, table: Table, columns: tuple[str, ...], rows: list[Row]) -> None:
    statement = _insert_sql(table, columns, _mark(connection))
    if connection.dialect.name == "sqlite":
        _sqlite(connection).executemany(statement, rows)
    elif rows:
        connection.exec_driver_sql(statement, rows)


def rows_by_episode(
    connection: Connection, table: Table, columns: Sequence[str], ids: Sequence[int]
) -> dict[int, list[Row]]:
    query = (
        f"SELECT episode_id, {_quoted(columns)} FROM {table.name} "
        f"WHERE episode_id IN ({', '.join([_mark(connection)] * len(ids))}) "
        f"ORDER BY {_quoted(table.primary_key.columns.keys())}"
    )
    grouped = defaultdict(list)
    for row in connection.exec_driver_sql(query, tuple(ids)).all():
        grouped[row[0]].append(row[1:])
    return grouped


def _sqlite(connection: Connection) -> sqlite3.Connection:
    """For a single episode, SQLAlchemy's work on a statement would be more than SQLite's."""
    return cast(sqlite3.Connection, connection.connection.dbapi_connection)


@cache
def _insert_sql(table: Table, columns: tuple[str, ...], mark: str) -> str:
    marks = ", ".join([mark] * len(columns))
    return f"INSERT INTO {table.name} ({_quoted(columns)}) VALUES ({marks})"


def _mark(connection: Connection) -> str:
    return "?" if connection.dialect.paramstyle == "qmark" else "%s"


def _quoted(columns: Sequence[str]) -> str:
    return ", ".join(f'"{name}"' for name in columns)
