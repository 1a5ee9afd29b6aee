"""A read-only query, whose episode ids are links."""

from itertools import islice
from typing import Any

from starlette.responses import Response

from rollbook.errors import InputError
from rollbook.explorer.visit import Visit
from rollbook.store.query import VIEWS, run_query

MAX_ROWS, MAX_SECONDS = 1000, 10.0
_MAX_CELL = 2000
_EXAMPLE = """SELECT episode_id, label, task, total_reward
FROM episodes
ORDER BY total_reward DESC NULLS LAST
LIMIT 20"""


def sql_page(visit: Visit) -> Response:
    query, problem = visit.get("query"), None
    names: list[str] = []
    rows: list[list[Any]] = []
    # A link on another site only fills in the query: the user decides whether to run it.
    if query and visit.request.headers.get("sec-fetch-site") in (None, "none", "same-origin"):
        try:
            with run_query(visit.store, query, seconds=MAX_SECONDS) as (names, found):
                rows = [list(map(_cell, row)) for row in islice(found, MAX_ROWS + 1)]
        except InputError as error:
            names, problem = [], str(error)
    return visit.render(
        "sql.html",
        query=query or _EXAMPLE,
        names=names,
        rows=rows[:MAX_ROWS],
        is_cut=len(rows) > MAX_ROWS,
        problem=problem,
        views=VIEWS.split(", "),
    )


def _cell(value: Any) -> Any:
    if isinstance(value, int | float | None):
        return value
    text = str(value)
    return text if len(text) <= _MAX_CELL else f"{text[:_MAX_CELL]}… ({len(text):,} characters)"
