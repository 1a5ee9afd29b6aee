"""A query's result as NumPy columns, with no work in Python for each row."""

from collections.abc import Iterable
from typing import Any, cast

import numpy as np
from sqlalchemy import Connection, Select

from rollbook.records.frame import Flags, Floats, Integers, Texts, numbered
from rollbook.store.encoding import unescape


def fetch(connection: Connection, query: Select[*tuple[Any, ...]], *kinds: type) -> list[Any]:
    """An array of each kind: `int`, `float` (NaN for null), or `object` for text as stored."""
    layout = np.dtype([("", kind) for kind in kinds])
    with connection.execute(query) as result:
        rows = np.fromiter(cast(Iterable[Any], result.cursor), layout)
    return [rows[name].copy() for name in layout.names or ()]


def decoded(stored: Texts) -> Texts:
    """Undo the escaping of stored texts. Equal ones become one object, which saves memory."""
    listed = stored.tolist()
    unescaped = {text: text and unescape(text) for text in set(listed)}
    return np.fromiter(map(unescaped.__getitem__, listed), np.object_, len(listed))


class Places:
    """The position of each of some episodes in their columns."""

    def __init__(self, ids: Integers) -> None:
        self.count = len(ids)
        self._order = np.argsort(ids)
        self._sorted = ids[self._order]

    def by_name(
        self, ids: Integers, stored_names: Texts, values: Floats, absent: float
    ) -> dict[str, Floats]:
        """A column for each name, with the values of these ids at their positions."""
        places, is_ours = self._find(ids)
        names, codes = numbered(decoded(stored_names[is_ours]))
        table = np.full((len(names), self.count), absent)
        table[codes, places] = values[is_ours]
        return dict(zip(names, table, strict=True))

    def _find(self, ids: Integers) -> tuple[Integers, Flags]:
        is_ours = np.isin(ids, self._sorted)
        return self._order[np.searchsorted(self._sorted, ids[is_ours])], is_ours
