import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import rollbook
from rollbook import InputError, query, start_run
from tests import programs

EPISODE = {"task": "t1", "success": True, "steps": [{"reward": 1.0, "terms": {"solved": 1.0}}]}


def test_an_episode_is_in_sql_as_soon_as_it_is_logged(home):
    with start_run(label="ckpt-200", env="my-env", mlflow=False) as run:
        episode_id = run.log_episode(EPISODE)
        assert query("SELECT episode_id, label, total_reward FROM episodes") == [
            {"episode_id": episode_id, "label": "ckpt-200", "total_reward": 1}
        ]
        assert query("SELECT status FROM runs") == [{"status": "running"}]
    assert query("SELECT status, env FROM runs") == [{"status": "finished", "env": "my-env"}]
    assert run.finish().metrics["term/solved"] == 1


def test_a_notebook_can_spread_a_run_over_its_cells():
    run = start_run("cells", checkpoint_step=np.int64(5), mlflow=False)
    run.log_episode(rollbook.Episode(seed=1, total_reward=np.float32(0.5)))
    assert "cells@5" in repr(run.finish())
    with pytest.raises(InputError, match="is finished"):
        run.log_episode(EPISODE)


def test_threads_can_log_together(home):
    with start_run(mlflow=False) as run, ThreadPoolExecutor(8) as pool:
        ids = set(pool.map(run.log_episode, [EPISODE] * 40))
    assert len(ids) == run.finish().metrics["episode_count"] == 40


def test_a_crash_in_the_loop_keeps_its_episodes():
    def loop():
        with start_run(mlflow=False) as run:
            run.log_episode(EPISODE)
            raise MemoryError

    with pytest.raises(MemoryError):
        loop()
    assert query("SELECT r.status, task FROM runs r JOIN episodes USING (run_id)") == [
        {"status": "failed", "task": "t1"}
    ]


@pytest.mark.parametrize(
    ("episode", "words"),
    [
        ({"task": "a", "reward": 1}, "no field 'reward': use total_reward"),
        ({"task": "a", "steps": [{"reward": "high"}]}, "steps.0.reward is 'high'"),
        ({"total_reward": 1}, "needs a task"),
    ],
)
def test_a_bad_episode_is_named_and_the_run_goes_on(episode, words):
    with start_run(mlflow=False) as run:
        with pytest.raises(InputError, match=words):
            run.log_episode(episode)
        run.log_episode(EPISODE)
    assert run.finish().metrics["episode_count"] == 1


def test_a_run_records_the_commit_and_whether_it_was_clean():
    git = programs.git()
    for command in (["init"], ["commit", "--allow-empty", "-m", "First"]):
        subprocess.run([*git, *command], check=True, capture_output=True)
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()
    for _ in range(2):
        start_run(mlflow=False).finish()
    Path("train.py").touch()
    start_run(mlflow=False).finish()
    made = [
        json.loads(row["provenance"]) for row in query("SELECT * FROM runs ORDER BY created_at")
    ]
    assert [(run["git_commit"], run["git_clean"]) for run in made] == [
        *[(commit, True)] * 2,
        (commit, False),
    ]
    assert made[0]["packages"]["numpy"] == np.__version__


def test_every_public_name_is_there_and_documented():
    assert all(getattr(rollbook, name).__doc__ for name in rollbook.__all__)
    assert not hasattr(rollbook, "nothing")


def test_an_evaluation_logs_metrics_as_a_training_does():
    with rollbook.start_run("own", mlflow=False) as run:
        run.log_episode({"task": "a", "total_reward": 1})
        run.log_metrics(0, {"tokens_per_s": np.float32(2.5), "unknown": None})
        with pytest.raises(rollbook.InputError, match="give a step and a dictionary"):
            run.log_metrics({"loss": 1}, 3)
        with pytest.raises(rollbook.InputError, match="give a number, or None"):
            run.log_metrics(1, {"loss": "low"})
    logged = rollbook.query("SELECT name, step, value FROM metrics WHERE step IS NOT NULL")
    assert sorted(tuple(row.values()) for row in logged) == [
        ("tokens_per_s", 0, 2.5),
        ("unknown", 0, None),
    ]
    assert run.finish().metrics["mean_total_reward"] == 1
    with pytest.raises(rollbook.InputError, match="is finished"):
        run.log_metrics(1, {"loss": 1})
