"""The real MLflow server over the home's database, on loopback only."""

import http.client
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from rollbook.errors import InputError, RollbookError
from rollbook.publish import local
from rollbook.settings import Home

HOST = "127.0.0.1"
USUAL_PORT = 5000
_START_TIMEOUT_S = 180


def choose_port(wanted: int | None) -> int:
    """The port asked for; or else MLflow's usual one if it is free, or any that is."""
    for port in (USUAL_PORT, 0) if wanted is None else (wanted,):
        with suppress(OSError), socket.create_server((HOST, port)) as probe:
            return int(probe.getsockname()[1])
    raise InputError(f"port {wanted} is in use or not allowed: choose another --port")


def experiment_link(server: str, experiment_id: str) -> str:
    return f"{server.rstrip('/')}/#/experiments/{experiment_id}/runs?workflowType=machine_learning"


@contextmanager
def running_server(home: Home, port: int) -> Iterator[subprocess.Popen[bytes]]:
    """Start the server, wait until it answers, and stop it and its workers afterwards."""
    command = [
        *(sys.executable, "-P", "-m", "mlflow", "server", "--host", HOST, "--port", str(port)),
        # Relative, because MLflow fails to delete under a path that has a % in it.
        *("--artifacts-destination", local.artifact_root(home.path).name, "--workers", "1"),
    ]
    # The job runner would start several more processes, for features that need a model provider.
    environment = local.mlflow_environment(MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false")
    uri = home.tracking_uri or local.database_uri(home.path)
    if file := local.sqlite_file(uri):  # a relative path is of our directory, not the server's
        uri = local.sqlite_uri(file)
    # Not as an argument, which anyone can list: it may hold a password.
    environment |= {"MLFLOW_BACKEND_STORE_URI": uri, "MLFLOW_TRACKING_URI": uri}
    with log_path(home).open("wb") as log:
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
        deadline = time.monotonic() + _START_TIMEOUT_S
        while not _answers(port):
            if server.poll() is not None or time.monotonic() > deadline:
                raise RollbookError(f"the MLflow server did not start: see {log_path(home)}")
            time.sleep(0.2)
        yield server
    finally:
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(server.pid, signal.SIGTERM)
            server.wait(10)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(server.pid, signal.SIGKILL)


def log_path(home: Home) -> Path:
    return home.path / "mlflow-server.log"


def _answers(port: int) -> bool:
    try:
        with closing(http.client.HTTPConnection(HOST, port, timeout=2)) as connection:
            connection.request("GET", "/health")
            return connection.getresponse().status == http.client.OK
    except (OSError, http.client.HTTPException):
        return False
