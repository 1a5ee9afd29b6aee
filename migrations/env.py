"""Alembic's entry point. The store calls it on a connection that already holds the lock."""

from alembic import context

# Only the installed package has this folder under `rollbook`.
from rollbook.migrations import earlier_episodes  # type: ignore[import-not-found]

from rollbook.store.tables import VERSION_TABLE

connection = context.config.attributes["connection"]
context.configure(connection=connection, version_table=VERSION_TABLE)
with context.begin_transaction():
    before = context.get_context().get_current_revision()
    context.run_migrations()
    if before in earlier_episodes.REVISIONS:
        earlier_episodes.rewrite(connection)
