"""Which revision a database is at, and bringing it to ours."""

from importlib import resources

from sqlalchemy import Connection, inspect, text

from rollbook.errors import RollbookError
from rollbook.store.engines import lock_out_others

REVISION = "0003"
"""The newest migration. Stated here so that opening a store need not import Alembic."""
VERSION_TABLE = "rb_version"
_CONVERSATIONS = "0003"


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


def has_conversations(connection: Connection) -> bool:
    """False in an old store that is open for reading, which lacks the newer columns and views."""
    return (stored_revision(connection) or "") >= _CONVERSATIONS


def upgrade(connection: Connection) -> None:
    """Migrate within the caller's write transaction, so that it happens whole or not at all."""
    lock_out_others(connection)
    if stored_revision(connection) == REVISION:
        return

    from alembic import command, config

    from rollbook.store.backfill import backfill_conversations

    settings = config.Config(attributes={"connection": connection})
    scripts = str(resources.files("rollbook.migrations"))
    settings.set_main_option("script_location", scripts.replace("%", "%%"))
    command.upgrade(settings, "head")
    backfill_conversations(connection)
