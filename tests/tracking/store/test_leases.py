import subprocess
import sys
from datetime import timedelta

import pytest
from sqlalchemy import text, update

from rollbook import Episode, InputError, RollbookError, query
from rollbook.records.run import Run, now
from rollbook.runs.writer import RunWriter
from rollbook.store import machine, run_store, tables
from rollbook.store.runs import find_run, settle_abandoned
from tests.faults.harness import wait_until

ONE = [(None, Episode(task="a"))]


@pytest.fixture
def recording(store, home):
    with RunWriter(Run(label="run", kind="log"), home, None) as opened:
        yield opened


def pretend(store, *, silent_s=0, **holder):
    renewed_at = now() - timedelta(seconds=silent_s)
    with store.writing() as connection:
        connection.execute(update(tables.leases).values(renewed_at=renewed_at, **holder))


def statuses(store):
    """As Python and as `rollbook sql` see it."""
    return {find_run(store, "run").status, query("SELECT status FROM runs")[0]["status"]}


def test_a_process_here_is_looked_up(store, home, recording):
    assert statuses(store) == {"running"}
    pretend(store, silent_s=600)  # as after Ctrl-Z
    assert find_run(store, "run").status == "running"
    with pytest.raises(InputError, match="still running"):
        RunWriter(recording.run, home, None, reopen=True).__enter__()
    pretend(store, process_started=0.5)  # its id now belongs to another process
    assert statuses(store) == {"interrupted"}


def test_a_process_that_nobody_has_reaped_is_dead():
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as process:
        started = machine.start_time(process.pid)
        assert machine.is_running(process.pid, started)
        process.kill()
        wait_until(lambda: machine.is_running(process.pid, started) is False)


@pytest.mark.parametrize(("silent_s", "status"), [(40, "running"), (70, "interrupted")])
def test_a_process_elsewhere_is_judged_by_its_silence(store, recording, silent_s, status):
    pretend(store, machine="elsewhere", pid=2**22 + 1, silent_s=silent_s)
    assert statuses(store) == {status}
    with store.reading() as connection:  # as from any SQL client
        assert connection.scalar(text("SELECT status FROM runs")) == status


def test_one_that_was_given_up_for_dead_comes_back(store, home, monkeypatch):
    monkeypatch.setattr(run_store, "RENEW_EVERY_S", 0.02)
    with RunWriter(Run(label="run", kind="log"), home, None) as recording:
        with recording.store._turn:
            pretend(store, machine="elsewhere", silent_s=70)
            assert [run.status for run in settle_abandoned(store)] == ["interrupted"]
        wait_until(lambda: statuses(store) == {"running"})
    assert query("SELECT * FROM rb_leases") == []


def test_one_whose_run_was_taken_over_cannot_write(store, home):
    first = RunWriter(Run(label="run", kind="log"), home, None).__enter__()
    pretend(store, machine="elsewhere", silent_s=70)
    with RunWriter(first.run, home, None, reopen=True) as second:
        with pytest.raises(RollbookError, match="resumed by another process") as caught:
            first.add(ONE)
        first.__exit__(caught.type, caught.value, None)
        assert statuses(store) == {"running"}
        second.add(ONE)
    assert second.result.metrics["episode_count"] == 1
