"""The episodes that an address names."""

import math
import threading
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from rollbook.analysis.slices import slice_name
from rollbook.api.episodes import named_value, select_episodes, with_series
from rollbook.errors import InputError
from rollbook.explorer import results
from rollbook.explorer.visit import Visit
from rollbook.reports.scan_text import pattern_name
from rollbook.results.slices import slice_by
from rollbook.store.query import run_query
from rollbook.store.reader import read_frame
from rollbook.store.search import TextSearch
from rollbook.store.selection import Page, Selection

RESULTS = ("succeeded", "failed", "errored", "unscored", "truncated")
_SEARCH_S = 0.4


class Listing(NamedTuple):
    asked: Selection
    """What the address means."""
    found: Selection
    """The same, with a text search replaced by its matches so far."""
    search: TextSearch | None
    subset: str | None
    """The finding, pattern or slice that it is narrowed to."""


def listing(visit: Visit) -> Listing:
    ids, subset = _subset(visit)
    asked = replace(_filters(visit), episode_ids=ids)
    if visit.get("result") == "unscored":  # which the views cannot tell from never graded
        columns = read_frame(visit.store, replace(asked, contains=None))
        asked = replace(asked, episode_ids=columns.ids[columns.unscored].tolist())
    if not asked.contains:
        return Listing(asked, asked, None, subset)
    search, lock = visit.remember(
        ("search", asked.sql()),
        visit.runs,
        lambda: (TextSearch(visit.store, asked), threading.Lock()),
    )
    with lock:
        search.advance(visit.store, _SEARCH_S)
        return Listing(asked, Selection.of_ids(list(search.matches)), search, subset)


def page_at(visit: Visit, limit: int, offset: int) -> Page:
    return Page(limit, offset, visit.get("sort") or "episode_id", bool(visit.get("descending")))


def _filters(visit: Visit) -> Selection:
    if (result := visit.get("result")) not in (None, *RESULTS):
        raise InputError(f"result is {result!r:.40}: use {', '.join(RESULTS)}")
    named: dict[str, Any] = {name: visit.get(name) for name in ("task", "tool", "step", "group")}
    named |= {name: result == name for name in RESULTS[:3]}
    selection = select_episodes(contains=visit.get("text"), **named)
    outcome, annotation = named_value(visit.get("outcome")), named_value(visit.get("annotation"))
    if outcome and isinstance(outcome[1], str):
        raise InputError(
            f"the outcome {outcome[0]} is a flag or a number: give NAME or NAME=NUMBER"
        )
    return replace(
        selection,
        run_ids=with_series(visit.store, visit.runs) or None,
        statuses=["truncated"] if result == "truncated" else selection.statuses,
        splits=visit.all("split") or None,
        without_trainer_eval=bool(visit.get("trained")),
        rewards=(_number(visit, "from"), _number(visit, "below")),
        outcomes={outcome[0]: float(outcome[1])} if outcome else {},
        annotation=annotation,
        term=visit.get("term"),
    )


def _subset(visit: Visit) -> tuple[list[int] | None, str | None]:
    """Those that only an analysis can list."""
    kind, text, by = visit.get("finding"), visit.get("pattern"), visit.get("by")
    if not (kind or text or by):
        return None, None
    if not visit.runs:
        raise InputError("a finding, a pattern or a slice needs its run")
    run = visit.runs[0]
    if by:
        value = visit.request.query_params.get("value")
        columns = results.columns(visit, run)
        members = slice_by(visit.store, [run.run_id], [columns], by).members.get(value)
        return columns.ids[members[0]].tolist() if members else [], f"{by}: {slice_name(value)}"
    for finding in results.audit(visit, run).findings if kind else ():
        if (finding.kind, finding.term) == (kind, visit.get("of")):
            with run_query(visit.store, finding.sql) as (names, rows):
                return [row[names.index("episode_id")] for row in rows], finding.evidence
    for pattern in results.scan(visit, run).patterns if text else ():
        if f"{pattern.kind}:{pattern.text}" == text:
            return pattern.episode_ids.tolist(), f"Episodes with {pattern_name(pattern)}"
    raise InputError(f"run {run.run_id} no longer has this finding or pattern: open the run again")


def _number(visit: Visit, name: str) -> float | None:
    if (given := visit.get(name)) is None:
        return None
    with suppress(ValueError):
        if math.isfinite(number := float(given)):
            return number
    raise InputError(f"the reward {given!r:.40} is not a number: give one such as 0.5")
