"""Opening an MLflow database that other processes, of any home, may be opening too.

MLflow creates its tables on first use, in many steps and under no lock. Two processes that do so
together both fail. A SQLite database is then broken for good, as it is if one is killed half way.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from mlflow import MlflowClient
from sqlalchemy import NullPool, create_engine, func, select

from rollbook.publish import local

_ADVISORY_LOCK = int.from_bytes(b"mlflow")


class DatabaseBusyError(Exception):
    def __init__(self) -> None:
        super().__init__("another process is still creating its tables")


def open_database(uri: str, home: Path) -> MlflowClient:
    """Raises `DatabaseBusyError` where it would have to wait, which looks like a hang."""
    if uri.startswith("postgresql"):
        with _advisory_lock(uri):
            return MlflowClient(uri)
    if file := local.sqlite_file(uri):
        local.repair_if_own(file, home)
        if local.is_empty(file):
            try:
                with FileLock(f"{file}.lock", blocking=False):
                    local.create_database(file, home, migrate=MlflowClient)
            except Timeout:
                raise DatabaseBusyError from None
    return MlflowClient(uri)


@contextmanager
def _advisory_lock(uri: str) -> Iterator[None]:
    """The transaction's lock, as one of the session would outlive us behind a connection pooler."""
    with create_engine(uri, poolclass=NullPool).begin() as connection:
        if not connection.scalar(select(func.pg_try_advisory_xact_lock(_ADVISORY_LOCK))):
            raise DatabaseBusyError
        yield
