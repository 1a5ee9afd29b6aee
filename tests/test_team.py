"""A team's PostgreSQL and MLflow server, as docker-compose.yml sets them up."""

import json
import re
import subprocess
from importlib.metadata import version
from pathlib import Path
from urllib.parse import quote, urlencode
from urllib.request import Request, urlopen

import psycopg
import pytest

import rollbook
from rollbook import evaluate, query
from rollbook.api.maintenance import copy_home, delete_run, sync
from rollbook.api.runs import show_run
from rollbook.errors import RollbookError
from rollbook.store.query import VIEWS
from tests import programs
from tests.conftest import ROOT
from tests.team_services import PASSWORDS, compose_config, read_services, running_services
from tests.toys import Counter, record


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    with running_services(tmp_path_factory.mktemp("team")) as services:
        yield services


@pytest.fixture
def join(team, monkeypatch):
    def join():
        monkeypatch.setenv("ROLLBOOK_DATABASE_URL", team.url("rollbook"))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", team.mlflow_uri)
        monkeypatch.setenv("ROLLBOOK_TRACES", "1")

    return join


def mlflow_run(team, run):
    place = f"{team.mlflow_uri}/api/2.0/mlflow/runs/get?run_id={run.mlflow_run_id}"
    with urlopen(place) as answer:
        found = json.load(answer)["run"]
    data = {kind: {i["key"]: i["value"] for i in items} for kind, items in found["data"].items()}
    return found["info"] | data


def artifact(team, run, path):
    asking = urlencode({"run_id": run.mlflow_run_id, "path": path})
    with urlopen(f"{team.mlflow_uri}/get-artifact?{asking}") as answer:
        return answer.read().decode()


def test_the_services_are_pinned_checked_and_on_loopback():
    services = read_services()
    for service in services.values():
        [port] = service["ports"]
        assert (port["host_ip"] if isinstance(port, dict) else port.split(":")[0]) == "127.0.0.1"
        assert service["healthcheck"]["test"]
        assert service["volumes"]
    assert re.match(r"postgres:\d+\.\d+", services["postgres"]["image"])
    recipe = (ROOT / services["mlflow"]["build"]["dockerfile"]).read_text()
    assert re.match(r"FROM python:\d+\.\d+\.\d+", recipe)
    assert f"mlflow=={version('mlflow').partition('.')[0]}." in recipe


@pytest.mark.slow
@pytest.mark.parametrize("name", PASSWORDS)
def test_no_password_has_a_default(name):
    done = compose_config(PASSWORDS | {name: ""})
    assert done.returncode != 0
    assert "choose a password" in done.stderr


@pytest.mark.slow
def test_an_evaluation_reaches_both_services_and_no_password_does(team, join, capfd):
    join()
    # A careless command: it prints the settings as its answer, and on one seed as its error.
    command = 'env | grep URL; [ "$ROLLBOOK_SEED" != 2 ] || { env | grep URL >&2; exit 1; }'
    result = evaluate(Counter, completion_command=command, max_steps=1, label="careless")

    there = mlflow_run(team, result.run)
    assert (there["status"], there["metrics"]["episode_count"]) == ("FINISHED", 3)
    assert there["artifact_uri"].startswith("mlflow-artifacts:")
    assert "careless" in artifact(team, result.run, "report.html")
    assert not Path(".rollbook/mlflow.db").exists()

    files = [*team.folder.rglob("*"), *Path().rglob("*")]
    texts = [file.read_bytes().decode("latin-1") for file in files if file.is_file()]
    for role in ("rollbook", "mlflow"):
        dumping = [programs.postgres_folder() / "pg_dump", "--data-only", team.url(role, role)]
        texts.append(subprocess.run(dumping, check=True, capture_output=True, text=True).stdout)
    everything = "\n".join([*texts, *capfd.readouterr()])
    assert "postgresql://rollbook:***@127.0.0.1" in texts[-2]
    for password in (PASSWORDS["ROLLBOOK_DB_PASSWORD"], PASSWORDS["MLFLOW_DB_PASSWORD"]):
        assert password[:7] not in everything
        assert quote(password[:7], safe="") not in everything


