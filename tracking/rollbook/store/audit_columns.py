"""What the reward audit reads beyond a run's figures: training steps, payouts and answers."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any
from zlib import adler32, crc32

import numpy as np
from sqlalchemy import Connection, Select, Table, and_, bindparam, func, select

from rollbook.records.episode import TERM_TOLERANCE
from rollbook.store.arrays import Floats, Integers, Places, Texts, decoded, fetch
from rollbook.store.database import Store
from rollbook.store.scope import Condition, counted, select_counted
from rollbook.store.tables import details, episodes, steps, terms, turns
from rollbook.store.term_sums import summable, whole_sum

NO_ANSWER = -1
_READ_AT_ONCE = 200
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
    places, chosen = Places(ids), counted(run_id)
    query = select(*episodes.c["episode_id", "train_step", "group_id", "split"]).where(chosen)
    with store.reading() as connection:
        owners, train_step, group, split = fetch(connection, query, int, float, object, object)
        stepped, *sums = fetch(connection, _step_sums(chosen), int, float, float, float)
        steps_with_terms, step_total, step_gap = (
            places.spread(stepped, np.nan_to_num(column), 0.0) for column in sums
        )
        completions, actions = _answers(connection, ids)
        return AuditColumns(
            train_step=places.spread(owners, train_step, np.nan),
            group=places.spread(owners, decoded(group), None),
            split=places.spread(owners, decoded(split), None),
            payouts=_payouts(connection, chosen, places),
            steps_with_terms=steps_with_terms,
            step_total=step_total,
            step_gap=step_gap,
            completions=completions,
            actions=actions,
        )


def read_fingerprint(store: Store, run_id: str) -> tuple[Any, ...]:
    """Changes whenever the episodes that count do: none is ever edited, and no id comes twice."""
    column = episodes.c.episode_id
    query = select(func.count(), func.sum(column), func.max(column)).where(counted(run_id))
    with store.reading() as connection:
        return tuple(connection.execute(query).one())


def _select(table: Table, chosen: Condition, *columns: Any) -> Select[*tuple[Any, ...]]:
    return select_counted(table, chosen, table.c.episode_id, *columns)


def _step_sums(chosen: Condition) -> Select[*tuple[Any, ...]]:
    paid = (
        _select(terms, chosen, terms.c.step, whole_sum(terms.c.value).label("sum"))
        .group_by(terms.c.episode_id, terms.c.step)
        .subquery()
    )
    owner, reward = episodes.c.episode_id, summable(steps.c.reward)
    gap = func.max(func.abs(reward - paid.c.sum))
    return (
        select_counted(steps, chosen, owner, func.count(paid.c.step), func.sum(reward), gap)
        .outerjoin(paid, and_(paid.c.episode_id == steps.c.episode_id, paid.c.step == steps.c.step))
        .group_by(owner)
    )


def _payouts(connection: Connection, chosen: Condition, places: Places) -> dict[str, Floats]:
    query = _select(terms, chosen, terms.c.term, func.count()).where(terms.c.value > 0)
    query = query.group_by(terms.c.episode_id, terms.c.term)
    owners, names, counts = fetch(connection, query, int, object, float)
    return places.by_name(owners, names, counts, 0.0)


def _answers(connection: Connection, ids: Integers) -> tuple[Integers, Integers]:
    """The digests of the completions and of the actions, with few texts in memory at a time."""
    among = episodes.c.episode_id.in_(bindparam("ids", expanding=True))
    transcripts = _select(details, among, details.c.transcript)
    spans = _select(turns, among, *turns.c["turn", "completion_start", "completion_length"])
    spans = spans.where(turns.c.completion_start.is_not(None))
    action = func.coalesce(steps.c.action, steps.c.action_label)
    actions = _select(steps, among, steps.c.step, action).where(action.is_not(None))

    def rows(query: Select[*tuple[Any, ...]], chunk: list[int]) -> Any:
        with connection.execute(query, {"ids": chunk}) as result:
            return result.cursor.fetchall()

    digests = np.empty((2, len(ids)), dtype=np.int64)
    for first in range(0, len(ids), _READ_AT_ONCE):
        part = slice(first, first + _READ_AT_ONCE)
        chunk = ids[part].tolist()
        texts = dict(rows(transcripts, chunk))
        completions = (
            (owner, turn, texts[owner][start : start + length])
            for owner, turn, start, length in rows(spans, chunk)
        )
        digests[:, part] = _digests(completions, chunk), _digests(rows(actions, chunk), chunk)
    return digests[0], digests[1]


def _digests(rows: Iterable[tuple[int, int, str]], ids: Sequence[int]) -> list[int]:
    """A sum over each episode's numbered texts, so that the database need not sort them."""
    sums: dict[int, int] = defaultdict(int)
    for episode_id, number, text in rows:
        encoded = text.encode()
        sums[episode_id] += hash((number, crc32(encoded), adler32(encoded)))
    return [sums[episode_id] % 2**63 if episode_id in sums else NO_ANSWER for episode_id in ids]
