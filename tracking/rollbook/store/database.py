"""Opening the store, and its transactions."""

import hashlib
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Self, TypeVar

from sqlalchemy import Connection, func, select
from sqlalchemy.exc import DBAPIError

from rollbook.errors import InputError, RollbookError, first_line
from rollbook.redaction import redact
from rollbook.settings import Home
from rollbook.store import engines, leases, tables

T = TypeVar("T")
_IDS_AT_ONCE = 500


class NoStoreError(InputError):
    """Nothing has been recorded there yet."""


class StoreError(RollbookError):
    """The database failed."""


class StoreUnavailableError(StoreError):
    """The database failed in a way that may be temporary, such as a restart or a full disk."""


class RunDeletedError(RollbookError):
    """Another process deleted a run that this one was using."""


class Store:
    """An open episode store. Opening to read changes nothing, except that it upgrades SQLite."""

    def __init__(self, home: Home, *, write: bool = False, create: bool = True) -> None:
        """With `create=False`, a missing store is an error even when opening to write."""
        self.home, self._is_reader = home, not write
        self.used_run_ids: set[str] = set()
        """A deleted run reads as an empty one, so these are checked when the `with` block ends."""
        url = engines.store_url(home)
        self._file = engines.sqlite_file(url)
        self.location = str(self._file or redact(url.render_as_string()))
        self._engine = engines.connect(url, write=write)
        try:
            with engines.delaying_forks():
                revision = self._revision()
                if revision is None and not (write and create):
                    raise NoStoreError(
                        f"there are no runs at {self.location}: run 'rollbook evaluate' first, "
                        "or name another --home"
                    )
                self._prepare_to_write(revision) if write else self._prepare_to_read(revision)
        except BaseException:
            self.close()
            raise

    def reading(self) -> AbstractContextManager[Connection]:
        """A read-only transaction on one consistent snapshot."""
        return self._transaction(write=False)

    def writing(self) -> AbstractContextManager[Connection]:
        """A transaction that is committed whole, durably, or not at all."""
        return self._transaction(write=True)

    @contextmanager
    def exclusively(self, key: str, on_wait: Callable[[], object]) -> Iterator[None]:
        """Hold a lock on this key across processes. It is released if its holder dies."""
        digest = hashlib.sha256(ascii(key).encode()).digest()[:7]
        with ExitStack() as stack:
            if self._file:
                from filelock import FileLock, Timeout

                lock = FileLock(self._file.with_name(".locks") / digest.hex())
                with self._explaining_errors(OSError):
                    try:
                        stack.enter_context(lock.acquire(blocking=False))
                    except Timeout:
                        on_wait()
                        stack.enter_context(lock.acquire())
            else:
                with self._explaining_errors():
                    # It is taken out of the pool, so that closing it frees the lock.
                    connection = stack.enter_context(self._engine.connect())
                    connection.detach()
                    number = int.from_bytes(digest)
                    if not connection.scalar(select(func.pg_try_advisory_lock(number))):
                        on_wait()
                        connection.execute(select(func.pg_advisory_lock(number)))
                    connection.commit()
            yield

    def with_retry(self, work: Callable[[], T]) -> T:
        """Call `work`, which must be safe to repeat. Only `RunStore` overrides this to retry."""
        return work()

    def close(self) -> None:
        with engines.delaying_forks():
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
            engines.delaying_forks(),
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
            return tables.stored_revision(connection)

    def _prepare_to_read(self, revision: str | None) -> None:
        if revision != tables.REVISION:
            self._upgrade_to_read()
        with self.reading() as connection:
            dead = leases.dead_tokens(connection)
        if dead:
            leases.register_dead_leases(self._engine, dead)

    def _upgrade_to_read(self) -> None:
        if not self._file:  # others may share it, and still have the older Rollbook
            raise InputError(
                f"the store at {self.location} was written by an older Rollbook: run "
                "'rollbook upgrade', once everyone who uses it has this version"
            )
        from rollbook.store.upgrades import upgraded_copy

        self._engine.dispose()
        try:
            Store(self.home, write=True).close()
        except (StoreError, InputError):
            with self._explaining_errors(OSError):
                modified = self._file.stat().st_mtime
                self._engine = engines.connect(upgraded_copy(self._file, modified).url, write=False)

    def _prepare_to_write(self, revision: str | None) -> None:
        self.home.create()
        if self._file:
            self._prepare_sqlite(self._file, revision)
        elif revision != tables.REVISION:
            self._upgrade()

    def _prepare_sqlite(self, file: Path, revision: str | None) -> None:
        from rollbook.store.machine import is_on_network

        is_shared = is_on_network(file)
        # The -wal file exists whenever a database in WAL mode is open, as this one now is.
        has_unsafe_log = is_shared and Path(f"{file}-wal").exists()
        if revision == tables.REVISION and not has_unsafe_log:
            return
        from filelock import FileLock

        self._engine.dispose()  # an open connection would keep others from changing the journal

        # SQLite's own lock would not do: an upgrade can outlast its time-out, and two processes
        # that switch the journal at once fail at once.
        with self._explaining_errors(OSError), FileLock(f"{file}.lock"):
            # Never switch an existing store back to WAL: to the file server, a shared disk looks
            # local.
            if is_shared or revision is None:
                engines.set_journal(file, write_ahead=not is_shared)
            self._upgrade()

    def _upgrade(self) -> None:
        from rollbook.store.upgrades import upgrade

        with self._explaining_errors(OSError):
            upgrade(self.writing, self._file, self.home.path)
