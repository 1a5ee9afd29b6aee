"""`rollbook ui`: an MLflow server for the home's database, on loopback only."""

import http.client
import logging
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

from rollbook.errors import InputError, RollbookError
from rollbook.publish import links, local
from rollbook.publish.publisher import Publisher, PublishError
from rollbook.settings import Home

HOST = "127.0.0.1"
DEFAULT_PORT = 5000
_START_TIMEOUT_S = 180


def remote_address(home: Home) -> str | None:
    """None if MLflow is a database for us to serve. Empty if its pages are somewhere unknown."""
    remote = urlsplit(home.tracking_uri or "sqlite:")
    if remote.scheme in ("http", "https"):
        return remote._replace(netloc=remote.netloc.rpartition("@")[2]).geturl().rstrip("/")
    return None if remote.scheme.partition("+")[0] in local.DATABASES else ""


def remote_link(home: Home) -> str:
    """A server that is down does not keep the explorer from starting."""
    try:
        return (address := remote_address(home) or "") and address + experiment_page(home)
    except PublishError as error:
        logging.getLogger("rollbook").warning("%s", error)
        return address


def serve_mlflow(home: Home, port: int, when_ready: Callable[[], object]) -> None:
    """Serve MLflow with the explorer, until interrupted."""
    log = home.path / "mlflow-server.log"
    with _running_server(home, port, log) as server:
        deadline = time.monotonic() + _START_TIMEOUT_S
        while not _is_healthy(port):
            if server.poll() is not None or time.monotonic() > deadline:
                raise RollbookError(f"the MLflow server did not start: see {log}")
            time.sleep(0.2)
        when_ready()
        server.wait()
    raise RollbookError(f"the MLflow server stopped unexpectedly: see {log}")


def choose_port(wanted: int | None) -> int:
    for port in (DEFAULT_PORT, 0) if wanted is None else (wanted,):
        with suppress(OSError), socket.create_server((HOST, port)) as probe:
            return int(probe.getsockname()[1])
    raise InputError(f"port {wanted} is in use or not allowed: choose another --port")


def experiment_page(home: Home) -> str:
    """This also creates the database and the experiment, if they are missing."""
    with Publisher(home) as publisher:
        return links.experiment_page(publisher.experiment_id())


@contextmanager
def _running_server(home: Home, port: int, log_file: Path) -> Iterator[subprocess.Popen[bytes]]:
    """Start the server, and stop it and its workers afterwards."""
    command = [
        *(sys.executable, "-P", "-m", "mlflow", "server", "--host", HOST, "--port", str(port)),
        # Relative, because MLflow fails to delete under a path that has a % in it.
        *("--artifacts-destination", local.artifact_root(home.path).name, "--workers", "1"),
        *("--app-name", "rollbook"),
    ]
    # The job runner would start several more processes, for features that need a model provider.
    environment = local.mlflow_environment(MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false")
    uri = home.tracking_uri or local.database_uri(home.path)
    file: Path | str | None
    if file := local.sqlite_file(uri):  # made absolute, as the server has another directory
        uri = local.sqlite_uri(file)
    # Not as an argument, which anyone can list: it may hold a password.
    environment |= {"MLFLOW_BACKEND_STORE_URI": uri, "MLFLOW_TRACKING_URI": uri}
    environment["ROLLBOOK_HOME"] = str(home.path)
    if file := home.database_url and local.sqlite_file(home.database_url):
        environment["ROLLBOOK_DATABASE_URL"] = f"sqlite:///{file}"
    with log_file.open("wb") as log:
        server = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=environment,
            cwd=home.path,
            start_new_session=True,
        )
    try:
        yield server
    finally:
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(server.pid, signal.SIGTERM)
            server.wait(10)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(server.pid, signal.SIGKILL)


def _is_healthy(port: int) -> bool:
    try:
        with closing(http.client.HTTPConnection(HOST, port, timeout=2)) as connection:
            connection.request("GET", "/health")
            return connection.getresponse().status == http.client.OK
    except (OSError, http.client.HTTPException):
        return False
