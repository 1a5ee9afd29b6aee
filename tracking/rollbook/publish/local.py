"""The MLflow that Rollbook runs itself: its files, its server, and the links to its pages."""

import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from urllib.parse import quote, urlsplit

from rollbook.errors import InputError, RollbookError
from rollbook.settings import Home

HOST = "127.0.0.1"
DEFAULT_PORT = 5000
VIEW_TAG = "mlflow.sharedViewState.rollbook"
_START_TIMEOUT_S = 180
_DATABASES = ("sqlite", "postgresql", "mysql", "mssql")
# MLflow sends telemetry and fetches a model catalogue unless it is told not to.
_QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
}
_COLUMNS = ("mean_total_reward", "success_rate")
_CURVES = ("mean_total_reward", "success_rate", "checkpoint/mean_total_reward", "reward", "loss")
# MLflow forgets a shared view on a reload, and falls back to the one in the browser's storage.
# This adds our view to that one, but only once, so that the user's later choices stay.
_DEFAULT_VIEW_SCRIPT = """for (const id of %s) {
  const key = `MLflowLocalStorage-1.1-ExperimentPage-["${id}"]-ReactComponentState`, view = %s;
  if (localStorage.getItem(`rollbook-view-${id}`)) continue;
  const own = JSON.parse(localStorage.getItem(key)) ?? {};
  const selectedColumns = [...new Set([...view.selectedColumns, ...own.selectedColumns ?? []])];
  localStorage.setItem(key, JSON.stringify({...view, ...own, selectedColumns}));
  localStorage.setItem(`rollbook-view-${id}`, "added");
}"""


def mlflow_environment(**defaults: str) -> dict[str, str]:
    """The variables for a process that imports MLflow. The user's own settings win."""
    return _QUIET | defaults | dict(os.environ)


def database_file(home: Path) -> Path:
    return home / "mlflow.db"


def database_uri(home: Path) -> str:
    return sqlite_uri(database_file(home))


def sqlite_uri(file: Path) -> str:
    return f"sqlite:///{quote(str(file))}"


def sqlite_file(uri: str) -> Path | None:
    """The file that a tracking URI names by its path, if it does."""
    from sqlalchemy import make_url  # slow to import

    if not uri.startswith("sqlite"):
        return None
    url = make_url(uri)
    is_path = url.database not in (None, "", ":memory:") and "uri" not in url.query
    return Path(str(url.database)).resolve() if is_path else None


def artifact_root(home: Path) -> Path:
    return home / "artifacts"


def is_server(uri: str | None) -> bool:
    """Whether a tracking URI names a server, and not a database."""
    return urlsplit(uri or "sqlite:").scheme.partition("+")[0] not in _DATABASES


def remote_address(home: Home) -> str | None:
    """A remote MLflow's web address: empty if it is unknown, and None if we serve MLflow
    ourselves."""
    remote = urlsplit(home.tracking_uri or "")
    if remote.scheme in ("http", "https"):
        return remote._replace(netloc=remote.netloc.rpartition("@")[2]).geturl().rstrip("/")
    return "" if is_server(home.tracking_uri) else None


def explorer_address(home: Home) -> str:
    """Where the links from MLflow to the explorer lead."""
    origin = f"http://{HOST}:{DEFAULT_PORT}" if is_server(home.tracking_uri) else ""
    return quote(home.explorer_url or f"{origin}/rollbook", safe=":/%").rstrip("/")


def experiment_page(experiment_id: str, *, is_remote: bool = False) -> str:
    """The path of the experiment's runs table. On a remote server, the link also selects our
    view."""
    view = "&viewStateShareKey=rollbook" if is_remote else ""
    query = f"workflowType=machine_learning{view}{_workspace('&')}"
    return f"/#/experiments/{quote(experiment_id)}/runs?{query}"


def run_page(mlflow_run_id: str) -> str:
    return f"/#/runs/{quote(mlflow_run_id)}{_workspace('?')}"


def saved_view() -> str:
    """The value of `VIEW_TAG`, as the UI's "Share" button would write it."""
    return json.dumps({"name": "Rollbook", "createdAt": 1, "state": _view_state()})


def default_view_script(experiment_ids: list[str]) -> str:
    """JavaScript that gives these experiments our view in the browser's own storage."""
    return _DEFAULT_VIEW_SCRIPT % (json.dumps(experiment_ids), _view_state())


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


def _view_state() -> str:
    """The columns and charts of the table of runs. A browser test guards this private format."""
    section = {"uuid": "curves", "name": "Training curves", "display": True, "isReordered": True}
    charts = [
        {"uuid": f"curve-{index}", "type": "LINE", "metricSectionId": "curves", "metricKey": name}
        | {"selectedMetricKeys": [name], "xAxisKey": "step", "lineSmoothness": 0, "deleted": False}
        | {"runsCountToCompare": 10, "scaleType": "linear", "xAxisScaleType": "linear"}
        | {"isGenerated": False, "useGlobalLineChartConfig": False}
        for index, name in enumerate(_CURVES)
    ]
    columns = [f"metrics.`{name}`" for name in _COLUMNS] + ["params.`env`", "params.`policy`"]
    state = {
        "selectedColumns": columns,
        "compareRunSections": [section],
        "compareRunCharts": charts,
        "isAccordionReordered": True,  # otherwise the sections are sorted by name
    }
    return json.dumps(state)


def _workspace(separator: str) -> str:
    name = os.environ.get("MLFLOW_WORKSPACE")
    return f"{separator}workspace={quote(name)}" if name else ""


@contextmanager
def _running_server(home: Home, port: int, log_file: Path) -> Iterator[subprocess.Popen[bytes]]:
    """Start the server, and stop it and its workers afterwards."""
    command = [
        *(sys.executable, "-P", "-m", "mlflow", "server", "--host", HOST, "--port", str(port)),
        # Relative, because MLflow fails to delete under a path that has a % in it.
        *("--artifacts-destination", artifact_root(home.path).name, "--workers", "1"),
        *("--app-name", "rollbook"),
    ]
    # The job runner would start several more processes, for features that need a model provider.
    environment = mlflow_environment(MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false")
    uri = home.tracking_uri or database_uri(home.path)
    file: Path | str | None
    if file := sqlite_file(uri):  # made absolute, as the server has another directory
        uri = sqlite_uri(file)
    # Pass the URI in the environment: it may hold a password, and anyone can list arguments.
    environment |= {"MLFLOW_BACKEND_STORE_URI": uri, "MLFLOW_TRACKING_URI": uri}
    environment["ROLLBOOK_HOME"] = str(home.path)
    if file := home.database_url and sqlite_file(home.database_url):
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
