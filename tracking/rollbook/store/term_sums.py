"""What each reward term paid in each episode. Terms are most of a run's rows."""

from typing import Any, NamedTuple

import numpy as np
from sqlalchemy import ColumnElement, Connection, case, func

from rollbook.store.arrays import Flags, Floats, Integers, Places, fetch
from rollbook.store.scope import Condition, select_counted
from rollbook.store.tables import episodes, terms

_LARGEST = 1e290
_SAMPLED_EPISODES = 200
_MOST_COLUMNS = 16  # every row is tested for each, so beyond this sorting the rows is quicker


class TermSums(NamedTuple):
    paid: dict[str, Floats]
    """0 where a term never came up, and NaN where a part of it is unknown."""
    has_terms: Flags
    non_finite_count: int


def summable(column: ColumnElement[Any]) -> ColumnElement[Any]:
    """Null where it is so large that PostgreSQL would answer a sum with an overflow error."""
    return case((func.abs(column) < _LARGEST, column))


def whole_sum(column: ColumnElement[Any]) -> ColumnElement[Any]:
    """Null unless every part is known."""
    parts = summable(column)
    return case((func.count(parts) == func.count(), func.sum(parts)))


def read_term_sums(connection: Connection, chosen: Condition, ids: Integers) -> TermSums:
    """The usual terms get a column each, which spares the database a sort of all their rows.

    An episode with any other term, or with a value that is not an ordinary number, is read again.
    """
    places = Places(ids)
    names = _usual_names(connection, chosen, ids)
    if not 0 < len(names) <= _MOST_COLUMNS:
        return _by_sorting(connection, chosen, places)
    is_usual = (func.abs(terms.c.value) < _LARGEST) & terms.c.term.in_(names)
    sums = [func.sum(terms.c.value).filter(terms.c.term == name) for name in names]
    query = select_counted(terms, chosen & is_usual, episodes.c.episode_id, func.count(), *sums)
    query = query.group_by(episodes.c.episode_id)
    owners, counts, *columns = fetch(connection, query, int, int, *[float] * len(names))
    paid = {
        name: places.spread(owners, np.nan_to_num(column), 0.0)
        for name, column in zip(names, columns, strict=True)
    }
    has_terms = places.spread(owners, counts > 0, False)
    if counts.sum() == connection.scalar(select_counted(terms, chosen, func.count())):
        return TermSums(paid, has_terms, 0)

    unusual = select_counted(terms, chosen & is_usual.is_not(True), terms.c.episode_id)
    rest = _by_sorting(connection, episodes.c.episode_id.in_(unusual.correlate(None)), places)
    for name, column in rest.paid.items():
        paid[name] = np.where(rest.has_terms, column, paid.get(name, 0.0))
    return TermSums(dict(sorted(paid.items())), has_terms | rest.has_terms, rest.non_finite_count)


def _usual_names(connection: Connection, chosen: Condition, ids: Integers) -> list[str]:
    sample = ids[:: len(ids) // _SAMPLED_EPISODES + 1].tolist()
    query = select_counted(terms, chosen & episodes.c.episode_id.in_(sample), terms.c.term)
    return sorted(connection.scalars(query.distinct().limit(_MOST_COLUMNS + 1)))


def _by_sorting(connection: Connection, chosen: Condition, places: Places) -> TermSums:
    keys = terms.c.episode_id, terms.c.term
    figures = whole_sum(terms.c.value), func.count(terms.c.value_kind)
    query = select_counted(terms, chosen, *keys, *figures).group_by(*keys)
    owners, names, paid, non_finite = fetch(connection, query, int, object, float, int)
    has_terms = places.spread(owners, np.ones(len(owners), dtype=np.bool_), False)
    return TermSums(places.by_name(owners, names, paid, 0.0), has_terms, int(non_finite.sum()))
