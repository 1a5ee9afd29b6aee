"""Runs in the real MLflow."""

import json
import math
import shutil
import socket
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from mlflow import MlflowClient

import rollbook
from rollbook.api.maintenance import sync
from rollbook.formats import jsonl
from rollbook.publish.local import database_uri
from rollbook.publish.protocol import mlflow_key
from tests.cli.test_rollouts import key_paths, reference
from tests.mlflow_ui import running_ui
from tests.postgres import free_port
from tests.toys import Counter, add_one, record

pytestmark = pytest.mark.slow


def connect(home=".rollbook"):
    return MlflowClient(home if "://" in home else database_uri(Path(home).resolve()))


def all_runs(client):
    experiment = client.get_experiment_by_name("rollbook")
    return client.search_runs([experiment.experiment_id], order_by=["start_time"])


def traces_of(client, run):
    return client.search_traces(locations=[run.info.experiment_id], run_id=run.info.run_id)


def artifacts(run):
    return Path(run.info.artifact_uri.removeprefix("file://"))


def everything(home=".rollbook"):
    with closing(sqlite3.connect(Path(home, "mlflow.db"))) as database:
        rows = list(database.iterdump())
    files = Path(home, "artifacts").rglob("*.*")
    return rows, {path: path.read_bytes() for path in files}


def test_an_evaluation_agrees_in_its_file_in_mlflow_and_in_sql(cli, call, plan):
    done = cli(
        "evaluate", "--completion-command", "cat plan.json", "--seeds", "0,1,2", "--label", "first"
    )
    assert done.stderr == ""
    path = Path(done.stdout.splitlines()[0])
    file = json.loads(path.read_text())
    assert key_paths(file) >= key_paths(reference("llm_evaluate"))
    assert file["summary"]["feasible_episode_count"] == 3
    assert file["summary"]["mean_total_reward"] == pytest.approx(5.916, abs=0.01)

    client = connect()
    [run] = all_runs(client)
    metrics = run.data.metrics
    assert (run.info.run_name, run.info.status) == ("first", "FINISHED")
    assert {name: value for name, value in file["summary"].items() if value is not None} == {
        name: round(value, 4) for name, value in metrics.items() if "/" not in name
    }

    def sql(query):
        return [tuple(row.values()) for row in json.loads(call("sql", query, "--json").stdout)]

    assert dict(sql("SELECT name, value FROM metrics WHERE value IS NOT NULL")) == metrics
    assert sql(
        "SELECT mlflow_run_id, AVG(total_reward), AVG(success) "
        "FROM episodes JOIN runs USING (run_id)"
    ) == [(run.info.run_id, pytest.approx(metrics["mean_total_reward"]), metrics["feasible_rate"])]
    assert dict(sql("SELECT 'term/' || term, SUM(value) / 3 FROM reward_terms GROUP BY term")) == (
        pytest.approx({name: value for name, value in metrics.items() if "/" in name})
    )

    params = run.data.params
    assert (params["seeds"], params["completion_command"]) == ("0,1,2", "cat plan.json")
    assert "vmecpp-0.9.4" in params["env_version"]
    assert "Mean reward **5.91" in run.data.tags["mlflow.note.content"]
    folder = artifacts(run)
    assert (folder / path.name).read_bytes() == path.read_bytes()
    assert (folder / "reward_by_step.png").read_bytes().startswith(b"\x89PNG")
    assert len((folder / "traces/episodes.jsonl").read_text().splitlines()) == 3
    table = client.load_table(run.info.experiment_id, "episodes.json")
    assert table["total_reward"].mean() == pytest.approx(metrics["mean_total_reward"])

    assert call("show", run.info.run_id).stdout.startswith(f"Run {file['run_id']}")
    before = everything()
    assert cli("sync").stdout == "Published 0 runs; 1 already up to date.\n"
    assert everything() == before


def test_a_publication_that_was_interrupted_is_completed_without_duplicates():
    rollbook.evaluate(Counter, add_one)
    client = connect()
    [run] = all_runs(client)
    client.delete_tag(run.info.run_id, "rollbook.revision")
    client.delete_traces(
        run.info.experiment_id, trace_ids=[traces_of(client, run)[0].info.trace_id]
    )
    (artifacts(run) / "report.html").unlink()

    assert len(sync()[0]) == 1
    [again] = all_runs(client)
    assert again.to_dictionary() == run.to_dictionary()
    assert len(client.get_metric_history(run.info.run_id, "mean_total_reward")) == 1
    assert [len(trace.info.assessments) for trace in traces_of(client, run)] == [3, 3, 3]
    assert len(json.loads((artifacts(run) / "episodes.json").read_text())["data"]) == 3
    assert (artifacts(run) / "report.html").exists()


