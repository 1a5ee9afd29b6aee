"""Removing runs."""

import time
from collections.abc import Collection

from sqlalchemy import Connection, delete, exists, false, func, literal, select, update

from rollbook.errors import InputError
from rollbook.records.run import CHECKPOINTS, TRAINING, Run
from rollbook.store.database import Store
from rollbook.store.engines import lock_out_others
from rollbook.store.run_store import refuse_if_alive
from rollbook.store.tables import episodes, metrics, runs
from rollbook.store.transcript import remove_unused_texts

CHECKPOINT_PREFIX = "checkpoint/"
"""The prefix of a checkpoint's metrics in its training run, whose own have the same names."""
_AT_ONCE = 5000
# SQLite does not queue writers: a waiting one polls every 0.1 s, so we pause for longer.
_PAUSE_S = 0.11


def delete_run(store: Store, run_id: str) -> None:
    """Delete a run with its checkpoints, their episodes and metrics, and the metrics that it gave
    its parent. A checkpoint series is deleted with its last checkpoint."""
    store.used_run_ids.clear()
    with store.writing() as connection:
        _remove(connection, _lock_with_checkpoints(connection, run_id))


def roll_back_run(store: Store, run_id: str) -> None:
    """`delete_run` in short transactions, so that other runs are written meanwhile."""
    ids = select(runs.c.run_id).where((runs.c.run_id == run_id) | (runs.c.parent_run_id == run_id))
    some = select(episodes.c.episode_id).where(episodes.c.run_id.in_(ids)).limit(_AT_ONCE)
    while True:
        with store.writing() as connection:
            removed = connection.execute(delete(episodes).where(episodes.c.episode_id.in_(some)))
        if removed.rowcount < _AT_ONCE:
            break
        time.sleep(_PAUSE_S)
    delete_run(store, run_id)


def delete_confirmed(store: Store, run_id: str, confirmed: Collection[str]) -> None:
    """Like `delete_run`, but refuse if it would delete a run that is live or not in `confirmed`."""
    with store.writing() as connection:
        deleted = _lock_with_checkpoints(connection, run_id)
        for run in deleted:
            refuse_if_alive(connection, run)
            if run.run_id not in confirmed:
                raise InputError(f"run {run_id} has just gained a checkpoint: delete it again")
        _remove(connection, deleted)


def refuse_any_alive(store: Store, deleted: Collection[Run]) -> None:
    with store.reading() as connection:
        for run in deleted:
            refuse_if_alive(connection, run)


def count_episodes(store: Store, deleted: Collection[Run]) -> int:
    chosen = (episodes.c.run_id.in_([run.run_id for run in deleted]), ~episodes.c.superseded)
    with store.reading() as connection:
        return connection.scalar(select(func.count()).where(*chosen)) or 0


def superseded_points(store: Store, run_id: str) -> list[tuple[str, int]]:
    """The name and step of each metric that was deleted, abandoned or logged again."""
    chosen = (metrics.c.run_id == run_id, metrics.c.superseded, metrics.c.step.is_not(None))
    with store.reading() as connection:
        rows = connection.execute(select(metrics.c.name, metrics.c.step).where(*chosen))
        return [(name, step) for name, step in rows]


def _lock_with_checkpoints(connection: Connection, run_id: str) -> list[Run]:
    """Lock the run and its checkpoints against writers, and return them with the run last."""
    lock_out_others(connection)
    own, children = [
        connection.execute(select(runs).where(column == run_id).with_for_update()).mappings().all()
        for column in (runs.c.run_id, runs.c.parent_run_id)
    ]
    return [Run(**row) for row in (*children, *own)]


def _remove(connection: Connection, deleted: list[Run]) -> None:
    if not deleted:
        return
    head = deleted[-1]
    if head.parent_run_id and head.checkpoint_step is not None:
        _withdraw_from_parent(connection, head)
    for run in deleted:
        connection.execute(delete(runs).where(runs.c.run_id == run.run_id))
    remove_unused_texts(connection)
    is_childless = ~exists().where(runs.alias().c.parent_run_id == head.parent_run_id)
    is_its_series = (runs.c.run_id == head.parent_run_id, runs.c.kind == CHECKPOINTS)
    connection.execute(delete(runs).where(*is_its_series, is_childless))


def _withdraw_from_parent(connection: Connection, run: Run) -> None:
    """Withdraw a checkpoint's metrics from its parent. If that step has another finished
    evaluation, the newest one's metrics replace them."""
    parent, step = run.parent_run_id, run.checkpoint_step
    kind = connection.scalar(select(runs.c.kind).where(runs.c.run_id == parent))
    same_step = (runs.c.parent_run_id == parent, runs.c.checkpoint_step == step)
    replacement = connection.scalar(
        select(runs.c.run_id)
        .where(*same_step, runs.c.run_id != run.run_id, runs.c.status == "finished")
        .order_by(runs.c.created_at.desc())
    )
    summary = metrics.alias()
    name = literal(CHECKPOINT_PREFIX if kind == TRAINING else "") + summary.c.name
    names = select(name).where(summary.c.step.is_(None))
    from_checkpoint = metrics.c.name.in_(
        names.where(summary.c.run_id.in_([run.run_id, replacement]))
    )
    at_its_step = (metrics.c.run_id == parent, metrics.c.step == step)
    # Superseded and not removed, which is how publishing knows that MLflow must lose them too.
    connection.execute(update(metrics).where(*at_its_step, from_checkpoint).values(superseded=True))
    kept = ("value", "value_kind", "logged_at")
    inherited = names.add_columns(literal(parent), literal(step), false(), *summary.c[kept])
    connection.execute(
        metrics.insert().from_select(
            ("name", "run_id", "step", "superseded", *kept),
            inherited.where(summary.c.run_id == replacement, ~summary.c.superseded),
        )
    )
