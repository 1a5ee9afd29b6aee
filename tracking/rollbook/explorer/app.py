"""The explorer's addresses, and the guard in front of them."""

import os
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import partial
from importlib import resources
from urllib.parse import quote

from starlette.applications import Starlette
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rollbook.errors import InputError, RollbookError
from rollbook.explorer import pages
from rollbook.publish.local import run_page as mlflow_run_page
from rollbook.records.run import Run
from rollbook.reports.pages import comparison, episodes
from rollbook.reports.pages.request import ROOT, PageRequest, Site
from rollbook.reports.pages.run import run_page
from rollbook.reports.pages.transcripts import transcript_page
from rollbook.runs.results import resolve_runs
from rollbook.settings import Home
from rollbook.store.database import NoStoreError, Store

Page = Callable[[PageRequest], str | Response]
_PAGES: dict[str, Page] = {
    "/": pages.runs_page,
    "/leaderboard": pages.leaderboard_page,
    "/state": lambda request: request.state,
    "/runs/{run}": run_page,
    "/runs/{run}/findings": run_page,
    "/episodes": episodes.episodes_page,
    "/episodes/download": pages.download,
    "/episodes/neighbour": pages.neighbour,
    "/episodes/{episode:int}": transcript_page,
    "/tasks": pages.tasks_page,
    "/review": pages.review_page,
    "/group": episodes.group_page,
    "/task": episodes.task_page,
    "/compare": comparison.compare_page,
    "/compare/task": comparison.pair_page,
}
_LOOPBACK = ("localhost", "127.0.0.1", "[[]::1]")
# Behind the escaping: no script but ours can run, and nothing can be fetched from elsewhere.
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; connect-src 'self'; "
    "style-src 'self' 'unsafe-inline'; img-src 'self' data:; form-action 'self'; "
    "base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


def create_app(home: Home, mlflow_url: str | None = None, runs_page: str = "/") -> ASGIApp:
    """`mlflow_url` is where MLflow's pages are: empty for this server, or None for nowhere.
    `runs_page` is the path of its table of runs."""

    def mlflow_link(run: Run | None) -> str | None:
        if mlflow_url is None or (run and not run.mlflow_run_id):
            return None
        return mlflow_url + (mlflow_run_page(run.mlflow_run_id or "") if run else runs_page)

    site = Site(
        mlflow_link=mlflow_link, find_run=lambda store, name: resolve_runs(store, [name])[0][0]
    )

    def respond(page: Page, request: Request) -> Response:
        address = quote(request.scope["path"], safe="/") + "?" + request.url.query
        try:
            with Store(home) as store:
                answer = page(PageRequest(site, store, address))
        except NoStoreError:
            is_state = request.url.path == f"{ROOT}/state"
            answer = "" if is_state else site.render("message.html", message=None, state="")
        except RollbookError as error:
            return refuse(str(error), 400 if isinstance(error, InputError) else 503)
        return HTMLResponse(answer) if isinstance(answer, str) else answer

    def refuse(message: str, status: int) -> Response:
        return HTMLResponse(site.render("message.html", message=message, state=None), status)

    def sql(request: Request) -> Response:
        is_trusted = request.headers.get("sec-fetch-site") in (None, "none", "same-origin")
        return respond(partial(pages.sql_page, is_trusted=is_trusted), request)

    static = resources.files("rollbook.reports.pages") / "static"
    routes = [
        *(Route(path, partial(respond, page)) for path, page in _PAGES.items()),
        Route("/sql", sql),
        Route("/episodes/{episode:int}/mark", partial(respond, pages.mark), methods=["POST"]),
        Route("/review/label", partial(respond, pages.label), methods=["POST"]),
        Mount("/static", StaticFiles(directory=str(static))),
    ]
    home_page = Route("/", lambda _: Response(status_code=307, headers={"Location": f"{ROOT}/"}))
    return _Guard(
        Starlette(
            routes=[Mount(ROOT, routes=routes), home_page],
            exception_handlers={HTTPException: lambda *_: refuse("There is no such page.", 404)},
        )
    )


class _Guard:
    """Another site must not reach the store: not by a name that it points at this machine, and not
    by making the user's browser write."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        named = os.environ.get("MLFLOW_SERVER_ALLOWED_HOSTS", "").replace(",", " ").split()
        self._hosts = [*_LOOPBACK, *(f"{name}:*" for name in _LOOPBACK), *named]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        refusal = self._refusal(scope) if scope["type"] == "http" else None
        app = PlainTextResponse(refusal, 403) if refusal else self._app
        await app(scope, receive, send_with_headers)

    def _refusal(self, scope: Scope) -> str | None:
        headers = Headers(scope=scope)
        host = headers.get("host", "").lower()
        if not any(fnmatchcase(host, allowed) for allowed in self._hosts):
            return "This host name is not allowed: add it to MLFLOW_SERVER_ALLOWED_HOSTS."
        is_own = headers.get("origin", "").lower() in (f"http://{host}", f"https://{host}")
        if scope["method"] not in ("GET", "HEAD") and not is_own:
            return "Only the explorer's own pages can write."
        return None