@pytest.mark.slow
def test_an_analyst_reads_every_view_and_can_change_nothing(team, join, monkeypatch):
    join()
    record([{"task": "a", "total_reward": 2.0}], "for-analysts")
    with psycopg.connect(team.url("analyst"), autocommit=True) as connection:
        for view in VIEWS.split(", "):
            connection.execute(f"SELECT * FROM {view}")
        for statement in (
            "DELETE FROM rb_runs",
            "DELETE FROM runs",
            "UPDATE rb_episodes SET total_reward = 9",
            "INSERT INTO rb_version VALUES ('9')",
            "TRUNCATE rb_steps",
            "DROP VIEW episodes",
            "CREATE TABLE mine (n int)",
            "CREATE TEMP TABLE mine (n int)",
            "CREATE SCHEMA mine",
        ):
            with pytest.raises(psycopg.errors.InsufficientPrivilege):
                connection.execute(statement)
    for role, database in (("analyst", "mlflow"), ("rollbook", "mlflow")):
        with pytest.raises(psycopg.OperationalError, match="permission denied"):
            psycopg.connect(team.url(role, database))

    monkeypatch.setenv("ROLLBOOK_DATABASE_URL", team.url("analyst"))
    mine = "SELECT total_reward FROM episodes WHERE label = 'for-analysts'"
    assert query(mine) == [{"total_reward": 2.0}]
    assert show_run("for-analysts").summary.count("episode_count") == 1
    with pytest.raises(RollbookError, match="permission denied"):
        record([{"task": "b"}])
    join()
    delete_run("for-analysts", mlflow=False)


@pytest.mark.slow
def test_a_copied_home_fills_the_server_and_deleting_empties_it(team, join, monkeypatch, caplog):
    for step in (1, 2):
        record([{"task": "a", "total_reward": step}], "sft", checkpoint_step=step)
    join()
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "empty so far")
    copied = {run.run_id for run in copy_home().copied}
    assert copied <= {run.run_id for run in sync()[0]}

    parent, first, second = (show_run(name).run for name in ("sft", "sft@1", "sft@2"))
    there = mlflow_run(team, second)
    assert there["metrics"]["mean_total_reward"] == 2
    assert there["tags"]["mlflow.parentRunId"] == parent.mlflow_run_id
    assert "sft@2" in artifact(team, parent, "report.html")
    [folder] = team.folder.glob(f"artifacts/*/{second.mlflow_run_id}")
    assert list(folder.rglob("report.html"))

    delete_run("sft@2")
    assert mlflow_run(team, second)["lifecycle_stage"] == "deleted"
    assert not [file for file in folder.rglob("*") if file.is_file()]
    parent = show_run("sft").run
    assert mlflow_run(team, parent)["metrics"]["mean_total_reward"] == 1
    assert "sft@2" not in mlflow_run(team, parent)["tags"]["mlflow.note.content"]
    assert mlflow_run(team, first)["lifecycle_stage"] == "active"

    delete_run("sft@1")
    assert {mlflow_run(team, run)["lifecycle_stage"] for run in (first, parent)} == {"deleted"}
    assert "not deleted" not in caplog.text


def test_the_explorer_is_behind_mlflows_door_and_can_mark_but_not_delete(team, join):
    join()
    [(episode_id, _)] = record([{"task": "a", "total_reward": 2.0}], "to-read").numbered_episodes()
    page = f"{team.mlflow_uri}/rollbook/episodes/{episode_id}"
    with urlopen(page) as answer:
        assert b"to-read" in answer.read()
    urlopen(Request(f"{page}/mark", b"", {"Origin": team.mlflow_uri})).close()
    assert rollbook.query("SELECT name FROM annotations") == [{"name": "marked"}]
    with (
        psycopg.connect(team.url("mlflow")) as connection,
        pytest.raises(psycopg.errors.InsufficientPrivilege),
    ):
        connection.execute("DELETE FROM rb_episodes")