def test_traces_that_never_got_their_spans_are_written_again():
    rollbook.evaluate(Counter, add_one)
    client = connect()
    [run] = all_runs(client)
    whole = [len(trace.data.spans) for trace in traces_of(client, run)]
    client.delete_tag(run.info.run_id, "rollbook.revision")
    with closing(sqlite3.connect(".rollbook/mlflow.db")) as database, database:
        database.execute("DELETE FROM spans")
        database.execute("DELETE FROM trace_tags WHERE key = 'mlflow.trace.spansLocation'")

    sync()
    traces = traces_of(client, run)
    assert [len(trace.data.spans) for trace in traces] == whole
    assert [len(trace.info.assessments) for trace in traces] == [3, 3, 3]


def test_awkward_values_are_published_without_loss_or_collision(caplog):
    names = [
        "pass@1",
        "pass_at_1",
        "pass_1",
        "奖励",
        "x" * 300,
        "x" * 301,
        "a\0b",
        "\ud800",
        "../$x$",
        "",
    ]
    terms = {name: np.float32(index) for index, name in enumerate(names)}
    odd = {"task": "\0\ud800", "turns": [{"prompt": "\0", "completion": "\udfff"}]}
    episodes = [
        odd | {"steps": [{"terms": terms, "observation": {"\0": np.eye(2)}}], "outcomes": terms},
        *(
            {"task": "b", "steps": [{"reward": value, "terms": {"odd": value}}], "score": value}
            for value in (math.nan, math.inf, -math.inf, None)
        ),
    ]
    params = {"long": "p" * 10_000, "k@1": "\0\ud800", "nested": {"a": np.int8(1)}}
    with rollbook.start_run("\0 \ud800 奖", env="e\0", params=params) as logged:
        for episode in episodes:
            logged.log_episode(episode)
    assert caplog.text == ""

    client = connect()
    [run] = all_runs(client)
    assert run.data.metrics["mean_scored_reward"] == 45
    assert "mean_total_reward" not in run.data.metrics  # which -inf withholds
    assert run.data.metrics["non_finite_count"] == 9
    for name, value in terms.items():
        assert run.data.metrics[mlflow_key(f"term/{name}")] == pytest.approx(value)
    assert run.data.params["long"].endswith("(cut; whole in run.json)")
    assert json.loads((artifacts(run) / "run.json").read_text())["params"]["long"] == "p" * 10_000
    lines = (artifacts(run) / "traces" / "episodes.jsonl").read_text().splitlines()
    assert [repr(jsonl.episode(json.loads(line))) for line in lines] == [
        repr(rollbook.Episode(**episode)) for episode in episodes
    ]
    assert len(traces_of(client, run)) == 5


def test_checkpoints_nest_under_one_parent_that_charts_them():
    for step in (0, 200, 100):
        episodes = [
            {"task": task, "total_reward": step + task % 3 * step / 50} for task in range(12)
        ]
        record(episodes, "sft", env="e", checkpoint_step=step)
    sync()
    rollbook.evaluate(Counter, add_one, label="other", checkpoint_step=5)
    client = connect()
    runs = {run.info.run_name: run for run in all_runs(client)}
    assert runs.keys() == {"sft", "sft@0", "sft@100", "sft@200", "other", "other@5"}
    for name in ("sft@0", "sft@100", "sft@200", "other@5"):
        parent = runs[name.partition("@")[0]]
        assert runs[name].data.tags["mlflow.parentRunId"] == parent.info.run_id
    history = client.get_metric_history(runs["sft"].info.run_id, "mean_total_reward")
    assert sorted((point.step, point.value) for point in history) == [
        (0, 0),
        (100, 102),
        (200, 204),
    ]
    assert "sft&#64;200 is better than" in runs["sft"].data.tags["mlflow.note.content"]
    assert "Along the training" in (artifacts(runs["sft"]) / "report.html").read_text()


def test_evaluations_that_start_together_in_an_empty_folder_all_reach_mlflow(cli, monkeypatch):
    monkeypatch.setenv("ROLLBOOK_CACHE_DIR", "empty")  # so that MLflow must create its database
    toy = ("--env", "tests.toys:Counter", "--policy", "tests.toys:add_one")
    with ThreadPoolExecutor(3) as pool:
        done = pool.map(lambda step: cli("evaluate", *toy, "--checkpoint-step", step), range(3))
        assert [each.stderr for each in done] == [""] * 3
    client = connect()
    runs = {run.info.run_name: run for run in all_runs(client)}
    assert len(all_runs(client)) == len(runs) == 4
    history = client.get_metric_history(runs["model"].info.run_id, "mean_total_reward")
    assert sorted(point.step for point in history) == [0, 1, 2]


