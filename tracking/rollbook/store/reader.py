"""Reading selected episodes: as a count, ids, a page, records, a frame, sums or slice values."""

import json
from array import array
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

from sqlalchemy import Column, Select, case, func, select

from rollbook.errors import InputError
from rollbook.records.annotation import PREFIX, deciding
from rollbook.records.episode import Episode
from rollbook.records.run import Metric
from rollbook.store.annotations import read_annotations
from rollbook.store.database import Store
from rollbook.store.episodes import PLAN_ORDER, load_episodes
from rollbook.store.numbers import read_frame as read_frame
from rollbook.store.selection import EpisodeRow, Page, Selection
from rollbook.store.tables import details, episodes, metrics, outcomes, runs, steps, terms

Values = dict[int, str]
"""A column's value as text, by episode id. An episode that has none is absent."""

_SETTINGS = ("scenario", "difficulty", "split")
_DEEPEST = 2


def count_episodes(store: Store, selection: Selection) -> int:
    return int(_values(store, _select(selection, func.count()))[0])


def read_ids(store: Store, selection: Selection) -> Sequence[int]:
    """The episodes' ids, run by run, in the order of each run's plan."""
    query = _select(selection, episodes.c.episode_id).order_by(episodes.c.run_id, *PLAN_ORDER)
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


def read_step_rewards(store: Store, run_id: str) -> dict[int, float]:
    """For each step: its reward, summed over the episodes."""
    found = _step_sums(store, run_id, steps.c.reward, steps.c.step)
    return {step: reward or 0.0 for step, reward in found}


def read_step_terms(store: Store, run_id: str) -> dict[tuple[str, int | None], float]:
    """For each term and step: its value, summed over the episodes."""
    found = _step_sums(store, run_id, terms.c.value, terms.c.term, terms.c.step)
    return {(term, step): total for term, step, total in found if total is not None}


def _step_sums(store: Store, run_id: str, column: Column[Any], *keys: Column[Any]) -> Sequence[Any]:
    # PostgreSQL would answer a sum of larger values with an overflow error.
    total = func.sum(case((func.abs(column) < 1e290, column)))
    query = select(*keys, total).select_from(column.table.join(episodes)).group_by(*keys)
    chosen = Selection.for_metrics(run_id).condition(), episodes.c.status != "error"
    with store.reading() as connection:
        return connection.execute(query.where(*chosen)).all()


def read_term_names(store: Store, selection: Selection) -> list[str]:
    return sorted(_values(store, _select(selection, terms.c.term).join(terms).distinct()))


def read_outcome_names(store: Store, selection: Selection) -> list[str]:
    """The outcomes' names in the episodes' own order, including those that never have a value."""
    query = _select(selection, outcomes.c.name).join(outcomes).group_by(outcomes.c.name)
    return _values(store, query.order_by(func.max(outcomes.c.position), outcomes.c.name))


def has_only_errors(store: Store, selection: Selection) -> bool:
    is_error = episodes.c.status == "error"
    some = _select(selection, episodes.c.episode_id).limit(1)
    return not _values(store, some.where(~is_error)) and bool(_values(store, some))


def read_last_step(store: Store, run_id: str) -> int | None:
    """The highest training step of the run's rollouts and metrics."""
    queries = (
        _select(Selection.for_metrics(run_id), func.max(episodes.c.train_step)),
        select(func.max(metrics.c.step)).where(metrics.c.run_id == run_id, ~metrics.c.superseded),
    )
    found = [_values(store, query)[0] for query in queries]
    return max((step for step in found if step is not None), default=None)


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


def read_slice_values(
    store: Store, selection: Selection, names: Collection[str] | None = None
) -> dict[str, Values]:
    """The values of these columns, or of all. A nested one has a name like `extra_info.topic`."""
    found: dict[str, Values] = defaultdict(dict)

    def keep(episode_id: int, name: str, value: Any, depth: int = 1) -> None:
        if isinstance(value, dict) and depth < _DEEPEST:
            for key, item in value.items():
                keep(episode_id, f"{name}.{key}", item, depth + 1)
        elif isinstance(value, str | int | float) and (names is None or name in names):
            found[name][episode_id] = slice_text(value)

    query = select(episodes.c.episode_id, *episodes.c[_SETTINGS], details.c.metadata)
    query = query.join(details).where(selection.condition()).execution_options(yield_per=1000)
    with store.reading() as connection:
        for episode_id, *settings, metadata in connection.execute(query):
            own = {k: v for k, v in zip(_SETTINGS, settings, strict=True) if v is not None}
            for name, value in ((metadata or {}) | own).items():
                keep(episode_id, name, value)
    if names is None or any(name.startswith(PREFIX) for name in names):
        for episode_id, annotations in read_annotations(store, selection).items():
            for name, annotation in deciding(annotations).items():
                keep(episode_id, PREFIX + name, annotation.result)
    return dict(found)


def slice_text(value: str | float) -> str:
    """A value as a slice's name, such that 3 and 3.0 are the same slice."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if isinstance(value, str) else json.dumps(value)
