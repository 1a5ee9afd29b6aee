"""Each episode's turns, tool calls, tokens and cost, for summaries of very many episodes."""

from typing import Any

from sqlalchemy import ColumnElement, Connection, Double, and_, case, cast, func, null, select

from rollbook.store import schema
from rollbook.store.derived import Totals
from rollbook.store.tables import episodes, turns


def total_columns(connection: Connection) -> dict[str, ColumnElement[Any]]:
    """What to select from `tables.episodes` for each field of `Totals`.

    An old store has no columns for them. There they are summed from the turns, and the tool
    calls are unknown until it is upgraded.
    """
    if schema.has_conversations(connection):
        return {name: episodes.c[name] for name in Totals._fields}
    is_cut_off = case(
        (turns.c.finish_reason == "length", 1), (turns.c.finish_reason.is_not(None), 0)
    )
    sums = {
        "turn_count": func.nullif(func.count(), 0),
        "input_tokens": _sum_if_known(turns.c.input_tokens),
        "output_tokens": _sum_if_known(turns.c.output_tokens),
        "finish_reason_count": func.nullif(func.count(turns.c.finish_reason), 0),
        "length_cutoff_count": func.sum(is_cut_off),
    }
    of_episode = turns.c.episode_id == episodes.c.episode_id
    return {
        name: select(sums[name]).where(of_episode).correlate(episodes).scalar_subquery()
        if name in sums
        else cast(null(), Double)
        for name in Totals._fields
    }


def _sum_if_known(column: ColumnElement[Any]) -> ColumnElement[Any]:
    is_unknown = and_(column.is_(None), turns.c.completion_start.is_not(None))
    return case((func.count(case((is_unknown, 1))) == 0, func.sum(cast(column, Double))))
