"""The columns that only the reward audit needs: sums over steps, and digests of the answers."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple
from zlib import adler32, crc32

import numpy as np
from sqlalchemy import Connection, Select, and_, bindparam, column, func, select, table

from rollbook.store import schema
from rollbook.store.arrays import Floats, Integers, Places, fetch
from rollbook.store.columns import select_from, summable, whole_sum
from rollbook.store.selection import Condition
from rollbook.store.tables import episodes, steps, terms

NO_ANSWER = -1
_READ_AT_ONCE = 200


class AuditColumns(NamedTuple):
    """One entry for each episode."""

    positive_counts: dict[str, Floats]
    """How many times each term was above zero."""
    steps_with_terms: Floats
    step_total: Floats
    """The sum of the steps' own rewards."""
    step_gap: Floats
    """The largest gap between a step's reward and its terms, over the steps where all are known."""
    completions: Integers
    """A digest of the policy's completions and tool calls, or `NO_ANSWER`."""
    actions: Integers
    """A digest of its actions, or `NO_ANSWER`."""


def audit_columns(connection: Connection, chosen: Condition, ids: Integers) -> AuditColumns:
    places = Places(ids)
    owners, *sums = fetch(connection, _step_sums(chosen), int, float, float, float)
    with_terms, total, gap = (places.spread(owners, np.nan_to_num(each), 0.0) for each in sums)
    keys = terms.c["episode_id", "term"]
    positive = select_from(terms, chosen, *keys, func.count()).where(terms.c.value > 0)
    owners, names, counts = fetch(connection, positive.group_by(*keys), int, object, float)
    action: Any = func.coalesce(column("action"), column("action_label"))
    written: list[tuple[str, Any, Any]] = [("turns", column("turn"), column("completion"))]
    if schema.has_conversations(connection):
        written += [("tool_calls", column("position"), column(n)) for n in ("name", "arguments")]
    return AuditColumns(
        positive_counts=places.by_name(owners, names, counts, 0.0),
        steps_with_terms=with_terms,
        step_total=total,
        step_gap=gap,
        completions=_digests(connection, ids, written),
        actions=_digests(connection, ids, [("steps", column("step"), action)]),
    )


def _step_sums(chosen: Condition) -> Select[*tuple[Any, ...]]:
    keys = terms.c["episode_id", "step"]
    sums = select_from(terms, chosen, *keys, whole_sum(terms.c.value).label("sum"))
    own = sums.group_by(*keys).subquery()
    owner, reward = episodes.c.episode_id, summable(steps.c.reward)
    gap = func.max(func.abs(reward - own.c.sum))
    return (
        select_from(steps, chosen, owner, func.count(own.c.step), func.sum(reward), gap)
        .outerjoin(own, and_(own.c.episode_id == steps.c.episode_id, own.c.step == steps.c.step))
        .group_by(owner)
    )


def _digests(
    connection: Connection, ids: Integers, sources: Sequence[tuple[str, Any, Any]]
) -> Integers:
    """A sum over each episode's numbered texts, so that the database need not sort them.

    A source is a view, its column of numbers and its column of texts.
    """
    owner: Any = column("episode_id")
    is_wanted = owner.in_(bindparam("ids", expanding=True))
    queries = [
        select(owner, number, text).select_from(table(view)).where(is_wanted)
        for view, number, text in sources
    ]
    listed = ids.tolist()
    sums: dict[int, int] = defaultdict(int)
    for query, first in product(queries, range(0, len(listed), _READ_AT_ONCE)):
        with connection.execute(query, {"ids": listed[first : first + _READ_AT_ONCE]}) as result:
            for episode_id, position, value in result.cursor.fetchall():
                if value is not None:
                    encoded = value.encode()
                    sums[episode_id] += hash((position, crc32(encoded), adler32(encoded)))
    return np.array([sums[i] % 2**63 if i in sums else NO_ANSWER for i in listed], dtype=np.int64)
