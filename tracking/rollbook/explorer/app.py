"""The explorer's addresses, and the guard in front of them."""

import os
from collections.abc import Callable
from fnmatch import fnmatchcase
from importlib import resources

from starlette.applications import Starlette
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rollbook.errors import InputError, RollbookError
from rollbook.explorer.pages import compare, episodes, groups, run, runs, sql, transcript
from rollbook.explorer.visit import ROOT, Site, Visit
from rollbook.settings import Home
from rollbook.store.database import NoStoreError, Store

_PAGES: dict[str, Callable[[Visit], Response]] = {
    "/": runs.runs_page,
    "/leaderboard": runs.leaderboard_page,
    "/state": runs.state,
    "/runs/{run}": run.run_page,
    "/runs/{run}/findings": run.findings,
    "/episodes": episodes.episodes_page,
    "/episodes/count": episodes.count,
    "/episodes/download": episodes.download,
    "/episodes/neighbour": episodes.neighbour,
    "/episodes/{episode:int}": transcript.transcript_page,
    "/group": groups.group_page,
    "/task": groups.task_page,
    "/compare": compare.compare_page,
    "/compare/task": compare.pair_page,
    "/sql": sql.sql_page,
}
_LOOPBACK = ("localhost", "127.0.0.1", "[[]::1]")
# Behind the escaping: no script but ours can run, and nothing can be fetched from elsewhere.
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; connect-src 'self'; "
    "style-src 'self' 'unsafe-inline'; img-src 'self'; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


def create_app(home: Home, mlflow_url: str | None = None, runs_page: str = "/") -> ASGIApp:
    """`mlflow_url` is where MLflow's pages are: empty for this server, or None for nowhere.
    `runs_page` is the path of its table of runs."""
    site = Site(home, mlflow_url, runs_page)

    def endpoint(page: Callable[[Visit], Response]) -> Callable[[Request], Response]:
        def respond(request: Request) -> Response:
            try:
                with Store(home) as store:
                    return page(Visit(site, request, store))
            except NoStoreError:
                is_state = page is runs.state
                return PlainTextResponse("") if is_state else site.render("empty.html", state="")
            except RollbookError as error:
                status = 400 if isinstance(error, InputError) else 503
                return site.render("error.html", status, message=str(error))

        return respond

    def not_found(request: Request, error: Exception) -> Response:
        return site.render("error.html", 404, message="There is no such page.")

    routes = [
        *(Route(path, endpoint(page)) for path, page in _PAGES.items()),
        Route("/episodes/{episode:int}/mark", endpoint(transcript.mark), methods=["POST"]),
        Mount("/static", StaticFiles(directory=str(resources.files(__package__) / "static"))),
    ]
    home_page = Route("/", lambda _: Response(status_code=307, headers={"Location": f"{ROOT}/"}))
    return _Guard(
        Starlette(
            routes=[Mount(ROOT, routes=routes), home_page],
            exception_handlers={HTTPException: not_found},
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
