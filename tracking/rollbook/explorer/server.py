"""`rollbook ui`: the explorer on MLflow's own port or, if MLflow is elsewhere, on its own."""

import os
import socket
from collections.abc import Callable

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from rollbook.explorer.visit import ROOT
from rollbook.publish import server
from rollbook.publish.server import HOST
from rollbook.settings import Home


def serve_ui(home: Home, port: int | None, announce: Callable[[str, str], object]) -> None:
    """Pass MLflow's link and the explorer's to `announce`, and serve until interrupted."""
    port, remote = server.choose_port(port), server.remote_address(home)
    here = f"http://{HOST}:{port}"
    if remote is None:
        page = server.experiment_page(home)
        server.serve_mlflow(home, port, lambda: announce(here + page, f"{here}{ROOT}/"))
        return
    from rollbook.explorer.app import create_app

    app, link = create_app(home, remote or None), server.remote_link(home)
    with socket.create_server((HOST, port)) as listener:
        announce(link, f"{here}{ROOT}/")
        uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off")).run([listener])


def mlflow_with_explorer() -> ASGIApp:
    """What `mlflow server --app-name rollbook` serves.

    MLflow runs one app at a time, and its authentication is another app. So the explorer can never
    be mounted beside that, where it would be open to anyone.
    """
    from rollbook.explorer.app import create_app
    from rollbook.publish.internals import server_app

    mlflow = server_app()
    explorer = create_app(Home.locate(), os.environ.get("_MLFLOW_STATIC_PREFIX", ""))

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        is_ours = scope["type"] == "http" and f"{scope['path']}/".startswith(f"{ROOT}/")
        await (explorer if is_ours else mlflow)(scope, receive, send)

    return app
