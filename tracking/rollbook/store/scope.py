"""Which of a run's episodes its figures are about."""

from typing import Any

from sqlalchemy import ColumnElement, Select, Table, exists, select

from rollbook.records.run import EVAL_SPLIT, TRAINING
from rollbook.store.episodes import of_run
from rollbook.store.tables import episodes, runs

Condition = ColumnElement[bool]

TRAINED_ON = f"COALESCE(split, '') <> '{EVAL_SPLIT}'"
"""What `counted` asks of a training's rollouts, for the queries that we hand to the user."""


def counted(run_id: str) -> Condition:
    """A run's episodes, less those of a trainer's own evaluation, which are not training."""
    is_training = exists().where(runs.c.run_id == run_id, runs.c.kind == TRAINING)
    return of_run(run_id) & (episodes.c.split.is_distinct_from(EVAL_SPLIT) | ~is_training)


def select_counted(table: Table, chosen: Condition, *columns: Any) -> Select[*tuple[Any, ...]]:
    """Rows of the chosen episodes that did not error."""
    joined = select(*columns).select_from(table.join(episodes))
    return joined.where(chosen, episodes.c.status != "error")
