"""The pages and actions that only the explorer has, since they need the store at hand."""

import re
import tempfile
from dataclasses import replace
from itertools import zip_longest
from typing import Any

from starlette.background import BackgroundTask
from starlette.responses import RedirectResponse, Response, StreamingResponse

from rollbook.analysis.comparison.arms import REWARD
from rollbook.api.annotate import RunsToAnnotate, annotate
from rollbook.api.compare import rank_labels
from rollbook.api.review import Sample, review, summarize_review
from rollbook.api.runs import summary_metrics
from rollbook.api.tasks import tasks
from rollbook.errors import InputError
from rollbook.formats import EXPORT_FORMATS, jsonl, packing
from rollbook.formats.export import Export
from rollbook.records.annotation import choices_of, newest_answer, newest_scorer, question_of
from rollbook.records.run import TRAINING, Run, RunFilter, overlaps_training
from rollbook.reports.annotation_text import answer_text
from rollbook.reports.pages import comparison, saved
from rollbook.reports.pages.episodes import LISTED, listing, page_at
from rollbook.reports.pages.request import PageRequest, whole_number
from rollbook.reports.pages.transcripts import MARK, Part, quote
from rollbook.reports.terminal import progress_metrics
from rollbook.reports.transcript import timeline
from rollbook.results.training import read_progress
from rollbook.store.query import read_bounded, view_columns
from rollbook.store.reader import find_episode, read_episodes, read_ids, read_page
from rollbook.store.runs import list_runs, run_of_episode, with_checkpoints
from rollbook.store.selection import Selection

MAX_ROWS, MAX_SECONDS = 1000, 10.0
_MAX_CELL, _RUNS_LISTED, _CHUNK = 2000, 100, 2**20
_KEYS, _YES_OR_NO = "1234567890", (("y", "yes"), ("n", "no"))
_EXAMPLE = """SELECT episode_id, label, task, total_reward
FROM episodes
ORDER BY total_reward DESC NULLS LAST
LIMIT 20"""
_RUN_METRICS = {
    "episodes": "episode_count",
    "errors": "error_episode_count",
    "unscored": "unscored_episode_count",
    "scored_reward": "mean_scored_reward",
    "scored_success": "success_rate_scored",
    "reward": "mean_total_reward",
    "success": "success_rate",
}


def runs_page(request: PageRequest) -> str:
    everything = list_runs(request.store)
    words = (request.get("search") or "").lower().split()
    found = [
        run
        for run in _run_filter(request).apply(everything)
        if all(word in f"{run.name} {run.run_id} {run.policy} {run.tags}".lower() for word in words)
    ]
    sort, start = request.get("sort"), request.integer("page") * _RUNS_LISTED
    listed = slice(start, start + _RUNS_LISTED)
    # Only an order by a metric needs those of every run.
    rows = [_run_row(request, run) for run in (found if sort else found[listed])]
    if sort:
        known = [row for row in rows if row.get(sort) is not None and sort != "run"]
        known.sort(key=lambda row: row[sort], reverse=bool(request.get("descending")))
        rows = [*known, *(row for row in rows if row.get(sort) is None)][listed]
    return request.render(
        "runs.html",
        is_live=True,
        rows=rows,
        total=len(found),
        envs=sorted({run.env for run in everything if run.env}),
        has_more=listed.stop < len(found),
    )


def _run_filter(request: PageRequest) -> RunFilter:
    pairs = (pair.partition("=") for pair in request.all("tag"))
    return RunFilter({key: value for key, _, value in pairs}, env=request.get("env"))


def _run_row(request: PageRequest, run: Run) -> dict[str, Any]:
    if run.kind == TRAINING:
        metrics = progress_metrics(read_progress(request.store, run))
    else:
        metrics = summary_metrics(request.store, run)
    return {
        "run": run,
        "label": run.name,
        "env": run.env,
        "status": run.status,
        "created": run.created_at,
        "not_held_out": overlaps_training(run),
        **{column: metrics.get(name) for column, name in _RUN_METRICS.items()},
    }


def leaderboard_page(request: PageRequest) -> str:
    def rank() -> Any:
        metric = request.get("metric") or REWARD
        options = metric, bool(request.get("lower")), bool(request.get("across"))
        return rank_labels(request.store, request.all("run"), _run_filter(request), *options)

    try:
        board = request.remember("leaderboard", [], rank, request.link())
    except InputError as error:
        return comparison.leaderboard_page(request, None, str(error))
    return comparison.leaderboard_page(request, board)


def tasks_page(request: PageRequest) -> str:
    if not (runs := request.runs):
        raise InputError("the table of tasks needs its run: open it from that run's page")
    names, home = [run.run_id for run in runs], request.store.home.path
    table = request.remember("tasks", runs, lambda: tasks(*names, home=home))
    status, start = request.get("status"), request.integer("page") * LISTED
    chosen = [task for task in table.tasks if status is None or status in task.labels]
    listed = chosen[start : start + LISTED]
    episodes = read_episodes(request.store, Selection.of_ids([one.episode_id for one in listed]))
    return request.render(
        "tasks.html",
        is_live=any(run.status == "running" for run in runs),
        table=table,
        listed=listed,
        quotes=quote(request, dict(episodes)),
        has_more=start + LISTED < len(chosen),
    )


