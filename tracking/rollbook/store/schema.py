"""Which revision a database is at."""

from sqlalchemy import Connection, inspect, text

from rollbook.errors import RollbookError

REVISION = "0004"
"""The newest migration. Stated here so that opening a store need not import Alembic."""
VERSION_TABLE = "rb_version"


def stored_revision(connection: Connection) -> str | None:
    """The database's revision, or None if it has no store. A newer one than ours is refused."""
    if not inspect(connection).has_table(VERSION_TABLE):
        return None
    revision: str | None = connection.scalar(text(f"SELECT version_num FROM {VERSION_TABLE}"))
    if revision is not None and revision > REVISION:
        raise RollbookError(
            f"the store was written by a newer Rollbook (schema {revision}; this one knows "
            f"{REVISION}): upgrade Rollbook"
        )
    return revision
