"""Opening the store, and its transactions."""

import sqlite3
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Self

from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError

from tracking.errors import InputError, RollbookError, first_line
from tracking.redaction import redact
from tracking.settings import Home
from tracking.store import engines, schema


class NoStoreError(InputError):
    """Nothing has been recorded there yet."""


class Store:
    """An open episode store. Opening to read creates and changes nothing."""

    def __init__(self, home: Home, *, write: bool = False) -> None:
        self.home = home
        url = engines.store_url(home)
        self._file = engines.sqlite_file(url)
        self.location = str(self._file or redact(url.render_as_string()))
        self._engine = engines.connect(url, write=write)
        try:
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

    def close(self) -> None:
        self._engine.dispose()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _transaction(self, *, write: bool) -> Iterator[Connection]:
        with self._explaining_errors(), self._engine.connect() as connection:
            connection.execution_options(write=write).begin()
            yield connection
            if write:  # anything else is rolled back as the connection closes
                connection.commit()

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except (DBAPIError, sqlite3.Error) as error:
            reason = redact(first_line(getattr(error, "orig", error)))
            setting = "ROLLBOOK_DATABASE_URL" if self.home.database_url else "--home"
            raise RollbookError(
                f"cannot use the store at {self.location} ({reason}): check it, or change {setting}"
            ) from error

    def _revision(self) -> str | None:
        if self._file and not self._file.exists():
            return None
        with self.reading() as connection:
            return schema.stored_revision(connection)

    def _check(self) -> None:
        if self._revision() is None:
            raise NoStoreError(
                f"there are no runs at {self.location}: run 'rollbook evaluate' first, "
                "or name another --home"
            )

    def _prepare(self) -> None:
        self.home.create()
        if self._revision() == schema.REVISION:
            return
        if self._file:
            with self._explaining_errors():
                engines.create_sqlite(self._file)
        with self.writing() as connection:
            schema.upgrade(connection)