def sql_page(request: PageRequest, is_trusted: bool) -> str:
    """A link on another site only fills in the query: the user decides whether to run it."""
    query, answer, problem = request.get("query"), None, None
    if query and is_trusted:
        try:
            answer = read_bounded(request.store, query, MAX_ROWS, _MAX_CELL, MAX_SECONDS)
        except InputError as error:
            problem = str(error)
    # A join numbers a name that repeats. A column such as COUNT(episode_id) holds no ids.
    names = [re.sub(r"_\d+$", "", name) for name in answer.columns] if answer else []
    views = request.remember("views", [], lambda: view_columns(request.store))
    return request.render(
        "sql.html",
        query=query or _EXAMPLE,
        answer=answer,
        names=names,
        problem=problem,
        views=views,
    )


def neighbour(request: PageRequest) -> Response:
    """Open the episode at a place in a list, or the one before or after an episode."""
    selection, place = listing(request).selection, request.integer("at")
    if request.get("after") or request.get("before"):
        current = request.integer("after") or request.integer("before")
        place = sum(one < current for one in read_ids(request.store, selection))
        place += 1 if request.get("after") else -1
    rows = read_page(request.store, selection, page_at(request, 2, place)) if place >= 0 else []
    # Marking can take an episode off the list, and then the next one has its place already.
    if rows and rows[0].episode_id == request.integer("leaving"):
        place, rows = place + 1, rows[1:]
    if not rows:
        return Response(status_code=204)  # there is none, and the browser stays where it is
    moved = {"at": place, "after": None, "before": None, "leaving": None, "turn": None}
    return RedirectResponse(request.link(f"/episodes/{rows[0].episode_id}", **moved))


def download(request: PageRequest) -> Response:
    name, store = request.get("format") or "chat", request.store
    if name != "html" and name not in EXPORT_FORMATS:
        raise InputError(f"there is no format {name!r:.40}: use html, {', '.join(EXPORT_FORMATS)}")
    file = tempfile.NamedTemporaryFile(prefix="rollbook-")  # noqa: SIM115 (the response closes it)
    selection = listing(request, whole=True).selection
    if name == "html":
        file.write(saved.selection_file(request).encode())
    elif name == "chat":
        for episode_id, episode in read_episodes(store, selection):
            file.write(jsonl.dump({"episode_id": episode_id} | packing.pack(episode)) + b"\n")
    else:
        wanted, form = selection.run_ids, EXPORT_FORMATS[name]
        runs = [run for run in list_runs(store)[::-1] if wanted is None or run.run_id in wanted]
        form.load(form.write)(Export(store, runs, replace(selection, run_ids=None)), file)
    file.seek(0)
    extension = name if name in ("csv", "parquet", "html") else "jsonl"
    headers = {"Content-Disposition": f'attachment; filename="episodes.{extension}"'}
    chunks = iter(lambda: file.read(_CHUNK), b"")
    return StreamingResponse(
        chunks, 200, headers, "application/octet-stream", BackgroundTask(file.close)
    )


def mark(request: PageRequest) -> Response:
    """As `rollbook annotate --episode`. MLflow learns of it at the next `sync`."""
    episode_id = whole_number("the episode", request.subject)
    annotate(
        run_of_episode(request.store, episode_id).run_id,
        name=request.get("name") or MARK,
        episode=episode_id,
        value=request.get("value") or True,
        note=request.get("note"),
        home=request.store.home.path,
        mlflow=False,
    )
    return Response(status_code=204)


def review_page(request: PageRequest) -> str:
    """The next episode to label, with nothing that could sway: no judge's answer and no reward."""
    name, store = request.get("name") or "", request.store
    if not (runs := [one for run in request.runs for one in with_checkpoints(store, run)]):
        raise InputError("a review needs its run: open it from that run's page")
    target = RunsToAnnotate(store, runs)
    sample = Sample.read(target, name)
    labels, scorer = sample.labels, newest_scorer(sample.annotations) or ""
    episode_id = request.integer("episode") or next(iter(sample.unlabelled), None)
    part = last = None
    if episode_id:
        episode = find_episode(store, run_of_episode(store, episode_id).run_id, episode_id)
        part = Part(0, [(call, None) for call, _ in timeline(episode) if call])
    if labels:
        at = max(labels, key=lambda at: labels[at].created_at)
        answer = newest_answer(sample.annotations[at])
        said = answer_text(labels[at].result), answer_text(answer.result if answer else None)
        last = {"episode_id": at, "label": said[0], "answer": said[1]}
    choices = choices_of(scorer)
    return request.render(
        "review.html",
        name=name,
        labelled=len(labels),
        size=len(sample.annotations),
        question=question_of(scorer),
        choices=choices,
        keys=zip_longest(_KEYS[: len(choices)], choices, fillvalue="") if choices else _YES_OR_NO,
        episode_id=episode_id,
        part=part,
        last=last,
        result=repr(summarize_review(target, name)) if labels and not episode_id else None,
    )


def label(request: PageRequest) -> Response:
    """As `rollbook review`, with one label or a larger sample."""
    value = request.get("value")
    review(
        *(run.run_id for run in request.runs),
        name=request.get("name") or "",
        sample=request.integer("sample") or None,
        labels={request.integer("episode"): value} if value else None,
        home=request.store.home.path,
        mlflow=False,
    )
    return Response(status_code=204)
