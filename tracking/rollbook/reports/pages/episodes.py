"""The episodes that an address selects: as a list, as groups side by side, and a task's history."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rollbook.analysis.chart_data import split_groups
from rollbook.analysis.estimates import Estimate, is_binary, mean
from rollbook.analysis.slices import slice_name
from rollbook.errors import InputError
from rollbook.records.episode import Episode
from rollbook.records.run import TRAINING
from rollbook.reports.pages import charts
from rollbook.reports.pages.request import PageRequest, url, whole_number
from rollbook.reports.pages.transcripts import Transcript, find_match, quote
from rollbook.results.slices import slice_by
from rollbook.store.query import run_query
from rollbook.store.reader import count_episodes, read_episodes, read_frame, read_page
from rollbook.store.runs import find_run, list_checkpoints, with_series
from rollbook.store.search import TextSearch
from rollbook.store.selection import EpisodeRow, Page, Selection, named_value, step_range

LISTED, MOST_SAVED = 50, 200
RESULTS = ("succeeded", "failed", "errored", "unscored", "truncated")
_SIDE_BY_SIDE, _IN_HISTORY = 16, 200
_SEARCH_S = 0.4


class Listing(NamedTuple):
    selection: Selection
    """While a search goes on, it has only the matches so far."""
    search: TextSearch | None
    subject: str | None
    """The finding, pattern or slice that it is narrowed to."""
    own_sql: str | None

    @property
    def sql(self) -> str:
        return self.own_sql or self.selection.sql()


def listing(request: PageRequest, *, whole: bool = False) -> Listing:
    """With `whole`, a text search runs to its end."""
    filters, (ids, subject, sql) = _filters(request), _subset(request)
    selection = replace(filters, episode_ids=ids)
    if request.query.keys() - {"run", "finding", "of", "pattern", "event", "page", "sort"}:
        sql = None
    if request.get("result") == "unscored":  # which the views cannot tell from never graded
        frame = read_frame(request.store, selection)
        selection = replace(selection, episode_ids=frame.ids[frame.unscored].tolist())
    text, only_model = request.get("text") or "", request.get("in") == "model"
    style, needs_failure = request.style, bool(request.get("failed_call"))
    if not (style.search or needs_failure):
        return Listing(selection, None, subject, sql)

    def is_match(episode: Episode) -> bool:
        if needs_failure and not any(one.message.reports_failure for one in episode.entries()):
            return False
        return not style.search or find_match(episode, style, only_model) is not None

    def start() -> TextSearch:
        if not needs_failure:
            return TextSearch(request.store, selection, text, is_match)
        frame = read_frame(request.store, selection)
        with_calls = Selection.of_ids(frame.ids[frame.tool_calls != 0].tolist())
        return TextSearch(request.store, with_calls, text, is_match)

    key = selection.sql(), style.search, only_model, needs_failure
    search = request.remember("search", request.runs, start, key)
    matches = search.advance(request.store, math.inf if whole else _SEARCH_S)
    return Listing(Selection.of_ids(matches), search, subject, None)


def page_at(request: PageRequest, limit: int, offset: int) -> Page:
    return Page(limit, offset, request.get("sort") or "episode_id", bool(request.get("descending")))


def episodes_page(request: PageRequest) -> str:
    chosen, start = listing(request), request.integer("page") * LISTED
    rows = read_page(request.store, chosen.selection, page_at(request, LISTED + 1, start))
    # Counting a whole store takes longer than listing a page of it, so the page asks afterwards.
    is_counted = request.runs or chosen.search or request.get("count")
    return request.render(
        "episodes.html",
        results=list(RESULTS),
        most_saved=MOST_SAVED,
        is_live=not request.runs or any(run.status == "running" for run in request.runs),
        chosen=chosen,
        rows=describe(request, rows[:LISTED]),
        start=start,
        has_more=len(rows) > LISTED,
        total=count_episodes(request.store, chosen.selection) if is_counted else None,
    )


def describe(request: PageRequest, rows: Sequence[EpisodeRow]) -> list[dict[str, Any]]:
    """Each row with its question and its answer."""
    episodes = read_episodes(request.store, Selection.of_ids([row.episode_id for row in rows]))
    quotes = quote(request, dict(episodes))
    names = {one: find_run(request.store, one).name for one in {row.run_id for row in rows}}
    if len(set(names.values())) < len(names):
        names = {run_id: f"{name} ({run_id[:6]})" for run_id, name in names.items()}
    return [
        row._asdict() | quotes[row.episode_id]._asdict() | {"label": names[row.run_id]}
        for row in rows
    ]


def group_page(request: PageRequest) -> str:
    """A trainer's groups or, without any, the samples of a task."""
    if not (request.runs and (request.get("group") or request.task is not None)):
        raise InputError("a group needs its run, and its name or its task")
    chosen = listing(request, whole=True).selection
    if request.task is not None:
        chosen = replace(chosen, tasks=[request.task])
    groups = split_groups(read_frame(request.store, chosen))
    start = request.integer("page") * _SIDE_BY_SIDE
    every = [episode_id for group in groups for episode_id in group.advantages]
    shown = read_episodes(request.store, Selection.of_ids(every[start : start + _SIDE_BY_SIDE]))
    transcripts = {at: Transcript.of(request, at, episode) for at, episode in shown}
    sections = []
    for group in groups:
        if own := [transcripts[at] for at in group.advantages if at in transcripts]:
            calls = [one.parts[0].entries[0][0] if one.parts[0].entries else None for one in own]
            is_shared = all(call and calls[0] and call.given == calls[0].given for call in calls)
            sections.append((group, own, calls[0] if is_shared else None))
    has_more = start + _SIDE_BY_SIDE < len(every)
    return request.render("group.html", sections=sections, total=len(every), has_more=has_more)


