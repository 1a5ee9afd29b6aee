"""SQL over the store."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tracking.files import replacing
from tracking.reports.query_output import write_rows
from tracking.settings import Home, StrPath
from tracking.store.database import Store
from tracking.store.query import Answer, run_query


def query(sql: str, *, home: StrPath | None = None) -> list[dict[str, Any]]:
    """The rows of one SELECT over the views, each a dictionary. It cannot change the store."""
    with open_query(sql, home) as (columns, rows):
        return [dict(zip(columns, row, strict=True)) for row in rows]


@contextmanager
def open_query(sql: str, home: StrPath | None) -> Iterator[Answer]:
    with Store(Home.locate(home)) as store, run_query(store, sql) as answer:
        yield answer


def save_query(sql: str, form: str, path: Path, home: StrPath | None) -> None:
    """Write the rows to a file, which stays as it was if the query fails half way."""
    with open_query(sql, home) as answer, replacing(path, "--output") as file:
        write_rows(*answer, form, file)
