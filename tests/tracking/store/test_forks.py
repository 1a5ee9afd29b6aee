"""Forked children, as DataLoader workers and `multiprocessing` make them."""

import multiprocessing
import pickle
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing

import pytest

from rollbook import InputError, RollbookError, query, start_run
from rollbook.settings import Home

FORK = multiprocessing.get_context("fork")


def in_child(work):
    """Start `work` in a fork. Calling the result gives what it returned or raised."""
    results = FORK.SimpleQueue()

    def report():
        try:
            results.put(work())
        except Exception as error:
            results.put(error)

    process = FORK.Process(target=report)
    process.start()

    def outcome():
        process.join(120)
        process.kill()
        assert process.exitcode == 0, "the child hung or crashed"
        return results.get()

    return outcome


def counts():
    rows = query("SELECT label, count(*) AS n FROM episodes GROUP BY label")
    return {row["label"]: row["n"] for row in rows}


def test_a_childs_run_outlives_its_parents(home):
    has_begun, parent_is_done = FORK.Event(), FORK.Event()

    def child():
        run = start_run("child", mlflow=False)  # never finished, as after a kill
        run.log_episode({"task": "first"})
        has_begun.set()
        parent_is_done.wait()
        return [run.log_episode({"task": task}) for task in range(20)]

    with start_run("parent", mlflow=False) as run:
        run.log_episode({"task": "a"})
        outcome = in_child(child)
        has_begun.wait(120)
    parent_is_done.set()
    assert len(outcome()) == 20
    assert counts() == {"parent": 1, "child": 21}


def test_children_log_to_the_parents_run_while_its_threads_do(home):
    logged, is_over = [], threading.Event()

    def keep_logging():
        while not is_over.is_set():
            logged.append(run.log_episode({"task": "thread"}))

    with start_run("run", mlflow=False) as run:
        threads = [threading.Thread(target=keep_logging) for _ in range(2)]
        for thread in threads:
            thread.start()
        try:
            outcomes = [in_child(lambda: run.log_episode({"task": "child"})) for _ in range(8)]
        finally:
            is_over.set()
        for thread in threads:
            thread.join()
        logged += [outcome() for outcome in outcomes]
    assert sorted(logged) == sorted(row["episode_id"] for row in query("SELECT * FROM episodes"))
    assert run.finish().metrics["episode_count"] == len(logged)


def test_a_child_is_refused_once_the_parent_has_finished(home):
    parent_is_done = FORK.Event()
    with start_run("run", mlflow=False) as run:
        run.log_episode({"task": "a"})
        outcome = in_child(lambda: parent_is_done.wait() and run.log_episode({"task": "late"}))
    parent_is_done.set()
    assert "join the child processes before the run ends" in str(outcome())
    assert counts() == {"run": 1}


def test_nobody_adds_an_episode_between_the_summary_and_the_end(home):
    with start_run("run", mlflow=False) as run:
        run.log_episode({"task": "a"})
        run._writer.store.stop_taking_episodes()
        assert isinstance(in_child(lambda: run.log_episode({"task": "child"}))(), InputError)
        with pytest.raises(InputError, match="is finished"):
            run.log_episode({"task": "thread"})
    assert counts() == {"run": 1}


@pytest.mark.parametrize(
    ("start", "log"),
    [("start_run", "log_episode(ONE)"), ("start_training", "log_rollouts(1, [ONE])")],
)
@pytest.mark.slow
def test_a_child_that_exits_or_finishes_leaves_the_run_open(start, log):
    script = f"""
import os, sys, rollbook
ONE = {{"task": "a", "total_reward": 1}}
with rollbook.{start}("run", mlflow=False) as run:
    run.{log}
    for leave in (lambda: sys.exit(3), run.finish):
        if (pid := os.fork()) == 0:
            run.{log}
            leave()
            sys.exit(3)
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 3
        assert rollbook.query("SELECT status FROM runs") == [{{"status": "running"}}]
    run.{log}
print(run.finish().run.status, run.finish().metrics["episode_count"])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("finished 4\n", "")


def test_a_users_own_connection_across_a_fork_is_refused():
    def child():
        with start_run("child", mlflow=False) as run:
            return run.log_episode({"task": "a"})

    child()
    with closing(sqlite3.connect(Home.locate().store_file)) as own:
        own.execute("SELECT * FROM episodes").fetchall()
        refusal = in_child(child)()
        assert isinstance(refusal, RollbookError)
        assert "close your own connections" in str(refusal)
        assert in_child(lambda: own.close() or child())() == 2
    assert in_child(child)() == 3


def test_an_open_run_cannot_be_pickled():
    with start_run(mlflow=False) as run, pytest.raises(InputError, match="start a run in each"):
        pickle.dumps(run)