def task_page(request: PageRequest) -> str:
    if not request.runs or (task := request.task) is None:
        raise InputError("a task's history needs its run and its id")
    store, run = request.store, request.runs[0]
    run = find_run(store, run.parent_run_id) if run.parent_run_id else run
    checkpoints = {one.run_id: one.checkpoint_step or 0 for one in list_checkpoints(store, run)}
    wanted = Selection([run.run_id, *checkpoints], tasks=[task])
    rewards: dict[str, list[charts.Mark]] = {"rollouts": [], "checkpoints": []}
    own = read_frame(store, replace(wanted, run_ids=[run.run_id]))
    for group in split_groups(own):
        if group.step is not None:
            link = url("/group", run=run.run_id, task=task, **group.filters)
            name = f"{group.name}, {len(group.advantages)} rollouts"
            rewards["rollouts"].append(charts.Mark(name, Estimate(group.mean), link, group.step))
    for run_id, step in checkpoints.items():
        value = Estimate(mean(read_frame(store, replace(wanted, run_ids=[run_id])).reward))
        link = url("/group", run=run_id, task=task)
        rewards["checkpoints"].append(charts.Mark(f"checkpoint {step}", value, link, step))
    is_rate = not checkpoints and is_binary(own.reward) and not np.isnan(own.reward).all()
    rows = read_page(store, wanted, Page(_IN_HISTORY + 1))
    return request.render(
        "task.html",
        is_live=run.status == "running",
        run=run,
        task=task,
        chart=charts.curve("mean reward of each group", rewards, is_rate=is_rate),
        rows=describe(request, rows[:_IN_HISTORY]),
        has_more=len(rows) > _IN_HISTORY,
        checkpoints=checkpoints,
    )


def _filters(request: PageRequest) -> Selection:
    if (result := request.get("result")) not in (None, *RESULTS):
        raise InputError(f"Result is {result!r:.40}: use {', '.join(RESULTS)}")
    outcome, annotation = map(named_value, [request.get("outcome"), request.get("annotation")])
    if outcome and isinstance(outcome[1], str):
        raise InputError(f"Outcome {outcome[0]} is a flag or a number: give NAME or NAME=NUMBER")
    has_training = any(run.kind == TRAINING for run in request.runs)
    return Selection(
        run_ids=with_series(request.store, request.runs) or None,
        train_steps=step_range(request.get("step"), "Step"),
        without_trainer_eval=has_training and bool(request.get("trained")),
        tasks=request.all("task") or None,
        groups=request.all("group") or None,
        splits=request.all("split") or None,
        statuses={"errored": ["error"], "truncated": ["truncated"]}.get(result or ""),
        success={"succeeded": True, "failed": False}.get(result or ""),
        outcomes={outcome[0]: float(outcome[1])} if outcome else {},
        term=request.get("term"),
        tool=request.get("tool"),
        rewards=(_number(request, "from"), _number(request, "below")),
        annotation=annotation,
    )


def _subset(request: PageRequest) -> tuple[list[int] | None, str | None, str | None]:
    """The ids, the description and the SQL of episodes that only an analysis can list."""
    if ids := request.all("id"):
        return [whole_number("id", one) for one in ids], None, None
    kind, text, by = request.get("finding"), request.get("pattern"), request.get("by")
    if not (kind or text or by or request.get("event")):
        return None, None, None
    if not request.runs:
        raise InputError("a finding, a pattern or a slice needs its run")
    run = request.runs[0]
    if by:
        value, frame = request.query.get("value", [None])[0], request.frame(run)
        members = slice_by(request.store, [run.run_id], [frame], by).members.get(value)
        return frame.ids[members[0]].tolist() if members else [], f"{by}: {slice_name(value)}", None
    for event in request.diagnosis(run).events if request.get("event") else ():
        if (event.kind, event.metric) == (request.get("event"), request.get("of")):
            return event.episode_ids.tolist(), event.sentence, event.sql
    for finding in request.audit(run).findings if kind else ():
        if (finding.kind, finding.term) == (kind, request.get("of")):
            return _ids_of(request, finding.sql), finding.evidence, finding.sql
    for pattern in request.scan(run).patterns if text else ():
        if f"{pattern.kind}:{pattern.text}" == text:
            subject = f"Episodes with {pattern.name()}"
            return pattern.episode_ids.tolist(), subject, pattern.sql
    raise InputError(f"run {run.run_id} no longer has this finding or pattern: open the run again")


def _ids_of(request: PageRequest, sql: str) -> list[int]:
    with run_query(request.store, sql) as (names, rows):
        return [row[names.index("episode_id")] for row in rows]


def _number(request: PageRequest, name: str) -> float | None:
    if (given := request.get(name)) is None:
        return None
    with suppress(ValueError):
        if math.isfinite(number := float(given)):
            return number
    raise InputError(f"Reward {name} is {given!r:.40}: give a number, such as 0.5")
