"""What the reward audit reads beyond a run's figures: training steps, payouts and answers."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any
from zlib import adler32, crc32

import numpy as np
from sqlalchemy import Connection, Select, Table, Text, and_, func, select, type_coerce

from tracking.episode import TERM_TOLERANCE
from tracking.store.columns import Floats, Integers, Texts, summable, whole_sum
from tracking.store.database import Store
from tracking.store.scope import counted, select_counted
from tracking.store.tables import details, episodes, steps, terms, turns

NO_ANSWER = -1
STEP_ROUNDING = TERM_TOLERANCE + 1e-10
"""How far a step's terms may be from its reward, with a little to spare for binary fractions."""


@dataclass(frozen=True)
class AuditColumns:
    """One entry for each episode that was asked for, in that order."""

    train_step: Floats
    group: Texts
    split: Texts
    payouts: dict[str, Floats]
    """How many times each term was above zero."""
    steps_with_terms: Floats
    step_total: Floats
    """The sum of the steps' own rewards."""
    step_gap: Floats
    """The furthest that one step's terms are from its reward, over the steps where all is known."""
    completions: Integers
    """A digest of all that the policy wrote, or `NO_ANSWER`."""
    actions: Integers
    """A digest of all that it did, or `NO_ANSWER`."""


def read_audit_columns(store: Store, run_id: str, ids: Integers) -> AuditColumns:
    """Rows of other episodes are passed over, since a run that is under way keeps growing."""
    index = {episode_id: position for position, episode_id in enumerate(ids.tolist())}
    places = select(*episodes.c["episode_id", "train_step", "group_id", "split"])
    with store.reading() as connection:
        place = spread(connection.execute(places.where(counted(run_id))), index, (None,) * 3)
        sums = spread(connection.execute(_step_sums(run_id)), index, (0, 0, 0))
        steps_with_terms, step_total, step_gap = np.nan_to_num(sums.astype(np.float64))
        return AuditColumns(
            train_step=place[0].astype(np.float64),
            group=place[1],
            split=place[2],
            payouts=_payouts(connection, run_id, index),
            steps_with_terms=steps_with_terms,
            step_total=step_total,
            step_gap=step_gap,
            completions=_digests(connection, _completions(run_id), index),
            actions=_digests(connection, _actions(run_id), index),
        )


def _select(table: Table, run_id: str, *columns: Any) -> Select[*tuple[Any, ...]]:
    return select_counted(table, counted(run_id), table.c.episode_id, *columns)


def spread(rows: Iterable[Sequence[Any]], index: dict[int, int], absent: Sequence[Any]) -> Texts:
    """Rows that begin with an episode's id, as columns in the order of `index`."""
    by_id = {row[0]: row[1:] for row in rows}
    ordered = [by_id.get(episode_id, absent) for episode_id in index]
    return np.array(ordered, dtype=np.object_).reshape(len(index), len(absent)).T


def _step_sums(run_id: str) -> Select[*tuple[Any, ...]]:
    paid = (
        _select(terms, run_id, terms.c.step, whole_sum(terms.c.value).label("sum"))
        .group_by(terms.c.episode_id, terms.c.step)
        .subquery()
    )
    reward = summable(steps.c.reward)
    gap = func.max(func.abs(reward - paid.c.sum))
    return (
        _select(steps, run_id, func.count(paid.c.step), func.sum(reward), gap)
        .outerjoin(paid, and_(paid.c.episode_id == steps.c.episode_id, paid.c.step == steps.c.step))
        .group_by(steps.c.episode_id)
    )


def _payouts(connection: Connection, run_id: str, index: dict[int, int]) -> dict[str, Floats]:
    query = _select(terms, run_id, terms.c.term, func.count()).where(terms.c.value > 0)
    counts: dict[str, Floats] = defaultdict(lambda: np.zeros(len(index)))
    rows = connection.execute(query.group_by(terms.c.episode_id, terms.c.term))
    for episode_id, term, count in rows:
        if episode_id in index:
            counts[term][index[episode_id]] = count
    return dict(counts)


def _completions(run_id: str) -> Select[*tuple[Any, ...]]:
    text = func.substr(
        details.c.transcript, turns.c.completion_start + 1, turns.c.completion_length
    )
    return (
        _select(turns, run_id, turns.c.turn, text)
        .join(details, details.c.episode_id == turns.c.episode_id)
        .where(turns.c.completion_start.is_not(None))
    )


def _actions(run_id: str) -> Select[*tuple[Any, ...]]:
    text = type_coerce(func.coalesce(steps.c.action, steps.c.action_label), Text)
    return _select(steps, run_id, steps.c.step, text).where(text.is_not(None))


def _digests(
    connection: Connection, query: Select[*tuple[Any, ...]], index: dict[int, int]
) -> Integers:
    """A sum over each episode's numbered texts, so that the database need not sort them."""
    sums: dict[int, int] = defaultdict(int)
    for episode_id, number, text in connection.execute(query.execution_options(yield_per=2000)):
        encoded = text.encode()
        sums[episode_id] += hash((number, crc32(encoded), adler32(encoded)))
    digests = [
        sums[episode_id] % 2**63 if episode_id in sums else NO_ANSWER for episode_id in index
    ]
    return np.array(digests, dtype=np.int64)
