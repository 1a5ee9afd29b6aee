"""Connecting to SQLite and PostgreSQL so that both behave alike, also across a fork.

A child that inherits a SQLite connection believes that it holds the parent's file locks, and does
not. The parent then deletes the write-ahead log under it, and the child's commits are lost:
https://www.sqlite.org/howtocorrupt.html. So a fork waits for the transactions under way, and
closes every connection first. Both processes connect again when they next need to.
"""

import os
import sqlite3
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from weakref import WeakSet

from sqlalchemy import URL, Connection, Engine, create_engine, event, make_url
from sqlalchemy.exc import ArgumentError

from rollbook.errors import InputError, RollbookError, require_extra
from rollbook.settings import Home

_BUSY_TIMEOUT_S = 60
_ADVISORY_LOCK = int.from_bytes(b"rollbook")
# Without these limits, a connection to a server that has vanished would hang for hours.
_TIME_LIMITS = {
    "connect_timeout": 10,
    "keepalives_idle": 20,
    "keepalives_interval": 5,
    "keepalives_count": 4,
    "tcp_user_timeout": 60_000,
}
_TRANSIENT_IN_SQLITE = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR)
# SQLSTATE: connections, deadlocks, full disks, shutdowns, file errors, an idle transaction.
_TRANSIENT_IN_POSTGRESQL = ("08", "40", "53", "57P", "58", "25P03")
_CANNOT_WRITE_BESIDE = (
    *(sqlite3.SQLITE_READONLY, sqlite3.SQLITE_CANTOPEN),
    *(sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR),
)
_URL_FIX = "give postgresql://USER@HOST/DATABASE or sqlite:///PATH, or unset it"
_engines: WeakSet[Engine] = WeakSet()
_state = threading.Condition()
_open_blocks: Counter[int] = Counter()
"""For each thread, how many `delaying_forks` blocks it is in."""
_forking_threads: set[int] = set()
_inherited_files: dict[int, os.stat_result] = {}


def store_url(home: Home) -> URL:
    if home.database_url is None:
        return URL.create("sqlite", database=str(home.store_file))
    try:
        url = make_url(home.database_url)
    except (ArgumentError, ValueError):
        raise InputError(f"ROLLBOOK_DATABASE_URL is not a URL: {_URL_FIX}") from None
    if url.get_backend_name() in ("postgres", "postgresql"):
        # With an unescaped @, the rest of the password would be looked up as a host.
        if "@" in f"{url.host}{url.database}":
            raise InputError("ROLLBOOK_DATABASE_URL has a second @: in a password, write it as %40")
        require_extra("psycopg", "postgres", "a PostgreSQL store")
        return url.set(drivername="postgresql+psycopg")
    if url.get_backend_name() == "sqlite" and url.database not in (None, "", ":memory:"):
        return URL.create("sqlite", database=str(Path(str(url.database)).resolve()))
    raise InputError(f"ROLLBOOK_DATABASE_URL names no store that Rollbook can use: {_URL_FIX}")


def sqlite_file(url: URL) -> Path | None:
    return Path(str(url.database)) if url.get_backend_name() == "sqlite" else None


def connect(url: URL, *, write: bool) -> Engine:
    """An engine that honours the execution option `write` on each transaction."""
    path = sqlite_file(url)
    if path is None:
        options = {name: value for name, value in _TIME_LIMITS.items() if name not in url.query}
        engine = create_engine(
            url,
            pool_pre_ping=True,
            hide_parameters=True,
            connect_args=options | {"client_encoding": "utf8"},
        )
        event.listen(engine, "begin", _begin_postgresql)
    else:
        engine = create_engine(url, creator=lambda: _open_sqlite(path, write), hide_parameters=True)
        event.listen(engine, "begin", _begin_sqlite)
    close_before_forks(engine)
    return engine


def set_journal(path: Path, *, write_ahead: bool) -> None:
    """Choose the database's journal, making the file if need be. With a write-ahead log readers
    never block a run, but all processes must be on one machine."""
    with closing(sqlite3.connect(path, timeout=_BUSY_TIMEOUT_S)) as connection:
        connection.execute(f"PRAGMA journal_mode = {'WAL' if write_ahead else 'DELETE'}")


def back_up_sqlite(path: Path, backup: Path) -> None:
    """Back up the database atomically, including what is committed to its write-ahead log."""
    draft = backup.with_name(f"{backup.name}.draft")
    draft.unlink(missing_ok=True)
    try:
        draft.touch(mode=path.stat().st_mode & 0o777)
        with closing(_open_sqlite(path, False)) as source, closing(sqlite3.connect(draft)) as copy:
            source.backup(copy)
        draft.replace(backup)
    finally:
        draft.unlink(missing_ok=True)


