"""Opening the store, and its transactions."""

import logging
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from pathlib import Path
from typing import Self, TypeVar

from sqlalchemy import Connection, select
from sqlalchemy.exc import DBAPIError

from rollbook.errors import InputError, RollbookError, first_line
from rollbook.redaction import redact
from rollbook.settings import Home
from rollbook.store import engines, forks, leases, schema, tables

T = TypeVar("T")
_IDS_AT_ONCE = 500

log = logging.getLogger("rollbook")


class NoStoreError(InputError):
    """Nothing has been recorded there yet."""


class StoreError(RollbookError):
    """The database failed."""


class StoreUnavailableError(StoreError):
    """The database failed in a way that may pass, such as a restart or a full disk."""


class RunDeletedError(RollbookError):
    """Another process deleted a run that this one was using."""


class Store:
    """An open episode store. Opening to read creates and changes nothing."""

    has_leases = True
    """False in an old database that is open for reading, and so stays as it is."""

    def __init__(self, home: Home, *, write: bool = False) -> None:
        self.home, self._is_reader = home, not write
        self.used_run_ids: set[str] = set()
        """A deleted run reads as an empty one, so these are checked when the `with` block ends."""
        url = engines.store_url(home)
        self._file = engines.sqlite_file(url)
        self.location = str(self._file or redact(url.render_as_string()))
        self._engine = engines.connect(url, write=write)
        try:
            with forks.delaying_forks():
                self._prepare() if write else self._check()
        except BaseException:
            self.close()
            raise

    def reading(self) -> AbstractContextManager[Connection]:
        """A transaction that sees one moment, and cannot write."""
        return self._transaction(write=False)

    def writing(self) -> AbstractContextManager[Connection]:
        """A transaction that is committed whole, durably, or not at all."""
        return self._transaction(write=True)

    def with_retry(self, work: Callable[[], T]) -> T:
        """Do work that is safe to repeat. Only a store with episodes at stake tries again."""
        return work()

    def close(self) -> None:
        with forks.delaying_forks():
            self._engine.dispose()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, *__: object) -> None:
        with closing(self), suppress(StoreError):
            if isinstance(error, Exception) or (error is None and self._is_reader):
                self.check_runs()

    def check_runs(self) -> None:
        """Refuse to go on if a run that was read has been deleted since."""
        if self.used_run_ids:
            ids = tables.runs.c.run_id
            is_few = len(self.used_run_ids) <= _IDS_AT_ONCE
            query = select(ids).where(ids.in_(self.used_run_ids)) if is_few else select(ids)
            with self.reading() as connection:
                gone = self.used_run_ids - set(connection.scalars(query))
            if gone:
                raise RunDeletedError(f"run {min(gone)} was deleted while it was being read")

    @contextmanager
    def _transaction(self, *, write: bool) -> Iterator[Connection]:
        with (
            forks.delaying_forks(),
            self._explaining_errors(),
            self._engine.connect() as connection,
        ):
            connection.execution_options(write=write).begin()
            try:
                yield connection
            except KeyboardInterrupt:
                if not self._file:  # a request may be under way, and then a rollback fails
                    connection.invalidate()
                raise
            if write:  # anything else is rolled back as the connection closes
                connection.commit()

    @contextmanager
    def _explaining_errors(self, *also: type[Exception]) -> Iterator[None]:
        failures: tuple[type[Exception], ...] = (DBAPIError, sqlite3.Error, *also)
        try:
            yield
        except failures as error:
            cause = getattr(error, "orig", error)
            setting = "ROLLBOOK_DATABASE_URL" if self.home.database_url else "--home"
            is_full = engines.is_disk_full(cause)
            fix = "make room on its disk" if is_full else f"check it, or change {setting}"
            kind = StoreUnavailableError if engines.is_transient(cause) else StoreError
            raise kind(
                f"cannot use the store at {self.location} ({redact(first_line(cause))}): {fix}"
            ) from error

    def _revision(self) -> str | None:
        if self._file and not self._file.exists():
            return None
        with self.reading() as connection:
            return schema.stored_revision(connection)

    def _check(self) -> None:
        revision = self._revision()
        if revision is None:
            raise NoStoreError(
                f"there are no runs at {self.location}: run 'rollbook evaluate' first, "
                "or name another --home"
            )
        self.has_leases = revision >= leases.FIRST_REVISION
        if self.has_leases:
            with self.reading() as connection:
                dead = leases.dead_tokens(connection)
            if dead:
                leases.tell_the_view(self._engine, dead)

    def _prepare(self) -> None:
        if self._file:
            self._prepare_sqlite(self._file)
            return
        revision = self._revision()
        self.home.create()
        if revision != schema.REVISION:
            with self.writing() as connection:
                schema.upgrade(connection)

    def _prepare_sqlite(self, file: Path) -> None:
        from rollbook.store.file_systems import is_on_network

        is_shared, revision = is_on_network(file), self._revision()
        self.home.create()
        # The log's file is there whenever a database that uses one is open, as this now is.
        has_unsafe_log = is_shared and Path(f"{file}-wal").exists()
        if revision == schema.REVISION and not has_unsafe_log:
            return
        from filelock import FileLock

        self._engine.dispose()  # an open connection would keep others from changing the journal

        # SQLite's own lock would not do: a backup can outlast its time-out, and two processes
        # that switch the journal at once fail at once.
        with self._explaining_errors(OSError), FileLock(f"{file}.lock"):
            # A store that does without the log goes on so: the file server sees a local disk.
            if is_shared or revision is None:
                engines.set_journal(file, write_ahead=not is_shared)
            with self.writing() as connection:
                self._back_up(file, schema.stored_revision(connection))
                schema.upgrade(connection)

    def _back_up(self, file: Path, revision: str | None) -> None:
        if revision not in (None, schema.REVISION):
            backup = file.with_name(f"{file.name}.{revision}.backup")
            engines.back_up_sqlite(file, backup)
            log.info("Upgrading the store. It is saved as it was in %s", backup)
