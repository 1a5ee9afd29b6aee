"""The newest rollouts of a training."""

from rollbook.store.database import Store
from rollbook.store.reader import read_page
from rollbook.store.selection import Page, Selection


def read_latest_ids(store: Store, run_id: str, count: int) -> list[int]:
    """Oldest first."""
    rows = read_page(store, Selection.for_metrics(run_id), Page(count, descending=True))
    return [row.episode_id for row in reversed(rows)]
