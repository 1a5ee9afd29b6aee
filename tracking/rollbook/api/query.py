"""Read-only SQL queries on the store."""

from collections.abc import Iterator
from contextlib import contextmanager
from sys import getsizeof
from typing import Any

from rollbook.errors import InputError
from rollbook.settings import Home, StrPath
from rollbook.store.database import Store
from rollbook.store.query import Answer, Parameters, run_query
from rollbook.text import plural

_ROWS_SHOWN = 30


class Rows(list[dict[str, Any]]):
    """A list, which a notebook shows as a table."""

    def _repr_html_(self) -> str:
        from rollbook.reports.pages.saved import cell_html

        shown = [[str(value) for value in row.values()] for row in self[:_ROWS_SHOWN]]
        return cell_html([plural(len(self), "row")], [(list(self[0]), shown, ())] if self else [])


def query(
    sql: str, params: Parameters | None = None, *, home: StrPath | None = None, max_mb: float = 1000
) -> list[dict[str, Any]]:
    """The rows of one SELECT over the views, each a dictionary. It cannot change the store.

    `params` is a list of values for the query's `?`, or a dictionary for its `:name`.
    A result that takes more than `max_mb` megabytes of memory is refused.
    """
    found = Rows()
    size = 0
    with open_query(sql, home, params) as (columns, rows):
        for row in rows:
            found.append(record := dict(zip(columns, row, strict=True)))
            size += sum(map(getsizeof, row), getsizeof(record))
            if size > max_mb * 1e6:
                found.clear()  # a notebook keeps the traceback, and with it this list
                raise InputError(
                    f"the query's result takes more than {max_mb:,} MB of memory: add a LIMIT, "
                    "raise max_mb, or write it to a file with 'rollbook sql --output'"
                )
    return found


@contextmanager
def open_query(
    sql: str, home: StrPath | None, params: Parameters | None = None
) -> Iterator[Answer]:
    with Store(Home.locate(home)) as store, run_query(store, sql, params) as answer:
        yield answer
