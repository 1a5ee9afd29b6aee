"""Which episodes a run is to have, and which it has."""

from typing import Any

from sqlalchemy import select

from rollbook.store.database import Store
from rollbook.store.episodes import of_run
from rollbook.store.reader import read_frame
from rollbook.store.selection import Selection
from rollbook.store.tables import episodes, plans


def read_plan(store: Store, run_id: str) -> dict[str, Any] | None:
    """None for a run that was logged or imported. Empty for one from before plans were kept."""
    query = select(plans.c.plan).where(plans.c.run_id == run_id)
    with store.reading() as connection:
        plan: dict[str, Any] | None = connection.scalar(query)
    return plan


def filled_positions(store: Store, run_id: str, size: int) -> bytearray:
    """A 1 for each place in the plan that has its episode."""
    query = select(episodes.c.position).where(of_run(run_id), episodes.c.position < size)
    filled = bytearray(size)
    with store.reading() as connection:
        for position in connection.scalars(query.execution_options(yield_per=10_000)):
            filled[position] = 1
    return filled


def unscored_ids(store: Store, run_id: str) -> list[int]:
    columns = read_frame(store, Selection.of_run(run_id))
    return list(columns.ids[columns.unscored].tolist())
