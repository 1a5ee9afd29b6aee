"""The one way to read a selection of episodes: as a count, ids, a page, records or columns."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from sqlalchemy import Select, func, select

from rollbook.errors import InputError
from rollbook.records.episode import Episode
from rollbook.records.run import Metric
from rollbook.store import audit_columns, columns, saved_columns
from rollbook.store.arrays import Integers
from rollbook.store.audit_columns import AuditColumns
from rollbook.store.columns import ORDER, EpisodeColumns, TrainingColumns
from rollbook.store.database import Store
from rollbook.store.episodes import load_episodes
from rollbook.store.selection import EpisodeRow, Page, Selection
from rollbook.store.tables import episodes, metrics, outcomes, runs, terms

_FEWEST_SAVED = 2000


def count_episodes(store: Store, selection: Selection) -> int:
    return int(_values(store, _select(selection, func.count()))[0])


def read_ids(store: Store, selection: Selection) -> Sequence[int]:
    """Run by run, in the order of each run's plan."""
    query = _select(selection, episodes.c.episode_id).order_by(*ORDER)
    store.used_run_ids.update(selection.run_ids or ())
    with store.reading() as connection:
        return array("q", connection.scalars(query))  # 8 bytes an episode


def read_page(store: Store, selection: Selection, page: Page) -> list[EpisodeRow]:
    with store.reading() as connection:
        return [EpisodeRow(*row) for row in connection.execute(selection.listing(page))]


def read_episodes(store: Store, selection: Selection) -> Iterator[tuple[int, Episode]]:
    """Each episode with its id, in the order of `read_ids`, and a few in memory at a time.

    A selection of ids alone gives exactly those, in that order, even if they have been superseded.
    """
    ids = selection.episode_ids
    if ids is None or replace(selection, episode_ids=None) != Selection():
        ids = read_ids(store, selection)
    yield from load_episodes(store, ids)


def find_episode(store: Store, run_id: str, episode_id: int) -> Episode:
    """An episode of a run, or of one of its checkpoints."""
    query = select(*runs.c["run_id", "parent_run_id"]).join(episodes)
    with store.reading() as connection:
        owners = connection.execute(query.where(episodes.c.episode_id == episode_id)).first()
    if owners is None:
        raise InputError(f"there is no episode {episode_id}: 'rollbook show {run_id}' lists them")
    if run_id not in owners:
        raise InputError(
            f"episode {episode_id} belongs to run {owners.run_id}: name that run, or take an id "
            f"from 'rollbook show {run_id}'"
        )
    return next(load_episodes(store, [episode_id]))[1]


def read_columns(store: Store, selection: Selection, *, with_terms: bool = True) -> EpisodeColumns:
    """In the order of `read_ids`. Terms are most of a run's rows, so they can be left out."""
    store.used_run_ids.update(selection.run_ids or ())
    saved, chosen = saved_columns.load(store, selection, "episodes"), selection.condition()
    with store.reading() as connection:
        if saved is None:
            own = columns.episode_columns(connection, chosen, with_terms)
        else:
            own = EpisodeColumns(**saved)
            own = own if with_terms else replace(own, terms={})
        return columns.with_annotations(connection, chosen, own)


def save_columns(store: Store, run_id: str) -> None:
    """Keep the columns of a large run that has ended, unless they are kept already."""
    selection = Selection.for_metrics(run_id)
    is_large = count_episodes(store, selection) >= _FEWEST_SAVED
    if not is_large or saved_columns.load(store, selection, "ids"):
        return
    state, chosen = saved_columns.run_state(store, run_id), selection.condition()
    with store.reading() as connection:
        own = columns.episode_columns(connection, chosen, with_terms=True)
        training = columns.training_columns(connection, chosen, own.ids)
        audit = audit_columns.audit_columns(connection, chosen, own.ids)
    parts = {"episodes": vars(own), "training": training._asdict(), "audit": audit._asdict()}
    saved_columns.save(store, run_id, state, parts | {"ids": {"ids": own.ids}})


def _saved(store: Store, selection: Selection, ids: Integers, part: str) -> dict[str, Any] | None:
    known = saved_columns.load(store, selection, "ids")
    is_same = known and np.array_equal(known["ids"], ids)
    return saved_columns.load(store, selection, part) if is_same else None


def read_training_columns(store: Store, selection: Selection, ids: Integers) -> TrainingColumns:
    """More columns for the `ids` that `read_columns` gave, even if the run has grown since."""
    if saved := _saved(store, selection, ids, "training"):
        return TrainingColumns(**saved)
    with store.reading() as connection:
        return columns.training_columns(connection, selection.condition(), ids)


def read_audit_columns(store: Store, selection: Selection, ids: Integers) -> AuditColumns:
    """Likewise. These take a pass over every step and completion."""
    if saved := _saved(store, selection, ids, "audit"):
        return AuditColumns(**saved)
    with store.reading() as connection:
        return audit_columns.audit_columns(connection, selection.condition(), ids)


def read_term_names(store: Store, selection: Selection) -> list[str]:
    return sorted(_values(store, _select(selection, terms.c.term).join(terms).distinct()))


def read_outcome_names(store: Store, selection: Selection) -> list[str]:
    """In the order in which the episodes give them, including those that never have a value."""
    query = _select(selection, outcomes.c.name).join(outcomes).group_by(outcomes.c.name)
    return _values(store, query.order_by(func.max(outcomes.c.position), outcomes.c.name))


def has_only_errors(store: Store, selection: Selection) -> bool:
    is_error = episodes.c.status == "error"
    some = _select(selection, episodes.c.episode_id).limit(1)
    return not _values(store, some.where(~is_error)) and bool(_values(store, some))


def has_terminal_rewards(store: Store, selection: Selection) -> bool:
    column = episodes.c.terminal_reward
    return bool(_values(store, _select(selection, column).where(column.is_not(None)).limit(1)))


def read_last_step(store: Store, run_id: str) -> int | None:
    """The highest training step of the run's rollouts and metrics."""
    queries = (
        _select(Selection.for_metrics(run_id), func.max(episodes.c.train_step)),
        select(func.max(metrics.c.step)).where(metrics.c.run_id == run_id, ~metrics.c.superseded),
    )
    steps = [_values(store, query)[0] for query in queries]
    return max((step for step in steps if step is not None), default=None)


def read_latest_metric(store: Store, run_id: str, name: str) -> Metric | None:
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


def _select(selection: Selection, value: Any) -> Select[Any]:
    return select(value).select_from(episodes).where(selection.condition())


def _values(store: Store, query: Select[Any]) -> list[Any]:
    with store.reading() as connection:
        return list(connection.scalars(query))
