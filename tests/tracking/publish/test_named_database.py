"""An MLflow database that MLFLOW_TRACKING_URI names, and that several homes share."""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.request import urlopen

import psutil
import pytest
from mlflow import MlflowClient

from tests.conftest import ROLLBOOK
from tests.faults.harness import wait_until
from tests.toys import record

pytestmark = pytest.mark.slow


def run_names(uri):
    client = MlflowClient(uri)
    experiment = client.get_experiment_by_name("rollbook").experiment_id
    return sorted(run.info.run_name for run in client.search_runs([experiment]))


@pytest.fixture
def no_cache(monkeypatch):
    """So that MLflow must create its tables."""
    monkeypatch.setenv("ROLLBOOK_CACHE_DIR", str(Path("empty").resolve()))


@pytest.mark.usefixtures("no_cache")
@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
def test_homes_and_a_ui_that_start_together_share_a_new_database(kind, cli, request, monkeypatch):
    uri = "sqlite:///shared/runs.db"
    if kind == "postgresql":
        uri = request.getfixturevalue("postgres").new_database().replace(":", "+psycopg:", 1)
    for name in "ab":
        record([{"task": "t", "total_reward": 1}], name, home=name)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    monkeypatch.setenv("ROLLBOOK_TRACES", "0")
    command = [ROLLBOOK, "ui", "--port", "0", "--home", "a"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as ui:
        try:
            with ThreadPoolExecutor() as pool:
                done = list(pool.map(lambda home: cli("sync", "--home", home), "ab"))
            server = ui.stdout.readline().partition("/#")[0]
            assert [each.stderr for each in done] == ["", ""]
            assert server.startswith("http://127.0.0.1:")
            assert run_names(server) == ["a", "b"]
            with urlopen(f"{server}/api/2.0/mlflow/registered-models/search") as answer:
                assert json.load(answer) == {}
        finally:
            ui.terminate()


@pytest.mark.usefixtures("no_cache")
def test_a_kill_while_the_tables_are_created_does_not_break_the_database(cli, solver_cache):
    record([{"task": "t"}], "a")
    Path("scratch").mkdir()
    named = {"MLFLOW_TRACKING_URI": f"sqlite:///{Path('runs.db').resolve()}"}
    variables = os.environ | named | {"TMPDIR": str(Path("scratch").resolve())}

    def is_creating():
        files = [*Path().glob("runs.db"), *Path("scratch").glob("*/*.db")]
        return any(file.stat().st_size for file in files)

    with psutil.Popen([ROLLBOOK, "sync"], env=variables) as command:
        wait_until(is_creating)
        for process in (command, *command.children()):
            process.kill()
    cli("sync", **named, ROLLBOOK_CACHE_DIR=str(solver_cache))
    assert run_names(named["MLFLOW_TRACKING_URI"]) == ["a"]


def test_a_file_of_the_users_is_never_overwritten(call, monkeypatch):
    record([{"task": "t"}])
    Path("notes.db").write_text("not a database, but mine")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///notes.db")
    assert "not a database" in call("sync", code=1).stderr
    assert Path("notes.db").read_text() == "not a database, but mine"
