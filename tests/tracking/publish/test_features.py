"""Live runs, models, datasets and nesting in MLflow, and servers that refuse things."""

import itertools
import os
import subprocess
import time
from urllib.parse import urlsplit
from urllib.request import urlopen

import mlflow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from mlflow import MlflowClient

import rollbook
from rollbook.publish.local import database_uri
from rollbook.publish.traces import episode_trace
from rollbook.settings import Home
from tests.conftest import ROLLBOOK
from tests.faults.proxy import running_proxy
from tests.mlflow_ui import running_ui
from tests.toys import Counter, add_one, record

ROWS = [{"prompt": "1", "answer": 1}, {"prompt": "2", "answer": 2}]


def client():
    return MlflowClient(database_uri(Home.locate().path))


def until(find):
    deadline = time.monotonic() + 120
    while not (found := find()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return found


def test_a_trace_has_its_cost_and_marks_every_cut():
    turns = [{"completion": "x" * 30_000, "cost": 0.5}] * 300
    spans = episode_trace(1, rollbook.Episode(task="t", turns=turns), "task")["spans"]
    assert spans[1]["cost"] == 0.5
    assert "cut: 10,000 more characters" in str(spans[1]["outputs"])
    assert spans[-1]["name"] == "cut: the episode goes on"


@given(st.text("ab1 \n*_-+#`~<>[]()!&;.,/\\|$"))
def test_markdown_leaves_any_text_of_a_span_as_it_is(text):
    episode = rollbook.Episode(task="t", steps=[{"action": text}])
    markdown = episode_trace(1, episode, "task")["spans"][1]["inputs"]["action"]
    match MarkdownIt("js-default").parse(markdown):
        case [fence]:
            assert (fence.type, fence.content) == ("fence", text + "\n")
        case tokens:
            assert [(one.type, one.content) for one in tokens[1].children] == [("text", text)]


@pytest.mark.slow
@pytest.mark.parametrize("is_interrupted", [False, True])
def test_a_loop_appears_while_it_runs(is_interrupted):
    run = rollbook.start_run("loop")
    run.log_episode({"task": "t", "total_reward": 1})
    run.log_metrics(1, {"loss": 0.5})
    there = until(lambda: rollbook.query("SELECT mlflow_run_id FROM runs")[0]["mlflow_run_id"])
    early = client().get_run(there)
    assert (early.info.status, early.data.metrics) == ("RUNNING", {"loss": 0.5})
    assert "\n\nStill running. 1 episode" in early.data.tags["mlflow.note.content"]
    run.log_episode({"task": "u", "total_reward": 0})
    run.__exit__(
        *((KeyboardInterrupt, KeyboardInterrupt()) if is_interrupted else (None, None)), None
    )
    late = client().get_run(there)
    assert late.info.status == ("KILLED" if is_interrupted else "FINISHED")
    assert late.data.metrics.get("mean_total_reward") == (None if is_interrupted else 0.5)


@pytest.mark.slow
def test_a_training_says_which_metrics_cover_what():
    with rollbook.start_training("grpo", params={"seed": 3}) as training:
        for step in (1, 2):
            training.log_rollouts(step, [{"task": "t", "total_reward": step}])
            training.log_metrics(step, {})
        training.log_checkpoint(2, "weights", [{"task": "u", "total_reward": 1}])
    data = client().get_run(training.finish().run.mlflow_run_id).data
    assert (data.metrics["mean_total_reward"], data.metrics["overall/mean_total_reward"]) == (
        2,
        1.5,
    )
    assert "that of the last step" in data.tags["mlflow.note.content"]
    [found] = client().search_runs(["1"], "params.`training.seed` = '3'")
    assert found.info.run_name == "grpo@2"


@pytest.mark.slow
def test_a_checkpoint_is_a_model_that_the_registry_takes_and_a_dataset_an_input(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", "someone")
    options = {"label": "sft.v1", "checkpoint_step": 5, "policy": lambda messages: "1"}
    result = rollbook.evaluate(dataset=ROWS, reward="exact", **options)
    run = client().get_run(result.run.mlflow_run_id)
    assert run.data.tags["mlflow.user"] == "someone"
    assert [one.dataset.digest for one in run.inputs.dataset_inputs] == [
        result.run.params["dataset_hash"]
    ]
    model = client().get_logged_model(run.outputs.model_outputs[0].model_id)
    assert {metric.key: metric.value for metric in model.metrics}["mean_total_reward"] == 0.5
    monkeypatch.setenv("MLFLOW_TRACKING_URI", database_uri(Home.locate().path))
    assert int(mlflow.register_model(model.model_uri, "sft").version) == 1


@pytest.mark.slow
def test_a_nested_run_goes_under_the_active_one_and_an_experiment_id_is_honoured(monkeypatch):
    with pytest.raises(rollbook.InputError, match="active MLflow run"):
        rollbook.start_run(nested=True)
    rollbook.evaluate(Counter, add_one)  # which makes the database
    theirs = client().create_experiment("theirs", os.path.abspath("theirs"))  # noqa: PTH100
    monkeypatch.setenv("MLFLOW_TRACKING_URI", database_uri(Home.locate().path))
    with mlflow.start_run(experiment_id=theirs) as active:
        nested = rollbook.evaluate(Counter, add_one, nested=True).run
    child = client().get_run(nested.mlflow_run_id)
    assert (child.info.experiment_id, child.data.tags["mlflow.parentRunId"]) == (
        theirs,
        active.info.run_id,
    )
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", theirs)
    other = rollbook.evaluate(Counter, add_one).run
    assert client().get_run(other.mlflow_run_id).info.experiment_id == theirs


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with running_ui(tmp_path_factory.mktemp("server")) as link:
        yield urlsplit(link).port


@pytest.mark.slow
@pytest.mark.parametrize("status", [404, 429, 403])
def test_a_server_that_refuses(status, server, monkeypatch, caplog):
    counted = itertools.count()
    rules = {
        404: lambda request: (
            b"trace" in request.partition(b"HTTP/")[0] and b"artifacts" not in request[:80]
        ),
        429: lambda request: next(counted) % 9 == 3,
        403: lambda request: b"runs/create" in request[:80],
    }
    refused = []

    def refuse(request):
        refused.append(rules[status](request))
        return refused[-1] and status

    with running_proxy(server, refuse=refuse) as proxy:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{proxy.port}")
        run = rollbook.evaluate(Counter, add_one, seeds=1).run
    assert any(refused)
    if status == 403:
        assert "needs the EDIT permission on the experiment rollbook" in caplog.text
    else:
        assert not caplog.text
        assert (
            MlflowClient(f"http://127.0.0.1:{server}").get_run(run.mlflow_run_id).info.status
            == "FINISHED"
        )


@pytest.mark.slow
def test_with_a_remote_mlflow_the_explorer_is_served_alone(server):
    record([{"task": "t"}], "mine")
    remote = os.environ | {
        "MLFLOW_TRACKING_URI": f"http://127.0.0.1:{server}",
        "MLFLOW_WORKSPACE": "",
    }
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([ROLLBOOK, "ui", "--port", "0"], env=remote, **pipes) as process:
        try:
            assert urlsplit(process.stdout.readline()).port == server
            link = next(line.split()[-1] for line in process.stderr if "/rollbook/" in line)
            with urlopen(link) as answer:
                assert b"mine" in answer.read()
        finally:
            process.terminate()
