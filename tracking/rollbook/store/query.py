"""Running a user's own SQL, which can read anything and change nothing."""

import math
import re
import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, NamedTuple

import psutil

from rollbook.errors import InputError, first_line
from rollbook.records.values import escape, plain, unescape
from rollbook.redaction import redact
from rollbook.store.database import Store

VIEWS = (
    "runs, episodes, episode_details, turns, steps, reward_terms, outcomes, metrics, "
    "messages, tool_calls, episode_stats, annotations, run_tags"
)
_PLACEHOLDER = re.compile(
    r"""'[^']*'|"[^"]*"|--[^\n]*|/\*.*?\*/|::|(?P<mark>\?|:(?P<name>[^\W\d]\w*))""", re.DOTALL
)
_SQLITE_READS = {
    sqlite3.SQLITE_SELECT,
    sqlite3.SQLITE_READ,
    sqlite3.SQLITE_FUNCTION,
    sqlite3.SQLITE_RECURSIVE,
}
_SQLITE_DESCRIBING_PRAGMAS = {"table_info", "table_xinfo", "table_list"}
_BOUNDED_LIMITS = {sqlite3.SQLITE_LIMIT_LENGTH: 16 * 2**20, sqlite3.SQLITE_LIMIT_COLUMN: 100}
_BOUNDED_GROWTH, _BOUNDED_TOTAL = 500 * 2**20, 4 * 2**20

Parameters = Sequence[Any] | Mapping[str, Any]


class Answer(NamedTuple):
    columns: list[str]
    rows: Iterator[tuple[Any, ...]]


class BoundedAnswer(NamedTuple):
    columns: list[str]
    rows: list[list[Any]]
    has_more: bool


def read_bounded(store: Store, sql: str, rows: int, cell: int, seconds: float) -> BoundedAnswer:
    """At most `rows` rows, with each text cut after `cell` characters, in bounded memory."""

    def short(value: Any) -> Any:
        if isinstance(value, int | float | None):
            return value
        text = str(value[: cell + 1] if isinstance(value, bytes) else value)
        return text if len(text) <= cell else f"{text[:cell]}… (cut)"

    found: list[list[Any]] = []
    room = _BOUNDED_TOTAL
    with run_query(store, sql, seconds=seconds, longest=cell + 1) as answer:
        for row in answer.rows:
            if len(found) == rows or room < 0:
                return BoundedAnswer(answer.columns, found, True)
            found.append(list(map(short, row)))
            room -= len(str(found[-1]))
    return BoundedAnswer(answer.columns, found, False)


def view_columns(store: Store) -> dict[str, list[str]]:
    columns = {}
    for view in VIEWS.split(", "):
        with run_query(store, f"SELECT * FROM {view} LIMIT 0") as answer:
            columns[view] = answer.columns
    return columns


@contextmanager
def run_query(
    store: Store,
    sql: str,
    params: Parameters | None = None,
    seconds: float | None = None,
    longest: int | None = None,
) -> Iterator[Answer]:
    """The rows of one SELECT, read as they are asked for.

    `seconds` limits the time it may take. With `longest` its memory is limited too, and a text may
    be cut after that many characters.
    """
    if not sql.strip():
        raise InputError(f"the query is empty: SELECT from one of {VIEWS}")
    with store.reading() as connection:
        driver: Any = connection.connection.driver_connection
        is_sqlite = isinstance(driver, sqlite3.Connection)
        statement, values = _numbered(escape(sql), params, "?" if is_sqlite else "$")
        deadline = time.monotonic() + (seconds or math.inf)
        try:
            with (
                _sqlite_cursor(driver, deadline, bool(longest))
                if is_sqlite
                else _server_cursor(driver, deadline)
            ) as cursor:
                cursor.execute(statement, values)
                names = _distinct([unescape(column[0]) for column in cursor.description or ()])
                if longest and not is_sqlite and names:
                    cursor.execute(_with_short_texts(statement, cursor.description, longest))
                yield Answer(names, (tuple(map(_portable, row)) for row in cursor))
        except connection.dialect.loaded_dbapi.Error as error:
            if time.monotonic() >= deadline:
                raise InputError(
                    f"the query was stopped after {seconds:g} s: narrow it, or use 'rollbook sql'"
                ) from error
            code = getattr(error, "sqlite_errorcode", None)
            if longest and code in (sqlite3.SQLITE_INTERRUPT, sqlite3.SQLITE_TOOBIG):
                raise InputError(
                    "the query takes too much memory: narrow it, or use 'rollbook sql'"
                ) from error
            if code == sqlite3.SQLITE_INTERRUPT:
                raise KeyboardInterrupt from None
            raise InputError(
                f"bad SQL ({redact(first_line(error))}): give one SELECT, which only reads; "
                f"the views are {VIEWS}, and 'SELECT * FROM VIEW LIMIT 1' shows one's columns"
            ) from error


