"""Bringing an older store to our schema: in one transaction, and after a backup."""

import gzip
import logging
import shutil
import tempfile
import time
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

from alembic import command, config
from sqlalchemy import URL, Connection, MetaData

from rollbook.store import engines, leases, tables

_FIRST_WITH_LEASES = "0002"

log = logging.getLogger("rollbook")


def upgrade(
    writing: Callable[[], AbstractContextManager[Connection]], file: Path | None, home: Path
) -> None:
    """Upgrade the schema, after any live writer has finished. `file` is None for PostgreSQL."""
    announced = None
    while True:
        with writing() as connection:
            engines.lock_out_others(connection)
            revision = tables.stored_revision(connection)
            if revision == tables.REVISION:
                return
            if not (writer := _live_writer(connection, revision)):
                if revision:
                    saved = _back_up(connection, file, home, revision)
                    log.info("Upgrading the store. It is saved as it was in %s", saved)
                _migrate(connection)
                return
        if writer.run_id != announced:
            announced = writer.run_id
            log.warning(
                "The store needs an upgrade, which waits until %s has finished writing run %s",
                *(writer.holder, writer.run_id),
            )
        time.sleep(1)


class UpgradedCopy:
    """A temporary copy of a SQLite store that cannot be written."""

    def __init__(self, original: Path) -> None:
        log.info("%s cannot be upgraded where it is, so a temporary copy is read", original)
        folder = tempfile.mkdtemp(prefix="rollbook-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        file = Path(folder, original.name)
        engines.back_up_sqlite(original, file)
        file.chmod(0o600)
        self.url = URL.create("sqlite", database=str(file))
        engine = engines.connect(self.url, write=True)
        with engine.execution_options(write=True).begin() as connection:
            _migrate(connection)
        engine.dispose()


@cache
def upgraded_copy(original: Path, modified: float) -> UpgradedCopy:
    """An upgraded copy, cached by modification time, since a process opens its store many times."""
    return UpgradedCopy(original)


def _migrate(connection: Connection) -> None:
    settings = config.Config(attributes={"connection": connection})
    scripts = str(resources.files("rollbook.migrations"))
    settings.set_main_option("script_location", scripts.replace("%", "%%"))
    command.upgrade(settings, "head")


def _live_writer(connection: Connection, revision: str | None) -> leases.Lease | None:
    if (revision or "") < _FIRST_WITH_LEASES:
        return None
    if connection.dialect.name == "postgresql":  # so that no run begins meanwhile
        connection.exec_driver_sql(f"LOCK TABLE {tables.leases.name} IN EXCLUSIVE MODE")
    return next((lease for lease in leases.read_leases(connection) if lease.is_alive()), None)


def _back_up(connection: Connection, file: Path | None, home: Path, revision: str) -> Path:
    if file:
        engines.back_up_sqlite(file, backup := file.with_name(f"{file.name}.{revision}.backup"))
        return backup
    backup = home / f"postgresql.{revision}.backup.sql.gz"
    draft = backup.with_suffix(".draft")
    draft.touch(mode=0o600)
    try:
        with gzip.open(draft, "wb", compresslevel=1) as output:
            _dump_postgresql(connection, output)
        return draft.replace(backup)
    finally:
        draft.unlink(missing_ok=True)


def _dump_postgresql(connection: Connection, output: gzip.GzipFile) -> None:
    """Dump the tables as a psql script that fills an empty store of the same schema."""
    stored = MetaData()
    stored.reflect(connection, only=lambda name, _: name in tables.metadata.tables)
    driver: Any = connection.connection.dbapi_connection
    output.write(b"SET client_encoding = 'UTF8';\n")
    for table in stored.sorted_tables:
        columns = ", ".join(f'"{column.name}"' for column in table.c)
        output.write(f"COPY {table.name} ({columns}) FROM stdin;\n".encode())
        with driver.cursor().copy(f"COPY {table.name} ({columns}) TO STDOUT") as rows:
            output.writelines(rows)
        output.write(b"\\.\n")
    for name, key in (("rb_episodes", "episode_id"), ("rb_metrics", "metric_id")):
        sequence = f"pg_get_serial_sequence('{name}', '{key}')"
        output.write(f"SELECT setval({sequence}, max({key})) FROM {name};\n".encode())
