"""What a training's evidence reads beyond a run's figures: steps, and the parts of a reward."""

from typing import NamedTuple

import numpy as np
from sqlalchemy import exists, func, select

from rollbook.records.run import Metric
from rollbook.store.arrays import Floats, Integers, Places, fetch
from rollbook.store.database import Store
from rollbook.store.episodes import of_run
from rollbook.store.scope import counted, select_counted
from rollbook.store.tables import episodes, metrics, outcomes


class TrainingColumns(NamedTuple):
    """One entry for each episode that was asked for, in that order. NaN means missing."""

    train_step: Floats
    env_reward: Floats
    terminal_reward: Floats


def read_training_columns(store: Store, run_id: str, ids: Integers) -> TrainingColumns:
    query = select(*episodes.c["episode_id", *TrainingColumns._fields]).where(counted(run_id))
    with store.reading() as connection:
        owners, *columns = fetch(connection, query, int, float, float, float)
    places = Places(ids)
    return TrainingColumns(*(places.spread(owners, column, np.nan) for column in columns))


def has_terminal_rewards(store: Store, run_id: str) -> bool:
    found = exists().where(counted(run_id), episodes.c.terminal_reward.is_not(None))
    with store.reading() as connection:
        return bool(connection.scalar(select(found)))


def read_outcome_names(store: Store, run_id: str) -> list[str]:
    """In the order in which the episodes give them, also those that never have a value."""
    query = select_counted(outcomes, counted(run_id), outcomes.c.name).group_by(outcomes.c.name)
    with store.reading() as connection:
        order = func.max(outcomes.c.position), outcomes.c.name
        return list(connection.scalars(query.order_by(*order)))


def read_last_step(store: Store, run_id: str) -> int | None:
    """The furthest training step that a rollout or a metric of the run belongs to."""
    queries = (
        select(func.max(episodes.c.train_step)).where(counted(run_id)),
        select(func.max(metrics.c.step)).where(metrics.c.run_id == run_id, ~metrics.c.superseded),
    )
    with store.reading() as connection:
        steps = [connection.scalar(query) for query in queries]
    return max((step for step in steps if step is not None), default=None)


def count_rollouts(store: Store, run_id: str) -> tuple[int, int, int]:
    """Those trained on, those of them that errored, and those of the trainer's own evaluation."""
    trained = counted(run_id)
    query = select(
        func.count().filter(trained),
        func.count().filter(trained, episodes.c.status == "error"),
        func.count().filter(~trained),
    )
    with store.reading() as connection:
        count, errors, others = connection.execute(query.where(of_run(run_id))).one()
    return count, errors, others


def read_latest_ids(store: Store, run_id: str, count: int) -> list[int]:
    """Of the rollouts that were stored last, oldest first."""
    column = episodes.c.episode_id
    query = select(column).where(counted(run_id)).order_by(column.desc()).limit(count)
    with store.reading() as connection:
        return sorted(connection.scalars(query))


def read_latest(store: Store, run_id: str, name: str) -> Metric | None:
    """A metric at the last step at which it has a finite value."""
    query = (
        select(*metrics.c["name", "value", "step"])
        .where(metrics.c.run_id == run_id, ~metrics.c.superseded, metrics.c.name == name)
        .where(metrics.c.step.is_not(None), metrics.c.value.is_not(None))
        .order_by(metrics.c.step.desc())
        .limit(1)
    )
    with store.reading() as connection:
        row = connection.execute(query).first()
    return Metric(*row) if row else None
