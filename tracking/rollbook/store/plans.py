"""Which episodes a run is to have, and which it has."""

from typing import Any

from sqlalchemy import select, update

from rollbook.store.database import Store
from rollbook.store.episodes import of_run
from rollbook.store.tables import episodes, plans

_IS_ERROR = episodes.c.status == "error"


def read_plan(store: Store, run_id: str) -> dict[str, Any] | None:
    """None for a run that was logged or imported. Empty for one from before plans were kept."""
    query = select(plans.c.plan).where(plans.c.run_id == run_id)
    with store.reading() as connection:
        plan: dict[str, Any] | None = connection.scalar(query)
    return plan


def filled_positions(store: Store, run_id: str, size: int, *, errors: bool = True) -> bytearray:
    """A 1 for each place in the plan that has its episode. Without `errors`, those do not count."""
    query = select(episodes.c.position).where(of_run(run_id), episodes.c.position < size)
    filled = bytearray(size)
    with store.reading() as connection:
        chosen = query if errors else query.where(~_IS_ERROR)
        for position in connection.scalars(chosen.execution_options(yield_per=10_000)):
            filled[position] = 1
    return filled


def supersede_errors(store: Store, run_id: str) -> None:
    with store.writing() as connection:
        connection.execute(
            update(episodes).where(of_run(run_id), _IS_ERROR).values(superseded=True)
        )