def test_a_chosen_sample_of_episodes_become_traces():
    def episodes(sign):
        turns = [{"prompt": "?", "completion": "!", "input_tokens": 3, "output_tokens": 1}]
        yield from (
            {"seed": n, "success": n > 30, "turns": turns, "steps": [{"reward": sign * n}]}
            for n in range(60)
        )
        yield {"seed": 60, "error": "boom"}

    record(episodes(1), "up")
    record(list(episodes(-1))[::-1], "down")
    sync()
    client = connect()
    up, down = (
        {trace.data.spans[0].inputs["seed"]: trace for trace in traces_of(client, run)}
        for run in all_runs(client)
    )
    assert len(up) == len(down) == 20
    assert up.keys() >= {0, 1, 2, 3, 56, 57, 58, 59, 60}
    assert up.keys() == down.keys()
    assert [span.span_type for span in up[59].data.spans] == ["AGENT", "CHAT_MODEL", "TOOL"]
    assert {a.name: a.value for a in up[59].info.assessments} == {
        "total_reward": 59,
        "success": True,
    }
    assert up[60].info.state == "ERROR"


def test_a_moved_home_keeps_its_artifacts_and_a_lost_mlflow_is_made_again():
    rollbook.evaluate(Counter, add_one, home="old place")
    Path("old place").rename("new")
    rollbook.evaluate(Counter, add_one, home="new")
    assert not Path("old place").exists()
    assert [(artifacts(run) / "run.json").exists() for run in all_runs(connect("new"))] == [
        True
    ] * 2

    shutil.copytree("new", "crashed", ignore=shutil.ignore_patterns("mlflow.db", "artifacts"))
    published, _ = sync("crashed")
    assert [run.mlflow_run_id for run in published] == [
        run.info.run_id for run in all_runs(connect("crashed"))
    ]


@pytest.mark.parametrize("state", ["dead", "hanging"])
def test_mlflow_being_down_is_one_warning(cli, state):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        port = silent.getsockname()[1] if state == "hanging" else free_port()
        down = {"MLFLOW_TRACKING_URI": f"http://me:hunter22@127.0.0.1:{port}"}
        down["MLFLOW_HTTP_REQUEST_TIMEOUT"] = "1"
        toy = ("--env", "tests.toys:Counter", "--policy", "tests.toys:add_one")
        [warning] = cli("evaluate", *toy, **down).stderr.splitlines()
    assert "'rollbook sync' publishes it later" in warning
    assert "hunter22" not in warning
    assert rollbook.query("SELECT status, mlflow_run_id FROM runs") == [
        {"status": "finished", "mlflow_run_id": None}
    ]


def test_a_server_gets_the_run_and_never_a_secret(cli, monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", "from-the-environment")
    command = (
        "API_KEY=on-the-command-line; "
        "echo $API_KEY $SERVICE_TOKEN | tee /dev/stderr; exit $ROLLBOOK_SEED"
    )
    with running_ui("server") as link:
        server = link.partition("/#")[0]
        remote = {"MLFLOW_TRACKING_URI": server, "MLFLOW_EXPERIMENT_NAME": "team"}
        toy = ("--env", "tests.toys:Counter", "--mode", "plan", "--seeds", "0,1")
        done = cli("evaluate", *toy, "--completion-command", command, code=1, **remote)
        client = connect(server)
        experiment = client.get_experiment_by_name("team").experiment_id
        [run] = client.search_runs([experiment])
        assert run.data.metrics["error_episode_count"] == 1
        assert len(traces_of(client, run)) == 2
        with running_ui(".rollbook", **remote) as printed:
            assert printed.startswith(f"{server}/#/experiments/{experiment}")
    assert len(list(Path("server").rglob("report.html"))) == 1
    assert not Path(".rollbook/mlflow.db").exists()
    written = [path.read_bytes() for path in Path().rglob("*") if path.is_file()]
    for text in (*written, (done.stdout + done.stderr).encode()):
        assert b"from-the-environment" not in text
        assert b"on-the-command-line" not in text


def test_the_callers_mlflow_is_left_as_it_was():
    script = """
import os, sys, rollbook
before = dict(os.environ)
with rollbook.start_run() as run:
    run.log_episode({"task": "a", "total_reward": 1})
assert run.finish().run.mlflow_run_id
assert "mlflow" not in sys.modules and dict(os.environ) == before
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    assert [path.name for path in Path().iterdir()] == [".rollbook"]

    client = connect()
    client.delete_experiment(client.get_experiment_by_name("rollbook").experiment_id)
    rollbook.evaluate(Counter, add_one)
    first, _ = all_runs(client)
    client.delete_run(first.info.run_id)
    assert sync()[0] == []
