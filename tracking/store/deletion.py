"""Removing runs."""

from sqlalchemy import delete

from tracking.store.database import Store
from tracking.store.tables import runs


def delete_run(store: Store, run_id: str) -> None:
    """Remove a run with its checkpoints, and all their episodes and metrics."""
    with store.writing() as connection:
        connection.execute(delete(runs).where(runs.c.parent_run_id == run_id))
        connection.execute(delete(runs).where(runs.c.run_id == run_id))
