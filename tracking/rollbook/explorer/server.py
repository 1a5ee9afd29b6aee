"""`rollbook ui`: the explorer on MLflow's own port or, if MLflow is elsewhere, on its own."""

import logging
import os
import socket
from collections.abc import Callable

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from rollbook.publish import local
from rollbook.publish.publisher import Publisher, PublishError
from rollbook.reports.pages.request import ROOT
from rollbook.settings import Home


def serve_ui(home: Home, port: int | None, announce: Callable[[str, str], object]) -> None:
    """Pass MLflow's link and the explorer's to `announce`, and serve until interrupted."""
    port, remote = local.choose_port(port), local.remote_address(home)
    here, page = f"http://{local.HOST}:{port}", ""
    if remote is None:
        page = _runs_page(home)
        local.serve_mlflow(home, port, lambda: announce(here + page, f"{here}{ROOT}/"))
        return
    from rollbook.explorer.app import create_app

    try:
        page = _runs_page(home) if remote else ""
    except PublishError as error:  # a server that is down does not keep the explorer from starting
        logging.getLogger("rollbook").warning("%s", error)
    app = create_app(home, remote or None, page or "/")
    with socket.create_server((local.HOST, port)) as listener:
        announce(remote + page, f"{here}{ROOT}/")
        uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off")).run([listener])


def _runs_page(home: Home) -> str:
    """This also creates MLflow's database and the experiment, if they are missing."""
    with Publisher(home) as publisher:
        experiment_id = publisher.experiment_id()
    return local.experiment_page(experiment_id, is_remote=local.is_server(home.tracking_uri))


def mlflow_with_explorer() -> ASGIApp:
    """What `mlflow server --app-name rollbook` serves.

    MLflow runs one app at a time, and its authentication is another app. So the explorer can never
    be mounted beside that, where it would be open to anyone.
    """
    from rollbook.explorer.app import create_app
    from rollbook.publish.internals import served_experiments, server_app

    mlflow, home = server_app(), Home.locate()
    experiment_id = home.experiment_id or served_experiments().get(home.experiment)
    page = local.experiment_page(experiment_id) if experiment_id else "/"
    explorer = create_app(home, os.environ.get("_MLFLOW_STATIC_PREFIX", ""), page)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        is_ours = scope["type"] == "http" and f"{scope['path']}/".startswith(f"{ROOT}/")
        await (explorer if is_ours else mlflow)(scope, receive, send)

    return app