def is_transient(error: BaseException) -> bool:
    """Whether a driver's error is temporary, so that the same work could succeed later."""
    if isinstance(error, sqlite3.Error):
        return _primary_code(error) in _TRANSIENT_IN_SQLITE
    if state := getattr(error, "sqlstate", None):
        return bool(state.startswith(_TRANSIENT_IN_POSTGRESQL))
    return type(error).__name__ in ("OperationalError", "ConnectionTimeout")  # no answer came


def is_disk_full(error: BaseException) -> bool:
    codes = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE, sqlite3.SQLITE_IOERR_SHMSIZE)
    return getattr(error, "sqlite_errorcode", 0) in codes or (
        getattr(error, "sqlstate", None) == "53100"
    )


def lock_out_others(connection: Connection) -> None:
    """Serialise this transaction with the others that call this. SQLite does so for all writers."""
    if connection.dialect.name == "postgresql":
        connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_ADVISORY_LOCK})")


def _open_sqlite(path: Path, write: bool) -> sqlite3.Connection:
    # Readers too begin with mode=rw, because mode=ro leaves the log's files behind.
    modes = ["mode=rw"]
    if write:
        refuse_if_inherited(path)
    else:
        # On a full disk the log's index cannot be written, and is then kept in memory.
        modes.append("mode=ro&readonly_shm=1")
        # With no journal, and no way to make one, as in an archived home, nobody is writing.
        if not any(Path(f"{path}-{ending}").exists() for ending in ("wal", "journal")):
            modes.append("immutable=1")
    for mode in modes[:-1]:
        try:
            return _open_as(path, mode, write)
        except sqlite3.Error as error:
            if _primary_code(error) not in _CANNOT_WRITE_BESIDE:
                raise
    return _open_as(path, modes[-1], write)


def _open_as(path: Path, mode: str, write: bool) -> sqlite3.Connection:
    connection = sqlite3.connect(
        f"{path.as_uri()}?{mode}",
        uri=True,
        timeout=_BUSY_TIMEOUT_S,
        isolation_level=None,
        check_same_thread=False,
    )
    try:
        connection.execute("PRAGMA schema_version")  # the first read opens the journal
        connection.execute("PRAGMA foreign_keys = ON")
        # EXTRA is FULL with a write-ahead log. Without one, it also syncs the journal's removal.
        connection.execute("PRAGMA synchronous = EXTRA" if write else "PRAGMA query_only = ON")
    except BaseException:
        connection.close()
        raise
    return connection


def _primary_code(error: sqlite3.Error) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _is_write(connection: Connection) -> bool:
    return bool(connection.get_execution_options().get("write"))


def _begin_sqlite(connection: Connection) -> None:
    # A transaction that reads before it writes cannot wait for the lock, so writers take it first.
    connection.exec_driver_sql("BEGIN IMMEDIATE" if _is_write(connection) else "BEGIN")


def _begin_postgresql(connection: Connection) -> None:
    if _is_write(connection):
        # Otherwise a client that loses power during a write would hold its locks for hours.
        connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = '60s'")
    else:
        # One snapshot for all the queries of a read, as in SQLite.
        connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")


def close_before_forks(engine: Engine) -> None:
    with _state:
        _engines.add(engine)


@contextmanager
def delaying_forks() -> Iterator[None]:
    """A block that uses a connection. Other threads' forks wait until it ends."""
    thread = threading.get_ident()
    with _state:
        # New blocks wait for a fork, or busy threads could keep it waiting for ever.
        while _forking_threads and thread not in _forking_threads | _open_blocks.keys():
            _state.wait()
        _open_blocks[thread] += 1
    try:
        yield
    finally:
        with _state:
            _open_blocks[thread] -= 1
            if _open_blocks[thread] <= 0:
                del _open_blocks[thread]
                _state.notify_all()


def refuse_if_inherited(path: Path) -> None:
    """Refuse a database whose connection was inherited across a fork, as from the user's own
    code."""
    for descriptor, file in _inherited_files.copy().items():
        if not os.path.samestat(file, path.stat()):
            continue
        with suppress(OSError):
            if os.path.samestat(file, os.fstat(descriptor)):
                raise RollbookError(
                    f"this process was forked while another connection to {path} was open, so "
                    "SQLite could lose its writes: close your own connections to the store "
                    "before forking, or use multiprocessing's 'spawn' start method"
                )
        _inherited_files.pop(descriptor, None)


def _before_fork() -> None:
    _state.acquire()  # held until the fork is over
    _forking_threads.add(threading.get_ident())
    _state.wait_for(lambda: _open_blocks.keys() <= _forking_threads)
    for engine in list(_engines):
        engine.dispose()


def _in_parent() -> None:
    _forking_threads.discard(threading.get_ident())
    _state.notify_all()
    _state.release()


def _in_child() -> None:
    global _state
    _state = threading.Condition()
    _forking_threads.clear()
    _inherited_files.clear()
    with suppress(OSError):
        for descriptor in (int(entry.name) for entry in Path("/dev/fd").iterdir()):
            with suppress(OSError):  # the listing's own descriptor is closed by now
                _inherited_files[descriptor] = os.fstat(descriptor)


os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
