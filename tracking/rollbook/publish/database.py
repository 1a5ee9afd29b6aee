"""Opening an MLflow database that other processes, of any home, may be opening too.

MLflow creates its tables on first use, in many steps and under no lock. Two processes that do so
together both fail. A SQLite database is then broken for good, as it is if one is killed half way.
"""

import os
import sqlite3
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

import mlflow
from filelock import FileLock, Timeout
from mlflow import MlflowClient
from sqlalchemy import NullPool, create_engine, func, select

from rollbook.publish import local
from rollbook.settings import cache_folder

ROOT_TAG = "rollbook.artifact_root"
"""The experiment tag that holds its artifact location in a home, as of its last opening."""
_PATH_COLUMNS = {
    "experiments": "artifact_location",
    "experiment_tags": "value",
    "runs": "artifact_uri",
    "trace_tags": "value",
    "logged_models": "artifact_location",
}
_ADVISORY_LOCK = int.from_bytes(b"mlflow")


class DatabaseBusyError(Exception):
    def __init__(self) -> None:
        super().__init__("another process is still creating its tables")


def open_database(uri: str, home: Path) -> MlflowClient:
    """Open the database. Raises `DatabaseBusyError` rather than wait, which would look like a
    hang."""
    if uri.startswith("postgresql"):
        # A transaction-level lock: a session-level one would outlive us behind a connection pooler.
        with create_engine(uri, poolclass=NullPool).begin() as connection:
            if not connection.scalar(select(func.pg_try_advisory_xact_lock(_ADVISORY_LOCK))):
                raise DatabaseBusyError
            return MlflowClient(uri)
    if file := local.sqlite_file(uri):
        if file == local.database_file(home).resolve() and not _is_empty(file):
            move_artifact_root(file, local.artifact_root(home))
        if _is_empty(file):
            try:
                with FileLock(f"{file}.lock", blocking=False):
                    _create(file, home)
            except Timeout:
                raise DatabaseBusyError from None
    return MlflowClient(uri)


def cached_database() -> Path:
    """The path of a cached empty database, which is much faster to copy than to migrate."""
    return cache_folder() / "mlflow" / f"empty-{mlflow.__version__}.db"


def move_artifact_root(database: Path, root: Path) -> None:
    """Rewrite MLflow's absolute artifact paths after a home has been moved or copied."""
    with closing(sqlite3.connect(database, timeout=60)) as connection, connection:
        moved = connection.execute(
            "SELECT DISTINCT value FROM experiment_tags WHERE key = ? AND value <> ?",
            (ROOT_TAG, root.as_uri()),
        ).fetchall()
        for (old,) in moved:
            for table, column in _PATH_COLUMNS.items():
                connection.execute(
                    f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                    f"WHERE substr({column}, 1, length(:old)) = :old",
                    {"old": old, "new": root.as_uri()},
                )


def _set_default_artifact_root(database: Path, root: Path) -> None:
    """Point the Default experiment at `root`, and not at the directory where it was created."""
    with closing(sqlite3.connect(database)) as connection, connection:
        connection.execute(
            "UPDATE experiments SET artifact_location = :root, creation_time = :now, "
            "last_update_time = :now WHERE experiment_id = 0",
            {"root": root.as_uri(), "now": time.time_ns() // 1_000_000},
        )
        connection.execute(
            "INSERT INTO experiment_tags (experiment_id, key, value) VALUES (0, ?, ?)",
            (ROOT_TAG, root.as_uri()),
        )


def _create(database: Path, home: Path) -> None:
    """Prepare the tables elsewhere, and fill the database in one transaction."""
    with tempfile.TemporaryDirectory(prefix="rollbook-") as folder:
        draft = _copy_from_cache(Path(folder, "copy.db")) or _migrate(Path(folder, "new.db"))
        _set_default_artifact_root(draft, local.artifact_root(home))
        if _is_empty(database):  # another program may have started to use it
            _copy(draft, database)


def _copy_from_cache(draft: Path) -> Path | None:
    """Copy the cached database. Returns None if it is missing, damaged or refused by MLflow."""
    with suppress(Exception):
        _copy(cached_database(), draft)
        if _query(draft, "PRAGMA quick_check") == [("ok",)] and not _is_empty(draft):
            MlflowClient(local.sqlite_uri(draft))
            return draft
    return None


def _migrate(draft: Path) -> Path:
    MlflowClient(local.sqlite_uri(draft))
    with suppress(OSError, sqlite3.Error):  # the cache only saves time
        cached = cached_database()
        cached.parent.mkdir(parents=True, exist_ok=True)
        temporary = cached.with_suffix(f".{os.getpid()}")
        _copy(draft, temporary)
        temporary.replace(cached)
    return draft


def _copy(source: Path, target: Path) -> None:
    with (
        closing(sqlite3.connect(f"{source.absolute().as_uri()}?mode=ro", uri=True)) as original,
        closing(sqlite3.connect(target, timeout=60)) as copy,
    ):
        original.backup(copy)


def _is_empty(database: Path) -> bool:
    return not (database.exists() and _query(database, "SELECT 1 FROM sqlite_master LIMIT 1"))


def _query(database: Path, statement: str) -> list[tuple[object, ...]]:
    with closing(sqlite3.connect(database, timeout=60)) as connection:
        return connection.execute(statement).fetchall()
