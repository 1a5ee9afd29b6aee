import os
import pty
import socket
import subprocess
from pathlib import Path

import pytest
from sqlalchemy import func, select

from rollbook import query, start_run
from rollbook.api.maintenance import delete_run
from rollbook.errors import InputError, RollbookError
from rollbook.records.run import TRAINING, Metric
from rollbook.settings import Home
from rollbook.store import runs, tables
from rollbook.store.database import Store
from tests.conftest import ROLLBOOK
from tests.toys import record

WHOLE = {
    "task": "a",
    "outcomes": {"won": True},
    "turns": [{"completion": "go"}],
    "steps": [{"terms": {"x": 1.0}}],
}


def row_counts(store):
    with store.reading() as connection:
        return {
            name: connection.scalar(select(func.count()).select_from(table))
            for name, table in tables.metadata.tables.items()
        }


def labels():
    return sorted(row["label"] for row in query("SELECT label FROM runs"))


def curve(name):
    rows = query(f"SELECT * FROM metrics WHERE name = '{name}' AND step IS NOT NULL")
    return sorted((row["step"], row["value"]) for row in rows)


def with_reward(reward):
    return [{"task": "a", "total_reward": reward}]


def test_deleting_a_parent_removes_its_checkpoints_and_nothing_else(store):
    kept = record([WHOLE], "kept").run
    before = row_counts(store)
    made = [record([WHOLE] * 2, "sft", checkpoint_step=step).run for step in (1, 2, 2)]
    for run in (kept, made[0]):
        store.home.run_folder(run.run_id).mkdir(parents=True)
        (store.home.run_folder(run.run_id) / "file").touch()

    done = delete_run("sft")
    assert ([run.run_id for run in done.checkpoints], done.episode_count) == (
        [run.run_id for run in made],
        6,
    )
    assert row_counts(store) == before
    assert [folder.name for folder in Path(".rollbook/runs").iterdir()] == [kept.run_id]
    assert not Path(".rollbook/mlflow.db").exists()


def test_a_checkpoint_leaves_its_series_and_the_last_one_deletes_the_series(store):
    empty = row_counts(store)
    record(with_reward(1), "sft", checkpoint_step=1)
    record(with_reward(2), "sft", checkpoint_step=2)
    record([WHOLE | {"total_reward": 3}], "sft", checkpoint_step=2)
    assert (curve("mean_total_reward"), curve("won_rate")) == ([(1, 1), (2, 3)], [(2, 1)])

    delete_run("sft@2")  # the earlier evaluation of that step counts again
    assert (curve("mean_total_reward"), curve("won_rate")) == ([(1, 1), (2, 2)], [])
    assert delete_run("sft@2").emptied_series is None
    assert curve("mean_total_reward") == [(1, 1)]
    assert delete_run("sft@1").emptied_series.label == "sft"
    assert row_counts(store) == empty


def test_a_training_keeps_its_own_metrics_when_its_evaluation_is_deleted(store):
    training = record(with_reward(1), "grpo", kind=TRAINING).run
    runs.log_metrics(store, training.run_id, [Metric("mean_total_reward", 7.0, 5)])
    record(with_reward(2), "grpo", checkpoint_step=5, parent_run_id=training.run_id)
    assert curve("checkpoint/mean_total_reward") == [(5, 2)]
    delete_run("grpo@5")
    assert (curve("checkpoint/mean_total_reward"), curve("mean_total_reward")) == ([], [(5, 7)])
    assert labels() == ["grpo"]


def test_a_run_that_is_alive_is_refused_and_so_is_its_parent(home):
    with start_run("sft", checkpoint_step=1, mlflow=False) as run:
        run.log_episode(WHOLE)
        for name in ("sft", "sft@1"):
            with pytest.raises(InputError, match=f"run {run.run_id} is still running"):
                delete_run(name, confirm=pytest.fail)
    assert delete_run("sft").episode_count == 1


def test_only_what_was_confirmed_is_deleted(home):
    record([WHOLE], "sft", checkpoint_step=1)
    assert delete_run("sft", confirm=lambda _: False) is None
    with pytest.raises(InputError, match="just gained a checkpoint"):
        delete_run("sft", confirm=lambda _: record([WHOLE], "sft", checkpoint_step=2))
    assert labels() == ["sft"] * 3


@pytest.mark.slow
def test_with_mlflow_down_the_run_stays_or_what_is_left_is_named(monkeypatch, caplog):
    run = record([WHOLE]).run
    with Store(Home.locate(), write=True) as store:
        runs.update_run(store, run, mlflow_run_id="abc123")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{closed.getsockname()[1]}")
        with pytest.raises(RollbookError, match=r"store still has run .* --no-mlflow"):
            delete_run("run")
        assert labels() == ["run"]
        delete_run("run", mlflow=False)
    assert labels() == []
    assert "not deleted in MLflow: abc123" in caplog.text


def test_an_id_is_never_followed_as_a_path():
    record([WHOLE], run_id="..")
    Path(".rollbook/runs").mkdir()
    assert delete_run("run").folders == []


def test_no_home_is_made_to_find_that_it_is_empty():
    with pytest.raises(InputError, match="there are no runs"):
        delete_run("latest")
    assert not Path(".rollbook").exists()


@pytest.mark.slow
def test_the_command_wants_a_yes_from_a_terminal():
    def delete(answer, at_terminal):
        ends = pty.openpty() if at_terminal else os.pipe()[::-1]
        with open(ends[0], "wb", 0) as keys, open(ends[1], "rb") as stdin:  # noqa: PTH123
            keys.write(answer)
            command = [ROLLBOOK, "delete", "sft"]
            return subprocess.run(command, stdin=stdin, capture_output=True, text=True)

    run = record([WHOLE] * 2, "sft", checkpoint_step=1).run
    piped = delete(b"y\n", at_terminal=False)
    assert (piped.returncode, "give --yes" in piped.stderr) == (2, True)
    declined = delete(b"\n", at_terminal=True)
    assert declined.returncode == 1
    assert f"its checkpoint sft@1 ({run.run_id})\n  2 episodes\nDelete?" in declined.stderr
    assert labels() == ["sft", "sft"]
    assert delete(b"y\n", at_terminal=True).returncode == 0
    assert labels() == []
