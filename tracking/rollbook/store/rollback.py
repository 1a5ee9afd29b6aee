"""Taking back a run that was being imported."""

import time

from sqlalchemy import delete, select

from rollbook.store.database import Store
from rollbook.store.deletion import delete_run
from rollbook.store.tables import episodes, runs

_AT_ONCE = 5000
# SQLite has no queue of writers: one that waits looks again every tenth of a second.
_PAUSE_S = 0.11


def roll_back_run(store: Store, run_id: str) -> None:
    """`delete_run` in short transactions, so that other runs are written meanwhile."""
    family = select(runs.c.run_id).where(
        (runs.c.run_id == run_id) | (runs.c.parent_run_id == run_id)
    )
    some = select(episodes.c.episode_id).where(episodes.c.run_id.in_(family)).limit(_AT_ONCE)
    while True:
        with store.writing() as connection:
            removed = connection.execute(delete(episodes).where(episodes.c.episode_id.in_(some)))
        if removed.rowcount < _AT_ONCE:
            break
        time.sleep(_PAUSE_S)
    delete_run(store, run_id)
