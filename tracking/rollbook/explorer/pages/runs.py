"""The list of runs, and the leaderboard."""

from typing import Any

from starlette.responses import PlainTextResponse, Response

from rollbook.analysis.comparison.arms import REWARD
from rollbook.api.leaderboard import rank_labels
from rollbook.api.runs import summary_metrics
from rollbook.errors import InputError
from rollbook.explorer.visit import Visit, url
from rollbook.records.run import TRAINING, Run
from rollbook.records.tags import RunFilter
from rollbook.reports import leaderboard
from rollbook.reports.terminal import progress_metrics
from rollbook.results.training import read_progress
from rollbook.store.runs import list_runs

_LISTED = 100
_METRICS = {
    "episodes": "episode_count",
    "errors": "error_episode_count",
    "unscored": "unscored_episode_count",
    "scored_reward": "mean_scored_reward",
    "scored_success": "success_rate_scored",
    "reward": "mean_total_reward",
    "success": "success_rate",
}


def runs_page(visit: Visit) -> Response:
    everything = list_runs(visit.store)
    words = (visit.get("search") or "").lower().split()
    found = [
        run
        for run in _filter(visit).apply(everything)
        if all(word in f"{run.name} {run.run_id} {run.policy} {run.tags}".lower() for word in words)
    ]
    sort, start = visit.get("sort"), visit.integer("page") * _LISTED
    # Only an order by a metric needs those of every run.
    rows = [_row(visit, run) for run in (found if sort else found[start : start + _LISTED])]
    if sort:
        known = [row for row in rows if row.get(sort) is not None and sort != "run"]
        known.sort(key=lambda row: row[sort], reverse=bool(visit.get("descending")))
        rows = [*known, *(row for row in rows if row.get(sort) is None)][start : start + _LISTED]
    envs = sorted({run.env for run in everything if run.env})
    has_more = start + _LISTED < len(found)
    return visit.render(
        "runs.html", is_live=True, rows=rows, total=len(found), envs=envs, has_more=has_more
    )


def leaderboard_page(visit: Visit) -> Response:
    wanted, metric = _filter(visit), visit.get("metric") or REWARD
    options = visit.all("run"), wanted, metric, False, bool(visit.get("across"))
    board, problem = None, None
    try:
        key = "leaderboard", visit.request.url.query
        board = visit.remember(key, [], lambda: rank_labels(visit.store, *options))
    except InputError as error:
        problem = str(error)

    def link(cell: Any) -> str:
        ids = [run.run_id for run in cell.runs]
        return url(f"/runs/{ids[0]}") if len(ids) == 1 else url("/episodes", run=ids)

    return visit.render("board.html", board=board, problem=problem, words=leaderboard, link=link)


def state(visit: Visit) -> Response:
    return PlainTextResponse(visit.state)


def _filter(visit: Visit) -> RunFilter:
    pairs = (pair.partition("=") for pair in visit.all("tag"))
    return RunFilter({key: value for key, _, value in pairs}, env=visit.get("env"))


def _row(visit: Visit, run: Run) -> dict[str, Any]:
    if run.kind == TRAINING:
        metrics = progress_metrics(read_progress(visit.store, run))
    else:
        metrics = summary_metrics(visit.store, run)
    row = {
        "run": run,
        "label": run.name,
        "env": run.env,
        "status": run.status,
        "created": run.created_at,
    }
    return row | {column: metrics.get(name) for column, name in _METRICS.items()}