def _numbered(sql: str, params: Parameters | None, sign: str) -> tuple[str, list[Any]]:
    """Rewrite `?` and `:name` as numbered placeholders, which both databases support."""
    values: list[Any] = []
    if params is None:
        return sql, values
    if isinstance(params, str | bytes) or not isinstance(params, Mapping | Sequence):
        raise InputError("params must be a list for ?, or a dictionary for :name")
    given: Mapping[Any, Any] = params if isinstance(params, Mapping) else dict(enumerate(params))

    def number(match: re.Match[str]) -> str:
        if not match["mark"]:
            return match[0]
        if (key := match["name"] or len(values)) not in given:
            raise InputError(f"the query's {match[0]} has no value: add one to params")
        value = plain(given[key])
        values.append(escape(value) if isinstance(value, str) else value)
        # the views' flags are 0 or 1
        values[-1] = int(value) if isinstance(value, bool) else values[-1]
        return f"{sign}{len(values)}"

    statement = _PLACEHOLDER.sub(number, sql)
    if not isinstance(params, Mapping) and len(values) < len(params):
        raise InputError(f"params has {len(params)} values, and the query {len(values)} ? for them")
    return statement, values


@contextmanager
def _sqlite_cursor(
    driver: sqlite3.Connection, deadline: float, is_bounded: bool
) -> Iterator[sqlite3.Cursor]:
    # Watch the process's memory, since SQLite's heap limit would also apply to MLflow's database.
    process = psutil.Process()
    most = process.memory_info().rss + _BOUNDED_GROWTH

    def must_stop() -> bool:
        return time.monotonic() >= deadline or (is_bounded and process.memory_info().rss > most)

    # A read-only connection alone would still let ATTACH and VACUUM INTO write other files.
    driver.set_authorizer(_only_reading)
    # The handler returns control to Python, so Ctrl-C works too.
    driver.set_progress_handler(must_stop, 1000 if is_bounded else 100_000)
    limits = _BOUNDED_LIMITS if is_bounded else {}
    former = {kind: driver.setlimit(kind, limit) for kind, limit in limits.items()}
    try:
        with closing(driver.cursor()) as cursor:
            yield cursor
    finally:
        driver.set_authorizer(None)
        driver.set_progress_handler(None, 0)
        for kind, limit in former.items():
            driver.setlimit(kind, limit)


def _with_short_texts(sql: str, columns: Sequence[Any], longest: int) -> str:
    """Wrap a query so that PostgreSQL truncates variable-length values before it sends them."""
    names = [f"c{index}" for index in range(len(columns))]
    values = [
        name
        if column.internal_size or column.type_display.startswith("numeric")
        else f"left({name}::text, {longest})"
        for name, column in zip(names, columns, strict=True)
    ]
    query = re.sub(r";(\s|--.*)*\Z", "", sql)
    return f"SELECT {', '.join(values)} FROM ({query}\n) AS answer ({', '.join(names)})"


def _only_reading(action: int, subject: str | None, *_: str | None) -> int:
    is_allowed = (
        action in _SQLITE_READS
        or (action == sqlite3.SQLITE_PRAGMA and subject in _SQLITE_DESCRIBING_PRAGMAS)
        # SQLite asks for this when it first sets up a function like json_each. No statement may do
        # it.
        or (action == sqlite3.SQLITE_UPDATE and subject == "sqlite_master")
    )
    return sqlite3.SQLITE_OK if is_allowed else sqlite3.SQLITE_DENY


def _server_cursor(driver: Any, deadline: float) -> Any:
    from psycopg import RawServerCursor

    if math.isfinite(deadline):
        milliseconds = math.ceil((deadline - time.monotonic()) * 1000)
        driver.execute(f"SET LOCAL statement_timeout = {milliseconds}")
    # PostgreSQL declares a cursor for one SELECT only, so "COMMIT; DROP ..." cannot leave the
    # read-only transaction.
    return RawServerCursor(driver, "rollbook_query")


def _portable(value: Any) -> Any:
    """Convert a value so that both databases give the same Python type."""
    if isinstance(value, str):
        return unescape(value)
    if isinstance(value, Decimal):
        return int(value) if value.as_tuple().exponent == 0 else float(value)
    if isinstance(value, datetime):
        return f"{value.astimezone(UTC) if value.tzinfo else value:%Y-%m-%d %H:%M:%S.%f}"
    return value


def _distinct(names: list[str]) -> list[str]:
    """Make column names unique, since a JSON object would keep only the last of each."""
    distinct: list[str] = []
    for name in names:
        candidate, count = name, 1
        while candidate in distinct or (count > 1 and candidate in names):
            count += 1
            candidate = f"{name}_{count}"
        distinct.append(candidate)
    return distinct
